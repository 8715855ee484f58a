"""`File`: the handle on one file or on many, as a read-only mapping."""

import time
from collections.abc import (
    Callable,
    Hashable,
    ItemsView,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from typing import Any, Self

import h5py
from h5py import h5d, h5g
from h5py._hl.base import KeysViewHDF5
from h5py._objects import phil

from h5fast._base.errors import refuse_to_write
from h5fast._base.lru import remember
from h5fast._base.names import as_bytes, as_text
from h5fast._base.pickles import picklable, unpickled
from h5fast._catalog.lookup import ensure_saved, files_and_index, full_name, stores_of
from h5fast._engine.field import Field
from h5fast._handles.array import Array
from h5fast._handles.member import Member
from h5fast._handles.options import check_options
from h5fast._hdf5.attributes import Attributes
from h5fast._hdf5.describe import describe_kept
from h5fast._hdf5.files import ask, exists, find, kept_file, opened_as
from h5fast._hdf5.groups import dereferenced, has_link, member_names, name_of
from h5fast._hdf5.kept import KeptFile, keep
from h5fast._hdf5.name_patterns import matching_datasets
from h5fast._hdf5.outline import Outline, outline_of
from h5fast._storage import outside_lock
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import PathLike, Paths, is_pattern
from h5fast._storage.urls import StorageOptions, Url
from h5fast._stores import Store, store_for
from h5fast._stores.array_field import ArrayField

# The store of a small dataset takes about 2 KiB.
MOST_STORES = 2**15


@picklable
class File(Member, Mapping[str, Any]):
    """Maps names to `Array`s and to groups, which are `File`s too.

    With several files, arrays are joined on axis 0, and names and attributes are the first file's.
    It holds no HDF5 lock, and can be shared by threads, forked and pickled.
    """

    mode = "r"
    driver = "sec2"
    swmr_mode = False
    in_memory = False

    def __init__(
        self,
        paths: Paths,
        mode: str = "r",
        *,
        index: PathLike | None = None,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> None:
        check_options(mode, options)
        files, saved = files_and_index(paths, index, storage_options)
        self._start(files, kept_file(files[0]), saved)

    def _start(self, paths: list[str], kept: KeptFile, index: str | None = None) -> Self:
        self._paths, self._kept, self._index, self._name = paths, kept, index, "/"
        self._stores: dict[str, Store] = {}  # by full name; all its groups share them
        self._linked_files: dict[str, FileIdentity] = {}  # shared too; see `Attributes`
        self._opened_ns = time.time_ns()
        return self

    def _group(self, name: str) -> File:
        group = object.__new__(File)._start(self._paths, self._kept, self._index)
        group._name, group._stores, group._opened_ns = name, self._stores, self._opened_ns
        group._linked_files = self._linked_files
        return group

    def _root(self) -> File:
        return self if self._name == "/" else self._group("/")

    def _ask[Answer](self, question: Callable[[Any], Answer]) -> Answer:
        return ask(self._kept, self._name, question)

    def _is_joined(self) -> bool:
        return len(self._paths) > 1

    def _joined_key(self) -> Hashable:
        return (*self._paths, self._name, self._kept.identity[1:4])

    @property
    def filename(self) -> str:
        """Of several files, the first."""
        return str(self._paths[0])

    @property
    def attrs(self) -> Mapping[str, Any]:
        return Attributes.of(self._kept, self._name, False, self._linked_files)

    @property
    def libver(self) -> tuple[str, str]:
        return self._ask(lambda group: group.file.libver)

    @property
    def userblock_size(self) -> int:
        return self._ask(lambda group: group.file.userblock_size)

    def __getitem__(self, key: Any) -> Any:
        """`key` is a name, a pattern such as `*/ecg`, or an object reference."""
        if type(key) is str:
            name = "/" + key if self._name == "/" else f"{self._name}/{key}"
            if (store := self._stores.get(name)) is not None:
                return Array._of(self, store.description.name, store)
        elif isinstance(key, h5py.Reference):
            self._require_alone("a reference")
            root = self if self._name == "/" else self.file
            return root[self._ask(lambda group: name_of(self._kept, dereferenced(group.id, key)))]
        name = full_name(key, self._name)
        if name not in self._stores:
            if type(path := self._paths[0]) is Url:
                member = outside_lock(path, lambda: self._member(name))
            else:
                member = self._member(name)
            if member is not None:
                return member
        store = self._stores_named([name])[0]
        return Array._of(self, store.description.name, store)

    def _member(self, name: str) -> Any:
        """None for an array that needs a store at once. Others get theirs at the first read."""
        kept, is_alone = self._kept, len(self._paths) == 1 and self._index is None
        if name in kept.groups:
            kept.check()
            return self._group(name)
        with phil:
            found, facts = kept.look_up(name, is_alone)
            if found is not None:
                kept.check()
            if facts:
                return Array._of(self, name, outline_of(found, facts))
            if isinstance(found, h5g.GroupID):
                remember(kept.groups, name, None, MOST_STORES)
                return self._group(name)
            if isinstance(found, h5d.DatasetID):
                return Array._of(self, name, self._described(name, None)) if is_alone else None
        with opened_as(kept.identity, kept.writable) as file:
            found = None if is_pattern(name) and not exists(file, name) else find(file, name)
            if isinstance(found, h5py.Datatype):
                return found.dtype
            return self._group(name) if isinstance(found, h5py.Group) else None

    def _described(self, name: str, outline: Outline | None) -> Store:
        if (store := self._stores.get(name)) is None:
            description = outside_lock(
                self._paths[0], lambda: describe_kept(self._kept, name, outline)
            )
            store = store_for(description, self._opened_ns)
            if not store.description.writable:
                remember(self._stores, name, store, MOST_STORES)
        return store

    def _stores_named(self, names: Sequence[str]) -> list[Store]:
        names = [full_name(name, self._name) for name in names]
        found = {name: store for name in names if (store := self._stores.get(name)) is not None}
        if missing := [name for name in names if name not in found]:
            found |= stores_of(self._paths, missing, self._index)
            # A file that this process is writing is described afresh each time.
            if not self._kept.writable:
                self._kept.check()
                if isinstance(self._paths[0], Url):
                    self._kept.identity.confirm()  # the stores are of the file as it is now
                for name in missing:
                    remember(self._stores, name, found[name], MOST_STORES)
        return [found[name] for name in names]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ask(member_names))

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._ask(member_names))

    def __len__(self) -> int:
        return self._ask(len)

    def __contains__(self, key: object) -> bool:
        if not key or not isinstance(key, str | bytes):
            return False
        name = full_name(key, self._name)
        if has_link(self._kept, name):
            return True
        if not is_pattern(name):
            return False
        with opened_as(self._kept.identity, self._kept.writable) as file:
            return bool(matching_datasets(file, name).names)

    def get(
        self, key: Any, default: Any = None, getclass: bool = False, getlink: bool = False
    ) -> Any:
        """`getclass` and `getlink` give h5py's own classes and links."""
        if not (getclass or getlink):
            return super().get(key, default)
        name = as_bytes(as_text(key))
        return self._ask(lambda group: group.get(name, default, getclass, getlink))

    def keys(self) -> KeysView[str]:
        return KeysViewHDF5(self)

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def require_group(self, name: str) -> File:
        if name not in self:
            refuse_to_write()
        if not isinstance(group := self[name], File):
            raise TypeError(f"{name!r} in {self.filename!r} is not a group")
        return group

    def visit(self, visitor: Callable[[str], Any]) -> Any:
        """Call `visitor(name)` for each object below, as h5py does, until it returns a value."""
        return self._visit(h5py.Group.visit, visitor)

    def visititems(self, visitor: Callable[[str, Any], Any]) -> Any:
        return self.visit(lambda name: visitor(name, self[name]))

    def visit_links(self, visitor: Callable[[str], Any]) -> Any:
        """The same for each link, of which several can lead to one object."""
        return self._visit(h5py.Group.visit_links, visitor)

    def visititems_links(self, visitor: Callable[[str, Any], Any]) -> Any:
        return self.visit_links(lambda name: visitor(name, self.get(name, getlink=True)))

    def _visit(self, walk: Callable[..., Any], visitor: Callable[[str], Any]) -> Any:
        names: list[str | bytes] = []
        self._ask(lambda group: walk(group, names.append))
        results = (visitor(as_text(name)) for name in names)
        return next((result for result in results if result is not None), None)

    def copy(self, source: Any, dest: h5py.Group, name: str | None = None, **options: Any) -> None:
        """Have h5py copy a member, or the one of that name, into a group of its own."""
        if not isinstance(dest, h5py.Group):
            refuse_to_write()
        member = source if isinstance(source, Member) else self[source]
        member._require_alone("what is copied")
        target = member.name.rpartition("/")[2] if name is None else name
        member._ask(lambda found: dest.copy(found, dest, target, **options))

    __setitem__ = __delitem__ = create_group = create_dataset = refuse_to_write

    def close(self) -> None:
        """Close descriptors now, not when the handles are dropped. Arrays stay usable."""
        for store in list(self._stores.values()):
            store.close()
        self._kept.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value for name, value in vars(self).items() if name not in ("_key", "_opened_ns")
        }
        kept, name = state.pop("_kept"), state.pop("_name")
        return state | {"_group": name, "_first": kept.identity, "_writable": kept.writable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own["_linked_files"] = {}  # older pickles lack it
        own.update(state, _opened_ns=time.time_ns())
        self._name, self._kept = own.pop("_group"), keep(own.pop("_first"), own.pop("_writable"))

    @classmethod
    def _unpickled(cls, *arguments: Any) -> Any:
        """Every pickle of ours holds this name, so it must stay."""
        return unpickled(*arguments)

    def __repr__(self) -> str:
        more = f" and {len(self._paths) - 1:,} more" if len(self._paths) > 1 else ""
        group = "" if self._name == "/" else f", group {self._name!r}"
        return f"<h5fast.File {self.filename!r}{more}{group}>"


class _Items(ItemsView[str, Any]):
    """As in h5py, a link that leads nowhere gives None. h5py's views hold its lock in a loop."""

    _mapping: File

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in self._mapping)


class _Values(ValuesView[Any]):
    _mapping: File

    def __iter__(self) -> Iterator[Any]:
        return map(self._mapping.get, self._mapping)

    def __contains__(self, value: object) -> bool:
        return any(each == value for each in self)


def open(
    paths: Paths,
    mode: str = "r",
    *,
    index: PathLike | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> File:
    """Open a file, a list of files or a glob, lazily. They may be URLs or file objects.

    `index` is the path of a saved index. It is written on first use, and later spares opening
    every file. `storage_options` go to fsspec. Those `options` of `h5py.File` that change no value
    are accepted, and ignored.
    """
    file = File(paths, mode, index=index, storage_options=storage_options, **options)
    if file._index is not None:
        ensure_saved(file._paths, file._index)
    return file


def fields_of(
    source: Paths | File,
    names: Sequence[str],
    index: PathLike | None = None,
    options: StorageOptions = None,
) -> list[Field]:
    """The arrays of these names, for `Dataset`."""
    if not isinstance(source, File):
        stores = File(source, index=index, storage_options=options)._stores_named(names)
    elif index is None:
        stores = source._stores_named(names)
    else:
        names = [full_name(name, source.name) for name in names]
        stores = File(source._paths, index=index, storage_options=options)._stores_named(names)
    return [ArrayField.of(store) for store in stores]
