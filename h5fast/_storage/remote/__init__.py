"""The `Storage` of what has a `Url` for a name: objects in stores, and file objects.

Such a file is *pinned* to the version that it had when it was identified, and every reply is
checked against that. So unlike a local file, it never needs to be asked whether it has changed.
"""

import errno
import zlib
from collections.abc import Sequence
from typing import Any

from h5fast import _core
from h5fast._base.errors import from_storage, raise_trouble
from h5fast._storage.paths import is_pattern, natural_key

# `orders` is first needed on a background thread, which must import nothing.
from h5fast._storage.remote import blocks, listing, orders, transport  # noqa: F401
from h5fast._storage.remote.stores import split_version
from h5fast._storage.remote.stream import Stream
from h5fast._storage.remote.transport import Pinned
from h5fast._storage.urls import Url, plain_name, root_of

type _Identity = tuple[Url, int, int, int, int, int]


def expand(path: Any) -> list[str]:
    """Only a glob costs a request. A missing file shows when it is opened."""
    pattern = split_version(path)[0][len(root_of(path)) :]
    if path.kind is None or not is_pattern(pattern):
        return [path]
    if "*" not in pattern and not path.endswith("/") and is_file(path):
        return [path]
    if not (matches := transport.run_requests(path, lambda: listing.expand_glob(path))):
        raise from_storage(errno.ENOENT, "No file matches", path)
    names: dict[str, str] = {match: plain_name(path, match).removesuffix("/") for match in matches}
    return sorted(matches, key=lambda match: (natural_key(names[match]), names[match]))


def is_file(path: Any) -> bool:
    return _get_size(path) is not None


def files_below(path: Url) -> Sequence[str] | None:
    """At any depth. None if it is a file."""
    size = None if path.endswith("/") else _get_size(path)
    # An empty object can be a directory marker, as in Azure's hierarchical namespace.
    if size or (size == 0 and path.kind in ("http", None)):
        return None
    if files := transport.run_requests(path, lambda: listing.list_files(path)):
        return sorted(files)
    if size is None:
        raise from_storage(errno.ENOENT, "No such object", path)
    return None


def _get_size(path: Url) -> int | None:
    """Return None if there is no such object."""
    try:
        return transport.head(path, 1)[0].size
    except FileNotFoundError:
        return None


def stamp(path: str) -> tuple[int, ...]:
    raise_trouble()
    return (0,)


def identify(path: Any, expected: tuple[int, int] | None = None) -> _Identity:
    """One request tells the size and the version, and brings most files' first metadata.

    If the server still has the size and version `expected`, those are returned.
    """
    return _kept(*transport.head(path, blocks.LEAST_FETCH, expected))


def identify_all(urls: list[Url]) -> list[_Identity | None]:
    return [found and _kept(*found) for found in transport.heads(urls, blocks.LEAST_FETCH)]


def open_bytes(path: Any, pin: tuple[int, int] | None = None) -> Any:
    return Stream(Pinned(path, *pin) if pin else Pinned(*identify(path)[:3]))


def _kept(file: Pinned, start: bytes) -> _Identity:
    blocks.keep_start(file, start)
    return *file, zlib.crc32(start[: _core.HEADER_BYTES]), 0, 0
