"""Raising again what a signal handler raised where Python could only print it.

A handler runs between any two lines, also in a weakref callback or a `__del__`, and h5py runs such
a callback for each object that it drops. Only the main thread runs handlers.
"""

import contextlib
import functools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from h5fast._base.errors import is_interruption

_STOPS = (KeyboardInterrupt, SystemExit, TimeoutError)
_raised: list[BaseException] = []


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def closing_on_interrupt[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """A signal can strike just as a file is opened or closed. The traceback, which a notebook
    keeps, would then hold the file and h5py's lock.
    """

    @functools.wraps(function)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except BaseException as error:
            if is_interruption(error):
                traceback.clear_frames(error.__traceback__)
            raise

    return guarded


def raise_if_interrupted() -> None:
    if _raised and _is_main_thread():
        raise _raised[0]


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """An interrupt that was swallowed comes out of `raise_if_interrupted`, or out of this block."""
    if not _is_main_thread():
        yield
        return
    report = sys.unraisablehook

    def keep(lost: Any) -> None:
        if isinstance(lost.exc_value, _STOPS) and _is_main_thread():
            _raised.append(lost.exc_value)
        else:
            report(lost)

    try:
        sys.unraisablehook = keep
        yield
    finally:
        sys.unraisablehook = report
        try:
            raise_if_interrupted()
        finally:
            _raised.clear()


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """For a command that must clean up: each signal that asks it to end raises, and is kept."""

    def stop(number: int, _: object) -> None:
        _raised.append(KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number))
        raise _raised[0]

    with interruptible(), contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            # `nohup`, and a shell that starts a job in the background, ignore some on purpose.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
