"""From an h5py dataset to a `Description`. When in doubt, it is left to h5py."""

import dataclasses
import math
import os
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5i, h5p
from h5py._objects import phil

from h5fast import _core
from h5fast._base.errors import NotNativeError, is_interruption, raise_unless_from_file
from h5fast._base.names import as_text
from h5fast._hdf5 import chunks, filters, library
from h5fast._hdf5.external import identify_external_files
from h5fast._hdf5.files import any_file_may_change, dataset_in, identify, may_change, opened_as
from h5fast._hdf5.groups import address_of
from h5fast._hdf5.kept import KeptFile
from h5fast._hdf5.links import files_behind
from h5fast._hdf5.meaning import meaning_of
from h5fast._hdf5.numbers import number_type
from h5fast._hdf5.opening import file_object_of
from h5fast._hdf5.outline import IS_SCALAR, Outline, plain_description
from h5fast._hdf5.repack_record import may_have_record, recorded_starts
from h5fast._hdf5.types import byte_swaps, fixups_for, heap_for
from h5fast._model.description import BEING_WRITTEN, Description, Layout
from h5fast._storage.identity import FileIdentity

_KINDS: dict[int, Any] = {
    h5d.CHUNKED: "chunked",
    h5d.CONTIGUOUS: "contiguous",
    h5d.COMPACT: "compact",
    h5d.VIRTUAL: "virtual",
}
_VIRTUAL_PROPERTIES = h5p.create(h5p.DATASET_CREATE)
_VIRTUAL_PROPERTIES.set_layout(h5d.VIRTUAL)
# A walk of this many chunks costs less than opening the file again.
_FEW_CHUNKS = 128


def describe_kept(kept: KeptFile, name: str, outline: Outline | None) -> Description:
    """A dataset that has an outline lies in that file, and is not virtual."""
    origin = kept.identity
    if outline and not kept.is_repacked and (plain := plain_description(origin, name, outline)):
        return plain
    with phil:
        found = kept.find(name) if outline or not any_file_may_change() else None
        if isinstance(found, h5d.DatasetID):
            try:
                with kept:
                    return describe(kept.wrapper(name, found), origin, name, origin, False)
            finally:
                if not outline:
                    kept.close_objects()  # a virtual dataset may have locked its sources
    with opened_as(origin) as file:
        return describe_in(file, origin, name)


def describe_in(
    file: h5py.File, origin: FileIdentity, name: str, to_join: bool = False
) -> Description:
    """A dataset that is to be joined has its chunk index walked, and its meaning noted."""
    with dataset_in(file, name) as dataset:
        here = dataset.id.fileno == file.id.fileno
        home = origin if here else identify(h5i.get_file_id(dataset.id))
        description = describe(dataset, origin, name, home, to_join, file=file.id if here else None)
        if to_join and (meaning := meaning_of(dataset.id)):
            description = description.with_layout(meaning=meaning)
        if here:
            return description
        # While the dataset is open, HDF5 need not open its file again.
        between = files_behind(file, name, home.path if home else None)
    link_files = dict.fromkeys((*between, *description.link_files))
    return dataclasses.replace(description, link_files=tuple(link_files))


def describe_held(
    dataset: h5py.Dataset, dtype: np.dtype[Any] | None = None, walk: bool = True
) -> Description:
    """Describe a dataset that somebody else opened. Its path is "" if no path leads to it."""
    with phil:
        if not dataset:
            raise ValueError("the dataset's file is closed")
        home = identify(h5i.get_file_id(dataset.id))
        if home is None and (behind := describe_in_file_object(dataset)):
            return behind
        name = dataset.name
        # Behind links, HDF5's name for a dataset need not be its name in the file that holds it.
        reachable = home and name and dataset.file.get(name) == dataset
        reachable = reachable and not _has_own_view(dataset)
        origin = home if home and reachable else FileIdentity("", 0, 0, 0)
        return describe(dataset, origin, as_text(name or ""), home, walk, dtype)


def describe_in_file_object(dataset: h5py.Dataset) -> Description | None:
    """For a dataset that h5py reads from a file object: that file is opened again, in our way.

    None if that fails or shows another dataset. The caller holds h5py's lock.
    """
    file, name = h5i.get_file_id(dataset.id), as_text(dataset.name or "")
    given = file_object_of(file)
    if given is None or may_change(file) or not name:
        return None
    if _read_layout(dataset.id)[1].kind in ("virtual", "external"):
        return None
    from h5fast._storage.remote import file_objects

    try:
        if not file_objects.can_reopen(given):
            return None
        home = FileIdentity.of(file_objects.name_for(given))
        with opened_as(home) as own, dataset_in(own, name) as again:
            theirs = own.id.fileno, address_of(dataset.id), dataset.shape, dataset.dtype
            if (again.id.fileno, address_of(again.id), again.shape, again.dtype) == theirs:
                return describe(again, home, name, home, False)
    except (*library.HDF5_ERRORS, ImportError) as error:
        if is_interruption(error):
            raise
    return None


def _has_own_view(dataset: h5py.Dataset) -> bool:
    """Whether it was opened with settings that decide its values, which its path would not give."""
    access = dataset.id.get_access_plist()
    if (kind := _read_layout(dataset.id)[1].kind) != "virtual":
        own_prefix = access.get_efile_prefix() and not os.environ.get("HDF5_EXTFILE_PREFIX")
        return bool(kind == "external" and own_prefix)
    own_prefix = access.get_virtual_prefix() and not os.environ.get("HDF5_VDS_PREFIX")
    own_extent = access.get_virtual_view() != h5d.VDS_LAST_AVAILABLE
    return bool(own_prefix or own_extent or access.get_virtual_printf_gap())


def describe(
    dataset: h5py.Dataset,
    origin: FileIdentity,
    name: str,
    home: FileIdentity | None,
    walk: bool,
    dtype: np.dtype[Any] | None = None,
    file: h5f.FileID | None = None,
) -> Description:
    """`home` is the file that holds it, open as `file`. A `dtype` reads its bytes as that type."""
    properties, layout = _read_layout(dataset.id)
    file = h5i.get_file_id(dataset.id) if file is None else file
    stored_type = dataset.id.get_type()
    description = Description(
        origin,
        name,
        home or origin,
        dataset.shape,
        (number_type(stored_type) or stored_type).dtype if dtype is None else dtype,
        layout,
        breaks=_source_breaks(dataset) if may_have_record(file) else (),
        writable=may_change(file),
        as_stored=dtype is not None,
    )
    if layout.kind == "external":
        external_files = identify_external_files(dataset.id, properties)
        description = dataclasses.replace(description, link_files=external_files)
    if layout.reason:
        return (
            description.with_layout(reason=BEING_WRITTEN) if description.writable else description
        )
    try:
        if home is None:
            raise NotNativeError("its file is not a plain file on disk")
        description = _made_native(dataset, properties, stored_type, description)
    except NotNativeError as error:
        return description.left_to_h5py(str(error))
    if description.needs_walk and (walk or description.chunk_count <= _FEW_CHUNKS):
        return chunks.walked(dataset, description)
    return description


def _read_layout(dataset: h5d.DatasetID) -> tuple[Any, Layout]:
    """Return the creation properties and their layout. h5py reads values without either."""
    try:
        properties = _VIRTUAL_PROPERTIES if _is_virtual(dataset) else dataset.get_create_plist()
        kind = "external" if properties.get_external_count() else _KINDS[properties.get_layout()]
        chunk_shape = properties.get_chunk() if kind == "chunked" else None
        return properties, Layout(kind, chunk_shape, filters.pipeline(properties))  # type: ignore[arg-type]
    except library.HDF5_ERRORS as error:
        raise_unless_from_file(error)
        reason = f"its creation properties cannot be read: {error}"
        return None, Layout(
            "chunked" if library.is_chunked(dataset) else "contiguous", reason=reason
        )


def _is_virtual(dataset: h5d.DatasetID) -> bool:
    """Told without its creation properties, which are a copy of all its mappings."""
    if not library.may_be_virtual(dataset):
        return False
    is_whole = dataset.get_space_status() == h5d.SPACE_STATUS_ALLOCATED
    return is_whole and all(dataset.shape or [0])


def _made_native(
    dataset: h5py.Dataset, properties: Any, stored_type: Any, description: Description
) -> Description:
    shape, dtype, layout = description.shape, description.dtype, description.layout
    if description.writable:
        raise NotNativeError(BEING_WRITTEN)
    if shape == ():
        raise NotNativeError(IS_SCALAR)
    if shape is None or 0 in shape:
        raise NotNativeError("it holds no values")
    if layout.kind == "compact":
        raise NotNativeError("it is compact: its values lie in HDF5's own metadata")
    if layout.kind == "external":
        raise NotNativeError("its values are stored in external files")
    if dtype.hasobject and not description.as_stored:
        if layout.kind == "virtual":
            raise NotNativeError("it is virtual, and holds variable-length data or references")
        layout = layout._replace(heap=heap_for(stored_type, dtype, h5i.get_file_id(dataset.id)))
    if (size := math.prod(shape) * layout.stored_size(dtype)) >= 2**62:
        raise NotNativeError("its shape is too large for 64-bit addresses")
    if layout.heap:
        description = description.replace(layout=layout)
    elif not description.as_stored:
        number = number_type(stored_type)
        if fixups := number.fixups if number else fixups_for(stored_type, dtype):
            layout = layout._replace(fixups=fixups)
    elif stored_type.get_size() == dtype.itemsize and not dtype.hasobject:
        layout = layout._replace(fixups=tuple(byte_swaps(dtype)))
    else:
        raise ValueError(f"{description.name!r} is not stored in elements of type {dtype}")

    offset = -1
    if layout.chunks:
        _check_chunks(properties, description, layout.chunks)
        chunks.require_true_addresses(dataset)
    elif layout.filters:
        raise NotNativeError("it has filters but no chunks")
    elif layout.kind == "contiguous":
        # With a user block, even a dataset that was never written reports an offset.
        stored = dataset.id.get_storage_size()
        if stored == 0:
            layout = layout._replace(fill=chunks.fill_of(dataset, description))
        elif stored < size or not 0 <= (offset := dataset.id.get_offset() or -1) < 2**62:
            raise NotNativeError("its storage does not match its shape")
    if layout is description.layout and offset < 0:
        return description
    return description.replace(layout=layout, offset=offset)


def _check_chunks(properties: Any, description: Description, sides: tuple[int, ...]) -> None:
    chunk_bytes = math.prod(sides) * description.layout.stored_size(description.dtype)
    if chunk_bytes > _core.MOST_CHUNK_BYTES:
        raise NotNativeError("its chunks are 4 GiB or larger")
    if len(sides) != len(description.shape or ()) or 0 in sides:
        raise NotNativeError("its chunk shape does not match its shape")
    filters.require_native(description.layout.filters)
    if description.layout.filters and library.may_store_edges_raw(properties):
        raise NotNativeError("its edge chunks skip the filters without saying so")


def _source_breaks(dataset: h5py.Dataset) -> tuple[int, ...]:
    starts = recorded_starts(dataset.file, as_text(dataset.name or "/")) or []
    return tuple(at for at in sorted(starts[1:]) if dataset.shape and 0 <= at <= len(dataset))
