"""The size of variable-length values, which no metadata tells: it is taken from a sample."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from h5fast._base.errors import raise_unless_from_file
from h5fast._hdf5.library import HDF5_ERRORS
from h5fast._model.description import Shape
from h5fast._stores import Store
from h5fast._stores.result import read_one

_READS, _VALUES_A_READ = 8, 8
_ENOUGH_BYTES = 16 * 2**20
# A chunk holds this much for each value: its length, and where in the file's heap it is.
_STORED_POINTER_BYTES = 16
# At most what Python adds to the content of one.
_OBJECT_BYTES = 256


class Sizes(NamedTuple):
    """The mean bytes of one element."""

    delivered: float
    in_heap: float  # the part of that which is stored outside the chunks, uncompressed
    is_known: bool = True  # False if no value could be read, so that the heap is left out


def pointers_in(dtype: np.dtype[Any]) -> int:
    """How many variable-length values an element holds."""
    if dtype.subdtype:
        return math.prod(dtype.shape) * pointers_in(dtype.base)
    if dtype.names:
        return sum(pointers_in(dtype[name]) for name in dtype.names)
    return int(h5py.check_vlen_dtype(dtype) is not None)


def stored_item_size(dtype: np.dtype[Any]) -> int:
    return _fixed_bytes(dtype) + pointers_in(dtype) * _STORED_POINTER_BYTES


def content_bytes(values: Any, dtype: np.dtype[Any]) -> int:
    """Of a result that has this type."""
    return values.size // math.prod(dtype.shape) * _fixed_bytes(dtype) + _heap_bytes(values)


def sizes_of(store: Store, members: tuple[str, ...] = ()) -> Sizes:
    """Of whole elements, or of these members. Fixed-size types are not read."""
    types = [store.dtype[name] for name in members] or [store.dtype]
    fixed = sum(map(_fixed_bytes, types))
    if store.shape is None or 0 in store.shape or not any(map(pointers_in, types)):
        return Sizes(fixed, 0)
    count = heap = 0
    try:
        for key, elements in _sample(store.shape):
            heap += _heap_bytes(read_one(store, (*key, *members), None, 1, False))
            count += elements
            if heap >= _ENOUGH_BYTES:
                break
    except HDF5_ERRORS as error:
        raise_unless_from_file(error)
        return Sizes(fixed, 0, False)
    return Sizes(fixed + heap / count, heap / count)


def bytes_in_memory(store: Store) -> int:
    """Of one element, once it is read."""
    return int(sizes_of(store).delivered) + _OBJECT_BYTES * store.dtype.hasobject


def _sample(shape: Shape) -> Iterator[tuple[tuple[Any, ...], int]]:
    """Keys, and how many elements each selects. They are the same for the same shape."""
    rng = np.random.default_rng(0)
    if not shape:
        yield (...,), 1
    elif math.prod(shape) <= _READS * _VALUES_A_READ:
        for rows in np.array_split(np.arange(shape[0]), min(shape[0], _READS)):
            yield (rows,), len(rows) * math.prod(shape[1:])
    else:
        for _ in range(_READS):
            rows = rng.integers(shape[0], size=_VALUES_A_READ)
            yield (rows, *map(rng.integers, shape[1:])), len(rows)


def _fixed_bytes(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize - pointers_in(dtype) * np.dtype(object).itemsize


def _heap_bytes(value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    if not isinstance(value, np.ndarray | np.void) or not value.dtype.hasobject:
        return 0
    if value.dtype.names:
        return sum(_heap_bytes(np.asarray(value)[name]) for name in value.dtype.names)
    return sum(
        content_bytes(each, each.dtype) if isinstance(each, np.ndarray) else _heap_bytes(each)
        for each in value.flat
    )
