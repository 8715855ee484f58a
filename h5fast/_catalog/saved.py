"""The file that keeps indexes between runs. docs/reference/formats.md describes it."""

import contextlib
import dataclasses
import errno
import fcntl
import functools
import hashlib
import json
import mmap
import os
import re
import secrets
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import FileChangedError, overlooking, raise_unless_from_file
from h5fast._base.lru import Lru
from h5fast._hdf5.files import reopened
from h5fast._model.description import BEING_WRITTEN, Heap, Layout
from h5fast._model.index import EXTENT, EXTENT_RANGE, SEEN, TABLES, Index
from h5fast._storage import SETTLED_NS, for_each_file, storage_of
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import common_folder
from h5fast._storage.urls import Url
from h5fast._stores.revalidate import revalidate_files
from h5fast._stores.witnesses import Witnesses

VERSION = 3
_MAGIC = b"\x89H5FIDX\n"
_PREFIX = struct.Struct("<8sIIQ")  # magic, version, CRC-32 of the header, its length
_ALIGNMENT = 64
# What follows an index's name in those of the files that stand beside it while it is built.
PASSING = re.compile(r"\.([0-9a-f]{8}\.partial|h5fast-lock)$")
MOST_HEADER_BYTES = 256 * 2**20
# The tables by which a file with another ctime is verified. Version 3 added them.
_VERIFICATION = {"ctimes": np.dtype("<i8"), "extent_ranges": EXTENT_RANGE, "extents": EXTENT}
_UNTRUSTED_CTIME = -1
_PARSE_ERRORS = (
    ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error,
)  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _MappedIndex(Index):
    """Pickles as the place where it is saved, so that all workers share one mapping."""

    place: tuple[str, str, int]  # path, name, checksum

    def __reduce__(self) -> tuple[Any, ...]:
        # Loading a pickle must send no request, since it may lack the credentials.
        if isinstance(self.place[0], Url):
            values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Index)}
            return Index(**values).__reduce__()
        return mapped_index, (*self.place, self.folder, self.dtype)


def mapped_index(path: str, name: str, checksum: int, folder: str, dtype: Any) -> Index:
    saved = SavedIndex.open(path)
    if saved is None or saved.checksums.get(name) != checksum:
        raise FileChangedError(f"the index {path!r} was rebuilt or removed; open the files again")
    return saved.tables(name, folder, dtype)


class _Directory(NamedTuple):
    """What the headers of an index's segments say, up to the offset `end`."""

    listing: str
    arrays: dict[str, tuple[int, Any]]  # by name: the offset of its segment's tables, and its entry
    checksums: dict[str, int]
    last_offset: int  # of the last segment
    last_prefix: bytes
    end: int


# By path. Parsing every header for each added name would take quadratic time.
_directories: Lru[_Directory] = Lru(8)


class SavedIndex:
    def __init__(
        self, path: str, memory: mmap.mmap | bytes, mtime_ns: int, directory: _Directory
    ) -> None:
        self._path = path
        self._memory = memory
        self._directory = directory
        # It applies to the names that have neither `verification` tables nor their own `built`.
        self._built = {"version": _PREFIX.unpack_from(memory)[1], "mtime_ns": mtime_ns}
        self.checksums = directory.checksums

    @staticmethod
    def open(path: str) -> SavedIndex | None:
        """None if there is no such file yet."""
        memory, mtime_ns = _contents(path)
        if memory is None:
            return None
        with _damage_in(path):
            version = _PREFIX.unpack_from(memory)[1]
        if not 1 <= version <= VERSION:
            raise ValueError(
                f"{path!r} is an index in format {version}, which this h5fast does not know; "
                "upgrade h5fast, or delete the file to have it rebuilt"
            )
        directory = _directories.get(path)
        if directory is None or not _is_directory_of(directory, memory):
            with _damage_in(path):
                directory = _read_segment(memory, None)
        # A later segment can be incomplete. Its names are then added again when they are used.
        if directory.end < len(memory):
            arrays, checksums = dict(directory.arrays), dict(directory.checksums)
            directory = directory._replace(arrays=arrays, checksums=checksums)
        with overlooking(*_PARSE_ERRORS):
            while directory.end < len(memory):
                directory = _read_segment(memory, directory)
        if directory.last_offset:
            _directories.put(path, directory)
        return SavedIndex(path, memory, mtime_ns, directory)

    def add(self, indexes: Mapping[str, Index]) -> None:
        """Append one segment. The caller is `building` this index."""
        directory = self._directory
        previous = _PREFIX.unpack(directory.last_prefix)[2]
        if _PREFIX.unpack_from(self._memory)[1] < VERSION:
            # Its only header lacks the size of the tables.
            header, tables_at = _read_header(self._memory, 0)
            for entry in header["arrays"].values():
                entry["built"] = self._built
            tables = self._memory[tables_at:]
            blocks = _pack_segment(header, [tables])
            previous = _PREFIX.unpack_from(blocks[0])[2]
            return _replace_file(self._path, blocks + _encode(indexes, {"previous": previous}))
        blocks = _encode(indexes, {"previous": previous})
        if not isinstance(self._path, Url) and os.access(self._path, os.W_OK):
            with open(self._path, "a+b", buffering=0) as file:
                size, segment = os.fstat(file.fileno()).st_size, b"".join(blocks)
                prefix = os.pread(file.fileno(), _PREFIX.size, directory.last_offset)
                is_unchanged = (size, prefix) == (directory.end, directory.last_prefix)
                # One `write`, so that writers cannot interleave where locks do not work.
                if is_unchanged and file.write(segment) == len(segment):
                    return os.fsync(file.fileno())
        return _replace_file(self._path, [self._memory[: directory.end], *blocks])

    def is_of(self, paths: Sequence[str]) -> bool:
        return self._directory.listing == _listing(paths)

    def load(self, name: str, paths: Sequence[str]) -> Index:
        """Opens one data file, for the type, which NumPy can only save as a pickle."""
        index = self.tables(name, common_folder(paths), np.dtype("u1"))
        with _damage_in(self._path):
            first = index.part(index.first_with_rows())
            unread = list(Witnesses.of(index).files)
            # No read of a remote file's chunks would show that a link to it has changed.
            if isinstance(index.folder, Url):
                links = index.parts["origin"][index.parts["origin"] != index.parts["file"]]
                unread += {first.origin, *map(index.identity, np.unique(links))}
        with for_each_file(FileIdentity.confirm, unread, paths[0]) as confirmations:
            list(confirmations)
        # The type comes from this file, though a read may fetch nothing from it.
        first_file = int(index.parts["file"][index.first_with_rows()])
        index.verify_file(first_file)
        with reopened(first.replace(as_stored=True)) as dataset:
            index = dataclasses.replace(index, dtype=dataset.dtype)
        revalidate_files(index, [first_file])
        return index

    def tables(self, name: str, folder: str, dtype: np.dtype[Any]) -> Index:
        with _damage_in(self._path):
            tables_at, entry = self._directory.arrays[name]
            tables = _map_tables(self._memory, tables_at, entry, TABLES)
            seen = np.zeros(len(tables["files"]), SEEN)
            if "verification" in entry:
                tables |= _map_tables(self._memory, tables_at, entry["verification"], _VERIFICATION)
                seen["ctime_ns"] = tables.pop("ctimes")
                if len(tables["extent_ranges"]) != len(seen):
                    raise ValueError("extent_ranges and files differ in length")
            index = _MappedIndex(
                tuple(map(_natural, entry["row_shape"])),
                dtype,
                folder,
                tuple(map(_layout, entry["layouts"])),
                seen=seen,
                place=(self._path, name, entry["checksum"]),
                **tables,
            )
            targets = {"layout": index.layouts, "file": index.files, "origin": index.files}
            for column, target in targets.items():
                numbers = index.parts[column]
                if numbers.min() < 0 or numbers.max() >= len(target):
                    raise ValueError(f"a part has no {column}")
            if (index.bounds[1:] < index.bounds[:-1]).any():
                raise ValueError("its rows are out of order")
            if ((index.breaks < 0) | (index.breaks > index.shape[0])).any():
                raise ValueError("a source begins outside its rows")
            if "verification" not in entry and not isinstance(folder, Url):
                _bound_ctimes(index, **entry.get("built", self._built))
            return index


def _bound_ctimes(index: Index, version: int, mtime_ns: int) -> None:
    """Have h5py revalidate each file whose ctime is later than the index file's `mtime_ns`."""
    ctimes = index.seen["ctime_ns"]
    ctimes[index.files["size"] >= 0] = min(-mtime_ns, _UNTRUSTED_CTIME)
    # Version 1 may omit the files that links pass through, so its links are followed again.
    if version == 1:
        origins = index.parts["origin"]
        ctimes[origins[origins != index.parts["file"]]] = _UNTRUSTED_CTIME


def _map_tables(
    memory: mmap.mmap | bytes, tables_at: int, entry: Any, records: Mapping[str, np.dtype[Any]]
) -> dict[str, NDArray[Any]]:
    tables, checksum = {}, 0
    for table, record in records.items():
        offset, count = map(_natural, entry["tables"][table])
        tables[table] = np.frombuffer(memory, record, count, tables_at + offset)
        checksum = zlib.crc32(tables[table].view(np.uint8).data, checksum)
    if checksum != entry["checksum"]:
        raise ValueError("a checksum does not match")
    return tables


def _contents(path: str) -> tuple[mmap.mmap | bytes | None, int]:
    """Return the index's bytes, or None if there is none; and its mtime, or 0 if it is remote."""
    if isinstance(path, Url):
        found = FileIdentity.of_any(path)
        return _downloaded(found) if found.size > 0 and is_index(path, found[1:3]) else None, 0
    if not is_index(path):
        return None, 0
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        return memory, os.fstat(file.fileno()).st_mtime_ns


@functools.lru_cache(1)
def _downloaded(index: FileIdentity) -> bytes:
    return index.open_bytes().read()


def is_index(path: str, pin: tuple[int, int] | None = None) -> bool:
    """False if nothing is there. Raises if something else is, which must not be overwritten."""
    try:
        with storage_of(path).open_bytes(path, pin) as file:
            start = file.read(len(_MAGIC))
    except FileNotFoundError:
        return False
    if start and start != _MAGIC:
        raise ValueError(f"{path!r} exists and is not an h5fast index; choose another path")
    return bool(start)


def save(path: str, paths: Sequence[str], indexes: Mapping[str, Index]) -> None:
    """Write an index of one segment."""
    _replace_file(path, _encode(indexes, {"listing": _listing(paths)}))


def _encode(indexes: Mapping[str, Index], header: dict[str, Any]) -> list[Any]:
    """The blocks of bytes of one segment."""
    if any(each.reason == BEING_WRITTEN for index in indexes.values() for each in index.layouts):
        raise OSError("this process has one of the files open for writing")
    arrays, blocks, size = {}, [], 0
    offsets: dict[int, int] = {}  # by a table's id, since arrays share their extents

    def add_tables(tables: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        nonlocal size
        locations, checksum = {}, 0
        for name, rows in tables.items():
            block = rows.view(np.uint8).data
            if id(rows) not in offsets:
                offsets[id(rows)] = size
                blocks.append(block)  # this keeps `rows`, and so its id, alive
                size += _aligned(rows.nbytes)
            locations[name] = offsets[id(rows)], len(rows)
            checksum = zlib.crc32(block, checksum)
        return {"tables": locations, "checksum": checksum}

    for name, index in indexes.items():
        layouts = [each._asdict() | {"fill": each.fill.hex()} for each in index.layouts]
        entry = {"row_shape": index.row_shape, "layouts": layouts}
        arrays[name] = entry | add_tables({table: getattr(index, table) for table in TABLES})
        if not isinstance(index.folder, Url):
            # A recently modified file can change again and keep its ctime.
            ctimes = index.seen["ctime_ns"].copy()
            ctimes[ctimes > vars(index)["indexed_ns"] - SETTLED_NS] = _UNTRUSTED_CTIME
            ranges, extents = index.extent_ranges, index.extents
            if ranges is None or extents is None:
                ranges, extents = np.full(len(ctimes), -1, EXTENT_RANGE), np.empty(0, EXTENT)
            tables = zip(_VERIFICATION, (ctimes, ranges, extents), strict=True)
            arrays[name]["verification"] = add_tables(dict(tables))
    return _pack_segment(header | {"arrays": arrays}, blocks)


def _pack_segment(header: dict[str, Any], tables: list[Any]) -> list[Any]:
    size = sum(_aligned(len(table)) for table in tables)
    text = json.dumps(header | {"size": size}).encode()
    prefix = _PREFIX.pack(_MAGIC, VERSION, zlib.crc32(text), len(text))
    return [
        part
        for block in (prefix + text, *tables)
        for part in (block, bytes(_aligned(len(block)) - len(block)))
    ]


def _read_header(memory: mmap.mmap | bytes, offset: int) -> tuple[Any, int]:
    """The header of the segment at `offset`, and the offset of its tables."""
    _, _, checksum, length = _PREFIX.unpack_from(memory, offset)
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {MOST_HEADER_BYTES} bytes")
    start = offset + _PREFIX.size
    text = memory[start : start + length]
    if zlib.crc32(text) != checksum:
        raise ValueError("its header's checksum does not match")
    return json.loads(text), _aligned(start + length)


def _read_segment(memory: mmap.mmap | bytes, previous: _Directory | None) -> _Directory:
    """The directory that also has the segment after `previous`, whose dicts it updates."""
    offset = previous.end if previous else 0
    header, tables_at = _read_header(memory, offset)
    end = tables_at + _natural(header["size"]) if "size" in header else len(memory)
    arrays = {name: (tables_at, entry) for name, entry in header["arrays"].items()}
    checksums = {name: entry["checksum"] for name, entry in header["arrays"].items()}
    prefix = memory[offset : offset + _PREFIX.size]
    if previous is None:
        return _Directory(header["listing"], arrays, checksums, offset, prefix, end)
    if (
        not offset < end <= len(memory)
        or header["previous"] != _PREFIX.unpack(previous.last_prefix)[2]
    ):
        raise ValueError(f"the segment at offset {offset} is incomplete or out of sequence")
    if end == len(memory):
        # After a crash, a file can have its new size and zeros in place of the appended bytes.
        for entry in header["arrays"].values():
            _map_tables(memory, tables_at, entry, TABLES)
            if "verification" in entry:
                _map_tables(memory, tables_at, entry["verification"], _VERIFICATION)
    previous.arrays.update(arrays)
    previous.checksums.update(checksums)
    return previous._replace(last_offset=offset, last_prefix=prefix, end=end)


def _is_directory_of(directory: _Directory, memory: mmap.mmap | bytes) -> bool:
    """Each header holds the CRC-32 of the one before it, so the last prefix identifies them all."""
    prefix = memory[directory.last_offset : directory.last_offset + _PREFIX.size]
    return prefix == directory.last_prefix and directory.end <= len(memory)


def _replace_file(path: str, padded: list[Any]) -> None:
    """Readers see the old file or the new one, whole."""
    if isinstance(path, Url):
        from h5fast._storage.remote import transport

        return transport.store(path, b"".join(padded))
    partial = f"{path}.{secrets.token_hex(4)}.partial"
    try:
        with open(partial, "xb") as file:
            file.writelines(padded)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


@contextlib.contextmanager
def building(path: str) -> Iterator[None]:
    """Lets one rank build while the others wait. Without locks, each builds the same file."""
    with contextlib.ExitStack() as stack:
        if not isinstance(path, Url):
            with overlooking(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                stack.enter_context(_locked(f"{path}.h5fast-lock"))
        yield


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """NFS locks a folder on one machine only. On all, it locks a file that is open for writing."""
    while True:
        with open(path, "ab") as lock, contextlib.ExitStack() as stack:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                # Where locks do not work, nobody holds this one.
                if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    os.unlink(path)
                raise
            # A child forked meanwhile has the descriptor too, so closing it would not unlock.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            # Each holder removes the file, so whoever waited for that one must lock the next.
            if os.path.exists(path) and os.path.samestat(os.fstat(lock.fileno()), os.stat(path)):
                stack.callback(Path(path).unlink, missing_ok=True)
                yield
                return


def _listing(paths: Sequence[str]) -> str:
    """Names the files by their places below a folder, which may move."""
    start = len(os.path.join(common_folder(paths), ""))
    return hashlib.sha256(os.fsencode("\0".join(path[start:] for path in paths))).hexdigest()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _natural(value: object, limit: int = 2**63) -> int:
    if not isinstance(value, int) or not 0 <= value < limit:
        raise ValueError(f"{value!r} is out of range")
    return value


def _layout(entry: dict[str, Any]) -> Layout:
    if entry["chunks"] is not None and not (entry["chunks"] and all(entry["chunks"])):
        raise ValueError("a chunk has no elements")
    return Layout(
        entry["kind"],
        entry["chunks"] and tuple(map(_natural, entry["chunks"])),
        tuple(
            (_natural(number, 2**16), tuple(_natural(value, 2**32) for value in values))
            for number, values in entry["filters"]
        ),
        bytes.fromhex(entry["fill"]),
        tuple(
            (_natural(kind, 2**16), _natural(offset), _natural(size), _natural(count))
            for kind, offset, size, count in entry["fixups"]
        ),
        entry["reason"],
        tuple((str(name), str(value)) for name, value in entry.get("meaning", ())),
        None if entry.get("heap") is None else _heap(*entry["heap"]),
    )


def _heap(base: object, address_bytes: object, size_bytes: object) -> Heap:
    return _natural(base), _natural(address_bytes, 9), _natural(size_bytes, 9)


@contextlib.contextmanager
def _damage_in(path: str) -> Iterator[None]:
    try:
        yield
    except _PARSE_ERRORS as error:
        raise_unless_from_file(error)
        raise ValueError(
            f"the index {path!r} is damaged ({error}); delete it to have it rebuilt"
        ) from error
