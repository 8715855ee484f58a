"""Whether a read would gain, judged by a rough model of h5py's time.

h5py caches chunks for each open dataset, and a read that this cache may serve is taken to cost it
nothing. Our own cache is shared by all datasets, so it could lose such a read by far.
"""

import math
from typing import Any, NamedTuple

import h5py
from h5py import h5d, h5g, h5z

from h5fast import _core
from h5fast._base.lru import remember
from h5fast._hdf5.filters import pipeline

TOO_SMALL = "too small to gain"
UNCOMPRESSED = "not compressed, so there is nothing to gain"


class Thresholds(NamedTuple):
    dataset_bytes: int  # a smaller dataset is not looked at
    read_cost: float  # a cheaper read stays with h5py
    payback: float  # a dataset is indexed once h5py would have spent so many times as long


thresholds = Thresholds(256 * 2**10, 100, 6)

# All costs are in microseconds, and lean low.
_CALL_COST = 4
_CHUNK_COST = 4
_LISTED_COST = 1
_STRING_COST, _SEQUENCE_COST = 0.3, 1.5
_SLOW_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_LZF}
_SLOW_BYTE_COST, _FAST_BYTE_COST = 1 / 500, 1 / 2000
_DESCRIBE_COST, _WALK_COST = 500, 0.25

_OBJECT_BYTES = 512  # a guess at what a variable-length value holds
# h5py reads larger raw chunks at the speed of the storage.
_SMALL_CHUNK_BYTES = 64 * 2**10
# A read that wants less of what it decodes is likely to be one of several on the same chunks.
_LEAST_SHARE = 1 / 3
MOST_REMEMBERED = 4096

Place = tuple[Any, Any]  # HDF5's numbers for an open file, and for an object in it


class Traits:
    """What the cost of reading a dataset depends on."""

    def __init__(self, dataset: h5d.DatasetID, place: Place, shape: tuple[int, ...]) -> None:
        self.place = place
        dtype = dataset.dtype
        sides, filters = shape, set()
        if dataset.get_offset() is None:
            properties = dataset.get_create_plist()
            if properties.get_layout() == h5d.CHUNKED:
                sides, filters = properties.get_chunk(), set(dict(pipeline(properties)))
        self.is_readable = all(map(h5z.filter_avail, filters))
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.rows_decoded_together = sides[0] if filters else 1
        axes = list(zip(shape, sides, strict=True))
        chunks = math.prod(-(-length // side) for length, side in axes)
        self.index_cost = thresholds.payback * (_DESCRIBE_COST + chunks * _WALK_COST)

        chunk_items = math.prod(sides)
        chunk_bytes = chunk_items * dtype.itemsize
        item_cost = chunk_cost = 0.0
        if dtype.kind == "O":
            item_cost = _STRING_COST if h5py.check_string_dtype(dtype) else _SEQUENCE_COST
        if filters:
            byte_cost = _SLOW_BYTE_COST if filters & _SLOW_FILTERS else _FAST_BYTE_COST
            chunk_cost = _CHUNK_COST + chunk_bytes * byte_cost
        elif chunk_bytes <= _SMALL_CHUNK_BYTES:
            chunk_cost = _CHUNK_COST
        self.reason = TOO_SMALL if chunk_cost or item_cost else UNCOMPRESSED
        self._costs = axes, item_cost, _LISTED_COST, chunk_cost
        self._chunks, self._chunk_items = chunks, chunk_items
        self._decoded_chunk_bytes = chunk_bytes if filters else 0
        # The costs while h5py's cache is empty, once it is in use, and once it holds everything.
        self.cold = self.warm = self.hot = self._cost_model(0, 0)
        self.cached_bytes = 0  # of the dataset, if that cache can hold all of it

    def allow_for_cache(self, dataset: h5d.DatasetID) -> None:
        """Asking for its size would slow the reads of programs that open a file for each."""
        if self.warm is self.cold and (chunk_bytes := self._decoded_chunk_bytes):
            cached = dataset.get_access_plist().get_chunk_cache()[1] // chunk_bytes
            self.cached_bytes = self._chunks * chunk_bytes if self._chunks <= cached else 0
            self.hot = self._cost_model(cached, math.inf)
            self.warm = self._cost_model(cached, _LEAST_SHARE)

    def _cost_model(self, cached_chunks: int, share: float) -> _core.ReadCost:
        few_items = share * self._chunk_items
        return _core.ReadCost(*self._costs, cached_chunks, few_items, thresholds.read_cost)


class Gauge:
    """Judges the reads of one `h5py.Dataset` object, which carries it."""

    __slots__ = ("_decoded", "costs", "index", "reason", "traits")

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.costs = traits.cold
        self.reason = traits.reason  # why a read has no cost
        self.index: Any = None  # a short cut to what indexes.py keeps
        self._decoded = 0

    def cost_by_rows(self, start: int, stop: int) -> float | None:
        cost = (self.costs[start:stop] or 0) + (stop - start) * _CALL_COST
        return cost if cost >= thresholds.read_cost else None

    def start_read(self, dataset: h5d.DatasetID) -> int:
        if self.costs is self.traits.cold:
            self.traits.allow_for_cache(dataset)
            self.costs = self.traits.warm
        return self.traits.cached_bytes and _core.counters()["bytes_decoded"]

    def end_read(self, start: int) -> None:
        """A dataset that h5py's cache would hold goes back to h5py if ours keeps losing it."""
        if size := self.traits.cached_bytes:
            self._decoded += _core.counters()["bytes_decoded"] - start
            if self._decoded > 2 * size:
                self.costs = self.traits.hot

    def __del__(self) -> None:
        if self.index is not None:
            self.index.close()


# Many programs look a dataset up again for each read.
remembered: dict[Place, Traits] = {}


def gauge_of(dataset: h5py.Dataset) -> Gauge | str:
    """A new gauge, or the reason why no read of this dataset can gain."""
    # Each of HDF5's objects costs a tenth of a small first read, so h5py is spared this one.
    space = dataset.id.get_space()
    vars(dataset)["_extent_type"] = space.get_simple_extent_type()
    item_bytes = 8
    if not dataset._fast_read_ok:
        item_bytes = _OBJECT_BYTES if dataset.id.dtype.kind == "O" else dataset.id.dtype.itemsize
    size = space.get_simple_extent_npoints() * item_bytes
    if size <= thresholds.dataset_bytes or not space.shape:
        return TOO_SMALL
    status = h5g.get_objinfo(dataset.id)
    place = status.fileno, status.objno
    traits = remembered.get(place)
    if traits is None:
        traits = Traits(dataset.id, place, space.shape)
        remember(remembered, place, traits, MOST_REMEMBERED)
    return Gauge(traits) if traits.is_readable else "h5py lacks one of its filters"
