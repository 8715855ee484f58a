"""How a netCDF variable is stored, in xarray's words, and reading it through h5py."""

from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s
from h5py._hl.filters import get_filters

from h5fast._base.errors import overlooking
from h5fast._hdf5.external import readable_id
from h5fast._model.description import Shape

_SHORT_COORDINATE = 4096
# h5py's names for the filters that netCDF4 reports as a flag and a level.
_FLAGS = {"307": "bzip2", "32015": "zstd"}
# NC_FILL_* in netcdf.h.
_DEFAULT_FILL_VALUES = {
    "i1": -127, "i2": -32767, "i4": -2147483647, "i8": -9223372036854775806,
    "u1": 255, "u2": 65535, "u4": 4294967295, "u8": 18446744073709551614,
    "f4": 9.969209968386869e36, "f8": 9.969209968386869e36,
}  # fmt: skip


def encoding_of(
    creation: h5p.PropDCID, dtype: np.dtype[Any], type_name: str | None
) -> dict[str, Any]:
    """`type_name` is that of a type in the file which equals the dataset's."""
    chunks = creation.get_chunk() if creation.get_layout() == h5d.CHUNKED else None
    encoding = {"dtype": dtype, "contiguous": not chunks, "chunksizes": chunks}
    if type_name and (members := h5py.check_enum_dtype(dtype)):
        encoding["dtype"] = np.dtype(dtype, metadata={"enum": members, "enum_name": type_name})
    elif h5py.check_vlen_dtype(dtype) is str:
        encoding["dtype"] = str
    return encoding | _encode_filters(get_filters(creation))


def _encode_filters(filters: dict[str, Any]) -> dict[str, Any]:
    """Return netCDF4's keys, which `to_netcdf` accepts. Other filters are left out.

    So is Blosc: `to_netcdf` rejects its flag, and netCDF-C fails on an incompressible chunk.
    """
    encoding: dict[str, Any] = dict.fromkeys(["zlib", "szip", "blosc", *_FLAGS.values()], False)
    encoding |= {name: name in filters for name in ("shuffle", "fletcher32")}
    encoding["complevel"] = 0
    if "gzip" in filters:
        encoding |= {"zlib": True, "complevel": filters["gzip"]}
    for name in filter(_FLAGS.__contains__, filters):
        # zstd's negative levels are stored as unsigned.
        level = int(np.uint32((filters[name] or [0])[0]).view(np.int32))
        encoding |= {_FLAGS[name]: True, "complevel": level}
    if "szip" in filters:
        encoding["szip"] = dict(zip(("coding", "pixels_per_block"), filters["szip"], strict=True))
    return encoding


def short_coordinate(dataset: h5d.DatasetID, creation: h5p.PropDCID, dtype: np.dtype[Any]) -> Any:
    """xarray reads coordinates at once. These are read while they are open anyway; or else None."""
    shape: Shape = dataset.shape or ()
    is_plain = dtype.kind in "iuf" and not creation.get_nfilters()
    if is_plain and len(shape) == 1 and shape[0] <= _SHORT_COORDINATE:
        with overlooking(OSError):
            values = np.zeros(shape, dtype)
            readable_id(dataset).read(h5s.ALL, h5s.ALL, values)
            return values
    return None


def read_padded(dataset: h5py.Dataset, shape: Shape, key: tuple[Any, ...], decode: bool) -> Any:
    """`dataset[key]`, as if it were padded or cut to `shape`. The key ascends on each axis."""
    string = h5py.check_string_dtype(dataset.dtype)
    as_text = bool(decode and string and string.length is None)
    source = dataset.asstr() if as_text else dataset

    def read(key: tuple[Any, ...]) -> Any:
        values = source[key]
        is_sequence = not string and h5py.check_vlen_dtype(dataset.dtype) is not None
        if is_sequence and not any(isinstance(at, slice | np.ndarray) for at in key):
            # A single variable-length element would be mistaken for an axis.
            return _create_filled((), dataset.dtype, values)
        return values

    if dataset.shape == shape:
        return read(key)
    wanted = [np.arange(length)[at] for at, length in zip(key, shape, strict=True)]
    counts = [int(np.sum(at < n)) for at, n in zip(wanted, dataset.shape, strict=True)]
    padding = _get_padding(dataset)
    padding = padding.decode() if as_text else padding
    values = _create_filled(tuple(at.size for at in wanted), dataset.dtype, padding)
    if all(counts):
        stored: list[Any] = []
        for at, positions, count in zip(key, wanted, counts, strict=True):
            if isinstance(at, slice):
                at = slice(positions[0], positions[count - 1] + 1, at.step)
            stored.append(at[:count] if isinstance(at, np.ndarray) else at)
        values[tuple(map(slice, counts))] = np.reshape(read(tuple(stored)), counts)
    return values.reshape([at.size for at in wanted if at.ndim])


def _create_filled(shape: Shape, dtype: np.dtype[Any], element: Any) -> Any:
    values = np.empty(shape, dtype)
    if dtype.kind == "O":
        holder = np.empty(1, object)  # Assigning a sequence directly would broadcast it.
        holder[0] = element
        element = holder.reshape(())
    values[...] = element
    return values


def _get_padding(dataset: h5py.Dataset) -> Any:
    """Return the value that netCDF-C gives beyond the dataset's stored shape."""
    dtype = dataset.dtype
    if h5py.check_string_dtype(dtype):
        return dataset.fillvalue
    if dtype.hasobject:
        return np.empty(0, h5py.check_vlen_dtype(dtype)) if dtype.kind == "O" else 0
    if dataset.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    return _DEFAULT_FILL_VALUES.get(dtype.str[1:], dataset.fillvalue)


def with_strings(values: Any) -> Any:
    """netCDF stores a string in a compound type as an array of characters."""
    members: Any = {
        name: (f"S{kind.shape[0]}" if kind.shape and kind.base == "S1" else kind, offset)
        for name, (kind, offset) in values.dtype.fields.items()
    }
    return values.view(np.dtype(members))
