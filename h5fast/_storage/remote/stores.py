"""Range and listing requests to each kind of store, through the client of its fsspec file system.

fsspec's own `cat_file` hides the response headers, which give the object's version and whether the
range was honoured. Its `glob` and `find` ignore some errors, and so omit files.
"""

import contextlib
import importlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from h5fast._storage.remote import failures
from h5fast._storage.remote.http_client import send_request
from h5fast._storage.remote.responses import Reply, reject_compression
from h5fast._storage.urls import Url, root_of

# Names relative to the listed directory, and the token of the next page if there is one. The name
# of a subdirectory ends with `/`.
type Page = tuple[list[str], str | None]

_GZIP_MAGIC = b"\x1f\x8b"
# What precedes an object's version in a URL, for each kind of store.
VERSION_SEPARATORS = {"s3": "?versionId=", "gcs": "#", "azure": "?versionid="}


def split_version(url: Url) -> tuple[str, str]:
    """Return `url` without the object's version, and that version or an empty string."""
    if separator := VERSION_SEPARATORS.get(url.kind or ""):
        address, has_separator, version = url.rpartition(separator)
        if has_separator and (url.kind != "gcs" or version.isdecimal()):
            return address, version
    return str(url), ""


def _range(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"


@contextlib.asynccontextmanager
async def _ask_http(
    fs: Any, url: Url, start: int, stop: int, redirect_target: Any = None
) -> AsyncIterator[Reply]:
    headers = {"Range": _range(start, stop)}
    async with await send_request(fs, url.address, headers, "GET", redirect_target) as response:
        await failures.check_status(response, url, (200, 206, 416))
        target = response.request_info if response.history else redirect_target
        yield Reply(response.status, response.headers, response.content.readany, target)


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []
        self.relations: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)
        if tag in ("a", "link"):
            self.relations.append(dict(attrs).get("rel") or "")


async def _list_http(fs: Any, directory: Url, *_: object) -> Page:
    """Return the links of an HTML page that point below it, still percent-encoded."""
    address, parser = directory.address.partition("?")[0], _LinkParser()
    async with await send_request(fs, address, {}, auto_decompress=True) as response:
        await failures.check_status(response, directory, (200,))
        if "html" not in (content_type := response.headers.get("content-type", "html")):
            raise ValueError(f"expected an HTML listing, got Content-Type: {content_type}")
        parser.feed(await response.text(errors="replace"))
        origin, path = str(response.url.origin()), response.url.raw_path.removesuffix("/") + "/"
        relations = [*parser.relations, *(str(link.get("rel")) for link in response.links.values())]
    if "next" in " ".join(relations).lower().split():
        raise ValueError('the listing has several pages (rel="next"); pass a list of URLs')
    names, depth = [], path.count("/")
    for link in parser.links:
        target = urlsplit(urljoin(origin + path, link))
        *parents, name = target.path.split("/", depth)
        is_on_host = target.netloc in (urlsplit(origin).netloc, urlsplit(str(directory)).netloc)
        # Links with a query only sort the listing.
        if is_on_host and unquote("/".join(parents) + "/") == unquote(path) and not target.query:
            names.append(name)
    return [name for name in names if name], None


def _split_s3_url(fs: Any, url: Url) -> tuple[str, str, str]:
    """Return the bucket, key and version ID. s3fs drops the last unless it is `version_aware`."""
    address, version_id = split_version(url)
    bucket, key, _ = fs.split_path(address)
    return bucket, key, version_id


@contextlib.asynccontextmanager
async def _ask_s3(fs: Any, url: Url, start: int, stop: int) -> AsyncIterator[Reply]:
    bucket, key, version_id = _split_s3_url(fs, url)
    options = {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})
    response = await fs._call_s3("get_object", Range=_range(start, stop), **options)
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    # s3fs ignores Content-Encoding, so objects that have it in error must stay readable.
    encoding, is_start = headers.pop("content-encoding", ""), start == 0

    async def read() -> bytes:
        nonlocal is_start
        part = await body.read(2**20)
        if is_start and part.startswith(_GZIP_MAGIC):
            reject_compression({"content-encoding": encoding})
        is_start = False
        return part

    with contextlib.closing(response["Body"]) as body:
        yield Reply(response["ResponseMetadata"]["HTTPStatusCode"], headers, read)


async def _list_s3(
    fs: Any, directory: Url, prefix: str, is_recursive: bool, token: str | None
) -> Page:
    bucket, key, _ = _split_s3_url(fs, directory)
    options = {"Delimiter": None if is_recursive else "/", "ContinuationToken": token}
    options = {name: value for name, value in options.items() if value}
    page = await fs._call_s3("list_objects_v2", Bucket=bucket, Prefix=key + prefix, **options)
    names = [entry["Key"] for entry in page.get("Contents", ())]
    names += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
    token = page["NextContinuationToken"] if page.get("IsTruncated") else None
    return [name.removeprefix(key) for name in names], token


@contextlib.asynccontextmanager
async def _ask_gcs(fs: Any, url: Url, start: int, stop: int) -> AsyncIterator[Reply]:
    session = await fs._set_session()
    options = {"params": fs._get_params({}), "auto_decompress": False}
    headers = fs._get_headers({"Range": _range(start, stop)})
    async with session.get(fs.url(str(url)), headers=headers, **options) as response:
        await failures.check_status(response, url, (200, 206))
        yield Reply(response.status, response.headers, response.content.readany)


async def _list_gcs(
    fs: Any, directory: Url, prefix: str, is_recursive: bool, token: str | None
) -> Page:
    bucket, _, key = directory.partition("://")[2].partition("/")
    query = {"prefix": key + prefix, "delimiter": None if is_recursive else "/", "pageToken": token}
    session = await fs._set_session()
    options = {"params": fs._get_params(query), "headers": fs._get_headers({})}
    async with session.get(f"{fs.base}b/{quote(bucket)}/o", **options) as response:
        await failures.check_status(response, directory, (200,))
        page = json.loads(await response.read())
    names = [entry["name"] for entry in page.get("items", ())] + page.get("prefixes", [])
    return [name.removeprefix(key) for name in names], page.get("nextPageToken")


def _split_azure_url(fs: Any, url: Url) -> tuple[str, str, str]:
    """Return the container, blob name and version ID. adlfs would cut a name at a `#`."""
    root = f"{root_of(url)}/"
    address, version_id = split_version(url)
    container, _, name = (fs._strip_protocol(root) + address[len(root) :]).partition("/")
    return container, name, version_id


@contextlib.asynccontextmanager
async def _ask_azure(fs: Any, url: Url, start: int, stop: int) -> AsyncIterator[Reply]:
    container, name, version_id = _split_azure_url(fs, url)
    blob = fs.service_client.get_blob_client(container, name)
    options = {"version_id": version_id or None, "retry_total": 0, "decompress": False}
    download = await blob.download_blob(start, stop - start, **options | fs._timeout_kwargs)
    body, properties = [b"", await download.readall()], download.properties
    size = properties.content_range.rpartition("/")[2]
    headers = {
        "etag": properties.etag,
        "content-range": f"bytes {start}-{start + len(body[1]) - 1}/{size}",
        "content-encoding": properties.content_settings.content_encoding or "",
    }

    async def read() -> bytes:
        return body.pop()

    yield Reply(206, headers, read)


async def _list_azure(
    fs: Any, directory: Url, prefix: str, is_recursive: bool, token: str | None
) -> Page:
    container, key, _ = _split_azure_url(fs, directory)
    client = fs.service_client.get_container_client(container)
    list_blobs = client.list_blobs if is_recursive else client.walk_blobs
    pages = list_blobs(key + prefix or None, include=["metadata"], retry_total=0).by_page(token)
    names = []
    async for blob in await anext(pages):
        # A hierarchical namespace stores a directory as an empty blob with this metadata.
        metadata = {name.lower(): value for name, value in (blob.get("metadata") or {}).items()}
        is_marker = "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory"))
        names.append(blob.name.removesuffix("/") + "/" if is_marker else blob.name)
    return [name.removeprefix(key) for name in names], pages.continuation_token


class Store(NamedTuple):
    file_system: str
    package: str
    ask: Callable[..., contextlib.AbstractAsyncContextManager[Reply]]
    # Of a directory, a prefix of the names, whether to recurse, and a token. HTTP uses the first.
    list_page: Callable[[Any, Url, str, bool, str | None], Awaitable[Page]]
    most_requests: int = 96  # at once. Unless it is told otherwise, aiohttp allows 100.
    streams: bool = True  # otherwise its client has the whole body before it replies
    prefers_recursive_listing: bool = False  # to one request for each directory that a glob matches


STORES = {
    "http": Store(
        "fsspec.implementations.http.HTTPFileSystem", "fsspec aiohttp", _ask_http, _list_http, 192
    ),
    "s3": Store("s3fs.S3FileSystem", "s3fs", _ask_s3, _list_s3, 128),
    # Not gcsfs's extended class, which uses gRPC, and so does not survive a fork.
    "gcs": Store(
        "gcsfs.core.GCSFileSystem", "gcsfs", _ask_gcs, _list_gcs, prefers_recursive_listing=True
    ),
    "azure": Store(
        "adlfs.AzureBlobFileSystem", "adlfs", _ask_azure, _list_azure,
        streams=False, prefers_recursive_listing=True,
    ),
}  # fmt: skip


def file_system_class(url: Url) -> Any:
    store = STORES[url.kind or ""]
    module, _, name = store.file_system.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError as error:
        raise ImportError(
            f"to read {url.partition(':')[0]}:// URLs, run `pip install {store.package}`",
            name=error.name,
        ) from error
