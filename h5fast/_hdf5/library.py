"""Calls into h5py's own libhdf5, where h5py has no wrapper, an inexact one or a slow one."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from h5py import h5d, h5p
from h5py._objects import phil

from h5fast import _core
from h5fast._base.errors import raise_unless_from_file

# What h5py raises when HDF5 cannot make sense of a file.
HDF5_ERRORS = (OSError, RuntimeError, ValueError, KeyError, TypeError)

# On Linux and macOS alike, a module's handle finds the symbols of the libraries that it links.
HDF5 = ctypes.CDLL(h5p.__file__)
# These return an identifier, which is wider than the `int` that ctypes assumes.
for _name in ("H5Acreate2", "H5FDregister", "H5Pcreate", "H5Rdereference2", "H5Rget_region"):
    getattr(HDF5, _name).restype = ctypes.c_int64
HDF5.H5FDopen.restype = HDF5.H5Pget_driver_info.restype = ctypes.c_void_p

ID = ctypes.c_int64
DEFAULT_PROPERTIES = ctypes.c_int64(0)
_DONT_FILTER_PARTIAL_CHUNKS = 2


@contextlib.contextmanager
def on_file_error(handle: Callable[[Exception], object]) -> Iterator[None]:
    """An error that comes from a file ends the block, and is given to `handle`."""
    try:
        yield
    except HDF5_ERRORS as error:
        raise_unless_from_file(error)
        handle(error)


def call(name: str, purpose: str, *arguments: Any) -> int:
    """Arguments may be h5py's identifiers and numpy arrays. A failure names `purpose`."""
    with phil:
        if (result := getattr(HDF5, name)(*map(_as_c_value, arguments))) < 0:
            raise OSError(f"HDF5 cannot {purpose}: {_cause()}")
    return result


def bound(name: str, result: Any, *arguments: Any) -> Callable[..., int]:
    """A function of these C types, for calls by the thousand. The caller holds h5py's lock."""
    function = ctypes.PYFUNCTYPE(result, *arguments)((name, HDF5))

    def checked(*values: Any) -> int:
        if (returned := function(*values)) < 0:
            raise OSError(f"HDF5's {name} failed: {_cause()}")
        return returned

    return checked


def _address_of(name: str) -> int:
    return ctypes.cast(getattr(HDF5, name, 0), ctypes.c_void_p).value or 0


_native = _core.Hdf5(_address_of)
look_up, number_attribute = _native.look_up, _native.number_attribute
# A walk can be long, so of these it alone lets other threads run.
_chunk_options = ctypes.PYFUNCTYPE(ctypes.c_int, ID, ctypes.c_void_p)(("H5Pget_chunk_opts", HDF5))
if hasattr(HDF5, "H5Dchunk_iter"):
    HDF5.H5Dchunk_iter.argtypes = ID, ID, ctypes.c_void_p, ctypes.c_void_p
_answer = ctypes.pointer(ctypes.c_uint())


def may_store_edges_raw(properties: h5p.PropDCID) -> bool:
    """Whether chunks that cross the extent skip the filters, though their masks do not say so."""
    with phil:
        failed = _chunk_options(properties.id, _answer) < 0
        return bool(failed or _answer[0] & _DONT_FILTER_PARTIAL_CHUNKS)


def is_chunked(dataset: h5d.DatasetID) -> bool:
    """Its creation properties tell too, but those of a virtual dataset are slow to copy."""
    with phil:
        return bool(HDF5.H5Dget_chunk_index_type(ID(dataset.id), _answer) >= 0)


def may_be_virtual(dataset: h5d.DatasetID) -> bool:
    """False for a dataset that has storage. It does not copy the creation properties."""
    return dataset.get_offset() is None and not (is_chunked(dataset) or dataset.get_storage_size())


def is_virtual(dataset: h5d.DatasetID) -> bool:
    return may_be_virtual(dataset) and dataset.get_create_plist().get_layout() == h5d.VIRTUAL


def chunk_iter(dataset: h5d.DatasetID, into: _core.ChunkList) -> bool:
    """`DatasetID.chunk_iter` without a Python object for each chunk. False if it did not finish."""
    with phil:
        return bool(HDF5.H5Dchunk_iter(dataset.id, 0, *into.callback) == 0)


def _as_c_value(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    return ctypes.c_int64(argument.id) if hasattr(argument, "id") else argument


class _ErrorRecord(ctypes.Structure):
    """`H5E_error2_t`."""

    _fields_ = (
        ("identifiers", ctypes.c_int64 * 3),
        ("line", ctypes.c_uint),
        ("places", ctypes.c_char_p * 2),
        ("description", ctypes.c_char_p),
    )


_OnError = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)


def _cause() -> str:
    """The innermost entry of HDF5's error stack."""
    found: list[bytes] = []

    def note(_depth: int, record: int, _data: int) -> int:
        found.append(_ErrorRecord.from_address(record).description or b"")
        return 0

    current_stack, outwards = ctypes.c_int64(0), 0
    HDF5.H5Ewalk2(current_stack, outwards, _OnError(note), None)
    return found[0].decode(errors="replace") if found else "no cause given"
