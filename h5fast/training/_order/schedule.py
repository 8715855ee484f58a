"""Which samples this rank takes at each step of each epoch, and how far it has come."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from h5fast._base.cache import get_cache
from h5fast._base.errors import warn
from h5fast._base.old_pickles import SCHEDULE_ATTRIBUTES, renamed
from h5fast._base.pickles import picklable
from h5fast._model.selection import Integers
from h5fast.training._indices import as_array, integer
from h5fast.training._order import state as _state
from h5fast.training._order.buffer_size import (
    UNRECORDED,
    BufferSize,
    choose_buffer_size,
    get_sample_bytes,
)
from h5fast.training._order.orders import EpochOrder, Order, Shuffle, samples_at
from h5fast.training._order.ranks import check_detected_world_size, resolve_ranks
from h5fast.training._order.shares import Pass, count_steps, whole
from h5fast.training._order.state import EpochProgress
from h5fast.training._order.weights import Weights, checked_weights
from h5fast.training._samples.footprint import LARGEST_BUFFER, MIB, Footprint

_WORST_AMPLIFICATION = 10
# A pass that is left after at most this many batches is a peek, such as Lightning's sanity check.
_MAX_PEEK_STEPS = 2
# This many peeks in a row are a loop that trains on `next(iter(loader))`.
_PEEK_LOOP_COUNT = 10


@picklable
class Schedule:
    """What `Loader` and `Sampler` have in common. Iterating gives each batch's indices.

    Each pass calls `begin` once, `advance` for each batch that it delivers, and `end`.
    """

    shuffle_buffer_bytes: int | None = None
    # That of the loaded state. A pickle that lacks this attribute has the order of states 1 to 3.
    _saved_buffer_size: BufferSize | None = UNRECORDED
    _torch_seed: int | None = None
    _peek_count = 0  # Peeks since the last longer pass or `set_epoch`.
    _is_open = False  # Whether the iterator of `_latest` can still deliver batches.
    # A pass that began while `_latest` was open, its step, and `_latest` at that moment. It may be
    # a peek from inside the loop, so it replaces `_latest` only when it has become longer.
    _nested: tuple[Pass, int, tuple[Pass, int]] | None = None
    _outer: Pass | None = None  # The pass that it has replaced, whose loop may go on.
    _weights: Weights | None = None
    epoch_size: int | None = None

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
        weights: Any = None,
        epoch_size: int | None = None,
    ) -> None:
        if shuffle not in (False, True, "chunks"):
            raise ValueError(f'shuffle must be True, False or "chunks", not {shuffle!r}')
        self.dataset = dataset
        self.batch_size = integer("batch_size", batch_size, 1)
        self.shuffle: Shuffle = "chunks" if shuffle == "chunks" else bool(shuffle)
        if weights is not None:
            if shuffle == "chunks":
                raise ValueError(
                    'weights draw each sample on its own, so they cannot go with shuffle="chunks"'
                )
            self.shuffle, self._weights = True, checked_weights(weights)
        if epoch_size is not None:
            self.epoch_size = integer("epoch_size", epoch_size, 1)
        if shuffle_buffer_bytes is not None:
            if shuffle != "chunks":
                raise ValueError(
                    f'shuffle_buffer_bytes needs shuffle="chunks", got shuffle={shuffle!r}'
                )
            self.shuffle_buffer_bytes = integer("shuffle_buffer_bytes", shuffle_buffer_bytes, 1)
        self._saved_buffer_size = None
        self.seed = None if seed is None else integer("seed", seed)
        self.drop_last = bool(drop_last)
        self._rank = None if rank is None else integer("rank", rank, 0)
        self._world_size = None if world_size is None else integer("world_size", world_size, 1)
        if rank is not None and world_size is not None:
            self.ranks()
        self.footprint = self._order_of(Footprint(dataset)).footprint
        if self.shuffle == "chunks":
            self.footprint.check_chunks()

        self.epoch = 0  # That of the next pass.
        self._epoch_was_set = False  # Since the latest pass began.
        self._loaded: EpochProgress | None = None
        self._latest: tuple[Pass, int] | None = None

        if self.shuffle is True:
            ratio = self.footprint.amplification(self.batch_size)
            if ratio > _WORST_AMPLIFICATION:
                setting, remedy = (
                    ("shuffle=True", 'shuffle="chunks" decodes each chunk about once an epoch')
                    if weights is None
                    else ("weights=", "Repack with smaller chunks, or keep the data with set_cache")
                )
                warn(
                    f"{setting} decodes about {ratio:.0f} times the bytes that it delivers, "
                    f"since each chunk holds many samples. {remedy}"
                )
        if self._sample_order.has_buffers and not self._reads_whole_buffers():
            buffer_bytes = self._get_buffer_size()[0] * get_sample_bytes(self.footprint)
            if buffer_bytes > max(get_cache(), LARGEST_BUFFER):
                warn(
                    f"the shuffle buffer of {buffer_bytes // MIB} MiB exceeds the cache, so each "
                    f"batch decodes its chunks again. Use a Loader on one Dataset, call set_cache "
                    f"(HDF5 only), or pass a smaller shuffle_buffer_bytes"
                )

    def ranks(self) -> tuple[int, int]:
        """This process's rank, and the world size."""
        return resolve_ranks(self._rank, self._world_size)

    def __len__(self) -> int:
        """The batches that each rank takes in a whole epoch, also after a resume."""
        # A loop may ask at every step, so a subset's indices are read only if their number is new.
        order = (
            self._sample_order
            if len(self.dataset) == self.footprint.size
            else self._present_order()
        )
        return count_steps(order.length, self.batch_size, self.ranks()[1], self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        current = self.begin()
        try:
            for step, indices in enumerate(self.batches(current, 0), 1):
                self.advance(current, step)
                yield indices.tolist()
        finally:
            self.end(current)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.epoch = integer("epoch", epoch, 0)
        self._epoch_was_set = True
        if self._latest is not None:
            latest, step = self._latest
            if latest.epoch != self.epoch or step == latest.steps:
                self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """The progress of all the ranks, up to the last batch handed out, in plain values."""
        if self._latest is None or self._latest[1] == self._latest[0].steps:
            self._follow_dataset()
        if self._loaded is None and self._latest is not None:
            latest, step = self._latest
            if self._nested and self._nested[2] == self._latest and self._nested[0] == latest:
                step = min(step, self._nested[1])  # Either of the two may be the peek.
            progress = get_progress(latest, step)
        else:
            progress = self._get_next_progress(parts=1)
        return _state.dump(progress, self._sample_order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed."""
        order = self._present_order()
        self._loaded = loaded = _state.load(state, order)
        self.footprint, self._latest = order.footprint, None
        self.seed, self._saved_buffer_size = loaded.seed, loaded.buffer_size
        # After a finished epoch comes the next. If `set_epoch` goes back, nothing is left to read.
        self.epoch = loaded.epoch if loaded.unread else loaded.epoch + 1
        self._epoch_was_set = True

    def begin(self) -> Pass:
        """Start a pass. Call this at the first `next()`: trainers set the epoch after `iter()`."""
        self._follow_dataset()
        rank, world_size = self.ranks()
        if self._world_size is None:
            check_detected_world_size(world_size)
        latest = None if self._epoch_was_set else self._latest
        is_nested = latest is not None and self._is_open and self._is_under_way(*latest)
        if latest is None:
            self._peek_count, progress = 0, self._get_next_progress(world_size)
        else:
            progress = self._choose_progress(*latest, world_size, is_nested)
        seed, epoch, parts, unread, buffer_size = progress
        current = Pass(
            seed,
            epoch,
            parts,
            unread,
            rank,
            world_size,
            self.batch_size,
            self.drop_last,
            buffer_size,
        )
        # The ranks may be unable to share what is left. Say so before the state is spent.
        try:
            _ = current.steps
        except ValueError as error:
            if current.length == self._sample_order.length:
                raise
            raise ValueError(
                f"the state leaves {current.length} of epoch {self.epoch}'s samples, and {error}, "
                f"or skip them with set_epoch({self.epoch + 1})"
            ) from None
        if latest is not None and is_nested:
            self._nested = current, 0, latest
            return current
        if self.seed is None and not self._is_distributed():
            self._torch_seed = seed
        self._loaded, self._nested, self._outer = None, None, current
        self._epoch_was_set = False
        self.advance(current, 0)
        return current

    def advance(self, current: Pass, step: int) -> None:
        """Count a batch. Call this before yielding it: trainers never ask past the last one."""
        if self._nested is not None and current is self._nested[0]:
            if not self._advance_nested(current, step, self._nested[2]):
                return
        elif current is not self._outer and (
            self._latest is None or current is not self._latest[0]
        ):
            return
        self._latest, self._is_open = (current, step), True
        if step > _MAX_PEEK_STEPS:
            self._peek_count = 0
        if not self._epoch_was_set:
            self.epoch = current.epoch + (step == current.steps)

    def end(self, current: Pass) -> None:
        """Record that the iterator of `current` is closed."""
        if self._latest is not None and current is self._latest[0]:
            self._is_open = False

    def following(self, current: Pass) -> Pass:
        """The pass that comes next unless the user steps in."""
        return replace(
            current,
            epoch=current.epoch + 1,
            parts=current.world_size,
            unread=whole(self._sample_order.length),
            buffer_size=self._get_buffer_size(),
        )

    def order(self, current: Pass) -> EpochOrder:
        return self._sample_order.of_epoch(current)

    def batches(self, current: Pass, first_step: int) -> Iterator[Integers]:
        order = self.order(current)
        for step in range(first_step, current.steps):
            offsets = current.offset(step), current.offset(step + 1)
            yield as_array(samples_at(order, current.share, *offsets))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(renamed(state, SCHEDULE_ATTRIBUTES))

    @property
    def _sample_order(self) -> Order:
        return self._order_of(self.footprint)

    def _order_of(self, footprint: Footprint) -> Order:
        return Order(footprint, self.shuffle, self._weights, self.epoch_size).checked()

    def _resumed(self) -> EpochProgress | None:
        """The loaded state, unless `set_epoch` has left its epoch."""
        return self._loaded if self._loaded and self._loaded.epoch == self.epoch else None

    def _get_next_progress(self, parts: int) -> EpochProgress:
        """Return where the next pass starts, if `parts` ranks begin its epoch."""
        unread = whole(self._sample_order.length)
        if (resumed := self._resumed()) and resumed.unread != unread:
            return resumed
        return self._get_whole_epoch(self.epoch, parts)

    def _get_whole_epoch(self, epoch: int, parts: int) -> EpochProgress:
        unread = whole(self._sample_order.length)
        return EpochProgress(self._get_seed(epoch), epoch, parts, unread, self._get_buffer_size())

    def _get_seed(self, epoch: int) -> int:
        if self.seed is not None:
            return self.seed
        # The ranks' torch seeds may differ, and comparing them would need a collective.
        if "torch" not in sys.modules or self._is_distributed():
            return 0
        # Later epochs keep the seed of the first, since `epoch_size` continues one order.
        if self._torch_seed is not None and epoch:
            return self._torch_seed
        return int(sys.modules["torch"].initial_seed())

    def _get_buffer_size(self) -> BufferSize:
        if not self._sample_order.has_buffers:
            return UNRECORDED
        if self._saved_buffer_size is not None and self.shuffle_buffer_bytes is None:
            return self._saved_buffer_size
        return choose_buffer_size(self.footprint, self.shuffle_buffer_bytes)

    def _is_distributed(self) -> bool:
        """Return whether other processes must compute the same order."""
        return self.ranks()[1] > 1

    def _reads_whole_buffers(self) -> bool:
        return self.footprint.has_fields

    def _present_order(self) -> Order:
        return self._order_of(self.footprint.updated(self.dataset))

    def _follow_dataset(self) -> None:
        """A position among other samples means nothing, so their epoch starts at its beginning."""
        footprint = self._present_order().footprint
        if footprint is self.footprint:
            return
        if (resumed := self._resumed()) and resumed.unread != whole(self._sample_order.length):
            warn(
                f"the samples have changed since load_state_dict, so epoch {self.epoch} starts "
                f"from its beginning"
            )
        if self._latest is not None and not self._epoch_was_set:
            self.epoch = self._choose_progress(*self._latest, 1, self._is_open).epoch
        self.footprint, self._loaded, self._latest = footprint, None, None
        if self._saved_buffer_size != UNRECORDED:
            self._saved_buffer_size = None

    def _is_under_way(self, latest: Pass, step: int) -> bool:
        return (step > 0 or self._is_consumed()) and step < latest.steps

    def _is_consumed(self) -> bool:
        """Return whether the latest pass counts as finished, whatever its step."""
        return False

    def _choose_progress(self, latest: Pass, step: int, parts: int, is_open: bool) -> EpochProgress:
        """Return where the pass starts that follows one which has delivered `step` batches."""
        if step == latest.steps or self._is_consumed():
            self._peek_count = 0
            return self._get_whole_epoch(latest.epoch + 1, parts)
        is_peek = step <= _MAX_PEEK_STEPS
        if not (is_peek or is_open):
            self._check_early_exit(latest, step)
        self._peek_count += bool(step) and (is_peek or is_open)
        if self._is_distributed():
            if self._peek_count == _PEEK_LOOP_COUNT and (self.shuffle or self.epoch_size):
                warn(
                    f"{_PEEK_LOOP_COUNT} passes in a row took the same first batches. With several "
                    f"ranks, keep one iterator, or call set_epoch before each pass"
                )
        elif step and self._peek_count > 1:
            last_epoch = max(latest.epoch, self._nested[0].epoch if self._nested else 0)
            return self._get_whole_epoch(last_epoch + 1, parts)
        if is_peek and latest.length != self._sample_order.length:
            return get_progress(latest, 0)  # A resumed pass keeps its position.
        return self._get_whole_epoch(latest.epoch + (not is_peek), parts)

    def _advance_nested(self, current: Pass, step: int, outer: tuple[Pass, int]) -> bool:
        """Return whether `current` replaces `outer`, whose loop has then been left."""
        if step <= _MAX_PEEK_STEPS and step < current.steps:
            self._nested = current, step, outer
            return False
        if self._latest in (None, outer):
            if outer[1] > _MAX_PEEK_STEPS:
                self._check_early_exit(*outer)
            self._nested, self._outer = None, outer[0]
            return True
        if self.shuffle and current == outer[0]:
            raise RuntimeError(
                "two iterators of one loader that start together deliver the same order: create "
                "a second loader with another seed"
            )
        return False

    def _check_early_exit(self, latest: Pass, step: int) -> None:
        """Raise if `latest` was left early, which the other ranks may not have done."""
        if (self.shuffle or self.epoch_size) and self._is_distributed():
            raise RuntimeError(
                f"the last pass was left after {step} of {latest.steps} batches, so the ranks "
                f"could disagree on the next epoch: call set_epoch(n) on every rank before each "
                f"pass, or keep one iterator"
            )


def get_progress(current: Pass, step: int) -> EpochProgress:
    unread = current.unread_after(step)
    return EpochProgress(current.seed, current.epoch, current.parts, unread, current.buffer_size)
