"""What C-Blosc2 would do with a chunk or a setting if h5fast let it."""

import struct

import h5py
import hdf5plugin
import numpy as np
import pytest
from edge_cases import create, plist, plugin
from oracle import assert_same, counting, h5py_read, write
from troubles import in_new_process

import h5fast

VALUES = np.arange(2**20, dtype="i4") // 100


def rewritten(path, options, values, change):
    """A file whose one chunk went through `change`."""
    write(path, values, chunks=values.shape, **options)
    with h5py.File(path, "r+") as file:
        stored = bytearray(file["x"].id.read_direct_chunk((0,))[1])
        change(stored)
        file["x"].id.write_direct_chunk((0,), stored)
    return path


@pytest.mark.parametrize(
    ("place", "value"),
    [(31, 0x40), (31, 0x08), (31, 0x80), (30, 1), (16, 32), (16, 33), (16, 200), (2, 0xC5)],
    ids=["unwritten", "lazy", "probed", "ragged", "ndcell", "ndmean", "user filter", "plugin"],
)
def test_a_header_that_no_filter_writes_is_damage(tmp_path, place, value):
    def change(frame):
        frame[struct.unpack_from(">I", frame, 11)[0] + place] = value

    path = rewritten(tmp_path / "a.h5", hdf5plugin.Blosc2(), VALUES[:5000], change)
    with pytest.raises(h5fast.CorruptDataError, match="Blosc"):
        h5fast.read(path, "x")


@pytest.mark.parametrize("place", [25, 26, 30, 58, 70, 73, 92, -20, -27])
def test_damage_that_decoding_would_not_meet_is_an_error_too(tmp_path, place):
    def change(frame):
        frame[place] ^= 0x88

    path = rewritten(tmp_path / "a.h5", hdf5plugin.Blosc2(), VALUES[:5000], change)
    with pytest.raises(h5fast.CorruptDataError, match="Blosc"):
        h5fast.read(path, "x")


@pytest.mark.parametrize(
    ("place", "value"),
    [(31, 0x10), (31, 0x20), (29, 2)],
    ids=["all zeros", "all NaN", "a shuffle of other elements"],
)
def test_a_blosc2_chunk_leaves_nothing_behind_for_a_blosc_chunk(tmp_path, place, value):
    def change(frame):
        frame[struct.unpack_from(">I", frame, 11)[0] + place] = value

    values = VALUES[:5000]
    first = rewritten(tmp_path / "a.h5", hdf5plugin.Blosc2(), values, change)
    second = write(tmp_path / "b.h5", values, chunks=values.shape, **hdf5plugin.Blosc())
    assert not np.array_equal(h5fast.read(first, "x", threads=1), values)
    assert_same(h5fast.read(second, "x", threads=1), values)


@pytest.mark.parametrize("dtype", ["S24", "u8"], ids=["wide elements", "short block"])
def test_old_chunks_that_do_not_say_that_they_are_unsplit(tmp_path, dtype):
    def clear_flag(chunk):
        assert chunk[2] & 0x12 == 0x10
        chunk[2] ^= 0x10

    values = VALUES[:100].astype(dtype)
    path = rewritten(tmp_path / "a.h5", hdf5plugin.Blosc(), values, clear_flag)
    with counting() as spent:
        assert_same(h5fast.read(path, "x"), h5py_read(path, "x"))
    assert spent["chunks_decoded"] == 1


@pytest.mark.parametrize("shape", [(2**22,), (2**11, 2**11)])
@pytest.mark.parametrize("value", [0, 7])
def test_a_large_chunk_of_one_value_is_no_false_claim(tmp_path, shape, value):
    values = np.full(shape, value, "u1")
    path = write(tmp_path / "a.h5", values, chunks=shape, **hdf5plugin.Blosc2("zstd", 9))
    assert_same(h5fast.read(path, "x"), values)


@pytest.mark.parametrize(
    "options",
    [hdf5plugin.Blosc(), hdf5plugin.Blosc2(), hdf5plugin.Blosc2(filters=hdf5plugin.Blosc2.DELTA)],
    ids=["blosc", "blosc2", "delta"],
)
@pytest.mark.linux("/proc/self/task")
def test_the_library_starts_no_threads_that_a_fork_would_lose(tmp_path, options):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        create(file, "x", VALUES.shape, "i4", plist(VALUES.shape, [plugin(options)]))[:] = VALUES
    printed = in_new_process(
        """
        _core.set_cache_bytes(0)
        array = h5fast.open(sys.argv[1])["x"]
        threads = len(os.listdir("/proc/self/task"))
        print(array.read(threads=1).sum(), len(os.listdir("/proc/self/task")) - threads)
        print(array.read(threads=3).sum())
        """,
        path,
        BLOSC_NTHREADS="4",
    )
    assert printed.split() == [str(VALUES.sum()), "0", str(VALUES.sum())]
