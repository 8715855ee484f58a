"""Every link in a file, in the order of its making where the file records that."""

import functools
from typing import Literal, NamedTuple

import h5py
from h5py import h5, h5g, h5l, h5o, h5p, h5t

from h5fast._base.names import as_bytes, as_text
from h5fast._hdf5.library import on_file_error

LinkKind = Literal["group", "dataset", "type", "alias", "soft", "external", "damaged"]


class Link(NamedTuple):
    """An alias is a further hard link to an object that was listed before."""

    path: str
    kind: LinkKind
    target: str = ""  # the path that an alias or a link leads to; or what the damage is
    file: str = ""  # of an external link
    address: int = 0  # of an object, as references hold it
    encoding: int = h5t.CSET_ASCII  # of the name

    @property
    def is_object(self) -> bool:
        return self.kind in ("group", "dataset", "type")


def links_in(file: h5py.File) -> list[Link]:
    """The root comes first, and each group before its members. Damage does not end the walk."""
    root = Link("/", "group", address=address_of(file, "/"))
    links, seen = [root], {root.address: "/"}

    def note_damage(path: str, error: Exception) -> None:
        links.append(Link(path, "damaged", str(error)))

    for parent in (link.path for link in links if link.kind == "group"):  # it grows
        with on_file_error(functools.partial(note_damage, parent)):
            group, names = h5g.open(file.id, as_bytes(parent)), list[bytes]()
            order = index_type(group.get_create_plist().get_link_creation_order())
            group.links.iterate(names.append, idx_type=order)
            for name in names:
                path = f"{parent.rstrip('/')}/{as_text(name)}"
                with on_file_error(functools.partial(note_damage, path)):
                    links.append(_link(group, name, path, seen))
    return links


def address_of(file: h5py.File, path: str) -> int:
    if path == "/":
        return h5o.get_info(h5g.open(file.id, b"/")).addr
    return file.id.links.get_info(as_bytes(path)).u


def index_type(creation_order: int) -> int:
    return h5.INDEX_CRT_ORDER if creation_order & h5p.CRT_ORDER_TRACKED else h5.INDEX_NAME


def _link(group: h5g.GroupID, name: bytes, path: str, seen: dict[int, str]) -> Link:
    info = group.links.get_info(name)
    link = Link(path, "soft", encoding=info.cset)
    if info.type == h5l.TYPE_SOFT:
        return link._replace(target=as_text(group.links.get_val(name)))
    if info.type != h5l.TYPE_HARD:
        file, target = map(as_text, group.links.get_val(name))
        return link._replace(kind="external", target=target, file=file)
    if info.u in seen:
        return link._replace(kind="alias", target=seen[info.u])
    seen[info.u] = path
    # `h5o.get_info` would walk a dataset's whole chunk index, to tell its size.
    opened = h5o.open(group, name)
    kind: LinkKind = "type" if isinstance(opened, h5t.TypeID) else "dataset"
    return link._replace(kind="group" if isinstance(opened, h5g.GroupID) else kind, address=info.u)
