"""What the copy keeps of an object or an attribute besides its values, in a form to compare."""

from collections.abc import Mapping
from typing import Any

from h5py import h5a, h5d, h5g, h5t

from h5fast._hdf5 import metadata, raw
from h5fast._hdf5.stored import attribute_names, committed_address
from h5fast._hdf5.tree import index_type
from h5fast.tools._repack.plan import Traits


class _ComparableType:
    """HDF5 encodes equal types in several ways, and calls strings of two encodings equal."""

    def __init__(self, kind: h5t.TypeID) -> None:
        # Each identifier that stays open makes h5py slower to close any file.
        self._encoded = kind.copy().encode()
        self._characters = kind.get_class() == h5t.STRING and kind.get_cset()

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _ComparableType)
            and self._characters == other._characters
            and h5t.decode(self._encoded).equal(h5t.decode(other._encoded))
        )


def traits_of(holder: Any, paths: Mapping[int, str]) -> Traits:
    """`paths` names the objects of its file, by address."""
    if isinstance(holder, h5a.AttrID):
        return _typed(holder, paths) | {"name encoding": h5a.get_info(holder).cset}
    properties = holder.get_create_plist()
    order = properties.get_attr_creation_order()
    traits: Traits = {"order of attributes": (index_type(order), attribute_names(holder))}
    if isinstance(holder, h5t.TypeID):
        return traits | {"type": _ComparableType(holder)}
    if isinstance(holder, h5g.GroupID):
        return traits | {"order of links": index_type(properties.get_link_creation_order())}
    fill = fill_of(holder, holder.get_type(), paths)
    return traits | _typed(holder, paths) | {"fill value": fill}


def _typed(holder: Any, paths: Mapping[int, str]) -> Traits:
    kind, has_axes = holder.get_type(), isinstance(holder, h5d.DatasetID) and holder.shape
    traits = {"type": _ComparableType(kind), "named type": paths.get(committed_address(kind))}
    return traits if has_axes else {**traits, "shape": holder.shape}


def fill_of(dataset: h5d.DatasetID, kind: h5t.TypeID, paths: Mapping[int, str]) -> object:
    """Equal where unwritten regions read alike, as type `kind`."""
    properties = dataset.get_create_plist()
    is_used = properties.get_fill_time() != h5d.FILL_TIME_NEVER
    with metadata.fill_value(properties, kind) as value:
        return is_used, None if value is None else raw.fingerprint(kind, value, dataset, paths)
