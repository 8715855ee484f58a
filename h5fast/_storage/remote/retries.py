"""The retry policy of all requests. The client libraries' own retries are disabled."""

import asyncio
import errno
import random
import time
from collections.abc import Awaitable, Callable

from h5fast._storage.remote import failures
from h5fast._storage.remote.connections import Connection, connection_for, discard_connection
from h5fast._storage.remote.failures import TRIES, Failure, WebPageFailure
from h5fast._storage.urls import Url, root_of

FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 4
_MAX_RETRY_AFTER_SECONDS = 600  # in total, for one request
# If a host has never responded, a wrong name or port is likelier than an outage.
_MAX_ATTEMPTS_WITHOUT_RESPONSE = 4

# The highest recent latency of each root that has responded, in seconds.
latencies: dict[str, float] = {}
_jitter = random.SystemRandom()  # the program's own generator must not advance


async def call_with_retries[Result](
    url: Url, request: Callable[[Connection, int], Awaitable[Result]]
) -> Result:
    """Call `request(connection, attempt)` until it succeeds. `attempt` counts from 0."""
    start_time, attempt, can_reconnect = time.monotonic(), 0, url.kind != "http"
    while True:
        connection = None
        try:
            connection = await connection_for(url)
            async with connection.turns:
                return await request(connection, attempt)
        except Exception as error:
            failure = failures.of_error(error, url)
        # A client loads its credentials once, and they may have been renewed since.
        if failure.number == errno.EACCES and connection and can_reconnect:
            can_reconnect = False
            discard_connection(url, connection)
            continue
        has_responded = failure.status or root_of(url) in latencies
        max_attempts = TRIES if has_responded else _MAX_ATTEMPTS_WITHOUT_RESPONSE
        elapsed_seconds, cause = time.monotonic() - start_time, failure.cause
        if attempt + 1 >= min(failure.tries, max_attempts):
            break
        if failure.retry_after_seconds > max(_MAX_RETRY_AFTER_SECONDS - elapsed_seconds, 0):
            cause += f", with Retry-After: {failure.retry_after_seconds:.0f} s"
            break
        backoff_seconds = min(FIRST_BACKOFF_SECONDS * 2**attempt, _MAX_BACKOFF_SECONDS)
        await asyncio.sleep(failure.retry_after_seconds + backoff_seconds * _jitter.uniform(0.5, 1))
        attempt += 1
    if attempt:
        cause = f"Gave up after {attempt + 1} tries in {elapsed_seconds:.0f} s: {cause}"
    # Some web servers answer a request without credentials with 404.
    is_denied = failure.number == errno.EACCES or (url.kind, failure.status) == ("http", 404)
    is_denied |= isinstance(failure, WebPageFailure)
    if url.omitted_names and is_denied and url.describe_omitted() not in cause:
        raise Failure(errno.EACCES, f"{cause}. {url.describe_omitted()}", 1, failure.status)
    raise Failure(failure.number, cause, 1, failure.status)
