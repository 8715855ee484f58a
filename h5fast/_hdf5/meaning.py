"""The attributes that define a dataset's scale and units. Datasets that are joined must agree."""

import numpy as np
from h5py import h5a, h5d

from h5fast._base.errors import overlooking
from h5fast._base.names import as_text
from h5fast._hdf5.attributes import read_attribute

type DecodingAttributes = tuple[tuple[str, str], ...]

_CF_NAMES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "units", "calendar")
_NAMES = (*_CF_NAMES, "_Unsigned", "unit", "conversion")  # the last two are NWB's
# Values that are equivalent to an absent attribute.
_DEFAULTS = {
    ("scale_factor", "1"),
    ("add_offset", "0"),
    ("calendar", "'standard'"),
    ("calendar", "'gregorian'"),
    ("conversion", "1"),
    ("offset", "0"),
}


def meaning_of(dataset: h5d.DatasetID) -> DecodingAttributes:
    """Those that it has, with their values as text, so that the writer's types do not matter."""
    if not h5a.get_num_attrs(dataset):
        return ()
    names = [name for name in _NAMES if h5a.exists(dataset, name.encode())]
    # Outside NWB, `offset` often holds a shard's first row, which differs by design.
    if "conversion" in names and h5a.exists(dataset, b"offset"):
        names.append("offset")
    found = []
    for name in names:
        # An attribute of a type that h5py cannot read must not keep the values from being read.
        with overlooking(OSError, TypeError):
            value = read_attribute(dataset, name)
            values = [value] if isinstance(value, str) else np.ravel(value)
            text = ", ".join(map(_spelled, values))
            # An `_Unsigned` that repeats the stored type is equivalent to an absent one.
            if name != "_Unsigned" or text.lower() != f"'{dataset.dtype.kind == 'u'}'".lower():
                found.append((name, text))
    return tuple(found)


def find_difference(
    left: DecodingAttributes, right: DecodingAttributes
) -> tuple[str, str, str] | None:
    """Return the name of an attribute that differs, and its value in `left` and in `right`."""
    if not (differing := (set(left) ^ set(right)) - _DEFAULTS):
        return None
    name = min(differing)[0]
    return name, dict(left).get(name, "absent"), dict(right).get(name, "absent")


def _spelled(value: object) -> str:
    if isinstance(value, str | bytes):
        return repr(str(as_text(value)))
    if isinstance(value, np.floating):
        # The shortest digits of a number that fits 32 bits depend on the width it was stored in.
        with np.errstate(over="ignore"):
            value = float(str(np.float32(value) if np.float32(value) == value else value))
    return str(value).removesuffix(".0")
