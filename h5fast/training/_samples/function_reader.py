"""Reads samples that a function describes, as nests of lazy reads and plain values."""

from collections.abc import Callable
from typing import Any

from h5fast._base.pickles import picklable
from h5fast._engine.work import Work
from h5fast._stores.base import require_sources
from h5fast.training._indices import Indices, as_array, integer
from h5fast.training._samples.calls import Calls
from h5fast.training._samples.closures import wrap_unless_importable
from h5fast.training._samples.memory import Allocate
from h5fast.training._samples.nests import plan_batch, plan_samples


@picklable
class FunctionReader:
    def __init__(self, sample: Callable[[int], Any], length: int) -> None:
        if not callable(sample):
            raise TypeError(f"sample must be a function of a sample's index, not {sample!r}")
        self.sample = sample
        self.size = integer("length", length, 0)

    def __str__(self) -> str:
        return getattr(self.sample, "__qualname__", type(self.sample).__name__)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sample": wrap_unless_importable(self.sample)}

    def read_one(self, number: int) -> Any:
        return _read_nest(self.sample(number))

    def prepare(self, indices: Indices, calls: Calls) -> NestReading:
        return NestReading(calls.each(self.sample, as_array(indices).tolist()))


class NestReading:
    """The `Reading` of what `sample` has returned."""

    def __init__(self, nests: list[Any]) -> None:
        self._nests = nests
        self._samples: Callable[[], list[Any]] | None = None

    def add_to(self, work: Work, allocate: Allocate | None) -> None:
        require_sources(work)
        if allocate is None:
            self._samples = plan_samples(work, self._nests)
        else:
            self._batch = plan_batch(work, self._nests, allocate)

    def stacked(self) -> Any:
        return self._batch() if self._samples is None else None

    def samples(self) -> list[Any]:
        # A batch cannot be taken apart again, as is needed if a sample fails beside it in a stack.
        return _read_nests(self._nests) if self._samples is None else self._samples()

    def read_alone(self, slot: int) -> Any:
        return _read_nest(self._nests[slot])


def _read_nest(nest: Any) -> Any:
    return _read_nests([nest])[0]


def _read_nests(nests: list[Any]) -> list[Any]:
    work = Work()
    require_sources(work)
    samples = plan_samples(work, nests)
    work.run()
    return samples()
