"""What every store does."""

import abc
import contextlib
import dataclasses
import hashlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py._objects import phil
from numpy.typing import NDArray

from h5fast import _core
from h5fast._base import text
from h5fast._base.errors import NotNativeError, warn
from h5fast._base.old_pickles import renamed
from h5fast._base.pickles import picklable
from h5fast._engine.field import Chunking
from h5fast._engine.work import Request, Work
from h5fast._hdf5 import fallback
from h5fast._hdf5.attributes import Attributes
from h5fast._hdf5.files import reopened
from h5fast._hdf5.filters import may_need_plugins
from h5fast._hdf5.virtual_sources import (
    SourceTrace,
    format_missing_sources,
    merge_traces,
    trace_sources,
)
from h5fast._model.description import Description, Layout, Shape
from h5fast._model.index import Index, index_of
from h5fast._model.selection import Axis, Integers
from h5fast._storage.urls import Url
from h5fast._stores.revalidate import revalidate_description
from h5fast._stores.witnesses import Witnesses


@picklable
class Element(NamedTuple):
    """The part of each element that is wanted."""

    offset: int = 0  # in bytes
    path: tuple[str | int, ...] = ()  # the same, as member names and array indices
    native_order: bool = False

    def member(self, dtype: np.dtype[Any], name: str) -> Element:
        assert dtype.fields is not None
        return Element(self.offset + dtype.fields[name][1], (*self.path, name), self.native_order)

    def request(self, index: _core.Index, axes: Sequence[Axis], out: NDArray[Any]) -> Request:
        return Request(index, axes, out, self.offset, self.native_order)


WHOLE = Element()
_SOURCES_REQUIRED = "virtual sources required"


def require_sources(work: Work) -> None:
    """Make the reads that are then planned in `work` raise on a missing virtual source."""
    work.shared[_SOURCES_REQUIRED] = True


class Piece(NamedTuple):
    """What one stored dataset contributes to a selection."""

    description: Description
    axes: Sequence[Axis]  # within that dataset


@picklable
class Store(abc.ABC):
    """Stores pickle, survive a fork and are shared by threads, without locks."""

    # A short cut to the same job, for plain selections of what the core reads whole.
    plain_reader: _core.PlainReader | None = None
    # The table of its parts, if it joins datasets.
    joined: Index | None = None

    def __init__(self, description: Description) -> None:
        self.description = description  # of a joined array, its first part with rows
        self.shape: Shape | None = description.shape
        self.dtype = description.dtype

    @abc.abstractmethod
    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        """Arrange that `work` fills `out`, which has one axis for each of `axes`, none empty."""

    @abc.abstractmethod
    def reason(self) -> str | None:
        """Why h5py reads it, or any of it; None if the native core reads it all."""

    def add_request(
        self,
        work: Work,
        core_index: _core.Index,
        axes: Sequence[Axis],
        out: NDArray[Any],
        element: Element,
    ) -> None:
        """Add a native read, which is planned again after a new ctime or an unsupported chunk."""

        def replan(again: Work, reason: str) -> None:
            store = self if again.revalidates else self.create_fallback(reason)
            store.plan(again, axes, out, element)

        work.add(element.request(core_index, axes, out), replan)

    def create_fallback(self, reason: str) -> Store:
        """Return a store in which h5py reads the datasets that may need a filter plugin."""
        return self

    def index(self) -> Index | None:
        """The whole index, built if need be. None unless the core reads stored chunks by it."""
        return None

    def pieces(self, axes: Sequence[Axis]) -> Iterator[Piece]:
        """The datasets that hold a selection, none of whose axes is empty."""
        yield Piece(self.description, axes)

    def parts(self) -> Iterator[Description]:
        """The datasets that make the array, with their chunk tables if the core reads them."""
        index = self.index()
        yield index.part(0) if index else self.description

    def chunk_starts(self, rows: Integers) -> Integers:
        """For each of these rows, the first row of its chunk."""
        return rows - rows % (self.description.layout.chunks or (1,))[0]

    def attributes(self) -> Mapping[str, Any]:
        description, name = self.description, self.description.name
        return Attributes(
            description.origin,
            name,
            description.writable,
            self.is_linked(),
            {name: description.file},
        )

    def is_linked(self) -> bool:
        """Whether it lies behind an external link."""
        return self.description.file.path != self.description.origin.path

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        """h5py's dataset; of a joined array, that of `description`."""
        return reopened(self.description)

    def for_one_read(self, axes: Sequence[Axis]) -> Store:
        """A store that serves this selection, once, at the least cost."""
        return self

    def passes_on(self, key: Any) -> bool:
        """Whether h5py is best given this key as it is."""
        return False

    def read_with_h5py(self, key: Any) -> Any:
        """For a scalar, a null dataspace, a region reference or a key that it `passes_on`."""
        with reopened(self.description) as dataset, fallback.naming_errors(self.description):
            return fallback.with_values(dataset, self.description)[key]

    def trace_sources(self, mapping_indices: Sequence[int] | None = None) -> SourceTrace:
        """Of these mappings (default: all) of a virtual dataset. Raise `OSError` on a cycle."""
        cache: dict[int | None, SourceTrace] = vars(self).setdefault("_traces", {})
        if mapping_indices is None:
            if None not in cache:
                with self.opened() as dataset, phil:
                    cache[None] = merge_traces(trace_sources(dataset.id))
            return cache[None]
        if uncached := [index for index in mapping_indices if index not in cache]:
            with self.opened() as dataset, phil:
                cache.update(zip(uncached, trace_sources(dataset.id, uncached), strict=True))
        return merge_traces(cache[index] for index in mapping_indices)

    def check_sources(self, work: Work, trace: SourceTrace | None = None) -> None:
        """Call before a read of a dataset that may be virtual. `trace` defaults to all sources."""
        description = self.description
        if description.layout.kind != "virtual":
            return
        trace = trace or self.trace_sources()
        location = f"{description.name!r} in {description.file.path!r}"
        if _SOURCES_REQUIRED not in work.shared:
            if trace.missing:
                warn(
                    f"virtual dataset {location} reads as its fill value where sources were "
                    f"missing when first read: {text.first_few(trace.missing, 5)}"
                )
        elif trace.missing:
            cause = format_missing_sources(trace.missing)
            raise OSError(f"cannot read samples from {location}: {cause}")
        elif not description.writable:
            # HDF5 would return fill values for a file that was removed after the trace.
            for file in trace.files:
                work.then(file.confirm)

    def check(self) -> None:
        """Raise `FileChangedError` if the file changed. For reads that fetch nothing."""
        if not self.description.writable:
            self.description.check()

    def close(self) -> None:  # noqa: B027
        """Close idle descriptors."""

    def depends_on_other_files(self) -> bool:
        return self.is_linked() or self.description.layout.kind in ("virtual", "external")

    def segments(self) -> Integers:
        assert self.shape
        return np.array([0, *self.description.breaks, self.shape[0]], np.int64)

    def chunking(self) -> Chunking:
        assert self.shape
        return Chunking(
            np.array([0, self.shape[0]]), np.array([chunk_rows(self.description.layout)])
        )

    def fingerprint(self) -> str:
        description = self.description
        return digest(
            description.name, self.shape, description.file.size, description.file.header_hash
        )

    def version(self) -> object:
        """What changes when a file is rewritten. Where nothing is sure to, it is random."""
        description = self.description
        if (
            description.writable
            or description.layout.kind == "external"
            or not description.origin.path
        ):
            return uuid.uuid4().hex
        identities = description.origin, description.file, *description.link_files
        files, index = [file.read_version() for file in identities], self.index()
        if isinstance(path := description.file.path, Url):
            files.append((path.access,))
        return digest(description.name, files, self.shape, self.dtype, index and index.chunks)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_traces"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(renamed(state))


def plain_reader(
    index: _core.Index, dtype: np.dtype[Any], native_order: bool, witnesses: Witnesses | None
) -> _core.PlainReader | None:
    check = witnesses.check if witnesses else None
    return None if dtype.subdtype else _core.PlainReader(index, dtype, native_order, check)


def plugin_needed(description: Description) -> str | None:
    """Why h5py must read a dataset that looks native, as far as its first chunk tells."""
    table = description.chunk_table
    if (
        description.layout.reason
        or table is None
        or not may_need_plugins(description.layout.filters)
    ):
        return None
    first_chunk = revalidate_description(dataclasses.replace(description, chunk_table=table[:1]))
    job = _core.check(index_of([first_chunk]).core, 1)
    job.wait()
    return next((str(each) for each in job.faults() if isinstance(each, NotNativeError)), None)


def chunk_rows(layout: Layout) -> int:
    """How many rows must be decoded together."""
    return layout.chunks[0] if layout.chunks and layout.filters else 1


def digest(*values: object) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for value in values:
        hashed.update(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())
    return hashed.hexdigest()
