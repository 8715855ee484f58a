"""Timing rivals side by side, and the results of a run."""

import gc
import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from h5fast import _core

OURS = "h5fast"
# Runners that nobody could pick in our place. One that is h5fast used otherwise starts with OURS.
LIMITS = ("limit", "disk's rate")
# A rival that is so many times slower, and has been timed for so long, runs no more rounds.
HOPELESS, PATIENCE_SECONDS = 10, 3


class Timed(NamedTuple):
    """Returned by a runner that times itself."""

    seconds: float
    result: Any = None


class CannotRead(Exception):
    """Raised by a rival that does not support the file."""


@dataclass
class Race:
    title: str
    target: float | None = None  # against the baseline
    against: str = "first"  # or "best": which rival is the baseline
    other_targets: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # what each runner took
    unit: str = "s"  # of `seconds`, for the rare race that is about memory
    failures: dict[str, str] = field(default_factory=dict)
    subject: str = ""

    @property
    def leads(self) -> dict[str, float]:
        """How many times as fast we are as each other runner."""
        ours = self.seconds[OURS]
        return {name: each / ours for name, each in self.seconds.items() if name != OURS}

    @property
    def rivals(self) -> dict[str, float]:
        """The leads over those that a user could pick instead."""
        leads = self.leads.items()
        return {name: lead for name, lead in leads if not name.startswith((*LIMITS, OURS))}

    @property
    def baseline(self) -> str:
        leads = self.rivals or self.leads
        return min(leads, key=leads.__getitem__) if self.against == "best" else next(iter(leads))

    @property
    def share(self) -> str:
        leads = self.leads
        return "; ".join(f"{leads[name]:.0%} of {name}" for name in LIMITS if name in leads)


def same_arrays(ours: Any, theirs: Any) -> None:
    assert np.array_equal(ours, theirs)


def timed(runner: Callable[[], Any]) -> Timed:
    gc.collect()
    start = time.perf_counter()
    result = runner()
    seconds = time.perf_counter() - start
    return result if isinstance(result, Timed) else Timed(seconds, result)


def uncached(runner: Callable[[], Any]) -> Callable[[], Timed]:
    """Rounds repeat their reads, which h5fast would otherwise answer from its cache."""

    def run() -> Timed:
        _core.clear_cache()
        return timed(runner)

    return run


def warmed(runner: Callable[[], Any]) -> Callable[[], Timed]:
    """Runs it twice and times the second, unless it is too slow for that to matter.

    A virtual machine can hand idle memory and page cache back to its host within seconds. Whoever
    ran after a pause would pay for fetching them, and the next runner would gain by it.
    """

    def run() -> Timed:
        first = timed(runner)
        if first.seconds > 2.5:
            return first
        del first
        return timed(runner)

    return run


class Lap:
    """Runs the rivals between our rounds, so that all meet the same noise."""

    def __init__(
        self,
        race: Race,
        ours: Callable[[], Any],
        rivals: Mapping[str, Callable[[], Any]],
        check: Callable[[Any, Any], object] | None,
    ) -> None:
        self._race, self._ours, self._rivals = race, ours, dict(rivals)
        self._times: dict[str, list[float]] = {name: [] for name in (OURS, *rivals)}
        # An untimed round warms the page cache and checks the results.
        expected = timed(ours).result
        for name, rival in rivals.items():
            try:
                result = timed(rival).result
            except CannotRead as error:
                race.failures[name] = str(error)
                del self._rivals[name], self._times[name]
                continue
            if check and (result is not None or expected is None):
                assert check(expected, result) is not False

    def run_rivals(self) -> None:
        for name, rival in self._rivals.items():
            if not self._is_hopeless(self._times[name]):
                self._times[name].append(timed(rival).seconds)

    def run_ours(self) -> None:
        self._times[OURS].append(timed(self._ours).seconds)

    def _is_hopeless(self, times: list[float]) -> bool:
        """Never near the target, where the rounds decide whether that is met."""
        lead = max(HOPELESS, 2 * (self._race.target or 0))
        ours = self._times[OURS]
        return sum(times) > PATIENCE_SECONDS and min(times) > lead * statistics.median(ours)

    def finish(self) -> None:
        """A limit counts with its best time. So does a rival that sat out, lest we gain by that."""
        rounds = len(self._times[OURS])
        self._race.seconds = {
            name: min(times) if name in LIMITS or len(times) < rounds else statistics.median(times)
            for name, times in self._times.items()
        }


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def race_row(race: Race) -> list[str]:
    leads, baseline = race.leads, race.baseline

    def cost(name: str) -> str:
        amount = race.seconds[name]
        return duration(amount) if race.unit == "s" else f"{amount:.0f} {race.unit}"

    def verdict(name: str, target: float) -> str:
        whom = f" against {name}" * (name != baseline)
        return f"{target:g}×{whom}" + " missed" * (leads[name] < target)

    targets = {baseline: race.target, **race.other_targets}
    others = [f"{name} {leads[name]:.2f}×" for name in leads if name not in (baseline, *LIMITS)]
    others += [f"{name}: {why}" for name, why in race.failures.items()]
    return [
        race.title,
        cost(OURS),
        f"{baseline} {cost(baseline)}",
        f"{leads[baseline]:.3g}×",
        "; ".join(verdict(name, each) for name, each in targets.items() if each and name in leads),
        race.share,
        "; ".join(others),
    ]


def markdown(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]


@dataclass
class Results:
    races: list[Race] = field(default_factory=list)
    figures: list[list[str]] = field(default_factory=list)  # a title, a value and a target

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(path)

    @classmethod
    def load(cls, paths: list[Path]) -> Results:
        """A later run's race or figure replaces an earlier one of the same title."""
        runs = [json.loads(path.read_text()) for path in paths]
        races = {each["title"]: Race(**each) for run in runs for each in run["races"]}
        figures = {each[0]: each for run in runs for each in run["figures"]}
        return cls(list(races.values()), list(figures.values()))

    def tables(self) -> str:
        heads = ["Read", OURS, "Against", "Ratio", "Target", "Share", "Others (h5fast's lead)"]
        tables = (
            [heads, *map(race_row, self.races)],
            [["Measure", "Result", "Target"], *self.figures],
        )
        return "\n\n".join("\n".join(markdown(rows)) for rows in tables if len(rows) > 1)
