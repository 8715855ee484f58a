"""Making the new file: first its objects and links, then its values, which may refer to them."""

import contextlib
import itertools
import os
import posixpath
from typing import Any

import h5py
from h5py import h5a, h5d, h5g, h5o, h5p, h5s, h5t

from h5fast._base.interrupts import raise_if_interrupted
from h5fast._base.names import as_bytes
from h5fast._hdf5 import metadata, raw
from h5fast._hdf5.files import opened_as
from h5fast._hdf5.links import is_same_file, linked_file, short_name
from h5fast._hdf5.stored import committed_address
from h5fast._hdf5.tree import Link
from h5fast._storage.urls import Url
from h5fast.tools._progress import Show
from h5fast.tools._repack.layout import RepackOptions, layout_for, set_layout
from h5fast.tools._repack.output import DiskReserve, created
from h5fast.tools._repack.plan import (
    PlannedDataset,
    RepackPlan,
    SourceFile,
    ValuePath,
)
from h5fast.tools._repack.reader import pointer_boxes
from h5fast.tools._repack.record import write_record
from h5fast.tools._repack.values import write_values


def write(plan: RepackPlan, path: str, options: RepackOptions, show: Show) -> None:
    for planned in plan.datasets.values():
        planned.new_layout = layout_for(planned, options)
    first = plan.sources[0]
    with _opened(first) as source:
        properties = _keeping_order(h5g.open(source.id, b"/"), h5p.create(h5p.FILE_CREATE))
        properties.set_userblock(user_block := source.userblock_size)
    with created(path, properties) as file:
        writer = _FileWriter(plan, file)
        with _opened(first) as source:
            writer.make_tree(source)
        if plan.is_joined:
            write_record(file, plan, writer.disk)
        writer.copy_attributes_and_scalars()
        for planned, advance in plan.written_datasets(show):
            dataset = h5d.open(file.id, as_bytes(planned.description.name))
            if raw.has_pointers(planned.datatype):
                writer.copy_pointers(dataset, planned, advance)
            else:
                write_values(dataset, planned, writer.disk, options.threads, advance)
    with first.identity.open_bytes() as old, open(path, "r+b") as new:
        new.write(old.read(user_block))


def _opened(source: SourceFile) -> contextlib.AbstractContextManager[h5py.File]:
    return opened_as(source.identity, source.writable)


def _keeping_order(group: h5g.GroupID, properties: Any) -> Any:
    """netCDF needs the order in which links and attributes were made."""
    old = group.get_create_plist()
    properties.set_link_creation_order(old.get_link_creation_order())
    properties.set_attr_creation_order(old.get_attr_creation_order())
    properties.set_obj_track_times(False)
    return properties


class _FileWriter:
    def __init__(self, plan: RepackPlan, file: h5py.File) -> None:
        self._plan, self._file, self.disk = plan, file, DiskReserve(file)
        self._types: dict[str | None, h5t.TypeID] = {}
        # Objects get their names in the source's order, but a fill value can refer to a later one.
        self._unmade = {link.path: link for link in plan.links[1:] if link.is_object}
        self._nameless: dict[str, Any] = {}

    def make_tree(self, source: h5py.File) -> None:
        # A type can be used before its own link comes.
        for link in self._plan.links:
            if link.kind == "type":
                self._make_object(source, link.path)
                self._types[link.path] = self._nameless[link.path]
        for link in self._plan.links[1:]:
            raise_if_interrupted()
            self._make_link(source, link)
        for path, traits in self._plan.traits.items():
            if comment := traits["comment"]:
                self._file.id.set_comment(as_bytes(path), comment)

    def _make_link(self, source: h5py.File, link: Link) -> None:
        file, name, target = self._file.id, as_bytes(link.path), as_bytes(link.target)
        naming = h5p.create(h5p.LINK_CREATE)
        naming.set_char_encoding(link.encoding)
        if link.is_object:
            self._make_object(source, link.path)
            h5o.link(self._nameless.pop(link.path), file, name, naming)
        elif link.kind == "alias":
            file.links.create_hard(name, file, target, naming)
        elif link.kind == "soft":
            file.links.create_soft(name, target, naming)
        else:
            file.links.create_external(name, os.fsencode(self._aimed(link.file)), target, naming)

    def _make_object(self, source: h5py.File, path: str) -> None:
        """Unless it was made before. It has no name yet."""
        if not (link := self._unmade.pop(path, None)):
            return
        file, old = self._file.id, h5o.open(source.id, as_bytes(path))
        if link.kind == "group":
            made = h5g.create(file, None, None, _keeping_order(old, h5p.create(h5p.GROUP_CREATE)))
        elif link.kind == "type":
            made = metadata.committed_copy(file, old)
        elif planned := self._plan.datasets.get(path):
            limits = tuple(h5s.UNLIMITED if at is None else at for at in planned.limits)
            space = h5s.create_simple(planned.shape, limits)
            origin = self._plan.sources[planned.parts[0].source if planned.parts else 0]
            properties = self._properties(planned.properties, planned.datatype, source, origin)
            set_layout(properties, planned)
            kind = self._types.get(planned.committed, planned.datatype)
            made = h5d.create(file, None, kind, space, properties)
        else:
            first, theirs = self._plan.sources[0], old.get_create_plist()
            properties = self._properties(theirs, old.get_type(), source, first)
            if theirs.get_layout() == h5d.COMPACT:
                properties.set_layout(h5d.COMPACT)
            made = h5d.create(file, None, self._type_for(old, first), old.get_space(), properties)
        self._nameless[path] = made

    def _properties(self, old: Any, kind: h5t.TypeID, file: h5py.File, source: SourceFile) -> Any:
        """A dataset's creation properties, without those of its storage."""
        new = h5p.create(h5p.DATASET_CREATE)
        new.set_attr_creation_order(old.get_attr_creation_order())
        new.set_obj_track_times(old.get_obj_track_times())
        new.set_fill_time(old.get_fill_time())
        if old.fill_value_defined() == h5d.FILL_VALUE_DEFAULT:
            return new
        with metadata.fill_value(old, kind) as value:
            if value is not None:
                for _, address, _ in raw.references(kind, value, file.id):
                    self._make_object(file, source.paths.get(address, ""))
                self._translate(kind, value, file.id, source)
            metadata.set_fill_value(new, kind, value)
        return new

    def _aimed(self, linked: str) -> str:
        """A link that found its file near the source must find it from the new folder too."""
        source, copy = self._plan.sources[0].identity.path, self._file.filename
        if isinstance(source, Url):
            self._plan.warnings.append(
                f"the copy links to {linked!r}, which was not copied with it"
            )
            return linked
        target = linked_file(source, linked)
        if not target or (os.path.isabs(linked) and target == linked):
            return linked
        # The working directory may find it for now, but not for the next reader.
        *was_beside, is_beside = (
            is_same_file(target, os.path.join(os.path.dirname(path), short_name(linked)))
            for path in (source, os.path.realpath(source), copy)
        )
        if is_same_file(target, linked_file(copy, linked)) and (is_beside or not any(was_beside)):
            return linked
        folder, name = os.path.split(target)
        target = os.path.join(os.path.realpath(folder), name)
        return os.path.relpath(target, os.path.realpath(os.path.dirname(copy)))

    def _type_for(self, holder: Any, source: SourceFile) -> h5t.TypeID:
        kind = holder.get_type()
        committed = self._types.get(source.paths.get(committed_address(kind)))
        return committed if committed and committed.equal(kind) else kind.copy()

    def copy_attributes_and_scalars(self) -> None:
        # A dataset comes before its attributes, which otherwise get a group to hold them.
        items = self._plan.attributes_and_scalars.items()
        ordered = sorted(items, key=lambda item: (item[1].source, item[0].attribute is not None))
        for number, of_source in itertools.groupby(ordered, lambda item: item[1].source):
            source = self._plan.sources[number]
            with _opened(source) as file:
                for place, value in of_source:
                    raise_if_interrupted()
                    old = h5o.open(file.id, as_bytes(value.place.path))
                    if value.place.attribute is not None:
                        old = h5a.open(old, value.place.attribute)
                    kind = old.get_type()
                    new = self._holder(place, self._type_for(old, source), old)
                    with raw.stored_values(old, kind) as values, self.disk.taken_for(kind, values):
                        self._translate(kind, values, file.id, source)
                        raw.write(new, kind, values)

    def _holder(self, place: ValuePath, kind: h5t.TypeID, old: Any) -> Any:
        file, name, space = self._file, as_bytes(place.path), old.get_space()
        if place.attribute is not None:
            owner = file[name] if name in file else file.create_group(name)
            encoding = h5a.get_info(old).cset
            return metadata.create_attribute(owner.id, place.attribute, kind, space, encoding)
        if name in file:
            return h5d.open(file.id, name)
        file.require_group(posixpath.dirname(name))
        return h5d.create(file.id, name, kind, space)

    def copy_pointers(self, dataset: Any, planned: PlannedDataset, show: Show) -> None:
        with contextlib.closing(pointer_boxes(planned, show)) as boxes:
            for number, old, kind, values, box in boxes:
                with self.disk.taken_for(kind, values):
                    self._translate(kind, values, old, self._plan.sources[number])
                    raw.write(dataset, kind, values, box)

    def _translate(self, kind: h5t.TypeID, values: raw.Raw, old: Any, source: SourceFile) -> None:
        """Make references lead to the copies of their objects."""
        origin = source.identity.path
        for reference, address, region in raw.references(kind, values, old):
            if region and len(self._plan.sources) > 1:
                raise ValueError(f"cannot join {origin!r}: it holds region references")
            if (path := source.paths.get(address)) in self._nameless:
                raw.point(reference, self._nameless[path], b".", region)
            elif path:
                raw.point(reference, self._file.id, as_bytes(path), region)
            elif address:
                reference[:] = 0
                warning = f"references in {origin!r} that lead to no named object became null"
                self._plan.warnings.append(warning)
