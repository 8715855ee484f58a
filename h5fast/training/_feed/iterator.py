"""One pass of a `Loader`, which can go on after any exception.

A signal handler can raise on entry to any function and after any call into C, and an exception
ends a generator for good. So a pass is an object, each of whose steps can be repeated: a batch is
stored as soon as it is complete, and is counted in the last statements before it is returned.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from h5fast._base.errors import is_interruption
from h5fast.training._feed import bad_samples
from h5fast.training._feed.crew import Crew
from h5fast.training._feed.destination import destination_for
from h5fast.training._feed.feeds import Feed, FieldFeed, SampleFeed, Settings
from h5fast.training._feed.stats import Meter
from h5fast.training._feed.tasks import Outcome, Recipe
from h5fast.training._feed.worker import WorkerDied
from h5fast.training._feed.worker_feed import WorkerFeed
from h5fast.training._order.shares import Pass
from h5fast.training._samples.collate import ListWatch

if TYPE_CHECKING:
    from h5fast.training._feed.loader import Loader

MAX_PREFETCH = 4096


@dataclass
class LoaderResources:
    """What a loader keeps from one pass to the next. It is not pickled."""

    meter: Meter | None = None
    list_watch: ListWatch = field(default_factory=ListWatch)
    persistent_crew: Crew | None = None
    # The feed of the last finished pass, after the key of the pass that it has read ahead for.
    read_ahead: tuple[tuple[Any, ...], Feed] | None = None


class BatchIterator(Iterator[Any]):
    """Dropping it ends the pass, even if a traceback still refers to the `_PassState`."""

    def __init__(self, loader: Loader, resources: LoaderResources) -> None:
        self._state = _PassState(loader, resources)

    def __next__(self) -> Any:
        try:
            return self._state.get_next_batch()
        finally:
            del self

    def close(self) -> None:
        self._state.close()

    def __del__(self) -> None:
        if "_state" in vars(self):
            self._state.close()


class _PassState:
    def __init__(self, loader: Loader, resources: LoaderResources) -> None:
        self._loader = loader
        self._resources = resources
        self._current: Pass | None = None
        self._meter: Meter | None = None  # Set once the pass is configured.
        self._feed: Feed | None = None
        self._crew: Crew | None = None
        self._step = 0
        self._offset = 0  # The samples of this rank before the next outcome.
        self._outcome: Outcome | None = None  # Complete, and not yet returned.
        self._sample_count = 0  # That of `_outcome`.
        self._failed_step = -1  # The latest that failed through no sample's fault.
        self._has_uncounted_failure = False
        self._is_closed = False

    def get_next_batch(self) -> Any:
        if self._is_closed:
            raise StopIteration
        start = perf_counter()
        sampler = self._loader.sampler
        if (current := self._current) is None:
            current = self._current = sampler.begin()
        meter = self._meter or self._configure(current)
        if self._has_uncounted_failure:
            # A failed batch counts only once the loop has gone on without it.
            sampler.advance(current, self._step)
            self._has_uncounted_failure = False
        if self._step == current.steps:
            self.close()
            raise StopIteration
        if self._outcome is None:
            self._make_outcome(current, meter)
        if self._step + 1 == current.steps:
            # Trainers never ask past the last batch.
            self._finish(current)
        meter.latest = perf_counter()
        meter.waited += meter.latest - (start if start > meter.began else meter.began)

        assert self._outcome is not None
        batch, error = self._outcome.batch, self._outcome.error
        if error is None:
            sampler.advance(current, self._step + 1)
            meter.samples += self._sample_count
        self._outcome, self._has_uncounted_failure = None, error is not None
        self._step += 1
        if error is None:
            return batch
        if isinstance(error, StopIteration):
            raise RuntimeError("the code that makes a sample raised StopIteration") from error
        try:
            raise error
        finally:
            del error  # A cycle through this frame would keep the loader's resources.

    def close(self) -> None:
        if not self._is_closed and self._current is not None:
            self._loader.sampler.end(self._current)
        self._is_closed, self._outcome = True, None
        self._release()
        # A traceback may refer to this object, and must not keep the loader's workers running.
        vars(self).update(_loader=None, _resources=None)

    def _configure(self, current: Pass) -> Meter:
        loader, resources = self._loader, self._resources
        # This pass and its threads keep their samples, though a subset's indices change.
        self._schedule = schedule = copy(loader.sampler)
        recipe = Recipe(schedule.footprint, loader.collate, loader.errors == "skip")
        # Reading further ahead than one epoch would only repeat the data.
        prefetch = loader.prefetch and min(loader.prefetch, MAX_PREFETCH, len(schedule))
        self._settings = Settings(recipe, destination_for(loader.device), prefetch, loader.threads)
        self._runs_user_code = recipe.runs_user_code
        self._worker_count = loader.workers if self._runs_user_code else 0
        self._is_persistent = loader.persistent_workers
        if not (self._is_persistent and self._is_usable(resources.persistent_crew)):
            resources.persistent_crew = None
        self._crew = resources.persistent_crew
        meter = resources.meter = Meter(schedule, self._worker_count, loader.threads)
        (key, feed), resources.read_ahead = resources.read_ahead or (None, None), None
        if feed is not None and key == self._get_feed_key(current) and feed.try_continue(current):
            self._feed = feed
        self._meter = meter
        return meter

    def _make_outcome(self, current: Pass, meter: Meter) -> None:
        """Set `_outcome`, or raise an error after which the same batch is tried again."""
        step, schedule = self._step, self._schedule
        # A feed is unusable after any exception, so it is put back only together with its outcome.
        feed, self._feed = self._feed, None
        try:
            sample_count = (offset := current.offset(step + 1)) - self._offset
            if feed is None or feed.has_stopped:
                feed = self._create_feed(current)
            outcome = feed.take(current, step)
            if self._runs_user_code:
                meter.add(outcome)
            if skipped := outcome.skipped:
                bad_samples.warn_of(skipped, meter.skipped, schedule, current)
                if sample_count == len(skipped):
                    outcome = bad_samples.stand_in(feed, skipped[0], schedule, current)
                sample_count = max(sample_count - len(skipped), 1)
                meter.skipped += len(skipped)
            uses_default_collate = self._runs_user_code and self._settings.recipe.collate is None
            if uses_default_collate and outcome.error is None:
                self._resources.list_watch.check(outcome.batch)
            self._feed, self._outcome, self._sample_count = feed, outcome, sample_count
            self._offset = offset
        except BaseException as error:
            if feed is not None:
                feed.close()
            if isinstance(error, WorkerDied) and self._crew is not None:
                self._crew.close()
            if not isinstance(error, Exception) or is_interruption(error):
                raise
            if self._failed_step != step:
                self._failed_step = step
                raise
            error.add_note(
                f"Batch {step} has failed twice, so iteration continues with the batch after it."
            )
            offset = current.offset(step + 1)
            self._outcome, self._offset = Outcome(error=error), offset

    def _create_feed(self, current: Pass) -> Feed:
        settings, schedule, step = self._settings, self._schedule, self._step
        if not self._worker_count:
            feed_type = FieldFeed if schedule.footprint.has_fields else SampleFeed
            return feed_type(settings, schedule, current, step)
        if (crew := self._crew) is None or not self._is_usable(crew):
            crew = Crew(settings.recipe, schedule.dataset, self._worker_count, settings.threads)
            self._crew = crew
        if self._is_persistent:
            self._resources.persistent_crew = crew
        return WorkerFeed(
            settings,
            schedule,
            current,
            step,
            crew,
            is_persistent=self._is_persistent,
            is_retry=self._failed_step == step,
        )

    def _is_usable(self, crew: Crew | None) -> bool:
        settings = self._settings
        return crew is not None and crew.suits(
            settings.recipe, self._worker_count, settings.threads
        )

    def _get_feed_key(self, current: Pass) -> tuple[Any, ...]:
        return current, self._settings, self._runs_user_code, self._worker_count, self._crew

    def _finish(self, current: Pass) -> None:
        if self._feed is not None and (self._is_persistent or not self._worker_count):
            key = self._get_feed_key(self._schedule.following(current))
            self._resources.read_ahead, self._feed = (key, self._feed), None
        self._release()

    def _release(self) -> None:
        if self._meter is not None:
            self._meter.stop()
        if self._feed is not None:
            self._feed.close()
        if self._crew is not None and not self._is_persistent:
            self._crew.close()
        self._feed = self._crew = None
