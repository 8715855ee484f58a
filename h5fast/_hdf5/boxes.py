"""Cutting a selection into boxes that h5py accepts, and that hold little besides it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5fast._model.description import Description, Shape
from h5fast._model.selection import Axis, Integers, by_position, positions_and_places

# Reading in boxes bounds the extra memory, and lets Ctrl-C through.
BOX_BYTES = 16 * 2**20
# h5py's time for an index list grows faster than its length.
_BOX_POSITIONS = 1024
# Rough costs, in bytes read: of a call, which fetches at least HDF5's sieve buffer, and of a chunk.
_CALL_BYTES = 64 * 2**10
_CHUNK_BYTES = 4 * 2**10


class BoxSide(NamedTuple):
    """One axis of a box."""

    key: slice | Integers  # for h5py
    take: slice | Integers  # of what h5py returns
    places: slice | Integers  # where that goes in the output
    length: int  # of what h5py returns


def boxes_for(description: Description, axes: Sequence[Axis]) -> Iterator[tuple[BoxSide, ...]]:
    sides = _chunks(description) or (1,) * len(axes)
    scattered = {
        k: positions_and_places(axis)[0]
        for k, axis in enumerate(axes)
        if not isinstance(axis, range)
    }
    counts = [len(scattered.get(k, axis)) for k, axis in enumerate(axes)]
    spans = [
        int(scattered[k].max() - scattered[k].min()) + 1 if k in scattered else n
        for k, n in enumerate(counts)
    ]
    # h5py takes one list.
    listed = next((k for k in scattered if _list_pays(description, counts, k, spans[k])), None)
    # A box starts as one chunk, and grows from its last axis to its first.
    lengths = [min(counts[k] if k == listed else spans[k], side) for k, side in enumerate(sides)]
    cuts: list[list[BoxSide]] = []
    for k, axis in reversed(list(enumerate(axes))):
        across = description.dtype.itemsize * math.prod(lengths[:k] + lengths[k + 1 :])
        most = max(BOX_BYTES // (across * sides[k]), 1) * sides[k]
        if isinstance(axis, range):
            cut = _slices(axis, len(axis) if k else most)
        elif k == listed:
            cut = _lists(*by_position(axis), min(most, _BOX_POSITIONS))
        else:
            free = _free_gap(description, counts, k)
            starts = _starts(scattered[k], sides[k], free, most)
            cut = _stretches(*positions_and_places(axis), starts)
        cuts.insert(0, list(cut))
        lengths[k] = max(side.length for side in cuts[0])
    return itertools.product(*cuts)


def _chunks(description: Description) -> Shape:
    """() also for a damaged chunk shape, which is h5py's to judge."""
    sides = description.layout.chunks or ()
    return sides if len(sides) == len(description.shape or ()) and all(sides) else ()


def _list_pays(description: Description, counts: list[int], k: int, span: int) -> bool:
    """Past axis 0, a list is slower than slices, unless the values in between lie elsewhere."""
    if k == 0:
        return True
    if not description.dtype.hasobject and description.layout.kind != "virtual":
        return False
    spared_by_each = (span - counts[k]) * math.prod(counts) / counts[k] ** 2
    return span >= 4 * counts[k] and spared_by_each >= (16 if description.dtype.hasobject else 1024)


def _free_gap(description: Description, counts: list[int], k: int) -> int:
    """How many positions on an axis cost less to read through than another call to h5py."""
    item_size, sides = description.dtype.itemsize, _chunks(description)
    if not sides:
        return _CALL_BYTES // (item_size * math.prod((description.shape or ())[k + 1 :]))
    across = math.prod(-(-counts[j] // side) for j, side in enumerate(sides) if j != k)
    return _CALL_BYTES // (across * (math.prod(sides) * item_size + _CHUNK_BYTES)) * sides[k]


def _slices(axis: range, most: int) -> Iterator[BoxSide]:
    order = slice(None, None, 1 if axis.step > 0 else -1)
    for at in range(0, len(axis), most):
        some = axis[at : at + most][order]
        key = slice(some[0], some[-1] + 1, some.step if len(some) > 1 else 1)
        yield BoxSide(key, order, slice(at, at + most), len(some))


def _lists(positions: Integers, places: Integers, most: int) -> Iterator[BoxSide]:
    distinct = np.unique(positions)
    for at in range(0, len(distinct), most):
        some = distinct[at : at + most]
        first, last = int(some[0]), int(some[-1])
        wanted = slice(*positions.searchsorted([first, last + 1]))
        key = slice(first, last + 1, 1) if last - first < len(some) else some
        yield BoxSide(key, some.searchsorted(positions[wanted]), places[wanted], len(some))


def _starts(positions: Integers, side: int, free: int, most: int) -> Integers:
    """Where a new slice must start: after skipped chunks, and at each multiple of `most`."""
    corners = np.sort(positions // side) * side
    before, after = corners[:-1], corners[1:]
    return after[(after - before > side + free) | (after // most > before // most)]


def _stretches(positions: Integers, places: Integers, starts: Integers) -> Iterator[BoxSide]:
    """Slices that cover the positions between one start and the next."""
    groups: list[slice] | list[Integers] = [slice(None)]
    if len(starts):
        numbers = starts.searchsorted(positions, "right")
        groups = np.split(numbers.argsort(kind="stable"), np.bincount(numbers).cumsum()[:-1])
    for group in groups:
        wanted, to = positions[group], places[group]
        first, stop = int(wanted.min()), int(wanted.max()) + 1
        target = slice(to[0], to[-1] + 1) if (to[1:] - to[:-1] == 1).all() else to
        yield BoxSide(slice(first, stop, 1), wanted - first, target, stop - first)
