"""A file that is kept open between calls blocks nobody, and never answers for an earlier state."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, datasets_in, opens, run_python, write

import h5fast
from h5fast._handles import file as file_module
from h5fast._hdf5 import attributes, kept
from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.files import any_file_may_change, opened
from h5fast._hdf5.outline import Outline, plain_description
from h5fast._storage.identity import FileIdentity

COUNT = 200
QUESTIONS = {
    "known attribute": lambda f: f.attrs["a"],
    "new attribute": lambda f: f["d3"].attrs["n"],
    "names": list,
    "in": lambda f: "d3" in f,
    "known group": lambda f: f["g"],
    "new dataset": lambda f: f["d4"],
    "missing": lambda f: f["absent"],
    "scalar": lambda f: f["scalar"][()],
    "values": lambda f: f["d0"][...],
}


def fill(path, shift=0):
    with h5py.File(path, "w") as file:
        file.attrs["a"], file["scalar"] = shift, shift
        file.create_group("g")
        for n in range(COUNT):
            file.create_dataset(f"d{n}", data=np.full(300, n + shift)).attrs["n"] = n + shift
    return path


@pytest.fixture
def path(tmp_path):
    return fill(tmp_path / "a.h5")


def used(path):
    file = h5fast.open(path)
    assert (file.attrs["a"], file["scalar"][()], file["d0"][0], len(file["g"])) == (0, 0, 0, 0)
    return file


def descriptors():
    return len(os.listdir("/dev/fd"))


@contextlib.contextmanager
def writer_elsewhere(path):
    script = "import sys, h5py; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as writer:
        assert writer.stdout.readline(), "the writer was blocked"
        yield
        writer.kill()


def test_the_file_is_opened_once_even_while_another_is_being_written(path, tmp_path, monkeypatch):
    file = h5fast.open(path)
    with h5py.File(tmp_path / "output.h5", "w"):
        monkeypatch.setattr(h5py.h5f, "open", None)
        for name, question in QUESTIONS.items():
            if name != "missing":
                question(file)
    assert file.get("absent") is None


@pytest.mark.parametrize("mode", ["r+", "w"])
def test_no_writer_in_this_process_is_blocked(path, mode):
    file = used(path)
    with h5py.File(path, mode) as writer:
        writer.attrs["a"] = 5
        assert h5fast.open(path).attrs["a"] == 5
        with pytest.raises(h5fast.FileChangedError):
            file.attrs["a"]


def test_another_process_may_write_and_then_the_file_is_refused(path):
    file = used(path)
    with writer_elsewhere(path):
        for attempt in (h5fast.open, lambda path: h5fast.read(path, "d0")):
            with pytest.raises(OSError, match="Another process is writing"):
                attempt(path)
        with pytest.raises(h5fast.FileChangedError):
            file["d1"]


def test_no_lock_is_held_though_the_environment_asks_for_locks(path):
    script = """
        import sys, h5fast, h5py
        file = h5fast.open(sys.argv[1])
        print(file.attrs["a"])
        h5py.File(sys.argv[1], "r+").close()
    """
    assert run_python(script, path, HDF5_USE_FILE_LOCKING="TRUE") == "0"


def test_linked_files_and_virtual_sources_are_let_go(path, tmp_path):
    with h5py.File(tmp_path / "top.h5", "w") as file:
        file["link"] = h5py.ExternalLink("a.h5", "/")
        layout, unlimited = h5py.VirtualLayout((300,), "i8", (None,)), h5py.h5s.UNLIMITED
        write(path, np.arange(300), "growing", maxshape=(None,))
        layout[:unlimited] = h5py.VirtualSource("a.h5", "growing", (300,), maxshape=(None,))[
            :unlimited
        ]
        file.create_virtual_dataset("v", layout).attrs["a"] = 1
    file = h5fast.open(tmp_path / "top.h5")
    assert (file["v"][7], file["v"].maxshape, file["v"].attrs["a"]) == (7, (None,), 1)
    link = file["link"]
    assert (link.attrs["a"], link["scalar"][()], "d1" in link, link["d1"].chunks) == (
        0,
        0,
        True,
        None,
    )
    with h5py.File(path, "r+") as writer:
        writer.attrs["a"], writer["growing"][7] = 5, -1
        assert link.attrs["a"] == 5 and h5fast.open(tmp_path / "top.h5")["v"][7] == -1


@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize("change", ["overwrite", "replace", "remove", "mark"])
def test_each_question_notices_a_change(path, tmp_path, monkeypatch, change, is_settled):
    monkeypatch.setattr(kept, "SETTLED_NS", 0 if is_settled else 10**18)
    os.utime(path, (1e9, 1e9))
    file, other = used(path), fill(tmp_path / "b.h5", 1)
    if change == "mark":
        h5py.File(path, "r+").close()
    else:
        actions = {"overwrite": shutil.copyfile, "replace": os.replace}
        actions.get(change, lambda *_: path.unlink())(other, path)
    for question in QUESTIONS.values():
        with pytest.raises(h5fast.FileChangedError):
            question(file)


def test_a_change_within_one_tick_of_the_clock_shows_in_the_header(path, monkeypatch):
    file = used(path)
    stamp = file._kept._stamp
    monkeypatch.setattr(kept, "SETTLED_NS", 10**18)
    monkeypatch.setattr(file._kept, "_stamp_of", lambda _: stamp)
    file._kept._is_settled, before = False, path.stat()
    with h5py.File(path, "r+"):
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(h5fast.FileChangedError):
            file.attrs["a"]


@pytest.mark.parametrize("is_writing_another", [False, True])
def test_a_new_handle_sees_a_change_that_left_no_trace(
    path, tmp_path, monkeypatch, is_writing_another
):
    """Within one tick of a coarse clock, and far from the header."""
    name, times = f"d{COUNT - 1}", os.stat(path)
    identify = FileIdentity.of
    monkeypatch.setattr(
        FileIdentity, "of", lambda *given: identify(*given)._replace(ctime_ns=times.st_ctime_ns)
    )
    monkeypatch.setattr(time, "time_ns", lambda: times.st_ctime_ns)
    old = h5fast.open(path)
    old._kept._stamp_of = lambda _: (times.st_ctime_ns,)
    old._kept._stamp = (times.st_ctime_ns,)
    assert old[name].attrs["n"] == COUNT - 1
    with h5py.File(path, "r+") as file:
        file[name].attrs.modify("n", -1)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with h5py.File(tmp_path / "other.h5", "w") if is_writing_another else contextlib.nullcontext():
        new = h5fast.open(path)
    assert new._kept is old._kept
    assert new[name].attrs["n"] == -1


def test_an_old_handle_misleads_no_new_one(path, tmp_path):
    with h5py.File(tmp_path / "top.h5", "w") as top:
        top["link"] = h5py.ExternalLink("a.h5", "/")
    old, top = used(path), h5fast.open(tmp_path / "top.h5")
    shutil.copyfile(write(tmp_path / "b.h5", np.arange(7), "d0"), path)
    for new in (top["link"], h5fast.open(path)):
        assert list(new) == ["d0"] and new["d0"].shape == (7,)
    assert old.filename == str(path)


@pytest.mark.parametrize("chunks", [None, (1,)])
def test_an_attribute_behind_a_link_is_read_afresh(tmp_path, chunks):
    with h5py.File(tmp_path / "far.h5", "w") as far, h5py.File(tmp_path / "top.h5", "w") as top:
        far.create_dataset("x", data=np.arange(999), chunks=chunks).attrs["n"] = 1
        top["x"] = h5py.ExternalLink("far.h5", "x")
    array = h5fast.open(tmp_path / "top.h5")["x"]
    with mock.patch.object(kept, "found_here", side_effect=AssertionError("opened twice")):
        assert array.attrs["n"] == 1
    with h5py.File(tmp_path / "far.h5", "r+") as far:
        far["x"].attrs["n"] = 2
    assert array.attrs["n"] == 2
    with h5py.File(tmp_path / "top.h5", "r+") as top:
        top["more"] = np.arange(999)
    with pytest.raises(h5fast.FileChangedError):
        array.attrs["n"]


def test_a_writer_is_seen_beside_kept_files(path, tmp_path):
    file = used(path)
    assert not any_file_may_change()
    dataset = h5py.File(tmp_path / "b.h5", "w").create_dataset("x", data=[1])
    assert any_file_may_change() and dataset and file


def test_a_program_may_close_all_of_h5pys_files(path):
    file = used(path)
    for each in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if each.name == bytes(path):
            h5py.File(each).close()
    assert (file["scalar"][()], file["d1"].attrs["n"], file["d2"][0]) == (0, 1, 2)


def test_descriptors_are_bounded_and_given_back(path, tmp_path):
    small = write(tmp_path / "small.h5", 1.5)
    before = descriptors()
    files = [h5fast.open(shutil.copy(small, tmp_path / f"{n}.h5")) for n in range(50)]
    assert all(file["x"][()] == 1.5 for file in files * 2)
    assert descriptors() <= before + kept.MOST_OPEN_FILES
    del files
    with used(path) as file:
        arrays = [file[f"d{n}"] for n in range(COUNT)]
        assert [array[0] for array in arrays] == list(range(COUNT))
        assert descriptors() <= before + 2
    assert descriptors() <= before and arrays[5].attrs["n"] == 5


def test_what_is_remembered_is_bounded(path, monkeypatch):
    monkeypatch.setattr(file_module, "MOST_STORES", 50)
    monkeypatch.setattr(attributes, "_MOST_VALUES", 50)
    file = h5fast.open(path)
    for n in [*range(COUNT)] * 2:
        assert file[f"d{n}"][0] == file[f"d{n}"].attrs["n"] == n
    assert 25 <= len(file._stores) <= 50 and 25 <= len(file._kept.attribute_values) <= 50


def test_a_later_epoch_asks_hdf5_nothing(path, monkeypatch):
    file = h5fast.open(path)
    for _ in range(2):
        with counting() as spent:
            assert all(file[f"d{n}"][...][0] == file[f"d{n}"].attrs["n"] for n in range(COUNT))
        assert spent["plain_reads"] == COUNT
        monkeypatch.setattr(kept, "look_up", None)


def test_a_remembered_attribute_cannot_be_changed_by_its_reader(path):
    with h5py.File(path, "r+") as file:
        file.attrs["list"] = [1, 2]
    attrs = h5fast.open(path).attrs
    for _ in range(2):
        attrs["list"][0] = 9
    assert attrs["list"].tolist() == [1, 2]


def test_threads_and_children_use_one_handle_at_once(path):
    file = used(path)

    def read(seed):
        for n in random.Random(seed).sample(range(COUNT), COUNT):
            assert file[f"d{n}"].attrs["n"] == n == file[f"d{n}"][-1] and file["scalar"][()] == 0

    def in_child(seed):
        assert file._kept.driver is None, "it has its parent's place in the file"
        read(seed)

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=in_child, args=[seed], daemon=True) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        reads = pool.map(read, range(3, 6))
        for child in children:
            child.start()
        list(reads)
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0, 0]


def test_the_short_cut_describes_as_the_long_way_does(edge_files):
    kinds = set()
    for path in filter(opens, sorted(edge_files.glob("*.h5"))):
        file = h5fast.open(path)
        for name in datasets_in(path):
            with contextlib.suppress(TypeError):  # h5py has no dtype for it
                array = file[name]
                outline = array._outline
                if not isinstance(outline, Outline):
                    continue
                with opened(str(path)) as other:
                    long = describe_in(other, file._kept.identity, array.name)
                assert (outline.shape, outline.dtype) == (long.shape, long.dtype)
                if short := plain_description(file._kept.identity, array.name, outline):
                    kinds.add(short.layout.kind if short.shape else "scalar")
                    assert_same(short.chunk_table, long.chunk_table)
                    assert dataclasses.replace(short, chunk_table=None) == long.replace(
                        chunk_table=None
                    )
                    assert short.dtype.metadata == long.dtype.metadata
    assert kinds == {"chunked", "contiguous", "scalar"}
