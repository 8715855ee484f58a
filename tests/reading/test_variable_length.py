"""Strings and sequences of variable length, which the core reads from HDF5's global heap."""

import os
import struct
import time

import h5py
import numpy as np
import pytest
from h5py import h5f, h5p
from oracle import (
    assert_same,
    counting,
    h5py_read,
    is_native,
    random_key,
    through_pickle,
    write,
)

import h5fast
from h5fast._engine.work import Work
from h5fast._stores.result import plan_read

TEXT = h5py.string_dtype()
BYTES = h5py.vlen_dtype("u1")
RECORD = np.dtype([("a", "u1"), ("b", "<f8")], align=True)
NATIVE_ITEMS = ["u1", "i2", "i8", "f2", "f4", "g", "c8", "?", "S3", "V5", RECORD]
NATIVE_ITEMS.append(h5py.enum_dtype({"low": 0, "high": 1}, "i2"))


def values_of(dtype, count, seed=0, longest=40):
    rng, items = np.random.default_rng(seed), h5py.check_vlen_dtype(dtype)
    values = np.empty(count, object)
    for i, length in enumerate(rng.integers(longest, size=count)):
        numbers = rng.integers(1, 100, length)
        values[i] = "".join(map(chr, numbers * 3)) if items is str else numbers.astype(items)
    return values


def fill(dataset, values):
    for place, value in zip(np.ndindex(dataset.shape), values, strict=False):
        dataset[place] = value


def write_values(path, dtype=TEXT, shape=(30,), seed=0, longest=40, written=None, **options):
    with h5py.File(path, "a") if isinstance(path, os.PathLike) else path as file:
        dataset = file.create_dataset("x", shape, dtype, **options)
        fill(dataset, values_of(dtype, dataset.size if written is None else written, seed, longest))
    return path


def with_sizes(path, sizes=(8, 8), user_block=0):
    properties = h5p.create(h5p.FILE_CREATE)
    properties.set_sizes(*sizes)
    properties.set_userblock(user_block)
    return h5py.File(h5f.create(os.fsencode(path), fcpl=properties))


def assert_native_and_same(path, key=...):
    with counting() as spent:
        actual = h5fast.open(path)["x"][key]
    assert spent["collections_read"]
    assert_same(actual, h5py_read(path, "x", key))


@pytest.mark.parametrize("dtype", [TEXT, h5py.vlen_dtype("f4")], ids=["text", "ragged"])
@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (3, 2, 4)}, {"chunks": (2, 5, 3), "compression": "gzip", "shuffle": True}],
    ids=["contiguous", "chunked", "gzip"],
)
def test_any_selection(tmp_path, dtype, options):
    path = write_values(tmp_path / "a.h5", dtype, (11, 5, 4), written=150, **options)
    assert_native_and_same(path)
    rng, array = np.random.default_rng(0), h5fast.open(path)["x"]
    keys = [random_key(rng, array.shape, array.dtype) for _ in range(60)]
    with h5py.File(path) as file:
        whole = file["x"][...]
        expected = [file["x"][key] for key in keys]
    for key in np.s_[::-1, 1, ::-2], np.s_[[7, 0, 7], ::-1], rng.random(whole.shape) < 0.2:
        keys.append(key)
        expected.append(whole[key])
    for key, together, wanted in zip(keys, array.read_many(keys), expected, strict=True):
        assert_same(array[key], wanted)
        assert_same(h5fast.read(path, "x", key), wanted)
        assert_same(together, wanted)


@pytest.mark.parametrize("items", NATIVE_ITEMS, ids=str)
def test_arrays_are_as_h5py_makes_them(tmp_path, items):
    path = write_values(tmp_path / "a.h5", h5py.vlen_dtype(np.dtype(items)), (9,), written=8)
    assert_native_and_same(path)
    for ours, theirs in zip(h5fast.read(path, "x"), h5py_read(path, "x"), strict=True):
        assert ours.dtype.metadata == theirs.dtype.metadata
        assert ours.flags.writeable and ours.flags.owndata and ours.flags.aligned


@pytest.mark.parametrize(
    ("dtype", "value", "reason"),
    [
        (h5py.vlen_dtype(">i4"), np.arange(3, dtype=">i4"), "sequences of >i4"),
        (np.dtype([("n", "i4"), ("s", TEXT)]), (1, "a"), "inside another type"),
        (np.dtype((TEXT, (2,))), np.array(["a", "b"], object), "inside another type"),
    ],
)
def test_other_types_stay_with_h5py(tmp_path, dtype, value, reason):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2,), dtype)[0] = value
    assert reason in h5fast.explain(tmp_path / "a.h5", "x").reason
    assert_same(h5fast.read(tmp_path / "a.h5", "x"), h5py_read(tmp_path / "a.h5", "x"))


@pytest.mark.parametrize("chunks", [None, (4,)])
@pytest.mark.parametrize("sizes", [(8, 8), (4, 4), (2, 8), (8, 2), (4, 8)])
def test_user_blocks_and_other_sizes(tmp_path, sizes, chunks):
    is_old = chunks and h5py.version.hdf5_version_tuple < (1, 14, 4)
    write_values(with_sizes(tmp_path / "a.h5", sizes, 0 if is_old else 1024), chunks=chunks)
    assert_native_and_same(tmp_path / "a.h5")


def test_a_string_ends_at_its_first_nul(tmp_path):
    path = write(tmp_path / "a.h5", ["left-right", "-all", ""], dtype=TEXT)
    path.write_bytes(path.read_bytes().replace(b"t-r", b"t\0r").replace(b"-all", b"\0all"))
    assert_native_and_same(path)
    assert h5fast.read(path, "x").tolist() == [b"left", b"", b""]


@pytest.mark.parametrize("dtype", [TEXT, BYTES])
@pytest.mark.parametrize("chunks", [None, (4,)])
def test_a_dataset_that_was_never_written(tmp_path, dtype, chunks):
    path = write_values(tmp_path / "a.h5", dtype, written=0, chunks=chunks)
    assert is_native(path, "x")
    assert_same(h5fast.read(path, "x"), h5py_read(path, "x"))


def test_fill_values(tmp_path):
    whole = write_values(tmp_path / "a.h5", shape=(8,), written=5, chunks=(4,), fillvalue="none")
    assert_native_and_same(whole)
    gap = write_values(tmp_path / "b.h5", shape=(8,), written=3, chunks=(4,), fillvalue="none")
    assert "fill value" in h5fast.explain(gap, "x").reason
    assert_same(h5fast.read(gap, "x", np.s_[:4]), h5py_read(gap, "x", np.s_[:4]))


@pytest.mark.parametrize("threads", [1, 3])
def test_each_collection_is_read_once(tmp_path, threads):
    path = write(tmp_path / "a.h5", [f"{n:040}" for n in range(20_000)], dtype=TEXT)
    rows = np.random.default_rng(0).permutation(20_000).reshape(100, -1)
    with counting() as spent:
        found = h5fast.open(path)["x"].read_many(list(rows), threads=threads)
    assert spent["collections_read"] == path.read_bytes().count(b"GCOL")
    assert_same(np.array(found), h5py_read(path, "x")[rows])


@pytest.mark.parametrize("dtype", [TEXT, BYTES])
def test_large_values(tmp_path, dtype):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        sizes = 3_000_001, 5, 300_000, 70_000, 4064
        values = [np.resize(np.arange(1, 120, dtype="u1"), size) for size in sizes]
        fill(
            file.create_dataset("x", (5,), dtype), values if dtype is BYTES else map(bytes, values)
        )
    for key in (..., 0, 2):
        assert_native_and_same(tmp_path / "a.h5", key)
    first, again = h5fast.read(tmp_path / "a.h5", "x", [0, 0])
    assert first is not again
    assert_same(first, again)


def test_values_that_were_overwritten(tmp_path):
    path = write_values(tmp_path / "a.h5", shape=(300,))
    with h5py.File(path, "a") as file:
        file["x"][::3] = values_of(TEXT, 100, seed=1, longest=90)
    assert_native_and_same(path)


@pytest.mark.parametrize("key", [7, np.s_[:]])
def test_a_dataset_of_many_chunks(tmp_path, key):
    write(tmp_path / "a.h5", list(map(str, range(12_000))), dtype=TEXT, chunks=(1,))
    assert_native_and_same(tmp_path / "a.h5", key)


def test_an_output_of_any_strides_lets_go_of_what_it_held(tmp_path):
    path = write_values(tmp_path / "a.h5", shape=(6,))
    gone = []
    out = np.zeros(6, [("pad", "u1"), ("x", object)])["x"][::-1]
    out[2] = type("Noted", (), {"__del__": lambda _: gone.append(True)})()
    assert h5fast.read(path, "x", out=out) is out
    assert gone and out.tolist() == h5py_read(path, "x").tolist()


@pytest.fixture
def shards(tmp_path):
    """Files of which no two are alike, and their joined values."""
    ragged = h5py.vlen_dtype("i4")
    write_values(tmp_path / "0.h5", ragged, (0,))
    write_values(with_sizes(tmp_path / "1.h5", user_block=512), ragged, seed=1)
    write_values(tmp_path / "2.h5", ragged, seed=2, chunks=(7,), compression="gzip")
    write_values(with_sizes(tmp_path / "3.h5", (4, 4)), ragged, seed=3)
    write_values(tmp_path / "4.h5", h5py.vlen_dtype(">i4"), seed=4)
    write_values(with_sizes(tmp_path / "5.h5", (8, 4)), ragged, seed=5)
    paths = sorted(tmp_path.glob("*.h5"))
    return paths, np.concatenate([h5py_read(path, "x") for path in paths])


@pytest.mark.parametrize("index", [None, "all.h5idx"])
def test_joined_files(shards, tmp_path, index):
    paths, expected = shards
    rows = np.random.default_rng(0).integers(len(expected), size=200)
    array = through_pickle(h5fast.open(paths, index=index and tmp_path / index)["x"])
    for key in (..., rows, np.s_[::-7], 31):
        with counting() as spent:
            assert_same(array[key], expected[key])
        assert spent["collections_read"]
    assert "addresses have another size" in array._store.reason()


def test_a_loader(shards):
    paths, expected = shards
    with counting() as spent:
        batches = list(h5fast.Loader(h5fast.Dataset(paths, "x"), 16))
    assert spent["collections_read"]
    found = [value for batch in batches for value in batch]
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(np.asarray(ours), theirs)


def started(path):
    work = Work()
    result = plan_read(work, h5fast.open(path)["x"]._store, ...)
    return work.submit(2), result


def test_the_heap_is_read_while_nobody_waits(tmp_path):
    path = write_values(tmp_path / "a.h5")
    before = h5fast._core.counters()["collections_read"]
    pending, result = started(path)
    for _ in range(6000):
        if was_read := h5fast._core.counters()["collections_read"] > before:
            break
        time.sleep(0.01)
    assert was_read
    pending.wait()
    pending.wait()
    assert_same(result(), h5py_read(path, "x"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_read_that_was_forked_during_its_job(tmp_path):
    path = write_values(tmp_path / "a.h5", BYTES, (200,), longest=20_000)
    expected = list(map(bytes, h5py_read(path, "x")))
    for _ in range(10):
        pending, result = started(path)
        if not (child := os.fork()):
            try:
                pending.wait()
                os._exit(list(map(bytes, result())) != expected)
            finally:
                os._exit(2)
        pending.cancel()
        assert os.waitpid(child, 0)[1] == 0


def test_a_file_that_changed(tmp_path):
    array = h5fast.open(write_values(tmp_path / "a.h5"))["x"]
    array[0]
    write(tmp_path / "a.h5", np.arange(1000), "other")
    with pytest.raises(h5fast.FileChangedError):
        array[0]


@pytest.mark.parametrize("size", [24, 400_000])
@pytest.mark.parametrize(
    ("part", "offset", "replacement"),
    [
        pytest.param("reference", 0, b"\xff" * 4, id="length past the file"),
        pytest.param("reference", 0, b"\x08", id="shorter length"),
        pytest.param("reference", 0, bytes(4), id="no length"),
        pytest.param("reference", 4, b"\xff" * 8, id="address past the file"),
        pytest.param("reference", 4, bytes(8), id="no address"),
        pytest.param("reference", 12, b"\x63", id="unknown number"),
        pytest.param("reference", 12, bytes(4), id="number of the free space"),
        pytest.param("reference", 14, b"\x01", id="number of over 16 bits"),
        pytest.param("collection", 0, b"X", id="signature"),
        pytest.param("collection", 4, b"\x02", id="version"),
        pytest.param("collection", 8, bytes(8), id="collection of no size"),
        pytest.param("collection", 8, b"\x28\0\0", id="collection that ends in the value"),
        pytest.param("collection", 8, b"\xff" * 8, id="collection past the file"),
        pytest.param("collection", 16, bytes(2), id="early free space"),
        pytest.param("collection", 16, b"\x63", id="other number"),
        pytest.param("collection", 24, bytes(8), id="object of no size"),
        pytest.param("collection", 24, b"\xff" * 8, id="object past the file"),
    ],
)
def test_damage_is_named(tmp_path, size, part, offset, replacement):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (4,), BYTES, chunks=(2,))[3] = np.ones(size, "u1")
        reference = file["x"].id.get_chunk_info(0).byte_offset + 16
    data = bytearray(path.read_bytes())
    start = offset + (reference if part == "reference" else data.index(b"GCOL"))
    struct.pack_into(f"{len(replacement)}s", data, start, replacement)
    path.write_bytes(data)
    with pytest.raises(h5fast.CorruptDataError, match=r"a\.h5', dataset '/x'.*heap"):
        h5fast.read(path, "x")
    assert not h5fast.read(path, "x", 2).size
    (fault,) = h5fast.verify(path, against_h5py=True).faults
    assert "heap" in fault.cause and fault.rows == (2, 4)


def test_verify_passes_a_sound_file(tmp_path):
    path = write_values(tmp_path / "a.h5", chunks=(7,), compression="gzip")
    assert not h5fast.verify(path, against_h5py=True).faults
    assert h5fast.explain(path, "x").native
