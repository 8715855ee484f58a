"""Opening a file so that HDF5 shares nothing with the other handles on it.

HDF5 gives all the handles on one file a single descriptor, lock, mode and cache, if they have the
same driver. So a reader's handle would keep this process from writing the file, and would show old
metadata to later readers. A copy of the default driver counts as another driver. Unlike `stdio`, it
has a descriptor to identify the file by, and no buffer whose place in the file a child could move.
"""

import ctypes
import itertools
import os
from collections.abc import Collection

import h5py
import numpy as np
from h5py import h5f, h5fd, h5p

from h5fast import _core
from h5fast._hdf5.library import HDF5, call

_BYTES_FOR_HDF5 = 2 * 2**20
_NO_LAST_ADDRESS = ctypes.c_uint64(-1)

# They are never unregistered, since that would end the default driver too. h5py's lock guards them.
_copies: dict[int, h5p.PropFAID] = {}
_tracing_copies: dict[int, h5p.PropFAID] = {}
# The offset of `get_handle` in `H5FD_class_t`, which gained a first word in HDF5 1.13.
_GET_HANDLE_OFFSET = 8 * (25 if h5py.version.hdf5_version_tuple >= (1, 13) else 24)


def require_room() -> None:
    """HDF5 crashes if it lacks memory to open a file or to list chunks. This raises instead."""
    np.empty(_BYTES_FOR_HDF5, np.uint8)


def open_apart(path: str, taken: Collection[int | None]) -> tuple[h5py.File, int]:
    """The file and its driver. The files that it links to get the same one, which is therefore
    none of those that other handles have `taken`.
    """
    return _open_unshared(path, taken, _copies)


def open_traced(path: str) -> h5py.File:
    """The file, with an empty metadata cache. `_core.take_traced_reads` lists what HDF5 reads."""
    return _open_unshared(path, (), _tracing_copies)[0]


def _open_unshared(
    path: str, taken: Collection[int | None], copies: dict[int, h5p.PropFAID]
) -> tuple[h5py.File, int]:
    require_room()
    drivers = itertools.chain(list(copies), iter(lambda: _new_copy(copies), None))
    while True:
        if (driver := next(drivers)) not in taken:
            file = h5f.open(os.fsencode(path), h5f.ACC_RDONLY, copies[driver])
            # A traceback can keep an earlier handle of this driver alive.
            if h5f.get_obj_count(file) == 1:
                return h5py.File(file), driver


def has_descriptor(file: h5f.FileID) -> bool:
    """Only the default driver is known to map addresses to one file on disk."""
    driver = file.get_access_plist().get_driver()
    return driver == h5fd.SEC2 or driver in _copies or driver in _tracing_copies


class _OpenFile(ctypes.Structure):
    """The start of `H5FD_t`."""

    _fields_ = (("driver", ctypes.c_int64), ("definition", ctypes.c_void_p))


def _new_copy(copies: dict[int, h5p.PropFAID]) -> int:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fapl_sec2()
    access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)  # as h5py does
    purpose = "copy its file driver"
    driver = call("H5FDregister", purpose, ctypes.c_void_p(_get_definition(access)))
    call("H5Pset_driver", purpose, access, ctypes.c_int64(driver), None)
    if copies is _tracing_copies:
        _core.install_read_trace(_get_definition(access) + _GET_HANDLE_OFFSET)
    copies[driver] = access
    return driver


def _get_definition(access: h5p.PropFAID) -> int:
    """The address of the driver's `H5FD_class_t`, which HDF5 shows only through an open file."""
    address = HDF5.H5FDopen(os.devnull.encode(), 0, ctypes.c_int64(access.id), _NO_LAST_ADDRESS)
    if not address:
        os.close(os.open(os.devnull, os.O_RDONLY))  # raises the right error
        raise OSError("HDF5 cannot copy its file driver")
    definition = _OpenFile.from_address(address).definition
    HDF5.H5FDclose(ctypes.c_void_p(address))
    return definition
