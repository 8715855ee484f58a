"""Writing a dataset's values: cut into chunks, compressed on the pool, and stored as they are."""

import contextlib
import itertools
import math
from typing import Any

import numpy as np
from h5py import h5d
from numpy.typing import NDArray

from h5fast import _core
from h5fast._hdf5 import raw
from h5fast._model.description import Shape
from h5fast._model.grid import Box, box_axes, chunk_corners, grid_of
from h5fast.tools._progress import Show, counted_off
from h5fast.tools._repack.gaps import has_gaps, written_cells
from h5fast.tools._repack.output import DiskReserve
from h5fast.tools._repack.plan import PlannedDataset
from h5fast.tools._repack.reader import StoredBytesReader, boxes_to_copy


def write_values(
    dataset: h5d.DatasetID, planned: PlannedDataset, disk: DiskReserve, threads: int, show: Show
) -> None:
    sides, filters = planned.new_layout.chunks, planned.new_layout.filters
    boxes = boxes_to_copy(planned, sides)
    with contextlib.closing(StoredBytesReader(planned, threads)) as reader:
        if sides is None:
            with disk.taken_if_old(planned.nbytes):
                for box in counted_off(boxes, show):
                    raw.write(dataset, planned.datatype, reader.read(box).view(np.uint8), box)
            return
        fill = _fill(dataset, planned)
        entry_bytes = 16 * (len(sides) + 3)  # in a chunk index that is half empty
        written = written_cells(planned, sides) if has_gaps(planned) else None
        is_filled = _is_filled(dataset.get_create_plist())
        for box in counted_off(boxes, show):
            tiles = _tiles(reader.read(box), sides, fill.view(reader.dtype))
            corners = chunk_corners(box, sides)
            if written is not None:
                wanted = _among(written, box, sides, planned.shape)
                if is_filled:
                    wanted &= (tiles != np.tile(fill, math.prod(sides))).any(axis=1)
                tiles, corners = tiles[wanted], itertools.compress(corners, wanted)
            chunks = _core.encode(tiles, filters, threads)
            with disk.taken_if_old(sum(len(stored) + entry_bytes for stored in chunks)):
                for corner, stored in zip(corners, chunks, strict=True):
                    dataset.write_direct_chunk(corner, stored)


def _fill(dataset: h5d.DatasetID, planned: PlannedDataset) -> NDArray[np.uint8]:
    """What the new dataset reads as while it is unwritten."""
    if planned.properties.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return np.zeros(planned.datatype.get_size(), np.uint8)
    first = (slice(0, 1),) * len(planned.shape)
    with raw.stored_values(dataset, planned.datatype, first) as values:
        return values.ravel()


def _among(cells: NDArray[np.int64], box: Box, sides: Shape, shape: Shape) -> NDArray[np.bool_]:
    """For each chunk of a box, whether its number is one of these sorted ones."""
    axes = zip(box_axes(box), sides, strict=True)
    places = (np.array(axis[::side]) // side for axis, side in axes)
    numbers = np.ravel_multi_index(np.ix_(*places), grid_of(shape, sides)).ravel()
    return cells.searchsorted(numbers, "right") > cells.searchsorted(numbers)


def _is_filled(properties: Any) -> bool:
    """Whether every reader gives the fill value for a chunk that was left out."""
    is_defined = properties.fill_value_defined() != h5d.FILL_VALUE_UNDEFINED
    return bool(is_defined and properties.get_fill_time() != h5d.FILL_TIME_NEVER)


def _tiles(values: NDArray[Any], sides: Shape, fill: NDArray[Any]) -> NDArray[np.uint8]:
    """A row of bytes for each chunk. Edges are padded with the fill value, which growth reveals."""
    counts = grid_of(values.shape, sides)
    whole = tuple(count * side for count, side in zip(counts, sides, strict=True))
    if whole != values.shape:
        padded = np.full(whole, fill[0], values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    # Each axis splits in two. Those of length 1 are dropped, since NumPy allows only so many.
    halves = [
        (is_within, length)
        for pair in zip(counts, sides, strict=True)
        for is_within, length in enumerate(pair)
        if length > 1
    ]
    order = sorted(range(len(halves)), key=lambda k: halves[k][0])
    tiles = values.reshape([length for _, length in halves]).transpose(order)
    return np.ascontiguousarray(tiles).view(np.uint8).reshape(math.prod(counts), -1)
