"""From paths and names to stores, through a saved index if there is one."""

import functools
import os
from collections.abc import Sequence

import h5py

from h5fast._base.errors import is_from_storage, raise_unless_from_file, warn
from h5fast._base.interrupts import closing_on_interrupt
from h5fast._base.progress import on_terminal
from h5fast._base.threads import resolve_threads
from h5fast._catalog.build import build_indexes
from h5fast._catalog.saved import PASSING, SavedIndex, building, is_index, save
from h5fast._hdf5.describer import Describer
from h5fast._hdf5.files import asking, dataset_names, exists, find, reopened
from h5fast._hdf5.meaning import meaning_of
from h5fast._hdf5.repack_record import SOURCES_GROUP
from h5fast._model.index import Index
from h5fast._storage import expand, located
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import PathLike, Paths, absolute, is_pattern, real
from h5fast._storage.urls import StorageOptions, Url, parse
from h5fast._stores import Store, store_for
from h5fast._stores.joined import JoinedStore, require_same_decoding

# Past this, a file is taken to hold a dataset for each sample, which users read by a pattern.
MOST_DEFAULT_NAMES = 256
_FILES_WORTH_A_BAR = 1000


@functools.lru_cache(1024)
def full_name(name: str | bytes, group: str = "/") -> str:
    if isinstance(name, bytes):
        name = name.decode(errors="surrogateescape")
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError(f"{name!r} cannot be the name of an HDF5 object")
    levels = (name if name.startswith("/") else f"{group}/{name}").split("/")
    return "/" + "/".join(level for level in levels if level not in ("", "."))


def files_and_index(
    paths: Paths, index: PathLike | None, options: StorageOptions
) -> tuple[list[str], str | None]:
    """The full names of both. Options are for the files' kind of store, if they are remote."""
    files = expand(paths, options)
    if index is None:
        return files, None
    if isinstance(first := files[0], Url) and first.kind is None:
        raise ValueError("a file object takes no saved index, since nothing tells when it changed")
    place = located(index, options)
    if isinstance(place, Url) and isinstance(first, Url):
        place = parse(place.address, first.options if first.kind == place.kind else None)
    full = place if isinstance(place, Url) else absolute(place)
    return _without_index(files, real(full)), full


def _without_index(files: list[str], own: str) -> list[str]:
    """A glob such as `data/*` also matches an index that is kept beside the files."""
    name = os.path.basename(own)
    skipped = {
        path
        for path in files
        if name in path
        and PASSING.sub("", str(real(path))) == own
        and (PASSING.search(path) or is_index(own))
    }
    return [path for path in files if path not in skipped] or files


@closing_on_interrupt
def stores_of(paths: Sequence[str], names: Sequence[str], index: str | None) -> dict[str, Store]:
    """A store for each full name or pattern."""
    stores: dict[str, Store] = {}

    def add_lone_datasets(file: h5py.File, identity: FileIdentity) -> None:
        describe = Describer(file, identity)
        for name in names:
            if is_pattern(name) and not exists(file, name):
                continue
            # What has no rows has no index either.
            if index is None or not getattr(find(file, name), "shape", None):
                stores[name] = store_for(describe(name))

    if len(paths) == 1:
        asking(paths[0], add_lone_datasets)
    if rest := [name for name in dict.fromkeys(names) if name not in stores]:
        indexes = _built(paths, rest) if index is None else _saved(paths, rest, index)
        for name in rest:
            if index is not None and _predates_join_checks(indexes[name]):
                require_same_decoding(_built(paths, [name])[name])
                warn(
                    f"the index {index!r} lacks what is needed to check {name!r}, so all files "
                    "were opened; rebuild it with h5fast.build_index to avoid that"
                )
            require_same_decoding(indexes[name])
            stores[name] = JoinedStore(indexes[name])
    return stores


def _predates_join_checks(index: Index) -> bool:
    """Whether an earlier release skipped a dangling link, or recorded fewer attributes."""
    if not isinstance(index.folder, Url) and (index.files["size"][index.link_files] < 0).any():
        return True
    first = index.part(index.first_with_rows())
    with reopened(first) as dataset:
        return meaning_of(dataset.id) != first.layout.meaning


def ensure_saved(paths: Sequence[str], index: str) -> None:
    """Write an index of these files unless there is one."""
    saved = SavedIndex.open(index)
    if saved is None or not saved.is_of(paths):
        _saved(paths, _default_names(paths), index, lenient=True)


def build_index(
    paths: Paths,
    index: PathLike,
    names: str | Sequence[str] | None = None,
    *,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, tuple[int, ...]]:
    """Write the saved index of these files afresh, and return the shape of each array in it.

    `names` are names or patterns. By default they are those datasets of the first file that all
    the files can join. Other names are added to the index when they are first used.
    """
    files, target = files_and_index(paths, index, storage_options)
    if target is None:
        raise TypeError("index must be the path of the file to write, not None")
    is_index(target)
    if names is None:
        wanted = _default_names(files)
    else:
        wanted = [full_name(name) for name in ([names] if isinstance(names, str) else names)]
    with building(target):
        indexes = build_indexes(files, wanted, resolve_threads(threads), progress, names is None)
        for name in list(indexes):
            try:
                require_same_decoding(indexes[name])
            except ValueError:
                if names is not None:
                    raise
                del indexes[name]
        if not indexes:
            raise ValueError(
                f"found nothing to index: name the datasets, or give a pattern such as '*/x'. "
                f"By default the first file, {files[0]!r}, must have from 1 to "
                f"{MOST_DEFAULT_NAMES} datasets, and all the files must be able to join one"
            )
        save(target, files, indexes)
    return {name: built.shape for name, built in indexes.items()}


def _default_names(paths: Sequence[str]) -> list[str]:
    names = asking(paths[0], lambda file, _: dataset_names(file))
    names = [name for name in names if name.split("/")[1] != SOURCES_GROUP]
    return names if len(names) <= MOST_DEFAULT_NAMES else []


def _built(paths: Sequence[str], names: Sequence[str], lenient: bool = False) -> dict[str, Index]:
    progress = len(paths) >= _FILES_WORTH_A_BAR and on_terminal()
    return build_indexes(paths, names, resolve_threads(None), progress, lenient)


def _saved(
    paths: Sequence[str], names: Sequence[str], index: str, lenient: bool = False
) -> dict[str, Index]:
    def current() -> tuple[SavedIndex | None, list[str]]:
        saved = SavedIndex.open(index)
        if saved is None or not saved.is_of(paths):
            return None, list(names)
        return saved, [name for name in names if name not in saved.checksums]

    saved, missing = current()
    if saved is None or missing:
        with building(index):
            saved, missing = current()
            if saved is None or (missing and not lenient):
                indexes = _built(paths, missing, lenient) if missing else {}
                loaded = {n: saved.load(n, paths) for n in names if saved and n not in missing}
                try:
                    if saved:
                        saved.add(indexes)
                    else:
                        save(index, paths, indexes)
                except OSError as error:
                    if not is_from_storage(error):
                        raise_unless_from_file(error)
                    warn(f"cannot save the index {index!r}: {error}")
                    return loaded | indexes
                saved, missing = current()
                # Where locks do not work, another process may have replaced it already.
                if saved is None or missing:
                    return loaded | indexes
    return {} if lenient else {name: saved.load(name, paths) for name in names}
