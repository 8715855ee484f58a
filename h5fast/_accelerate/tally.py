"""Counting the reads of all the processes of one `h5fast run`.

A worker may be killed, or leave without running exit handlers. So each process counts in small
mapped files, one for each reason, which hold the reads, their bytes, and then the reason's text.
"""

import collections
import mmap
import os
import struct
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

NATIVE = ""
_COUNTS = struct.Struct("2q")

folder: str | None = None  # nothing is counted without one
_counts: dict[str, Any] = {}


class Total(NamedTuple):
    reads: int = 0
    size: int = 0  # in bytes


def add(reason: str, values: Any) -> None:
    counts = _counts.get(reason) or _counts.setdefault(reason, _new_counts(reason))
    counts[0] += 1
    counts[1] += getattr(values, "nbytes", 0)


def _new_counts(reason: str) -> Any:
    prefix = f"{os.getpid()}-"
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=prefix, delete=False) as file:
            file.write(_COUNTS.pack(0, 0) + os.fsencode(reason))
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), _COUNTS.size)).cast("q")
    except OSError:
        # The disk is full, or this process has outlived the run. Its reads must go on.
        return [0, 0]


def totals(path: str) -> tuple[dict[str, Total], int]:
    """The totals by reason, and the number of processes that read."""
    found: dict[str, Total] = collections.defaultdict(Total)
    processes = set()
    for file in Path(path).iterdir():
        content = file.read_bytes()
        if len(content) >= _COUNTS.size:
            reads, size = _COUNTS.unpack_from(content)
            reason = os.fsdecode(content[_COUNTS.size :])
            found[reason] = Total(found[reason].reads + reads, found[reason].size + size)
            processes.add(file.name.partition("-")[0])
    return dict(found), len(processes)


os.register_at_fork(after_in_child=_counts.clear)
