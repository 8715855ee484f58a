"""A fast path for unshuffled Parquet rows: batches are views of the buffers that Arrow fills.

Copying numbers out of those buffers costs about half as much as decoding them. So each load
decodes its row groups into one buffer for each column, and only a batch that straddles two loads is
copied. A load has several batches, to make those rare, and ends with its file, as a buffer does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from h5fast._base.threads import resolve_threads
from h5fast._engine.work import Work
from h5fast.training._feed.destination import Destination
from h5fast.training._order.orders import EpochOrder, samples_at
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass
from h5fast.training._samples.footprint import MIB, Footprint
from h5fast.training._samples.memory import Allocate, SampleMemory

BATCHES_PER_LOAD = 16
_MIN_LOAD_BYTES, _MAX_LOAD_BYTES = 16 * MIB, 128 * MIB
_MAX_SMALL_LOAD_ROWS = 1 << 19
# The CPU time of decoding and copying, relative to decoding alone.
_COPY_COST = 1.5


def _uses_arrow_memory(fields: Sequence[Any], destination: Destination) -> bool:
    return type(destination).allocate is Destination.allocate and all(
        getattr(field, "supports_replace", False) for field in fields
    )


def get_allocator(fields: Sequence[Any], destination: Destination) -> Allocate:
    """Arrow's pool reuses large blocks, where numpy's would fault each page in again."""
    return fields[0].allocate if _uses_arrow_memory(fields, destination) else destination.allocate


def count_steps(
    schedule: Schedule, batch_size: int, destination: Destination, threads: int | None
) -> int:
    """Return the number of batches in a zero-copy load, or 0 if the general path is faster."""
    footprint = schedule.footprint
    fields = footprint.dataset._reader.fields
    if (
        schedule.shuffle
        or not footprint.samples_are_rows
        or not _uses_arrow_memory(fields, destination)
        or footprint.groups is None
    ):
        return 0
    min_rows = min(_MIN_LOAD_BYTES // footprint.sample_bytes, _MAX_SMALL_LOAD_ROWS)
    max_rows = _MAX_LOAD_BYTES // footprint.sample_bytes
    rows_per_file = footprint.size / (len(fields[0].segments()) - 1)
    rows_per_group = footprint.size / (len(fields[0].chunking().bounds) - 1)
    # A buffer is decoded by one thread. The general path has a task for each row group too.
    groups_per_load = max(min_rows, batch_size) / rows_per_group
    parallelism = min(resolve_threads(threads), len(fields) * groups_per_load)
    if parallelism > _COPY_COST * len(fields) or rows_per_file < max(min_rows / 4, batch_size):
        return 0
    return max(1, max(min_rows, min(BATCHES_PER_LOAD * batch_size, max_rows)) // batch_size)


def limit_to_file(
    footprint: Footprint, order: EpochOrder, current: Pass, start: int, stop: int
) -> int:
    """Return `stop`, or the offset at which the file that holds offset `start` ends, if lower."""
    row = samples_at(order, current.share, start, start + 1)[0]
    segments = footprint.dataset._reader.fields[0].segments()
    return min(stop, start + int(segments[segments.searchsorted(row, "right")] - row))


def gather_rows(work: Work, fields: Sequence[Any], memory: SampleMemory) -> None:
    """Arrange that `work` reads all samples of `memory`, whose arrays it may replace."""
    rows = memory.indices
    if not isinstance(rows, range):
        return memory.gather(work, 0, len(rows))
    starts, counts = np.array([rows.start]), np.array([len(rows)])
    for index, (field, out) in enumerate(zip(fields, memory.arrays, strict=True)):
        field.gather(work, starts, counts, out, replace=partial(memory.arrays.__setitem__, index))
    return None
