"""`h5fast run`: a program in a new interpreter, accelerated, and then a report on its reads."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from h5fast._accelerate import tally
from h5fast._base import text

_STARTUP = Path(tally.__file__).with_name("startup")
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
# Schedulers use these to end a job, or to ask it for a checkpoint.
_FROM_OTHERS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_MOST_REASONS = 5


def run(arguments: Sequence[str]) -> int:
    """`arguments` are Python's own. Returns the program's exit code."""
    if arguments[0] in ("python", "python3") and not os.path.exists(arguments[0]):
        print(
            f"h5fast run: it starts Python itself, so leave out {arguments[0]!r}", file=sys.stderr
        )
        return 2
    with tempfile.TemporaryDirectory(prefix="h5fast-run-", ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "H5FAST_RUN_TALLY": folder}
        code = _wait(
            subprocess.Popen([sys.executable, *arguments], env=environment, close_fds=False)
        )
        with contextlib.suppress(OSError):
            print(_report(*tally.totals(folder)), file=sys.stderr)
    return code if code >= 0 else 128 - code


def _wait(program: subprocess.Popen[bytes]) -> int:
    def pass_on(number: int, _: object) -> None:
        # A terminal has sent its signal to the program too, and a second one would cut short
        # what that does about the first.
        if number not in _FROM_TERMINAL or not _is_in_foreground():
            program.send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in (*_FROM_TERMINAL, *_FROM_OTHERS):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        return program.wait()


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _report(totals: dict[str, tally.Total], processes: int) -> str:
    if not totals:
        return "h5fast run: the program read no dataset through h5py."

    def amount(*parts: tally.Total) -> str:
        size, reads = sum(part.size for part in parts), sum(part.reads for part in parts)
        return f"{text.size(size)} in {text.counted(reads, 'read')}"

    who = f"{processes} processes" if processes > 1 else "the program"
    lines = [f"h5fast run: {who} read {amount(*totals.values())}."]
    lines.append(f"  Read natively: {amount(totals.pop(tally.NATIVE, tally.Total()))}")
    lines.append(f"  Left to h5py: {amount(*totals.values())}")
    left = sorted(totals.items(), key=lambda item: (-item[1].size, item[0]))
    lines += [f"    {amount(total)}: {reason}" for reason, total in left[:_MOST_REASONS]]
    if others := [total for _, total in left[_MOST_REASONS:]]:
        lines.append(f"    {amount(*others)}: other reasons")
    return text.lines(lines)
