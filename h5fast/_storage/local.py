"""The `Storage` of this machine's file systems."""

import errno
import glob
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from h5fast import _core
from h5fast._storage.paths import PathLike, absolute, is_pattern, natural_key


def expand(path: PathLike) -> list[str]:
    whole = absolute(path)
    given = os.fsdecode(path)
    if not is_pattern(given):
        if given and os.access(whole, os.F_OK):
            return [whole]
        os.stat(given and whole)  # raises the right error
    if os.path.exists(whole):
        return [whole]
    # Brackets in the name of a folder that exists are no pattern.
    folder, pattern = os.path.split(whole)
    while not os.path.isdir(folder):
        folder, name = os.path.split(folder)
        pattern = os.path.join(name, pattern)
    _require_listable_directories(folder, pattern)
    folder = os.path.join(folder, "")
    names = sorted(match[len(folder) :] for match in _match_glob(folder, pattern))
    names = list(filter(None, names))  # `**` also matches `folder` itself
    if not names:
        raise FileNotFoundError(errno.ENOENT, "No file matches", given)
    return [folder + name for name in sorted(names, key=natural_key)]


def _match_glob(root: str, pattern: str) -> Iterator[str]:
    """As `glob`, except that a component without `*` matches only an entry of that literal name,
    in each directory that has one.
    """
    components = pattern.split("/")
    for index, component in enumerate(components):
        if is_pattern(component) and "*" not in component:
            suffix = components[index + 1 :]
            for directory in _match_glob(root, "/".join([*components[:index], ""])):
                literal = os.path.join(directory, component)
                is_literal = os.path.lexists(literal) and not (suffix and os.path.isfile(literal))
                names = [component] if is_literal else glob.glob(component, root_dir=directory)
                for name in names:
                    path = os.path.join(directory, name)
                    yield from _match_glob(path, "/".join(suffix)) if suffix else [path]
            return
    yield from glob.iglob(os.path.join(glob.escape(root), pattern), recursive=True)


def _require_listable_directories(root: str, pattern: str) -> None:
    """`glob` silently omits the files below a dangling symbolic link or an unreadable directory."""
    while pattern := os.path.dirname(pattern):
        for path in _match_glob(root, pattern):
            # A link with a file extension is not taken for a directory. `run.2` has none.
            if not os.path.exists(path) and not os.path.splitext(path)[1].strip(".0123456789"):
                cause = "Dangling symbolic link; restore its target, or exclude it from the glob"
                raise FileNotFoundError(errno.ENOENT, cause, path)
            is_directory = os.path.isdir(path) and os.path.basename(path) != "lost+found"
            if is_directory and not os.access(path, os.R_OK | os.X_OK):
                cause = "Cannot list this directory; grant access, or exclude it from the glob"
                raise PermissionError(errno.EACCES, cause, path)


def is_file(path: str) -> bool:
    return os.path.isfile(path)


def stamp(path: str | int) -> tuple[int, ...]:
    """Of a path, or of an open descriptor."""
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def identify(path: str, pin: tuple[int, int] | None = None) -> tuple[str, int, int, int, int, int]:
    with open(path, "rb", buffering=0, opener=_without_waiting) as file:
        return path, *identify_open(file.fileno())


def identify_open(descriptor: int) -> tuple[int, int, int, int, int]:
    now = os.fstat(descriptor)
    header = os.pread(descriptor, _core.HEADER_BYTES, 0) if now.st_size else b""
    # Some network file systems use all 64 bits, and the tables hold signed numbers.
    inode = now.st_ino - (now.st_ino >> 63 << 64)
    return now.st_size, now.st_mtime_ns, zlib.crc32(header), inode, now.st_ctime_ns


def open_bytes(path: str, pin: tuple[int, int] | None = None) -> BinaryIO:
    # Most callers read a few bytes of metadata, for which the default buffer would read 128 KiB.
    return open(path, "rb", buffering=4096)


def _without_waiting(path: str, flags: int) -> int:
    """A pipe that took the file's place would block for ever."""
    try:
        return os.open(path, flags | os.O_NONBLOCK)
    except BlockingIOError:
        # A file server has leased the file, and is being asked to give it up.
        return os.open(path, flags)
