"""Recording the byte ranges that HDF5 reads while it indexes a file: csrc/python/read_trace.h."""

import struct
from collections.abc import Callable

import h5py
from h5py._objects import phil

from h5fast import _core
from h5fast._base.errors import overlooking
from h5fast._hdf5.driver import open_traced
from h5fast._hdf5.files import any_file_may_change, asking, identity_of, is_open_for_writing
from h5fast._model.index import EXTENT
from h5fast._storage.identity import FileIdentity
from h5fast._storage.urls import Url

# `EXTENT` records, by the file's inode and its mtime in seconds.
type ExtentsByFile = dict[tuple[int, int], dict[bytes, None]]

_QUERY_ERRORS = OSError, RuntimeError, KeyError, TypeError, ValueError
_TRACED_READ = struct.Struct(f"=qq{EXTENT.itemsize}s")


def query_traced[Result](
    path: str,
    query: Callable[[h5py.File, FileIdentity], Result],
    is_self_contained: Callable[[Result], bool],
) -> tuple[Result, ExtentsByFile | None]:
    """As `asking`. Also return the extents that HDF5 read, or None if they were not recorded.

    Those within a file's header are omitted, so a file can be absent from the result.
    `is_self_contained(result)` tells that `query` needed no other file.
    """
    if not isinstance(path, Url):
        with phil:
            # Only the default driver shares the unflushed state of a writer in this process, so
            # neither this file nor one that it leads to may be open for writing.
            file, has_writer = None, any_file_may_change()
            if not (has_writer and is_open_for_writing(path)):
                _core.take_traced_reads()
                with overlooking(OSError):  # `asking` reports the cause
                    file = open_traced(path)
            if file is not None:
                with overlooking(*(_QUERY_ERRORS if has_writer else ())), file:
                    result = query(file, identity_of(file, path))
                    if not has_writer or is_self_contained(result):
                        return result, _take_extents()
    return asking(path, query), None


def _take_extents() -> ExtentsByFile:
    extents: ExtentsByFile = {}
    for inode, mtime, extent in _TRACED_READ.iter_unpack(_core.take_traced_reads()):
        extents.setdefault((inode, mtime), {})[extent] = None
    return extents
