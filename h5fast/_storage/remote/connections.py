"""The fsspec file systems of this process: one for each kind of store and set of options."""

import asyncio
import contextlib
import os
import re
from typing import Any, NamedTuple

from h5fast._storage.remote import loop
from h5fast._storage.remote.http_client import create_session
from h5fast._storage.remote.stores import STORES, Store, file_system_class
from h5fast._storage.urls import Url, root_of

# A program that renews its tokens has new options each time.
_MOST_KEPT = 16


class Connection(NamedTuple):
    """One file system, and what all its requests share."""

    fs: Any
    store: Store
    turns: asyncio.Semaphore
    most: int  # turns


async def connection_for(url: Url) -> Connection:
    network = loop.network()
    kept = network.connections  # the latest last
    key = _get_cache_key(url)
    made = kept.pop(key, None) or network.loop.run_in_executor(None, _connect, url, network.loop)
    kept[key] = made
    if len(kept) > _MOST_KEPT:
        network.spawn(_close(kept.pop(next(iter(kept)))))
    try:
        return made.result() if made.done() else await asyncio.shield(made)
    except Exception:
        kept.pop(key, None)
        raise


def discard_connection(url: Url, connection: Connection) -> None:
    """Make the next request to `url` create a new client, unless another request already has."""
    network, key = loop.network(), _get_cache_key(url)
    cached = network.connections.get(key)
    if cached and cached.done() and not cached.exception() and cached.result() is connection:
        network.spawn(_close(network.connections.pop(key)))


def _get_cache_key(url: Url) -> str:
    """Return all that `_connect` may depend on. On Azure, the root can name the account."""
    return repr((root_of(url) if url.kind == "azure" else url.kind, url.options))


async def _close(made: asyncio.Future[Connection]) -> None:
    """Once its requests have ended."""
    with contextlib.suppress(Exception):
        connection = await made
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(connection.most):
                await stack.enter_async_context(connection.turns)
            for finalizer in loop.finalizers_of(lambda fs: fs is connection.fs):
                await asyncio.to_thread(finalizer)


def _connect(url: Url, event_loop: Any) -> Connection:
    """It can block, as while it looks for credentials."""
    kind, store = file_system_class(url), STORES[url.kind or ""]
    # Each request takes a descriptor, and most of those are left to the program.
    most = min(store.most_requests, os.sysconf("SC_OPEN_MAX") // 4)
    most = max(int(setting("H5FAST_MAX_REQUESTS") or most), 1)
    options = kind._get_kwargs_from_urls(root_of(url)) | url.options
    if url.kind == "http":
        options.setdefault("get_client", create_session)
        # pandas takes each option for a header.
        if names := [name for name in options if re.search("[A-Z-]|^authorization$", name)]:
            headers = {name: options.pop(name) for name in names}
            options["headers"] = headers | dict(options.get("headers") or {})
    if url.kind == "s3":
        pool = {"max_pool_connections": most}
        no_retries = {"retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = pool | (options.get("config_kwargs") or {}) | no_retries
    if url.kind == "gcs":
        options.setdefault("version_aware", True)
    ours = {"skip_instance_cache": True, "use_listings_cache": False, "asynchronous": False}
    fs = kind(**options | ours, loop=event_loop)
    if url.kind == "s3":
        fs.retries = 1  # nested retries would outlast the timeout, and hide the cause
    return Connection(fs, store, asyncio.Semaphore(most), most)


def setting(variable: str) -> float | None:
    text = os.environ.get(variable)
    if text and not (re.fullmatch(r"\d+\.?\d*", text) and float(text)):
        raise ValueError(f"{variable} must be a number above 0, not {text!r}")
    return float(text) if text else None
