"""The store for datasets that are joined on axis 0."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._base.lru import Lru
from h5fast._engine.field import Chunking
from h5fast._engine.work import Work
from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.files import opened_as
from h5fast._hdf5.filters import may_need_plugins
from h5fast._hdf5.meaning import find_difference
from h5fast._model.description import Description, native_order
from h5fast._model.index import Index
from h5fast._model.rows import divide_axis
from h5fast._model.selection import Axis, Integers
from h5fast._storage.urls import Url
from h5fast._stores import store_for
from h5fast._stores.base import (
    Element,
    Piece,
    Store,
    chunk_rows,
    digest,
    plain_reader,
    plugin_needed,
)
from h5fast._stores.revalidate import revalidate_files
from h5fast._stores.through_h5py import H5pyStore
from h5fast._stores.witnesses import Witnesses

_MOST_VIRTUAL_PARTS_KEPT = 256


def require_same_decoding(index: Index) -> None:
    """Raise `ValueError` if the first part's attributes would decode another part wrongly."""
    if len({layout.meaning for layout in index.layouts}) == 1:
        return
    first = index.part(index.first_with_rows())
    differences = [find_difference(each.meaning, first.layout.meaning) for each in index.layouts]
    differs = np.array(list(map(bool, differences)))[index.parts["layout"]]
    for part_index in np.flatnonzero(differs & (np.diff(index.bounds) > 0))[:1].tolist():
        part = index.part(part_index)
        name, value, first_value = differences[index.parts["layout"][part_index]]
        raise ValueError(
            f"cannot join {part.name!r} in {part.origin.path!r}: its attribute {name!r} is "
            f"{value}, but {first_value} for {first.name!r} in {first.origin.path!r}. Open each "
            "file separately and decode it by its own attributes, as xarray.open_mfdataset does; "
            "to train on them, use Dataset.from_function"
        )


class JoinedStore(Store):
    """One request covers all the parts that the core reads. Each other part has its own store."""

    def __init__(self, index: Index) -> None:
        super().__init__(index.part(index.first_with_rows()))
        self.joined: Index = index
        self.shape = index.shape
        self._is_one_part = len(index.parts) == 1
        self.dtype = index.dtype if self._is_one_part else native_order(index.dtype)
        self._virtual: Lru[Store] = Lru(_MOST_VIRTUAL_PARTS_KEPT)
        apart = np.array([bool(each.reason) or each.kind == "virtual" for each in index.layouts])
        self._apart = np.empty(0, np.int64)
        self._has_native_rows = True
        if apart.any():
            self._apart = np.flatnonzero(apart[index.parts["layout"]] & (np.diff(index.bounds) > 0))
            self._has_native_rows = len(self._apart) < int(np.count_nonzero(np.diff(index.bounds)))
        self.witnesses = Witnesses.of(index)
        if self.index():
            self.plain_reader = plain_reader(
                index.core, self.dtype, not self._is_one_part, self.witnesses
            )

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        if work.revalidates:
            parts = [part for part, _, _ in divide_axis(self.joined.bounds, axes[0])]
            part_files = self.joined.parts[["file", "origin"]][parts].tolist()
            revalidate_files(self.joined, np.unique(part_files).tolist())
        if self.witnesses:
            self.witnesses.check()
        if not self._is_one_part:
            element = Element(element.offset, element.path, True)
        if self._has_native_rows:
            self.add_request(work, self.joined.core, axes, out, element)
        if len(self._apart):
            for stretch, rows, places in divide_axis(self._apart_bounds, axes[0]):
                if stretch % 2:
                    store = self.store_of(int(self._apart[stretch // 2]))
                    store.plan(work, [rows, *axes[1:]], out[places], element)

    def create_fallback(self, reason: str) -> Store:
        layouts = tuple(
            each.left_to_h5py(reason) if may_need_plugins(each.filters) else each
            for each in self.joined.layouts
        )
        return JoinedStore(dataclasses.replace(self.joined, layouts=layouts))

    @cached_property
    def _apart_bounds(self) -> Integers:
        """Every second stretch is a part that the core leaves out. Any number lie between."""
        edges = self.joined.bounds[np.stack([self._apart, self._apart + 1], axis=1)]
        return np.concatenate([[0], edges.ravel(), self.joined.bounds[-1:]])

    def pieces(self, axes: Sequence[Axis]) -> Iterator[Piece]:
        for number, rows, _ in divide_axis(self.joined.bounds, axes[0]):
            part, wanted = self.joined.part(number), [rows, *axes[1:]]
            if part.layout.kind == "virtual":
                yield from self.store_of(number).pieces(wanted)
            else:
                yield Piece(part, wanted)

    def parts(self) -> Iterator[Description]:
        return map(self.joined.part, range(len(self.joined.parts)))

    def chunk_starts(self, rows: Integers) -> Integers:
        index = self.joined
        parts = index.bounds.searchsorted(rows, "right") - 1
        heights = np.array([(layout.chunks or (1,))[0] for layout in index.layouts])
        return rows - (rows - index.bounds[parts]) % heights[index.parts["layout"][parts]]

    def attributes(self) -> Mapping[str, Any]:
        # An array from an older pickle was joined without this check.
        require_same_decoding(self.joined)
        return super().attributes()

    def store_of(self, part: int) -> Store:
        if store := self._virtual.get(part):
            return store
        description = self.joined.part(part)
        if description.layout.kind != "virtual":
            return H5pyStore(description)
        # The index knows the first part's byte order only.
        with opened_as(description.origin) as file:
            store = store_for(describe_in(file, description.origin, description.name))
        self._virtual.put(part, store)
        return store

    def reason(self) -> str | None:
        for part in self._apart.tolist():
            store = self.store_of(part)
            if reason := store.reason():
                return f"{store.description.name!r} in {store.description.origin.path!r}: {reason}"
        return plugin_needed(self.description) if self.joined.shape[0] else "it holds no values"

    def check(self) -> None:
        super().check()
        self.witnesses.check()

    def index(self) -> Index | None:
        return None if len(self._apart) or not self.joined.shape[0] else self.joined

    def read_with_h5py(self, key: Any) -> Any:
        if not self._is_one_part:
            raise TypeError("a region reference belongs to one dataset, and this array joins many")
        return super().read_with_h5py(key)

    def close(self) -> None:
        self.joined.open_files.close()
        for store in self._virtual.values():
            store.close()

    def depends_on_other_files(self) -> bool:
        parts = self.joined.parts
        elsewhere = any(each.kind in ("virtual", "external") for each in self.joined.layouts)
        return (
            elsewhere
            or bool(self.joined.link_files)
            or bool((parts["file"] != parts["origin"]).any())
        )

    def segments(self) -> Integers:
        return np.sort(np.concatenate([self.joined.bounds, self.joined.breaks]))

    def chunking(self) -> Chunking:
        rows = np.array([chunk_rows(layout) for layout in self.joined.layouts])
        return Chunking(self.joined.bounds, rows[self.joined.parts["layout"]])

    def fingerprint(self) -> str:
        if self._is_one_part:
            return super().fingerprint()
        index = self.joined
        files = index.files[index.parts["file"]]
        return digest(
            self.description.name, self.shape, index.bounds, files["size"], files["header_hash"]
        )

    def version(self) -> object:
        index = self.joined
        kinds = [layout.kind for layout in index.layouts]
        indirect = np.flatnonzero(np.isin(kinds, ["virtual", "external"])[index.parts["layout"]])
        behind = [self.store_of(part).version() for part in indirect.tolist()]
        tables = index.paths, index.names, index.files, index.parts, index.chunks
        if isinstance(index.folder, Url):
            behind.append(index.folder.access)
        else:
            behind += [index.identity(file).read_version() for file in range(len(index.files))]
        return digest(index.folder, self.dtype, *tables, behind)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedStore, (self.joined,)
