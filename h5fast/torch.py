"""The Loader's batches of indices, for torch's own `DataLoader`."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from h5fast._base.errors import require
from h5fast.training import Schedule
from h5fast.training._order import consumers
from h5fast.training._order.sampler_iterator import Consumer, SamplerIterator
from h5fast.training._order.shares import Pass

if TYPE_CHECKING:
    from torch.utils.data import DistributedSampler
else:
    DistributedSampler = require("torch.utils.data", "torch").DistributedSampler

__all__ = ["Sampler"]


class Sampler(Schedule, DistributedSampler):
    """Yields the lists of indices that a `Loader` with the same arguments would read.

    Pass it as `DataLoader(dataset, batch_sampler=sampler)`, or as `sampler=` with
    `batch_size=None`. It takes nothing from `DistributedSampler` but the type, which keeps
    Lightning from sharding it a second time.
    """

    _consumer = Consumer()  # That of the latest pass.

    if not TYPE_CHECKING:  # Type checkers keep the inherited signature.

        @functools.wraps(Schedule.__init__)
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            original = consumers.find_rebuilt_batch_sampler()
            if not isinstance(original, Sampler):
                super().__init__(*args, **kwargs)
            elif kwargs["drop_last"] == original.drop_last:
                # Lightning passes a sampler of its own for the dataset, and none of our settings.
                # With shared attributes, the user's object still has the epoch and the state.
                self.__dict__ = vars(original)
            else:
                vars(self).update(vars(original), drop_last=kwargs["drop_last"])

    @property
    def rank(self) -> int:
        return self.ranks()[0]

    @property
    def num_replicas(self) -> int:
        return self.ranks()[1]

    @property
    def sampler(self) -> SimpleNamespace:
        """Trainers set the epoch of a `batch_sampler` through this name."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        # accelerate starts each pass with its own count, which would undo the user's choice.
        if consumers.find_accelerate_loader() is None:
            super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The progress up to the last batch that the `DataLoader` has delivered to the loop."""
        self._count_last_batches()
        latest = self._latest
        if not self._consumer.is_in_order and latest and 0 < latest[1] < latest[0].steps:
            raise RuntimeError(
                "a DataLoader with in_order=False does not tell which batches it has delivered: "
                "save the state between epochs, or pass in_order=True"
            )
        return super().state_dict()

    def ranks(self) -> tuple[int, int]:
        """This process's rank, and the world size."""
        if (shard := self._find_shard()) is not None:
            return shard.process_index, shard.num_processes
        # In its other modes, accelerate divides and pads the batches of a single rank.
        return super().ranks() if consumers.find_accelerate_divider() is None else (0, 1)

    def __len__(self) -> int:
        shard = self._find_shard()
        return super().__len__() * (1 if shard is None else int(shard.num_processes))

    def __iter__(self) -> Iterator[list[int]]:
        return SamplerIterator(self)

    def begin(self) -> Pass:
        loader = consumers.find_accelerate_loader()
        self._count_last_batches(is_starting=True)
        # After `skip_first_batches`, the loader's `set_epoch` cannot reach this sampler.
        counted_epoch = 0 if loader is None else loader.iteration
        if counted_epoch > self.epoch and not self._epoch_was_set and self._loaded is None:
            super().set_epoch(counted_epoch)
        consumer = Consumer.from_stack(is_sharded=self._find_shard() is not None)
        self._is_open |= consumer.is_continuation
        current = super().begin()
        self._consumer = consumer
        return current

    def _count_last_batches(self, is_starting: bool = False) -> None:
        """accelerate delivers its last batches without a request, so its own state is read."""
        loader, iteration = self._consumer.accelerate_loader, self._consumer.accelerate_iteration
        if loader is None or self._latest is None:
            return
        # The loader resets `end_of_dataloader` before it starts a pass.
        if loader.end_of_dataloader or (is_starting and loader.iteration != iteration):
            self.advance(self._latest[0], self._latest[0].steps)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_consumer"}

    def _find_shard(self) -> Any:
        """accelerate's wrapper, if it is the caller and gives each rank whole batches of ours."""
        shard = consumers.find_accelerate_divider()
        is_ours = shard is not None and vars(shard).get("batch_sampler") is self
        return shard if is_ours and not shard.split_batches and self._world_size != 1 else None

    def _is_distributed(self) -> bool:
        divider = consumers.find_accelerate_divider()
        return divider is not None or self._consumer.is_divided or super()._is_distributed()

    def _is_consumed(self) -> bool:
        # Behind a wrapper, the deliveries that follow the last request cannot be counted.
        return self._consumer.is_wrapped and self._consumer.is_exhausted

    def _check_early_exit(self, latest: Pass, step: int) -> None:
        if not (self._consumer.is_exhausted or self._consumer.is_continuation):
            super()._check_early_exit(latest, step)

    def _reads_whole_buffers(self) -> bool:
        return False
