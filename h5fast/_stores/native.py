"""The store for one dataset that the native core reads."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast import _core
from h5fast._engine.work import Work
from h5fast._hdf5.filters import may_need_plugins
from h5fast._model.description import Description
from h5fast._model.index import Index, index_of_one
from h5fast._model.selection import Axis
from h5fast._stores.base import Element, Store, plain_reader, plugin_needed
from h5fast._stores.revalidate import revalidate_description
from h5fast._stores.through_h5py import H5pyStore
from h5fast._stores.witnesses import Witnesses


class NativeStore(Store):
    def __init__(
        self,
        description: Description,
        fetched: NDArray[np.uint8] | None = None,
        opened_ns: int = 0,
    ) -> None:
        super().__init__(description)
        self._opened_ns = opened_ns or time.time_ns()
        self._fetched = fetched
        self._load_index(description)

    def _load_index(self, description: Description) -> None:
        index = index_of_one(description, self._opened_ns or time.time_ns())
        core = index.core if self._fetched is None else index.core_over(self._fetched)
        core.set_opened_ns(self._opened_ns)
        self.description, self._index = description, index
        self.core_index: _core.Index = core
        self._witnesses = Witnesses.of(self._index) if description.link_files else None
        self.plain_reader = plain_reader(self.core_index, self.dtype, False, self._witnesses)

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        if work.revalidates:
            self._load_index(revalidate_description(self.description))
        if self._witnesses:
            self._witnesses.check()
        self.add_request(work, self.core_index, axes, out, element)

    def create_fallback(self, reason: str) -> Store:
        is_suspect = may_need_plugins(self.description.layout.filters)
        return H5pyStore(self.description.left_to_h5py(reason)) if is_suspect else self

    def reason(self) -> str | None:
        return plugin_needed(self.description)

    def index(self) -> Index:
        return self._index

    def set_opened_ns(self, opened_ns: int) -> None:
        self._opened_ns = opened_ns
        self.core_index.set_opened_ns(opened_ns)

    def close(self) -> None:
        self._index.open_files.close()

    def __reduce__(self) -> tuple[Any, ...]:
        table = self.description.chunk_table
        return native_store_from, (dataclasses.replace(self.description, chunk_table=None), table)


def native_store_from(description: Description, table: NDArray[Any] | None) -> NativeStore:
    # Arrays that travel out of band, as under Dask, can arrive unaligned.
    owned = None if table is None else np.require(table, requirements=["C", "O"])
    return NativeStore(dataclasses.replace(description, chunk_table=owned))
