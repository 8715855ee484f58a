"""Where bytes are. A `Storage` finds, identifies and opens the files of one kind of place."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol
from urllib.parse import unquote, urlsplit

from h5py._objects import phil

from h5fast._base.pool import map_ahead
from h5fast._storage import local
from h5fast._storage.paths import PathLike, Paths, Source
from h5fast._storage.urls import SCHEMES, StorageOptions, Url, is_url, parse, told_apart

# Numbers of which one changes when a file does. The last is the time of that change.
type Stamp = tuple[int, ...]
# Within one tick of a file system's clock, a file can change and keep all its times.
SETTLED_NS = 2 * 10**9
_FILES_AT_ONCE = 48
_FOLDED_URL = re.compile(f"({'|'.join(SCHEMES)}):/")


class Storage(Protocol):
    """Chunks do not come this way: the core fetches them through a `ByteSource`."""

    def expand(self, path: PathLike) -> list[str]:
        """The full names of the files that a path or a glob means, at least one."""

    def is_file(self, path: str) -> bool: ...

    def stamp(self, path: str) -> Stamp:
        """Cheaper than `identify`, and good only within this process."""

    def identify(
        self, path: str, pin: tuple[int, int] | None = None, /
    ) -> tuple[str, int, int, int, int, int]:
        """The fields of a `FileIdentity`. If mirrors serve several versions, `pin` is preferred."""

    def open_bytes(self, path: str, pin: tuple[int, int] | None = None) -> BinaryIO:
        """Where storage can, it gives only the file whose size and version are `pin`."""


def storage_of(path: PathLike) -> Storage:
    """The one place that chooses a storage."""
    if not isinstance(path, Url):
        return local
    from h5fast._storage import remote

    return remote


def is_file_object(source: object) -> bool:
    """What `fsspec.open` gives is one too, though it is not open yet."""
    is_unopened = type(source).__name__ == "OpenFile" and hasattr(source, "fs")
    return is_unopened or (hasattr(source, "read") and hasattr(source, "seek"))


def located(source: Source, options: StorageOptions) -> PathLike:
    """A `Url` for what is not a local path."""
    if isinstance(source, str):
        if isinstance(source, Url) or not is_url(source):
            return source
        if source.startswith("file://"):
            return unquote(urlsplit(source).path)
        is_folder = source.partition(":")[0].lower() not in SCHEMES and os.path.exists(source)
        return source if is_folder else parse(source, options)
    if isinstance(source, Path) and _FOLDED_URL.match(str(source)) and not source.exists():
        raise ValueError("a Path cannot hold a URL, since it drops a slash; pass it as a str")
    if isinstance(source, os.PathLike) or not is_file_object(source):
        return source  # type: ignore[return-value]
    from h5fast._storage.remote.file_objects import name_for

    return name_for(source)


def expand(paths: Paths, options: StorageOptions = None) -> list[str]:
    """Absolute paths, or `Url`s. A list keeps its order, and each glob in it sorts naturally."""
    given: Any = paths
    if isinstance(paths, str | bytes | os.PathLike) or is_file_object(paths):
        given = [paths]
    elif not isinstance(paths, Iterable) or hasattr(paths, "read") or hasattr(paths, "keys"):
        raise TypeError(
            "paths must be a path, a glob, a URL, a file object or a list of those, "
            f"not {type(paths).__name__}"
        )
    found: list[Any] = []
    for source in given:
        path = located(source, options)
        # Only text that a user typed can be a remote glob.
        is_known = isinstance(path, Url) and (path is source or not isinstance(source, str))
        found += [path] if is_known else storage_of(path).expand(path)
    if not found:
        raise ValueError("the list of paths is empty")
    if not (remote := [path for path in found if isinstance(path, Url)]):
        return found
    if len(remote) < len(found):
        other = next(path for path in found if not isinstance(path, Url))
        raise ValueError(
            f"local files cannot join URLs or file objects, but got {other!r} and {remote[0]!r}"
        )
    urls = [url for url in remote if url.kind]
    for url in (url for url in urls if url.options != urls[0].options):
        raise ValueError(f"{urls[0]!r} and {url!r} cannot join: their file systems' options differ")
    return list(told_apart(remote))


@contextlib.contextmanager
def for_each_file[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], path: str
) -> Iterator[Iterator[Result]]:
    """As `map`. If files such as `path` are remote, threads wait for many of them at once."""
    # Other threads could not use h5py while this one holds its lock.
    if not isinstance(path, Url) or path.kind is None or len(items) < 2 or phil._is_owned():
        yield map(work, items)
    else:
        with contextlib.closing(map_ahead(work, list(items), _FILES_AT_ONCE)) as results:
            yield results


def outside_lock[Result](path: str, work: Callable[[], Result]) -> Result:
    """`work()`, which reads metadata under h5py's lock, and can be repeated."""
    if not isinstance(path, Url):
        return work()
    from h5fast._storage.remote import blocks

    return blocks.outside_lock(work)
