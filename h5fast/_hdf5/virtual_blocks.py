"""Which of the blocks that a virtual dataset maps meet, found by arithmetic on their shapes.

On each axis a block is a *comb*: from `first` to `last`, teeth of `width` positions, one in each
`period`. A block without gaps is one tooth, and its period is 0.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from h5fast._model.selection import Integers

# The ascending positions that a block covers on each axis.
type VirtualBlock = tuple[range | Integers, ...]


def comb(axis: range | Integers) -> tuple[int, int, int, int]:
    """First, last, period and width."""
    first, last = int(axis[0]), int(axis[-1])
    if last - first < len(axis):
        return first, last, 0, len(axis)
    if isinstance(axis, range):
        return first, last, axis.step, 1
    width = bisect.bisect(range(len(axis)), 0, key=lambda at: axis[at] - first - at)
    return first, last, int(axis[width]) - first, width


def combs(blocks: Sequence[VirtualBlock], rank: int) -> Integers:
    return np.array([list(map(comb, block)) for block in blocks], np.int64).reshape(-1, rank, 4)


def may_meet(table: Integers, block: Integers) -> Integers:
    """The numbers of those blocks in the table that are not plainly apart from `block`."""
    is_near: Any = True
    for axis, (first, last, *_) in enumerate(block.tolist()):
        is_near &= (table[:, axis, 0] <= last) & (table[:, axis, 1] >= first)
    near: Integers = is_near.nonzero()[0]
    firsts, _, periods, widths = table[near].transpose(2, 0, 1)
    if not np.count_nonzero(periods):
        return near
    first, _, period, width = block.T
    common = np.maximum(np.gcd(periods, period), 1)
    ahead = (firsts - first) % common
    return near[((ahead < width) | (common - ahead < widths)).all(axis=1)]


def box_combs(boxes: Integers) -> Integers:
    """The combs of blocks without gaps, from the first and last position on each axis."""
    # With the blocks innermost in memory, numpy's loops are long.
    table = np.zeros((4, *boxes.shape[1::-1]), np.int64)
    table[:2] = boxes.T
    table[3] = table[1] - table[0] + 1
    return table.T


def near_pairs(table: Integers) -> Iterator[tuple[int, int]]:
    """The pairs of blocks in the table that are not plainly apart."""
    if len(table) < 2:
        return
    # A sweep along whatever tells the blocks apart best compares few pairs.
    sweeps = (_sweep(*ends) for axis in table.transpose(1, 2, 0) for ends in _intervals(*axis))
    order, ends = min(sweeps, key=lambda sweep: sweep[1].sum())
    table = table[order]
    for i in np.flatnonzero(ends > np.arange(len(table)) + 1):
        for j in i + 1 + may_meet(table[i + 1 : ends[i]], table[i]):
            yield order[i], order[j]


def any_overlap(blocks: Sequence[VirtualBlock]) -> bool:
    pairs = near_pairs(combs(blocks, len(blocks[0]))) if blocks else ()
    return any(all(map(_meet, blocks[i], blocks[j])) for i, j in pairs)


def _intervals(
    first: Integers, last: Integers, period: Integers, width: Integers
) -> Iterator[tuple[Integers, Integers]]:
    """Where blocks lie on an axis; and, if they are interleaved, where within a period."""
    yield first, last
    if common := np.gcd.reduce(period):
        start = first % common
        yield np.where(start + width > common, 0, start), start + width - 1


def _sweep(starts: Integers, lasts: Integers) -> tuple[Integers, Integers]:
    """The order of the intervals, and for each the first one that starts after it."""
    order = starts.argsort()
    return order, starts[order].searchsorted(lasts[order], "right")


def _meet(a: range | Integers, b: range | Integers) -> bool:
    """Whether two axes that may meet have a position in common."""
    return not (comb(a)[2] or comb(b)[2]) or len(np.intersect1d(a, b)) > 0
