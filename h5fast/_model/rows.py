"""Which rows a read wants, as runs, and how rows divide among parts, files or row groups."""

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5fast._model.selection import Axis, Integers, listed, overlap, position, positions_of, runs

_ROWS = "{} rows"


class Rows(NamedTuple):
    """`counts[i]` rows from each `starts[i]`. Evenly spaced rows also have a `span`."""

    starts: Integers
    counts: Integers
    total: int
    span: range | None

    @classmethod
    def of_range(cls, span: range) -> Rows:
        if span and span.step == 1:
            return cls(np.array([span.start]), np.array([len(span)]), len(span), span)
        # A step is as large as the user likes when it is never taken.
        starts = np.arange(span.start, span.stop, span.step) if len(span) > 1 else list(span)
        return cls(np.asarray(starts, np.int64), np.ones(len(span), np.int64), len(span), span)

    @classmethod
    def of_positions(cls, positions: Integers) -> Rows:
        if not len(positions):
            return cls.of_range(range(0))
        steps = np.diff(positions)
        step = int(steps[0]) if len(steps) else 1
        if step and (steps == step).all():
            return cls.of_range(range(positions[0], positions[-1] + step, step))
        firsts = np.flatnonzero(np.concatenate([[True], steps != 1]))
        return cls(positions[firsts], np.diff(firsts, append=len(positions)), len(positions), None)

    def take(self, index: Any) -> Any:
        """These rows of a pandas index. A RangeIndex stays one where it can."""
        if self.span is None:
            return index.take(positions_of(self.starts, self.counts))
        start, stop, step = self.span.start, self.span.stop, self.span.step
        return index[start : stop if stop >= 0 else None : step] if self.span else index[:0]


def select_rows(rows: Any, length: int) -> Rows:
    """Check a slice, an integer, a list of integers or a mask against a number of rows."""
    if rows is ... or rows is None:
        return Rows.of_range(range(length))
    if isinstance(rows, slice):
        return Rows.of_range(range(length)[rows])
    # pandas' own masks, where a missing value selects nothing.
    if hasattr(rows, "to_numpy") and getattr(getattr(rows, "dtype", None), "kind", None) == "b":
        rows = rows.to_numpy(bool, na_value=False)
    wanted = np.asarray(None if isinstance(rows, tuple) else rows)
    # Integers too large for numpy.
    if wanted.dtype == object and isinstance(rows, int | list):
        wanted = np.asarray([position(operator.index(row), length, _ROWS) for row in wanted.flat])
    is_mask = wanted.dtype == bool and wanted.ndim == 1
    if wanted.ndim > 1 or (wanted.size and wanted.dtype.kind not in "iu" and not is_mask):
        raise TypeError(
            "rows must be a slice, a list of integers or a mask, not "
            f"{rows!r:.60}; columns are chosen with `columns=`"
        )
    return Rows.of_positions(
        listed(wanted.ravel() if wanted.size or is_mask else [], length, _ROWS)
    )


def bounds_of(lengths: Any) -> Integers:
    """Where each of several stretches starts, then where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


class PlacedRuns(NamedTuple):
    """The runs that fall in one stretch, counted from its start, and their places in the output."""

    starts: Integers
    counts: Integers
    places: Integers

    def source(self) -> slice | Integers:
        return _indexer(self.starts, self.counts)

    def target(self) -> slice | Integers:
        return _indexer(self.places, self.counts)


def _indexer(starts: Integers, counts: Integers) -> slice | Integers:
    ends = starts + counts
    if len(starts) == 1 or (starts[1:] == ends[:-1]).all():
        return slice(int(starts[0]), int(ends[-1]))
    return positions_of(starts, counts)


def divide(
    bounds: Integers, starts: Integers, counts: Integers, places: Integers | None = None
) -> Iterator[tuple[int, PlacedRuns]]:
    """Cut runs at `bounds`, and give each stretch that has rows its runs, in rising order."""
    if places is None and len(starts) == 1 and counts[0]:
        for number, rows, at in divide_range(bounds, range(starts[0], starts[0] + counts[0])):
            yield number, PlacedRuns(*np.array([[rows.start], [len(rows)], [at.start]]))
        return
    stretch = np.searchsorted(bounds, starts, "right") - 1
    places = np.cumsum(counts) - counts if places is None else places
    if (counts != 1).any():
        ends = starts + counts
        crossed = np.maximum(np.searchsorted(bounds, ends, "left") - stretch, 0)
        run = np.repeat(np.arange(len(starts)), crossed)
        stretch = positions_of(stretch, crossed)
        low = np.maximum(starts[run], bounds[stretch])
        counts = np.minimum(ends[run], bounds[stretch + 1]) - low
        places = places[run] + low - starts[run]
        stretch, starts, counts, places = (a[counts > 0] for a in (stretch, low, counts, places))
    # numpy sorts narrow integers in linear time.
    order = np.argsort(stretch.astype(np.min_scalar_type(len(bounds))), kind="stable")
    edges = bounds_of(np.bincount(stretch))
    for number in np.flatnonzero(np.diff(edges)).tolist():
        chosen = order[edges[number] : edges[number + 1]]
        yield number, PlacedRuns(starts[chosen] - bounds[number], counts[chosen], places[chosen])


def divide_range(bounds: Integers, rows: range) -> Iterator[tuple[int, range, slice]]:
    """As `divide`, for evenly spaced rows: each stretch's own, and their places in the output."""
    first, last = bounds.searchsorted(sorted((rows[0], rows[-1])), "right").tolist()
    for number, (start, stop) in enumerate(
        pairwise(bounds[first - 1 : last + 1].tolist()), first - 1
    ):
        places = overlap(rows, start, stop)
        if inside := rows[places]:
            yield number, range(inside.start - start, inside.stop - start, inside.step), places


def divide_axis(bounds: Integers, axis: Axis) -> Iterator[tuple[int, Axis, slice]]:
    """For each stretch that has rows: the axis that reads them into this slice of the output."""
    if isinstance(axis, range):
        return divide_range(bounds, axis)
    table = axis if axis.ndim == 2 else runs(axis, np.ones_like(axis))
    return ((n, np.stack(own, axis=1), slice(None)) for n, own in divide(bounds, *table.T))
