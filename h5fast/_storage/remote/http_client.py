"""Plain HTTP requests, through the aiohttp session of fsspec's `HTTPFileSystem`."""

import functools
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote

type _Handler = Callable[[Any], Awaitable[Any]]

_UNQUOTED = re.compile(r"[^!-~]|[\"<>]|%(?![0-9A-Fa-f]{2})")


async def create_session(**options: Any) -> Any:
    """Create a session without aiohttp's limits of 100 connections and 5 minutes per request."""
    import aiohttp

    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    options["middlewares"] = (_quote_invalid_url, *options.get("middlewares", ()))
    defaults = {"timeout": aiohttp.ClientTimeout(), "requote_redirect_url": False}
    return aiohttp.ClientSession(**defaults | options)


async def send_request(
    fs: Any,
    address: str,
    headers: Mapping[str, str],
    method: str = "GET",
    redirect_target: Any = None,
    auto_decompress: bool = False,
) -> Any:
    """Return the aiohttp response.

    `redirect_target` is the `RequestInfo` of an earlier request that `address` redirected to. It
    is repeated with its own headers, so credentials that the redirect removed stay removed.
    """
    session, options = await fs.set_session(), fs.kwargs | {"auto_decompress": auto_decompress}
    headers = {**headers, "Accept-Encoding": "identity"}

    async def restore_headers(request: Any, handler: _Handler) -> Any:
        request.headers.clear()
        request.headers.extend(redirect_target.headers)
        request.headers.update(headers)
        return await handler(request)

    if redirect_target is None:
        url = _parse_url(address, fs.encoded)
        options["headers"] = {**options.get("headers", {}), **headers}
        fs._set_request_auth(url, options)
    else:
        url = redirect_target.url
        options |= {"params": None, "allow_redirects": False, "middlewares": [restore_headers]}
    return await session.request(method, url, **options)


@functools.lru_cache(64)
def _parse_url(address: str, is_quoted: bool) -> Any:
    """Preserve valid percent-encoding: aiohttp would normalize it, which breaks a signature."""
    from yarl import URL

    return URL(address, encoded=is_quoted or not _UNQUOTED.search(address))


async def _quote_invalid_url(request: Any, handler: _Handler) -> Any:
    """Percent-encode only the invalid characters of a `Location`, such as a space."""
    if _UNQUOTED.search(request.url.raw_path_qs):
        address = _UNQUOTED.sub(
            lambda match: quote(match[0], errors="surrogateescape"), str(request.url)
        )
        request.url = _parse_url(address, True)
    return await handler(request)
