"""Starts and finishes loads ahead of the training loop.

The decoding is on the native pool. A Python thread keeps the planning, the last steps of a table's
columns and the copy to a GPU out of the loop's time. It never runs the user's code, and it goes
back to its pool whenever it is far enough ahead.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from itertools import chain
from queue import SimpleQueue
from typing import NamedTuple

from h5fast._base.pool import Pool
from h5fast._base.threads import resolve_threads
from h5fast.training._feed.loads import Batch, Load
from h5fast.training._samples.footprint import LARGEST_BUFFER, MIB

LEAST_DEPTH = 2  # The batches that are read ahead by default, however large they are.
_BYTES_A_THREAD = 16 * MIB

_pool = Pool(256)


class _Depth(NamedTuple):
    least_batches: int
    most_loads: int
    most_bytes: int


class Prefetcher:
    """The loop's end of a queue of loads. Dropping it cancels them."""

    def __init__(self, loads: Iterator[Load], prefetch: int | None, threads: int | None) -> None:
        depth = _Depth(prefetch or 0, prefetch or 0, LARGEST_BUFFER // 2)
        if prefetch is None:
            # More threads finish a load sooner, so more must be waiting to keep them all busy.
            threads = resolve_threads(threads)
            most_bytes = max(depth.most_bytes, threads * _BYTES_A_THREAD)
            depth = _Depth(LEAST_DEPTH, max(LEAST_DEPTH, threads // 2), most_bytes)
        self._queue = _LoadQueue(loads, depth)
        self.close = weakref.finalize(self, self._queue.close)

    @property
    def has_stopped(self) -> bool:
        """Whether a fork left its thread behind, or Python closed it on the way to exit."""
        return self._queue.pid != os.getpid() or not self.close.alive

    def batches(self) -> Iterator[Batch]:
        return chain.from_iterable(iter(self.take, None))

    def take(self) -> Iterable[Batch]:
        """The batches of the next load, or its error."""
        self._queue.ask()
        result = self._queue.results.get()
        if isinstance(result, BaseException):
            raise result
        return result


class _LoadQueue:
    def __init__(self, loads: Iterator[Load], depth: _Depth) -> None:
        self.pid = os.getpid()
        self.results: SimpleQueue[Iterable[Batch] | BaseException] = SimpleQueue()
        self._loads = loads
        self._depth = depth
        self._unfinished: deque[Load] = deque()
        self._spare: deque[Load] = deque()  # Started, and not yet asked for.
        self._epoch = 0  # That of the latest load that was asked for.
        self._closed = self._is_exhausted = False
        # No lock guards these, since an interrupt can leave one held.
        self._asked_count = 0  # Only `ask` changes it.
        self._served_count = 0  # Loads that were asked for, and are taken from the spare ones.
        self._idle_tokens = [None]  # The thread that pops the one token runs `_work`.

    def ask(self) -> None:
        """Have the next load's result put in `results`, and another load started in its place."""
        self._asked_count += 1
        if self._try_acquire_token() and not _pool.offer(self._work):
            self._work()

    def close(self) -> None:
        self._closed = True
        # After a fork, the jobs are the parent's.
        if self.pid == os.getpid():
            for load in self._unfinished.copy():
                load.cancel()
            self.results.put(CancelledError())

    def _work(self) -> None:
        try:
            while not self._closed:
                asked_count = self._asked_count
                if self._has_room():
                    self._start()
                elif self._unfinished:
                    self._finish()
                else:
                    self._idle_tokens.append(None)
                    if asked_count == self._asked_count or not self._try_acquire_token():
                        return
        except BaseException as error:
            # Its traceback leads back here, so an error that nobody takes would keep the loads.
            if not self._closed:
                self.results.put(error)

    def _try_acquire_token(self) -> bool:
        try:
            self._idle_tokens.pop()
        except IndexError:
            return False
        return True

    def _start(self) -> None:
        try:
            load = next(self._loads, None)
        except Exception:
            # An error takes its turn: the loads before it are still good.
            while self._unfinished:
                self._finish()
            raise
        if load is None:
            self._is_exhausted = True
            return
        self._unfinished.append(load)
        self._spare.append(load)

    def _finish(self) -> None:
        self.results.put(self._unfinished[0].finish())
        self._unfinished.popleft()

    def _has_room(self) -> bool:
        spare, asked_count = self._spare, self._asked_count
        while self._served_count < asked_count and spare:
            self._served_count += 1
            self._epoch = spare.popleft().current.epoch
        if self._is_exhausted:
            return False
        if self._served_count < asked_count:
            return True
        if sum(load.batches for load in spare) < self._depth.least_batches:
            return True
        # Several loads keep the pool busy. But large ones cost memory, and an epoch that has not
        # begun may never be asked for.
        small = sum(load.bytes for load in spare) < self._depth.most_bytes
        few = len(spare) < self._depth.most_loads
        return few and small and spare[-1].current.epoch == self._epoch
