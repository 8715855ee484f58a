"""Every file that HDF5 opens on the way to what a file holds."""

import os
from collections.abc import Iterator
from typing import Any

from h5py import h5d, h5f, h5g, h5l, h5o

from h5fast._base.names import as_bytes
from h5fast._hdf5.files import opened
from h5fast._hdf5.links import follow, linked_file, source_names, source_places, sources_by_block
from h5fast._storage.paths import absolute


def files_reached(path: str) -> set[str]:
    """Through links, virtual sources and external storage, however long the chain.

    It raises if one of them cannot be read, since that may lead to more.
    """
    walk = _FileWalk()
    walk.enter(path, b"/")
    while walk.virtual_sources:
        walk.enter_source(*walk.virtual_sources.pop())
    return walk.files


class _FileWalk:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self.virtual_sources: list[tuple[str, str, str, str]] = []
        self._seen: set[tuple[object, ...]] = set()

    def enter(self, path: str, name: bytes) -> bool:
        """Visit an object and all below it. False if there is none."""
        self.files.add(path)
        with opened(path) as file:
            top = self._follow(file.id, name)
            stack = [iter([top])]
            while stack:
                found = next(stack[-1], ...)
                if found is ...:
                    stack.pop()
                elif found is not None:
                    stack.append(self._visit(found))
        return top is not None

    def enter_source(self, holder: str, prefix: str, file: str, name: str) -> None:
        for source_file, source_name in sources_by_block(file, name):
            places = source_places(holder, source_file, prefix)
            path = next(filter(os.path.isfile, places), None)
            if not (path and self.enter(path, as_bytes(source_name))):
                return

    def _follow(self, group: Any, name: bytes) -> Any:
        found, crossed = follow(group, name)
        self.files.update(holder for holder, _ in crossed)
        if found is None and crossed and (last := linked_file(*crossed[-1])):
            # The object is missing only if its file can be read.
            with opened(last):
                self.files.add(last)
        return found

    def _visit(self, found: Any) -> Iterator[Any]:
        """Note what an object needs, and give its members."""
        path = absolute(h5f.get_name(found))
        self.files.add(path)
        # One file under two names can have two sets of neighbours.
        folder, name = os.path.split(path)
        key = os.path.realpath(folder), name, h5g.get_objinfo(found).objno
        if key in self._seen:
            return
        self._seen.add(key)
        if isinstance(found, h5g.GroupID):
            for member in list(found):
                is_hard = found.links.get_info(member).type == h5l.TYPE_HARD
                yield h5o.open(found, member) if is_hard else self._follow(found, member)
        elif isinstance(found, h5d.DatasetID):
            self._note_storage(found, path)

    def _note_storage(self, dataset: h5d.DatasetID, path: str) -> None:
        properties, access = dataset.get_create_plist(), dataset.get_access_plist()
        for i in range(properties.get_external_count()):
            name = properties.get_external(i)[0]
            self.files.add(absolute(os.path.join(access.get_efile_prefix(), name)))
        if properties.get_layout() == h5d.VIRTUAL:
            prefix = os.fsdecode(access.get_virtual_prefix())
            self.virtual_sources += {(path, prefix, *names) for names in source_names(properties)}
