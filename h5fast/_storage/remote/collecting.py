"""Collecting garbage on the threads that h5py's reads wait for.

Dropping an object of h5py's takes its lock, whose holder may be waiting for that very thread. A
collection cannot be called off, but it finds nothing while all objects are frozen.
"""

import contextlib
import gc
import operator
import threading
from typing import Any

from h5py._objects import phil

# Python freezes a few hundred objects by itself. A program that calls `gc.freeze` has far more.
_FEW_FROZEN = 5000


class _Callback(threading.local):
    """It calls the thread's own `hook`, and runs no Python code on any other thread.

    On the main one, such code would run signal handlers, and their errors would be lost.
    """

    hook: Any = operator.is_
    __call__ = property(operator.attrgetter("hook"))


_callback = _Callback()
gc.callbacks.append(_callback)


def guard_this_thread() -> None:
    afterwards = contextlib.ExitStack()

    def hook(phase: str, _: object) -> None:
        if phase == "stop":
            afterwards.close()
        elif phil.acquire(blocking=False):
            afterwards.callback(phil.release)
        else:
            if gc.get_freeze_count() < _FEW_FROZEN:
                afterwards.callback(gc.unfreeze)
            gc.freeze()

    _callback.hook = hook
