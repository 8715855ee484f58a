"""Where every byte of an array is: plain tables, which pickle, save and feed the native core.

An array is one or more *parts* joined on axis 0, and a part is one HDF5 dataset.
"""

import dataclasses
import os
import time
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.names import as_bytes
from h5fast._base.pickles import picklable
from h5fast._model.description import BEING_WRITTEN, CHUNK, Description, Layout, Shape, native_order
from h5fast._storage import SETTLED_NS
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import below, within
from h5fast._storage.urls import Url, folder_of


def _integers(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, "<i8") for name in names])


# These mirror the records in csrc/plan/layout.h and csrc/storage/local.h.
PART = _integers(
    "end_row", "file", "origin", "name_begin", "name_end", "layout", "first_chunk", "chunk_count",
    "offset",
)  # fmt: skip
FILE = _integers("path_begin", "path_end", "size", "mtime_ns", "header_hash")
SEEN = _integers("inode", "ctime_ns")
EXTENT = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4")])
EXTENT_RANGE = _integers("begin", "end")

# The tables of an index, as they are saved.
TABLES = {
    "parts": PART,
    "chunks": CHUNK,
    "files": FILE,
    "names": np.dtype("u1"),
    "paths": np.dtype("u1"),
    "breaks": np.dtype("<i8"),
}


class RowType(NamedTuple):
    """What parts must agree on, and the part that it was taken from."""

    shape: Shape
    dtype: np.dtype[Any]
    rows: int
    path: str
    name: str


@picklable
@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    row_shape: Shape
    dtype: np.dtype[Any]  # of the first part with rows; the others may differ in byte order
    folder: str  # where relative paths start
    layouts: tuple[Layout, ...]
    parts: NDArray[Any]
    chunks: NDArray[Any]
    files: NDArray[Any]
    names: NDArray[np.uint8]
    paths: NDArray[np.uint8]
    breaks: NDArray[np.int64]  # rows inside parts that no window may cross
    seen: NDArray[Any]
    # The bytes that HDF5 read to make the tables, by which a copy of a file is verified: each
    # file's rows in `extents`. Indexes that were built together share `extents`.
    extent_ranges: NDArray[Any] | None = None
    extents: NDArray[Any] | None = None

    def __post_init__(self) -> None:
        # When its files were opened, which matters if they were young: see csrc/storage/local.h.
        vars(self)["indexed_ns"] = time.time_ns()

    @cached_property
    def shape(self) -> Shape:
        return (int(self.parts["end_row"][-1]), *self.row_shape)

    @cached_property
    def bounds(self) -> NDArray[np.int64]:
        """The first row of each part, then the number of rows."""
        return np.concatenate([[0], self.parts["end_row"]])

    @cached_property
    def link_files(self) -> list[int]:
        """The files that no part names: they only decided where links lead."""
        unnamed = np.ones(len(self.files), bool)
        unnamed[self.parts["file"]] = unnamed[self.parts["origin"]] = False
        return np.flatnonzero(unnamed).tolist()

    def identity(self, file: int) -> FileIdentity:
        begin, end, *stamp = self.files[file].item()
        path = within(self.folder, os.fsdecode(self.paths[begin:end].tobytes()))
        return FileIdentity(path, *stamp, *self.seen[file].item())

    def part(self, number: int) -> Description:
        end_row, file, origin, begin, end, layout, first, count, offset = self.parts[number].item()
        first_row = int(self.parts["end_row"][number - 1]) if number else 0
        return Description(
            self.identity(origin),
            self.names[begin:end].tobytes().decode(errors="surrogateescape"),
            self.identity(file),
            (end_row - first_row, *self.row_shape),
            self.dtype,
            self.layouts[layout],
            offset,
            self.chunks[first : first + count],
            writable=self.layouts[layout].reason == BEING_WRITTEN,
            link_files=self._remote_link_files if self.layouts[layout].kind == "external" else (),
        )

    @cached_property
    def _remote_link_files(self) -> tuple[FileIdentity, ...]:
        """These include the files of external storage, whose reads are pinned to them."""
        return tuple(map(self.identity, self.link_files)) if isinstance(self.folder, Url) else ()

    def first_with_rows(self) -> int:
        return int(np.argmax(self.parts["end_row"] > 0))

    @cached_property
    def open_files(self) -> _core.LocalFiles | _core.RemoteFiles:
        if isinstance(self.folder, Url):
            from h5fast._storage.remote.orders import core_files

            names = (self.identity(file).path for file in range(len(self.files)))
            return core_files(self.folder, self.paths, self.files, names)
        tables = self.paths, self.files, self.seen
        files = _core.LocalFiles(os.fsencode(self.folder), *tables, vars(self)["indexed_ns"])
        if self.extent_ranges is not None and self.extents is not None:
            files.set_metadata_extents(self.extent_ranges, self.extents)
        # Racing threads get the first result, so that `close` reaches the descriptors of `core`.
        return vars(self).setdefault("open_files", files)

    @cached_property
    def core(self) -> _core.Index:
        return self.core_over(None)

    def has_extents(self, file: int) -> bool:
        return self.extent_ranges is not None and bool(self.extent_ranges["end"][file] >= 0)

    def verify_file(self, file: int) -> None:
        """Raise `FileChangedError` if the file has metadata extents, and they have changed."""
        if self.has_extents(file) and self.files["size"][file] >= 0:
            assert isinstance(self.open_files, _core.LocalFiles)
            self.open_files.check_file(file)

    def core_over(self, fetched: NDArray[np.uint8] | None) -> _core.Index:
        """The native core's view of the tables. Chunk offsets point into `fetched`, if given."""
        layouts = [
            None if each.reason or each.kind == "virtual" else (*each[1:5], each.heap)
            for each in self.layouts
        ]
        size, item_type = self.dtype.itemsize, None
        if self.dtype.hasobject and (first := _first_in_heap(self.layouts)):
            size, item_type = first.stored_size(self.dtype), _item_type(self.dtype)
        tables = self.parts, self.chunks, self.names
        files = self.open_files if fetched is None else _core.MemoryFiles(fetched, self.open_files)
        core = _core.Index(self.shape, size, layouts, *tables, files, item_type)
        core.set_opened_ns(vars(self)["indexed_ns"])
        return core

    def __reduce__(self) -> tuple[Any, ...]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        values["seen"] = self.seen.copy()
        values["seen"]["inode"] = 0
        return index_from_tables, (values,)


def index_from_tables(values: dict[str, Any]) -> Index:
    # Arrays that travel out of band, as under Dask, can arrive read-only and unaligned.
    tables: dict[str, Any] = {
        name: np.require(table, requirements=["C", "O", "W"])
        for name, table in values.items()
        if isinstance(table, np.ndarray)
    }
    return Index(**values | tables)


def index_of(parts: Sequence[Description], folder: str = "/") -> Index:
    """Join datasets whose chunk indexes were walked. Paths below `folder` become relative."""
    row_type = _common([_row_type(part) for part in parts])
    if isinstance(parts[0].origin.path, Url) and not isinstance(folder, Url):
        folder = ""
    layouts: dict[Layout, int] = {}
    files: dict[FileIdentity, int] = {}
    name_spans: dict[str, tuple[int, int]] = {}
    names, paths = bytearray(), bytearray()
    part_rows, file_rows, breaks, tables = [], [], [], []
    row = chunk = 0
    for part in parts:
        for file in (part.origin, part.file, *part.link_files):
            if file not in files:
                files[file] = len(files)
                begin = len(paths)
                paths += os.fsencode(below(folder, file.path))
                file_rows.append((begin, len(paths), *file[1:4]))
        if part.name not in name_spans:
            begin = len(names)
            names += as_bytes(part.name)
            name_spans[part.name] = begin, len(names)
        count = 0 if part.chunk_table is None else len(part.chunk_table)
        if count:
            tables.append(part.chunk_table)
        breaks += [row + at for at in part.breaks]
        row += part.shape[0] if part.shape else 0
        layout = layouts.setdefault(part.layout, len(layouts))
        homes = files[part.file], files[part.origin]
        part_rows.append((row, *homes, *name_spans[part.name], layout, chunk, count, part.offset))
        chunk += count
    # A part without rows may have any shape and type, so the core must never see its layout.
    used = {
        entry[5]
        for entry, part in zip(part_rows, parts, strict=True)
        if any((part.shape or (0,))[:1])
    }
    kept = [
        layout if number in used else layout.left_to_h5py("it holds no values")
        for layout, number in layouts.items()
    ]
    return Index(
        row_type.shape,
        row_type.dtype,
        _leading_to(folder, [file.path for file in files]),
        _with_equal_references(kept),
        np.array(part_rows, PART),
        _join_tables(tables, CHUNK),
        np.array(file_rows, FILE),
        np.frombuffer(bytes(names), np.uint8),
        np.frombuffer(bytes(paths), np.uint8),
        np.array(breaks, np.int64),
        np.array([file[4:] for file in files], SEEN),
    )


_of_files: weakref.WeakValueDictionary[tuple[FileIdentity, int], Index] = (
    weakref.WeakValueDictionary()
)
_NO_CHUNKS = np.empty(0, CHUNK)


def index_of_one(part: Description, opened_ns: int) -> Index:
    """`index_of([part])`. The datasets of a file, which can be many, share its descriptor."""
    file, shape = part.file, part.shape
    # An identity that was pickled has yet to learn its inode, which may differ for each handle.
    if (
        not (file.inode and shape and shape[0])
        or file != part.origin
        or part.link_files
        or part.breaks
    ):
        return index_of([part])
    key = file, opened_ns if opened_ns - file.ctime_ns < SETTLED_NS else 0
    if (first := _of_files.get(key)) is None:
        first = index_of([part.replace(chunk_table=None)])
        vars(first)["indexed_ns"] = opened_ns
        first = _of_files.setdefault(key, first)
    name = as_bytes(part.name)
    chunks = _NO_CHUNKS if part.chunk_table is None else part.chunk_table
    index = object.__new__(Index)
    vars(index).update(
        vars(first),
        row_shape=shape[1:],
        dtype=part.dtype,
        layouts=(part.layout,),
        parts=np.array([(shape[0], 0, 0, 0, len(name), 0, 0, len(chunks), part.offset)], PART),
        chunks=chunks,
        names=np.frombuffer(name, np.uint8),
        shape=shape,
        open_files=first.open_files,
        _first_of_file=first,
    )
    return index


def concatenate(indexes: Sequence[Index]) -> Index:
    """Join indexes that have the same folder."""
    if len(indexes) == 1:
        return indexes[0]
    firsts = [index.part(index.first_with_rows()) for index in indexes]
    row_type = _common([_row_type(part) for part in firsts])
    layouts: dict[Layout, int] = {}
    tables: dict[str, list[NDArray[Any]]] = {name: [] for name in (*TABLES, "seen")}
    before = dict.fromkeys(tables, 0)
    rows = 0
    for index in indexes:
        parts, files = index.parts.copy(), index.files.copy()
        renumbered = [layouts.setdefault(layout, len(layouts)) for layout in index.layouts]
        parts["layout"] = np.array(renumbered)[parts["layout"]]
        parts["end_row"] += rows
        parts["first_chunk"] += before["chunks"]
        for table, columns, shift in (
            (parts, ("file", "origin"), before["files"]),
            (parts, ("name_begin", "name_end"), before["names"]),
            (files, ("path_begin", "path_end"), before["paths"]),
        ):
            for column in columns:
                table[column] += shift
        shifted = {"parts": parts, "files": files, "breaks": index.breaks + rows}
        for name, pieces in tables.items():
            pieces.append(shifted.get(name, getattr(index, name)))
            before[name] += len(pieces[-1])
        rows += index.shape[0]
    joined = {name: _join_tables(pieces, pieces[0].dtype) for name, pieces in tables.items()}
    kept = _with_equal_references(list(layouts))
    folder = _leading_to(indexes[0].folder, [index.folder for index in indexes])
    return Index(row_type.shape, row_type.dtype, folder, kept, **joined)


def _leading_to(folder: str, paths: list[Any]) -> str:
    """A remote folder holds the credentials of just these."""
    return folder_of(folder, paths) if isinstance(paths[0], Url) else folder


def _first_in_heap(layouts: Sequence[Layout]) -> Layout | None:
    return next((each for each in layouts if each.heap and not each.reason), None)


def _with_equal_references(layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """The stored elements of one array all have the same size."""
    first = _first_in_heap(layouts)
    reason = "its file's addresses have another size than those of the files before it"
    return tuple(
        each.left_to_h5py(reason)
        if first and first.heap and each.heap and each.heap[1] != first.heap[1]
        else each
        for each in layouts
    )


def _item_type(dtype: np.dtype[Any]) -> Any:
    """What h5py makes variable-length values of. It gives numbers their plainest type."""
    items = h5py.check_vlen_dtype(dtype)
    if not isinstance(items, np.dtype):
        return items and bytes
    return np.dtype(items.char) if items.kind in "biufc" else native_order(items)


def _join_tables(tables: Sequence[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if len(tables) == 1:
        return tables[0]
    # As bytes, because NumPy copies records field by field.
    raw = [table.view(np.uint8) for table in tables]
    return np.concatenate(raw).view(dtype) if raw else np.empty(0, dtype)


def _row_type(part: Description) -> RowType:
    if part.shape == ():
        raise ValueError(
            f"{part.name!r} in {part.origin.path!r} is a scalar, which has no rows to join; "
            "read it from each file alone"
        )
    shape = part.shape or (0,)
    return RowType(shape[1:], part.dtype, shape[0], part.origin.path, part.name)


def _common(types: list[RowType]) -> RowType:
    with_rows = [each for each in types if each.rows] or types[:1]
    first = with_rows[0]
    for other in with_rows[1:]:
        if other.shape != first.shape:
            found, expected = f"rows of shape {other.shape}", str(first.shape)
        elif not same_type(other.dtype, first.dtype):
            found, expected = f"type {type_name(other.dtype)}", type_name(first.dtype)
        else:
            continue
        raise ValueError(
            f"cannot join {other.name!r} in {other.path!r}: it has {found}, "
            f"but {first.name!r} in {first.path!r} has {expected}"
        )
    return first


def same_type(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    """Whether they differ at most in byte order."""
    return (a == b or native_order(a) == native_order(b)) and _meaning(a) == _meaning(b)


def _meaning(dtype: np.dtype[Any]) -> object:
    """What h5py notes beside a type: the names of an enum, or what an object holds."""
    if dtype.subdtype:
        return _meaning(dtype.base)
    if dtype.names:
        members = {name: _meaning(dtype[name]) for name in dtype.names}
        return {name: each for name, each in members.items() if each is not None} or None
    if not dtype.metadata:
        return None
    if dtype.kind == "O" and h5py.check_string_dtype(dtype):
        return "string"
    if (base := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {native_order(base)}"
    return h5py.check_enum_dtype(dtype)


def type_name(dtype: np.dtype[Any]) -> str:
    meaning = _meaning(dtype)
    return str(dtype) if meaning is None else f"{dtype} ({meaning})"
