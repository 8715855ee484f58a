"""Which types can be copied as they are stored, and what must be done to them afterwards."""

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5t

from h5fast._base.errors import NotNativeError
from h5fast._model.description import Fixup, Heap, Layout

# Mirror `Fixup::Kind` in csrc/plan/fixups.h.
_SWAP_BYTES, _ZERO_AFTER_NUL, _ZERO_TRAILING_SPACES = range(3)
_MOST_FIXUPS = 4096
_MOST_ITEM_BYTES = 2**28 - 1


def fixups_for(stored: h5t.TypeID, dtype: np.dtype[Any]) -> tuple[Fixup, ...]:
    """What turns the stored bytes into h5py's, and those into native byte order."""
    if dtype.hasobject:
        raise NotNativeError("it holds references, or variable-length data inside another type")
    return (*_string_fixups(stored, dtype), *byte_swaps(dtype))


def may_be_space_padded(layout: Layout) -> bool:
    """A layout that is left to h5py has no fixups, so its string padding is unknown."""
    return bool(layout.reason) or any(kind == _ZERO_TRAILING_SPACES for kind, *_ in layout.fixups)


def holds_booleans(stored: h5t.TypeID) -> bool:
    """Those of PyTables, which h5py cannot convert if they use only one bit of their byte."""
    if stored.get_class() == h5t.COMPOUND:
        return any(holds_booleans(stored.get_member_type(i)) for i in range(stored.get_nmembers()))
    if stored.get_class() == h5t.ARRAY:
        return holds_booleans(stored.get_super())
    # h5py does not give the precision, which is the last field of the type's message.
    return bool(stored.get_class() == h5t.BITFIELD and stored.encode().endswith(b"\1\0"))


def heap_for(stored: h5t.TypeID, dtype: np.dtype[Any], file: h5f.FileID) -> Heap | None:
    """None unless each element is a variable-length string or sequence."""
    items = h5py.check_vlen_dtype(dtype)
    if items is None:
        return None
    if stored.get_class() == h5t.VLEN:
        _require_plain_items(stored.get_super(), items)
    properties = file.get_create_plist()
    sizes = properties.get_sizes()
    if max(sizes) > 8:
        raise NotNativeError("its file's addresses or sizes have more than 64 bits")
    return (properties.get_userblock(), *sizes)


def _require_plain_items(stored: h5t.TypeID, dtype: np.dtype[Any]) -> None:
    # h5py gives numbers of the other byte order a native type without swapping them. Whichever
    # way a release of it goes, its own result stands.
    is_plain = dtype.kind in "biufcSV" and not dtype.hasobject and not dtype.subdtype
    if not is_plain or dtype.itemsize > _MOST_ITEM_BYTES or fixups_for(stored, dtype):
        raise NotNativeError(f"h5py converts variable-length sequences of {dtype} as it reads")


def byte_swaps(dtype: np.dtype[Any]) -> list[Fixup]:
    if dtype.subdtype:
        base, shape = dtype.subdtype
        return _repeated(byte_swaps(base), base.itemsize, math.prod(shape))
    if dtype.fields:
        fields = dtype.fields.values()
        return [each for field in fields for each in _moved(byte_swaps(field[0]), field[1])]
    if dtype.isnative:
        return []
    words = 2 if dtype.kind == "c" else 1
    return [(_SWAP_BYTES, 0, dtype.itemsize // words, words)]


def _string_fixups(stored: h5t.TypeID, dtype: np.dtype[Any]) -> list[Fixup]:
    """Also proves that HDF5 would convert nothing else."""
    kind, size = stored.get_class(), stored.get_size()
    if size != dtype.itemsize:
        raise NotNativeError(f"HDF5 converts its type from {size} to {dtype.itemsize} bytes")
    if kind == h5t.ARRAY and dtype.subdtype:
        base, shape = dtype.subdtype
        return _repeated(_string_fixups(stored.get_super(), base), base.itemsize, math.prod(shape))
    if kind == h5t.COMPOUND and dtype.fields:
        by_offset = {field[1]: field[0] for field in dtype.fields.values()}
        fixups = []
        for i in range(stored.get_nmembers()):
            offset = stored.get_member_offset(i)
            if offset not in by_offset:
                raise NotNativeError("HDF5 moves the members of its type")
            fixups += _moved(_string_fixups(stored.get_member_type(i), by_offset[offset]), offset)
        return fixups
    if kind == h5t.STRING:
        padding = stored.get_strpad()
        if padding == h5t.STR_NULLPAD or (padding == h5t.STR_NULLTERM and size == 1):
            return []
        if padding == h5t.STR_NULLTERM:
            return [(_ZERO_AFTER_NUL, 0, size, 1)]
        if padding == h5t.STR_SPACEPAD:
            return [(_ZERO_TRAILING_SPACES, 0, size, 1)]
    elif kind == h5t.BITFIELD:
        if any(map(stored.equal, (h5t.STD_B8LE, h5t.STD_B16LE, h5t.STD_B32LE, h5t.STD_B64LE))):
            return []
    # A single byte can call itself big-endian.
    elif any(map(stored.equal, (h5t.py_create(dtype, logical=True), h5t.STD_I8BE, h5t.STD_U8BE))):
        return []
    raise NotNativeError("HDF5 converts its type as it reads")


def _moved(fixups: list[Fixup], by: int) -> list[Fixup]:
    return [(kind, offset + by, size, count) for kind, offset, size, count in fixups]


def _repeated(fixups: list[Fixup], item_size: int, times: int) -> list[Fixup]:
    if not fixups:
        return []
    kind, _, size, count = fixups[0]
    if len(fixups) == 1 and size * count == item_size:
        return [(kind, 0, size, count * times)]
    if len(fixups) * times > _MOST_FIXUPS:
        raise NotNativeError("its type has too many members that need converting")
    return [each for i in range(times) for each in _moved(fixups, i * item_size)]
