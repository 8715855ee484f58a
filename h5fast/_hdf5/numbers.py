"""The plain integer and float types. Most datasets have one, and each is worked out only once."""

import functools
from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from h5fast._hdf5.types import byte_swaps
from h5fast._model.description import Fixup


class NumberType(NamedTuple):
    dtype: np.dtype[Any]
    fixups: tuple[Fixup, ...]


def number_type(stored: h5t.TypeID) -> NumberType | None:
    """None for any other type, and for numbers that HDF5 converts as it reads them."""
    is_number = isinstance(stored, h5t.TypeIntegerID | h5t.TypeFloatID)
    return standard_types().get(stored.encode()) if is_number else None


@functools.cache
def standard_types() -> dict[bytes, NumberType]:
    codes = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
    kinds = [h5t.py_create(np.dtype(order + code)) for order in "<>" for code in codes]
    return {kind.encode(): NumberType(kind.dtype, tuple(byte_swaps(kind.dtype))) for kind in kinds}
