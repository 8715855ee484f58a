"""The store for a dataset whose chunks have not been listed yet."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from h5py import h5i
from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.errors import NotNativeError, UnverifiedFileError
from h5fast._engine.work import Work
from h5fast._hdf5 import chunks
from h5fast._hdf5.files import may_change, reopened
from h5fast._hdf5.kept import kept_already
from h5fast._model.description import CHUNK, Description
from h5fast._model.index import Index, index_of
from h5fast._model.selection import Axis
from h5fast._storage import outside_lock
from h5fast._storage.urls import Url
from h5fast._stores.base import Element, Store
from h5fast._stores.native import NativeStore
from h5fast._stores.revalidate import revalidate_description
from h5fast._stores.through_h5py import H5pyStore

# Rough costs, in microseconds.
_OPEN_COST = 300
_FETCH_COST = 30
_WALK_COST = 0.25
_MOST_FETCHED_BYTES = 32 * 2**20
# A walk of fewer chunks takes about a millisecond.
_LONG_WALK = 10_000
# In a remote file, each leaf of the index that a look-up meets is a request, and a walk makes
# those side by side. So a walk takes as long as a few look-ups, and one more for so many leaves.
_CHUNKS_A_LEAF, _FEW_LEAVES, _LEAVES_AT_ONCE = 64, 4, 64
_MOST_LOCATED = 1024


class LazyStore(Store):
    """A dataset of many chunks, whose index is walked once reads would have paid for that.

    Until then h5py looks up the few chunks of each read, and the native core decodes them.
    """

    _has_handle = True

    def __init__(self, description: Description, opened_ns: int = 0) -> None:
        super().__init__(description)
        self._walked: Store | None = None
        self._credit = description.chunk_count * _WALK_COST
        if self._is_remote:
            self._credit = _FEW_LEAVES + description.chunk_count / _CHUNKS_A_LEAF / _LEAVES_AT_ONCE
        self._opened_ns = opened_ns or time.time_ns()

    @property
    def _is_remote(self) -> bool:
        return isinstance(self.description.file.path, Url)

    def walked(self, watch: chunks.WalkWatcher | None = None) -> Store:
        if self._walked is None:
            # Nodes that HDF5 has cached would not be seen, and their children not fetched ahead.
            if self._is_remote and (kept := kept_already(self.description.origin)):
                kept.close()
            self.description = revalidate_description(self.description)
            with reopened(self.description) as dataset:
                # Another thread may have walked it while this one waited for h5py.
                if self._walked is not None:
                    return self._walked
                if may_change(h5i.get_file_id(dataset.id)):
                    return H5pyStore(self.description)
                description = chunks.walked(dataset, self.description, watch)
            self._walked = direct_store(description, self._opened_ns)
            if not self._has_handle:
                set_opening(self._walked, 0)
            self.plain_reader = self._walked.plain_reader
        return self._walked

    def for_one_read(self, axes: Sequence[Axis]) -> Store:
        if self._walked:
            return self
        self.description = revalidate_description(self.description)
        if store := self._fetched(axes):
            return store
        return _Walking(self) if self.description.chunk_count >= _LONG_WALK else self.walked()

    def _fetched(self, axes: Sequence[Axis]) -> Store | None:
        sides = self.description.layout.chunks
        assert sides
        count = math.prod(map(_most_chunks, axes, sides))
        if self._is_remote:
            return self._located(axes, count)
        self._credit -= _OPEN_COST + count * _FETCH_COST
        if self._credit < 0 or count * math.prod(sides) * self.dtype.itemsize > _MOST_FETCHED_BYTES:
            return None
        numbers = index_of([self.description]).core.chunks_touched(axes)
        with reopened(self.description) as dataset:
            if may_change(h5i.get_file_id(dataset.id)):
                return None
            found = chunks.fetch(dataset, self.description, numbers)
        if found is None:
            return None
        return NativeStore(dataclasses.replace(self.description, chunk_table=found[0]), found[1])

    def _located(self, axes: Sequence[Axis], count: int) -> Store | None:
        description = self.description
        if count > min(_MOST_LOCATED, description.chunk_count // 4):
            return None
        numbers = index_of([description]).core.chunks_touched(axes)
        self._credit -= len(np.unique(numbers // _CHUNKS_A_LEAF))

        def look_up() -> NDArray[Any] | None:
            with reopened(description) as dataset:
                return chunks.located(dataset, description, numbers)

        table = outside_lock(description.file.path, look_up) if self._credit >= 0 else None
        return None if table is None else NativeStore(description.replace(chunk_table=table))

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        store = self.walked()
        store.plan(work, axes, out, element)
        if store is self._walked:
            self.plain_reader = store.plain_reader  # revalidation replaces it

    def reason(self) -> str | None:
        return self.walked().reason()

    def index(self) -> Index | None:
        return self.walked().index()

    def close(self) -> None:
        if self._walked:
            self._walked.close()

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"plain_reader": None}
        state.pop("_opened_ns", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        reader = getattr(state["_walked"], "plain_reader", None)
        super().__setstate__(state | {"plain_reader": reader, "_opened_ns": time.time_ns()})


class _Walking(Store):
    """Serves one read of a lazy store, decoding the first chunks while HDF5 lists the rest."""

    def __init__(self, lazy: LazyStore) -> None:
        super().__init__(lazy.description)
        self._lazy = lazy

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        work.defer_threaded(lambda threads: self._read(axes, out, element, threads))

    def _read(
        self, axes: Sequence[Axis], out: NDArray[Any], element: Element, threads: int
    ) -> None:
        with contextlib.ExitStack() as stack:
            started: list[tuple[_core.ChunkList, _core.Job]] = []

            def start(found: _core.ChunkList) -> None:
                table = np.frombuffer(found.room(), CHUNK)
                if len(table) == self.description.chunk_count:
                    early = NativeStore(dataclasses.replace(self.description, chunk_table=table))
                    stack.callback(early.close)
                    job = found.read_as_listed(
                        element.request(early.core_index, axes, out), threads
                    )
                    stack.callback(job.cancel)
                    started.append((found, job))

            store = self._lazy.walked(start)
            for found, job in started:
                if found.reader_has_all and isinstance(store, NativeStore):
                    with contextlib.suppress(NotNativeError, UnverifiedFileError):
                        return job.wait()
        # With a gap in the index, a walk that ended badly or a chunk for h5py, it starts again.
        work = Work()
        store.plan(work, axes, out, element)
        return work.run(threads)

    def reason(self) -> str | None:
        return self._lazy.reason()


def direct_store(description: Description, opened_ns: int = 0) -> Store:
    """The store for a dataset that is not virtual."""
    if description.layout.reason:
        return H5pyStore(description)
    if description.needs_walk:
        return LazyStore(description, opened_ns)
    return NativeStore(description, opened_ns=opened_ns)


def set_opening(store: Store, opened_ns: int) -> None:
    """For a store that outlives its handle: see `Index::opened_ns`. 0 means that it has none."""
    if isinstance(store, NativeStore):
        store.set_opened_ns(opened_ns)
    elif isinstance(store, LazyStore):
        store._has_handle = bool(opened_ns)
        if store._walked:
            set_opening(store._walked, opened_ns)
    elif store.joined and store.index():
        store.joined.core.set_opened_ns(opened_ns)


def _most_chunks(axis: Axis, side: int) -> int:
    if isinstance(axis, range):
        return min(len(axis), abs(axis[-1] // side - axis[0] // side) + 1)
    return len(axis) if axis.ndim == 1 else int((axis[:, 1] // side + 2).sum())
