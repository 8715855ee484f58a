"""One worker process: how it starts and ends, and both sides of a call to it.

A worker is forked, so it has the user's objects, closures too, without pickling. It must never
touch or free what its parent holds on a GPU: it collects none of its parent's garbage, and leaves
without running any clean-up.

The loader *lends* it the blocks of each call, under a number. The worker names that number once
it has no view of them left, so the user's code may keep a sample for as long as it likes.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from h5fast._base.system import die_with_forking_thread
from h5fast._base.threads import set_threads
from h5fast.training._feed.messages import Message, aligned, pack, unpack
from h5fast.training._feed.shared_memory import Arena, Blocks, Bytes, Pin, typed
from h5fast.training._samples.memory import Allocate

# Takes the argument of a call, and what allocates the arrays of its result.
type Function = Callable[[Any, Allocate], Any]

_CHECK_SECONDS = 0.5  # How often each side looks whether the other is alive.
_REMEMBERED_CALLS = 16


class WorkerDied(RuntimeError):
    pass


class Worker:
    """The loader's side. One thread at a time makes calls."""

    def __init__(self, function: Function, blocks: Blocks, threads: int) -> None:
        self._blocks = blocks
        self._lent: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._sizes = deque([0], _REMEMBERED_CALLS)
        self._ending: str | None = None
        self._connection, theirs = Pipe()
        with theirs:

            def serve() -> NoReturn:
                # The worker must receive EOF if an interrupt makes its parent lose this object.
                self._connection.close()
                _Server(function, blocks.arena, theirs).serve(threads)

            self.pid = _fork(serve)

    def call(self, argument: Any, pin: Pin | None) -> Any:
        blocks = self._blocks
        message, views = pack(argument, blocks.arena, blocks.take)
        try:
            # With room for a result like the latest ones, the worker seldom has to ask for more.
            self._connection.send((self._lend(views), message, self._room(max(self._sizes))))
            while isinstance(answer := self._receive(), int):
                try:
                    self._connection.send(self._room(answer))
                except MemoryError as error:
                    self._connection.send(error)
        except EOFError, ConnectionError:
            raise self.death() from None
        message, size, returned = answer
        self._sizes.append(size)
        # A loop may keep each batch's labels, which must not keep its images' block with them.
        # What goes to a GPU keeps no block.
        largest_copied = 0 if pin else _largest_minor_size(message)

        def view(offset: int, size: int) -> Bytes:
            shared = blocks.view(offset, size, pin)
            return shared.copy() if size <= largest_copied else shared

        try:
            return unpack(message, view)
        finally:
            for number in returned:
                del self._lent[number]

    def death(self) -> WorkerDied:
        """The error for one that has closed its pipe, which it does a moment before it ends."""
        deadline = time.monotonic() + _CHECK_SECONDS
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.01)
        how = self._ending or "has closed its pipe"
        return WorkerDied(f"a worker of the Loader (pid {self.pid}) {how}")

    def kill(self) -> None:
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        """Wait for the process after `kill`. Only then can another process take its pid."""
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)

    def has_ended(self) -> bool:
        if self._ending is None:
            try:
                if status := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    sign = 1 if status.si_code == os.CLD_EXITED else -1
                    self._ending = _ending(sign * status.si_status)
            except ChildProcessError:
                self._ending = self._ending or "has ended"
        return self._ending is not None

    def _lend(self, views: Any) -> int:
        self._lent[number := next(self._numbers)] = views
        return number

    def _room(self, least: int) -> tuple[int, int | None, int]:
        block = self._blocks.take(least, self.pid)
        return self._lend(block), self._blocks.arena.offset_of(block), len(block)

    def _receive(self) -> Any:
        # The pipe stays open after the worker's death if another fork has inherited its end.
        while not self._connection.poll(_CHECK_SECONDS):
            if self.has_ended():
                raise EOFError
        return self._connection.recv()


def _largest_minor_size(message: Message) -> int:
    """The arrays up to this size are together at most a sixteenth of the message."""
    sizes = sorted(size for _, size in message.places)
    left, largest = sum(sizes) // 16, 0
    for size, alike in itertools.groupby(sizes):
        if (left := left - sum(alike)) < 0:
            break
        largest = size
    return largest


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ". The system does that when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _fork(serve: Callable[[], NoReturn]) -> int:
    _flush()
    # h5fast's threads are fork-safe. The filter matches only this module's call, and stays
    # installed because `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning, f"{__name__}$")
    parent, was_collecting = os.getpid(), gc.isenabled()
    is_main_thread = threading.current_thread() is threading.main_thread()
    # Neither a signal handler nor the collector may run in the child before it is ready.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if was_collecting:
            gc.disable()
        if pid := os.fork():
            return pid
        try:
            gc.freeze()
            gc.enable()
            _leave_signals_to_parent()
            if is_main_thread:
                # The thread below needs the GIL, which a stuck call may never give up.
                die_with_forking_thread()
            threading.Thread(target=_end_with, args=[parent], daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            serve()
        except EOFError, ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
            _flush()
        finally:
            os._exit(1)
    finally:
        try:
            if was_collecting:
                gc.enable()
        finally:
            # The wrapper in `signal` is a Python function, on entry to which a handler could raise.
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _leave_signals_to_parent() -> None:
    """Ctrl-C and a scheduler's warnings reach every process, but only one may act on them."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGALRM}:
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_CHECK_SECONDS)
    os._exit(1)


def sendable(error: BaseException) -> Exception:
    """The error with its traceback as a note, or a stand-in if it does not survive pickling."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = None
    if not isinstance(twin, Exception):
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    twin.add_note(f"It was raised in a worker of the Loader:\n{text}")
    return twin


class _Loan:
    pass


def _release_loan(loan: _Loan) -> None:
    """A finalizer holds its argument until it has run."""


class _Server:
    """The worker's side."""

    def __init__(self, function: Function, arena: Arena, connection: Connection) -> None:
        self._function = function
        self._arena = arena
        self._connection = connection
        self._returned: deque[int] = deque()
        self._room: Bytes = np.empty(0, np.uint8)
        self._used = 0

    def serve(self, threads: int) -> NoReturn:
        set_threads(threads)
        if torch := sys.modules.get("torch"):
            # OpenMP's threads do not survive a fork, and using them again would hang.
            torch.set_num_threads(1)
        while True:
            message = self._answer(*self._connection.recv())
            self._room = np.empty(0, np.uint8)
            _flush()
            returned = [self._returned.popleft() for _ in range(len(self._returned))]
            self._connection.send((message, self._used, returned))

    def _answer(self, number: int, message: Message, room: tuple[int, int, int]) -> Message:
        # The call's number is returned with the last of the windows that refer to `loan`.
        loan = _Loan()
        weakref.finalize(loan, self._returned.append, number)

        def view(offset: int, size: int) -> Bytes:
            window = self._arena.window(offset, size)
            weakref.finalize(window, _release_loan, loan)
            return window

        try:
            self._used = 0
            self._room = self._borrow(*room)
            result = self._function(unpack(message, view), self._allocate)
            return pack(result, self._arena, self._take)[0]
        except Exception as error:
            return Message(pickle.dumps(sendable(error)), [])

    def _borrow(self, number: int, offset: int, size: int) -> Bytes:
        window = self._arena.window(offset, size)
        weakref.finalize(window, self._returned.append, number)
        return window

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return typed(self._take, shape, dtype)

    def _take(self, size: int) -> Bytes:
        if size > len(self._room):
            self._connection.send(size)
            if isinstance(room := self._connection.recv(), MemoryError):
                raise room
            self._room = self._borrow(*room)
        self._used += aligned(size)
        taken, self._room = self._room[:size], self._room[aligned(size) :]
        return taken
