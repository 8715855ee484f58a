"""The feed whose batches are made by workers.

Where successive batches share chunks, loads read them in the loader's own process, into shared
memory, so that each is decoded once however many workers there are. Otherwise the workers read for
themselves, which leaves the loop's process next to nothing to do.

The workers take the batches in rotation, as in torch, so that a generator which one worker seeds
for itself gives the same draws in every run. They never run the user's code for the next pass,
since the user may change shared state or files before it starts.

The loop's thread waits only on `SimpleQueue`s. An interrupt can leave any lock held.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter

from h5fast._stores.array_field import ArrayField
from h5fast.training._feed.crew import Crew
from h5fast.training._feed.destination import SharedDestination, Transfer
from h5fast.training._feed.feeds import Feed, Settings
from h5fast.training._feed.field_batches import FieldBatches
from h5fast.training._feed.loads import Batch
from h5fast.training._feed.prefetch import LEAST_DEPTH
from h5fast.training._feed.seeding import derive_base_seed
from h5fast.training._feed.shared_memory import Pin
from h5fast.training._feed.tasks import Outcome, Task, task_at, tasks_of_pass
from h5fast.training._feed.worker import Worker, WorkerDied
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass

_POLL_SECONDS = 0.25
_WORTH_SHARING = 2  # The bytes that one batch alone decodes for each that it delivers.


class _PendingBatch:
    def __init__(self) -> None:
        self.task: Task | None = None
        # An exception here is no sample's fault.
        self.result: Outcome | BaseException | None = None
        self.completions: SimpleQueue[None] = SimpleQueue()


class _Dispatcher:
    """Gives pending batches their tasks, in order, on the threads that wait for the workers."""

    def __init__(self, tasks: Iterator[Task], base_seed: int, pin: Pin | None) -> None:
        self.base_seed = base_seed
        self._tasks = tasks
        self._pin = pin
        self._lock = threading.Lock()
        self._unassigned: deque[_PendingBatch] = deque()
        self._is_cancelled = self._has_failed = False

    def submit(self, crew: Crew, step: int) -> _PendingBatch:
        self._unassigned.append(pending := _PendingBatch())
        crew.queues[step % crew.size].put(partial(self._run_batch, pending))
        return pending

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run_batch(self, pending: _PendingBatch, worker: Worker) -> None:
        if self._is_cancelled:
            return
        try:
            start = perf_counter()
            if pending.task is None:
                self._assign_tasks(pending)
            if pending.task is not None and not self._is_cancelled:
                starved = perf_counter() - start
                answer = worker.call((pending.task, self.base_seed), self._pin)
                outcome = Outcome(error=answer) if isinstance(answer, BaseException) else answer
                outcome.read_seconds += starved
                pending.result = outcome
        except WorkerDied as error:
            # Its traceback leads back here, and would keep the shared memory in a cycle.
            pending.result = WorkerDied(*error.args)
        except BaseException as error:
            pending.result = error
        pending.task = None
        pending.completions.put(None)

    def _assign_tasks(self, last: _PendingBatch) -> None:
        """An error is the result of one batch. The feed is closed before the later ones' turn."""
        with self._lock:
            while last.task is None and not self._has_failed:
                pending = self._unassigned.popleft()
                try:
                    pending.task = next(self._tasks)
                except BaseException as error:
                    self._has_failed = True
                    # Its traceback would keep the shared memory in a cycle.
                    is_cancelled = isinstance(error, CancelledError)
                    pending.result = error.with_traceback(None) if is_cancelled else error
                    pending.completions.put(None)


def _batches_share_chunks(schedule: Schedule) -> bool:
    if not (footprint := schedule.footprint).has_fields:
        return False
    fields = footprint.dataset._reader.fields
    if not isinstance(fields[0], ArrayField):
        return True  # Each process would keep a table's decoded row groups for itself.
    if schedule.shuffle is not True:
        return footprint.groups is not None
    # The chunks of variable-length data hold only references, which cost little to decode again.
    has_objects = any(field.dtype.hasobject for field in fields)
    return not has_objects and footprint.amplification(schedule.batch_size) > _WORTH_SHARING


def _create_loaded_tasks(
    current: Pass, first_step: int, batches: Iterator[Batch]
) -> Iterator[Task]:
    for step in range(first_step, current.steps):
        indices, columns = next(batches)
        yield task_at(current, step, indices, True, columns)


class WorkerFeed(Feed):
    """With `is_retry`, the first batch runs alone, so that no other batch can make it fail."""

    def __init__(
        self,
        settings: Settings,
        schedule: Schedule,
        current: Pass,
        step: int,
        crew: Crew,
        *,
        is_persistent: bool,
        is_retry: bool,
    ) -> None:
        super().__init__(settings)
        _, _, prefetch, threads = settings
        self._crew = crew
        self._is_retry = is_retry
        self._ahead: deque[_PendingBatch] = deque()
        self._next_transfer: Transfer | None = None
        self._depth = crew.size + (max(LEAST_DEPTH, crew.size) if prefetch is None else prefetch)
        self._field_batches = None
        if _batches_share_chunks(schedule):
            shared = SharedDestination(crew.blocks.allocate)
            self._field_batches = FieldBatches(
                schedule, current, step, shared, prefetch, threads, may_cross_passes=is_persistent
            )
            tasks = _create_loaded_tasks(current, step, self._field_batches.batches)
        else:
            tasks = tasks_of_pass(schedule, current, step)
        self._start_pass(tasks, current, step)

    @property
    def has_stopped(self) -> bool:
        return self._crew.has_stopped

    def try_continue(self, current: Pass) -> bool:
        if self._field_batches is None or not self._field_batches.can_serve_next_pass():
            return False
        self._cancel()
        self._start_pass(_create_loaded_tasks(current, 0, self._field_batches.batches), current, 0)
        return True

    def take(self, current: Pass, step: int) -> Outcome:
        if not self._ahead or self._ahead[0].result is None:
            self._submit_batches(1 if self._is_retry else self._depth + 1, current)
        outcome = self._delivered(self._wait_for(self._ahead.popleft()), self._next_transfer)
        self._is_retry = False
        # The next batch travels to its device during the loop's step. Later ones stay here, where
        # memory is cheaper.
        self._next_transfer = None
        if self._ahead and isinstance(result := self._ahead[0].result, Outcome):
            self._next_transfer = self._settings.destination.send(result.batch)
        # Last, since the threads that this wakes would take the GIL at their first chance.
        self._submit_batches(self._depth, current)
        return outcome

    def make(self, task: Task) -> Outcome:
        pin = self._settings.destination.pin
        dispatcher = _Dispatcher(iter([task]), self._dispatcher.base_seed, pin)
        return self._delivered(self._wait_for(dispatcher.submit(self._crew, self._next_step)))

    def close(self) -> None:
        self._cancel()
        if self._field_batches is not None:
            self._field_batches.prefetcher.close()
        self._ahead.clear()

    def _start_pass(self, tasks: Iterator[Task], current: Pass, step: int) -> None:
        pin = self._settings.destination.pin
        self._dispatcher = _Dispatcher(tasks, derive_base_seed(current, step), pin)
        self._cancel = weakref.finalize(self, self._dispatcher.cancel)
        self._next_step = step

    def _submit_batches(self, max_pending: int, current: Pass) -> None:
        while len(self._ahead) < max_pending and self._next_step < current.steps:
            self._ahead.append(self._dispatcher.submit(self._crew, self._next_step))
            self._next_step += 1

    def _wait_for(self, pending: _PendingBatch) -> Outcome:
        while pending.result is None:
            self._crew.call_roll()
            with contextlib.suppress(Empty):
                pending.completions.get(timeout=_POLL_SECONDS)
        if isinstance(pending.result, BaseException):
            raise pending.result
        return pending.result
