"""The final memory of some samples, and the reads that fill it."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast.training._indices import Indices
from h5fast.training._samples.sampling import RowSamples, Sampling

type Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
# Each field of some samples: stacked, or a list if its samples differ in length.
type Columns = list[NDArray[Any] | list[Any]]


def _holds_sequences(rows: NDArray[Any]) -> bool:
    """Whether each element is an array of its own length. Strings do not count."""
    if rows.dtype.kind != "O":
        return False
    if (element := h5py.check_vlen_dtype(rows.dtype)) is not None:
        return element not in (str, bytes)
    # The type of a table's column does not tell lists from other objects.
    return isinstance(next((value for value in rows.flat if value is not None), None), np.ndarray)


class SampleMemory:
    def __init__(
        self, fields: Sequence[Field], sampling: Sampling, indices: Indices, allocate: Allocate
    ) -> None:
        self.indices = indices
        self._fields = fields
        self._sampling = sampling
        # For each field, the row of its array at which each sample starts, and then the end.
        self._offsets: list[Sequence[int]] = []
        for number, length in enumerate(sampling.lengths):
            if length:
                self._offsets.append(range(0, (len(indices) + 1) * length, length))
            else:
                self._offsets.append([0, *sampling.runs(indices)[number].counts.cumsum().tolist()])
        self.arrays = [
            allocate((offsets[-1], *field.shape[1:]), field.dtype)
            for field, offsets in zip(fields, self._offsets, strict=True)
        ]

    def gather(self, work: Work, start: int, stop: int) -> None:
        """Arrange that `work` reads its samples from `start` to `stop`."""
        runs = self._sampling.runs(self.indices[start:stop])
        for field, (starts, counts), offsets, array in zip(
            self._fields, runs, self._offsets, self.arrays, strict=True
        ):
            if offsets[start] < offsets[stop]:
                field.gather(work, starts, counts, array[offsets[start] : offsets[stop]])

    def columns(self, start: int, stop: int) -> Columns:
        """Views of samples that have been read."""
        columns: Columns = []
        for length, offsets, array in zip(
            self._sampling.lengths, self._offsets, self.arrays, strict=True
        ):
            if length is None:
                bounds = pairwise(offsets[start : stop + 1])
                columns.append([array[low:high] for low, high in bounds])
                continue
            rows = array[offsets[start] : offsets[stop]]
            if not isinstance(self._sampling, RowSamples):
                rows = rows.reshape(stop - start, length, *rows.shape[1:])
            # A table's sequences are read-only views of memory that later reads share.
            columns.append(list(map(copy, rows)) if _holds_sequences(rows) else rows)
        return columns
