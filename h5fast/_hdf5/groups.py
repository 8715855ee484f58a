"""The members of groups, and their names."""

from typing import Any

import h5py
from h5py import h5, h5d, h5ds, h5g, h5i, h5o, h5p, h5r
from h5py._objects import phil

from h5fast._base.names import as_bytes, as_text
from h5fast._hdf5.files import found_or_none, opened_as
from h5fast._hdf5.kept import KeptFile


def member_names(group: h5py.Group) -> list[str]:
    return list(map(as_text, link_names(group.id, group.id.get_create_plist())))


def link_names(group: h5g.GroupID, creation: h5p.PropGCID) -> list[bytes]:
    """In h5py's order. h5py looks up each by its number, which takes longer the more there are."""
    names: list[bytes] = []
    order = h5.INDEX_CRT_ORDER if creation.get_link_creation_order() else h5.INDEX_NAME
    group.links.iterate(names.append, idx_type=order)
    return names


def has_link(kept: KeptFile, name: str) -> bool:
    """As in h5py, a link that leads nowhere counts."""
    parent, _, last = name.rpartition("/")
    with phil:
        if (group := kept.find(parent or "/")) is not None:
            with kept:
                return _holds(group, last)
    with opened_as(kept.identity, kept.writable) as file:
        group = found_or_none(file, parent or "/")
        return group is not None and _holds(group.id, last)


def _holds(group: Any, name: str) -> bool:
    return isinstance(group, h5g.GroupID) and (not name or group.links.exists(as_bytes(name)))


def address_of(identifier: Any) -> int:
    """Where an object lies in its file, by which references name it."""
    return int(h5g.get_objinfo(identifier, b".").objno[0])


def dereferenced(group: h5g.GroupID, reference: h5py.Reference) -> Any:
    """`Group[reference].id`, without the objects that h5py makes on the way."""
    if (found := h5r.dereference(reference, group)) is None:
        raise ValueError("Invalid HDF5 object reference")
    return found


def scales_of(dataset: h5d.DatasetID, axis: int) -> list[h5d.DatasetID]:
    """h5py's `values` would also read the label of each, and wrap it."""
    scales: list[h5d.DatasetID] = []
    if h5ds.get_num_scales(dataset, axis) > 0:
        h5ds.iterate(dataset, axis, scales.append, 0)
    return scales


def name_of(kept: KeptFile, identifier: Any) -> str:
    """That of an object that a reference led to. HDF5 would search the whole file each time."""
    file = kept.file()
    if file is None or file.id.fileno != identifier.fileno:
        name = h5i.get_name(identifier)
    else:
        if not kept.names:
            names = {address_of(file.id): "/"}
            h5o.visit(
                file.id, lambda n, info: names.update({info.addr: f"/{as_text(n)}"}), info=True
            )
            kept.names = names
        name = kept.names.get(address_of(identifier))
    if not name:
        raise ValueError(
            f"the reference leads to an object that has no name in {kept.identity.path!r}"
        )
    return as_text(name)
