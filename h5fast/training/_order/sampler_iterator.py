"""One pass of a `Sampler`, which counts the batches that reach the training loop.

A `DataLoader` with workers requests `lookahead` batches when it starts. It then makes one request
for each batch that it delivers, also once the sampler is exhausted. So the number of delivered
batches is the number of requests less `lookahead`.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Self

from h5fast.training._indices import as_array
from h5fast.training._order import accelerate_gather, consumers
from h5fast.training._order import state as _state
from h5fast.training._order.orders import EpochOrder, samples_at
from h5fast.training._order.schedule import get_progress
from h5fast.training._order.shares import Pass


@dataclasses.dataclass
class Consumer:
    """How the caller of one pass requests and delivers batches."""

    lookahead: int = 0
    is_in_order: bool = True
    is_divided: bool = False  # Whether accelerate divides the batches among several processes.
    is_wrapped: bool = False  # Whether requests stop at the first `StopIteration`.
    # Whether a wrapper repeats the sampler, so that batches of the last pass are still under way.
    is_continuation: bool = False
    is_exhausted: bool = False  # Whether it has requested every batch.
    accelerate_loader: Any = None
    accelerate_iteration: int = 0

    @classmethod
    def from_stack(cls, is_sharded: bool) -> Self:
        """`is_sharded` is whether accelerate passes each of our batches to this rank's loop."""
        consumer, divider = cls(), consumers.find_accelerate_divider()
        consumer.is_divided = divider is not None
        if (iterator := consumers.find_worker_iterator()) is not None:
            consumer.lookahead = iterator._num_workers * iterator._prefetch_factor
            consumer.is_in_order = iterator._in_order
            consumer.is_wrapped = divider is None and consumers.is_wrapped_by_generator()
            consumer.is_continuation = not consumers.is_loader_starting()
        if (loader := consumers.find_accelerate_loader()) is not None:
            consumer.accelerate_loader, consumer.accelerate_iteration = loader, loader.iteration
            # accelerate is one step ahead, and its step may take a batch for each process.
            if divider is None or is_sharded or divider.split_batches:
                consumer.lookahead += 1
            elif divider is loader:
                consumer.lookahead += loader.state.num_processes
            else:
                consumer.lookahead = (consumer.lookahead + 1) * divider.num_processes
        return consumer


class SamplerIterator(Iterator[list[int]]):
    """The pass begins at the first `next()`, since trainers set the epoch after `iter()`."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._pass: Pass | None = None
        self._finished_state: Mapping[str, Any] = {}  # A loaded state that leaves no batch.
        self._request_count = self._delivered_count = 0
        self._has_ragged_steps = False
        self._queue: deque[list[Any]] = deque()

    def __next__(self) -> list[int]:
        if self._queue:
            return self._queue.popleft()
        if self._finished_state:
            raise StopIteration
        current = self._pass or self._begin()
        consumer, shard = self._consumer, self._shard
        # No generator is kept, since an interrupt would end it.
        step, indices = self._request_count, None
        if step < current.steps:
            offsets = current.offset(step), current.offset(step + 1)
            indices = as_array(samples_at(self._order, current.share, *offsets))
        # accelerate's dividers probe for the end before they deliver their last batch.
        self._request_count += indices is not None or not consumer.is_divided
        consumer.is_exhausted = self._request_count >= current.steps
        delivered_count = min(max(self._request_count - consumer.lookahead, 0), current.steps)
        if delivered_count != self._delivered_count:
            self._delivered_count = delivered_count
            self._sampler.advance(current, delivered_count)
        if indices is None:
            raise StopIteration
        if shard is None:
            return indices.tolist()
        if self._request_count >= current.steps - 1 and self._has_ragged_steps:
            accelerate_gather.allow_ragged_batches(consumer.accelerate_loader)
        # The shard takes every n-th batch, and looks only at the length of the others.
        self._queue += [[None] * current.batch_size] * shard.num_processes
        self._queue[shard.process_index] = indices.tolist()
        return self._queue.popleft()

    def _begin(self) -> Pass:
        current: Pass = self._sampler.begin()
        self._order: EpochOrder = self._sampler.order(current)
        self._consumer: Consumer = self._sampler._consumer
        self._shard = self._sampler._find_shard()
        if self._shard is not None:
            # Our ranks take equal numbers of steps already, and its padding would repeat samples.
            self._shard.even_batches = False
        if (loader := self._consumer.accelerate_loader) is not None:
            # `gather_for_metrics` keeps `remainder` rows of the last step, or all if it is 0.
            # accelerate derives it from `len(dataset)`, as if it had padded that step. Its
            # dispatching loader sets it again.
            divider = consumers.find_accelerate_divider()
            is_padded = not current.drop_last and divider not in (None, loader, self._shard)
            loader.remainder = current.length % loader.total_batch_size if is_padded else 0
            accelerate_gather.allow_ragged_batches(loader, False)
            self._has_ragged_steps = not current.drop_last and bool(
                current.length % current.world_size
            )
        self._pass = current
        return current

    def state_dict(self) -> Mapping[str, Any]:
        """For torchdata, which stores this with each requested batch until it delivers that."""
        if self._pass is None:
            return self._finished_state
        progress = get_progress(self._pass, min(self._request_count, self._pass.steps))
        return _state.dump(progress, self._sampler._sample_order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved pass. Unlike a sampler, an iterator does not go on to the next."""
        if state:
            self._sampler.load_state_dict(state)
            self._finished_state = {} if state["unread"] else state

    def __del__(self) -> None:
        if self._pass is not None:
            self._sampler.end(self._pass)
