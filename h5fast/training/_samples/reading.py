"""The reads of one batch, as a dataset's reader prepares them."""

from typing import Any, Protocol

from h5fast._engine.work import Work
from h5fast.training._samples.memory import Allocate


class Reading(Protocol):
    def add_to(self, work: Work, allocate: Allocate | None) -> None:
        """Arrange that `work` reads the samples, as a batch in memory from any `allocate`."""

    def stacked(self) -> Any:
        """The batch, once the work is done; None if the samples were read singly."""

    def samples(self) -> list[Any]:
        """Each sample, once the work is done."""

    def read_alone(self, slot: int) -> Any:
        """One sample, by a job of its own, after the work has failed."""
