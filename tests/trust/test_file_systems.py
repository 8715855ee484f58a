"""What file systems and copies do to a file that has not changed."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
from concurrent import futures

import numpy as np
import pytest
from oracle import assert_same, through_pickle, write

import h5fast
from h5fast._catalog import lookup

VALUES = np.arange(4000)
BOTH_WAYS = pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}], ids=["native", "by h5py"])
SECOND = 10**9


@BOTH_WAYS
@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        (7 * SECOND + 999_999_999, 7 * SECOND, True),
        (7 * SECOND + 5000, 8 * SECOND, False),
        (8 * SECOND, 7 * SECOND, False),
        (7 * SECOND + 5000, 7 * SECOND + 1000, False),
        (7 * SECOND, 7 * SECOND + 1000, False),
    ],
)
def test_times_that_lose_their_fraction(tmp_path, options, before, after, is_same):
    path = write(tmp_path / "a.h5", VALUES, **options)
    os.utime(path, ns=(before, before))
    array, indexed = h5fast.open(path)["x"], h5fast.open(path, index=tmp_path / "index")["x"]
    array[0]
    os.utime(path, ns=(after, after))
    for each in (array, indexed, through_pickle(array)):
        with contextlib.nullcontext() if is_same else pytest.raises(h5fast.FileChangedError):
            assert_same(each[...], VALUES)


LEASE_HOLDER = """
import fcntl, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("leased", flush=True)
signal.sigwait([signal.SIGIO])
"""


@BOTH_WAYS
@pytest.mark.linux("leases")
def test_a_leased_file_is_waited_for(tmp_path, options):
    path = write(tmp_path / "a.h5", VALUES, **options)
    with h5fast.open(path) as file:  # an open file cannot be leased
        array = file["x"]
        array[0]
    command = [sys.executable, "-c", LEASE_HOLDER, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this file system gives no leases")
        assert_same(array[...], VALUES)


@contextlib.contextmanager
def through_fuse(folder, at):
    """This file system numbers inodes in the order in which they are looked up."""
    at.mkdir(exist_ok=True)
    # With ASan preloaded, unionfs can deadlock as it starts.
    command = ["env", "-u", "LD_PRELOAD", "unionfs", f"{folder}=RO", at]
    if not shutil.which("unionfs") or subprocess.run(command).returncode:
        pytest.skip("this needs unionfs-fuse, and the right to mount it")
    try:
        yield
    finally:
        subprocess.run(["fusermount", "-uz", at], check=True)


@BOTH_WAYS
@pytest.mark.linux("fusermount")
def test_fuse_gives_a_file_another_inode_number(tmp_path, options):
    real, mount = tmp_path / "real", tmp_path / "mount"
    real.mkdir()
    for name in ("a.h5", "b.h5"):
        write(real / name, VALUES, **options)
    with through_fuse(real, mount), h5fast.open(mount / "a.h5") as file:
        array, inode = file["x"], (mount / "a.h5").stat().st_ino
        array[0]
    with through_fuse(real, mount), file:
        (mount / "b.h5").stat()
        assert (mount / "a.h5").stat().st_ino != inode
        assert_same(array[...], VALUES)
        assert list(file) == ["x"]
    shutil.copy2(real / "a.h5", real / "copy.h5")
    os.replace(real / "copy.h5", real / "a.h5")
    write(real / "c.h5", VALUES)
    with through_fuse(real, mount), pytest.raises(h5fast.FileChangedError, match="replaced"):
        (mount / "b.h5").stat(), (mount / "c.h5").stat()
        array[...]


def test_one_of_many_builds_an_index_where_only_written_files_lock(tmp_path, monkeypatch):
    """As on NFS, whose other locks hold on one machine only."""
    flock, build, builds = fcntl.flock, lookup.build_indexes, []
    for n in range(30):
        write(tmp_path / f"{n}.h5", VALUES)

    def flock_of_nfs(file, operation):
        number = file if isinstance(file, int) else file.fileno()
        is_written = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if is_written and stat.S_ISREG(os.fstat(number).st_mode):
            flock(file, operation)

    def length(_):
        return len(h5fast.open(tmp_path / "*", index=tmp_path / "index")["x"])

    monkeypatch.setattr(fcntl, "flock", flock_of_nfs)
    monkeypatch.setattr(lookup, "build_indexes", lambda *given: builds.append(0) or build(*given))
    with futures.ThreadPoolExecutor(6) as nodes:
        assert set(nodes.map(length, range(6))) == {30 * len(VALUES)}
    assert len(builds) == 1
    assert len(os.listdir(tmp_path)) == 31


def test_an_index_is_built_where_nothing_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    path = write(tmp_path / "a.h5", VALUES)
    assert_same(h5fast.open(path, index=tmp_path / "index")["x"][...], VALUES)
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "index"]
