"""Opening remote files and file objects in h5py, through the driver in csrc/python/driver.h."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
from h5py import h5f, h5fd, h5p
from h5py._objects import phil

from h5fast import _core
from h5fast._base.errors import raising_trouble
from h5fast._hdf5.index_hints import IndexHints
from h5fast._hdf5.library import HDF5, ID, call
from h5fast._storage.identity import FileIdentity
from h5fast._storage.urls import Url


class Opening:
    """One version of one file, as HDF5 has it open. h5py's lock guards it."""

    def __init__(
        self, identity: FileIdentity, name: str, reached: dict[str, FileIdentity] | None = None
    ) -> None:
        from h5fast._storage.remote import blocks, transport

        self.identity, self.size = identity, identity.size
        self.reader = blocks.Reader(transport.Pinned(*identity[:3]))  # type: ignore[arg-type]
        self.name = name  # that HDF5 knows it by
        # The files that were looked for from here, however long the chain; absent ones too.
        self.reached = {} if reached is None else reached
        self.safe_to_read: set[int] = set()  # the addresses of datasets: see external.py
        self._hints: IndexHints | None = None
        self._raw_reads: list[tuple[int, int]] | None = None

    def open(self, raw_name: bytes) -> Opening | None:
        """HDF5 tries several folders for a linked file. Only this file's own is accepted."""
        name = os.fsdecode(raw_name)
        if name == self.name:
            return self
        return self.linked(name[len(self._folder) :]) if name.startswith(self._folder) else None

    @property
    def _folder(self) -> str:
        return self.name.rpartition("/")[0] + "/"

    def linked(self, wanted: str) -> Opening | None:
        """The file that this one calls so, if there is one."""
        if (url := self.reader.file.url.beside(wanted)) is None:
            return None
        self.look_for([wanted])
        found = self.reached[url]
        return Opening(found, self._folder + wanted, self.reached) if found.size >= 0 else None

    def look_for(self, names: Iterable[str]) -> None:
        from h5fast._storage.remote import identify_all

        places = map(self.reader.file.url.beside, names)
        urls = [url for url in places if url and url not in self.reached]
        for url, found in zip(urls, identify_all(urls), strict=True):
            self.reached[url] = FileIdentity(*found) if found else FileIdentity.absent(url)

    def read(self, start: int, size: int, is_raw: bool) -> bytes:
        if is_raw and self._raw_reads is not None:
            self._raw_reads.append((start, size))
            return b""
        content = self.reader.read(start, size)
        if self._hints:
            self._hints.saw(start, content)
        return content

    @contextlib.contextmanager
    def walking(self, base: int) -> Iterator[None]:
        """For a walk of a chunk index. The file's addresses count from `base`."""
        try:
            self._hints = None if self.reader.is_near else IndexHints(self.reader, base)
            with raising_trouble():
                yield
        finally:
            self._hints = None

    @contextlib.contextmanager
    def noting_raw_reads(self) -> Iterator[list[tuple[int, int]]]:
        """Reads of values give zeros, and are listed with their offsets and sizes."""
        try:
            self._raw_reads = []
            yield self._raw_reads
        finally:
            self._raw_reads = None


@functools.cache
def _driver() -> int:
    if h5py.version.hdf5_version_tuple < (1, 14):
        raise RuntimeError(
            f"URLs and file objects need HDF5 1.14 or newer, not {h5py.version.hdf5_version}; "
            "h5py from PyPI comes with one"
        )
    get_info = ctypes.cast(HDF5.H5Pget_driver_info, ctypes.c_void_p).value or 0
    definition = ctypes.c_void_p(_core.driver_definition(get_info))
    return call("H5FDregister", "take h5fast's file driver", definition)


def has_driver() -> bool:
    """Until it has been used, nobody need ask whether a file is open through it."""
    return _driver.cache_info().currsize > 0


def open_through(opening: Any, name: str) -> h5py.File:
    with phil, raising_trouble():
        access = h5p.create(h5p.FILE_ACCESS)
        call("H5Pset_driver", "use a driver", access, ID(_driver()), ctypes.py_object(opening))
        access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)  # as h5py does
        return h5py.File(h5f.open(os.fsencode(name), h5f.ACC_RDONLY, access))


def open_remote(identity: FileIdentity) -> h5py.File:
    assert isinstance(identity.path, Url)
    return open_through(Opening(identity, identity.path), identity.path)


def opening_of(file: h5f.FileID) -> Opening | None:
    return _object_behind(file, _driver()) if has_driver() else None


def file_object_of(file: h5f.FileID) -> Any:
    """The one that the program gave to `h5py.File`, if any."""
    return _object_behind(file, h5fd.fileobj_driver)


def _object_behind(file: h5f.FileID, driver: int) -> Any:
    """Both drivers keep a Python object as their settings."""
    with phil:
        access = file.get_access_plist()
        if access.get_driver() != driver:
            return None
        return ctypes.cast(HDF5.H5Pget_driver_info(ID(access.id)), ctypes.py_object).value
