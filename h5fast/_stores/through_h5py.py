"""Stores that read through h5py."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast._engine.work import Work
from h5fast._hdf5 import fallback
from h5fast._hdf5.boxes import BOX_BYTES
from h5fast._model.description import BEING_WRITTEN, Description, Shape
from h5fast._model.rows import divide_axis
from h5fast._model.selection import Axis
from h5fast._stores.base import Element, Store


class H5pyStore(Store):
    """It holds no HDF5 lock between reads."""

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        self.check_sources(work)
        work.defer(lambda: self.read_into(axes, out, element))

    def read_into(self, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        with self.opened() as dataset:
            fallback.read_into(dataset, self.description, axes, out, element.path)

    def passes_on(self, key: Any) -> bool:
        """Planning the read of one row would take several times as long as h5py does."""
        shape = self.description.shape
        if not (shape and (type(key) is int or isinstance(key, np.integer))):
            return False
        is_short = 0 < math.prod(shape[1:]) * self.dtype.itemsize <= BOX_BYTES
        return is_short and 0 <= int(key) < shape[0] and not self.description.as_stored

    def reason(self) -> str:
        return self.description.layout.reason or BEING_WRITTEN


class ConvertingStore(Store):
    """Reads `source` as `dtype` through h5py, for conversions that depend on the stored type."""

    def __init__(self, source: Store, dtype: np.dtype[Any]) -> None:
        super().__init__(source.description)
        self._source, self.shape, self.dtype = source, source.shape, dtype

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        if (index := self._source.joined) is None:
            return work.defer(lambda: self._read_part(self._source, axes, out))
        for part, rows, positions in divide_axis(index.bounds, axes[0]):
            store, target = H5pyStore(index.part(part)), out[positions]
            work.defer(functools.partial(self._read_part, store, [rows, *axes[1:]], target))
        return None

    def _read_part(self, store: Store, axes: Sequence[Axis], out: NDArray[Any]) -> None:
        if store.description.layout.kind == "virtual":
            store.trace_sources()  # raises on a cycle
        with store.opened() as dataset:
            fallback.read_into(dataset, store.description, axes, out, (), self.dtype)

    def read_with_h5py(self, key: Any) -> Any:
        with self.opened() as dataset, fallback.naming_errors(self.description):
            return fallback.with_values(dataset, self.description).astype(self.dtype)[key]

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        return self._source.opened()

    def check(self) -> None:
        self._source.check()

    def reason(self) -> str:
        return "HDF5 converts its type as it reads"


class HeldStore(H5pyStore):
    """Reads through the caller's own dataset, which may be in memory, or growing."""

    def __init__(self, description: Description, dataset: h5py.Dataset) -> None:
        self.description = description
        self.dtype = description.dtype
        self._dataset = dataset

    @property
    def shape(self) -> Shape | None:  # type: ignore[override]
        return self._dataset.shape if self._is_held() else self.description.shape

    def _is_held(self) -> bool:
        """Once the caller has closed the file, it is opened by its path, if it has one."""
        return bool(self._dataset) or not self.description.origin.path

    def read_with_h5py(self, key: Any) -> Any:
        if not self._is_held():
            return super().read_with_h5py(key)
        with fallback.naming_errors(self.description):
            return self._dataset[key]

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._dataset) if self._is_held() else super().opened()

    def attributes(self) -> Mapping[str, Any]:
        return super().attributes() if self.description.origin.path else self._dataset.attrs

    def check(self) -> None:
        if not self._is_held():
            super().check()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.description.origin.path:
            raise TypeError(f"cannot pickle {self.description.name!r}: no path on disk leads to it")
        return H5pyStore, (self.description,)
