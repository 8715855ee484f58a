"""All that differs between Linux and macOS. csrc/base/system.h is its native twin."""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import signal
import sys
from pathlib import Path

from h5fast._base.errors import raise_unless_from_file

_CGROUPS = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1
_ZEROS_A_WRITE = 2**20


def usable_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return int(min(len(os.sched_getaffinity(0)), _cgroup_quota()))


def path_of(descriptor: int) -> str:
    """The present name of an open file, though it was opened from another working directory."""
    if hasattr(fcntl, "F_GETPATH"):
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def reads_terminal(process: int | None) -> bool:
    """Raises `OSError` where another process cannot be looked at, as on macOS."""
    return os.readlink(f"/proc/{process}/fd/0").startswith("/dev/pts/")


def reserve(descriptor: int, start: int, stop: int) -> None:
    """Take the disk space for these bytes of a file. What they hold already is kept."""
    if hasattr(os, "posix_fallocate"):
        return os.posix_fallocate(descriptor, start, stop - start)
    while (size := os.fstat(descriptor).st_size) < stop:
        os.pwrite(descriptor, bytes(min(stop - size, _ZEROS_A_WRITE)), size)


def die_with_forking_thread() -> None:
    """Have Linux kill this process when the thread that forked it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def free_shared_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Their contents are lost. Where the system cannot do it, they go with the mapping."""
    advice = mmap.MADV_REMOVE if hasattr(mmap, "MADV_REMOVE") else mmap.MADV_FREE
    with contextlib.suppress(OSError):
        mapping.madvise(advice, start, size)


def _cgroup_quota() -> float:
    """The smallest CPU quota of this process's control group and its parents, in whole cores."""
    quota = math.inf
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = _CGROUPS / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / file) for file in files).split()
            if len(numbers) == 2 and numbers[0].isdecimal():
                quota = min(quota, math.ceil(int(numbers[0]) / int(numbers[1])))
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError as error:
        # A read of files that are open already needs no descriptor, and must go on.
        if error.errno != errno.EMFILE:
            raise_unless_from_file(error)
        return ""
