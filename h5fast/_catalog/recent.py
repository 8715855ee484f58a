"""The stores that `read` keeps between calls, for as long as their files stay the same."""

import os
import time

from h5fast._base.errors import raise_unless_from_file
from h5fast._base.lru import Lru
from h5fast._catalog.lookup import stores_of
from h5fast._hdf5.files import any_file_may_change
from h5fast._hdf5.kept import close_kept_objects
from h5fast._storage import SETTLED_NS, Stamp, expand, storage_of
from h5fast._storage.paths import Paths, absolute
from h5fast._storage.urls import StorageOptions, Url
from h5fast._stores import Store
from h5fast._stores.lazy import set_opening

kept: Lru[tuple[list[Stamp], Store]] = Lru(64)  # by paths and name


def current_stores(path: Paths, names: list[str], options: StorageOptions = None) -> list[Store]:
    now = time.time_ns()
    paths, stamps = _stamped(path, options)
    # Asking whether a remote file is the same costs as much as opening it.
    if isinstance(paths[0], Url):
        return list(map(stores_of(paths, names, None).__getitem__, names))
    # What a writer in this process has not flushed shows in no stamp.
    trusted = not any_file_may_change()
    stores = {}
    for name in names if trusted else ():
        if (entry := kept.get((paths, name))) and entry[0] == stamps:
            stores[name] = entry[1]
    if missing := [name for name in names if name not in stores]:
        settled = trusted and all(now - stamp[-1] >= SETTLED_NS for stamp in stamps)
        for name, store in stores_of(paths, missing, None).items():
            stores[name] = store
            if settled and not store.depends_on_other_files():
                set_opening(store, 0)
                kept.put((paths, name), (stamps, store))
    for store in stores.values():
        if store.plain_reader is None:
            close_kept_objects(store.description.origin)
    return [stores[name] for name in names]


def _stamped(path: Paths, options: StorageOptions) -> tuple[tuple[str, ...], list[Stamp]]:
    # The usual path names a file, and then one system call is enough.
    if isinstance(path, str | os.PathLike) and (text := os.fsdecode(path)) and "://" not in text:
        try:
            whole = text if text[0] == "/" else absolute(text)
            return (whole,), [storage_of(whole).stamp(whole)]
        except OSError as error:
            raise_unless_from_file(error)
    paths = tuple(expand(path, options))
    return paths, [storage_of(each).stamp(each) for each in paths]
