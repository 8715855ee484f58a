"""Range requests that return only bytes of one version of an object."""

import asyncio
import contextlib
import errno
import os
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple

from h5fast._base.errors import from_storage
from h5fast._storage.remote import failures, loop, responses
from h5fast._storage.remote.connections import Connection, setting
from h5fast._storage.remote.failures import TRIES, Failure
from h5fast._storage.remote.http_client import send_request
from h5fast._storage.remote.responses import Metadata, version_of
from h5fast._storage.remote.retries import call_with_retries, latencies
from h5fast._storage.remote.stores import file_system_class
from h5fast._storage.urls import Url, root_of

type Pin = tuple[int, int]  # a size and a version

LARGEST_REQUEST = 4 * 2**20
GAP = 64 * 2**10  # fetching this many bytes for nothing costs less than another request
_MIN_TIMEOUT_SECONDS, _STALL_SECONDS = 1, 20
_SLOWEST_RATE = 2**17  # bytes a second, of a reply whose progress cannot be seen
_MAX_MIRROR_ATTEMPTS = 32
_MAX_VALIDATOR_ATTEMPTS = 3
_MAX_REDIRECT_TARGETS = 4096

# Mirrors of one file differ in their validators. For an address that redirects and a version, this
# has the target that last served that version.
_redirect_targets: OrderedDict[tuple[str, Pin], Any] = OrderedDict()


class Pinned(NamedTuple):
    url: Url
    size: int
    version: int  # a hash of what the store calls it


@contextlib.contextmanager
def naming(url: Url) -> Iterator[None]:
    """Turns a `Failure` into the user's error."""
    try:
        yield
    except Failure as failure:
        raise from_storage(failure.number, failure.cause, url) from None


def run_requests[Result](url: Url, create: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    """Run the coroutine `create()` on the event loop, and wait for its result."""
    file_system_class(url)  # the loop's thread must import nothing
    with naming(url):
        return loop.run(create())


def head(url: Url, size: int, expected: Pin | None = None) -> tuple[Pinned, bytes]:
    """Return the current version and up to `size` leading bytes.

    If mirrors serve several versions, `expected` is preferred.
    """
    if url.kind is not None:
        return run_requests(url, lambda: _head(url, size, expected))
    with naming(url):
        file = Pinned(url, url.key.size, version_of(repr(url.key)))
        return file, url.key.read(0, min(size, file.size))


def heads(urls: list[Url], size: int) -> list[tuple[Pinned, bytes] | None]:
    """Side by side, with no other thread of Python's. None stands for a missing file."""

    async def if_there(url: Url) -> tuple[Pinned, bytes] | None:
        with contextlib.suppress(FileNotFoundError), naming(url):
            return await _head(url, size, None)
        return None

    async def of_all() -> list[tuple[Pinned, bytes] | None]:
        return await asyncio.gather(*map(if_there, urls))

    return loop.run(of_all()) if urls else []


async def fetch(
    file: Pinned, start: int, stop: int, is_wanted: Callable[[], bool] = lambda: True
) -> bytes:
    """Return at most `LARGEST_REQUEST` bytes that lie within the file."""
    if file.url.kind is None:
        return await file.url.key.fetch(start, stop, is_wanted)
    parts = []
    try:
        while start < stop:  # a 206 response can hold only the start of the range
            parts.append(await _fetch_part(file, start, stop, is_wanted))
            start += len(parts[-1])
    except Failure as failure:
        if failure.number == errno.ENOENT:
            raise Failure(errno.ESTALE, "was removed") from None
        raise
    return b"".join(parts)


async def fetch_large(file: Pinned, start: int, stop: int) -> bytes:
    starts = range(start, stop, LARGEST_REQUEST)
    parts = [fetch(file, at, min(at + LARGEST_REQUEST, stop)) for at in starts]
    return b"".join(await asyncio.gather(*parts))


def store(url: Url, content: bytes) -> None:
    """Readers see the old object or the new one, whole."""
    if url.kind in ("http", None):
        raise from_storage(errno.EROFS, "Only an object store can be written to", url)

    async def upload(connection: Connection, _: int) -> None:
        await connection.fs._pipe_file(url.address, content)

    run_requests(url, lambda: call_with_retries(url, upload))


async def _head(url: Url, byte_count: int, expected: Pin | None) -> tuple[Pinned, bytes]:
    metadata, content = await _select_mirror(url, byte_count, expected)
    if recorded := url.expected_versions.get(url):
        size, tag = recorded
        if not metadata.matches(size, version_of(tag)):
            raise Failure(errno.ESTALE, "was replaced")
    if not (expected and metadata.matches(*expected)):
        if metadata.size and not metadata.has_strong_etag:
            metadata, content = await _wait_for_strong_validator(url, byte_count, metadata, content)
        expected = metadata.size or 0, metadata.versions[0]
    _record_redirect(url, expected, metadata)
    # A modification time can be set back, so only a strong ETag allows sharing cached bytes.
    age_seconds = metadata.age_seconds
    is_recent = age_seconds is not None and age_seconds <= responses.TIMESTAMP_RESOLUTION_SECONDS
    is_cacheable = url.kind != "http" or (metadata.has_strong_etag and not is_recent)
    file = Pinned(url if is_cacheable else url.apart(), *expected)
    return file, content + await fetch(file, len(content), min(byte_count, file.size))


async def _select_mirror(url: Url, byte_count: int, pin: Pin | None) -> tuple[Metadata, bytes]:
    """Follow the redirect again while it may still lead to the version `pin`."""
    for _ in range(_MAX_MIRROR_ATTEMPTS):
        metadata, content = await _request_start(url, byte_count)
        if pin is None or metadata.matches(*pin) or not _may_be_other_mirror(url, pin, metadata):
            break
    return metadata, content


async def _wait_for_strong_validator(
    url: Url, byte_count: int, metadata: Metadata, content: bytes
) -> tuple[Metadata, bytes]:
    """Return a response that is the last version with its Last-Modified (RFC 9110, 8.8.2.2)."""
    if os.environ.get("H5FAST_ASSUME_IMMUTABLE") == "1":
        return metadata, content
    resolution = responses.TIMESTAMP_RESOLUTION_SECONDS
    cause = "Last-Modified keeps changing, and there is no strong ETag"
    for _ in range(_MAX_VALIDATOR_ATTEMPTS):
        if (age_seconds := metadata.age_seconds) is None:
            cause = "The server sends neither a strong ETag nor Last-Modified"
            break
        if age_seconds >= resolution:
            return metadata, content
        await asyncio.sleep(resolution - max(age_seconds, 0))
        pin = metadata.size or 0, metadata.versions[0]
        metadata, content = await _select_mirror(url, byte_count, pin)
        if metadata.matches(*pin):
            return metadata, content
    raise Failure(
        errno.EREMOTE,
        f"{cause}, so range requests could mix two versions of the file; download it, "
        "or set H5FAST_ASSUME_IMMUTABLE=1 if it never changes",
    )


async def _request_start(url: Url, byte_count: int) -> tuple[Metadata, bytes]:
    """Return metadata whose `size` is known, and up to `byte_count` leading bytes."""
    metadata, content = await _request_range(url, 0, byte_count)
    if metadata.size is None:
        size_metadata = await _request_size(url)
        if content and size_metadata.versions[0] not in metadata.versions:
            raise Failure(errno.EREMOTE, "The object changed while its size was requested by HEAD")
        metadata = metadata._replace(size=size_metadata.size)
    # Some servers respond with 416 to a range that only ends past the file.
    if not content and (size := metadata.size):
        metadata, content = await _request_range(url, 0, min(byte_count, size))
        if not content or metadata.size not in (size, None):
            raise Failure(errno.EREMOTE, f"The server rejects a range within a size of {size}")
        metadata = metadata._replace(size=size)
    return metadata, content


async def _request_size(url: Url) -> Metadata:
    async def request(connection: Connection, attempt: int) -> Metadata:
        async with (
            asyncio.timeout(_get_timeout(root_of(url), attempt)),
            await send_request(connection.fs, url.address, {}, "HEAD") as response,
        ):
            status, size = response.status, response.content_length
            if status == 200 and size is not None:
                return Metadata(size, response.headers)
            if (failure := failures.of_status(status, headers=response.headers)).tries > 1:
                raise failure
            cause = "The server reports the file's size neither in Content-Range nor for HEAD"
            raise Failure(errno.EREMOTE, f"{cause} (status {status}); download the file")

    return await call_with_retries(url, request)


async def _fetch_part(file: Pinned, start: int, stop: int, is_wanted: Callable[[], bool]) -> bytes:
    """Return the range, or a non-empty prefix of it."""
    url, pin = file.url, file[1:]
    for _ in range(_MAX_MIRROR_ATTEMPTS):
        metadata, content = await _request_range(url, start, stop, pin, is_wanted)
        if content:
            _record_redirect(url, pin, metadata)
            return content
        if not _may_be_other_mirror(url, pin, metadata):
            raise Failure(errno.ESTALE, "was replaced")
        if (target := _redirect_targets.get((url.address, pin))) is not None:
            try:
                if content := (await _request_range(url, start, stop, pin, is_wanted, target))[1]:
                    return content
            except Failure as failure:
                if failure.number == errno.ECANCELED:
                    raise
            # The target failed, as when its signature has expired, so follow the redirect again.
            _redirect_targets.pop((url.address, pin), None)
    raise Failure(errno.ESTALE, "was replaced, or was redirected to a mirror with another ETag,")


def _record_redirect(url: Url, pin: Pin, metadata: Metadata) -> None:
    if metadata.redirect_target is not None:
        _redirect_targets[url.address, pin] = metadata.redirect_target
        if len(_redirect_targets) > _MAX_REDIRECT_TARGETS:
            _redirect_targets.popitem(last=False)


def _may_be_other_mirror(url: Url, pin: Pin, metadata: Metadata) -> bool:
    """Whether a response that does not match `pin` can come from a copy of the pinned object."""
    if metadata.redirect_target is None or metadata.size not in (pin[0], None):
        return False
    if (target := _redirect_targets.get((url.address, pin))) is None:
        return True
    return target.url.with_query(None) != metadata.redirect_target.url.with_query(None)


def _get_timeout(root: str, attempt: int) -> float:
    """Return 10 times the recent latency of `root` in seconds, doubled for each `attempt`."""
    max_seconds = setting("H5FAST_STALL_SECONDS") or _STALL_SECONDS
    seconds = max(_MIN_TIMEOUT_SECONDS, 10 * latencies.get(root, max_seconds / 40))
    return min(seconds * 2**attempt, max_seconds)


async def _request_range(
    url: Url,
    start: int,
    stop: int,
    pin: Pin | None = None,
    is_wanted: Callable[[], bool] = lambda: True,
    redirect_target: Any = None,
) -> tuple[Metadata, bytes]:
    """Return a prefix of the range. It is empty for status 416, or if `pin` does not match."""
    root, now = root_of(url), asyncio.get_running_loop().time
    options = {} if redirect_target is None else {"redirect_target": redirect_target}

    async def request(connection: Connection, attempt: int) -> tuple[Metadata, bytes]:
        if not is_wanted():
            raise Failure(errno.ECANCELED, "the read was cancelled")
        fs, store, *_ = connection
        seconds = _get_timeout(root, attempt) + (not store.streams) * (stop - start) / _SLOWEST_RATE
        start_time = now()
        try:
            async with (
                asyncio.timeout(seconds) as timeout,
                store.ask(fs, url, start, stop, **options) as reply,
            ):
                latencies[root] = max(now() - start_time, 0.99 * latencies.get(root, 0))
                metadata = responses.parse_metadata(reply)
                if reply.status == 416:
                    return metadata, b""
                responses.reject_compression(reply.headers)
                offsets = responses.parse_body_range(reply, metadata.size, start, stop)
                if pin and not metadata.matches(*pin):
                    return metadata, b""
                parts, byte_count = [], 0
                while byte_count <= len(offsets) and (part := await reply.read()):
                    parts.append(part)
                    byte_count += len(part)
                    # Moving the timer for each part would cost as much as reading it.
                    if now() + 0.8 * seconds > (timeout.when() or 0):
                        timeout.reschedule(now() + seconds)
        except TimeoutError:
            cause = f"the server was silent for {seconds:.2g} s"
            raise Failure(errno.EREMOTE, cause, TRIES) from None
        except Exception as error:
            # An object store responds with 416 only if `start` is at or past the end.
            if failures.of_error(error, url).status == 416:
                return Metadata(0, {}), b""
            raise
        if byte_count != len(offsets):
            cause = f"the server sent {byte_count} bytes for {len(offsets)}"
            raise Failure(errno.EREMOTE, cause, TRIES)
        return metadata, b"".join(parts)[start - offsets.start : stop - offsets.start]

    return await call_with_retries(url, request)
