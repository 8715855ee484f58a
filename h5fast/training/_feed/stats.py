"""Where the time of a pass went, and which setting would help."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from h5fast import _core
from h5fast._base.cache import get_cache
from h5fast._base.threads import get_threads
from h5fast.training._feed.tasks import Outcome
from h5fast.training._order.schedule import Schedule

# A job is widened when its threads have to wait for storage.
_COUNTERS = ("jobs", "jobs_widened", "task_nanoseconds")
_HARMLESS_WAITING = 0.05
_WORTH_SAVING = 2  # The bytes that a shuffle decodes for each that it delivers.

Limit = Literal["loop", "storage", "decoding", "code"]
_LIMITS = {
    "loop": "your loop's own step",
    "storage": "storage",
    "decoding": "decoding",
    "code": "your code that makes the samples",
}


def counts_since(earlier: Sequence[int] = (0,) * len(_COUNTERS)) -> list[int]:
    now = _core.counters()
    return [now[name] - before for name, before in zip(_COUNTERS, earlier, strict=True)]


@dataclass(frozen=True)
class Stats:
    """This rank's latest pass, up to the last batch that was handed out."""

    samples: int = 0
    skipped: int = 0
    samples_per_second: float = 0.0
    waiting: float = 0.0  # The share of the time that the loop waited for batches.
    limit: Limit | None = None
    advice: str = ""

    def __repr__(self) -> str:
        if self.limit is None:
            return "No batch has been handed out yet."
        skipped = f", and {self.skipped:,} skipped" if self.skipped else ""
        return (
            f"{self.samples_per_second:,.0f} samples a second ({self.samples:,} samples{skipped}). "
            f"The loop waited {self.waiting:.1%} of the time.\n"
            f"The limit was {_LIMITS[self.limit]}. {self.advice}"
        )


class Meter:
    """The totals of one pass."""

    def __init__(self, schedule: Schedule, workers: int, threads: int | None) -> None:
        self.samples = self.skipped = 0
        self.began = self.latest = perf_counter()
        self.waited = 0.0
        self._schedule, self._workers, self._threads = schedule, workers, threads
        self._user_seconds = self._read_seconds = 0.0
        self._counts_before = counts_since()
        self._own_counts: list[int] | None = None
        self._workers_counts = [0] * len(_COUNTERS)

    def add(self, outcome: Outcome) -> None:
        self._user_seconds += outcome.user_seconds
        self._read_seconds += outcome.read_seconds
        for number, count in enumerate(outcome.counts):
            self._workers_counts[number] += count

    def stop(self) -> None:
        """The core's counters are the whole process's, so later reads must be kept out."""
        self._own_counts = self._own_counts or counts_since(self._counts_before)

    def stats(self) -> Stats:
        if not (seconds := self.latest - self.began):
            return Stats()
        waiting = self.waited / seconds
        limit = "loop" if waiting < _HARMLESS_WAITING else self._limit()
        speed = self.samples / seconds
        return Stats(self.samples, self.skipped, speed, waiting, limit, self._advice(limit))

    def _limit(self) -> Limit:
        own = self._own_counts or counts_since(self._counts_before)
        jobs, slow_jobs, decoding = map(sum, zip(own, self._workers_counts, strict=True))
        is_storage_slow = 2 * slow_jobs > jobs
        reading = self._read_seconds
        if self._workers >= get_threads() and not is_storage_slow:
            # All cores are busy, so what counts is who uses them.
            reading = max(reading, decoding / 1e9)
        if self._user_seconds > reading:
            return "code"
        return "storage" if is_storage_slow else "decoding"

    def _advice(self, limit: Limit) -> str:
        schedule, cores = self._schedule, get_threads()
        if limit == "loop":
            return "The loader keeps up."
        if limit == "code":
            if self._workers < cores:
                return f"Set workers={cores}."
            return "Each core has a worker, so do some of that work on whole batches, on a GPU."
        if limit == "decoding" and self._threads is not None and self._threads < cores:
            return f"Set threads={cores}."
        is_wasteful = schedule.footprint.amplification(schedule.batch_size) > _WORTH_SAVING
        if is_wasteful and schedule.shuffle is True and schedule._weights is None:
            return 'Set shuffle="chunks".'
        footprint = schedule.footprint
        size = footprint.size * footprint.stored_bytes_per_sample if footprint.has_fields else None
        if size is None or size > get_cache():
            need = "the data" if size is None else f"the data's {size / 2**30:.2g} GiB"
            return f"If memory can hold {need}, keep it for later epochs with h5fast.set_cache."
        if limit == "storage":
            return "Later epochs can come from the cache. For this one, raise prefetch."
        return "Later epochs can come from the cache. For more, run `h5fast explain` on the files."
