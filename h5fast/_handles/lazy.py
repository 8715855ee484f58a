"""`Lazy` and `load`: reads that are named first, and then done together."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.interrupts import closing_on_interrupt
from h5fast._base.pickles import picklable
from h5fast._base.trees import map_tree
from h5fast._engine.work import Work
from h5fast._model.description import native_order
from h5fast._model.selection import Selection, members_in, select
from h5fast._stores import Element, Store
from h5fast._stores.result import is_region, plan_read, plan_selection, result_type


@picklable
class Lazy:
    """A read that has not happened yet. `array.lazy[sel]` makes one, and `h5fast.load` does it."""

    __slots__ = ("_dtype", "_extent", "_is_plain", "_key", "_shape", "_store")

    def __init__(self, _store: Store, _key: Any) -> None:
        self._store = _store
        self._dtype = dtype = _store.dtype
        self._extent = shape = _store.shape  # as it is now, since a dataset can grow
        self._key: Any
        self._shape: Any
        if shape and not dtype.subdtype and (plain := _core.plain_key(_key, shape)):
            self._is_plain = True
            self._key, self._shape = plain
        elif shape and not is_region(_key):
            self._is_plain = False
            # The parsed selection shares no memory with the key, which the caller may change.
            self._key = select(_key, shape, dtype)
            self._dtype, inner = result_type(dtype, self._key.members)
            self._shape = self._key.shape + inner
        else:
            self._is_plain = False
            self._key = _key
            self._dtype, inner = result_type(dtype, members_in(_key))
            self._shape = None if shape is None or is_region(_key) else inner

    @property
    def shape(self) -> Any:
        """Of the values; None for a null dataspace. For a region reference, it reads them."""
        return np.shape(load(self)) if is_region(self._key) else self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def _has_no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"this read of {self._store.description.name!r} has not happened yet: get its values "
            "from h5fast.load, or work on them in the dataset's transform"
        )

    # Python's and NumPy's defaults would give an answer that has nothing to do with the values.
    __array__ = __bool__ = __eq__ = _has_no_values
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        extent = "a region" if is_region(self._key) else f"shape {self.shape}"
        return f"<h5fast.Lazy of {self._store.description.name!r}: {extent}, type {self.dtype}>"


class LazyIndexer:
    __slots__ = ("_store",)
    __iter__ = None

    def __init__(self, store: Store) -> None:
        self._store = store

    def __getitem__(self, sel: Any) -> Lazy:
        return Lazy(self._store, sel)


def load(nest: Any, *, threads: int | None = None, progress: bool = False) -> Any:
    """Return a copy of `nest` in which each `Lazy` is replaced by its values.

    `nest` may consist of lists, tuples, mappings and dataclasses, which keep their types. All the
    reads are one job, which decodes each chunk once.
    """
    uses = Counter(lazy._store for lazy in lazies_in(nest))
    work = Work()
    # A progress bar follows one job, which the short cuts for a lone read would split.
    lone = set() if progress else {store for store, count in uses.items() if count == 1}
    result = plan_load(work, nest, False, lone)
    work.run(threads, progress)
    return result()


@dataclasses.dataclass(slots=True)
class _Unfinished:
    """Stands in a nest for values that have no memory until their work is done."""

    result: Callable[[], Any]


@closing_on_interrupt
def plan_load(
    work: Work, nest: Any, in_native_order: bool, lone: Container[Store] = ()
) -> Callable[[], Any]:
    """Add a nest's reads to `work`. Of each store in `lone`, it will hold only one."""
    is_finished = True

    def plan(lazy: Lazy) -> Any:
        nonlocal is_finished
        if lazy._is_plain and lazy._shape and lazy._store.plain_reader is not None:
            out = np.empty(
                lazy._shape, native_order(lazy._dtype) if in_native_order else lazy._dtype
            )
            plan_into(work, lazy, out, in_native_order)
            return out
        is_finished = False
        result = _plan_alone(work, lazy, lazy._store in lone)
        return _Unfinished((lambda: _in_native_order(result())) if in_native_order else result)

    planned = map_tree(plan, nest, Lazy)
    if is_finished:
        return lambda: planned
    return lambda: map_tree(lambda leaf: leaf.result(), planned, _Unfinished)


def plan_into(work: Work, lazy: Lazy, out: NDArray[Any], in_native_order: bool) -> None:
    """Arrange that `work` fills `out`, which is contiguous, and has room for just the values."""
    reader = lazy._store.plain_reader
    if lazy._is_plain and reader is not None:
        # Not a closure, whose cells would make the garbage collector run more often.
        replan = functools.partial(_replan, lazy, out, in_native_order)
        work.add(reader.request(lazy._key, out, in_native_order), replan)
    else:
        _plan_through_store(work, lazy, out, in_native_order)


def _replan(lazy: Lazy, out: NDArray[Any], in_native_order: bool, again: Work, _: str) -> None:
    _plan_through_store(again, lazy, out, in_native_order)


def _plan_through_store(work: Work, lazy: Lazy, out: NDArray[Any], in_native_order: bool) -> None:
    store, chosen = lazy._store, _parsed(lazy)
    if chosen is None or chosen.members or chosen.points is not None or not out.size:
        result, shaped = _plan_alone(work, lazy, False), out.reshape(lazy._shape)
        work.then(lambda: shaped.__setitem__(... if shaped.ndim else (), result()))
    else:
        whole = out.reshape(chosen.counts + lazy._shape[len(chosen.shape) :])
        store.plan(work, chosen.axes, whole, Element(native_order=in_native_order))


def _plan_alone(work: Work, lazy: Lazy, is_lone: bool) -> Callable[[], Any]:
    """Plan a read into memory of its own."""
    if (selection := _parsed(lazy)) is None:
        return plan_read(work, lazy._store, lazy._key)
    return plan_selection(work, lazy._store, selection, None, is_lone)


def _parsed(lazy: Lazy) -> Selection | None:
    """None for a key that is left to h5py."""
    if lazy._is_plain:
        return select(lazy._key, lazy._extent or (), lazy._dtype)
    return lazy._key if isinstance(lazy._key, Selection) else None


def _in_native_order(values: Any) -> Any:
    if isinstance(values, np.ndarray | np.void):
        return values.astype(native_order(values.dtype), copy=False)
    return values


def lazies_in(nest: Any) -> list[Lazy]:
    found: list[Lazy] = []

    def record_lazy(lazy: Lazy) -> Lazy:
        found.append(lazy)
        return lazy

    map_tree(record_lazy, nest, Lazy)
    return found
