"""What a selection costs: arithmetic on each axis, so a grid of any size takes no time."""

import math
from collections.abc import Sequence

import numpy as np

from h5fast._model.selection import Axis, is_empty, positions_and_places
from h5fast._stores import Store


def chunks_touched(axes: Sequence[Axis], sides: Sequence[int]) -> int:
    return math.prod(map(_touched_on, axes, sides))


def _touched_on(axis: Axis, side: int) -> int:
    if not isinstance(axis, range):
        return len(np.unique(positions_and_places(axis)[0] // side))
    return min(len(axis), abs(axis[-1] // side - axis[0] // side) + 1) if axis else 0


def chunks_and_elements(store: Store, axes: Sequence[Axis]) -> tuple[int, int]:
    """How many chunks a read touches, and how many elements it decodes."""
    chunks = elements = 0
    for description, wanted in () if is_empty(axes) else store.pieces(axes):
        sides = description.layout.chunks
        touched = chunks_touched(wanted, sides) if sides else 0
        chunks += touched
        if sides and description.layout.filters:
            elements += touched * math.prod(sides)
        else:
            elements += chunks_touched(wanted, [1] * len(wanted))
    return chunks, elements
