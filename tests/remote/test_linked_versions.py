"""A handle keeps the versions of the other files that its remote file names."""

import os

import h5py
import numpy as np
import pytest
from oracle import assert_same, h5py_read, through_pickle

import h5fast

BYTE_COUNT = 2**18


@pytest.mark.parametrize("file_count", [1, 2])
def test_external_storage_is_pinned(server, tmp_path, monkeypatch, file_count):
    monkeypatch.chdir(tmp_path)  # h5py resolves external storage from here
    paths = [tmp_path / f"{index}.h5" for index in range(file_count)]
    for path in paths:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=np.ones(BYTE_COUNT, "u1"), external=f"{path.stem}.raw")
    urls = list(map(server.url, paths))
    array = h5fast.open(urls)["x"]
    assert_same(array[:4], h5py_read(paths[0], "x")[:4])
    paths[-1].with_suffix(".raw").write_bytes(b"\2" * BYTE_COUNT)
    new_array = h5fast.open(urls)["x"]
    for handle in (array, through_pickle(array)):
        with pytest.raises(h5fast.FileChangedError, match=r"\.raw"):
            handle[-4:]
    assert_same(new_array[-4:], h5py_read(paths[-1], "x")[-4:])


@pytest.mark.parametrize("name", ["link", "link/x"])
def test_attributes_behind_external_link_are_pinned(server, tmp_path, name):
    def write_target(label):
        with h5py.File(tmp_path / "target.h5", "w") as file:
            file["x"] = np.arange(4)
            file.attrs["label"] = file["x"].attrs["label"] = label

    write_target(1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink("target.h5", "/")
    os.utime(tmp_path / "a.h5", (10**9, 10**9))  # so that both handles share one `KeptFile`
    member = h5fast.open(url := server.url(tmp_path / "a.h5"))[name]
    assert member.attrs["label"] == 1
    write_target(2)
    assert h5fast.open(url)[name].attrs["label"] == 2
    for attributes in (member.attrs, through_pickle(member).attrs, through_pickle(member.attrs)):
        with pytest.raises(h5fast.FileChangedError, match=r"target\.h5"):
            attributes["label"]
