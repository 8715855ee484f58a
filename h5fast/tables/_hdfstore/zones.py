"""Time zones from the plain values in a pickle. A zone is found by its name, never by a path."""

import datetime
import re
import zoneinfo
from collections.abc import Callable
from typing import Any

from dateutil import tz

from h5fast.tables._errors import RefusedPickleError

_NAME = re.compile(r"[\w+-]+(/[\w+-]+)*", re.ASCII)


def _dateutil_file(filename: str) -> datetime.tzinfo:
    name = filename.rpartition("zoneinfo/")[2]
    zone = tz.gettz(name) if _NAME.fullmatch(name) else None
    if not isinstance(zone, tz.tzfile):
        raise RefusedPickleError(f"the zone in the file {filename!r:.200}")
    return zone


def _dateutil_local(state: dict[str, Any]) -> datetime.tzinfo:
    """With the offsets of the machine that wrote it, as pandas would load it."""
    zone = tz.tzlocal()
    standard, summer = (datetime.timezone(state[f"_{each}_offset"]) for each in ("std", "dst"))
    zone._std_offset, zone._dst_offset = standard.utcoffset(None), summer.utcoffset(None)
    zone._dst_saved = zone._dst_offset - zone._std_offset
    zone._hasdst = bool(zone._dst_saved)
    zone._tznames = tuple(map(str, state.get("_tznames", zone._tznames)))
    return zone


# By the name of what a pickle calls.
FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "datetime.timezone": datetime.timezone,
    "datetime.tzinfo": lambda: (),  # the base of a zone that is made from its state
    "dateutil.tz._unpickle": lambda _, key, filename, __: _dateutil_file(key or filename),
    "dateutil.tz.tzfile": lambda *arguments: _dateutil_file(arguments[-1]),
    "dateutil.zoneinfo.gettz": _dateutil_file,
    "pytz.FixedOffset": lambda minutes: datetime.timezone(datetime.timedelta(minutes=minutes)),
    "pytz._UTC": lambda: datetime.UTC,
    "pytz._p": lambda key, *_: zoneinfo.ZoneInfo(key),
    "zoneinfo.ZoneInfo": lambda key, *_: zoneinfo.ZoneInfo(key),
}
# These take the state that a pickle gives the object, then any arguments.
FROM_STATE: dict[str, Callable[..., Any]] = {
    "dateutil.tz.tzlocal": _dateutil_local,
    "dateutil.tz.tzoffset": lambda state, *given: tz.tzoffset(
        *given or (state["_name"], state["_offset"])
    ),
    "dateutil.tz.tzutc": lambda _: tz.tzutc(),
}
