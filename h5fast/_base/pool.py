"""Python threads, for what h5py, pyarrow and numpy do. Any read can do without them.

They outlive a read, since Arrow's allocator keeps its free memory by thread.

The caller's side takes no lock, which rules out `ThreadPoolExecutor` and `Future`. A signal handler
can raise between `with lock` and its body, and a thread that needed that lock would block forever.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures

# Remote reads need this module, which cannot be imported once the main thread has ended.
from concurrent.futures import thread  # noqa: F401
from queue import SimpleQueue
from typing import Any

from h5fast import _core
from h5fast._base.errors import is_interruption
from h5fast._base.thread_start import start_uninterrupted

_running = threading.local()  # has the future of the step on this thread
_is_exiting = False


class StepFuture[Result]:
    """The result of a step on a pool's thread."""

    _result: Result

    def __init__(self, step: Callable[[], Result]) -> None:
        self.is_abandoned = False
        self._step: Callable[[], Result] | None = step
        self._error: BaseException | None = None
        self._is_done = False
        self._completions: SimpleQueue[None] = SimpleQueue()

    def cancel(self) -> bool:
        """Return whether the step will never run. `setdefault` decides the race with `run`."""
        return bool(vars(self).setdefault("_is_cancelled", True))

    def cancelled(self) -> bool:
        return bool(vars(self).get("_is_cancelled"))

    def run(self) -> None:
        step, self._step = self._step, None
        if step is not None and not vars(self).setdefault("_is_cancelled", False):
            try:
                self._result = step()
            except BaseException as error:
                self._error = error
        self._is_done = True
        self._completions.put(None)
        del self  # The error's traceback refers to this frame.

    def wait(self) -> None:
        while not (self._is_done or self.cancelled()):
            self._completions.get()
            self._completions.put(None)  # For any other thread that waits.

    def result(self) -> Result:
        self.wait()
        try:
            if self.cancelled():
                raise futures.CancelledError
            if self._error is not None:
                raise self._error
            return self._result
        finally:
            del self  # The error's traceback refers to this frame.


def abandon(future: StepFuture[Any]) -> None:
    """Cancel a step. If it is running, it ends at its next long wait."""
    future.cancel()
    future.is_abandoned = True


def raise_if_abandoned() -> None:
    """At exit, Python waits for these threads, though nobody is left to take their results."""
    if (future := getattr(_running, "future", None)) is None:
        return
    if future.is_abandoned or (_is_exiting and not _has_users_threads()):
        raise futures.CancelledError


def _has_users_threads() -> bool:
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return any(not (each.daemon or each.name.startswith("h5fast")) for each in others)


class Pool:
    """Its threads start when needed, and anew in a forked child."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Unlike `atexit`, this runs before Python waits for the threads.
        threading._register_atexit(self._stop)  # type: ignore[attr-defined]

    def offer[Result](self, step: Callable[[], Result]) -> StepFuture[Result] | None:
        """None if it will never run: no thread can be started, or the main one has returned."""
        if _is_exiting or not (_core.has_room_for_thread() and self._reserve_thread()):
            return None
        self._queue.put(future := StepFuture(step))
        return None if _is_exiting and future.cancel() else future

    def _reset(self) -> None:
        self._queue: SimpleQueue[StepFuture[Any] | None] = SimpleQueue()
        self._idle_tokens: deque[None] = deque(maxlen=self._max_threads)
        self._threads: list[threading.Thread] = []
        self._start_lock = threading.Lock()

    def _reserve_thread(self) -> bool:
        """Return whether a thread will take the next step, if only after the earlier ones."""
        with contextlib.suppress(IndexError):
            self._idle_tokens.pop()
            return True
        if len(self._threads) < self._max_threads:
            try:
                start_uninterrupted(self._start_thread)
            except RuntimeError as error:
                if is_interruption(error):
                    raise
                return False
        return True

    def _start_thread(self) -> None:
        worker = threading.Thread(target=self._serve, name="h5fast", daemon=False)
        with self._start_lock:
            if len(self._threads) < self._max_threads:
                worker.start()
                self._threads.append(worker)

    def _serve(self) -> None:
        _core.prepare_thread()
        while (future := self._queue.get()) is not None:
            _running.future = future
            future.run()
            del _running.future, future
            self._idle_tokens.append(None)
        self._queue.put(None)

    def _stop(self) -> None:
        global _is_exiting
        _is_exiting = True
        self._queue.put(None)


_side_by_side = Pool(256)
# For the steps of prefetched reads. h5py has one lock, and a Parquet step finds in the cache what
# the one before it decoded.
one_at_a_time = Pool(1)


@contextlib.contextmanager
def _offers() -> Iterator[deque[StepFuture[Any] | None]]:
    """When the block ends, none of these is running or will run."""
    offers: deque[StepFuture[Any] | None] = deque()
    try:
        yield offers
    except BaseException:
        for each in filter(None, offers):
            abandon(each)
        raise
    finally:
        for each in [each for each in offers if each and not each.cancel()]:
            each.wait()


def run_all(steps: Iterable[Callable[[], None]], threads: int) -> None:
    """The caller works too. It returns, or raises, only once no step is running."""
    waiting = deque(steps)

    def work() -> None:
        try:
            while True:
                try:
                    step = waiting.popleft()
                except IndexError:
                    return
                step()
        finally:
            waiting.clear()

    with _offers() as offers:
        try:
            offers += (_side_by_side.offer(work) for _ in range(min(threads, len(waiting)) - 1))
            work()
        finally:
            waiting.clear()
    for each in offers:
        if each and not each.cancelled():
            each.result()


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: list[Item], ahead: int
) -> Generator[Result]:
    """As `map`, but the next `ahead` results are being made while the caller uses one. Close it."""
    steps = (_side_by_side.offer(functools.partial(function, item)) for item in items)
    with _offers() as offers:
        offers += itertools.islice(steps, ahead)
        for item in items:
            result = offers[0].result() if offers[0] else function(item)
            offers.popleft()
            offers += itertools.islice(steps, 1)
            yield result
