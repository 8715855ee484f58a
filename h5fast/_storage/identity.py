"""Telling whether a path still names the file that was indexed."""

import os
from typing import Any, BinaryIO, NamedTuple

from h5fast import _core
from h5fast._base.errors import changed, raise_trouble
from h5fast._base.pickles import picklable
from h5fast._storage import local, storage_of
from h5fast._storage.urls import Url


def _is_same_time(before_ns: int, now_ns: int) -> bool:
    """`tar` and Lustre keep whole seconds only. csrc/storage/ has the same rule."""
    return now_ns in (before_ns, before_ns - before_ns % 10**9)


def _is_known_ctime(known_ns: int, now_ns: int) -> bool:
    return now_ns <= -known_ns if known_ns < 0 else _is_same_time(known_ns, now_ns)


@picklable
class FileIdentity(NamedTuple):
    path: str
    size: int  # -1 if no file was there
    mtime_ns: int  # of a remote file, a hash of its version
    header_hash: int
    # Each is 0 if unknown. A pickle drops the inode, since it may be used on a copy of the file.
    inode: int = 0
    ctime_ns: int = 0  # a negative value accepts any ctime up to its magnitude

    @staticmethod
    def of(path: str, descriptor: int | None = None) -> FileIdentity:
        """The file at `path`, or the one open as `descriptor`."""
        if descriptor is None:
            return FileIdentity(*storage_of(path).identify(path))
        return FileIdentity(path, *local.identify_open(descriptor))

    @staticmethod
    def absent(path: str) -> FileIdentity:
        return FileIdentity(path, -1, 0, 0)

    @staticmethod
    def of_any(path: str) -> FileIdentity:
        try:
            return FileIdentity.of(path)
        except FileNotFoundError:
            return FileIdentity.absent(path)

    def open_bytes(self) -> BinaryIO:
        return storage_of(self.path).open_bytes(self.path, self[1:3])

    def check(self, now: FileIdentity | None = None) -> None:
        """As `confirm`, but with no request: each read of a remote file has checked itself."""
        if isinstance(self.path, Url):
            raise_trouble()
            if now is None:
                return
        self.confirm(now)

    def confirm(self, now: FileIdentity | None = None) -> None:
        """Raise `FileChangedError` unless it is the same file as `now`, or as that at its path.

        It accepts another ctime, so whoever holds metadata of the file must ask `has_new_ctime`.
        """
        if self.size < 0:
            if storage_of(self.path).is_file(self.path):
                raise changed(self.path, "appeared")
            return
        if now is None:
            now = self._identify_existing()
        if self.inode not in (0, now.inode) and (
            not _is_same_time(self.ctime_ns, now.ctime_ns)
            or _core.keeps_inode_numbers(os.fsencode(self.path))
        ):
            raise changed(self.path, "was replaced")
        same_start = (self.size, self.header_hash) == (now.size, now.header_hash)
        if not (same_start and _is_same_time(self.mtime_ns, now.mtime_ns)):
            raise changed(self.path)

    def _identify_existing(self) -> FileIdentity:
        try:
            return FileIdentity(*storage_of(self.path).identify(self.path, self[1:3]))
        except FileNotFoundError, NotADirectoryError:
            raise changed(self.path, "was removed") from None

    def has_new_ctime(self) -> bool:
        """Whether a chmod, a link, a copy or a rewrite has changed it. This costs one `stat`."""
        if not self.ctime_ns:
            return False
        try:
            return not _is_known_ctime(self.ctime_ns, local.stamp(self.path)[-1])
        except FileNotFoundError, NotADirectoryError:
            raise changed(self.path, "was removed") from None

    def read_version(self) -> tuple[Any, ...]:
        """Return values that every process agrees on, and that a rewrite changes."""
        try:
            return *self[:4], 0 if isinstance(self.path, Url) else local.stamp(self.path)[-1]
        except FileNotFoundError, NotADirectoryError:
            return self[:4]

    def get_current(self) -> FileIdentity:
        """The same file with its current inode and ctime, after `confirm`."""
        if not self.has_new_ctime():
            return self
        self.confirm(now := self._identify_existing())
        return self._replace(inode=now.inode, ctime_ns=now.ctime_ns)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileIdentity, (*self[:4], 0, self.ctime_ns)
