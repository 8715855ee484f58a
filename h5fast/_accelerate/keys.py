"""The keys that h5py is known to accept, and to understand as `select` does."""

from typing import Any

import h5py
import numpy as np

from h5fast._base.errors import is_interruption
from h5fast._model.selection import Selection, select
from h5fast._stores import Store

_LONGEST_STEP = 2**31


def is_plain(key: Any) -> bool:
    """Whether it has only Python's integers, and slices that h5py allows."""
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is not int and (type(entry) is not slice or not _steps_forward(entry)):
            return False
    return True


def selection_of(key: Any, store: Store) -> Selection | None:
    """None if h5py may refuse it, or if it selects nothing."""
    entries = key if type(key) is tuple else (key,)
    if not all(map(_is_known, entries)):
        return None
    try:
        selection = select(key, store.shape or (), store.dtype)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        if is_interruption(error):
            raise
        return None
    lists = [axis for axis in selection.axes if not isinstance(axis, range) and axis.ndim == 1]
    if 0 in selection.counts or any((axis[1:] <= axis[:-1]).any() for axis in lists):
        return None
    if lists and any(type(entry) is h5py.MultiBlockSlice for entry in entries):
        return None
    return selection


def _steps_forward(entry: slice) -> bool:
    step = entry.step
    return step is None or (isinstance(step, int | np.integer) and 0 < int(step) < _LONGEST_STEP)


def _is_known(entry: Any) -> bool:
    kind = type(entry)
    if kind is slice:
        return _steps_forward(entry)
    if kind is list:
        return all(each is int or each is np.int64 for each in set(map(type, entry)))
    if kind is np.ndarray:
        # h5py wraps negative positions in the array's own type, where they can overflow.
        is_narrow = entry.dtype.kind == "i" and entry.itemsize < 8
        return entry.size > 0 and entry.ndim > 0 and not (is_narrow and entry.min() < 0)
    return kind in (int, h5py.MultiBlockSlice) or entry is ... or isinstance(entry, np.integer)
