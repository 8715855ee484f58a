"""Starts a thread so that an interrupt cannot leave one of `threading`'s locks held."""

import _thread
from collections.abc import Callable
from queue import SimpleQueue


def start_uninterrupted(start: Callable[[], object]) -> None:
    """Call `start` on a temporary thread, where no signal handler runs, and raise its error.

    If the caller is interrupted, `start` still runs to its end.
    """
    errors: SimpleQueue[BaseException | None] = SimpleQueue()

    def run() -> None:
        try:
            start()
            errors.put(None)
        except BaseException as error:
            errors.put(error)

    _thread.start_new_thread(run, ())
    if (error := errors.get()) is not None:
        raise error
