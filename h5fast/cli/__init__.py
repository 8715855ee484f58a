"""The `h5fast` command."""

import json
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from h5fast._base.errors import is_from_storage, raise_unless_from_file
from h5fast._base.interrupts import interruptible
from h5fast._base.text import printable
from h5fast.cli._commands import FAULT, UNFINISHED, WRONG_USE
from h5fast.cli._parser import parser
from h5fast.cli._run import run

_WRONG_USES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    LookupError,
    TypeError,
    ValueError,
)
_EXPECTED = (*_WRONG_USES, OSError, RuntimeError, MemoryError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # All that follows is the program's, which argparse would partly take for its own.
    if words[:1] == ["run"] and words[1:2] not in ([], ["-h"], ["--help"]):
        return run(words[1:])
    options = parser().parse_args(words)
    try:
        with interruptible(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            result = options.run(options)
        text = json.dumps(result.data, indent=2) if options.json else result.text
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if not isinstance(error, _EXPECTED):
            # Left to Python, it would exit with the code of a fault in the data.
            traceback.print_exc()
        code, message = _verdict(error)
        print(f"h5fast {options.command}: {printable(message)}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": message}))
        return code
    return result.code


def _verdict(error: Exception) -> tuple[int, str]:
    message = str(error.args[0] if isinstance(error, KeyError) else error) or repr(error)
    if is_from_storage(error) and isinstance(error, _WRONG_USES):
        return WRONG_USE, message
    try:
        raise_unless_from_file(error)
    except MemoryError:
        return UNFINISHED, f"there is not enough memory: {message}"
    except Exception:
        return UNFINISHED, message
    if isinstance(error, ImportError) or not isinstance(error, _EXPECTED):
        return UNFINISHED, message
    return WRONG_USE if isinstance(error, _WRONG_USES) else FAULT, message


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)
