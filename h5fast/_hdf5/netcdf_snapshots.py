"""Telling a netCDF file that was appended to from one that was rewritten.

xarray keeps the metadata and coordinates that it read, and reopens the file for lazy values. Those
still match after an append, a chmod or a copy. A rewrite with the same structure must not pass for
an append, so the file must also keep its inode and have gained something.
"""

import zlib
from collections.abc import Iterable, MutableMapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import overlooking
from h5fast._hdf5.external import readable
from h5fast._hdf5.files import found_or_none
from h5fast._hdf5.netcdf import NetcdfGroup, NetcdfVariable

type Digests = MutableMapping[str, tuple[int, int]]  # see `NetcdfGroup.digests`
# The file's inode, the group's `item_count`, by name each variable's dtype, stored shape and
# attributes, and the digests. It is plain data, because pickles hold it.
type Snapshot = tuple[int, int, dict[str, tuple[Any, ...]], Digests]


def take_snapshot(
    group: NetcdfGroup, names: Iterable[str], inode: int, digests: Digests
) -> Snapshot:
    """Record the variables among `names`, without copying anything."""
    records = {
        name: (variable.dtype, variable.stored_shape, variable.attributes)
        for name in names
        if (variable := group.variables.get(name))
    }
    return inode, group.item_count, records, digests


def compute_digest(values: NDArray[Any]) -> tuple[int, int]:
    data = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    return len(values), zlib.crc32(data)


def record_digest(variable: NetcdfVariable) -> None:
    """For an index coordinate that h5py reads."""
    with overlooking(OSError, TypeError):  # `drop_variables` can exclude an unreadable one
        values = readable(variable.open())[...] if variable.values is None else variable.values
        variable.group.digests[variable.path] = compute_digest(values)


def was_appended_to(group: NetcdfGroup, snapshot: Snapshot, inode: int) -> bool:
    """Return whether `group` is in the same file, has gained items, and matches `snapshot`."""
    is_extended = inode == snapshot[0] and group.item_count > snapshot[1]
    return is_extended and matches_snapshot(group, snapshot)


def matches_snapshot(group: NetcdfGroup, snapshot: Snapshot) -> bool:
    """Return whether `group` still has all that `snapshot` recorded."""
    _, _, records, digests = snapshot
    return all(
        name in group.variables and _matches(group.variables[name], *record)
        for name, record in records.items()
    ) and all(_has_digest(group.root.file, *item) for item in digests.items())


def _has_digest(file: h5py.File, path: str, digest: tuple[int, int]) -> bool:
    dataset = found_or_none(file, path)
    is_vector = isinstance(dataset, h5py.Dataset) and dataset.ndim == 1
    return is_vector and compute_digest(readable(dataset)[: digest[0]]) == digest


def _matches(variable: NetcdfVariable, dtype: Any, shape: Any, attributes: dict[str, Any]) -> bool:
    if variable.dtype != dtype or len(variable.stored_shape or ()) != len(shape or ()):
        return False
    if variable.stored_shape != shape:
        axes = zip(shape or (), variable.stored_shape or (), variable.open().maxshape, strict=True)
        if not all(new == old or (new > old and limit is None) for old, new, limit in axes):
            return False
    return attributes.keys() == variable.attributes.keys() and all(
        _is_equal(value, variable.attributes[key]) for key, value in attributes.items()
    )


def _is_equal(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.hasobject or second.dtype.hasobject:
        return repr(first.tolist()) == repr(second.tolist())
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()
