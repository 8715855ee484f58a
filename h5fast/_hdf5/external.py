"""Keeping HDF5 from reading this machine's files on a remote file's behalf.

HDF5 opens the files of external storage itself, past any driver. So such a dataset is read through
a *stand-in*: a contiguous one, in a made-up file whose values are those of the files beside it.
"""

import errno
import io
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import h5py
from h5py import h5d, h5g, h5i, h5p

from h5fast._base.errors import from_storage, overlooking
from h5fast._base.names import as_bytes
from h5fast._hdf5.library import is_chunked, is_virtual
from h5fast._hdf5.links import source_names, sources_by_block, spelled_out
from h5fast._hdf5.opening import Opening, has_driver, open_through, opening_of
from h5fast._storage.identity import FileIdentity


def readable(
    dataset: h5py.Dataset, check_cycles: bool = True, pinned_files: Sequence[FileIdentity] = ()
) -> h5py.Dataset:
    """The dataset from which to read this one's values. Every such read goes through here.

    `check_cycles` opens all virtual sources. A caller that has traced them already passes False.
    External storage that is among `pinned_files` is read in that version only.
    """
    found = readable_id(dataset.id, check_cycles, pinned_files)
    return dataset if found is dataset.id else h5py.Dataset(found, readonly=True)


def readable_id(
    dataset: h5d.DatasetID, check_cycles: bool = True, pinned_files: Sequence[FileIdentity] = ()
) -> h5d.DatasetID:
    if check_cycles and is_virtual(dataset):
        # `virtual_sources` opens files, and opening a file imports this module.
        from h5fast._hdf5.virtual_sources import trace_sources

        trace_sources(dataset)
    if not has_driver() or (opening := opening_of(h5i.get_file_id(dataset))) is None:
        return dataset
    if (address := h5g.get_objinfo(dataset).objno[0]) in opening.safe_to_read:
        return dataset
    # The creation properties can be unreadable, so they are requested only if they may matter.
    is_in_file = is_chunked(dataset) or _has_contiguous_storage(dataset)
    if not is_in_file and (properties := dataset.get_create_plist()).get_external_count():
        return _stand_in(dataset, properties, opening, pinned_files)
    if is_virtual(dataset):
        _require_no_external_source(dataset, opening, set())
    opening.safe_to_read.add(address)
    return dataset


def identify_external_files(dataset: h5d.DatasetID, properties: Any) -> tuple[FileIdentity, ...]:
    """Return the files of a remote dataset's external storage, absent ones too. Else nothing."""
    if (opening := opening_of(h5i.get_file_id(dataset))) is None:
        return ()
    segments = map(properties.get_external, range(properties.get_external_count()))
    opening.look_for(names := dict.fromkeys(os.fsdecode(name) for name, _, _ in segments))
    return tuple(opening.reached[url] for url in map(opening.reader.file.url.beside, names) if url)


def _has_contiguous_storage(dataset: h5d.DatasetID) -> bool:
    """Without storage in its file, a dataset's offset is None or the user block's last byte."""
    user_block_size = h5i.get_file_id(dataset).get_create_plist().get_userblock()
    return bool((dataset.get_offset() or 0) > user_block_size)


def _refusal(opening: Opening, why: str) -> OSError:
    return from_storage(errno.ENOTSUP, f"{why}, which only a local file may", opening.identity.path)


def _require_no_external_source(dataset: Any, opening: Opening, seen: set[object]) -> None:
    sources = set(source_names(dataset.get_create_plist()))
    opening.look_for({spelled_out(file) for file, _ in sources} - {"."})
    for file, name in sources:
        for source_file, source_name in sources_by_block(file, name):
            holder = opening if file == "." else opening.linked(source_file)
            if holder is None or not _is_source(holder, source_name, seen):
                break


def _is_source(holder: Opening, name: str, seen: set[object]) -> bool:
    if (holder.identity, name) in seen:
        return True
    seen.add((holder.identity, name))
    source = None
    with overlooking(KeyError, OSError, ValueError):
        source = h5d.open(open_through(holder, holder.name).id, as_bytes(name))
    if source is None:
        return False
    properties, home = source.get_create_plist(), opening_of(h5i.get_file_id(source)) or holder
    if properties.get_external_count():
        raise _refusal(home, f"A virtual dataset has {name!r} in external storage as its source")
    if properties.get_layout() == h5d.VIRTUAL:
        _require_no_external_source(source, home, seen)
    return True


class _MadeUpFile(io.RawIOBase):
    """h5py writes it as a file object, and then reads it as an opening. Gaps are zeros."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self.parts: list[tuple[int, int, Callable[[int, int], bytes]]] = []

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, given: Any) -> int:
        start, content = self._position, bytes(given)
        self.parts.append((start, len(content), lambda at, size: content[at : at + size]))
        self.size = max(self.size, start + len(content))
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        self.size = size or 0
        return self.size

    def open(self, _: bytes) -> _MadeUpFile:
        return self

    def read(self, start: int, size: int, _: bool) -> bytes:  # type: ignore[override]
        content = bytearray(size)
        for first, length, read in self.parts:
            low, high = max(first, start), min(first + length, start + size)
            if low < high:
                found = read(low - first, high - low)
                content[low - start : low - start + len(found)] = found
        return bytes(content)


def _stand_in(
    dataset: h5d.DatasetID, properties: Any, opening: Opening, pinned_files: Sequence[FileIdentity]
) -> h5d.DatasetID:
    kind, made = dataset.get_type(), _MadeUpFile()
    if dataset.dtype.hasobject:
        raise _refusal(opening, "It keeps variable-length data or references in external storage")
    contiguous = h5p.create(h5p.DATASET_CREATE)
    contiguous.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    contiguous.set_fill_time(h5d.FILL_TIME_NEVER)
    with h5py.File(made, "w") as file:
        space = h5py.h5s.create_simple(dataset.shape) if dataset.shape else dataset.get_space()
        start = h5d.create(file.id, b"values", kind.copy(), space, contiguous).get_offset() or 0
    end = start + math.prod(dataset.shape or ()) * kind.get_size()
    for name, offset, size in map(properties.get_external, range(properties.get_external_count())):
        if (size := min(size, end - start)) > 0:
            read = _reading(opening, os.fsdecode(name), offset, pinned_files)
            made.parts.append((start, size, read))
            start += size
    return h5d.open(open_through(made, "stand-in").id, b"values")


def _reading(
    opening: Opening, name: str, offset: int, pinned_files: Sequence[FileIdentity]
) -> Callable[[int, int], bytes]:
    url = opening.reader.file.url.beside(name)
    # By name only, since the paths of an index do not keep each file's own query.
    pinned = next((file for file in pinned_files if str(file.path) == str(url)), None)

    def read(at: int, size: int) -> bytes:
        stored = (
            Opening(pinned._replace(path=url), name) if pinned and url else opening.linked(name)
        )
        if stored is None or stored.size < 0:
            cause = f"Its external storage {name!r} is not beside it"
            raise from_storage(errno.ENOENT, cause, opening.identity.path)
        return stored.reader.read(offset + at, size)

    return read
