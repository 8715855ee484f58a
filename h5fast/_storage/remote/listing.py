"""Expanding globs and directories. A listing that fails raises: it never omits files."""

import asyncio
import errno
import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from h5fast._storage.paths import is_pattern
from h5fast._storage.remote.connections import Connection
from h5fast._storage.remote.failures import Failure
from h5fast._storage.remote.retries import call_with_retries
from h5fast._storage.remote.stores import STORES, Page, split_version
from h5fast._storage.urls import Url, plain_name, root_of

_PAGE_TIMEOUT_SECONDS = 300  # a web server lists a whole directory in one page
_PERCENT_ENCODED = re.compile("(%[0-9A-Fa-f]{2})+")


async def expand_glob(url: Url) -> list[Url]:
    """Return the matching files and directories, unsorted.

    As for local paths, a component without `*` is literal if it names an existing entry, and a
    wildcard does not match a leading dot.
    """
    directory, has_trailing_slash = f"{root_of(url)}/", url.endswith("/")
    components = url[len(directory) :].removesuffix("/").split("/")
    while "*" not in (component := components[0]):
        if is_pattern(component) and not await _is_directory(url.at(f"{directory}{component}/")):
            break
        if len(components) == 1:
            return [url]
        directory += f"{components.pop(0)}/"
    patterns = [component for component in components if component]
    names = {
        # Only its trailing slash identifies a directory over HTTP.
        name if url.kind == "http" or has_trailing_slash else name.removesuffix("/")
        for name in _match_glob(url, await _walk(url.at(directory), patterns), patterns)
        if name.endswith("/") or not has_trailing_slash
    }
    return _create_urls(url, directory, names)


async def list_files(url: Url) -> list[Url]:
    """Return the files at any depth below the directory `url`, unsorted."""
    directory = url.at(url.removesuffix("/") + "/")
    names = await _walk(directory, ["**"])
    # An object with the name of a directory is a marker.
    files = [name for name in names if not name.endswith("/") and f"{name}/" not in names]
    return _create_urls(url, directory, files)


def _create_urls(url: Url, directory: str, names: Collection[str]) -> list[Url]:
    # A listed name is literal, even if its end looks like a GCS generation.
    if url.kind == "gcs" and any(split_version(url.at(directory + name))[1] for name in names):
        url = Url.of(url, url.options | {"version_aware": False})
    return [url.at(directory + name) for name in names]


async def _walk(directory: Url, patterns: list[str], is_listed: bool = False) -> set[str]:
    """Return a superset of the relative names that match. Those of directories end with `/`.

    `is_listed` says that the parent's listing has `directory`, which therefore must exist.
    """
    store, pattern = STORES[directory.kind or ""], patterns[0]
    is_deep = pattern == "**" or (len(patterns) > 1 and store.prefers_recursive_listing)
    is_recursive = is_deep and directory.kind != "http"
    prefix = re.split(r"[*?[]", pattern)[0]
    names: set[str] = set()
    token = None
    try:
        while True:
            page, token = await _request_page(directory, prefix, is_recursive, token)
            names.update(page)
            if not token:
                break
    except Failure as failure:
        if failure.number == errno.ENOENT and not is_listed and not names:
            return names
        cause = f"Cannot list {directory!r}: {failure.cause}"
        raise Failure(failure.number, cause) from None
    if not is_recursive and (is_deep or len(patterns) > 1):
        children, rest = [name for name in names if name.endswith("/")], patterns
        if not is_deep:
            children, rest = _match_component(directory, children, pattern), patterns[1:]
        tasks = [
            asyncio.ensure_future(_walk(directory.at(directory + child), rest, True))
            for child in children
        ]
        try:
            for child, descendants in zip(children, await asyncio.gather(*tasks), strict=True):
                names.update(child + name for name in descendants)
        finally:
            for task in tasks:
                task.cancel()
    parents = {name[: slash.end()] for name in names for slash in re.finditer("/", name)}
    return (names | parents) - {""}


async def _is_directory(directory: Url) -> bool:
    try:
        names, token = await _request_page(directory, "", False, None)
    except Failure as failure:
        if failure.number != errno.ENOENT:
            raise
        return False
    return bool(names or token) or directory.kind == "http"


async def _request_page(directory: Url, prefix: str, is_recursive: bool, token: str | None) -> Page:
    async def request(connection: Connection, attempt: int) -> Page:
        fs, store, *_ = connection
        async with asyncio.timeout(_PAGE_TIMEOUT_SECONDS):
            return await store.list_page(fs, directory, prefix, is_recursive, token)

    return await call_with_retries(directory, request)


def _match_glob(url: Url, names: Collection[str], patterns: list[str]) -> Iterator[str]:
    """Yield the matches among `names`, which must include the parent directories of each."""
    entries: dict[str, list[str]] = defaultdict(list)
    for name in names:
        parent = name[: name.removesuffix("/").rfind("/") + 1]
        entries[parent].append(name[len(parent) :])

    def match(directory: str, pattern: str, *rest: str) -> Iterator[str]:
        if pattern == "**" and rest:
            yield from match(directory, *rest)
        candidates = [name for name in entries[directory] if name.endswith("/") or not rest]
        for name in _match_component(url, candidates, pattern):
            if not rest:
                yield directory + name
            if pattern == "**" and name.endswith("/"):
                yield from match(directory + name, pattern, *rest)
            elif rest:
                yield from match(directory + name, *rest)

    return match("", *patterns)


def _match_component(url: Url, names: list[str], pattern: str) -> list[str]:
    """Return the entries of one directory that match. Over HTTP, both are percent-encoded."""
    plain_names = {name: plain_name(url, name).removesuffix("/") for name in names}
    literal = plain_name(url, pattern)
    if "*" not in pattern and literal in plain_names.values():
        return [name for name in names if plain_names[name] == literal]
    # A percent-encoded character is never a wildcard.
    pattern = _PERCENT_ENCODED.sub(lambda run: glob.escape(plain_name(url, run[0])), pattern)
    return [
        name
        for name, plain in plain_names.items()
        if fnmatchcase(plain, pattern) and (pattern.startswith(".") or not plain.startswith("."))
    ]
