"""`Loader`: batches in order, made ahead of the loop.

A batch passes through five stages: plan, read, transform, collate and place. `Making` has the first
four, and a `Destination` the last. A `Feed` decides who runs them, and how far ahead. For a dataset
of fields, `plan_loads` plans and reads many batches at once, and where there is no user's code,
samples are read straight into their batch, which needs only placing.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from h5fast._base.pickles import picklable
from h5fast.training._feed.destination import parse_device
from h5fast.training._feed.iterator import MAX_PREFETCH, BatchIterator, LoaderResources
from h5fast.training._feed.stats import Stats
from h5fast.training._indices import integer
from h5fast.training._order.orders import Shuffle
from h5fast.training._order.schedule import Schedule

_MAX_WORKERS = 1024


def _check_count(name: str, value: Any, max_value: int) -> int:
    if (count := integer(name, value, 0)) > max_value:
        raise ValueError(f"{name} must be at most {max_value}, got {count}")
    return count


@picklable
class Loader:
    """Yields stacked batches of a `Dataset`, or of any map-style dataset, made ahead of the loop.

    `shuffle` is False, True, or "chunks", which shuffles chunks and then the rows of a buffer of
    `shuffle_buffer_bytes`; None sizes that buffer for the data. A `seed` of None is
    `torch.initial_seed()` with one rank, and 0 with several or without torch. Each pass moves to
    the next epoch. The ranks, by default torch.distributed's, take the same number of steps and see
    each sample once between them. At least `prefetch` batches are read ahead. Batches are numpy
    arrays, or tensors when `device` is given.

    `workers` processes run the user's code, which otherwise runs on the loop's thread. They are
    forked for each pass. With `persistent_workers=True` they last across passes, and keep their
    first copy of the dataset, as in torch. `collate` makes a batch from a list of samples. A bad
    sample raises at its own batch, after which the loop may go on; with `errors="skip"` it is left
    out.
    """

    # Lightning reads this on any loader that has a `sampler`.
    batch_sampler = None
    # Pickles may lack these.
    workers = 0
    collate: Callable[[Any], Any] | None = None
    errors = "raise"
    persistent_workers = False
    _resources: LoaderResources | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: Shuffle = False,
        shuffle_buffer_bytes: int | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int | None = None,
        threads: int | None = None,
        device: Any = None,
        weights: Any = None,
        epoch_size: int | None = None,
        workers: int = 0,
        persistent_workers: bool = False,
        collate: Callable[[Any], Any] | None = None,
        errors: Literal["raise", "skip"] = "raise",
    ) -> None:
        if collate is not None and not callable(collate):
            raise TypeError(f"collate must be callable, not {collate!r}")
        if errors not in ("raise", "skip"):
            raise ValueError(f'errors must be "raise" or "skip", not {errors!r}')
        self.workers = _check_count("workers", workers, _MAX_WORKERS)
        self.persistent_workers = bool(persistent_workers)
        self.collate = collate
        self.errors = errors
        self.prefetch = (
            None if prefetch is None else _check_count("prefetch", prefetch, MAX_PREFETCH)
        )
        self.threads = None if threads is None else integer("threads", threads, 1)
        self.device = parse_device(device)
        # Lightning sets the epoch through this name only.
        self.sampler = Schedule(
            dataset,
            batch_size,
            shuffle=shuffle,
            shuffle_buffer_bytes=shuffle_buffer_bytes,
            seed=seed,
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
            weights=weights,
            epoch_size=epoch_size,
        )

    @property
    def dataset(self) -> Any:
        return self.sampler.dataset

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or the next once that has delivered its last batch."""
        return self.sampler.epoch

    def __len__(self) -> int:
        """The batches that each rank takes in a whole epoch."""
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The progress up to the last batch handed out. It is the same on every rank."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, at any world size and batch size."""
        self.sampler.load_state_dict(state)

    @property
    def stats(self) -> Stats:
        """The speed of the latest pass, what limited it, and what to change. Print it."""
        meter = None if self._resources is None else self._resources.meter
        return Stats() if meter is None else meter.stats()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resources"}

    def __iter__(self) -> Iterator[Any]:
        self._resources = self._resources or LoaderResources()
        return BatchIterator(self, self._resources)
