import multiprocessing
from collections import namedtuple

import h5py
import numpy as np
import pytest
import shards
from numpy.testing import assert_array_equal
from oracle import through_pickle
from shards import counted, rows_of

import h5fast


def test_fields_are_a_name_a_list_or_a_dict(tmp_path):
    paths = shards.write(tmp_path, [3, 0, 4])
    assert len(h5fast.Dataset(paths, "x")) == 7
    assert_array_equal(h5fast.Dataset(paths, "x")[5], rows_of(5), strict=True)
    assert list(h5fast.Dataset(tmp_path / "part-*.h5", ["x", "id"])[5]) == ["x", "id"]
    assert h5fast.Dataset(h5fast.open(paths), {"a": "id", "b": "id"})[-1] == {"a": 6, "b": 6}
    assert list(h5fast.Dataset(paths, "id")) == list(range(7))


def test_a_set_of_paths_or_fields_has_the_same_order_in_every_process(tmp_path):
    data = h5fast.Dataset(set(shards.write(tmp_path, [1] * 9)), {"x", "id"})
    assert shards.ids([data[:]]) == [list(range(9))]
    assert list(data[0]) == ["id", "x"]


def test_a_batch_of_many_fields_and_files_is_one_job(tmp_path):
    data = shards.dataset(tmp_path, [5, 5])
    assert shards.ids([data[[7, 1, -1, 1]]]) == [[7, 1, 9, 1]]
    assert counted("jobs", lambda: data[[8, 0, 4]]) == 1
    assert counted("jobs", lambda: data.__getitems__([8, 0, 4])) == 1
    assert [sample["id"] for sample in data.__getitems__([8, 0, 4])] == [8, 0, 4]


@pytest.mark.parametrize(
    "index",
    [np.int8(3), np.uint64(3), np.array(3), [], range(2, 5), np.array([6, 2], "u1"), [3],
     slice(None, None, -2), np.arange(7) % 2 == 0],
)  # fmt: skip
def test_indices_select_what_they_do_in_numpy(tmp_path, index):
    data = h5fast.Dataset(shards.write(tmp_path, [7]), "x")
    assert_array_equal(data[index], rows_of(range(7))[index], strict=True)


@pytest.mark.parametrize(
    ("index", "error"),
    [(7, IndexError), (-8, IndexError), (2**70, IndexError), ([0, 7], IndexError),
     (np.array([2**64 - 1], "u8"), IndexError), (1.0, TypeError), ([1.0], TypeError),
     (np.array(1.0), TypeError), ("x", TypeError), (None, TypeError), ((1, 2), TypeError),
     ([[1]], TypeError), ([True, False], IndexError)],
)  # fmt: skip
def test_bad_indices_are_refused(tmp_path, index, error):
    with pytest.raises(error):
        shards.dataset(tmp_path, [7])[index]


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"window": 4}, [0, 4, 12]),
        ({"window": 4, "stride": 3}, [0, 3, 6, 12, 15]),
        ({"window": 2, "stride": 6}, [0, 6, 10, 12]),
        ({"window": 1, "stride": 9}, [0, 9, 10, 12]),
        ({"window": 2, "starts": [17, 0, 10, 0]}, [17, 0, 10, 0]),
    ],
)
def test_windows_never_cross_a_file(tmp_path, options, starts):
    data = shards.dataset(tmp_path, [10, 0, 2, 7], chunk=3, **options)
    expected = np.add.outer(starts, np.arange(options["window"])).tolist()
    assert shards.ids(data) == expected
    assert shards.ids([data[:]]) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"window": "files"}, '"file"'),
        ({"window": 11}, "longest file has 10"),
        ({"window": 2, "stride": 0}, "stride must be at least 1"),
        ({"stride": 2}, "need a window"),
        ({"window": "file", "starts": [0]}, "need a window"),
        ({"window": 2, "stride": 1, "starts": [0]}, "not both"),
        ({"window": 2, "starts": [0, 9]}, r"starts\[1\].*cross the end of a file"),
        ({"window": 2, "starts": [14]}, "15 rows"),
        ({"window": 2, "starts": [-1]}, "15 rows"),
    ],
)
def test_impossible_windows_name_their_cause(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        shards.dataset(tmp_path, [10, 5], **options)


def test_fields_that_would_slip_against_each_other_are_refused(tmp_path):
    for name, lengths in (("a", (3, 4)), ("b", (4, 3))):
        with h5py.File(tmp_path / f"{name}.h5", "w") as f:
            f["x"], f["y"] = np.zeros(lengths[0]), np.zeros(lengths[1])
    for source in ("a.h5", "*.h5"):
        with pytest.raises(ValueError, match="'x' has 3 rows and 'y' has 4"):
            h5fast.Dataset(tmp_path / source, ["x", "y"])
    with pytest.raises(KeyError, match="z"):
        h5fast.Dataset(tmp_path / "a.h5", ["x", "z"])
    with pytest.raises(ValueError, match="fields is empty"):
        h5fast.Dataset(tmp_path / "a.h5", [])


@pytest.fixture
def recordings(tmp_path):
    """Whole-file samples: signals of 6, 6, 0 and 9 rows, and one label each."""
    with h5py.File(tmp_path / "r.h5", "w") as f:
        for number, length in enumerate([6, 6, 0, 9]):
            f[f"p{number}/signal"] = np.full((length, 2), number, ">i2")
            f[f"p{number}/label"] = [number]
    fields = {"signal": "*/signal", "label": "*/label"}
    return lambda **options: h5fast.Dataset(tmp_path / "r.h5", fields, window="file", **options)


def test_a_field_of_unequal_samples_is_a_list_even_where_a_batch_is_even(recordings):
    data = recordings()
    assert [len(sample["signal"]) for sample in data] == [6, 6, 0, 9]
    for batch in (data[[0, 1]], next(iter(h5fast.Loader(data, 2)))):
        assert isinstance(batch["signal"], list)
        assert_array_equal(batch["signal"][1], np.ones((6, 2), "i2"), strict=True)
        assert_array_equal(batch["label"], np.array([[0], [1]]), strict=True)


def test_a_transform_decides_whether_unequal_samples_stack(recordings):
    assert isinstance(recordings(transform=lambda s: s["signal"] * 2)[[0, 1]], list)
    padded = recordings(transform=lambda s: np.resize(s["signal"], (9, 2)))
    assert padded[[0, 1]].shape == padded[[2, 3]].shape == (2, 9, 2)


def test_fields_that_only_h5py_reads_come_beside_native_ones(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f["name"] = ["a", "bé", "", "dddd"]
        f["n"] = np.arange(4)
        tokens = f.create_dataset("tokens", (4,), h5py.vlen_dtype("i4"))
        for row, length in enumerate([2, 2, 0, 3]):
            tokens[row] = np.arange(length)
    for transform in (None, dict):
        data = h5fast.Dataset(tmp_path / "a.h5", ["name", "n", "tokens"], transform=transform)
        assert data[1]["name"] == "bé".encode()
        first, second = h5fast.Loader(data, 2)
        assert second["name"].tolist() == [b"", b"dddd"]
        assert second["n"].tolist() == [2, 3]
        assert isinstance(first["tokens"], list)
        assert [t.tolist() for t in second["tokens"]] == [[], [0, 1, 2]]


Pair = namedtuple("Pair", "x extra")


def test_a_batch_has_the_structure_that_the_transform_gives(tmp_path):
    def transform(sample):
        return Pair(sample["x"][::-1], {"n": int(sample["id"]), "list": [1, 2, 3], "text": "t"})

    batch = shards.dataset(tmp_path, [5], transform=transform)[[4, 2]]
    assert_array_equal(batch.x, rows_of([4, 2])[:, ::-1], strict=True)
    assert batch.extra["n"].tolist() == [4, 2]
    assert batch.extra["list"].tolist() == [[1, 2, 3]] * 2
    assert batch.extra["text"].tolist() == ["t", "t"]


def test_a_transform_that_raises_stop_iteration_does_not_shorten_the_batch(tmp_path):
    data = shards.dataset(tmp_path, [8], transform=lambda sample: next(iter(range(sample["id"]))))
    with pytest.raises(StopIteration):
        data[[2, 0, 1]]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(h5fast.Loader(data, 4))


class Negating:
    def __getitem__(self, index):
        assert type(index) is int
        return -super().__getitem__(index)


class Negated(Negating, h5fast.Dataset):
    pass


class Shifted(Negated):
    def __getitem__(self, index):
        assert type(index) is int
        return super().__getitem__((index + 1) % len(self))


class Doubled(h5fast.Dataset):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index // 2)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(Negated, [0, -2, -4]), (Shifted, [-2, -4, 0]), (Doubled, [0, 0, 2, 2, 4, 4])],
)
def test_a_subclass_is_honoured_and_given_single_indices(tmp_path, kind, expected):
    data = kind(shards.write(tmp_path, [3]), "id", transform=lambda x: 2 * x)
    everything = list(range(len(data)))
    assert data[everything].tolist() == data.__getitems__(everything) == expected
    assert shards.flat(h5fast.Loader(data, 2)) == expected
    assert sorted(shards.flat(h5fast.Loader(data, 2, shuffle="chunks"))) == sorted(expected)


class Counted(h5fast.Dataset):
    def __len__(self):
        return self.count


@pytest.mark.parametrize("shuffle", [False, "chunks"])
def test_a_subclass_that_overrides_only_its_length_gives_its_first_samples(tmp_path, shuffle):
    data = Counted(shards.write(tmp_path, [200], chunk=8), "id")
    data.count = 45
    assert sorted(shards.flat(h5fast.Loader(data, 7, shuffle=shuffle))) == list(range(45))
    data.count = 201
    for use in (lambda: list(h5fast.Loader(data, 7, shuffle=shuffle)), lambda: data[[200]]):
        with pytest.raises(ValueError, match="override __getitem__"):
            use()


def test_a_subclass_still_reads_a_batch_in_one_job(tmp_path):
    data = Negated(shards.write(tmp_path, [50]), "id")
    data[:]
    assert counted("jobs", lambda: data[:]) == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_reads_a_dataset_that_its_parent_has_used(tmp_path, method):
    data = shards.dataset(tmp_path, [6, 6], chunk=4, window=2)
    expected = shards.ids(through_pickle(data))
    assert shards.ids(data) == expected == np.arange(12).reshape(6, 2).tolist()
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert shards.ids(pool.map(data.__getitem__, range(6))) == expected
