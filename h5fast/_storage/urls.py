"""The names of files that are not on this machine's disks: URLs, and names for file objects.

A name is text that is safe to show and to save. What else it takes to get at the file, and may be
secret, travels beside the text. A pickle holds the secrets only if `is_transfer()`.
"""

import errno
import hashlib
import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from h5fast._base.errors import from_storage
from h5fast._base.pickles import picklable
from h5fast._base.transfers import is_transfer, register_transfer_reducer
from h5fast._storage.credentials import filter_options, filter_query

type StorageOptions = Mapping[str, Any] | None

# The kind of store that each scheme means.
SCHEMES = {
    "http": "http", "https": "http", "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs",
    "az": "azure", "abfs": "azure", "abfss": "azure",
}  # fmt: skip
_ROOT = re.compile(r"[A-Za-z][A-Za-z0-9+:-]+://[^/]*")
_HTTP = re.compile(r"([^/]*//)([^/?#]*@)?([^?#]*)(\?[^#]*)?")
_USERINFO, _QUERY = "the URL's userinfo", "the URL's query"


@picklable
class Secret(NamedTuple):
    """The parts of an HTTP URL that its name leaves out."""

    login: str  # with its `@`
    query: str  # with its `?`
    opening: str = ""  # see `Url.apart`
    omitted: tuple[str, ...] = ()  # the names of the components that a pickle left out


@register_transfer_reducer
@picklable
class Url(str):
    """The name of a file, or of the folder that holds some.

    `keys` has a `Secret` or a `FileObject` for each name that needs one. Each *root* (a host or a
    bucket) that it may lead to has an entry too, which serves the other files there.
    """

    options: dict[str, Any]
    keys: dict[str, Any]
    # The names of the options that a pickle left out.
    omitted: tuple[str, ...] = ()
    # By name, the size and the ETag or generation that the user's fsspec file has recorded.
    expected_versions: Mapping[str, tuple[int, str]] = MappingProxyType({})

    @staticmethod
    def of(name: str, options: dict[str, Any], key: Any = None) -> Url:
        url = Url(name := str(name))
        url.options = options
        url.keys = {root_of(name): key} | ({} if key is None else {name: key})
        return url

    def _derive(self, name: str, key: Any) -> Url:
        url = Url.of(name, self.options, key)
        if self.omitted:
            url.omitted = self.omitted
        if name in self.expected_versions:
            url.expected_versions = {str(url): self.expected_versions[name]}
        return url

    @property
    def omitted_names(self) -> tuple[str, ...]:
        """The options and the components of this URL that a pickle left out."""
        return self.omitted + (self.key.omitted if self.kind == "http" else ())

    @property
    def key(self) -> Any:
        return self.keys[root_of(self)]

    @property
    def kind(self) -> str | None:
        """None for a file object."""
        return SCHEMES.get(self.partition("://")[0])

    @cached_property
    def access(self) -> int:
        """One name can mean several files: at two endpoints, or with two queries."""
        fields = self.options, self.keys, *self.expected_versions.values()
        described = repr(fields).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(described, digest_size=8).digest())

    @property
    def address(self) -> str:
        """The URL as it was given."""
        if self.kind != "http":
            return str(self)
        # The query can select the file, so a request without it could return another file.
        if _QUERY in self.omitted_names or "params" in self.omitted:
            raise from_storage(errno.EACCES, self.describe_omitted(), self)
        start, _, rest = self.partition("#")[0].partition("//")
        return f"{start}//{self.key.login}{rest}{self.key.query}"

    def describe_omitted(self) -> str:
        return (
            f"This handle was loaded from a pickle, which omits what may be a credential "
            f"({', '.join(self.omitted_names)}); open the file again"
        )

    @property
    def plain(self) -> str:
        """As the file would be called on a disk, which decides its place in a glob."""
        return plain_name(self, self)

    def at(self, name: str) -> Url:
        """Another name, with the same credentials. They go to no other root."""
        if root_of(name) not in self.keys:
            raise ValueError(f"{name!r} is not on the same store as the files that were opened")
        return self._derive(name, self.keys.get(name, self.keys[root_of(name)]))

    def apart(self) -> Url:
        """The same over HTTP, sharing nothing that is cached, for a file whose version is weak."""
        return self._derive(self, self.key._replace(opening=uuid.uuid4().hex))

    def beside(self, wanted: str) -> Url | None:
        """The file that this one names in a link. None if that lies outside its root."""
        if self.kind is None:
            return None
        root, folder = root_of(self), self.rpartition("/")[0]
        if posixpath.isabs(wanted):
            wanted = posixpath.basename(wanted)
        wanted = quote(os.fsencode(wanted)) if self.kind == "http" else wanted
        below_root = posixpath.normpath(f".{folder[len(root) :]}/{wanted}")
        if below_root.partition("/")[0] in (".", ".."):
            return None
        return self.at(f"{root}/{below_root}")

    def __getstate__(self) -> dict[str, Any]:
        if is_transfer():
            return vars(self)
        options, omitted = filter_options(self.options)
        keys = dict(self.keys)
        for name, key in self.keys.items():
            if isinstance(key, Secret):
                query, components = filter_query(key.query), key.omitted
                components += (_USERINFO,) if key.login else ()
                components += (_QUERY,) if query != key.query.rstrip("?&") else ()
                keys[name] = key._replace(login="", query=query, omitted=components)
        names = tuple(sorted({*self.omitted, *omitted}))
        # Not the cached `access`, which is a hash of the credentials.
        state = {"options": options, "keys": keys, "omitted": names}
        return state | {"expected_versions": dict(self.expected_versions)}

    def __eq__(self, other: object) -> bool:
        is_same = str.__eq__(self, other) is True
        return is_same and (not isinstance(other, Url) or self.access == other.access)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def plain_name(folder: str, name: str) -> str:
    """A name from below this folder, without the quoting that HTTP needs."""
    is_quoted = isinstance(folder, Url) and folder.kind == "http"
    return unquote(name, errors="surrogateescape") if is_quoted else str(name)


def is_url(text: str) -> bool:
    return "://" in text and _ROOT.match(text) is not None


def root_of(name: str) -> str:
    found = _ROOT.match(name)
    return found[0] if found else str(name)


def parse(text: str, options: StorageOptions) -> Url:
    scheme, _, rest = text.partition("://")
    if (kind := SCHEMES.get(scheme := scheme.lower())) is None:
        raise ValueError(
            f"h5fast reads URLs that start with s3, gs, az, http or https, not {scheme!r}; "
            "open it with fsspec, and pass the file object"
        )
    given = dict(options or {})
    if kind == "http":
        start, login, place, query = _HTTP.match(f"{scheme}://{rest}").groups("")  # type: ignore[union-attr]
        return Url.of(start + place, given, Secret(login, query))
    if re.match(r"[^/]*:.*@", rest):
        raise ValueError(f"a URL of {scheme} takes no login; pass it in storage_options")
    return Url.of(f"{scheme}://{rest}", given)


def shown(text: str) -> str:
    """A path or a URL that a user gave, without its secrets."""
    is_remote = is_url(text) and text.partition(":")[0].lower() in SCHEMES
    return str(parse(text, None)) if is_remote else text


def told_apart(urls: Iterable[Url]) -> list[Url]:
    """Files that only their keys tell apart get a number: `data`, `data#2`."""
    known: dict[str, dict[int, Url]] = {}
    named = []
    for url in urls:
        alike = known.setdefault(str(url), {})
        if url.access not in alike:
            is_numbered = alike and url.key is not None
            name = f"{url}#{len(alike) + 1}"
            alike[url.access] = url._derive(name, url.key) if is_numbered else url
        named.append(alike[url.access])
    return named


def folder_of(name: str, urls: Iterable[Url]) -> Url:
    """A folder of that name, from which each of these can be reached."""
    folder = Url(name)
    expected_versions: dict[str, tuple[int, str]] = {}
    folder.options, folder.keys, folder.expected_versions = {}, {}, expected_versions
    for url in urls:
        expected_versions |= url.expected_versions
        folder.options = folder.options or url.options
        folder.keys |= url.keys
        folder.omitted = folder.omitted or url.omitted
    return folder
