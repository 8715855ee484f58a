"""Whether two reads gave the same values."""

from typing import Any

import h5py
import numpy as np


def same_values(ours: Any, theirs: Any) -> bool:
    """Numbers are compared by their bits, so NaN equals NaN. Padding is left out."""
    if isinstance(theirs, h5py.Reference):
        return type(ours) is type(theirs) and bool(ours) == bool(theirs)
    if not isinstance(theirs, np.ndarray | np.generic):
        return bool(ours == theirs)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.dtype.names:
        return all(same_values(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.hasobject:
        return all(map(same_values, ours.flat, theirs.flat))
    if ours.dtype.char in "gG":
        return np.array_equal(ours, theirs, equal_nan=True)
    # The comparison takes a byte of memory for each word.
    word = "u8" if ours.nbytes % 8 == 0 else "u1"
    ours, theirs = (np.ravel(each).view("u1").view(word) for each in (ours, theirs))
    return np.array_equal(ours, theirs)
