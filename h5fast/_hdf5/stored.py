"""Describing a dataset so that a read gives its bytes as they are stored, and what surrounds it."""

import dataclasses
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5o, h5t

from h5fast._base.errors import NotNativeError, overlooking
from h5fast._hdf5 import chunks, raw
from h5fast._hdf5.describe import describe
from h5fast._hdf5.tree import index_type
from h5fast._model.description import Description
from h5fast._storage.identity import FileIdentity


def describe_stored(dataset: h5py.Dataset, file: FileIdentity, name: str) -> Description:
    """Its type is opaque, except where it is virtual: sources are matched by their real type."""
    kind = dataset.id.get_type()
    opaque = None if dataset.is_virtual else np.dtype(f"V{kind.get_size()}")
    description = describe(dataset, file, name, file, False, opaque)
    if raw.has_pointers(kind):
        description = description.left_to_h5py("it holds variable-length data or references")
    if description.needs_walk:
        description = chunks.walked(dataset, description)
    elif description.layout.chunks and description.chunk_table is None and description.chunk_count:
        # This reads no gap, which HDF5 refuses where the fill value has a variable length.
        with overlooking(NotNativeError):
            table = chunks.table_of(dataset, description)
            description = dataclasses.replace(description, chunk_table=table)
    if description.layout.fill and not description.layout.reason:
        # It was read in h5py's type, which need not be the stored one.
        with raw.stored_values(dataset.id, kind, chunks.first_gap(description)) as fill:
            return description.with_layout(fill=fill.tobytes())
    return description


def attribute_names(holder: Any) -> list[bytes]:
    """In the order of their making, where the file records that."""
    names: list[bytes] = []
    if h5a.get_num_attrs(holder):
        order = holder.get_create_plist().get_attr_creation_order()
        h5a.iterate(holder, names.append, index_type=index_type(order))
    return names


def committed_address(kind: h5t.TypeID) -> int:
    """0 unless the type is an object in its file."""
    return h5o.get_info(kind).addr if kind.committed() else 0


def scale_addresses(dataset: h5py.Dataset) -> list[set[int]]:
    """Those of the dimension scales on each axis."""
    if not h5a.exists(dataset.id, b"DIMENSION_LIST"):
        return []
    attribute = h5a.open(dataset.id, b"DIMENSION_LIST")
    with raw.stored_values(attribute, kind := attribute.get_type()) as values:
        axes = values.reshape(-1, 1, values.shape[-1])
        return [{at for _, at, _ in raw.references(kind, axis, dataset.id)} for axis in axes]
