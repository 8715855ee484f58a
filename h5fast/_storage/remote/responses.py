"""Interpreting the headers of a response to a range request, as RFC 9110 defines them."""

import errno
import functools
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from h5fast._storage.credentials import filter_query
from h5fast._storage.remote.failures import Failure, WebPageFailure, parse_date

NO_VERSION = 0
# Last-Modified counts whole seconds, and some file systems store only even ones.
TIMESTAMP_RESOLUTION_SECONDS = 2
# A cache may round a range to its own blocks. More excess bytes than this mean that it ignores it.
_MAX_EXCESS_BYTES = 16 * 2**20
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)", re.IGNORECASE)
# Uploaders also store values in Content-Encoding that mean no compression, such as "utf-8".
_COMPRESSION = re.compile(r"\b(gzip|deflate|compress|br|zstd)\b", re.IGNORECASE)


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by names in lower case
    read: Callable[[], Awaitable[bytes]]  # some more of the body; nothing at its end
    redirect_target: Any = None  # aiohttp's `RequestInfo` of the last request, if redirected


class Metadata(NamedTuple):
    """What a response says about its object."""

    size: int | None  # None if the server does not know it
    headers: Mapping[str, str]
    redirect_target: Any = None

    @property
    def versions(self) -> tuple[int, ...]:
        """The hashes that can identify this object. A new handle pins the first.

        A weak ETag does not imply equal bytes, so it is combined with Last-Modified. Both forms
        are listed, since a proxy can weaken an ETag and older saved indexes hold the ETag alone.
        Only a strong ETag tells two redirect targets apart, so otherwise the target is hashed too.
        """
        etag, modified = self._etag, self.headers.get("last-modified")
        if not (tag := etag or modified):
            return (NO_VERSION,)
        versions = [version_of(tag)]
        if etag and modified:
            combined_version = version_of(etag.removeprefix("W/").strip('"') + modified)
            versions.insert(0 if etag.startswith("W/") else 1, combined_version)
        if self.redirect_target is not None and not self.has_strong_etag:
            # The rest of the query can be a signature, which differs for each request.
            address, _, query = str(self.redirect_target.url).partition("?")
            versions.insert(0, version_of(f"{versions[0]} {address}{filter_query('?' + query)}"))
        return tuple(versions)

    def matches(self, size: int, version: int) -> bool:
        return self.size in (size, None) and version in self.versions

    @property
    def has_strong_etag(self) -> bool:
        """False also for an ETag that is made of Last-Modified's seconds, as nginx's is."""
        if not self._etag or self._etag.startswith("W/"):
            return False
        seconds = self._modification_time
        return seconds is None or not re.search(rf"\b({seconds:x}|{seconds})\b", self._etag)

    @property
    def age_seconds(self) -> float | None:
        """The time since Last-Modified by the server's clock, or None without that header."""
        if (modified := self._modification_time) is None:
            return None
        return (parse_date(self.headers.get("date", "")) or time.time()) - modified

    @property
    def _etag(self) -> str | None:
        return self.headers.get("x-goog-generation") or self.headers.get("etag")

    @property
    def _modification_time(self) -> int | None:
        return parse_date(self.headers.get("last-modified", ""))


def parse_metadata(reply: Reply) -> Metadata:
    if content_range := _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "")):
        size: str | None = content_range[3]
    else:
        size = reply.headers.get("content-length") if reply.status == 200 else None
    return Metadata(int(size) if size else None, reply.headers, reply.redirect_target)


def parse_body_range(reply: Reply, size: int | None, start: int, stop: int) -> range:
    """Return the offsets that the body holds. They include `start`, but can end before `stop`."""
    content_range = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", ""))
    if content_range and content_range[1]:
        offsets = range(int(content_range[1]), int(content_range[2]) + 1)
        if start in offsets and len(offsets) <= stop - start + _MAX_EXCESS_BYTES:
            return offsets
    elif reply.headers.get("content-type", "").startswith("text/html"):
        cause = "The server answers with a web page, such as a login form or a directory listing"
        raise WebPageFailure(errno.EREMOTE, cause)
    elif reply.status == 200 and start == 0 and size is not None and size <= stop:
        return range(size)
    cause = "The server ignores requests for a range of bytes; download the file and read that"
    raise Failure(errno.EREMOTE, cause)


def reject_compression(headers: Mapping[str, str]) -> None:
    # GCS reports the second header when it decompresses an object and therefore ignores Range.
    for name in ("content-encoding", "x-goog-stored-content-encoding"):
        if name in headers and _COMPRESSION.search(headers[name]):
            raise Failure(
                errno.EREMOTE,
                f"The object has Content-Encoding: {headers[name]}, which does not allow range "
                "requests; store it without that encoding, or download and decompress it",
            )


@functools.lru_cache(64)
def version_of(tag: str) -> int:
    bare = tag.removeprefix("W/").strip('"').encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(bare, digest_size=7).digest())
