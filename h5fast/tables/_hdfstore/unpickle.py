"""Reads the pickles in a pandas store without letting them run anything.

No global that a pickle names is imported or called. The unpickler only records each call as inert
data; the functions below then make the few values that we know from checked arguments.
"""

import datetime
import io
import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from h5fast.tables._errors import RefusedPickleError, blaming
from h5fast.tables._hdfstore import zones
from h5fast.tables._hdfstore.pickle_screen import screen

MAX_DEPTH = 32
# Shared parts count each time they occur, as they do when a label is hashed or printed.
MAX_ITEMS_PER_BYTE = 64

_PLAIN = {str, bytes, int, float, bool, type(None)}
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "pandas._libs.tslibs.offsets": "pandas.tseries.offsets",
    "pandas._libs.missing": "pandas",
    "dateutil.tz.tz": "dateutil.tz",
    "dateutil.tz._tzfile": "dateutil.tz",
}
_OFFSETS = {
    f"pandas.tseries.offsets.{kind.__name__}": kind
    for kind in vars(pd.offsets).values()
    if isinstance(kind, type)
    and issubclass(kind, pd.offsets.BaseOffset)
    and kind not in (pd.offsets.BaseOffset, pd.offsets.DateOffset, pd.offsets.Tick)
}
_OFFSET_OPTIONS = (
    *("n", "normalize", "weekday", "week", "month", "startingMonth", "day_of_month", "start"),
    *("end", "weekmask", "holidays", "offset", "variation", "qtr_with_extra_week"),
)
_DATE_PARTS = (
    *("year", "month", "week", "day", "hour", "minute", "second"),
    *("millisecond", "microsecond", "nanosecond"),
)
_DATE_OFFSET_OPTIONS = ("n", "normalize", *_DATE_PARTS, *(f"{part}s" for part in _DATE_PARTS))
# The values of pandas' NPY_DATETIMEUNIT.
_TIME_UNITS = {7: "s", 8: "ms", 9: "us", 10: "ns"}


def unpickle(data: bytes) -> Any:
    """The plain value in `data`. Raises RefusedPickleError, or ValueError if it is damaged."""
    with blaming("damaged pickle"):
        screen(data)
        # With all of it in one buffer, frames cannot make the unpickler skip screened bytes.
        file = io.BufferedReader(io.BytesIO(data), len(data))
        recorded = _Recorder(file, encoding="latin-1").load()
        return _ValueMaker(MAX_ITEMS_PER_BYTE * len(data)).make(recorded, 0)


class _Call:
    """A call that a pickle asked for, and the state that it gave to the result."""

    __slots__ = ("arguments", "function", "state")

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments, self.state = function, arguments, None

    def __call__(self, *arguments: Any) -> _Call:
        return _Call(self, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _StandIn:
    """Each allowed global is a subclass of that name, since later protocols need a real class."""

    def __new__(cls, *arguments: Any) -> Any:
        return _Call(cls, arguments)

    def __setstate__(self, state: Any) -> None:
        """Without this, a pickle could set attributes of the class."""


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_StandIn]:
        known = f"{_MODULE_ALIASES.get(module, module)}.{name}"
        if known not in _STAND_INS:
            raise RefusedPickleError(f"{f'{module}.{name}'!r:.200}")
        return _STAND_INS[known]


class _GlobalName(str):
    """A global that was passed as an argument."""


class _ValueMaker:
    """Turns what was recorded into values."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._made: dict[_Call, Any] = {}

    def make(self, item: Any, depth: int) -> Any:
        kind = type(item)
        if kind in _PLAIN:
            return item
        if kind is type:
            return pd.NA if item.__name__ == "pandas.NA" else _GlobalName(item.__name__)
        self._spend(1 if kind is _Call else 1 + len(item), depth)
        if kind is _Call:
            if item not in self._made:
                self._made[item] = self._call(item, depth + 1)
            elif isinstance(self._made[item], np.ndarray):
                raise ValueError("it repeats an array")
            return self._made[item]
        if kind is dict:
            return {self.make(k, depth + 1): self.make(v, depth + 1) for k, v in item.items()}
        if set(map(type, item)) <= _PLAIN:
            return item
        return kind([self.make(part, depth + 1) for part in item])

    def _spend(self, items: int, depth: int) -> None:
        self._budget -= items
        if depth > MAX_DEPTH or self._budget < 0:
            raise ValueError("it is nested too deeply, or repeats itself too often")

    def _call(self, call: _Call, depth: int) -> Any:
        name = self.make(call.function, depth)
        if not isinstance(name, _GlobalName):
            raise TypeError("it calls a value")
        arguments = self.make(call.arguments, depth)
        # A call may copy its text, however many other calls share it.
        self._spend(sum(len(each) for each in arguments if isinstance(each, str | bytes)), depth)
        if name in _WITH_STATE:
            return _WITH_STATE[name](self.make(_without_derived(call.state), depth), *arguments)
        return (_OFFSETS.get(name) or _FUNCTIONS[name])(*arguments)


def _without_derived(state: Any) -> Any:
    """A DateOffset makes its `_offset` from its options."""
    if type(state) is not dict or "_use_relativedelta" not in state:
        return state
    return {key: value for key, value in state.items() if key != "_offset"}


def _bytes(text: str | bytes = b"", encoding: str = "latin1") -> bytes:
    """Older protocols spell bytes as Latin-1 text."""
    if encoding != "latin1":
        raise RefusedPickleError("'_codecs.encode' with another encoding than Latin-1")
    return text if isinstance(text, bytes) else text.encode("latin-1")


def _getattr(owner: Any, name: Any) -> _GlobalName:
    if not isinstance(owner, _GlobalName) or (owner, name) != ("zoneinfo.ZoneInfo", "_unpickle"):
        raise RefusedPickleError("'builtins.getattr'")
    return owner


def _dtype(state: tuple[Any, ...], code: str, *_: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSUOMm]\d{1,6}", code):
        raise RefusedPickleError(f"the numpy type {code!r:.40}")
    if code[0] in "Mm":
        unit, count = state[8][1][:2]
        code += f"[{count:d}{_bytes(unit).decode()}]"
    return np.dtype("O" if code[0] == "O" else code).newbyteorder(state[1])


def _scalar(dtype: np.dtype[Any], data: str | bytes = b"") -> Any:
    if dtype.kind == "U":
        return _bytes(data).decode("utf-32-be" if dtype.byteorder == ">" else "utf-32-le")
    return _bytes(data) if dtype.kind == "S" else np.frombuffer(_bytes(data), dtype, 1)[0]


def _array(state: tuple[Any, ...], *_: Any) -> NDArray[Any]:
    shape, dtype, _, values = state[-4:]
    if dtype.kind != "O":
        raise RefusedPickleError("a numpy array as a value")
    if not isinstance(values, list) or len(shape) > 2 or math.prod(map(int, shape)) != len(values):
        raise ValueError("an array's shape does not fit its values")
    # Objects are listed in C order, even those of a Fortran-ordered array.
    return np.fromiter(values, object, len(values)).reshape(shape)


def _from_state(state: Any, name: str, *_: Any) -> Any:
    """A plain Python object, as dateutil's zones and the frequencies before pandas 1.1 are."""
    if name in _OBJECTS:
        return _OBJECTS[name](state)
    return _offset(_OFFSETS[name], _OFFSET_OPTIONS, state)


def _offset(kind: type, names: tuple[str, ...], state: dict[str, Any]) -> Any:
    options = {**state, **state.get("kwds", {})}
    return kind(**{key: options[key] for key in names if key in options})


def _derived(*_: Any) -> None:
    """These are only passed over, inside a zone or a DateOffset that computes them again."""
    raise RefusedPickleError("a relativedelta, or a part of a zone, as a value")


def _timestamp(value: int, _: Any, zone: datetime.tzinfo | None, unit: int = 10) -> Any:
    stamp = pd.Timestamp(np.datetime64(value, _TIME_UNITS[unit]))  # type: ignore[call-overload]
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(zone)


def _timedelta(value: int, unit: int = 10) -> Any:
    return pd.Timedelta(np.timedelta64(value, _TIME_UNITS[unit]))  # type: ignore[call-overload]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.complex": complex,
    "builtins.getattr": _getattr,
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.time": datetime.time,
    "datetime.timedelta": datetime.timedelta,
    "numpy._core.multiarray.scalar": _scalar,
    "pandas._libs.tslibs.nattype.__nat_unpickle": lambda _: pd.NaT,
    "pandas._libs.tslibs.nattype._nat_unpickle": lambda _: pd.NaT,
    "pandas._libs.tslibs.timedeltas._timedelta_unpickle": _timedelta,
    "pandas._libs.tslibs.timestamps.Timestamp": _timestamp,
    "pandas._libs.tslibs.timestamps._unpickle_timestamp": _timestamp,
    **zones.FROM_ARGUMENTS,
}
_date_offset = partial(_offset, pd.DateOffset, _DATE_OFFSET_OPTIONS)
_OBJECTS: dict[str, Callable[..., Any]] = {
    "dateutil.relativedelta.relativedelta": _derived,
    "dateutil.tz._ttinfo": _derived,
    "pandas.DateOffset": _date_offset,
    "pandas.tseries.offsets.DateOffset": _date_offset,
    **zones.FROM_STATE,
}
_WITH_STATE: dict[str, Callable[..., Any]] = {
    **_OBJECTS,
    "copyreg._reconstructor": _from_state,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy.dtype": _dtype,
}
_ALLOWED = {*_FUNCTIONS, *_WITH_STATE, *_OFFSETS, "builtins.object", "numpy.ndarray", "pandas.NA"}
_STAND_INS = {name: type(name, (_StandIn,), {}) for name in _ALLOWED}
