"""The errors that h5fast adds to h5py's."""

import contextlib
import errno
import importlib
import inspect
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import NoReturn

from h5fast import _core

_SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class CorruptDataError(OSError):
    """Stored bytes cannot be what was written. The message names the file, dataset and chunk."""

    path: str
    dataset: str
    chunk: tuple[int, ...]  # the coordinates of its first element
    cause: str


class FileChangedError(OSError):
    """A file was changed, replaced or removed after a handle or a saved index described it."""


class UnverifiedFileError(FileChangedError):
    """Only a file's ctime changed. `Work` plans the read again, which revalidates the index."""


class NotNativeError(Exception):
    """Says why a dataset is left to h5py. It never reaches a user as an exception."""


class NotYet(Exception):
    """Remote bytes have not come yet: see `outside_lock`. It never reaches a user."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.wait = wait


class _RemovedError(FileChangedError, FileNotFoundError):
    pass


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"this needs {package}: run `pip install {package}`, "
            f"or install h5fast with its extra, h5fast[{extra}]",
            name=package,
        ) from error


def warn(message: str) -> None:
    """Warn at the user's own line, however deep the call is."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("h5fast."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def is_interruption(error: BaseException) -> bool:
    """Whether it is no `Exception`, or a signal handler raised it."""
    if not isinstance(error, Exception):
        return not isinstance(error, GeneratorExit)
    if "is_interruption" in vars(error):
        return True
    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("h5fast.", "h5py."))
    ]
    if not frames or not (any(map(_received_caller_frame, frames)) or _has_handler(frames)):
        return False
    # `closing_on_interrupt` clears the frames' arguments.
    vars(error)["is_interruption"] = True
    return True


def _received_caller_frame(frame: FrameType) -> bool:
    """Python passes a handler the interrupted frame. This finds one that has uninstalled itself."""
    names, variadic_name, _, values = inspect.getargvalues(frame)
    variadic = values.get(variadic_name or "")
    arguments = [*map(values.get, names), *(variadic if type(variadic) is tuple else ())]
    return frame.f_back is not None and any(value is frame.f_back for value in arguments)


def _has_handler(frames: list[FrameType]) -> bool:
    """This finds an installed handler that has deleted its arguments."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    functions = [getattr(handler, "func", handler) for handler in handlers]
    functions += [type(function).__call__ for function in functions]
    # All functions that one decorator wraps share the wrapper's code.
    codes = {getattr(inspect.unwrap(function), "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame in frames)


def raise_unless_from_file(error: BaseException) -> None:
    """Every `except` that blames a file, or takes another way to read it, starts with this.

    It lets out an interruption, a failure of remote storage, and a lack of memory or descriptors.
    """
    raise_trouble()
    is_shortage = isinstance(error, MemoryError) or getattr(error, "errno", None) in _SHORTAGES
    if is_shortage or is_from_storage(error) or is_interruption(error):
        raise error
    # HDF5 says so only in words, and says the same of a damaged length that asks for terabytes.
    if "allocat" in str(error) and not _core.has_room_for_thread():
        raise MemoryError(str(error)) from error


def raise_trouble() -> None:
    """Raise what went wrong while HDF5 read a remote file, whatever HDF5 made of it."""
    if (trouble := _core.take_trouble()) is not None:
        try:
            raise trouble from None
        finally:
            del trouble  # a cycle through this frame would keep files open


@contextlib.contextmanager
def raising_trouble() -> Iterator[None]:
    try:
        yield
    finally:
        raise_trouble()


@contextlib.contextmanager
def overlooking(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, for errors that come from a file."""
    try:
        yield
    except kinds as error:
        raise_unless_from_file(error)


def refuse_to_write(*_: object, **__: object) -> NoReturn:
    """Stands for each of h5py's ways to write. Its errors are an `OSError` or a `ValueError`."""
    raise io.UnsupportedOperation("h5fast only reads; to write, open the file with h5py")


def changed(path: str, how: str = "was changed") -> FileChangedError:
    return FileChangedError(
        f"{path!r} {how} after h5fast indexed it; open it again, and rebuild any saved index"
    )


def from_storage(number: int, cause: str, path: str) -> OSError:
    """A failure to get remote bytes. With `ESTALE`, the cause says how the file changed."""
    error: OSError = (
        changed(path, cause) if number == errno.ESTALE else OSError(number, cause, str(path))
    )
    if cause == "was removed":
        error = _RemovedError(*error.args)
    vars(error)["is_from_storage"] = True
    return error


def is_from_storage(error: BaseException) -> bool:
    return "is_from_storage" in vars(error)


def from_fault(
    kind: str, what: str, number: int, raw_path: bytes, raw_dataset: bytes, chunk: list[int]
) -> Exception:
    """The exception for a fault that the native core reports."""
    if kind == "not ours":
        return NotNativeError(what)
    path = os.fsdecode(raw_path)
    if kind == "remote":
        return from_storage(number, what, path)
    if kind == "changed":
        return changed(path, what)
    if kind == "unverified":
        return UnverifiedFileError(*changed(path, what).args)
    dataset = raw_dataset.decode(errors="surrogateescape")
    place = f"dataset {dataset!r}" + (f", chunk at {tuple(chunk)}" if chunk else "")
    if kind == "system":
        return OSError(number, f"{os.strerror(number)} while reading {place}", path)
    error = CorruptDataError(f"{path!r}, {place}: {what}")
    error.path, error.dataset, error.chunk, error.cause = path, dataset, tuple(chunk), what
    return error
