"""Keeping HDF5's metadata at hand between calls, without standing in a writer's way.

A file is opened with a driver of its own and with HDF5's lock, so that one which is being written
is refused. The lock is then given up. A later writer shows at once, because HDF5 marks a file's
header when it opens it for writing, and each use checks the file.

h5py's lock guards the open files.
"""

import contextlib
import fcntl
import os
import time
import weakref
from typing import Any

import h5py
from h5py import h5d, h5g, h5i, h5t
from h5py._objects import phil

from h5fast._base.errors import raise_unless_from_file, raising_trouble
from h5fast._base.names import as_bytes
from h5fast._hdf5.driver import open_apart
from h5fast._hdf5.library import look_up
from h5fast._hdf5.opening import open_remote
from h5fast._hdf5.repack_record import may_have_record
from h5fast._storage import SETTLED_NS, Stamp, storage_of
from h5fast._storage.identity import FileIdentity
from h5fast._storage.urls import Url

# Each has a descriptor, and HDF5's cache of up to 32 MiB of stored metadata.
MOST_OPEN_FILES = 32
# A dataset that h5py has read holds a cache of chunks.
_MOST_OPEN_OBJECTS = 4
_IDENTIFIERS = {h5i.DATASET: h5d.DatasetID, h5i.GROUP: h5g.GroupID}
_MOMENT = 0.0005  # seconds


class KeptFile:
    """One state of one file. It is kept for as long as a handle refers to it."""

    def __init__(self, identity: FileIdentity, writable: bool = False) -> None:
        self.identity = identity
        self.writable = writable  # this process was writing it, so nothing is kept or checked
        self.attribute_values: dict[tuple[str, str], Any] = {}
        self.last_used = self._checked = 0.0
        self.driver: int | None = None
        self.objects: dict[str, Any] = {}  # identifiers by full name, the latest last
        self.groups: dict[str, None] = {}  # the full names of those that were met
        self.names: dict[int, str] = {}  # by address, once a reference was followed
        self._wrappers: dict[str, Any] = {}
        self._file: h5py.File | None = None
        self._id: Any = None
        self._descriptor = -1
        self.is_repacked = True  # until it has been open
        self._stamp_of = storage_of(identity.path).stamp
        self._stamp: Stamp | None = None
        self._is_settled = False
        self._known_since_ns = time.time_ns()

    def check(self) -> None:
        """Raise `FileChangedError` if the file changed."""
        try:
            stamp = self._stamp_of(self.identity.path)
        except OSError as error:
            raise_unless_from_file(error)
            stamp = ()
        if not (self._is_settled and stamp == self._stamp) and not self.writable:
            self._check_header(stamp)
        self._checked = time.monotonic()

    def _check_header(self, stamp: Stamp) -> None:
        now, path = time.time_ns(), self.identity.path
        with phil:
            if self._stamp not in (None, stamp) or stamp[-1:] != (self.get_ctime_ns(),):
                self._forget()
            # Only a stamp that was seen before shows that the path still names the open file.
            is_open = stamp == self._stamp and self.driver is not None and self._is_open()
            self.identity.check(FileIdentity.of(path, self._descriptor) if is_open else None)
            self._stamp, self._is_settled = stamp, bool(stamp) and now - stamp[-1] >= SETTLED_NS

    def get_ctime_ns(self) -> int:
        """As of the latest check."""
        return self._stamp[-1] if self._stamp else self.identity.ctime_ns

    def refresh(self) -> None:
        """For a new handle. Within one tick of the clock, a file can change and keep its times."""
        if self._known_since_ns - self.identity.ctime_ns < SETTLED_NS:
            self._forget()
        self.close_objects()  # HDF5's cached values outlive writes through a memory map

    def _forget(self) -> None:
        with phil:
            self.close()
            self.attribute_values.clear()
            self.groups, self.names, self._known_since_ns = {}, {}, time.time_ns()

    def _is_open(self) -> bool:
        """A program can close all of h5py's files, and ours with them."""
        return self._id is not None and self._id.valid

    def file(self) -> h5py.File | None:
        """None if it cannot be kept. Opening it in the usual way then works, or tells why not."""
        self.last_used = time.monotonic()
        if not (self.writable or self._is_open()):
            self.close()
            with contextlib.suppress(_NotOpened):
                file, driver, now = _open_unlocked(self.identity.path, self.identity)
                self.identity.check(now)
                self._hold(file, driver)
        return self._file

    def _hold(self, file: h5py.File, driver: int | None) -> None:
        with raising_trouble():
            self.is_repacked = may_have_record(file.id)
        self._file, self._id, self.driver = file, file.id, driver
        self._descriptor = -1 if driver is None else file.id.get_vfd_handle()
        self.last_used = time.monotonic()
        _open.add(self)
        # Most descriptors are left to the program.
        if len(_open) > min(MOST_OPEN_FILES, max(os.sysconf("SC_OPEN_MAX") // 16, 1)):
            min(_open, key=lambda each: each.last_used).close()

    def find(self, name: str) -> Any:
        """The identifier of the object of that full name. None if it is missing or in another file.

        Asking a virtual dataset for its shape or values would lock its sources while it is kept.
        """
        if (found := self.objects.get(name)) is not None and found.valid:
            self.last_used = time.monotonic()
            return found
        return self.look_up(name, False)[0]

    def look_up(self, name: str, with_facts: bool) -> tuple[Any, tuple[Any, ...] | None]:
        """`find` afresh, with a dataset's facts as csrc/python/look_up.h gives them."""
        # HDF5 must not meet another file's bytes where it expects this one's.
        if time.monotonic() > self._checked + _MOMENT:
            self.check()
        if self.file() is None:
            return None, None
        identifier, facts = found_here(self._id, name, with_facts)
        if identifier is None:
            return None, None
        self._wrappers.pop(name, None)
        self.objects.pop(name, None)
        if len(self.objects) >= _MOST_OPEN_OBJECTS:
            self._wrappers.pop(oldest := next(iter(self.objects)), None)
            del self.objects[oldest]
        self.objects[name] = identifier
        return identifier, facts

    def wrapper(self, name: str, identifier: Any) -> Any:
        """h5py's object for what `find` gave. A dataset's remembers what its reads need."""
        found = self._wrappers.get(name)
        if found is None or found.id is not identifier:
            found = self._wrappers[name] = wrapped(identifier, read_only=True)
        return found

    def __enter__(self) -> None:
        """What HDF5 tells within the block counts only if the file is unchanged afterwards."""

    def __exit__(self, *_: object) -> None:
        self.check()

    def close_objects(self) -> None:
        self.objects, self._wrappers = {}, {}

    def close(self) -> None:
        """HDF5 closes the file with the last reference, so a call that is using it can finish."""
        with phil:
            _open.discard(self)
            self.close_objects()
            self._file = self._id = self.driver = None


_kept: weakref.WeakValueDictionary[FileIdentity, KeptFile] = weakref.WeakValueDictionary()
_open: weakref.WeakSet[KeptFile] = weakref.WeakSet()


def keep(identity: FileIdentity, writable: bool = False) -> KeptFile:
    """While the result is referred to, `opened_as` and `reopened` leave this file open."""
    if writable:
        return KeptFile(identity, writable)
    return _kept.get(identity) or _kept.setdefault(identity, KeptFile(identity))


def keep_as_it_is(path: str) -> KeptFile | None:
    """The file that is at `path` now; None if it cannot be kept."""
    with phil, contextlib.suppress(_NotOpened):
        file, driver, identity = _open_unlocked(path)
        kept = keep(identity)
        kept.refresh()
        if not kept._is_open():
            kept.close()
            kept._hold(file, driver)
        return kept
    return None


def kept_already(identity: FileIdentity) -> KeptFile | None:
    return _kept.get(identity)


def close_kept_objects(identity: FileIdentity) -> None:
    """Drop the values that HDF5 has cached for the file's datasets."""
    if kept := _kept.get(identity):
        with phil:
            kept.close_objects()


def drivers_in_use() -> set[int | None]:
    return {kept.driver for kept in _open}


def identifiers_in_use() -> int:
    """How many of HDF5's open files and objects are kept here."""
    return sum(len(kept.objects) + 1 for kept in _open) if _open else 0


def found_here(file: Any, name: str, with_facts: bool) -> tuple[Any, tuple[Any, ...] | None]:
    """An object's identifier, and a dataset's facts. None if it is missing or in another file."""
    found = look_up(file.id, as_bytes(name), with_facts)
    if found is None:
        return None, None
    number, kind, facts = found
    return _IDENTIFIERS.get(kind, h5t.typewrap)(number), facts


def wrapped(identifier: Any, read_only: bool) -> Any:
    """What `h5py.Group.__getitem__` makes of it, which takes three times as long."""
    if isinstance(identifier, h5d.DatasetID):
        return h5py.Dataset(identifier, readonly=read_only)
    if isinstance(identifier, h5g.GroupID):
        return h5py.Group(identifier)
    return h5py.Datatype(identifier)


class _NotOpened(Exception):
    pass


def _open_unlocked(
    path: str, known: FileIdentity | None = None
) -> tuple[h5py.File, int | None, FileIdentity]:
    try:
        if known and isinstance(path, Url):
            return open_remote(known), None, known
        file, driver = open_apart(path, drivers_in_use())
    except OSError as error:
        raise_unless_from_file(error)
        raise _NotOpened from None
    descriptor = file.id.get_vfd_handle()
    try:
        os.set_inheritable(descriptor, False)
        return file, driver, FileIdentity.of(path, descriptor)
    finally:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def _close_all() -> None:
    for kept in list(_open):
        kept.close()


# A child shares its parent's place in each file, which some builds of HDF5 rely on.
os.register_at_fork(after_in_child=_close_all)
