"""A file that changes under a handle gives `FileChangedError`, never a mixture of values."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting
from troubles import LAYOUTS, VALUES, during_a_read, write_values

import h5fast


def truncate(path, layout):
    os.truncate(path, path.stat().st_size // 2)


def replace(path, layout):
    """By a file of the same size and time."""
    other, before = write_values(path.with_suffix(".new"), layout, VALUES ^ 1), path.stat()
    os.truncate(other, max(before.st_size, other.stat().st_size))
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)


def rewrite(path, layout):
    with h5py.File(path, "r+") as file:
        file["x"][...] = VALUES ^ 1


def delete(path, layout):
    path.unlink()


def put_a_pipe_there(path, layout):
    path.unlink()
    os.mkfifo(path)


CHANGES = [truncate, replace, rewrite, delete]


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def path(tmp_path, layout):
    path = write_values(tmp_path / "a.h5", layout)
    os.utime(path, (1e9, 1e9))  # or a rewrite could fall in the same tick of the clock
    return path


@pytest.mark.parametrize("change", [*CHANGES, put_a_pipe_there])
@pytest.mark.parametrize("keeps_descriptor", [True, False])
def test_between_reads(path, layout, change, keeps_descriptor):
    file = h5fast.open(path)
    array = file["x"]
    with counting() as spent:
        assert_same(array[3], VALUES[3])
    assert spent["bytes_read"]
    if not keeps_descriptor:
        file.close()
    change(path, layout)
    for key in (3, ...):  # the first may be in the cache
        with pytest.raises(h5fast.FileChangedError, match=path.name):
            array[key]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("threads", [1, 3])
def test_during_a_read(path, layout, change, threads):
    array = h5fast.open(path)["x"]
    array[0]
    with (
        during_a_read(lambda: change(path, layout)),
        pytest.raises(h5fast.FileChangedError, match=path.name),
    ):
        array.read(threads=threads)


@pytest.mark.parametrize("change", [replace, rewrite])
def test_read_sees_the_file_as_it_is_now(path, layout, change):
    assert_same(h5fast.read(path, "x", 3), VALUES[3])
    change(path, layout)
    assert_same(h5fast.read(path, "x", 3), VALUES[3] ^ 1)


def test_other_permissions_and_links_are_no_change(path):
    array = h5fast.open(path)["x"]
    array[3]
    path.chmod(0o400)
    os.link(path, path.with_suffix(".link"))
    assert_same(array[...], VALUES)


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    x = file.create_dataset("x", data=range(8), chunks=(3,), maxshape=(None,), compression=1)
    if sys.argv[2] == "swmr":
        file.swmr_mode = True
    file.flush()
    print(flush=True)
    for _ in sys.stdin:
        x.resize((len(x) + 2,))
        x[-2:] = range(len(x) - 2, len(x))
        x.flush()
        print(flush=True)
"""


def start_writer(path, mode):
    command = [sys.executable, "-c", WRITER, path, mode]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert writer.stdout.readline()
    return writer


@pytest.mark.parametrize("mode", ["plain", "swmr"])
def test_a_writer_in_another_process_is_named_as_the_cause(tmp_path, mode):
    path = tmp_path / "a.h5"
    with start_writer(path, mode), pytest.raises(OSError, match="Another process is writing it"):
        h5fast.read(path, "x")
    assert_same(h5fast.read(path, "x"), np.arange(8))


def test_following_a_swmr_writer(tmp_path):
    path = tmp_path / "a.h5"
    with start_writer(path, "swmr") as writer, h5py.File(path, swmr=True) as file:
        dataset = file["x"]
        for rows in (10, 12):
            writer.stdin.write(b"\n")
            writer.stdout.readline()
            dataset.refresh()
            assert_same(h5fast.Array(dataset)[...], np.arange(rows))


def test_a_writer_in_this_process_shows_what_it_has_not_flushed(path):
    assert_same(h5fast.read(path, "x", 3), VALUES[3])
    with h5py.File(path, "r+") as file:
        dataset = file["x"]
        dataset[3] = -1
        for row in h5fast.read(path, "x", 3), h5fast.open(path)["x"][3], h5fast.Array(dataset)[3]:
            assert (row == -1).all()
