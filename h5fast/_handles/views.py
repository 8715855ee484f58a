"""Reads that change the values on their way: `astype`, `asstr`, `fields` and `read_direct`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from h5fast._base.errors import NotNativeError
from h5fast._base.pickles import picklable
from h5fast._hdf5.convert import converted
from h5fast._hdf5.types import may_be_space_padded
from h5fast._model.selection import Axis, positions_and_places, select
from h5fast._stores import Store
from h5fast._stores.result import read_one, unnested
from h5fast._stores.through_h5py import ConvertingStore

if TYPE_CHECKING:
    from h5fast._handles.array import Array


@picklable
class View:
    def __init__(self, array: Array, dtype: np.dtype[Any]) -> None:
        self._array, self.dtype = array, dtype

    @property
    def shape(self) -> Any:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> Any:
        return self._array.size

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, sel: Any) -> Any:
        raise NotImplementedError

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading an h5fast.Array makes a copy, but copy=False was given")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<view of {self._array!r} as {self.dtype}>"


class TypeView(View):
    def __init__(self, array: Array, dtype: np.dtype[Any]) -> None:
        if dtype.kind == "T" and not h5py.check_string_dtype(array.dtype):
            raise TypeError(f"only strings can be read as {dtype}, not {array.dtype}")
        super().__init__(array, dtype)

    def __getitem__(self, sel: Any) -> Any:
        entries = sel if isinstance(sel, tuple) else (sel,)
        if names := [each for each in entries if isinstance(each, str)]:
            rest = tuple(each for each in entries if not isinstance(each, str))
            return self[rest][names[0] if len(names) == 1 else names]
        values, stored = self._array[sel], self._array.dtype
        if isinstance(values, h5py.Empty):
            return values
        block = _as_block(values, stored)
        try:
            result = _convert_values(self._array._store, block, self.dtype)
        except NotNativeError:
            return _read_converted(self._array._store, sel, self.dtype)
        return result if block is values else result[()]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        # As in h5py, another type takes the place of this view's.
        return (
            super().__array__(None, copy) if dtype is None else self._array.__array__(dtype, copy)
        )


class StringView(View):
    def __init__(self, array: Array, encoding: str | None, errors: str) -> None:
        if not (strings := h5py.check_string_dtype(array.dtype)):
            raise TypeError(f"asstr() needs a dataset of strings, not of {array.dtype}")
        super().__init__(array, np.dtype(object))
        self.encoding, self.errors = encoding or strings.encoding, errors

    def __getitem__(self, sel: Any) -> Any:
        values, encoding, errors = self._array[sel], self.encoding, self.errors
        if isinstance(values, bytes):
            return values.decode(encoding, errors)
        texts = [each.decode(encoding, errors) for each in values.ravel().tolist()]
        return np.array(texts, object).reshape(values.shape)


class FieldsView(View):
    def __init__(self, array: Array, names: Any) -> None:
        self._is_alone = isinstance(names, str)
        self._names = (names,) if self._is_alone else tuple(names)
        if not (known := array.dtype.names):
            raise ValueError(f"fields() needs a compound type, not {array.dtype}")
        if unknown := [name for name in self._names if name not in known]:
            raise ValueError(f"there is no field {unknown[0]!r}, only {list(known)}")
        members = np.dtype([(name, array.dtype[name]) for name in self._names])
        super().__init__(array, members[0] if self._is_alone else members)

    def __getitem__(self, sel: Any) -> Any:
        values = self._array[(*(sel if isinstance(sel, tuple) else (sel,)), *self._names)]
        if self._is_alone or len(self._names) > 1 or isinstance(values, h5py.Empty):
            return values
        # A list of one name gives records of one member.
        block = _as_block(values, self.dtype[0])
        records = np.zeros(block.shape[: block.ndim - len(unnested(self.dtype[0])[1])], self.dtype)
        records[self._names[0]] = block
        return records if records.ndim else records[()]


def read_direct(store: Store, dest: NDArray[Any], source_sel: Any, dest_sel: Any) -> None:
    if store.shape is None:
        raise TypeError("a dataset with a null dataspace has no values to put in an array")
    if not (isinstance(dest, np.ndarray) and dest.flags.writeable):
        raise TypeError("the destination must be a NumPy array that can be written")
    source_sel = ... if source_sel is None else source_sel
    dest_sel = ... if dest_sel is None else dest_sel
    # Unlike numpy, h5py refuses what lies outside, and leaves the axis of a list in its place.
    target = select(dest_sel, dest.shape, dest.dtype) if dest.ndim else None
    if target is None or target.points is not None:
        place, shape = dest_sel, np.shape(dest[dest_sel])
    else:
        place, shape = tuple(map(_numpy_index, target.axes)), target.shape
    part = dest[place]
    is_view = isinstance(part, np.ndarray) and np.may_share_memory(part, dest)
    is_same_type = unnested(store.dtype)[0] == dest.dtype
    if is_view and is_same_type and _shape_selected(store, source_sel) == shape:
        read_one(store, source_sel, part.reshape(shape), None, False)
        return
    values = _as_block(read_one(store, source_sel, None, None, False), store.dtype)
    while values.ndim > len(shape) and len(values) == 1:
        values = values[0, ...]
    try:
        spread = np.broadcast_to(values, shape)
    except ValueError:
        raise TypeError(f"cannot broadcast {values.shape} to {shape}") from None
    if not is_same_type:
        try:
            spread = _convert_values(store, spread, dest.dtype, np.reshape(part, shape))
        except NotNativeError:
            result = np.asarray(_read_converted(store, source_sel, dest.dtype), dest.dtype)
            spread = np.broadcast_to(result.reshape(values.shape), shape)
    dest[place] = spread.reshape(np.shape(part))


def _convert_values(
    store: Store, values: NDArray[Any], dtype: np.dtype[Any], onto: Any = None
) -> NDArray[Any]:
    if dtype.kind == "T" and store.dtype.kind == "S":
        layouts = store.joined.layouts if store.joined else [store.description.layout]
        if any(map(may_be_space_padded, layouts)):
            raise NotNativeError(
                "h5py removes trailing spaces from bytes, but not from StringDType"
            )
    return converted(values, store.dtype, dtype, onto)


def _read_converted(store: Store, sel: Any, dtype: np.dtype[Any]) -> Any:
    return read_one(ConvertingStore(store, dtype), sel, None, None, False)


def _shape_selected(store: Store, sel: Any) -> tuple[int, ...] | None:
    """None where only the read itself tells."""
    if not store.shape or isinstance(sel, h5py.RegionReference):
        return None
    return select(sel, store.shape, store.dtype).shape + unnested(store.dtype)[1]


def _numpy_index(axis: Axis) -> Any:
    if isinstance(axis, range):
        return slice(axis.start, axis.stop if axis.stop >= 0 else None, axis.step)
    return positions_and_places(axis)[0]


def _as_block(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A single element, which can be an array itself, comes back in an array without axes."""
    if isinstance(values, np.ndarray) and values.dtype.hasobject == dtype.hasobject:
        return values
    block = np.empty((), dtype)
    block[()] = values
    return block
