"""The xarray engine "h5fast": we supply the metadata and the bytes, and xarray decodes them."""

import contextlib
import io
import os
import posixpath
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import h5py
import numpy as np
import xarray
from h5py._objects import phil
from xarray.backends import (
    AbstractDataStore,
    BackendArray,
    BackendEntrypoint,
    StoreBackendEntrypoint,
)
from xarray.backends.file_manager import FILE_CACHE, CachingFileManager
from xarray.backends.h5netcdf_ import H5NetCDFArrayWrapper
from xarray.backends.locks import HDF5_LOCK, ensure_lock
from xarray.core import indexing

from h5fast._base.errors import FileChangedError, changed, raising_trouble
from h5fast._base.interrupts import closing_on_interrupt
from h5fast._base.old_pickles import old_names
from h5fast._base.pickles import picklable
from h5fast._base.threads import threads_for_dask
from h5fast._engine.work import Work
from h5fast._handles.array import Array
from h5fast._hdf5.describer import Describer
from h5fast._hdf5.files import identify, may_change, opened_as
from h5fast._hdf5.kept import keep
from h5fast._hdf5.netcdf import (
    GroupNotFoundError,
    NetcdfFile,
    NetcdfGroup,
    NetcdfVariable,
    open_netcdf,
)
from h5fast._hdf5.netcdf_snapshots import (
    Snapshot,
    compute_digest,
    matches_snapshot,
    record_digest,
    take_snapshot,
    was_appended_to,
)
from h5fast._model.selection import select
from h5fast._storage import is_file_object, located
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import absolute
from h5fast._storage.urls import StorageOptions, Url
from h5fast._stores import Store, store_for
from h5fast._stores.base import WHOLE

__all__ = ["Backend"]
__getattr__ = old_names(__name__)

_DECODING = (
    "mask_and_scale", "decode_times", "concat_characters", "decode_coords", "drop_variables",
    "use_cftime", "decode_timedelta",
)  # fmt: skip


_open_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def _close_other_stores(latest: Store | None) -> None:
    """A collection can have more variables than the process has descriptors.

    The latest stays open, since closing it would release a large chunk that is read in steps.
    """
    with contextlib.suppress(KeyError):
        while True:
            if (store := _open_stores.pop()) is not latest:
                store.close()
    if latest is not None:
        _open_stores.add(latest)


@picklable
class _Values(BackendArray):
    """A variable is indexed when it is first read, since most never are."""

    _snapshot: Snapshot | None = None
    _stored_shape: Any = None  # Set after an append, which may have extended the variable.
    _link_target: FileIdentity | None = None  # The file that holds it, behind an external link.
    _needs_digest = False

    def __init__(self, file: FileIdentity, variable: NetcdfVariable, name: str) -> None:
        self.file, self.name = file, variable.path
        self.shape, self.dtype = variable.shape, variable.dtype
        if variable.is_linked:
            # It is indexed now, or a change to its own file would go undetected.
            self._link_target = self.array._store.description.file
        if not isinstance(file.path, Url):
            group, names = variable.group, (name, *variable.dimensions)
            self._snapshot = take_snapshot(group, names, file.inode, group.digests)
            self._needs_digest = variable.is_index_coordinate

    @cached_property
    def array(self) -> Array:
        kept = keep(self.file)  # xarray's own handle would make `opened` open it twice
        with opened_as(kept.identity) as file:
            description = Describer(file, self.file)(self.name)
        if (description.shape, description.dtype) != (self._stored_shape or self.shape, self.dtype):
            raise changed(description.file.path)
        return Array(store_for(description))

    def __getitem__(self, key: Any) -> Any:
        support, file = indexing.IndexingSupport.OUTER, self.file
        try:
            if file.has_new_ctime() or (self._link_target and self._link_target.has_new_ctime()):
                self._revalidate()
            return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)
        except FileChangedError:
            with phil:  # Another thread may have followed the append already.
                if self.file[:4] == file[:4] and not self._follow_append():
                    raise
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _revalidate(self) -> None:
        """After a new ctime, raise `FileChangedError` unless xarray's metadata is still valid."""
        with phil:
            current = self.file.get_current()
            target = self._link_target and self._link_target.get_current()
            if self._snapshot and not self._switch_to(current, is_append=False):
                raise changed((target or current).path)
            self.file, self._link_target = current, target

    def _follow_append(self) -> bool:
        """Switch to the current version of a local file, if it was only appended to."""
        if self._snapshot is None or self._link_target:
            return False
        current = FileIdentity.of_any(self.file.path)
        return current.size >= 0 and self._switch_to(current, is_append=True)

    def _switch_to(self, current: FileIdentity, is_append: bool) -> bool:
        """Return False, and change nothing, unless `current` matches the snapshot."""
        snapshot = self._snapshot
        assert snapshot
        with contextlib.suppress(GroupNotFoundError), opened_as(current) as file:
            group = NetcdfFile(file, False, False).group(posixpath.dirname(self.name))
            if is_append:
                if not was_appended_to(group, snapshot, current.inode):
                    return False
                self._stored_shape = file[self.name].shape
                self.__dict__.pop("array", None)
            elif not matches_snapshot(group, snapshot):
                return False
            self._snapshot = take_snapshot(group, snapshot[2], current.inode, snapshot[3])
            self.file = current
            return True
        return False

    @closing_on_interrupt
    def _read(self, key: tuple[Any, ...]) -> Any:
        """Each axis is selected alone, since any number of them can have a list."""
        store, work = self.array._store, Work()
        wanted = [select(at, (n,), self.dtype) for at, n in zip(key, self.shape, strict=True)]
        axes = [each.axes[0] for each in wanted]
        out = np.empty([len(axis) for axis in axes], self.dtype)
        try:
            if out.size:
                store.for_one_read(axes).plan(work, axes, out, WHOLE)
                work.run(threads_for_dask())
        finally:
            _close_other_stores(store)
        # xarray reads an index coordinate whole, and keeps it.
        if self._needs_digest and self._snapshot and out.shape == self.shape:
            self._snapshot[3][self.name], self._needs_digest = compute_digest(out), False
        return out.reshape([length for each in wanted for length in each.shape])


@picklable
class _NoValues(BackendArray):
    """It fails only when it is read, so that the file opens and `drop_variables` works."""

    def __init__(self, name: str, dtype: Any) -> None:
        self.name, self.shape, self.dtype = name, (), dtype

    def __getitem__(self, key: Any) -> Any:
        raise ValueError(
            f"{self.name!r} has a null dataspace, which xarray cannot express; "
            f"pass drop_variables={self.name!r}"
        )


@picklable
class _NetcdfReader(AbstractDataStore):
    """One group of a file that xarray keeps open."""

    _file: FileIdentity | None = None
    # These cover the variables that h5py reads, through a file that xarray may have reopened.
    _snapshot: Snapshot | None = None
    _shapes: dict[str, Any]

    def __init__(self, manager: Any, group: str | None, lock: Any) -> None:
        self._manager, self._group, self.lock = manager, group, lock

    def _acquire(self, needs_lock: bool = True) -> NetcdfGroup:
        """xarray's `H5NetCDFArrayWrapper` finds its variable through this."""
        with raising_trouble():
            group: NetcdfGroup = self._manager.acquire(needs_lock).group(self._group)
            if self._file and self._snapshot and not group.is_validated:
                current = identify(group.root.file.id)
                try:
                    self._file.check(current)
                except FileChangedError:
                    if not (current and was_appended_to(group, self._snapshot, current.inode)):
                        raise
                else:
                    if self._file.has_new_ctime() and not matches_snapshot(group, self._snapshot):
                        raise changed(self._file.path)
                for name, shape in self._shapes.items():
                    group.variables[name].shape = shape
            group.is_validated = True
        return group

    def get_variables(self) -> dict[str, Any]:
        group = self._acquire()
        file = group.root.file
        identity = self._file = None if may_change(file.id) else identify(file.id)
        self._shapes = {}
        variables = {
            name: self._variable(name, variable, file.filename, identity)
            for name, variable in group.variables.items()
        }
        names, inode = [*self._shapes, *group.dimensions], identity.inode if identity else 0
        self._snapshot = take_snapshot(group, names, inode, group.digests)
        return variables

    def _variable(
        self, name: str, variable: NetcdfVariable, source: str, file: FileIdentity | None
    ) -> Any:
        encoding = variable.encoding | {"source": source, "original_shape": variable.shape}
        if chunks := encoding["chunksizes"]:
            encoding["preferred_chunks"] = dict(zip(variable.dimensions, chunks, strict=True))
        values = variable.values
        if values is None or values.shape != variable.shape:
            values = indexing.LazilyIndexedArray(self._lazy_values(name, variable, file))
        is_local = file and not isinstance(file.path, Url)
        is_read_by_h5py = variable.values is not None or name in self._shapes
        if is_local and is_read_by_h5py and variable.is_index_coordinate:
            record_digest(variable)
        return xarray.Variable(variable.dimensions, values, variable.attributes, encoding)

    def _lazy_values(self, name: str, variable: NetcdfVariable, file: FileIdentity | None) -> Any:
        shape = variable.stored_shape
        if shape is None:
            return _NoValues(name, variable.dtype)
        # Strings are decoded, compounds recast, and short variables padded.
        if not (file and shape) or shape != variable.shape or variable.dtype.kind in "OV":
            self._shapes[name] = variable.shape
            return H5NetCDFArrayWrapper(name, self)
        return _Values(file, variable, name)

    def get_attrs(self) -> dict[str, Any]:
        return dict(self._acquire().attributes)

    def get_encoding(self) -> dict[str, Any]:
        dimensions = self._acquire().own_dimensions
        encoding: dict[str, Any] = {
            "unlimited_dims": {name for name, each in dimensions.items() if each.is_unlimited}
        }
        # xarray would put the URL there as it was given, with any signature.
        if self._file and isinstance(self._file.path, Url):
            encoding["source"] = str(self._file.path)
        return encoding

    def close(self) -> None:
        self._manager.close()
        _close_other_stores(None)
        if self._file:
            keep(self._file).close()


class Backend(BackendEntrypoint):
    """Used only when asked for, with `engine="h5fast"`."""

    description = "Read netCDF-4 and HDF5 files on all cores"
    supports_groups = True
    # xarray passes on only those decoding options that are named here.
    open_dataset_parameters = ("filename_or_obj", *_DECODING)

    def open_dataset(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> Any:
        decoding = _decoding(options)
        with _opened(filename_or_obj, **options) as store_of:
            return StoreBackendEntrypoint().open_dataset(store_of(group), **decoding)

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> dict[str, Any]:
        decoding, datasets = _decoding(options), {}
        with _opened(filename_or_obj, **options) as store_of:
            top = store_of(group)._acquire()
            for path in top.root.paths(top.path):
                key = posixpath.relpath(path, top.path) if group else path
                datasets[key] = StoreBackendEntrypoint().open_dataset(store_of(path), **decoding)
        return datasets

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> Any:
        datasets = self.open_groups_as_dict(filename_or_obj, **options)
        tree = xarray.DataTree.from_dict(datasets)
        for path, dataset in datasets.items():
            tree[path].set_close(dataset.close)
        return tree


def _decoding(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _DECODING if name in options}


def _checked(file: Any, options: StorageOptions) -> str | FileIdentity:
    """A local path, or the version that a remote file has now."""
    if isinstance(file, bytes | memoryview):
        file = io.BytesIO(file)  # To xarray, these are a file's contents and never its path.
    elif not (isinstance(file, str | os.PathLike) or is_file_object(file)):
        raise TypeError(
            "the h5fast engine takes a path, a URL, a file object, bytes or a memoryview, "
            f"not {type(file).__name__}"
        )
    if isinstance(path := located(file, options), Url):
        identity = FileIdentity.of(path)
        if identity.open_bytes().read(3) != b"CDF":
            return identity
    else:
        os.stat(path := absolute(path))
        if h5py.is_hdf5(path):
            return path
    raise ValueError(f"{path!r} is not netCDF-4 or HDF5; for netCDF-3, use engine='netcdf4'")


@contextlib.contextmanager
def _opened(
    file: Any,
    *,
    lock: Any = None,
    phony_dims: str | None = None,
    decode_vlen_strings: bool = True,
    driver: str | None = None,
    driver_kwds: dict[str, Any] | None = None,
    storage_options: StorageOptions = None,
    # The h5netcdf engine takes these too. They change nothing that is read.
    format: str | None = None,
    invalid_netcdf: bool | None = None,
    open_kwargs: Any = None,
) -> Iterator[Callable[[str | None], _NetcdfReader]]:
    """Gives a function from a group's path to its store.

    The file joins xarray's cache only afterwards, where any other thread's opening can close it.
    """
    path = _checked(file, storage_options)
    lock = ensure_lock(HDF5_LOCK if lock is None else lock)
    options = {
        "phony_dims": phony_dims or "sort",
        "decode_vlen_strings": decode_vlen_strings,
        "driver": driver,
        **(driver_kwds or {}),
    }
    held: dict[Any, Any] = {}
    manager = CachingFileManager(open_netcdf, path, mode="r", kwargs=options, cache=held)
    try:
        with raising_trouble():
            yield lambda group: _NetcdfReader(manager, group, lock)
    except BaseException:
        manager.close()
        raise
    # h5py reads under this lock, so the file that makes room is not being read.
    with lock:
        FILE_CACHE.update(held)
        manager._cache = FILE_CACHE
