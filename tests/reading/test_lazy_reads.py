"""`array.lazy[sel]` and `load` give what indexing gives, later and in one job."""

import collections

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, h5py_read, random_key, through_pickle, write
from test_properties import datasets, keys, orthogonal, write_dataset

import h5fast
from h5fast import _core
from h5fast._model.selection import select

VALUES = np.arange(600, dtype=">i4").reshape(20, 6, 5)
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.h5", VALUES, chunks=(5, 3, 5), compression="gzip")


@pytest.fixture
def x(path):
    return h5fast.open(path)["x"]


@settings(max_examples=60)
@given(datasets(), st.data())
def test_any_selection_agrees_with_h5py(tmp_path_factory, dataset, data):
    path = tmp_path_factory.getbasetemp() / "lazy.h5"
    write_dataset(path, **dataset)
    whole, array = h5py_read(path, "x"), h5fast.open(path)["x"]
    chosen = [data.draw(keys(dataset["shape"], beyond_h5py=True)) for _ in range(4)]
    lazies = [array.lazy[key] for key in chosen]
    for key, lazy, values in zip(chosen, lazies, h5fast.load(lazies), strict=True):
        assert_same(values, orthogonal(whole, key))
        assert (lazy.shape, lazy.dtype) == (np.shape(values), whole.dtype)


def test_unusual_selections_and_datasets(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f["x"] = VALUES
        f["records"] = np.array([(1, [2, 3]), (4, [5, 6])], [("a", ">i2"), ("b", "f4", (2,))])
        f["record"] = f["records"][0]
        f["scalar"], f["text"], f["null"] = 2.5, ["one", "three"], h5py.Empty("f4")
        region = f["x"].regionref[2:4, 1:3]
    cases = [
        ("x", VALUES % 7 == 0),
        ("x", np.s_[..., np.int8(-1)]),
        ("x", np.s_[np.uint64(3) : np.int32(9), ..., 2]),
        ("x", (3, np.arange(6) > 3)),
        ("x", h5py.MultiBlockSlice(1, 5, 3, 2)),
        ("x", region),
        ("x", []),
        ("x", np.s_[5:5]),
        ("x", ()),
        ("records", "b"),
        ("records", (1, "b", "a")),
        ("record", "b"),
        ("scalar", ()),
        ("scalar", ...),
        ("text", 1),
        ("text", ...),
        ("null", ...),
    ]
    f = h5fast.open(tmp_path / "a.h5")
    lazies = [f[name].lazy[key] for name, key in cases]
    for (name, key), lazy, values in zip(cases, lazies, h5fast.load(lazies), strict=True):
        expected = h5py_read(tmp_path / "a.h5", name, key)
        assert_same(values, expected)
        assert lazy.shape == getattr(expected, "shape", ())
        assert lazy.dtype == getattr(expected, "dtype", object)


def test_nothing_is_read_until_one_job_reads_it_all(path, x, tmp_path):
    other = h5fast.open(write(tmp_path / "b.h5", VALUES + 1))["x"]
    x[...]
    _core.clear_cache()
    with counting() as spent:
        nest = {"a": x.lazy[0], "b": [x.lazy[1:3], 3], "c": Pair(other.lazy[4], ("text", None))}
    assert not any(spent.values())
    with counting() as spent:
        loaded = h5fast.load(nest)
    assert (spent["jobs"], spent["chunks_decoded"]) == (1, 2)
    assert_same(loaded["a"], VALUES[0])
    assert_same(loaded["b"][0], VALUES[1:3])
    assert_same(loaded["c"].left, VALUES[4] + 1)
    assert (loaded["b"][1], loaded["c"].right) == (3, ("text", None))
    assert type(nest["a"]) is h5fast.Lazy


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_mappings_keep_their_type(x, kind):
    loaded = h5fast.load(kind(b=x.lazy[0, 0, 1], a=5))
    assert type(loaded) is kind
    assert list(loaded.items()) == [("b", 1), ("a", 5)]


def test_each_use_of_a_lazy_has_memory_of_its_own(x):
    first, second = h5fast.load([x.lazy[0]] * 2)
    assert_same(first, second)
    assert not np.shares_memory(first, second)


def test_changing_a_selection_afterwards_changes_nothing(x):
    rows, array, mask, points = [1, 3], np.array([1, 3]), np.arange(20) < 2, VALUES < 9
    start = np.array(18)
    chosen = [rows, array, (0, array), mask, points, start, slice(start, None)]
    expected, lazies = [x[key] for key in chosen], [x.lazy[key] for key in chosen]
    rows[0] = array[0] = start[()] = 5
    mask[:] = points[:] = False
    for values, before in zip(h5fast.load(lazies), expected, strict=True):
        assert_same(values, before)


@pytest.mark.parametrize(
    "key",
    [20, -21, 2**70, [0, 20], (0, 0, 0, 0), (..., ...), None, 1.0, "a", ([0], [0]), np.s_[::0]],
    ids=repr,
)
def test_a_wrong_selection_raises_at_once_as_in_indexing(x, key):
    with pytest.raises((IndexError, TypeError, ValueError)) as expected:
        x[key]
    with pytest.raises(expected.type) as raised:
        x.lazy[key]
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("use", [bool, np.asarray, lambda lazy: lazy == 0, lambda lazy: lazy != 0])
def test_a_lazy_is_not_mistaken_for_its_values(x, use):
    with pytest.raises(TypeError, match="has not happened yet"):
        use(x.lazy[0, 0, 0])


def test_a_lazy_pickles(x):
    for key in (np.s_[2, 1:4], [3, 1], VALUES < 9):
        assert_same(h5fast.load(through_pickle(x.lazy[key])), x[key])


def test_a_file_that_changed_since_is_noticed(path, x):
    lazy = x.lazy[0]
    path.unlink()
    write(path, VALUES + 1)
    with pytest.raises(h5fast.FileChangedError):
        h5fast.load(lazy)


def test_a_selection_keeps_its_meaning_while_the_dataset_grows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        dataset = f.create_dataset("x", data=np.arange(4), maxshape=(None,))
        lazy = h5fast.Array(dataset).lazy[-2:]
        dataset.resize((9,))
        assert_same(h5fast.load(lazy), np.arange(2, 4))


def test_plain_keys_are_not_parsed_in_python(x, monkeypatch):
    x[...]
    monkeypatch.delattr("h5fast._handles.lazy.select")
    chosen = [..., 3, np.s_[np.int64(2) :: -1, ..., 1], (4, slice(None), [3, 1]), np.array([-1, 0])]
    for key, values in zip(chosen, h5fast.load([x.lazy[key] for key in chosen]), strict=True):
        assert_same(values, x.read(key, out=np.empty_like(values)))


INTEGERS = st.integers(-7, 7) | st.sampled_from([2**63, -(2**63), 2**64, -(2**70)])
NUMBERS = st.one_of(
    INTEGERS,
    st.booleans(),
    st.builds(np.int8, st.integers(-7, 7)),
    st.sampled_from(
        [np.uint64(2**64 - 1), np.uint64(1), np.timedelta64(1, "s"), np.True_, 1.0, None]
    ),
)
ENTRIES = st.one_of(
    NUMBERS,
    st.just(...),
    st.builds(slice, *[st.none() | NUMBERS] * 3),
    st.lists(NUMBERS, max_size=3),
    st.lists(st.integers(-7, 7), max_size=3).flatmap(
        lambda each: st.sampled_from([each, tuple(each), np.array(each, "i8")])
    ),
)


@settings(max_examples=500)
@given(ENTRIES | st.lists(ENTRIES, max_size=4).map(tuple), st.integers(1, 3))
def test_the_native_parser_accepts_only_what_python_does(key, rank):
    shape = (6, 7, 5)[:rank]
    if plain := _core.plain_key(key, shape):
        expected, frozen = (select(each, shape, VALUES.dtype) for each in (key, plain[0]))
        assert plain[1] == expected.shape
        assert list(map(list, frozen.axes)) == list(map(list, expected.axes))


def test_the_core_refuses_an_output_that_does_not_fit_a_plain_key(x):
    x[...]
    good = np.empty((6, 5), "i4")
    for key, out in [(0, good[1:]), (0, good.T), (0, np.empty(15, object)), (20, good), (0, None)]:
        with pytest.raises(ValueError):
            _core.submit([x._store.plain_reader.request(key, out, False)], 1, False)


@pytest.mark.filterwarnings("ignore:virtual dataset")
def test_edge_cases_agree_with_indexing(edge_files):
    rng, compared = np.random.default_rng(0), 0
    for path in sorted(edge_files.glob("*.h5")):
        for array in h5fast.open(path).values():
            if not isinstance(array, h5fast.Array) or not array.shape or array.nbytes > 2**20:
                continue
            key = random_key(rng, array.shape, array.dtype)
            try:
                expected = array[key]
            except OSError, TypeError:
                continue
            assert_same(h5fast.load([array.lazy[key]] * 2)[1], expected)
            compared += 1
    assert compared > 50
