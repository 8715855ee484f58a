"""Which sample stands at each position of an epoch."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from h5fast._base.lru import Lru
from h5fast._model.rows import bounds_of, divide_range
from h5fast._model.selection import Integers, positions_of
from h5fast.training._indices import Indices, as_array
from h5fast.training._order.buffer_size import apply_buffer_size
from h5fast.training._order.mixing import Permutation, derive_key, shuffled
from h5fast.training._order.shares import Pass, Spans, cut, total
from h5fast.training._order.weights import WeightedDraws, Weights
from h5fast.training._samples.footprint import Footprint, Groups

type Shuffle = bool | Literal["chunks"]


class Order(NamedTuple):
    """How the epochs draw their samples.

    Ranks, steps and saved states count positions up to `length`, and never the samples, so an
    epoch need not be a permutation of them.
    """

    footprint: Footprint
    shuffle: Shuffle
    weights: Weights | None = None
    epoch_size: int | None = None

    @property
    def length(self) -> int:
        """The positions in one epoch, over all the ranks."""
        return self.epoch_size or self.footprint.size

    @property
    def has_buffers(self) -> bool:
        return self.shuffle == "chunks" and self.footprint.groups is not None

    def checked(self) -> Order:
        """Raises unless the settings fit the samples, whose number can change between passes."""
        size = self.footprint.size
        if self.weights is not None and len(self.weights.ends) != size:
            raise ValueError(f"there are {len(self.weights.ends)} weights for {size} samples")
        if self.epoch_size and not size:
            raise ValueError(f"epoch_size={self.epoch_size} cannot be drawn from an empty dataset")
        return self

    def of_epoch(self, current: Pass) -> EpochOrder:
        if self.weights is not None:
            return WeightedDraws(self.weights, derive_key(current.seed, current.epoch))
        return (BufferedLaps if self.has_buffers else Laps)(self, current)


class EpochOrder(Protocol):
    def take(self, start: int, stop: int) -> Indices:
        """The samples at these positions."""

    def boundary(self, position: int) -> int:
        """The first position from here on at which a job can end without splitting a chunk."""


def _next_of(bounds: Integers, position: int) -> int:
    return int(bounds[bounds.searchsorted(position)])


class Laps:
    """One epoch's stretch of an endless sequence of laps, each of which has every sample once.

    Without `epoch_size`, an epoch is one lap.
    """

    def __init__(self, order: Order, current: Pass) -> None:
        self._order, self._current = order, current
        self._size = max(order.footprint.size, 1)
        self._first = current.epoch * order.length
        # Two, since a batch may straddle them.
        self._latest: Lru[EpochOrder] = Lru(2)

    def take(self, start: int, stop: int) -> Indices:
        return _join([lap.take(low, high) for lap, _, low, high in self._laps(start, stop)])

    def boundary(self, position: int) -> int:
        lap, origin, _, high = next(self._laps(position - 1, position))
        return origin + lap.boundary(high)

    def _laps(self, start: int, stop: int) -> Iterator[tuple[Any, int, int, int]]:
        """Each lap among these positions, the position where it begins, and which of its own."""
        while start < stop:
            number, low = divmod(self._first + start, self._size)
            origin = start - low
            if (lap := self._latest.get(number)) is None:
                lap = self._lap(derive_key(self._current.seed, number), origin)
                self._latest.put(number, lap)
            yield lap, origin, low, min(stop - origin, self._size)
            start = origin + self._size

    def _lap(self, key: int, origin: int) -> EpochOrder:
        if self._order.shuffle:
            return FullShuffle(self._size, key)
        return Sequential(self._order.footprint.groups)


class BufferedLaps(Laps):
    """Laps of `ChunkShuffle`. No buffer spans two ranks' shares, two epochs or two laps."""

    def buffers(self, start: int, stop: int) -> Iterator[tuple[ShuffleBuffer, slice]]:
        """Each buffer that holds some of these positions, and which of its own they are."""
        for lap, origin, low, high in self._laps(start, stop):
            for buffer, part in lap.buffers(low, high):
                yield buffer._replace(start=origin + buffer.start), part

    def _lap(self, key: int, origin: int) -> EpochOrder:
        length, parts = self._order.length, self._current.parts
        groups = self._order.footprint.groups
        assert groups is not None
        cuts = [min(max(n * length // parts - origin, 0), self._size) for n in range(parts + 1)]
        share = min(length // parts, self._size)
        return ChunkShuffle(apply_buffer_size(groups, self._current.buffer_size, share), key, cuts)


class Sequential:
    def __init__(self, groups: Groups | None) -> None:
        self._bounds = groups.bounds if groups is not None and groups.by_row is None else None

    def take(self, start: int, stop: int) -> Indices:
        return range(start, stop)

    def boundary(self, position: int) -> int:
        return position if self._bounds is None else _next_of(self._bounds, position)


class FullShuffle(Permutation):
    def boundary(self, position: int) -> int:
        return position


class ShuffleBuffer(NamedTuple):
    """Runs of consecutive samples, and the order in which they stand from position `start`."""

    start: int
    firsts: Integers
    counts: Integers
    permutation: Integers
    samples: Integers


class ChunkShuffle:
    """Shuffles the groups, cuts that sequence into buffers, and shuffles within each buffer.

    The sequence is first cut at `part_bounds`, into a part for each rank. No buffer spans two
    parts, so two ranks have at most one group in common.
    """

    def __init__(self, groups: Groups, key: int, part_bounds: list[int]) -> None:
        self._by_row = groups.by_row
        self._key = key
        sequence = shuffled(len(groups.bounds) - 1, key)
        self._first_samples = groups.bounds[sequence]
        self._group_bounds = bounds_of(np.diff(groups.bounds)[sequence])

        buffer = groups.buffer_samples
        wanted = [
            np.arange(start + buffer, stop - buffer // 2, buffer, dtype=np.int64)
            for start, stop in pairwise(part_bounds)
        ]
        between_groups = self._group_bounds[self._group_bounds.searchsorted(np.concatenate(wanted))]
        self._buffer_bounds = np.union1d(between_groups, [0, *part_bounds])
        # Two, since a batch may straddle them.
        self._latest: Lru[ShuffleBuffer] = Lru(2)

    def take(self, start: int, stop: int) -> Indices:
        return _join([buffer.samples[part] for buffer, part in self.buffers(start, stop)])

    def boundary(self, position: int) -> int:
        return _next_of(self._buffer_bounds, position)

    def buffers(self, start: int, stop: int) -> Iterator[tuple[ShuffleBuffer, slice]]:
        for number, own, _ in divide_range(self._buffer_bounds, range(start, stop)):
            if (buffer := self._latest.get(number)) is None:
                buffer = self._fill_buffer(*self._buffer_bounds[number : number + 2].tolist())
                self._latest.put(number, buffer)
            yield buffer, slice(own.start, own.stop)

    def _fill_buffer(self, start: int, stop: int) -> ShuffleBuffer:
        first = self._group_bounds.searchsorted(start, "right") - 1
        last = self._group_bounds.searchsorted(stop)
        bounds = self._group_bounds[first : last + 1]
        clipped = bounds.clip(start, stop)
        firsts = self._first_samples[first:last] + (clipped - bounds)[:-1]
        counts = np.diff(clipped)
        permutation = shuffled(stop - start, derive_key(self._key, start))
        samples = positions_of(firsts, counts).take(permutation)
        if self._by_row is not None:
            samples = self._by_row[samples]
        return ShuffleBuffer(start, firsts, counts, permutation, samples)


def _join(runs: list[Indices]) -> Indices:
    return runs[0] if len(runs) == 1 else np.concatenate(list(map(as_array, runs)))


def samples_at(order: EpochOrder, share: Spans, start: int, stop: int) -> Indices:
    """The samples from one offset in a rank's share to a later one."""
    return _join([order.take(low, high) for low, high in cut(share, start, stop)])


def boundary_at(order: EpochOrder, share: Spans, offset: int) -> int:
    """`EpochOrder.boundary`, for a positive offset in a rank's share."""
    last, end_of_span = cut(share, offset - 1, total(share))[0]
    return offset + min(order.boundary(last + 1), end_of_span) - (last + 1)
