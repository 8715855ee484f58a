"""Sound Blosc2 frames that only h5py's plugin decodes are no damage."""

import h5py
import hdf5plugin
import numpy as np
import pytest
from oracle import assert_same, counting, h5py_read, is_native, write

import h5fast

blosc2 = pytest.importorskip("blosc2")

BLOCK = np.add.outer(np.arange(32), np.arange(32)).astype("f4") // 8


def frame(values=BLOCK, **settings):
    settings = {"filters": [], "splitmode": blosc2.SplitMode.NEVER_SPLIT} | settings
    return blosc2.asarray(values, chunks=values.shape, blocks=(16, 16), cparams=settings)


FRAMES = {
    "zfp": lambda: frame(codec=blosc2.Codec.ZFP_RATE, codec_meta=37),
    "ndlz": lambda: frame(BLOCK.astype("u1"), codec=blosc2.Codec.NDLZ, codec_meta=4),
    "ndcell": lambda: frame(filters=[blosc2.Filter.NDCELL], filters_meta=[4]),
    "nan": lambda: blosc2.nans(BLOCK.shape, "f4"),
}


def with_frame(path, odd, place, chunks=3):
    """Chunk `place` is the odd one."""
    values = np.tile(BLOCK, (chunks, 1)).astype(odd.dtype)
    write(path, values, chunks=BLOCK.shape, **hdf5plugin.Blosc2())
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((32 * place, 0), odd.schunk.to_cframe())
    expected = h5py_read(path, "x")
    assert_same(expected[32 * place :][:32], odd[:])
    return expected


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("kind", FRAMES)
def test_every_way_to_read(tmp_path, kind, place):
    path = tmp_path / "a.h5"
    expected = with_frame(path, FRAMES[kind](), place)
    array, row = h5fast.open(path)["x"], 32 * place + 3
    for key in (..., row, np.s_[::5, 2], np.array([1, 95])):
        assert_same(array[key], expected[key])
    assert_same(array.read_many([40, row])[1], expected[row])
    assert_same(np.concatenate(list(h5fast.Loader(h5fast.Dataset(path, "x"), 20))), expected)
    assert_same(h5fast.load([array.lazy[40], array.lazy[row]])[1], expected[row])
    assert_same(h5fast.Dataset.from_function(lambda i: array.lazy[i], 96)[:], expected)
    assert h5fast.verify(path, against_h5py=True).ok
    assert is_native(path, "x") == (place > 0)
    with counting() as spent:
        assert_same(h5fast.read(path, "x", 40), expected[40])
    assert spent["chunks_decoded"] == 1


def test_the_other_reads_of_the_job_stay_native(tmp_path):
    expected = with_frame(tmp_path / "0.h5", FRAMES["zfp"](), 1)
    write(tmp_path / "0.h5", -expected, "y", chunks=(1, 32), compression="gzip")
    write(tmp_path / "1.h5", -expected, chunks=(1, 32), compression="gzip")
    with counting() as spent:
        both = h5fast.read(tmp_path / "0.h5", ["x", "y"], threads=1)
        joined = h5fast.read(tmp_path / "?.h5", "x", threads=1)
    assert_same(both["x"], expected)
    assert_same(both["y"], -expected)
    assert_same(joined, np.concatenate([expected, -expected]))
    assert spent["chunks_decoded"] + spent["cache_hits"] >= 2 * len(expected)


def test_a_read_that_decodes_while_the_index_is_walked(tmp_path, monkeypatch):
    monkeypatch.setattr(h5fast._stores.lazy, "_LONG_WALK", 1000)
    expected = with_frame(tmp_path / "a.h5", FRAMES["nan"](), 900, chunks=1000)
    assert_same(h5fast.read(tmp_path / "a.h5", "x"), expected)


def test_repack(tmp_path):
    expected = with_frame(tmp_path / "a.h5", FRAMES["zfp"](), 1)
    h5fast.repack(tmp_path / "a.h5", tmp_path / "b.h5")
    assert_same(h5py_read(tmp_path / "b.h5", "x"), expected)


def test_damage_beside_such_a_frame_is_still_found(tmp_path):
    with_frame(tmp_path / "a.h5", FRAMES["zfp"](), 0)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        stored = file["x"].id.read_direct_chunk((64, 0))[1]
        file["x"].id.write_direct_chunk((64, 0), b"\0\0\0" + stored[3:])
    assert {fault.chunk for fault in h5fast.verify(tmp_path / "a.h5").faults} == {(64, 0)}
