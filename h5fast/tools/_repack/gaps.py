"""Which regions of a planned dataset were written, so that the others can stay unwritten."""

import math

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast._model.description import Description, Shape
from h5fast._model.grid import corners_of, grid_of
from h5fast.tools._repack.plan import PlannedDataset, Regions


def whole(shape: Shape) -> Regions:
    return np.array([[(0,) * len(shape), shape]], np.int64)


def written_regions(dataset: h5py.Dataset, description: Description) -> Regions:
    """Stored chunks that follow each other on the last axis make a region, and so do such runs
    that lie one below the other.
    """
    shape, chunks, table = dataset.shape, description.layout.chunks, description.chunk_table
    if description.layout.kind not in ("virtual", "external") and not dataset.id.get_storage_size():
        return whole(shape)[:0]
    if not chunks or table is None or len(table) == description.chunk_count:
        return whole(shape)
    numbers = table["number"]
    is_first = (np.diff(numbers, prepend=-2) > 1) | (numbers % description.grid[-1] == 0)
    firsts = corners_of(numbers[is_first], shape, chunks)
    lasts = corners_of(numbers[np.roll(is_first, -1)], shape, chunks)
    runs = np.stack([firsts, np.minimum(lasts + chunks, shape)], axis=1)
    runs = runs[np.lexsort([runs[:, 0, 0], *np.concatenate(runs[:, :, 1:].transpose(1, 2, 0))])]
    is_top = np.ones(len(runs), bool)
    is_top[1:] = (runs[1:, 0, 0] != runs[:-1, 1, 0]) | np.diff(runs[:, :, 1:], axis=0).any((1, 2))
    regions = np.stack([runs[is_top, 0], runs[np.roll(is_top, -1), 1]], axis=1)
    return regions[regions[:, 0, 0].argsort(kind="stable")]


def has_gaps(planned: PlannedDataset) -> bool:
    return any(
        not np.array_equal(part.written, whole(part.description.shape or ()))
        for part in planned.parts
    )


def written_cells(planned: PlannedDataset, sides: Shape) -> NDArray[np.int64]:
    """In a grid of cells with these sides, the sorted numbers of those that hold anything."""
    grid = grid_of(planned.shape, sides)
    if not has_gaps(planned):
        return np.arange(math.prod(grid))
    below = np.eye(len(grid), dtype=np.int64)[0]
    regions = np.concatenate([part.written + part.top * below for part in planned.parts])
    spans = np.unique(np.stack([regions[:, 0] // sides, -(-regions[:, 1] // sides)], 1), axis=0)
    owners, numbers = np.arange(len(spans)), np.zeros(len(spans), np.int64)
    # Each axis in turn multiplies the cells of a span by its length on that axis.
    for axis, cells in enumerate(grid):
        starts, stops = spans[owners, :, axis].T
        counts = stops - starts
        steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        owners, numbers = owners.repeat(counts), (numbers * cells + starts).repeat(counts) + steps
    return np.unique(numbers)
