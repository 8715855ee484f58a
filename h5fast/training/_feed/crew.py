"""A loader's workers, and the thread of its own process that waits for each.

Those threads only pass messages, so they seldom hold the GIL.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from h5fast import _core
from h5fast._base.cache import get_cache
from h5fast._base.thread_start import start_uninterrupted
from h5fast._base.threads import resolve_threads
from h5fast.training._feed.seeding import WorkerSeeder
from h5fast.training._feed.shared_memory import Arena, Blocks
from h5fast.training._feed.stats import counts_since
from h5fast.training._feed.tasks import Making, Outcome, Recipe, Task
from h5fast.training._feed.worker import Worker, sendable
from h5fast.training._samples.memory import Allocate

type Errand = Callable[[Worker], None]

_ROLL_CALL_SECONDS = 1.0
# How long a worker may take to finish its batch before it is killed, as in torch.
_CLOSING_SECONDS = 5.0
_KILLED_JOIN_SECONDS = 2.0


def _make_in_worker(
    recipe: Recipe,
    seeder: WorkerSeeder,
    worker_id: int,
    argument: tuple[Task, int],
    allocate: Allocate,
) -> Outcome:
    task, base_seed = argument
    seeder.seed_batch(worker_id, base_seed, task)
    counts = counts_since()
    outcome = Making(recipe, task, allocate, None).finish()
    outcome.error = outcome.error and sendable(outcome.error)
    outcome.skipped = [each._replace(error=sendable(each.error)) for each in outcome.skipped]
    outcome.counts = counts_since(counts)
    return outcome


class Crew:
    """Dropping it ends the workers."""

    def __init__(self, recipe: Recipe, dataset: Any, size: int, threads: int | None) -> None:
        self.size = size
        self.blocks = Blocks(Arena())
        self.queues: list[SimpleQueue[Errand | None]] = [SimpleQueue() for _ in range(size)]
        self._pid = os.getpid()
        self._made_for = (recipe, size, threads, get_cache())
        self._workers: list[Worker] = []
        self._lost: Worker | None = None
        self._next_roll_call = 0.0
        waiters: list[threading.Thread] = []
        self.close = weakref.finalize(
            self, _disband, self._pid, self._workers, waiters, self.queues, self.blocks
        )
        threads_each = -(-resolve_threads(threads) // size)
        try:
            seeder = WorkerSeeder(dataset, recipe.collate, size)
            # All are forked before any block is pinned, since a child may not inherit such pages.
            for worker_id in range(size):
                function = partial(_make_in_worker, recipe, seeder, worker_id)
                self._workers.append(Worker(function, self.blocks, threads_each))
            start_uninterrupted(partial(_start_waiters, self.queues, self._workers, waiters))
        except BaseException:
            self.close()
            raise

    @property
    def has_stopped(self) -> bool:
        return self._pid != os.getpid() or not self.close.alive

    def suits(self, recipe: Recipe, size: int, threads: int | None) -> bool:
        """Whether all the workers are running, and were forked for these arguments."""
        if self.has_stopped or any(worker.has_ended() for worker in self._workers):
            return False
        return self._made_for == (recipe, size, threads, get_cache())

    def call_roll(self) -> None:
        """Raise if a worker has died. The batches before its own get a moment to arrive first."""
        if time.monotonic() < self._next_roll_call:
            return
        if self._lost is not None:
            raise self._lost.death()
        self._lost = next((each for each in self._workers if each.has_ended()), None)
        self._next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS


def _start_waiters(
    queues: list[SimpleQueue[Errand | None]], workers: list[Worker], waiters: list[threading.Thread]
) -> None:
    for arguments in zip(queues, workers, strict=True):
        waiter = threading.Thread(None, _run, "h5fast", arguments, daemon=True)
        waiter.start()
        waiters.append(waiter)


def _run(errands: SimpleQueue[Errand | None], worker: Worker) -> None:
    _core.prepare_thread()
    while errand := errands.get():
        errand(worker)
        del errand


def _disband(
    pid: int,
    workers: list[Worker],
    waiters: list[threading.Thread],
    queues: list[SimpleQueue[Errand | None]],
    blocks: Blocks,
) -> None:
    if pid != os.getpid():
        return
    try:
        for queue in queues:
            queue.put(None)
        # Killing a worker in the user's code could leave a lock held, or a file half written.
        _join_threads(waiters, _CLOSING_SECONDS)
    finally:
        # All are killed first, since each takes a while to give up its memory.
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.reap()
        # A thread that is inside torch when Python exits would abort the process.
        _join_threads(waiters, _KILLED_JOIN_SECONDS)
        blocks.close()


def _join_threads(threads: list[threading.Thread], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for thread in set(threads) - {threading.current_thread()}:
        thread.join(max(deadline - time.monotonic(), 0))
