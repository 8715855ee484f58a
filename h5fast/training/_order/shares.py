"""How the ranks divide an epoch. Pure arithmetic on positions in the epoch's order."""

from dataclasses import dataclass
from functools import cached_property

from h5fast._base.pickles import picklable
from h5fast.training._order.buffer_size import UNRECORDED, BufferSize

type Spans = tuple[tuple[int, int], ...]


def whole(size: int) -> Spans:
    return ((0, size),) if size else ()


def total(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def cut(spans: Spans, start: int, stop: int) -> Spans:
    """The positions from the `start`-th to the `stop`-th of `spans` laid end to end."""
    kept = []
    for low, high in spans:
        if stop <= 0:
            break
        first, last = low + max(start, 0), min(low + stop, high)
        if first < last:
            kept.append((first, last))
        start -= high - low
        stop -= high - low
    return tuple(kept)


def count_steps(samples: int, batch_size: int, world_size: int, drop_last: bool) -> int:
    if drop_last:
        return samples // (batch_size * world_size)
    steps = -(-samples // (batch_size * world_size))
    if samples < steps * world_size:
        raise ValueError(
            f"{samples} samples in batches of up to {batch_size} cannot give each of {world_size} "
            f"ranks the same number of batches without repeating a sample: pass drop_last=True"
        )
    return steps


@picklable
@dataclass(frozen=True)
class Pass:
    """One rank's way through what is unread of an epoch.

    The ranks take equal, contiguous shares of `unread`. An *offset* counts samples from the start
    of this rank's share.
    """

    seed: int
    epoch: int
    parts: int  # The number of ranks that began the epoch.
    unread: Spans
    rank: int
    world_size: int
    batch_size: int
    drop_last: bool
    buffer_size: BufferSize = UNRECORDED

    @cached_property
    def length(self) -> int:
        """The positions that are unread, over all the ranks."""
        return total(self.unread)

    @cached_property
    def steps(self) -> int:
        return count_steps(self.length, self.batch_size, self.world_size, self.drop_last)

    @cached_property
    def share(self) -> Spans:
        first = self._share_start(self.rank)
        return cut(self.unread, first, first + self.offset(self.steps))

    def offset(self, step: int) -> int:
        """How many samples this rank has taken after `step` batches."""
        if step < self.steps - 1:
            return step * self.batch_size
        return self._taken(self.rank, step)

    def steps_within(self, offset: int) -> int:
        """How many batches are complete once `offset` samples are read."""
        step = min(offset // self.batch_size, self.steps)
        while step < self.steps and self.offset(step + 1) <= offset:
            step += 1
        return step

    def unread_after(self, step: int) -> Spans:
        """What is left to all the ranks together. Every rank gives the same answer."""
        if step == self.steps:
            return ()
        left: list[tuple[int, int]] = []
        for rank in range(self.world_size):
            first = self._share_start(rank) + self._taken(rank, step)
            for start, stop in cut(self.unread, first, self._share_start(rank + 1)):
                if left and left[-1][1] == start:
                    start = left.pop()[0]
                left.append((start, stop))
        return tuple(left)

    def _share_start(self, rank: int) -> int:
        return rank * self.length // self.world_size

    def _taken(self, rank: int, step: int) -> int:
        # A rank whose last batch would be empty holds one sample back for it.
        size = self._share_start(rank + 1) - self._share_start(rank)
        return min(step * self.batch_size, size - (self.steps - step))
