"""A file that no read fetches from can change what a name means. That must be noticed too."""

import os
import time
import warnings

import h5py
import numpy as np
import pytest
from oracle import assert_same, through_pickle

import h5fast
from h5fast._catalog import recent
from h5fast._stores import witnesses

STORAGE = {"native": {"compression": "gzip"}, "by h5py": {"scaleoffset": 0}}
READS = {
    "row": lambda array: array[0],
    "all": lambda array: array[...],
    "many": lambda array: array.read_many([0, 1]),
    "none": lambda array: array[:0],
}


@pytest.fixture(autouse=True)
def without_pauses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(witnesses, "_LONGEST_PAUSE", 0)
    monkeypatch.setattr(recent, "SETTLED_NS", 0)


def data(path, value, rows=20, name="x", **options):
    with h5py.File(path, "w") as file:
        values = np.full((rows, 8), value)
        file.create_dataset(name, data=values, chunks=(10, 8), maxshape=(None, 8), **options)


def link(path, to, name="x", target="x"):
    with h5py.File(path, "w") as file:
        file[name] = h5py.ExternalLink(to, target)


def handles(paths, name):
    """Each kind of handle, used so that its descriptors are open and its first row is cached."""
    array = h5fast.open(paths)[name]
    found = [array, through_pickle(array), h5fast.open(paths, index="index")[name]]
    for each in found:
        each[0], each[0]
    return found


def assert_all_raise(arrays, culprit, reads=READS):
    for array in arrays:
        for read in reads:
            with pytest.raises(h5fast.FileChangedError, match=culprit):
                READS[read](array)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("rewritten", ["top.h5", "middle.h5"])
def test_a_link_is_rewritten(storage, rewritten):
    data("one.h5", 1, **STORAGE[storage])
    data("two.h5", 2, **STORAGE[storage])
    link("middle.h5", "one.h5")
    link("top.h5", "middle.h5")
    for path in ("top.h5", "middle.h5"):
        os.utime(path, (1e9, 1e9))
    arrays = handles("top.h5", "x")
    assert h5fast.read("top.h5", "x")[0, 0] == 1
    link(rewritten, "two.h5")
    assert_all_raise(arrays, rewritten)
    assert h5fast.read("top.h5", "x")[0, 0] == 2


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("empty", ["p0.h5", "p1.h5"])
def test_an_empty_member_gains_rows(storage, empty):
    for path in ("p0.h5", "p1.h5"):
        data(path, 1, rows=0 if path == empty else 20, **STORAGE[storage])
    arrays = handles("p?.h5", "x")
    data(empty, 2, **STORAGE[storage])
    assert_all_raise(arrays, empty)
    assert len(h5fast.read("p?.h5", "x")) == 40


@pytest.mark.parametrize(("paths", "changed"), [("top.h5", "middle.h5"), ("p?.h5", "p1.h5")])
def test_dask_tasks_notice_too(paths, changed):
    pytest.importorskip("dask.array")
    data("p0.h5", 1)
    data("p1.h5", 1, rows=0)
    link("middle.h5", "p0.h5")
    link("top.h5", "middle.h5")
    lazy = h5fast.open(paths)["x"].to_dask(10)
    assert lazy.sum().compute() == 160
    data(changed, 2)
    with pytest.raises(h5fast.FileChangedError, match=changed):
        lazy.compute()


def test_many_witnesses_take_turns(monkeypatch):
    monkeypatch.setattr(witnesses, "FILES_A_TURN", 2)
    for n in range(6):
        data(f"p{n}.h5", 1, rows=0 if n else 20)
    array = h5fast.open("p?.h5")["x"]
    data("p5.h5", 2)
    array[:2], array[:2]
    assert_all_raise([array], "p5.h5")


def test_an_empty_member_that_this_process_is_writing():
    data("p0.h5", 1)
    data("p1.h5", 1, rows=0)
    with h5py.File("p1.h5", "r+") as file:
        array = h5fast.open("p?.h5")["x"]
        file["other"] = np.arange(9999)
        file.flush()
        assert len(array[...]) == 20
        file["x"].resize(5, axis=0)
        assert_all_raise([array], "p1.h5")


@pytest.mark.parametrize("through_soft_link", [False, True])
def test_a_link_that_gave_no_match_gains_one(through_soft_link):
    data("master.h5", 1, name="runs/1/x")
    with h5py.File("master.h5", "a") as file:
        file["hidden" if through_soft_link else "runs/2"] = h5py.ExternalLink("later.h5", "run")
        if through_soft_link:
            file["runs/2"] = h5py.SoftLink("/hidden")
    data("later.h5", 2, rows=3, name="run/other")
    arrays = handles("master.h5", "runs/*/x")
    assert len(h5fast.read("master.h5", "runs/*/x")) == 20
    data("later.h5", 2, name="run/x", compression="gzip")
    assert len(h5fast.read("master.h5", "runs/*/x")) == 40
    assert_all_raise(arrays, "later.h5")
    with pytest.raises(h5fast.FileChangedError, match=r"later\.h5"):
        h5fast.open("master.h5", index="index")["runs/*/x"]


def test_a_link_to_itself_raises():
    data("a.h5", 1, name="1/x")
    with h5py.File("a.h5", "a") as file:
        file["2"] = h5py.ExternalLink("a.h5", "2")
    with pytest.raises(KeyError, match="cannot be opened"):
        h5fast.read("a.h5", "*/x")


def test_links_survive_a_move_of_their_folder():
    os.mkdir("a")
    data("a/one.h5", 1, name="g/x")
    link("a/middle.h5", "one.h5", "g", "g")
    link("a/top.h5", "middle.h5", "1", "g")
    data("a/other.h5", 2, name="g/other")
    with h5py.File("a/top.h5", "a") as file:
        file["2"] = h5py.ExternalLink("other.h5", "g")
    h5fast.build_index("a/top.h5", "a/index", "*/x")
    os.rename("a", "b")
    with warnings.catch_warnings(action="error"):
        assert_same(h5fast.open("b/top.h5", index="b/index")["*/x"][...], np.full((20, 8), 1))


def test_another_file_comes_to_be_at_the_path():
    """The open file shows no sign of these, so the path is followed again each second."""
    arrays = {}
    for folder in ("swapped", "linked", "moved", "new", "newer"):
        os.mkdir(folder)
        data(f"{folder}/a.h5", 1, compression="gzip")
    os.symlink("linked", "latest")
    for folder in ("swapped", "latest", "moved"):
        arrays[folder] = array = h5fast.open(f"{folder}/a.h5")["x"]
        array[0], array[0]
    os.rename("swapped", "old")
    os.rename("new", "swapped")
    os.remove("latest")
    os.symlink("newer", "latest")
    os.rename("moved", "away")
    time.sleep(1.05)
    for folder, array in arrays.items():
        assert_all_raise([array], folder)


def test_many_witnesses_are_not_checked_for_each_row(monkeypatch):
    monkeypatch.setattr(witnesses, "_LONGEST_PAUSE", 1e6)
    monkeypatch.setattr(witnesses, "_FRACTION_OF_TIME", 1e-12)
    data("p0.h5", 1)
    data("p1.h5", 1, rows=0)
    array = h5fast.open("p?.h5")["x"]
    array[0]
    monkeypatch.delattr(h5fast._storage.identity.FileIdentity, "check")
    assert_same(array[1], np.full(8, 1))
