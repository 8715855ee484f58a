"""h5py's indexing rules: from a key to the positions wanted on each axis.

Beyond h5py, lists may be unsorted and may repeat, and steps may be negative.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import MultiBlockSlice
from numpy.typing import NDArray

from h5fast._base.pickles import picklable

type Integers = NDArray[np.int64]
# A range; an array of positions; or an array of runs (start, count, first place in the output).
type Axis = range | Integers

_AXIS = "an axis of length {}"


@picklable
class Selection(NamedTuple):
    axes: list[Axis]
    counts: tuple[int, ...]  # of positions, on each axis
    shape: tuple[int, ...]  # of the result, without the axes of an array type
    members: tuple[str, ...] = ()
    # For a mask of the dataset's shape: the part of it that covers the selected rows.
    points: NDArray[np.bool_] | None = None


def members_in(key: Any) -> tuple[str, ...]:
    """The members of a compound type that `key` names, where it is not parsed whole."""
    entries = key if isinstance(key, tuple) else (key,)
    return tuple(entry for entry in entries if isinstance(entry, str))


def select(key: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Selection:
    """What `key` means on a dataset with at least one axis."""
    if key is Ellipsis:
        return Selection([range(length) for length in shape], shape, shape)
    entries = key if isinstance(key, tuple) else (key,)
    members: tuple[str, ...] = ()
    ellipses = 0
    for entry in entries:
        if entry is None:
            raise TypeError("indexing with None (or np.newaxis) is not supported")
        if isinstance(entry, str):
            members += (entry,)
        ellipses += entry is Ellipsis
    if members:
        _check_members(members, dtype)
        entries = tuple(entry for entry in entries if not isinstance(entry, str))
    if len(entries) == 1 and _is_point_mask(entries[0], shape):
        return _select_points(unmasked(entries[0]), members)
    if ellipses > 1:
        raise ValueError("only one ellipsis may be used")
    spare = len(shape) - len(entries) + ellipses
    if spare < 0:
        raise ValueError(f"{len(entries) - ellipses} indices for {len(shape)} axes")

    axes: list[Axis] = []
    counts: list[int] = []
    result: list[int] = []
    has_list = False
    for entry in entries if ellipses else (*entries, ...):
        if entry is Ellipsis:
            whole = shape[len(axes) : len(axes) + spare]
            axes += map(range, whole)
            counts += whole
            result += whole
            continue
        length = shape[len(axes)]
        axis: Axis
        if isinstance(entry, slice):
            axis = range(length)[entry]
            count = len(axis)
        elif hasattr(entry, "__index__") and not getattr(entry, "ndim", 0):
            at = position(operator.index(entry), length)
            axes.append(range(at, at + 1))
            counts.append(1)
            continue
        elif isinstance(entry, MultiBlockSlice):
            start, stride, blocks, block = entry.indices(length)
            axis = runs(start + stride * np.arange(blocks), np.full(blocks, block))
            count = blocks * block
        else:
            axis = listed(entry, length, misfit=TypeError)
            count = len(axis)
            if has_list:
                raise TypeError("only one index list or mask is allowed")
            has_list = True
        axes.append(axis)
        counts.append(count)
        result.append(count)
    return Selection(axes, tuple(counts), tuple(result), members)


def runs(starts: Integers, counts: Integers) -> Integers:
    """An axis of `counts[i]` positions from each `starts[i]`, one after another."""
    table = np.empty((len(starts), 3), np.int64)
    table[:, 0] = starts
    table[:, 1] = counts
    table[:, 2] = table[:, 1].cumsum() - table[:, 1]
    return table


def positions_of(starts: Integers, counts: Integers) -> Integers:
    """Every row of the runs."""
    if (counts == 1).all():
        return starts
    ends = np.cumsum(counts)
    return np.repeat(starts - (ends - counts), counts) + np.arange(ends[-1])


def positions_and_places(axis: Axis) -> tuple[Integers, Integers]:
    """Every position that an axis wants, and where each goes in the output."""
    if isinstance(axis, range):
        step = axis.step if len(axis) > 1 else 1
        return axis.start + step * np.arange(len(axis)), np.arange(len(axis))
    if axis.ndim == 1:
        return axis, np.arange(len(axis))
    starts, counts, places = axis.T
    return positions_of(starts, counts), positions_of(places, counts)


def by_position(axis: Axis) -> tuple[Integers, Integers]:
    """`positions_and_places`, with the positions in ascending order."""
    positions, places = positions_and_places(axis)
    order = positions.argsort(kind="stable")
    return positions[order], places[order]


def placed(positions: Integers, places: Integers) -> Integers:
    """The axis that puts each position in its place."""
    return np.stack([positions, np.ones_like(positions), places], axis=1)


def overlap(axis: range, start: int, stop: int) -> slice:
    """The places of those positions of `axis` that lie from `start` to `stop`."""
    first, beyond = (start, stop) if axis.step > 0 else (stop - 1, start - 1)
    return slice(*(len(range(axis.start, limit, axis.step)) for limit in (first, beyond)))


def is_empty(axes: Sequence[Axis]) -> bool:
    return any(len(axis) == 0 for axis in axes)


def _check_members(members: tuple[str, ...], dtype: np.dtype[Any]) -> None:
    if dtype.names is None:
        raise ValueError("field names are only allowed for compound types")
    for member in members:
        if member not in dtype.names:
            raise ValueError(f"there is no field {member!r}; the fields are {list(dtype.names)}")


def position(index: int, length: int, within: str = _AXIS) -> int:
    """`index`, counted from the start. `within` words the length for an error."""
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {within.format(length)}")
    return index + length if index < 0 else index


def unmasked(entry: Any) -> NDArray[Any]:
    """As in h5py, a masked truth value selects nothing, and a masked position is an error."""
    if isinstance(entry, np.ma.MaskedArray) and np.ma.is_masked(entry):
        if entry.dtype.kind != "b":
            raise np.ma.MaskError("an index list has masked entries; use its `compressed()`")
        entry = entry.filled(False)
    return np.asarray(entry)


def listed(
    entry: Any, length: int, within: str = _AXIS, misfit: type[Exception] = IndexError
) -> Integers:
    """The positions of an index list or a mask. A mask of another length raises `misfit`."""
    if isinstance(entry, list | tuple | range) and len(entry) == 0:
        return np.empty(0, np.int64)
    array = unmasked(entry)
    if array.ndim == 0:
        raise TypeError(f"cannot index with {entry!r:.60}")
    if array.dtype.kind == "b":
        if array.shape != (length,):
            raise misfit(f"a mask of shape {array.shape} does not fit {within.format(length)}")
        return np.flatnonzero(array)
    if array.ndim > 1:
        raise TypeError("an index list must have one axis")
    if array.dtype.kind not in "iu":
        raise TypeError(f"an index list must hold integers, not {array.dtype}")
    positions = array.astype(np.int64)
    if len(array):
        lowest = int(array.min())
        position(lowest, length, within)
        position(int(array.max()), length, within)
        if lowest < 0:
            positions[positions < 0] += length
    return positions


def _is_point_mask(entry: Any, shape: tuple[int, ...]) -> bool:
    if not isinstance(entry, np.ndarray) or entry.dtype.kind != "b" or entry.ndim < 2:
        return False
    if entry.shape != shape:
        raise TypeError(f"a mask of shape {entry.shape} does not fit a dataset of shape {shape}")
    return True


def _select_points(mask: NDArray[np.bool_], members: tuple[str, ...]) -> Selection:
    rows = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
    points = mask[rows]
    axes: list[Axis] = [rows, *map(range, mask.shape[1:])]
    return Selection(axes, points.shape, (int(np.count_nonzero(points)),), members, points)
