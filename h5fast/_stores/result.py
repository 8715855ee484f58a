"""One selection's result: making or checking its memory, and planning the reads that fill it."""

from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast._base.interrupts import closing_on_interrupt
from h5fast._base.threads import resolve_threads
from h5fast._engine.work import Work
from h5fast._model.selection import Selection, members_in, select
from h5fast._stores import WHOLE, Store


def read_one(
    store: Store, key: Any, out: NDArray[Any] | None, threads: int | None, progress: bool
) -> Any:
    if store.plain_reader and out is None and not progress:
        plain = int(key) if isinstance(key, np.integer) else key
        count = resolve_threads(threads)
        values = store.plain_reader[plain]
        if values is None:
            values = store.plain_reader.read(plain, count)
        if values is not None:
            return values
    work = Work()
    # A progress bar follows one job, which the short cuts for a lone read would split.
    result = plan_read(work, store, key, out, alone=not progress)
    work.run(threads, progress)
    return result()


@closing_on_interrupt
def plan_read(
    work: Work, store: Store, key: Any, out: NDArray[Any] | None = None, alone: bool = True
) -> Callable[[], Any]:
    """Add a read to `work`. The function returned gives its result, once the work is done.

    `alone` says that nothing else in this work reads from the store.
    """
    shape = store.shape
    if not shape or is_region(key) or (out is None and store.passes_on(key)):
        store.check_sources(work)
        value = store.read_with_h5py(key)
        if out is None:
            return lambda: value
        if isinstance(value, h5py.Empty):
            raise ValueError("a dataset with a null dataspace has no values to put in `out`")
        dtype, inner = result_type(store.dtype, members_in(key))
        _check_out(out, np.shape(value) if shape else inner, dtype)
        return lambda: _copied(value, out)
    return plan_selection(work, store, select(key, shape, store.dtype), out, alone)


def plan_selection(
    work: Work, store: Store, selection: Selection, out: NDArray[Any] | None, alone: bool
) -> Callable[[], Any]:
    """As `plan_read`, for a key that has been parsed."""
    dtype, inner = result_type(store.dtype, selection.members)
    if out is not None:
        _check_out(out, selection.shape + inner, dtype)
    points = selection.points
    # The core writes any strides but those within an element.
    if out is not None and points is None and (not inner or out.flags.c_contiguous):
        result = out
    else:
        allocate = np.zeros if dtype.names else np.empty
        result = allocate((selection.shape if points is None else selection.counts) + inner, dtype)
    if 0 in selection.counts:
        store.check()
    else:
        _plan_members(work, store, selection, _with_all_axes(result, selection, inner), alone)

    def finish() -> Any:
        values = result if points is None else result[points]
        if out is not None:
            return out if values is out else _copied(values, out)
        return values if values.ndim else values[()]

    return finish


def _plan_members(
    work: Work, store: Store, selection: Selection, target: NDArray[Any], alone: bool
) -> None:
    members = selection.members
    if alone:
        store = store.for_one_read(selection.axes)
    if not members:
        store.plan(work, selection.axes, target, WHOLE)
    for name in members:
        part = target if len(members) == 1 else target[name]
        store.plan(work, selection.axes, part, WHOLE.member(store.dtype, name))


def is_region(key: Any) -> bool:
    first = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    return isinstance(first, h5py.RegionReference)


def result_type(
    dtype: np.dtype[Any], members: tuple[str, ...]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The result's type, and the axes that an array type adds."""
    if len(members) == 1:
        dtype = dtype[members[0]]
    elif members:
        dtype = np.dtype([(name, dtype[name]) for name in members])
    return unnested(dtype)


def unnested(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    inner: tuple[int, ...] = ()
    while dtype.subdtype:
        dtype, shape = dtype.subdtype
        inner += shape
    return dtype, inner


def _with_all_axes(result: NDArray[Any], selection: Selection, inner: tuple[int, ...]) -> Any:
    """A view that has the axes which integers dropped. Adding axes of length 1 never copies."""
    full = selection.counts + inner
    return result if result.shape == full else result.reshape(full)


def _check_out(out: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"`out` must be a NumPy array, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"`out` has type {out.dtype}, but the values have type {dtype}")
    if out.shape != shape:
        raise ValueError(f"`out` has shape {out.shape}, but the selection has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("`out` is read-only")


def _copied(values: Any, out: NDArray[Any]) -> NDArray[Any]:
    out[... if out.ndim or (isinstance(values, np.ndarray) and not values.ndim) else ()] = values
    return out
