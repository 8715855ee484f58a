"""A *feed* gives the loop the outcome of one batch after another. These two use no workers."""

from abc import ABC, abstractmethod
from collections import deque
from itertools import islice
from time import perf_counter
from typing import NamedTuple

from h5fast.training._feed.destination import NUMPY, Destination, Transfer
from h5fast.training._feed.field_batches import FieldBatches
from h5fast.training._feed.prefetch import LEAST_DEPTH
from h5fast.training._feed.tasks import Making, Outcome, Recipe, Task, task_at, tasks_of_pass
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass


class Settings(NamedTuple):
    """A feed may serve the next pass too, if that has the same settings."""

    recipe: Recipe
    destination: Destination
    prefetch: int | None
    threads: int | None


class Feed(ABC):
    """A bad sample's error is an outcome. Whatever `take` raises leaves the feed unusable."""

    # The latest batch's way to its device. Dropping it would wait for the copy.
    _transfer: Transfer | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @property
    @abstractmethod
    def has_stopped(self) -> bool:
        """Whether another feed must take over, as after a fork."""

    @abstractmethod
    def take(self, current: Pass, step: int) -> Outcome:
        """The next batch, which is that of `step`, at its destination."""

    @abstractmethod
    def close(self) -> None: ...

    def try_continue(self, current: Pass) -> bool:
        """Go on to `current`, which follows the finished pass. False if a new feed is needed."""
        return False

    def make(self, task: Task) -> Outcome:
        """A batch out of turn."""
        return self._delivered(self._start(task).finish())

    def _start(self, task: Task) -> Making:
        recipe, destination, _, threads = self._settings
        return Making(recipe, task, destination.allocate, threads)

    def _delivered(self, outcome: Outcome, transfer: Transfer | None = None) -> Outcome:
        self._transfer = transfer or self._settings.destination.send(outcome.batch)
        outcome.batch = self._transfer.receive()
        return outcome


class FieldFeed(Feed):
    """Loads read the fields ahead. Any code of the user's runs when its batch is asked for."""

    def __init__(self, settings: Settings, schedule: Schedule, current: Pass, step: int) -> None:
        super().__init__(settings)
        recipe, destination, prefetch, threads = settings
        self._is_direct = not recipe.runs_user_code
        self._pack, self._hand_out = recipe.footprint.dataset._reader.pack, destination.hand_out
        read_into = destination if self._is_direct else NUMPY
        self._field_batches = FieldBatches(schedule, current, step, read_into, prefetch, threads)
        self._batches = self._field_batches.batches

    @property
    def has_stopped(self) -> bool:
        return self._field_batches.prefetcher.has_stopped

    def try_continue(self, current: Pass) -> bool:
        return self._field_batches.can_serve_next_pass()

    def take(self, current: Pass, step: int) -> Outcome:
        asked = perf_counter()
        indices, columns = next(self._batches)
        if self._is_direct and columns is not None:
            return Outcome(self._pack(self._hand_out(columns)))
        waited = perf_counter() - asked
        outcome = self.make(task_at(current, step, indices, True, columns))
        outcome.read_seconds += waited
        return outcome

    def close(self) -> None:
        self._field_batches.prefetcher.close()


class SampleFeed(Feed):
    """For any other dataset. The loop's thread calls `sample` some batches ahead.

    It ends with its pass, since the user may change what `sample` does before the next.
    """

    def __init__(self, settings: Settings, schedule: Schedule, current: Pass, step: int) -> None:
        super().__init__(settings)
        self._tasks = tasks_of_pass(schedule, current, step)
        self._left = current.steps - step
        self._depth = LEAST_DEPTH if settings.prefetch is None else settings.prefetch
        self._ahead: deque[Making] = deque()

    @property
    def has_stopped(self) -> bool:
        return not self._left

    def take(self, current: Pass, step: int) -> Outcome:
        for task in islice(self._tasks, self._depth + 1 - len(self._ahead)):
            self._ahead.append(self._start(task))
        self._left -= 1
        return self._delivered(self._ahead.popleft().finish())

    def close(self) -> None:
        self._ahead.clear()
