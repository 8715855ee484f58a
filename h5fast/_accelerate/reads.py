"""h5py's reads, done by the engine. Each returns a `Left` where h5py must do it."""

import bisect
import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from h5fast._accelerate import indexes
from h5fast._accelerate.gauge import TOO_SMALL, Gauge
from h5fast._accelerate.indexes import KeptIndex
from h5fast._accelerate.keys import is_plain, selection_of
from h5fast._base.errors import (
    CorruptDataError,
    FileChangedError,
    NotNativeError,
    is_interruption,
)
from h5fast._base.threads import resolve_threads
from h5fast._engine.work import Replan, Work
from h5fast._model.selection import Axis, Selection
from h5fast._stores import WHOLE, Store
from h5fast._stores.result import plan_selection

_CONVERSION_BYTES = 32 * 2**20
_is_off = contextvars.ContextVar("h5py alone", default=False)


class Left(str):
    """Why a read is left to h5py."""


class AllLeft(Left):
    """The same, where that holds for every read of the dataset."""


_UNUSUAL_KEY = Left("its selection is unusual")
_UNUSUAL_TYPE = Left("HDF5 converts its type as it reads")
_UNUSUAL_TARGET = Left("its destination needs HDF5's own rules")


@contextlib.contextmanager
def h5py_alone() -> Iterator[None]:
    """Within this block and thread, h5py does its own reads, so that it can serve as a check."""
    token = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(token)


def attempt(
    read: Callable[..., Any], dataset: h5py.Dataset, gauge: Gauge, cost: float, *arguments: Any
) -> Any:
    """Call `read` with the dataset, its index and the arguments."""
    if _is_off.get() or not dataset.id.valid:
        return Left("h5fast itself asked h5py for it")
    # Describing a dataset can read one of its values.
    token = _is_off.set(True)
    index = gauge.index
    try:
        start = gauge.start_read(dataset.id)
        if index is None:
            index = gauge.index = indexes.index_for(dataset, gauge.traits, cost)
            if index is None:
                return Left(TOO_SMALL)
            _warm_up(dataset)
        index.check_snapshot()
        values = read(dataset, index, *arguments)
        gauge.end_read(start)
        return values
    except CorruptDataError:
        raise
    except (NotNativeError, OSError, MemoryError) as error:
        if is_interruption(error):
            raise
        if not isinstance(error, NotNativeError | FileChangedError):
            # h5py has its file open, so it needs no permission, descriptor or thread.
            return Left(getattr(error, "strerror", None) or "memory ran short")
        reason = indexes.CHANGED if isinstance(error, FileChangedError) else str(error)
        if index is not None:
            indexes.give_up(index, reason)
        return AllLeft(reason)
    finally:
        _is_off.reset(token)
        if index is not None:
            indexes.with_descriptors.add(index)


def _warm_up(dataset: h5py.Dataset) -> None:
    """What h5py has cached from a first read decides which error it raises after `close`."""
    for name in ["_fast_reader"] if dataset._fast_read_ok else ["size", "_selector"]:
        getattr(dataset, name)


def get_item(dataset: h5py.Dataset, index: KeptIndex, key: Any, dtype: Any) -> Any:
    """`dataset[key]`. A `dtype` comes from `astype` or `fields`."""
    store = index.store
    if dtype is None and (reader := store.plain_reader) and is_plain(key):
        values = reader.read(key, resolve_threads(None))
        if values is not None:
            return values
    selection = selection_of(key, store)
    if selection is None:
        return _UNUSUAL_KEY
    if dtype is None:
        work = _NativeWork()
        result = plan_selection(work, store, selection, None, True)
        work.run()
        return result()
    if selection.points is not None:
        return _UNUSUAL_KEY
    fill = _filler(dataset, index, np.dtype(dtype))
    if fill is None:
        return _UNUSUAL_TYPE
    out = np.zeros(selection.shape, dtype)
    fill(selection, out.reshape(selection.counts))
    return out if out.ndim else out[()]


def read_direct(
    dataset: h5py.Dataset, index: KeptIndex, key: Any, dest: Any, dest_key: Any
) -> NDArray[Any] | Left:
    """Returns the part of `dest` that it filled."""
    selection = selection_of(key, index.store)
    if selection is None or selection.points is not None:
        return _UNUSUAL_KEY
    out = view(dest, dest_key)
    if out is None or out.shape != selection.shape or not index.fills_gaps:
        return _UNUSUAL_TARGET
    fill = _filler(dataset, index, out.dtype)
    if fill is None:
        return _UNUSUAL_TYPE
    fill(selection, out.reshape(selection.counts))
    return out


def view(dest: Any, key: Any) -> NDArray[Any] | None:
    """The part of `dest` that the key selects. None unless h5py and numpy agree on that."""
    if not isinstance(dest, np.ndarray) or not (dest.flags.carray and dest.ndim):
        return None
    entries = key if type(key) is tuple else (key,)
    if not is_plain(tuple(each for each in entries if each is not ...)):
        return None
    if not any(each is ... for each in entries):
        entries = (*entries, ...)
    try:
        return np.asarray(dest)[entries]
    except IndexError, TypeError:
        return None


class _NativeWork(Work):
    """A chunk that only h5py can decode is for the caller's own dataset, not for a new handle."""

    def add(self, request: Any, replan: Replan | None = None) -> None:
        super().add(request)


def _read(store: Store, axes: list[Axis], out: NDArray[Any], names: tuple[str, ...] = ()) -> None:
    work = _NativeWork()
    if not names:
        store.plan(work, axes, out, WHOLE)
    for name in names:
        store.plan(work, axes, out[name], WHOLE.member(store.dtype, name))
    work.run()


def _filler(
    dataset: h5py.Dataset, index: KeptIndex, wanted: np.dtype[Any]
) -> Callable[[Selection, NDArray[Any]], None] | None:
    """What reads a selection as that type, into an array with all the dataset's axes."""
    store, stored = index.store, index.store.dtype
    if stored.subdtype or wanted.subdtype:
        return None
    if _is_same(wanted, stored):
        return lambda selection, out: _read(store, selection.axes, out)
    if not index.fills_gaps:
        return None
    if (names := wanted.names) and set(names) <= set(stored.names or ()):
        if all(_is_same(wanted[name], stored[name]) for name in names):
            return lambda selection, out: _read(store, selection.axes, out, names)
    elif stored.kind in "biuf" and wanted.kind in "iuf" and not wanted.metadata:
        source, target = dataset.id.get_type(), h5t.py_create(wanted)
        if h5t.find(source, target) is not None:
            return lambda selection, out: _read_converted(store, selection, out, source, target)
    return None


def _is_same(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    """numpy's equality overlooks what h5py notes beside a type, such as the names of an enum."""
    if a is b:
        return True
    if a != b or a.base.metadata != b.base.metadata:
        return False
    return all(_is_same(a.base[name], b.base[name]) for name in a.base.names or ())


def _read_converted(
    store: Store, selection: Selection, out: NDArray[Any], source: h5t.TypeID, target: h5t.TypeID
) -> None:
    """HDF5 converts the values, since numpy rounds and overflows in other ways."""
    widest = max(store.dtype.itemsize, out.itemsize)
    row_items = math.prod(out.shape[1:])
    for rows, place in _blocks(store, selection.axes[0], len(out), row_items * widest):
        part = out[place]
        in_place = part.flags.c_contiguous and out.itemsize == widest
        room = part if in_place else np.empty(part.size * widest, np.uint8)
        _read(store, [rows, *selection.axes[1:]], np.ndarray(part.shape, store.dtype, room))
        h5t.convert(source, target, part.size, room)
        if not in_place:
            part[...] = np.ndarray(part.shape, out.dtype, room)


def _blocks(store: Store, rows: Axis, count: int, row_bytes: int) -> Iterator[tuple[Axis, slice]]:
    """Runs of whole chunks on the first axis that bound the extra memory, and where they go."""
    side = (store.description.layout.chunks or (1,))[0]
    step = max(_CONVERSION_BYTES // row_bytes, 1)
    if count <= step or not (isinstance(rows, range) or rows.ndim == 1):
        yield rows, slice(None)
        return
    start = 0
    while start < count:
        edge = (rows[min(start + step, count) - 1] // side + 1) * side
        stop = bisect.bisect_left(rows, edge)
        yield rows[start:stop], slice(start, stop)
        start = stop
