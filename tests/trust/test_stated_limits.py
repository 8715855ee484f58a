"""Past a limit, or when a chunk lies about its size, the refusal needs little memory."""

import math
import struct

import h5py
import hdf5plugin
import numpy as np
import pytest
from edge_cases import DEFLATE, FLETCHER32, LZ4, LZF, SHUFFLE, ZSTD, create, plist, plugin, put
from oracle import assert_same, is_native, write
from troubles import in_new_process, unsanitized

import h5fast
from h5fast import _core
from h5fast._catalog import saved
from h5fast._hdf5 import chunks

pytestmark = unsanitized

SMALL, HUGE = 4096, 2**30
PIPELINES = {
    "shuffle": [SHUFFLE],
    "fletcher32": [FLETCHER32],
    "deflate": [DEFLATE],
    "deflate twice": [DEFLATE, DEFLATE],
    "shuffle, lzf, fletcher32": [SHUFFLE, LZF, FLETCHER32],
    "lzf": [LZF],
    "lz4": [LZ4],
    "zstd": [ZSTD],
    "bitshuffle": [plugin(hdf5plugin.Bitshuffle(cname="none"))],
    "bitshuffle lz4": [plugin(hdf5plugin.Bitshuffle(cname="lz4"))],
    "bitshuffle zstd": [plugin(hdf5plugin.Bitshuffle(cname="zstd"))],
    "blosc": [plugin(hdf5plugin.Blosc())],
    "blosc2": [plugin(hdf5plugin.Blosc2())],
}


def first_values(path, names, mebibytes=128):
    script = f"""
        limit_memory({mebibytes})
        for name in sys.argv[2:]:
            print(outcome(lambda: h5fast.read(sys.argv[1], name, np.s_[:3], threads=1)))
    """
    return dict(zip(names, in_new_process(script, path, *names).splitlines(), strict=True))


def claiming_much(name, stored):
    """The chunk with HUGE wherever its own headers state its size."""
    if name == "zstd":  # a frame of one segment, with a four-byte size
        return stored[:4] + b"\xa0" + struct.pack("<I", HUGE) + stored[7:]
    for form in ">I", "<I":
        stored = (
            stored[:160].replace(struct.pack(form, SMALL), struct.pack(form, HUGE)) + stored[160:]
        )
    return stored


@pytest.mark.parametrize("lying_headers", [False, True])
@pytest.mark.linux("a limit on the address space")
def test_a_small_chunk_that_claims_to_be_huge(tmp_path, lying_headers):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        for name, filters in PIPELINES.items():
            small = put(file, f"small {name}", np.arange(SMALL).astype("u1"), (SMALL,), filters)
            small.flush()
            mask, stored = small.id.read_direct_chunk((0,))
            if lying_headers and name == "blosc2":
                # With one huge block too it could be a run of one value, for all that headers say.
                stored = claiming_much(name, stored[:105]) + stored[105:]
            elif lying_headers:
                stored = claiming_much(name, stored)
            huge = create(file, name, (HUGE,), "u1", plist((HUGE,), filters))
            huge.id.write_direct_chunk((0,), stored, mask)
    for name, outcome in first_values(path, list(PIPELINES)).items():
        assert outcome.startswith("CorruptDataError"), (name, outcome)


@pytest.mark.linux("a limit on the address space")
def test_the_size_of_a_chunk(tmp_path):
    size = _core.MOST_CHUNK_BYTES
    path, side = tmp_path / "a.h5", math.gcd(size, 2**18)
    with h5py.File(path, "w", libver="latest") as file:
        shape = (size // side, side)
        dataset = create(file, "x", shape, "u1", plist(shape, [DEFLATE]))
        dataset.id.write_direct_chunk((0, 0), b"too short")
    assert "CorruptDataError" in first_values(path, ["x"])["x"]


@pytest.mark.linux("a limit on the address space")
def test_a_grid_of_far_more_chunks_than_are_stored_costs_nothing(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (2**50,), "i4", chunks=(2,), compression=1, fillvalue=7)
        dataset[:2] = dataset[-2:] = 1, 2
    assert first_values(path, ["x"]) == {"x": "[1, 2, 7]"}
    assert is_native(path, "x")
    assert h5fast.read(path, "x", np.s_[-3:]).tolist() == [7, 1, 2]


@pytest.mark.parametrize("count", [100, 2 * chunks.MANY_CHUNKS])
def test_past_the_most_stored_chunks_h5py_reads(tmp_path, monkeypatch, count):
    values = np.arange(count)
    path = write(tmp_path / "a.h5", values, chunks=(1,))
    monkeypatch.setattr(chunks, "MOST_CHUNKS", count)
    assert is_native(path, "x")
    monkeypatch.setattr(chunks, "MOST_CHUNKS", count - 1)
    array = h5fast.open(path)["x"]
    assert f"over {count - 1} chunks" in array._store.reason()
    assert_same(array[...], values)


@pytest.mark.parametrize("length", [saved.MOST_HEADER_BYTES + 1, 2**64 - 1])
@pytest.mark.linux("a limit on the address space")
def test_the_size_of_an_index_header(tmp_path, length):
    path, index = write(tmp_path / "a.h5", np.arange(9)), tmp_path / "index"
    h5fast.build_index(path, index)
    with index.open("r+b") as file:
        file.seek(16)
        file.write(struct.pack("<Q", length))
    printed = in_new_process(
        """
        limit_memory(32)
        print(outcome(lambda: h5fast.open(sys.argv[1], index=sys.argv[2])["x"][:]))
        """,
        path,
        index,
    )
    assert printed.startswith("ValueError") and "over the limit" in printed


@pytest.mark.linux("a limit on the address space")
def test_h5py_reads_a_dataset_of_too_many_bytes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2**60,), "i4", chunks=(2,), fillvalue=7)[:2] = 1, 2
    assert not is_native(tmp_path / "a.h5", "x")
    assert first_values(tmp_path / "a.h5", ["x"]) == {"x": "[1, 2, 7]"}


def test_the_number_of_threads(tmp_path):
    path = write(tmp_path / "a.h5", np.arange(9))
    assert_same(h5fast.read(path, "x", threads=1024), np.arange(9))
    with pytest.raises(ValueError, match="from 1 to 1024"):
        h5fast.read(path, "x", threads=1025)
