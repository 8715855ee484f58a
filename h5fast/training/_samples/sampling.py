"""Which rows make each sample: a row, a window or a file."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast._engine.field import Field
from h5fast._model.rows import bounds_of
from h5fast._model.selection import Integers, unmasked
from h5fast.training._indices import Indices, as_array, integer


class Runs(NamedTuple):
    starts: Integers
    counts: Integers


@picklable
class Sampling(ABC):
    size: int
    # The rows in one sample of each field; None where samples differ.
    lengths: Sequence[int | None]
    # What a fingerprint must cover besides the fields.
    identity: Sequence[Any]

    @abstractmethod
    def runs(self, indices: Indices) -> Sequence[Runs]:
        """The rows of these samples, for each field."""


class Strided(Sampling):
    """Samples at regular steps, which are found by arithmetic and need no list."""

    window: int
    stride: int

    @abstractmethod
    def count_before(self, rows: Integers) -> Integers:
        """How many samples start before each of these rows."""


class RowSamples(Strided):
    window = stride = 1
    identity = ("rows",)

    def __init__(self, rows: int, fields: int) -> None:
        self.size = rows
        self.lengths = [1] * fields

    def runs(self, indices: Indices) -> Sequence[Runs]:
        if isinstance(indices, range):
            runs = Runs(np.array([indices.start]), np.array([len(indices)]))
        else:
            runs = Runs(indices, np.ones(len(indices), np.int64))
        return [runs] * len(self.lengths)

    def count_before(self, rows: Integers) -> Integers:
        return rows


class Windows(Strided):
    def __init__(self, segments: Integers, window: int, stride: int, fields: int) -> None:
        self.window = window
        self.stride = stride
        self._segments = segments
        fitting = np.maximum((np.diff(segments) - window) // stride + 1, 0)
        self._first_samples = bounds_of(fitting)
        self.size = int(self._first_samples[-1])
        self.lengths = [window] * fields
        self.identity = ("windows", window, stride, segments)

    def runs(self, indices: Indices) -> Sequence[Runs]:
        indices = as_array(indices)
        file = self._first_samples.searchsorted(indices, "right") - 1
        starts = self._segments[file] + (indices - self._first_samples[file]) * self.stride
        return [Runs(starts, np.full(len(starts), self.window))] * len(self.lengths)

    def count_before(self, rows: Integers) -> Integers:
        file = self._segments[:-1].searchsorted(rows, "right") - 1
        within = -((self._segments[file] - rows) // self.stride)
        return np.minimum(self._first_samples[file] + within, self._first_samples[file + 1])


class ListedWindows(Sampling):
    def __init__(self, segments: Integers, window: int, starts: NDArray[Any], fields: int) -> None:
        if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
            found = f"{starts.dtype} of shape {starts.shape}"
            raise TypeError(f"starts must be a flat list of integers, not {found}")
        rows = int(segments[-1])
        if (outside := np.flatnonzero((starts < 0) | (starts > rows - window))).size:
            raise ValueError(
                f"starts[{outside[0]}] is {starts[outside[0]]}, but a window of {window} rows "
                f"from there does not lie within the {rows} rows of the data"
            )
        starts = starts.astype(np.int64)
        file_ends = segments[segments.searchsorted(starts, "right")]
        if (crossing := np.flatnonzero(starts + window > file_ends)).size:
            raise ValueError(
                f"starts[{crossing[0]}] is {starts[crossing[0]]}, but a window of {window} rows "
                f"from there would cross the end of a file, at row {file_ends[crossing[0]]}"
            )
        self._starts = starts
        self._window = window
        self.size = len(starts)
        self.lengths = [window] * fields
        self.identity = ("starts", window, starts)

    def runs(self, indices: Indices) -> Sequence[Runs]:
        starts = self._starts[as_array(indices)]
        return [Runs(starts, np.full(len(starts), self._window))] * len(self.lengths)


class FileSamples(Sampling):
    """Sample `i` is file `i`, even an empty one, so that it matches the user's list of files."""

    def __init__(self, segments: Sequence[Integers]) -> None:
        self.segments = segments
        self.size = len(segments[0]) - 1
        self.lengths = [
            int(rows[0]) if rows.size and (rows == rows[0]).all() else None
            for rows in map(np.diff, segments)
        ]
        self.identity = ("files", *segments)

    def runs(self, indices: Indices) -> Sequence[Runs]:
        files = as_array(indices)
        return [Runs(bounds[files], bounds[files + 1] - bounds[files]) for bounds in self.segments]


def choose_sampling(
    names: Sequence[Hashable],
    fields: Sequence[Field],
    window: int | Literal["file"] | None,
    stride: int | None,
    starts: Any,
) -> Sampling:
    if window is None or isinstance(window, str):
        if window not in (None, "file"):
            raise ValueError(f'window must be a number of rows or "file", not {window!r}')
        if stride is not None or starts is not None:
            raise ValueError("stride and starts need a window of some number of rows")
    elif stride is not None and starts is not None:
        raise ValueError("give stride or starts, not both")

    segments = [field.segments() for field in fields]
    if window == "file":
        for name, bounds in zip(names, segments, strict=True):
            if len(bounds) != len(segments[0]):
                raise ValueError(
                    f'window="file" needs every field in every file, but {names[0]!r} has '
                    f"{len(segments[0]) - 1} datasets and {name!r} has {len(bounds) - 1}"
                )
        return FileSamples(segments)

    _check_aligned(names, segments)
    if window is None:
        return RowSamples(fields[0].shape[0], len(fields))
    length = integer("window", window, 1)
    ends = reduce(np.union1d, segments, np.zeros(1, np.int64))
    if starts is not None:
        return ListedWindows(ends, length, unmasked(starts), len(fields))
    step = length if stride is None else integer("stride", stride, 1)
    if 0 < (longest := np.diff(ends).max(initial=0)) < length:
        raise ValueError(f"window is {length} rows, but the longest file has {longest}")
    return Windows(ends, length, step, len(fields))


def _check_aligned(names: Sequence[Hashable], segments: Sequence[Integers]) -> None:
    """Equal totals are not enough: two files that are off by one would shift the labels."""
    first = segments[0]
    for name, bounds in zip(names[1:], segments[1:], strict=True):
        where, rows = "", (first[-1], bounds[-1])
        if len(bounds) == len(first) > 2 and (bounds != first).any():
            file = int(np.flatnonzero(bounds != first)[0]) - 1
            where = f" in file {file} (counting from 0)"
            rows = (first[file + 1] - first[file], bounds[file + 1] - bounds[file])
        if rows[0] != rows[1]:
            raise ValueError(
                f"fields must have the same length, but{where} {names[0]!r} has {rows[0]} rows "
                f'and {name!r} has {rows[1]}. For one sample a file, pass window="file"'
            )
