"""A progress bar on standard error."""

import contextlib
import sys
import time
from typing import Self

from h5fast._base.interrupts import interruptible, raise_if_interrupted

_WIDTH = 30


class Progress:
    """Shows `label [####....] 50%`. On a terminal or in a notebook, it redraws its line.

    Shown or not, each step raises an interrupt that Python swallowed since the last one.
    """

    def __init__(self, label: str, *, shown: bool = True) -> None:
        self._label = label
        self._shown = shown
        self._percent = -1
        self._started = time.monotonic()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.show(0)
        self._stack.enter_context(interruptible())
        return self

    def show(self, fraction: float) -> None:
        raise_if_interrupted()
        percent = int(100 * min(fraction, 1))
        if not self._shown or percent == self._percent:
            return
        self._percent = percent
        bar = ("#" * (percent * _WIDTH // 100)).ljust(_WIDTH, ".")
        seconds = time.monotonic() - self._started
        line = f"\r{self._label} [{bar}] {percent:3d}% {seconds:.1f} s"
        print(line, end="", file=sys.stderr, flush=True)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            try:
                if error_type is None:
                    self.show(1)
            finally:
                if self._shown:
                    print(file=sys.stderr)


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
