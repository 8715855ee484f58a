"""The making of one batch, which is the same on the loop's thread and in a worker."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, starmap
from time import perf_counter
from typing import Any, NamedTuple

from h5fast._base.errors import overlooking, raise_unless_from_file
from h5fast._engine.work import Pending, Work
from h5fast.training._indices import Indices
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass, Spans, cut
from h5fast.training._samples.calls import Calls, Failure, raise_if_from_signal
from h5fast.training._samples.footprint import Footprint
from h5fast.training._samples.memory import Allocate, Columns
from h5fast.training._samples.planning import finish, from_columns, plan


class Recipe(NamedTuple):
    """What all the batches of a pass have in common."""

    footprint: Footprint
    collate: Callable[[Any], Any] | None
    skips: bool

    @property
    def runs_user_code(self) -> bool:
        return self.footprint.runs_user_code or self.collate is not None


class Task(NamedTuple):
    """One batch to make.

    If a load has read it, `indices` are the dataset's own and not a subset's, and `columns` has
    what was read, unless that load failed.
    """

    seed: int
    epoch: int
    places: Spans
    indices: Indices
    is_loaded: bool = False
    columns: Columns | None = None


def task_at(current: Pass, step: int, indices: Indices, *loaded: Any) -> Task:
    places = cut(current.share, current.offset(step), current.offset(step + 1))
    return Task(current.seed, current.epoch, places, indices, *loaded)


def passes_from(schedule: Schedule, current: Pass, step: int) -> Iterator[tuple[Pass, int]]:
    """This pass and those that are expected after it, each with its first step."""
    while current.steps:
        yield current, step
        current, step = schedule.following(current), 0


def tasks_of_pass(schedule: Schedule, current: Pass, first_step: int) -> Iterator[Task]:
    for step, indices in enumerate(schedule.batches(current, first_step), first_step):
        yield task_at(current, step, indices)


@dataclass(slots=True)
class Outcome:
    """A batch or its error, and what it cost."""

    batch: Any = None
    error: BaseException | None = None
    skipped: Sequence[Failure] = ()
    user_seconds: float = 0.0
    read_seconds: float = 0.0  # Of waiting for them.
    counts: Sequence[int] = ()  # How a worker moved the core's counters.


class Making:
    """A batch whose `sample` functions have run, and whose reads are under way."""

    def __init__(self, recipe: Recipe, task: Task, allocate: Allocate, threads: int | None) -> None:
        self._recipe, self._allocate = recipe, allocate
        self._error: Exception | None = None
        self._pending: Pending | None = None
        footprint, columns = recipe.footprint, task.columns
        if task.is_loaded and columns is None:
            # Most batches of a failed load are healthy.
            with overlooking(Exception):
                columns = footprint.dataset._reader.read(task.indices)
        start = perf_counter()
        places = chain.from_iterable(starmap(range, task.places))
        calls = Calls(task.seed, task.epoch, places, recipe.skips)
        try:
            if task.is_loaded:
                self._planned = from_columns(footprint, task.indices, columns, calls)
            else:
                work, direct = Work(), None if recipe.collate else allocate
                self._planned = plan(footprint, work, task.indices, calls, direct)
                self._pending = work.submit(threads)
        except Exception as error:
            raise_if_from_signal(error)
            self._error = error
        self._seconds = perf_counter() - start

    def finish(self) -> Outcome:
        if self._error is not None:
            return Outcome(error=self._error)
        footprint, collate, _ = self._recipe
        read_failed, asked = False, perf_counter()
        try:
            if self._pending is not None:
                self._pending.wait()
        except Exception as error:
            raise_unless_from_file(error)
            read_failed = True
        start = perf_counter()
        try:
            batch, skipped = finish(footprint, self._planned, self._allocate, collate, read_failed)
        except Exception as error:
            raise_if_from_signal(error)
            return Outcome(error=error)
        return Outcome(batch, None, skipped, self._seconds + perf_counter() - start, start - asked)
