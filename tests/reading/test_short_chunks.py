"""Some writers, as of nanopore files, store a chunk at an edge without its padding."""

import zlib

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, h5py_read

import h5fast


def shuffled(raw):
    return np.frombuffer(raw, "u1").reshape(-1, 4).T.tobytes()


# The options of the dataset, how a chunk is stored, and its filter mask.
STORAGE = {
    "deflate": ({"compression": "gzip"}, zlib.compress, 0),
    "shuffle": ({"compression": 1, "shuffle": True}, lambda raw: zlib.compress(shuffled(raw)), 0),
    "skipped": ({"compression": "gzip"}, bytes, 1),
}
# The shape, the chunk shape, and the elements of the last chunk up to its last one inside.
GRIDS = {
    "rows": ((1300,), (800,), 500),
    "one chunk": ((3,), (800,), 3),
    "corner": ((7, 330), (4, 200), 2 * 200 + 130),
    "bands": ((90, 11), (90, 2), 89 * 2 + 1),
}


def written(path, storage, grid, spare):
    """Its last chunk has `spare` elements beyond those that it needs."""
    (options, encode, mask), (shape, chunks, needed) = STORAGE[storage], GRIDS[grid]
    values = np.arange(np.prod(shape), dtype="i4").reshape(shape) + 1
    corner = [(length - 1) // side * side for length, side in zip(shape, chunks, strict=True)]
    inside, last = values[tuple(slice(at, None) for at in corner)], np.full(chunks, -1, "i4")
    last[tuple(map(slice, inside.shape))] = inside
    with h5py.File(path, "w") as file:
        limits = (None,) * len(shape)
        x = file.create_dataset("x", data=values, chunks=chunks, maxshape=limits, **options)
        x.id.write_direct_chunk(corner, encode(last.ravel()[: needed + spare].tobytes()), mask)
    return values, tuple(corner)


@pytest.fixture(params=[2**25, 0], ids=["cached", "uncached"])
def cache(request):
    h5fast._core.set_cache_bytes(request.param)
    yield
    h5fast.set_cache(None)


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("storage", STORAGE)
def test_one_that_holds_every_element_is_sound(tmp_path, storage, grid, spare, cache):
    values, _ = written(tmp_path / "a.h5", storage, grid, spare)
    assert_same(h5py_read(tmp_path / "a.h5", "x"), values)
    array = h5fast.open(tmp_path / "a.h5")["x"]
    with counting() as spent:
        for key in (..., -1, -1, np.s_[..., -2:], np.s_[1::2]):
            assert_same(array[key], values[key])
    assert spent["bytes_read"]
    assert h5fast.verify(tmp_path / "a.h5", against_h5py=True).ok


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("storage", STORAGE)
def test_one_element_fewer_is_damage(tmp_path, storage, grid, cache):
    _, corner = written(tmp_path / "a.h5", storage, grid, -1)
    for key in (..., -1):
        with pytest.raises(h5fast.CorruptDataError, match="bytes, not") as caught:
            h5fast.read(tmp_path / "a.h5", "x", key)
        assert caught.value.chunk == corner
    assert [fault.chunk for fault in h5fast.verify(tmp_path / "a.h5").faults] == [corner]


def test_each_file_of_a_join_has_its_own_edge(tmp_path):
    values, _ = written(tmp_path / "a.h5", "shuffle", "rows", 0)
    assert_same(h5fast.read([tmp_path / "a.h5"] * 2, "x"), np.tile(values, 2))


@pytest.mark.parametrize(("kept", "is_sound"), [(5 * 4, True), (6 * 4, False), (7 * 4 + 1, False)])
def test_a_shuffled_stream_without_an_end_mark_may_have_been_cut(tmp_path, kept, is_sound):
    """Its planes would be taken to lie closer together than they do."""
    values, padded = np.arange(13, dtype="i4"), np.arange(8, 16, dtype="i4").tobytes()
    stream = shuffled(padded[:kept]) if is_sound else shuffled(padded)[:kept]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=values, chunks=(8,), compression="lzf", shuffle=True)
        x.id.write_direct_chunk((8,), bytes([kept - 1]) + stream)  # one run of literals
    assert h5fast.verify(tmp_path / "a.h5").ok == is_sound
    if is_sound:
        assert_same(h5fast.read(tmp_path / "a.h5", "x"), values)
