"""Choosing chunk shapes, and cutting an array into boxes of whole chunks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from h5fast._model.description import Description, Shape
from h5fast._model.selection import Integers

type Box = tuple[slice, ...]

BOX_BYTES = 32 * 2**20
# Below this, a chunk's index entry and headers cost more than sharing it with its neighbours.
_TINY_CHUNK_BYTES = 512
_SHARED_CHUNK_BYTES = 4096
_LARGE_CHUNK_BYTES = 16 * 2**20


def chunks_for(read: Sequence[int], shape: Shape, item_size: int) -> Shape:
    """The chunk shape that suits reads of the shape `read`."""
    sides = [max(side, 1) for side in read]
    if math.prod(sides) * item_size < _TINY_CHUNK_BYTES:
        return grown(sides, shape, _SHARED_CHUNK_BYTES // item_size)
    for axis in range(len(sides)):
        pieces = -(-math.prod(sides) * item_size // _LARGE_CHUNK_BYTES)
        sides[axis] = -(-sides[axis] // pieces)
    return tuple(sides)


def sample_chunks(shape: Shape, item_size: int) -> Shape:
    return chunks_for((1, *shape[1:]), shape, item_size)


def grown(unit: Sequence[int], shape: Shape, most_items: int) -> Shape:
    """A multiple of `unit` of at most this size, or `unit` itself. The last axes grow first."""
    sides = [max(min(side, length), 1) for side, length in zip(unit, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        factor = max(most_items // math.prod(sides), 1)
        sides[axis] = max(min(sides[axis] * factor, shape[axis]), 1)
    return tuple(sides)


def covering_boxes(description: Description, unit: Shape | None = None) -> list[Box]:
    """Boxes that fit in memory, in C order. They depend on the shape, type and `unit` alone."""
    shape, sides = description.shape or (), _box_sides(description, unit)
    corners = chunk_corners(tuple(slice(0, length) for length in shape), sides)
    return [box_at(corner, sides, shape) for corner in corners]


def written_boxes(description: Description) -> list[Box]:
    """Boxes of whole chunks: those that hold stored ones, or all if that is not known."""
    shape, chunks, table = description.shape, description.layout.chunks, description.chunk_table
    if not (shape and chunks) or table is None or len(table) == description.chunk_count:
        return covering_boxes(description, chunks)
    sides = _box_sides(description, chunks)
    corners = np.unique(corners_of(table["number"], shape, chunks) // sides, axis=0) * sides
    return [box_at(corner, sides, shape) for corner in corners.tolist()]


def _box_sides(description: Description, unit: Shape | None) -> Shape:
    shape = description.shape or ()
    return grown(unit or (1,) * len(shape), shape, BOX_BYTES // description.dtype.itemsize)


def chunk_corners(box: Box, sides: Sequence[int]) -> Iterator[Shape]:
    """The first element of each chunk of a box that starts at one, in C order."""
    return itertools.product(*(at[::side] for at, side in zip(box_axes(box), sides, strict=True)))


def grid_of(shape: Shape, sides: Sequence[int]) -> Shape:
    """How many cells with these sides cover each axis. Cells are numbered in C order."""
    return tuple(-(-length // side) for length, side in zip(shape, sides, strict=True))


def corners_of(numbers: Integers, shape: Shape, sides: Sequence[int]) -> Integers:
    """A row for each cell, with the coordinates of its first element."""
    return np.stack(np.unravel_index(numbers, grid_of(shape, sides)), axis=1) * sides


def box_at(corner: Iterable[int], sides: Sequence[int], shape: Shape) -> Box:
    edges = zip(corner, sides, shape, strict=True)
    return tuple(slice(at, min(at + side, length)) for at, side, length in edges)


def box_shape(box: Box) -> Shape:
    return tuple(cut.stop - cut.start for cut in box)


def box_axes(box: Box) -> list[range]:
    return [range(cut.start, cut.stop) for cut in box]
