"""A saved index of remote files, and pickles of remote handles, as a release wrote them."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from object_server import Served
from oracle import assert_same, h5py_read

import h5fast

FIXTURES = Path(__file__).parents[1] / "fixtures"
PICKLED_ROOT = b"http://127.0.0.1:00000"


@pytest.fixture
def served(tmp_path):
    for name in ("0.h5", "1.h5"):
        os.utime(shutil.copy(FIXTURES / "index_v2" / name, tmp_path), (10**9, 10**9))
    with Served(tmp_path) as served:
        served.set(validators=["Last-Modified"], needs="signature=dummy")
        yield served


def expected(folder):
    return np.concatenate([h5py_read(folder / name, "x") for name in ("0.h5", "1.h5")])


def test_a_saved_index(served, tmp_path):
    index = Path(shutil.copy(FIXTURES / "remote_v2" / "all.h5idx", tmp_path))
    before, urls = index.read_bytes(), [f"{served.root}/{n}.h5?signature=dummy" for n in range(2)]
    assert_same(h5fast.open(urls, index=index)["x"][...], expected(tmp_path))
    assert index.read_bytes() == before


def test_pickled_handles(served, tmp_path):
    pickled = (FIXTURES / "remote_v2" / "handles.pickle").read_bytes()
    assert len(served.root) == len(PICKLED_ROOT)
    file, array, in_memory = pickle.loads(pickled.replace(PICKLED_ROOT, served.root.encode()))
    assert b"signature=dummy" not in pickle.dumps([file, array])
    for each in (file["x"], array, in_memory):
        assert_same(each[...], expected(tmp_path))
