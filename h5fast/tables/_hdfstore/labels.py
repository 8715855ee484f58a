"""Makes a pandas index from the values of its levels."""

from typing import Any

import pandas as pd
from numpy.typing import NDArray

from h5fast._base.errors import overlooking
from h5fast.tables._fields import read_whole
from h5fast.tables._hdfstore.columns import Level, to_pandas

# Column labels, categories and the levels of a MultiIndex are read whole when a store is opened.
MAX_LABELS = 1 << 22
MAX_BYTES = 1 << 31


def make_index(levels: list[Level], values: list[NDArray[Any]], step: int | None) -> pd.Index:
    """`step` is the distance between the rows that were read, if it is even."""
    names = [level.name for level in levels]
    if levels[0].coded:
        categories = [level.block.dtype.categories for level in levels]
        return pd.MultiIndex(categories, values, names=names, verify_integrity=False)
    if len(levels) > 1:
        each = [_flat(level, part) for level, part in zip(levels, values, strict=True)]
        return pd.MultiIndex.from_arrays(each, names=names)
    if levels[0].freq is None or step is None:
        return _flat(levels[0], values[0])
    return _regular(levels[0], values[0], step)


def whole_index(levels: list[Level]) -> pd.Index:
    """Read labels or categories."""
    fields = [level.block.field for level in levels]
    for field in fields:
        if len(field.shape) != 1:
            raise ValueError(f"an index has the shape {field.shape}")
        if field.shape[0] * field.dtype.itemsize > MAX_BYTES:
            raise ValueError(f"its labels or categories are over the limit of {MAX_BYTES} bytes")
    return make_index(levels, list(map(read_whole, fields)), 1)


def _flat(level: Level, values: NDArray[Any]) -> pd.Index:
    array = to_pandas(values, level.block.dtype)
    return pd.Index(array, dtype=array.dtype, name=level.name, copy=False, tupleize_cols=False)


def _regular(level: Level, times: NDArray[Any], step: int) -> pd.Index:
    """Times with their frequency, if they keep it: appended and joined parts may leave gaps."""
    zone = getattr(level.block.dtype, "tz", None)
    index = _with_freq(times, level, step)
    if index is not None:
        return index if zone is None else index.tz_localize("UTC").tz_convert(zone)
    flat = _flat(level, times)
    if zone is not None and level.local_freq:
        index = _with_freq(flat, level, step)
    # Which frequencies outlive a conversion is up to pandas.
    return flat if index is None else index.tz_convert(zone)


def _with_freq(times: Any, level: Level, step: int) -> Any:
    kind = pd.DatetimeIndex if times.dtype.kind == "M" else pd.TimedeltaIndex
    with overlooking(ValueError, OverflowError):
        return kind(times, freq=level.freq * step, name=level.name, copy=False)
    return None
