"""A short cut for shuffled buffers of narrow rows.

Sorting a million scattered rows into their chunks costs a reader more than decoding them, and it
does so for each field. So such a buffer is read in its stored order, as a few long runs, and its
rows are then copied to their batches. On eight compressed columns that is ten times as fast.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._base.pool import run_all
from h5fast._base.threads import resolve_threads
from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast.training._order.orders import BufferedLaps, EpochOrder
from h5fast.training._order.shares import Spans
from h5fast.training._samples.footprint import Footprint
from h5fast.training._samples.memory import SampleMemory

# Beyond this, the second copy of a row costs more than its planning.
_NARROW_BYTES = 256


class NarrowRows:
    def __init__(self, fields: Sequence[Field], order: BufferedLaps, threads: int) -> None:
        self._threads = threads
        self._fields = fields
        self._order = order
        self._buffer_start: int | None = None
        self._stored: list[NDArray[Any]] = []

    def gather(self, work: Work, memory: SampleMemory, start: int, positions: Spans) -> None:
        """Arrange that `work` puts the samples at `positions` into `memory`, from `start` on."""
        copies = work.shared.setdefault(self, [[] for _ in self._fields])
        for low, high in positions:
            for buffer, part in self._order.buffers(low, high):
                if buffer.start != self._buffer_start:
                    self._buffer_start, self._stored = buffer.start, []
                    for field in self._fields:
                        rows = np.empty((len(buffer.permutation), *field.shape[1:]), field.dtype)
                        field.gather(work, buffer.firsts, buffer.counts, rows)
                        self._stored.append(rows)
                picks = buffer.permutation[part]
                for field_copies, rows, array in zip(
                    copies, self._stored, memory.arrays, strict=True
                ):
                    field_copies.append((rows, picks, array[start : start + len(picks)]))
                start += len(picks)

    def add_copies(self, work: Work) -> None:
        """Call this after the last `gather` of `work`, whose fields may add steps of their own."""
        # Each field is copied in one step, so that its rows stay in the CPU's cache.
        steps = [partial(_copy_rows, copies) for copies in work.shared.pop(self, ())]
        work.then(partial(run_all, steps, self._threads))


def _copy_rows(copies: list[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]]) -> None:
    for rows, picks, out in copies:
        # Only "clip" and "wrap" write straight to `out`. No pick is out of range.
        rows.take(picks, axis=0, out=out, mode="clip")


def narrow_rows_for(
    footprint: Footprint, order: EpochOrder, threads: int | None
) -> NarrowRows | None:
    narrow = footprint.samples_are_rows and footprint.widest_field_bytes <= _NARROW_BYTES
    if narrow and isinstance(order, BufferedLaps):
        return NarrowRows(footprint.dataset._reader.fields, order, resolve_threads(threads))
    return None
