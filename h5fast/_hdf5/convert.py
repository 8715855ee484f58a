"""Giving values another type as HDF5 does. It clips where numpy wraps, and refuses more."""

import uuid
from typing import Any

import h5py
import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from h5fast._base.errors import NotNativeError, overlooking


def are_numbers(*dtypes: np.dtype[Any]) -> bool:
    return all(each.kind in "iuf" and not each.metadata for each in dtypes)


def differs_from_numpy(stored: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Whether `converted` and numpy's cast can give different values."""
    if dtype.kind == "T":
        return h5py.check_string_dtype(stored) is not None
    return are_numbers(dtype) and (stored.kind == "c" or are_numbers(stored))


def converted(
    values: NDArray[Any], stored: np.dtype[Any], wanted: np.dtype[Any], onto: Any = None
) -> NDArray[Any]:
    """`values` were read from a dataset of the type `stored`.

    The members that they lack are taken from `onto`, or are zero. `NotNativeError` means that the
    result depends on what only the file holds, so h5py must read and convert the values.
    """
    if are_numbers(stored, wanted):
        return _numbers(values, wanted)
    if wanted.kind == "T":
        strings = values.ravel().tolist()
        if not stored.hasobject:
            strings = [string.partition(b"\0")[0] for string in strings]
        elif hasattr(wanted, "na_object") and not all(strings):
            raise NotNativeError("an empty string may be a null heap reference")
        return np.array([string.decode() for string in strings], wanted).reshape(values.shape)
    # h5py cuts or pads strings of variable length as numpy does, whatever their encoding.
    if stored.hasobject and h5py.check_string_dtype(stored) and _is_fixed_string(wanted):
        return values.astype(wanted)
    shape = values.shape[: values.ndim - stored.ndim]
    result = np.zeros(shape, wanted) if onto is None else np.array(onto, order="C")
    # Only a read applies all of h5py's own conversions, such as those of strings.
    with h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False) as file:
        dataset = file.create_dataset("values", shape, stored)
        if values.size:
            whole, memory = h5py.h5s.ALL, np.ascontiguousarray(values)
            dataset.id.write(whole, whole, memory, h5t.py_create(stored))
            with overlooking(OSError):
                dataset.id.read(whole, whole, result, h5t.py_create(wanted))
                return result
            # For example, numpy's complex stands for a compound and for HDF5's complex class.
            raise NotNativeError("the conversion may exist for the HDF5 type in the file")
    return result


def _is_fixed_string(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "S" and dtype.itemsize > 0 and not h5py.check_opaque_dtype(dtype)


def _numbers(values: NDArray[Any], wanted: np.dtype[Any]) -> NDArray[Any]:
    stored = values.dtype
    is_exact = wanted.itemsize > stored.itemsize or wanted.kind == stored.kind
    if is_exact and np.can_cast(stored, wanted):
        return values.astype(wanted, copy=False)
    room = np.empty(values.size * max(stored.itemsize, wanted.itemsize), np.uint8)
    np.ndarray(values.shape, stored, room)[...] = values
    if values.size:
        h5t.convert(h5t.py_create(stored), h5t.py_create(wanted), values.size, room)
    result: NDArray[Any] = np.ndarray(values.shape, wanted, room)
    return result if result.nbytes == room.nbytes else result.copy()
