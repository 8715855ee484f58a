"""Following a virtual dataset's mappings to any depth, to find missing sources and cycles.

HDF5 returns the fill value for a missing source, and recurses on a cycle until the stack overflows.
The graph's vertices are mappings, not datasets: HDF5 can read a dataset that maps one of its own
regions to another. Selections are compared by their bounding boxes.
"""

import contextlib
import graphlib
import itertools
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5f, h5g, h5i, h5s
from numpy.typing import NDArray

from h5fast._base import text
from h5fast._base.errors import overlooking, raise_trouble
from h5fast._base.names import as_bytes, as_text
from h5fast._hdf5.files import identify, may_change, opened
from h5fast._hdf5.library import HDF5_ERRORS, is_virtual
from h5fast._hdf5.links import source_places, sources_by_block, spelled_out
from h5fast._hdf5.opening import file_object_of, open_through, opening_of
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import absolute, real


class SourceTrace(NamedTuple):
    """The transitive sources of some mappings."""

    datasets: list[tuple[FileIdentity, str]]  # the file and name of each non-virtual source
    files: list[FileIdentity]  # each read-only file that was traversed
    missing: list[str]  # formatted for messages


def merge_traces(traces: Iterable[SourceTrace]) -> SourceTrace:
    columns: Any = zip(SourceTrace([], [], []), *traces, strict=True)
    return SourceTrace._make(list(dict.fromkeys(itertools.chain(*lists))) for lists in columns)


def format_missing_sources(missing: list[str]) -> str:
    return (
        f"virtual sources are missing or cannot be opened: {text.first_few(missing, 5)}. "
        "Restore them, or set HDF5_VDS_PREFIX to their directory, and open the file again. To use "
        "the fill values instead, write the result of h5fast.read to a regular dataset"
    )


def trace_sources(
    dataset: h5d.DatasetID, mapping_indices: Iterable[int] | None = None
) -> list[SourceTrace]:
    """Return a trace for each of `mapping_indices` (default: all). Raise `OSError` on a cycle."""
    root = _VirtualDataset(dataset, as_text(h5i.get_name(dataset) or b""), retain_file=True)
    if mapping_indices is None:
        mapping_indices = range(root.properties.get_virtual_count())
    graph = _MappingGraph()
    traces = [graph.trace_mapping((root, index)) for index in mapping_indices]
    raise_trouble()
    return traces


def _get_bounds(get_space: Any, index: int, rank: int) -> NDArray[np.uint64]:
    """Return the first and last coordinates of `get_space(index)`; the maximal range if unknown."""
    with overlooking(*HDF5_ERRORS):
        if (space := get_space(index)).get_select_type() == h5s.SEL_HYPERSLABS:
            return np.array(space.get_select_bounds(), np.uint64).reshape(2, rank)
    return np.array([[0] * rank, [h5s.UNLIMITED] * rank], np.uint64)


class _VirtualDataset:
    """Metadata that outlives the open file. Only the root's file stays open during a trace."""

    def __init__(self, dataset: h5d.DatasetID, name: str, retain_file: bool) -> None:
        file = h5i.get_file_id(dataset)
        identity = identify(file)
        self.name, self.path = name, identity.path if identity else absolute(file.name)
        self.file, self.opening = file if retain_file else None, opening_of(file)
        self.shape, self.properties = dataset.shape or (), dataset.get_create_plist()
        access = dataset.get_access_plist()
        self.prefix = os.fsdecode(access.get_virtual_prefix())
        self.max_gap = access.get_virtual_printf_gap()
        # HDF5 searches beside a symbolic link to the file, so only the directory is resolved.
        directory, file_name = os.path.split(self.path)
        directory = directory if self.opening else real(directory)
        self.key = directory, file_name, h5g.get_objinfo(dataset).objno

    @cached_property
    def _target_bounds(self) -> NDArray[np.uint64]:
        count, rank = self.properties.get_virtual_count(), len(self.shape)
        get_space = self.properties.get_virtual_vspace
        bounds = [_get_bounds(get_space, index, rank) for index in range(count)]
        return np.array(bounds, np.uint64).reshape(count, 2, rank)

    def find_mappings(self, bounds: NDArray[np.uint64]) -> list[int]:
        """Return the indices of the mappings whose targets intersect `bounds`."""
        targets = self._target_bounds
        intersects = (targets[:, 0] <= bounds[1]) & (targets[:, 1] >= bounds[0])
        return np.flatnonzero(intersects.all(axis=1)).tolist()

    def list_sources(self, index: int) -> Iterator[tuple[str, str]]:
        """Yield file and dataset names: for a `%b` pattern, those of the blocks within `shape`."""
        file_name = self.properties.get_virtual_filename(index)
        name = as_text(self.properties.get_virtual_dsetname(index))
        block_count = 1
        if any(spelled_out(each, 0) != spelled_out(each, 1) for each in (file_name, name)):
            target = self.properties.get_virtual_vspace(index)
            starts, strides, counts, _ = target.get_regular_hyperslab()
            axis = counts.index(h5s.UNLIMITED)
            block_count = len(range(starts[axis], self.shape[axis], strides[axis]))
        return itertools.islice(sources_by_block(file_name, name), block_count)

    @contextlib.contextmanager
    def open_source_file(self, file_name: str) -> Iterator[h5f.FileID]:
        # h5py's file-object driver resolves every name to the same file.
        if self.file and (file_name == "." or file_object_of(self.file) is not None):
            yield self.file
        elif self.opening:
            opening = self.opening if file_name == "." else self.opening.linked(file_name)
            if opening is None:
                raise FileNotFoundError(file_name)
            yield open_through(opening, opening.name).id
        else:
            paths = source_places(self.path, file_name, self.prefix)
            with opened(next(filter(os.path.isfile, paths), paths[0])) as file:
                yield file.id


type _Mapping = tuple[_VirtualDataset, int]


class _MappingGraph:
    """Opens each source once."""

    def __init__(self) -> None:
        self._datasets: dict[object, _VirtualDataset] = {}
        self._sources: dict[object, tuple[SourceTrace, _VirtualDataset | None]] = {}
        self._vertices: dict[_Mapping, tuple[SourceTrace, list[_Mapping]]] = {}

    def trace_mapping(self, start: _Mapping) -> SourceTrace:
        edges: dict[_Mapping, list[_Mapping]] = {}
        stack = [start]
        while stack:
            if (mapping := stack.pop()) not in edges:
                if mapping not in self._vertices:
                    self._vertices[mapping] = self._resolve_mapping(*mapping)
                edges[mapping] = self._vertices[mapping][1]
                stack += reversed(edges[mapping])
        try:
            graphlib.TopologicalSorter(edges).prepare()
        except graphlib.CycleError as error:
            cycle = (f"{dataset.name!r} in {dataset.path!r}" for dataset, _ in error.args[1][::-1])
            raise OSError(
                f"cyclic virtual dataset: {' -> '.join(cycle)}. "
                "Create it again with sources that do not lead back to it"
            ) from None
        return merge_traces(self._vertices[mapping][0] for mapping in edges)

    def _resolve_mapping(
        self, dataset: _VirtualDataset, index: int
    ) -> tuple[SourceTrace, list[_Mapping]]:
        traces, children, gap = [], list[_Mapping](), 0
        for file_name, name in dataset.list_sources(index):
            if (key := (dataset, file_name, name)) not in self._sources:
                self._sources[key] = self._open_source(*key)
            trace, source = self._sources[key]
            traces.append(trace)
            if source:
                get_space = dataset.properties.get_virtual_srcspace
                bounds = _get_bounds(get_space, index, len(source.shape))
                children += ((source, child) for child in source.find_mappings(bounds))
            if (gap := gap + 1 if trace.missing else 0) > dataset.max_gap:
                break
        return merge_traces(traces), children

    def _open_source(
        self, parent: _VirtualDataset, file_name: str, name: str
    ) -> tuple[SourceTrace, _VirtualDataset | None]:
        """Return the trace of this source alone, and its metadata if it is virtual."""
        with overlooking(*HDF5_ERRORS), parent.open_source_file(file_name) as file:
            dataset = h5d.open(file, as_bytes(name))
            origin, home = identify(file), identify(h5i.get_file_id(dataset))
            files = [] if may_change(file) else list(filter(None, (origin, home)))
            if not is_virtual(dataset):
                return SourceTrace([(origin, name)] if origin else [], files, []), None
            source = _VirtualDataset(dataset, name, retain_file=file is parent.file)
            return SourceTrace([], files, []), self._datasets.setdefault(source.key, source)
        return SourceTrace([], [], [f"{name!r} in {file_name!r}"]), None
