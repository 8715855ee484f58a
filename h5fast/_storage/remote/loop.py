"""The event loop on which all requests run. It has its own thread, and a new one after a fork."""

import asyncio
import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from concurrent import futures
from queue import Empty, SimpleQueue
from typing import Any

from h5py._objects import phil

from h5fast._base.pool import raise_if_abandoned
from h5fast._base.thread_start import start_uninterrupted
from h5fast._storage.remote.collecting import guard_this_thread


def start_thread(work: Callable[[], object]) -> None:
    def run() -> None:
        guard_this_thread()
        work()

    threading.Thread(target=run, name="h5fast-io", daemon=True).start()


def _resolve_future[Result](future: futures.Future[Result], call: Callable[[], Result]) -> None:
    """Set the result or the exception of `call()` on `future`, unless it was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class _NewThreads(futures.ThreadPoolExecutor):
    """For calls that block. A pool could fill up, and would refuse once the main thread ends."""

    def submit(self, call: Any, /, *arguments: Any, **options: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()
        start_thread(lambda: _resolve_future(future, lambda: call(*arguments, **options)))
        return future


class Network:
    """All that a forked child must leave alone."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_NewThreads())
        self.turns_for_objects = asyncio.Semaphore(32)
        self.connections: dict[str, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop itself holds them only weakly
        self.takes_orders = False
        # It is never dropped: not by a child, and not at exit, while its thread still runs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def spawn[Result](self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """From the loop's own thread."""
        self._tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


_current: dict[None, Network] = {}
_ending: list[None] = []


def network() -> Network:
    if None not in _current:
        made = Network()
        start_uninterrupted(lambda: start_thread(made.loop.run_forever))
        if _current.setdefault(None, made) is not made:
            made.loop.call_soon_threadsafe(made.loop.stop)
    return _current[None]


class LoopFuture[Result]:
    """The result of a coroutine. A `Future` has a lock, which a signal could leave held."""

    result: Result
    error: BaseException | None = None
    is_done = False
    _task: asyncio.Task[Result]

    def __init__(self) -> None:
        self.completions: SimpleQueue[None] = SimpleQueue()

    def set_result(self, result: Result) -> None:
        self.result, self.is_done = result, True

    def cancel(self) -> None:
        if not self.is_done:
            network().loop.call_soon_threadsafe(lambda: self.is_done or self._task.cancel())

    def _start(self, work: Coroutine[Any, Any, Result]) -> None:
        self._task = network().spawn(work)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[Result]) -> None:
        self.error = futures.CancelledError() if task.cancelled() else task.exception()
        if self.error is None:
            self.result = task.result()
        self.is_done = True
        del self._task
        self.completions.put(None)


def start[Result](work: Coroutine[Any, Any, Result]) -> LoopFuture[Result]:
    future: LoopFuture[Result] = LoopFuture()
    network().loop.call_soon_threadsafe(future._start, work)
    return future


def wait[Result](future: LoopFuture[Result]) -> Result:
    """A signal stops it on the main thread. Elsewhere, the thread that it works for does."""
    while not future.is_done:
        with contextlib.suppress(Empty):
            # The token goes back for any other thread that waits.
            future.completions.put(future.completions.get(timeout=0.05))
        raise_if_abandoned()
        if _ending and phil._is_owned():
            raise SystemExit
    try:
        if future.error is not None:
            raise future.error
        return future.result
    finally:
        del future  # The error's traceback refers to this frame.


def run[Result](work: Coroutine[Any, Any, Result]) -> Result:
    future = start(work)
    try:
        return wait(future)
    finally:
        future.cancel()


def finalizers_of(is_meant: Callable[[Any], bool]) -> list[Any]:
    """A file system has no `close`, but only these, which close its connections."""
    registered = list(weakref.finalize._registry)  # type: ignore[attr-defined]
    return [each for each in registered if (found := each.peek()) and is_meant(found[0])]


@atexit.register
def _send_daemons_out_of_hdf5() -> None:
    """HDF5 crashes if it is shut down under a thread that waits in our driver."""
    _ending.append(None)
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        if phil.acquire(blocking=False):
            phil.release()
            break
        time.sleep(0.01)
    _ending.clear()


def _abandon() -> None:
    """Closing a connection here would take it out of the parent's loop, whose epoll is shared."""
    if inherited := _current.pop(None, None):
        made = [each for each in inherited.connections.values() if each.done()]
        own = {id(each.result().fs) for each in made if not each.exception()}
        for finalizer in finalizers_of(lambda fs: id(fs) in own):
            finalizer.detach()


os.register_at_fork(after_in_child=_abandon)
