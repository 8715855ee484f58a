"""Attributes as xarray's netCDF engines give them.

Opening a file reads all its attributes, and h5py spends more on its wrappers of their identifiers
than HDF5 on the reading. So this calls HDF5 itself, and the caller holds h5py's lock.
"""

import ctypes
import math
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5a, h5i, h5p, h5t

from h5fast._base.errors import warn
from h5fast._base.lru import Lru
from h5fast._base.names import as_text
from h5fast._hdf5.library import ID, bound

# netCDF keeps its own data model in these.
_HIDDEN = {
    b"CLASS", b"DIMENSION_LIST", b"NAME", b"REFERENCE_LIST", b"_NCProperties",
    b"_Netcdf4Coordinates", b"_Netcdf4Dimid", b"_nc3_strict",
}  # fmt: skip
# These are compared with the values, so bytes stay bytes.
_LIKE_VALUES = (b"_FillValue", b"missing_value")

_MEMORY = ctypes.c_void_p
_open = bound("H5Aopen", ID, ID, ctypes.c_char_p, ID)
_type_of = bound("H5Aget_type", ID, ID)
_space_of = bound("H5Aget_space", ID, ID)
_encode = bound("H5Tencode", ctypes.c_int, ID, _MEMORY, _MEMORY)
_lengths = bound("H5Sget_simple_extent_dims", ctypes.c_int, ID, _MEMORY, _MEMORY)
_count = bound("H5Sget_simple_extent_npoints", ctypes.c_int64, ID)
_read = bound("H5Aread", ctypes.c_int, ID, ID, _MEMORY)
_release = bound("H5Idec_ref", ctypes.c_int, ID)
_free = bound("H5free_memory", ctypes.c_int, _MEMORY)
_LIST_OF_ADDRESSES = h5t.vlen_create(h5t.STD_REF_OBJ)
_Shape, _Encoded = ctypes.c_uint64 * 32, ctypes.c_char * 64


class _List(ctypes.Structure):
    """`hvl_t`."""

    _fields_ = (("length", ctypes.c_size_t), ("addresses", ctypes.POINTER(ctypes.c_uint64)))


class _Type(NamedTuple):
    dtype: np.dtype[Any]
    in_memory: h5t.TypeID
    string: Any  # h5py's `string_info`


# Types are few, and h5py is slow to translate one.
_types: Lru[_Type] = Lru(1024)


def _type(attribute: int) -> _Type:
    stored, encoded = _type_of(attribute), _Encoded()
    try:
        size = ctypes.c_size_t(len(encoded))
        _encode(stored, encoded, ctypes.byref(size))
        if size.value > len(encoded):
            encoded = ctypes.create_string_buffer(size.value)
            _encode(stored, encoded, ctypes.byref(size))
    finally:
        _release(stored)
    if (known := _types.get(encoded.raw)) is None:
        dtype = h5t.typewrap(_type_of(attribute)).dtype
        known = _Type(dtype, h5t.py_create(dtype), h5py.check_string_dtype(dtype))
        _types.put(encoded.raw, known)
    return known


def _shape(attribute: int) -> list[int] | None:
    space, lengths = _space_of(attribute), _Shape()
    try:
        rank = _lengths(space, lengths, None)
        return lengths[:rank] if rank or _count(space) else None
    finally:
        _release(space)


class NetcdfAttributes:
    """Those of one open group or dataset."""

    def __init__(self, owner: Any, creation: Any) -> None:
        self._owner, self._names = owner, list[bytes]()
        is_ordered = creation.get_attr_creation_order() & h5p.CRT_ORDER_TRACKED
        order = h5.INDEX_CRT_ORDER if is_ordered else h5.INDEX_NAME
        h5a.iterate(owner, self._names.append, index_type=order)

    def stored(self, name: bytes, default: Any = None) -> Any:
        """What h5py gives."""
        return self._value(name)[0] if name in self._names else default

    def visible(self) -> dict[str, Any]:
        return {as_text(name): self._decoded(name) for name in self._names if name not in _HIDDEN}

    def scale_addresses(self) -> list[int | None]:
        """That of each axis's scale, if any. Of several on one axis, netCDF-C takes the last."""
        if b"DIMENSION_LIST" not in self._names:
            return []
        attribute = _open(self._owner.id, b"DIMENSION_LIST", 0)
        try:
            lists = (_List * math.prod(_shape(attribute) or [1]))()
            _read(attribute, _LIST_OF_ADDRESSES.id, lists)
        finally:
            _release(attribute)
        found = [each.addresses[each.length - 1] if each.length else None for each in lists]
        for each in lists:
            _free(each.addresses)
        return found

    def _value(self, name: bytes) -> tuple[Any, _Type]:
        attribute = _open(self._owner.id, name, 0)
        try:
            kind, shape = _type(attribute), _shape(attribute)
            if shape is None:
                return h5py.Empty(kind.dtype), kind
            values = np.zeros(shape, kind.dtype)
            if kind.dtype.hasobject:
                # Only h5py makes Python's objects. Its wrapper closes the attribute.
                wrapper, attribute = h5a.AttrID(attribute), 0
                wrapper.read(values, kind.in_memory)
            else:
                _read(attribute, kind.in_memory.id, values.ctypes.data)
        finally:
            if attribute:
                _release(attribute)
        if kind.dtype.hasobject and h5py.check_string_dtype(values.dtype):
            values.flat[:] = list(map(as_text, values.flat))
        return values[()], kind

    def _decoded(self, name: bytes) -> Any:
        value, (dtype, _, string) = self._value(name)
        if isinstance(value, h5py.Empty):
            value = b"" if string and string.length == 1 else np.array([], dtype)
        elif string and (string.length or 0) > 1:
            texts = [value] if isinstance(value, bytes) else value.flat
            value = [each.decode(string.encoding, "surrogateescape") for each in texts]
        elif string and isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, (np.ndarray, list)) and len(value) == 1:
            value = value[0]
        if isinstance(value, bytes) and name not in _LIKE_VALUES:
            try:
                return value.decode()
            except UnicodeDecodeError:
                owner = as_text(h5i.get_name(self._owner))
                warn(f"attribute {as_text(name)!r} of {owner!r} is not UTF-8, and stays bytes")
        return value
