"""Values in their own HDF5 type, without h5py's conversions, so that a copy is exact.

They are arrays of bytes with one more axis than the values. Variable-length data appears as
pointers, and references as addresses.
"""

import contextlib
import ctypes
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from h5py import h5, h5a, h5i, h5o, h5r, h5s, h5t
from numpy.typing import NDArray

from h5fast._hdf5.external import readable_id
from h5fast._hdf5.library import DEFAULT_PROPERTIES, call
from h5fast._model.grid import Box, box_shape

type Raw = NDArray[np.uint8]

# HDF5 1.12 renamed it, and a build may leave out the old name.
_RECLAIM = "H5Treclaim" if h5.get_libversion() >= (1, 12) else "H5Dvlen_reclaim"


def _spaces(holder: Any, box: Box | None) -> tuple[h5s.SpaceID, h5s.SpaceID]:
    """The space in memory, and the selection in the file."""
    space = holder.get_space()
    if not box:
        return space, space
    space.select_hyperslab(tuple(cut.start for cut in box), box_shape(box))
    return h5s.create_simple(box_shape(box)), space


@contextlib.contextmanager
def stored_values(holder: Any, kind: h5t.TypeID, box: Box | None = None) -> Iterator[Raw]:
    """Those of an attribute or a dataset, as type `kind`. Pointers last until the context ends."""
    memory, selection = _spaces(holder, box)
    raw = np.zeros((*((0,) if memory.shape is None else memory.shape), kind.get_size()), np.uint8)
    if not raw.size:
        yield raw
        return
    if isinstance(holder, h5a.AttrID):
        call("H5Aread", f"read the attribute {holder.name!r}", holder, kind, raw)
    else:
        holder = readable_id(holder, check_cycles=False)  # the survey of a repack checks
        call("H5Dread", "read its values", holder, kind, memory, selection, DEFAULT_PROPERTIES, raw)
    with freeing(kind, memory, raw):
        yield raw


@contextlib.contextmanager
def freeing(kind: h5t.TypeID, space: h5s.SpaceID, raw: Raw) -> Iterator[None]:
    try:
        yield
    finally:
        if has_pointers(kind):
            call(_RECLAIM, "free its memory", kind, space, DEFAULT_PROPERTIES, raw)


def write(holder: Any, kind: h5t.TypeID, raw: Raw, box: Box | None = None) -> None:
    if not raw.size:
        return
    if isinstance(holder, h5a.AttrID):
        call("H5Awrite", "write an attribute", holder, kind, raw)
    else:
        spaces = _spaces(holder, box)
        call("H5Dwrite", "write values", holder, kind, *spaces, DEFAULT_PROPERTIES, raw)


def has_pointers(kind: h5t.TypeID) -> bool:
    """Whether its values mean nothing outside their file."""
    family = kind.get_class()
    if family == h5t.COMPOUND:
        return any(has_pointers(kind.get_member_type(i)) for i in range(kind.get_nmembers()))
    if family == h5t.ARRAY:
        return has_pointers(kind.get_super())
    return family in (h5t.VLEN, h5t.REFERENCE) or (family == h5t.STRING and kind.is_variable_str())


def _leaves(kind: h5t.TypeID, raw: Raw) -> Iterator[tuple[str, Raw]]:
    """All that the values hold, without padding or pointers, as "bytes", "object" or "region".

    The last two are references. They are views, so that they can be rewritten.
    """
    family = kind.get_class()
    if family == h5t.COMPOUND:
        for i in range(kind.get_nmembers()):
            member, at = kind.get_member_type(i), kind.get_member_offset(i)
            yield from _leaves(member, raw[..., at : at + member.get_size()])
    elif family == h5t.ARRAY:
        items = raw.reshape(*raw.shape[:-1], math.prod(kind.get_array_dims()), -1)
        yield from _leaves(kind.get_super(), items)
    elif family == h5t.VLEN:
        base = kind.get_super()
        size, is_plain = base.get_size(), base.get_class() in (h5t.INTEGER, h5t.FLOAT)
        pairs = raw.copy().view(np.uintp).reshape(-1, 2)
        yield "bytes", pairs[:, :1].copy().view(np.uint8)
        for count, pointer in pairs[pairs[:, 0] > 0].tolist():
            memory = (ctypes.c_uint8 * (count * size)).from_address(pointer)
            items = np.frombuffer(memory, np.uint8).reshape(count, size)
            # Asking HDF5 about the type for each value would slow a repack by half.
            if is_plain:
                yield "bytes", items
            else:
                yield from _leaves(base, items)
    elif family == h5t.STRING and kind.is_variable_str():
        pointers = raw.copy().view(np.uintp).ravel().tolist()
        texts = (ctypes.string_at(pointer) if pointer else b"" for pointer in pointers)
        yield "bytes", np.frombuffer(b"\0".join(texts), np.uint8)
    elif family != h5t.REFERENCE:
        yield "bytes", raw
    elif kind.equal(h5t.STD_REF_OBJ):
        yield "object", raw
    elif kind.equal(h5t.STD_REF_DSETREG):
        yield "region", raw
    else:
        raise ValueError("it holds references of HDF5 1.12's kind, which h5py does not support")


def held_bytes(kind: h5t.TypeID, raw: Raw) -> int:
    return raw.nbytes + sum(leaf.nbytes for _, leaf in _leaves(kind, raw)) if raw.size else 0


def references(
    kind: h5t.TypeID, raw: Raw, file: Any
) -> Iterator[tuple[Raw, int, h5s.SpaceID | None]]:
    """Each reference's own bytes, the address that it leads to (0 if none), and its region."""
    for what, leaf in _leaves(kind, raw) if raw.size and kind.detect_class(h5t.REFERENCE) else ():
        for place in np.ndindex(leaf.shape[:-1]) if what != "bytes" else ():
            reference = leaf[place]
            if what == "object" or not reference.any():
                yield reference, int(reference[:8].view(np.uint64)[0]), None
                continue
            purpose, which = "follow a region reference", (h5r.DATASET_REGION, reference)
            found = call("H5Rdereference2", purpose, file, DEFAULT_PROPERTIES, *which)
            address = h5o.get_info(h5i.wrap_identifier(found)).addr
            yield reference, address, h5s.SpaceID(call("H5Rget_region", purpose, file, *which))


def point(reference: Raw, file: Any, path: bytes, region: h5s.SpaceID | None) -> None:
    """Make it lead to this object, or to this region of it."""
    which = (h5r.DATASET_REGION, region) if region else (h5r.OBJECT, ctypes.c_int64(-1))
    call("H5Rcreate", "make a reference", reference, file, path, *which)


def fingerprint(kind: h5t.TypeID, raw: Raw, file: Any, paths: Mapping[int, str]) -> bytes:
    """Equal for equal values in any file. `paths` names the file's objects, by address."""
    hashed = hashlib.blake2b(ascii((kind.get_class(), raw.shape)).encode(), digest_size=16)
    for what, leaf in _leaves(kind, raw) if raw.size else ():
        if what == "bytes":
            hashed.update(leaf.tobytes())
    for _, address, region in references(kind, raw, file):
        hashed.update(ascii((paths.get(address), region and _selected(region))).encode())
    return hashed.digest()


def _selected(region: h5s.SpaceID) -> object:
    if region.get_select_type() == h5s.SEL_POINTS:
        return region.get_select_elem_pointlist().tolist()
    if region.get_select_type() == h5s.SEL_HYPERSLABS and region.get_select_npoints():
        return region.get_select_hyper_blocklist().tolist()
    return region.get_select_npoints()
