"""One unit of reading: a native job, and the Python steps that go with it."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.errors import NotNativeError, UnverifiedFileError
from h5fast._base.interrupts import closing_on_interrupt
from h5fast._base.pool import StepFuture, abandon, one_at_a_time
from h5fast._base.progress import Progress
from h5fast._base.threads import resolve_threads

type Step = Callable[[], object]
type ThreadedStep = Callable[[int], object]
type Replan = Callable[[Work, str], object]

# A file's ctime can change again between its revalidation and the read.
_MAX_REPLANS = 8


class Request(NamedTuple):
    """One native read: a selection of one array, and the memory that it goes to."""

    chunk_index: _core.Index
    axes: Sequence[_core.Axis]
    out: NDArray[Any]  # has the array's axes, then those of one element
    byte_offset: int = 0  # of what is wanted, within each element
    native_order: bool = False


class Work:
    """Collects everything that a read needs, so that many arrays and files make one job."""

    __slots__ = (
        "_attempt", "_finishers", "_replans", "_requests", "_steps", "revalidates", "shared",
    )  # fmt: skip

    def __init__(self, revalidates: bool = False, attempt: int = 0) -> None:
        self._attempt = attempt
        # Whether stores must compare their indexes with their files before they plan.
        self.revalidates = revalidates
        self._requests: list[_core.Request | _core.PlainRequest] = []
        self._replans: list[Replan] = []
        self._steps: list[ThreadedStep] = []
        self._finishers: list[Step] = []
        # Lets the fields of one table pool their needs into a single step.
        self.shared: dict[Hashable, Any] = {}

    def add(self, request: Request | _core.PlainRequest, replan: Replan | None = None) -> None:
        """Add a native read.

        If the job raises `NotNativeError` or `UnverifiedFileError`, each `replan` is given a new
        work and the reason, and adds its read again. Without any, the error is raised.
        """
        if replan:
            self._replans.append(replan)
        self._requests.append(request)

    def defer(self, step: Step) -> None:
        """Add a read that another library does. It must be safe to repeat, as after a fork."""
        self._steps.append(lambda _: step())

    def defer_threaded(self, step: ThreadedStep) -> None:
        """As `defer`, for a read that is told how many threads it may use."""
        self._steps.append(step)

    def then(self, finisher: Step) -> None:
        """Add a step for the waiting thread, which runs after all reads, in the order given."""
        self._finishers.append(finisher)

    def run(self, threads: int | None = None, progress: bool = False) -> None:
        """Do it all now, with the calling thread at work too."""
        threads = resolve_threads(threads)
        if progress:
            with Progress("reading") as bar:
                _wait(
                    _core.submit(self._requests, threads, False), self._replans, threads, bar.show
                )
                _run_all(self._steps, threads)
        else:
            if self._requests:
                job = _core.submit(self._requests, threads, False)
                _wait(job, self._replans, threads, attempt=self._attempt)
            _run_all(self._steps, threads)
        for finisher in self._finishers:
            finisher()

    def submit(self, threads: int | None = None) -> Pending:
        """Start it in the background."""
        threads = resolve_threads(threads)
        job = _core.submit(self._requests, threads, True) if self._requests else None
        return Pending(job, self._replans, self._steps, self._finishers, threads)


class Pending:
    """Work that runs in the background. Dropping it cancels it."""

    # `__del__` also runs if `__init__` was interrupted.
    _job: _core.Job | None = None
    _future: StepFuture[None] | None = None

    def __init__(
        self,
        job: _core.Job | None,
        replans: list[Replan],
        steps: list[ThreadedStep],
        finishers: list[Step],
        threads: int,
    ) -> None:
        self._job = job
        self._replans = replans
        self._steps = steps
        self._finishers = finishers
        self._threads = threads
        self._pid = os.getpid()
        if steps:
            self._future = one_at_a_time.offer(lambda: _run_all(steps, threads))

    def wait(self) -> None:
        """Return once every output is complete, or raise the first error."""
        if self._job is not None:
            _wait(self._job, self._replans, self._threads)
        if self._future is not None and self._pid == os.getpid():
            self._future.result()
        elif self._steps:
            _run_all(self._steps, self._threads)
            self._steps = []
        while self._finishers:
            self._finishers[0]()
            del self._finishers[0]

    def cancel(self) -> None:
        """Give up. The outputs are left incomplete."""
        if self._future is not None and self._pid == os.getpid():
            abandon(self._future)
        if self._job is not None:
            self._job.cancel()

    def __del__(self) -> None:
        self.cancel()


def _wait(
    job: _core.Job,
    replans: list[Replan],
    threads: int,
    show: Callable[[float], None] | None = None,
    attempt: int = 0,
) -> None:
    try:
        return job.wait(show)
    except (NotNativeError, UnverifiedFileError) as error:
        if not replans or attempt >= _MAX_REPLANS:
            raise
        again, reason = Work(isinstance(error, UnverifiedFileError), attempt + 1), str(error)
    for replan in replans:
        replan(again, reason)
    return again.run(threads)


@closing_on_interrupt
def _run_all(steps: list[ThreadedStep], threads: int) -> None:
    for step in steps:
        step(threads)
