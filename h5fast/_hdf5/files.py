"""Opening files with h5py, and holding HDF5's lock on them for as short a time as possible."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import h5py
from h5py import h5a, h5d, h5f, h5fd, h5i, h5o
from h5py._objects import phil

from h5fast._base.errors import changed, overlooking, raise_unless_from_file, raising_trouble
from h5fast._base.names import as_bytes, as_text
from h5fast._base.system import path_of
from h5fast._hdf5.driver import has_descriptor, open_apart, require_room
from h5fast._hdf5.filters import import_plugins, load_plugins
from h5fast._hdf5.kept import (
    KeptFile,
    drivers_in_use,
    identifiers_in_use,
    keep,
    keep_as_it_is,
    kept_already,
    wrapped,
)
from h5fast._hdf5.opening import open_remote, opening_of
from h5fast._model.description import Description, native_order
from h5fast._storage import outside_lock
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import absolute
from h5fast._storage.urls import Url


@contextlib.contextmanager
def opened(path: str, known: FileIdentity | None = None) -> Iterator[h5py.File]:
    """The file, read-only. A remote one is that which is `known`, or else as it is now.

    h5py's lock is held throughout. h5py takes it before a fork, so no child inherits an open file,
    whose HDF5 lock would block writers for as long as the child lived.
    """
    if isinstance(path, Url):
        known = known or FileIdentity.of(path)
        with phil, raising_trouble(), _open(path, remote=known) as file:
            yield file
        return
    with phil, contextlib.ExitStack() as stack:
        file = stack.enter_context(_open(path))
        yield stack.enter_context(_open(path, apart=True)) if _may_be_stale(file.id, 1) else file


def asking[Answer](
    source: str | FileIdentity, question: Callable[[h5py.File, FileIdentity], Answer]
) -> Answer:
    """`question(the file, its identity)`. For a remote file, it may be asked several times."""
    source = FileIdentity.of(source) if isinstance(source, Url) else source
    path, known = (source, None) if isinstance(source, str) else (source.path, source)

    def ask() -> Answer:
        with opened(path, known) as file:
            return question(file, identity_of(file, path))

    return outside_lock(path, ask)


def _may_be_stale(file: h5f.FileID, our_handles: int) -> bool:
    """A second handle shares the first one's cached metadata, though the file be overwritten."""
    return h5f.get_obj_count(file) > our_handles and not may_change(file)


def _open(path: str, apart: bool = False, remote: FileIdentity | None = None) -> h5py.File:
    require_room()
    try:
        if remote:
            return open_remote(remote)
        if apart:
            return open_apart(path, drivers_in_use())[0]
        return h5py.File(path, "r")
    except IsADirectoryError as error:
        hint = f"Is a folder; for its files, give a glob such as {os.path.join(path, '*.h5')!r}"
        raise IsADirectoryError(error.errno, hint, path) from None
    except OSError as error:
        raise_unless_from_file(error)
        # HDF5 shares a file that this process has open already, but only on equal terms.
        if not (apart or remote) and (other := _open_already(path)):
            return h5py.File(other.reopen())
        named = type(error)(f"cannot open {path!r}: {error}{_writer_hint(error)}")
        named.errno = error.errno
        raise named from None


def _writer_hint(error: OSError) -> str:
    if isinstance(error, BlockingIOError) or "already open for write" in str(error):
        return (
            ". Another process is writing it. To follow a SWMR writer, open it with "
            "h5py.File(path, swmr=True) and give its dataset to h5fast.Array"
        )
    return ""


def _open_already(path: str) -> h5f.FileID | None:
    for file in h5f.get_obj_ids(types=h5f.OBJ_FILE):
        with overlooking(OSError):
            is_shared = file.get_access_plist().get_driver() == h5fd.SEC2
            if is_shared and os.path.samestat(os.fstat(file.get_vfd_handle()), os.stat(path)):
                return file
    return None


def may_change(file: h5f.FileID) -> bool:
    """Whether newer chunks can be in HDF5's memory or on their way. `File.mode` cannot tell."""
    return bool(file.get_intent() != h5f.ACC_RDONLY)


def any_file_may_change() -> bool:
    """Whether this process has any HDF5 file open for writing."""
    with phil:
        return any(map(may_change, _iterate_open_files()))


def is_open_for_writing(path: str) -> bool:
    with phil, overlooking(OSError):
        return any(
            os.path.samestat(os.fstat(file.get_vfd_handle()), os.stat(path))
            for file in _iterate_open_files()
            if may_change(file) and has_descriptor(file)
        )
    return True


def _iterate_open_files() -> Iterator[h5f.FileID]:
    """Yield none if all are kept files, which are read-only. The caller holds h5py's lock."""
    members = h5f.OBJ_DATASET | h5f.OBJ_GROUP
    count = h5f.get_obj_count(types=h5f.OBJ_FILE | members)
    if not count or count == identifiers_in_use():
        return
    files = h5f.get_obj_ids(types=h5f.OBJ_FILE)
    yield from files
    # A dataset keeps its file open, though the file's own handle be dropped.
    if count != sum(1 + h5f.get_obj_count(file, members | h5f.OBJ_LOCAL) for file in files):
        yield from map(h5i.get_file_id, h5f.get_obj_ids(types=members))


def identify(file: h5f.FileID, path: str | None = None) -> FileIdentity | None:
    """The file that h5py has open; None unless it is remote, or its path still names it."""
    if opening := opening_of(file):
        return opening.identity
    if path is not None:
        return FileIdentity.of(path, file.get_vfd_handle() if has_descriptor(file) else None)
    if not has_descriptor(file):
        return None
    descriptor = file.get_vfd_handle()
    # The name may be relative to an earlier working directory.
    for guess in (absolute(file.name), path_of(descriptor)):
        with overlooking(OSError):
            if os.path.samestat(os.stat(guess), os.fstat(descriptor)):
                return FileIdentity.of(guess, descriptor)
    return None


def identity_of(file: h5py.File, path: str) -> FileIdentity:
    """That of a file which was opened by this path."""
    identity = identify(file.id, path)
    assert identity
    return identity


def find(file: h5py.File, name: str) -> Any:
    """The object of that name, or a `KeyError` that names the file."""
    try:
        found = h5o.open(file.id, as_bytes(name))
        return wrapped(found, read_only=False)
    except KeyError as error:
        raise_unless_from_file(error)
        cause = "" if "doesn't exist" in str(error) else f": {error.args[0]}"
        if not cause and h5a.exists(file.id, b"PYTABLES_FORMAT_VERSION"):
            cause = "; for the columns of a pandas store, use h5fast.Frame"
        raise KeyError(f"{file.filename!r} has no object {name!r}{cause}") from None


def found_or_none(file: h5py.File, name: str) -> Any:
    with overlooking(KeyError):
        return find(file, name)
    return None


def exists(file: h5py.File, name: str) -> bool:
    return found_or_none(file, name) is not None


@contextlib.contextmanager
def dataset_in(file: h5py.File, name: str) -> Iterator[h5py.Dataset]:
    with contextlib.ExitStack() as stack:
        dataset = find(file, name)
        # Behind an external link it holds another file open, and a traceback would keep it alive.
        stack.callback(_close, dataset.id)
        if dataset.id.fileno != file.id.fileno and _may_be_stale(h5i.get_file_id(dataset.id), 2):
            dataset = find(stack.enter_context(_open(file.filename, apart=True)), name)
            stack.callback(_close, dataset.id)
        if not isinstance(dataset, h5py.Dataset):
            kind = type(dataset).__name__.lower()
            raise TypeError(f"{name!r} in {file.filename!r} is a {kind}, not a dataset")
        yield dataset


def _close(dataset: h5d.DatasetID) -> None:
    """After an interrupt, its file can have been closed first."""
    if dataset.valid:
        h5i.dec_ref(dataset)


def kept_file(path: str) -> KeptFile:
    """The file that is at `path` now."""
    if isinstance(path, Url):
        remote = keep(asking(path, lambda _, identity: identity))
        remote.close()  # it may have reached other files, which can have changed since
        return remote
    if not any_file_may_change() and (kept := keep_as_it_is(path)):
        return kept
    with opened(path) as file:
        kept = keep(identity_of(file, path), may_change(file.id))
    kept.refresh()
    return kept


@contextlib.contextmanager
def opened_as(identity: FileIdentity, writable: bool = False) -> Iterator[h5py.File]:
    """The file, which must be unchanged before and after unless this process was writing it."""
    kept = None if writable else kept_already(identity)
    with phil:
        # Through a kept file, a link could not share a file that this process is writing.
        if kept and not any_file_may_change():
            kept.check()
            if (file := kept.file()) is not None:
                try:
                    yield file
                finally:
                    kept.close_objects()  # a virtual dataset among them may have locked its sources
                    kept.check()
                return
    if not writable:
        identity.check()
    with opened(identity.path, identity) as file:
        try:
            yield file
        finally:
            if not writable:
                identity.check(identify(file.id, identity.path))


def ask[Answer](
    kept: KeptFile,
    name: str,
    question: Callable[[Any], Answer],
    bare: bool = False,
    is_linked: bool = False,
) -> Answer:
    """`question(h5py's object)`, or only its identifier if `bare`.

    It must not ask a virtual dataset for its shape or values. `is_linked` says that the object
    lies in another file, which `kept.find` would open in vain.
    """
    with phil:
        if not is_linked and (found := kept.find(name)) is not None:
            with kept:
                answer = question(found if bare else kept.wrapper(name, found))
            # After a new ctime, the check has closed the file, and the answer may be stale.
            if kept.objects:
                return answer
    with opened_as(kept.identity, kept.writable) as file:
        return question(find(file, name).id if bare else find(file, name))


@contextlib.contextmanager
def reopened(description: Description) -> Iterator[h5py.Dataset]:
    # Not under h5py's lock: a thread that is importing hdf5plugin needs that lock to finish.
    if description.layout.kind == "virtual":
        import_plugins()
    elif description.layout.reason:
        load_plugins(description.layout.filters)
    for link_file in description.link_files:
        link_file.check()
    if (
        description.layout.kind != "virtual"
        and not description.writable
        and (kept := kept_already(description.origin))
    ):
        with phil:
            kept.check()  # after a new ctime, this drops HDF5's cached metadata
            if isinstance(found := kept.find(description.name), h5d.DatasetID):
                with kept:
                    dataset = kept.wrapper(description.name, found)
                    if kept.get_ctime_ns() != description.origin.ctime_ns:
                        _require_same_shape(dataset, description)
                    yield dataset
                return
    with (
        opened_as(description.origin, description.writable) as file,
        dataset_in(file, description.name) as dataset,
    ):
        if description.writable and not _still_fits(dataset, description):
            raise changed(description.file.path)
        if not description.writable and description.file.has_new_ctime():
            _require_same_shape(dataset, description)
        yield dataset
        if description.file.path != description.origin.path and not description.writable:
            description.file.check(identify(h5i.get_file_id(dataset.id), description.file.path))


def _require_same_shape(dataset: h5py.Dataset, description: Description) -> None:
    """After a change of ctime. h5py reads the file as it is now, into the described shape."""
    shape = description.shape
    # An index records neither the shape nor the type of a part without rows.
    has_rows = bool(shape and shape[0])
    is_comparable = has_rows and description.layout.kind != "virtual" and description.file.ctime_ns
    if is_comparable and not _still_fits(dataset, description):
        raise changed(description.file.path)


def _still_fits(dataset: h5py.Dataset, description: Description) -> bool:
    """All that can be asked of a file which was being written."""
    if dataset.shape != description.shape:
        return False
    return description.as_stored or native_order(dataset.dtype) == native_order(description.dtype)


def dataset_names(file: h5py.File) -> list[str]:
    """Every dataset that the file itself holds, once."""
    names: list[str] = []

    def note(name: bytes, info: Any) -> None:
        if info.type == h5o.TYPE_DATASET:
            names.append("/" + as_text(name))

    h5o.visit(file.id, note, info=True)
    return names
