"""Fill values and the like, which h5py gives in part or not at all."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

from h5fast._hdf5 import raw
from h5fast._hdf5.library import DEFAULT_PROPERTIES, HDF5, call


def create_attribute(
    owner: Any, name: bytes, kind: h5t.TypeID, space: h5s.SpaceID, encoding: int
) -> h5a.AttrID:
    """`encoding` is that of the name."""
    purpose = f"create the attribute {name!r}"
    family = ctypes.c_int64.in_dll(HDF5, "H5P_CLS_ATTRIBUTE_CREATE_ID_g")
    properties = h5p.PropInstanceID(call("H5Pcreate", purpose, family))
    call("H5Pset_char_encoding", purpose, properties, encoding)
    arguments = owner, name, kind, space, properties, DEFAULT_PROPERTIES
    return h5a.AttrID(call("H5Acreate2", purpose, *arguments))


def committed_copy(file: Any, kind: h5t.TypeID) -> h5t.TypeID:
    """A copy of a committed type, as an object in `file` that has no name yet."""
    copy, properties = kind.copy(), kind.get_create_plist()
    call("H5Tcommit_anon", "commit a type", file, copy, properties, DEFAULT_PROPERTIES)
    return copy


@contextlib.contextmanager
def fill_value(properties: Any, kind: h5t.TypeID) -> Iterator[raw.Raw | None]:
    """As `raw.stored_values` gives a value. None if it is undefined."""
    if properties.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED:
        yield None
        return
    value = np.zeros(kind.get_size(), np.uint8)
    call("H5Pget_fill_value", "read a fill value", properties, kind, value)
    with raw.freeing(kind, h5s.create(h5s.SCALAR), value):
        yield value


def set_fill_value(properties: Any, kind: h5t.TypeID, value: raw.Raw | None) -> None:
    call("H5Pset_fill_value", "set a fill value", properties, kind, value)
