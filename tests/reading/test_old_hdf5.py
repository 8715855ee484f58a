"""Clusters often build h5py on an old HDF5. These tests have the present one pass for such."""

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, is_native, write

import h5fast
from h5fast._hdf5 import chunks

VALUES = np.arange(6000).reshape(1500, 4)


@pytest.fixture(autouse=True, params=[(1, 14, 3), (1, 10, 8)], ids=str)
def version(request, monkeypatch):
    monkeypatch.setattr(h5py.version, "hdf5_version_tuple", request.param)
    monkeypatch.setattr(chunks, "_LISTS_CHUNKS", chunks._LISTS_CHUNKS and request.param[1] > 10)


@pytest.mark.parametrize("rows", [1, 100])
def test_chunks_are_read_natively(tmp_path, rows):
    path = write(tmp_path / "a.h5", VALUES, chunks=(rows, 4), compression="gzip")
    with counting() as spent:
        assert_same(h5fast.read(path, "x"), VALUES)
    assert spent["chunks_decoded"] == len(VALUES) // rows


def test_only_chunks_behind_a_user_block_are_left_to_h5py(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("chunked", data=VALUES, chunks=(100, 4))
        file["contiguous"] = VALUES
    assert "user block" in h5fast.explain(tmp_path / "a.h5", "chunked").reason
    assert is_native(tmp_path / "a.h5", "contiguous")
    for values in h5fast.read(tmp_path / "a.h5", ["chunked", "contiguous"]).values():
        assert_same(values, VALUES)


def test_many_chunks_are_not_asked_for_one_by_one(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_CHUNKS_IN_TURN", 1000)
    path = write(tmp_path / "a.h5", VALUES, chunks=(1, 4))
    assert is_native(path, "x") == chunks._LISTS_CHUNKS
    assert_same(h5fast.read(path, "x"), VALUES)
