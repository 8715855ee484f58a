"""Tracks which forked children are still running, since they may hold views of shared memory.

Each child inherits the write end of a pipe, so the read end gives EOF once that child and its own
forks have exited or called `exec`. The fork hooks take no lock.
"""

import contextlib
import os
import threading
import weakref
from multiprocessing.connection import Connection, Pipe

_trackers: list[weakref.ref[ForkTracker]] = []
# The write ends for the fork that each thread is making. A child keeps its own open.
_writers: dict[int, list[Connection]] = {}
_inherited_writers: list[Connection] = []


class ForkTracker:
    """Numbers the forks of this process from 0."""

    def __init__(self) -> None:
        self.fork_count = 0
        # A child that is forked while this is False counts as running forever.
        self.detects_exits = False
        self._live_children: dict[int, Connection | None] = {}
        _trackers.append(weakref.ref(self, _trackers.remove))

    def has_live_child(self, first_fork: int, stop_fork: int) -> bool:
        """Whether a child from this range of forks was running at the last `poll_children`."""
        return first_fork < stop_fork and any(
            first_fork <= number < stop_fork for number in self._live_children.copy()
        )

    def poll_children(self) -> None:
        for number, reader in self._live_children.copy().items():
            if reader is not None and reader.poll():
                self._live_children.pop(number, None)

    def close(self) -> None:
        """Close the pipes. The children that are running now count as running forever."""
        self.detects_exits = False
        self._live_children = dict.fromkeys(self._live_children)

    def _record_fork(self, writers: list[Connection]) -> None:
        number = self.fork_count
        self.fork_count += 1
        self._live_children[number] = None
        if self.detects_exits:
            self.poll_children()
            with contextlib.suppress(OSError):  # No descriptor is free.
                self._live_children[number], writer = Pipe(duplex=False)
                writers.append(writer)


def _prepare_fork() -> None:
    writers = _writers[threading.get_ident()] = []
    for reference in _trackers.copy():
        if (tracker := reference()) is not None:
            tracker._record_fork(writers)


def _close_writers() -> None:
    _writers.pop(threading.get_ident(), None)


def _keep_writers() -> None:
    _inherited_writers.extend(_writers.pop(threading.get_ident(), ()))


os.register_at_fork(
    before=_prepare_fork, after_in_parent=_close_writers, after_in_child=_keep_writers
)
