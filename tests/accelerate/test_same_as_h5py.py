"""Under `accelerate`, h5py gives the values and errors that it gives without."""

import functools
import zlib

import h5py
import hdf5plugin  # noqa: F401 (the oracle needs its filters)
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import accelerated_eagerly, assert_same, counting, datasets_in, opens, random_key

import h5fast
from h5fast._accelerate import reads

RECORD = np.dtype([("a", "u1"), ("b", ">f8"), ("c", "<i2", (2,)), ("d", "S3")])
ENUM = h5py.enum_dtype({"low": 0, "high": 1}, basetype="<i2")
NUMBERS = ["u1", "i1", "<i2", ">u2", "<i4", "<u8", ">i8", "<f2", "<f4", ">f4", "<f8"]
TYPES = [*NUMBERS, "?", "<c8", "S3", ("<i2", (3,)), RECORD, ENUM]


def outcome(file, name, read):
    try:
        return read(file[name])
    except Exception as error:
        return type(error), str(error)


def assert_unchanged(file, name, *readers):
    """Returns how many of the reads were native."""
    expected = [outcome(file, name, read) for read in readers]
    native = 0
    with accelerated_eagerly():
        for read, theirs in zip(readers, expected, strict=True):
            with counting() as spent:
                ours = outcome(file, name, read)
            native += bool(spent["jobs"])
            pairs = zip(ours, theirs, strict=True) if type(theirs) is list else [(ours, theirs)]
            for a, b in pairs:
                assert_same(a, b)
                if isinstance(b, np.ndarray):
                    assert a.dtype.metadata == b.dtype.metadata
                    assert (a.flags.writeable, a.flags.c_contiguous) == (True, b.flags.c_contiguous)
    return native


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """A file with random bits of each type in three shapes, and the datasets' shapes by name."""
    path, rng, shapes = tmp_path_factory.mktemp("same") / "a.h5", np.random.default_rng(0), {}
    with h5py.File(path, "w") as file:
        for dtype in map(np.dtype, TYPES):
            for shape, chunks in (((40,), (7,)), ((9, 6), None), ((6, 5, 4), (2, 3, 3))):
                raw = rng.integers(
                    2 if dtype == "?" else 256, size=120 * dtype.itemsize, dtype="u1"
                )
                values = np.frombuffer(raw, dtype, np.prod(shape)).reshape(shape + dtype.shape)
                name = str(len(shapes))
                options = {"chunks": chunks, "compression": chunks and "gzip"}
                file.create_dataset(name, shape, dtype, **options)[:5] = values[:5]
                if len(shape) == 1:
                    file[name][...] = values
                shapes[name] = shape
    with h5py.File(path) as file:
        yield file, shapes


@functools.cache
def entries(length):
    """Mostly right for an axis of this length, and otherwise wrong in any way."""
    inside, near = st.integers(-length, length - 1), st.integers(-length - 2, length + 2)
    end = st.none() | near | near.map(np.int16)
    increasing = st.sets(st.integers(0, length - 1), max_size=6).map(sorted)
    lists = increasing | st.lists(near, max_size=4)
    types = st.sampled_from(["i8", "i1", "u2", "u8", ">i4", "f8"])
    masks = st.lists(st.booleans(), min_size=length, max_size=length + 1)
    blocks = st.builds(h5py.MultiBlockSlice, st.integers(0, 2), st.just(3), block=st.integers(1, 3))
    right = st.one_of(inside, st.builds(slice, end, end, st.sampled_from([None, 1, 2, np.int8(3)])))
    other = st.one_of(
        near,
        near.map(np.int32),
        near.map(np.array),
        st.builds(slice, end, end, st.sampled_from([0, -1, 2**40, 2**70, 1.0])),
        lists,
        lists.map(tuple),
        st.builds(lambda each, dtype: np.array(each).astype(dtype), lists, types),
        masks,
        masks.map(np.array),
        blocks,
        st.sampled_from([..., None, True, 1.5, "a", "c", "z", [[0]], range(2), slice("a"), 2**70]),
    )
    return st.sampled_from([right, st.just(slice(None)), increasing, other]).flatmap(lambda x: x)


@st.composite
def keys(draw, shape):
    if not draw(st.integers(0, 15)):
        return np.random.default_rng(draw(st.integers(0, 9))).random(shape) < 0.3
    key = [draw(entries(length)) for length in (*shape, 1)[: draw(st.integers(0, len(shape) + 1))]]
    if not draw(st.integers(0, 4)):
        key.insert(draw(st.integers(0, len(key))), ...)
    return key[0] if len(key) == 1 and draw(st.booleans()) else tuple(key)


def read_direct(dataset, key, dtype=None, padded=False):
    shape = np.shape(dataset[key])
    dest = np.ones((*shape, 2) if padded else shape, dtype or dataset.dtype)
    dataset.read_direct(dest, key, np.s_[..., 1] if padded else None)
    return dest


def test_any_selection(samples):
    file, shapes = samples
    native = []

    @settings(max_examples=400)
    @given(st.sampled_from(list(shapes)), st.sampled_from([*NUMBERS, "?", "S2"]), st.data())
    def check(name, dtype, data):
        key = data.draw(keys(shapes[name]))
        native.append(
            assert_unchanged(
                file,
                name,
                lambda x: x[key],
                lambda x: x.astype(dtype)[key],
                lambda x: x.fields(["d", "c", "b"])[key],
                lambda x: read_direct(x, key),
                lambda x: read_direct(x, key, dtype, padded=True),
            )
        )

    check()
    assert sum(map(bool, native)) > 100
    assert native.count(0) > 50


@pytest.mark.parametrize("block_bytes", [50, 2**20])
def test_every_conversion_of_numbers(samples, monkeypatch, block_bytes):
    monkeypatch.setattr(reads, "_CONVERSION_BYTES", block_bytes)
    for name in list(samples[1])[: 3 * len(NUMBERS) + 3 : 2]:
        readers = [lambda x, dtype=dtype: x.astype(dtype)[1:] for dtype in NUMBERS]
        readers += [lambda x: np.asarray(x, "f4"), lambda x: x.astype("i2")[[0, 3, 4, 5]]]
        assert assert_unchanged(samples[0], name, *readers) >= len(readers) - 3


def test_each_way_to_read_is_native(samples):
    file, shapes = samples
    name = list(shapes)[3 * TYPES.index(RECORD)]
    readers = [
        lambda x: x[...],
        lambda x: x[3],
        lambda x: x["b"],
        lambda x: x[2:30, "d", "a"],
        lambda x: x.fields("c")[[1, 8]],
        lambda x: x.fields("d")[4],
        lambda x: np.asarray(x.fields(["b"])),
        np.asarray,
        list,
    ]
    assert assert_unchanged(file, name, *readers) == len(readers)


def into(dest, *selections):
    def read(dataset):
        made = dest()
        dataset.read_direct(made, *selections)
        return made.copy()

    return read


def test_unusual_destinations(samples):
    def frozen():
        dest = np.ones((9, 6), "u1")
        dest.flags.writeable = False
        return dest

    readers = [
        into(frozen),
        into(lambda: np.ones((9, 6), "u1", "F")),
        into(lambda: np.ones((6, 9), "u1")),
        into(lambda: np.ones((3, 9, 6), "u1")),
        into(lambda: np.ones((9, 6), "u1"), None, np.s_[::-1]),
        into(lambda: np.ones((9, 6), "u1"), np.s_[:2], [1, 5]),
        into(lambda: np.ones((9, 6), "u1"), 0, 9),
        into(lambda: np.ones((9, 6), "U3")),
        into(lambda: np.ones((9, 6), object)),
        into(lambda: [[0] * 6] * 9),
    ]
    assert assert_unchanged(samples[0], "1", *readers) == 0
    strided = into(lambda: np.ones((20, 8), "u1"), np.s_[2:5], np.s_[1:10:3, 2:])
    assert assert_unchanged(samples[0], "1", strided) == 1


def compare_dataset(file, name):
    found = outcome(file, name, lambda x: [x.shape, x.dtype, x.nbytes])
    if type(found) is not list or found[2] > 2**24:
        return 0
    shape, dtype, _ = found
    key = (
        random_key(np.random.default_rng(zlib.crc32(name.encode())), shape, dtype) if shape else ()
    )
    readers = [lambda x: x[()], lambda x: x[key]]
    if dtype.kind in "biuf":
        readers.append(lambda x: x.astype("f4")[key])
    if h5py.check_string_dtype(dtype):
        readers += [lambda x: x.asstr()[()], np.asarray]
    elif shape and not dtype.hasobject:
        readers.append(into(lambda: np.ones(shape, dtype)))
    try:
        return assert_unchanged(file, name, *readers)
    except Exception as error:
        error.add_note(f"{file.filename}: {name}")
        raise


def compare_files(paths):
    """Returns how many datasets were read natively."""
    native = 0
    for path in paths:
        names = datasets_in(path)
        with h5py.File(path) as file:
            native += sum(bool(compare_dataset(file, name)) for name in names)
    return native


def test_hazard_files(edge_files):
    assert compare_files(sorted(edge_files.glob("*.h5"))) > 220


def test_corpus(corpus):
    paths = [path for path in sorted(corpus.rglob("*")) if path.is_file()]
    readable = [path for path in paths if opens(path)]
    assert compare_files(readable) > 1000


@pytest.mark.parametrize(
    "name", ["unknown_filter", "undefined_fill_unwritten", "big_endian_bitfield"]
)
def test_what_h5py_refuses_is_refused_in_its_words(edge_files, name):
    with h5py.File(edge_files / "damaged" / f"{name}.h5") as file:
        assert outcome(file, "x", lambda x: x[...])[0] is OSError
        assert_unchanged(file, "x", lambda x: x[...], lambda x: x[0])


@pytest.mark.parametrize("name", ["deflate_flipped", "decodes_short", "zstd_cut"])
def test_damage_is_reported_after_the_sound_rows(edge_files, name):
    with accelerated_eagerly(), h5py.File(edge_files / "damaged" / f"{name}.h5") as file:
        with pytest.raises(h5fast.CorruptDataError, match=r"'/x'.*chunk at \(1, 0\)"):
            file["x"][...]
        rows = iter(file["x"])
        assert_same(next(rows), file["x"][0])
        with pytest.raises(h5fast.CorruptDataError):
            next(rows)
