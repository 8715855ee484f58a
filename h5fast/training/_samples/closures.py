"""Pickles by value the callables that another process cannot import, such as closures.

Their bytecode runs on only one minor version of Python, so the pickle records that version.
"""

import contextlib
import copy
import io
import operator
import os
import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from h5fast._base.errors import require
from h5fast._base.pickles import picklable
from h5fast._base.transfers import is_transfer, register_transfer_reducer

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# The opcodes that can start a function in Python 3.11 to 3.13. None of them can in 3.14.
_OLD_FIRST_OPCODES = frozenset([35, 62, 75, 94, 135, 149, 151])

# A closure can refer to its own dataset. cloudpickle resolves that cycle only within one call.
_is_in_cloudpickle = ContextVar("is_in_cloudpickle", default=False)


@register_transfer_reducer
class _ByValue:
    """Stands for `function` in a pickled state, and is loaded as `function` itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        """`copy.copy` passes this object to a subclass's own `__setstate__`."""
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A stored pickle keeps the name, which works on any Python once it is defined again.
        if not (is_transfer() or _refers_to(self.function, _is_local)):
            return operator.getitem, ([self.function], 0)
        token = _is_in_cloudpickle.set(True)
        try:
            pickled = require("cloudpickle", "torch").dumps(self.function)
        finally:
            _is_in_cloudpickle.reset(token)
        return load_closure, (PYTHON_VERSION, _get_name(self.function), pickled)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.function, memo)


@picklable
def load_closure(python_version: str, name: str, pickled: bytes) -> Any:
    """Another version's bytecode is not loaded, but the rest of a checkpoint stays readable."""
    if python_version == PYTHON_VERSION and pickled:
        return pickle.loads(pickled)
    return _IncompatibleClosure(python_version, name, pickled)


class _IncompatibleClosure(NamedTuple):
    python_version: str
    name: str
    pickled: bytes  # empty after `migrate_closure`

    def __call__(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.name!r} was pickled as bytecode of Python {self.python_version}, which Python "
            f"{PYTHON_VERSION} cannot run; create the Dataset again"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return load_closure, tuple(self)


def wrap_unless_importable(function: Any) -> Any:
    """Return what to pickle in place of `function`."""
    if function is None or _is_in_cloudpickle.get():
        return function
    is_needed = _refers_to(function, lambda value: _is_local(value) or _is_interactive(value))
    return _ByValue(function) if is_needed else function


def unwrap_function(function: Any) -> Any:
    """Undo `wrap_unless_importable` for `copy.copy`, which does not pickle the state."""
    return function.function if isinstance(function, _ByValue) else function


def _get_name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _is_local(definition: Any) -> bool:
    return "<" in getattr(definition, "__qualname__", "")


def _is_interactive(definition: Any) -> bool:
    """Return whether it belongs to a `__main__` that `multiprocessing` does not run in a child."""
    if definition.__module__ != "__main__":
        return False
    main = sys.modules["__main__"]
    if (spec := getattr(main, "__spec__", None)) is not None:
        return spec.name.rpartition(".")[2] == "__main__"
    return not os.path.isfile(getattr(main, "__file__", None) or "")


def _refers_to(function: Any, predicate: Callable[[Any], bool]) -> bool:
    """Return whether pickling `function` would name a function or class that meets `predicate`.

    It searches built-in containers and callables, such as a `partial` or torchvision's `Compose`.
    """
    matches = []

    class Scanner(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if predicate(value if isinstance(value, FunctionType | type) else type(value)):
                matches.append(value)
            elif callable(value):
                return NotImplemented
            return tuple, ()

    # The real pickler reports an error, unless it has a reducer that this one lacks.
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        Scanner(io.BytesIO()).dump(function)
    return bool(matches)


def migrate_closure(function: Any, python_version: str | None) -> Any:
    """Return `function` from a version-2 pickle, or a stand-in if its bytecode is incompatible.

    `python_version` is None if the pickle did not record it.
    """
    called: Any = vars(function).get("__init__") if isinstance(function, type) else function
    if not _is_local(called) or python_version == PYTHON_VERSION:
        return function
    # `co_code` would decode the instructions by this version's format.
    bytecode = called.__code__._co_code_adaptive if hasattr(called, "__code__") else b""
    if python_version is None and _OLD_FIRST_OPCODES.isdisjoint(bytecode[:1]):
        return function
    return _IncompatibleClosure(python_version or "3.13 or older", called.__qualname__, b"")
