"""The numbers of samples, and the checks on the integers that users pass."""

import operator
from typing import Any

import numpy as np

from h5fast._model.selection import Integers, listed, position

_SAMPLES = "{} samples"

# Consecutive samples stay a range, so that their rows can be read as one run.
type Indices = Integers | range


def as_array(indices: Indices) -> Integers:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return indices


def integer(name: str, value: Any, least: int | None = None) -> int:
    """A Python, numpy or torch integer as an `int`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def is_single(index: Any) -> bool:
    # A tensor of shape (1,) has `__index__` too, yet it asks for a batch.
    return hasattr(index, "__index__") and getattr(index, "ndim", 0) == 0


def sample_index(index: Any, size: int) -> int:
    return position(integer("an index", index), size, _SAMPLES)


def sample_indices(index: Any, size: int) -> Integers:
    """The samples that a list, slice or mask selects, counted from the start."""
    if isinstance(index, slice):
        return np.arange(*index.indices(size), dtype=np.int64)
    if isinstance(index, str):
        raise TypeError(
            f"samples are indexed by an integer, a list of them, a slice or a mask, not {index!r}"
        )
    # Unlike h5py, a dataset takes an empty array of floats, which is what `np.array([])` makes.
    is_empty = getattr(index, "shape", None) == (0,) and np.asarray(index).dtype != bool
    return listed([] if is_empty else index, size, _SAMPLES)
