"""The stages that plan and read: a pass is cut into loads.

A load is one job, and completes at least one batch.

Small batches share a load, since a job has a fixed cost. A load ends where a chunk or a shuffle
buffer does, so that no chunk is decoded for two loads. That is often inside a batch: the next load
then fills the rest of that batch's memory.

A load cannot tell which of its samples made it fail. So it gives its batches without columns, and
each is read again in its own turn.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np

from h5fast._base.errors import overlooking
from h5fast._engine.work import Pending, Work
from h5fast.training._feed import zero_copy
from h5fast.training._feed.destination import Destination
from h5fast.training._feed.narrow_rows import narrow_rows_for
from h5fast.training._indices import Indices
from h5fast.training._order.orders import boundary_at, samples_at
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass, cut
from h5fast.training._samples.footprint import LARGEST_BUFFER, MIB, Footprint
from h5fast.training._samples.memory import SampleMemory

_USUAL_LOAD_BYTES = 8 * MIB
_USUAL_LOAD_SAMPLES = 1 << 16
_USUAL_LOAD_SEQUENCES = 256  # Their size is not known beforehand, and each may be a whole image.
# Batches are views of shared memory, so one that the user keeps holds this much of each field.
_MEMORY_BYTES = 2 * MIB
# Up to this many views are made ahead of the loop, which about halves its wait for small batches.
# More would cost much memory.
_MOST_VIEWS = 1 << 13

# The dataset's numbers for a batch's samples, and a column for each field if their load succeeded.
type Batch = tuple[Indices, list[Any] | None]


class _Memory(SampleMemory):
    is_spoilt = False  # Whether one of the loads that fill it has failed.


class _Completed(NamedTuple):
    """The batches of one memory that one load completes, and their samples in that memory."""

    memory: _Memory
    steps: range
    start: int
    stop: int


@dataclass
class Load:
    current: Pass
    destination: Destination
    pending: Pending | None  # None if it failed to start.
    filled: list[_Memory]
    completed: list[_Completed]
    batches: int
    bytes: int

    def finish(self) -> Iterable[Batch]:
        """Wait for the job. The loads before this one must have finished."""
        if not self._succeeds():
            for memory in self.filled:
                memory.is_spoilt = True
        staged: deque[tuple[range, Indices, list[Any] | None]] = deque()
        for memory, steps, start, stop in self.completed:
            columns = None if memory.is_spoilt else memory.columns(start, stop)
            columns = columns and self.destination.stage(columns)
            staged.append((steps, memory.indices[start:stop], columns))
        views = self.batches * len(self.filled[0].arrays)
        self.completed, self.filled = [], []
        batches = self._split(staged)
        return list(batches) if views <= _MOST_VIEWS else batches

    def cancel(self) -> None:
        if self.pending is not None:
            self.pending.cancel()

    def _succeeds(self) -> bool:
        with overlooking(Exception):
            if self.pending is not None:
                self.pending.wait()
                return True
        return False

    def _split(self, staged: deque[tuple[range, Indices, list[Any] | None]]) -> Iterator[Batch]:
        offset, wrap = self.current.offset, self.destination.wrap
        while staged:
            steps, indices, columns = staged.popleft()
            first, stop = offset(steps.start), 0
            for step in steps:
                start, stop = stop, offset(step + 1) - first
                yield (
                    indices[start:stop],
                    columns and wrap([column[start:stop] for column in columns]),
                )


def plan_loads(
    schedule: Schedule,
    passes: Iterable[tuple[Pass, int]],
    destination: Destination,
    threads: int | None,
) -> Iterator[Load]:
    """Each `next()` starts a load. `passes` has each pass with its first step."""
    for each, first_step in passes:
        yield from _loads_of_pass(schedule, each, first_step, destination, threads)


def _most_samples(footprint: Footprint, current: Pass) -> int:
    """Above any buffer of rows. It stops overlapping windows from multiplying the memory."""
    group = 0 if footprint.groups is None else int(np.diff(footprint.groups.bounds).max())
    stored_bytes = footprint.stored_bytes_per_sample
    buffer_bytes = max(LARGEST_BUFFER, current.buffer_size[0] * stored_bytes * 3 // 2)
    return (buffer_bytes + group * stored_bytes) // footprint.sample_bytes


def _loads_of_pass(
    schedule: Schedule, current: Pass, step: int, destination: Destination, threads: int | None
) -> Iterator[Load]:
    footprint, order = schedule.footprint, schedule.order(current)
    reader = footprint.dataset._reader
    usual_samples = min(_USUAL_LOAD_BYTES // footprint.sample_bytes, _USUAL_LOAD_SAMPLES)
    if any(isinstance(h5py.check_vlen_dtype(field.dtype), np.dtype) for field in reader.fields):
        usual_samples = min(usual_samples, _USUAL_LOAD_SEQUENCES)
    usual_steps = max(1, usual_samples // current.batch_size)
    memory_steps = max(1, _MEMORY_BYTES // (footprint.widest_field_bytes * current.batch_size))
    most_samples = 0 if schedule.shuffle is True else _most_samples(footprint, current)
    narrow_rows = narrow_rows_for(footprint, order, threads)
    zero_copy_steps = zero_copy.count_steps(schedule, current.batch_size, destination, threads)
    usual_steps = zero_copy_steps or usual_steps
    allocate = zero_copy.get_allocator(reader.fields, destination)

    read = current.offset(step)  # Samples before this offset are in some job.
    # The memory holds the samples from the offset `base` on, and ends with batch `end_step`.
    memory, base, end_step = None, read, step
    # Doubles, so that the first batch of a pass comes early.
    wanted_steps = max(1, min(zero_copy_steps, zero_copy.BATCHES_PER_LOAD))
    while step < current.steps:
        least = current.offset(min(step + wanted_steps, current.steps))
        if zero_copy_steps:
            least = zero_copy.limit_to_file(footprint, order, current, read, least)
            least = max(least, current.offset(step + 1))
        stop = min(boundary_at(order, current.share, least), least + most_samples)
        last_step = current.steps_within(stop)
        touched_step = last_step + (current.offset(last_step) < stop)
        batches, size = last_step - step, (stop - read) * footprint.sample_bytes
        work, filled, completed, gathered = Work(), [], [], 0
        while read < stop:
            is_zero_copy = False
            if memory is None or read == current.offset(end_step):
                is_zero_copy = bool(zero_copy_steps) and end_step < last_step
                base, end_step = read, min(end_step + memory_steps, touched_step)
                end_step = last_step if is_zero_copy else end_step
                samples = samples_at(order, current.share, read, current.offset(end_step))
                indices = footprint.in_dataset(samples)
                memory = _Memory(reader.fields, reader.sampling, indices, allocate)
            until = min(stop, current.offset(end_step))
            filled.append(memory)
            with overlooking(Exception):
                if is_zero_copy:
                    zero_copy.gather_rows(work, reader.fields, memory)
                elif narrow_rows is None:
                    memory.gather(work, read - base, until - base)
                else:
                    narrow_rows.gather(work, memory, read - base, cut(current.share, read, until))
                gathered += 1
            read = until
            if steps := range(step, min(end_step, last_step)):
                first, last = current.offset(steps.start), current.offset(steps.stop)
                completed.append(_Completed(memory, steps, first - base, last - base))
                step = steps.stop
        if narrow_rows is not None:
            narrow_rows.add_copies(work)
        pending = None
        with overlooking(Exception):
            pending = work.submit(threads) if gathered == len(filled) else None
        yield Load(current, destination, pending, filled, completed, batches, size)
        wanted_steps = min(2 * wanted_steps, usual_steps)
