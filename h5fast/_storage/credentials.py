"""Removes credentials from options and URLs, for a pickle that may be stored.

Any option, header or query parameter can hold a credential, so only known names are kept.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

_ENDPOINT_OPTIONS = frozenset(["endpoint_url", "proxy", "http", "https"])  # two are in `proxies`
# In lower case, at any depth. An option whose value is None or a bool is always kept.
_SAFE_OPTIONS = frozenset("""
    client_kwargs config_kwargs session_kwargs headers proxies retries s3 verify
    timeout connect_timeout connection_timeout read_timeout requests_timeout
    block_size blocksize default_block_size cache_type default_cache_type max_concurrency
    profile region_name signature_version addressing_style max_pool_connections mode
    max_attempts total_max_attempts request_checksum_calculation response_checksum_validation
    project access consistency default_location requester_pays
    account_name account_host location_mode
    accept accept-language host user-agent x-amz-request-payer x-goog-user-project x-ms-version
""".split())  # fmt: skip  # noqa: SIM905
# gcsfs's names for where to find credentials. Any other `token` is, or leads to, a credential.
_SAFE_TOKENS = ("anon", "browser", "cache", "cloud", "google_default")
_SAFE_CONNECTION_FIELDS = frozenset([
    "accountname", "blobendpoint", "defaultendpointsprotocol", "endpointsuffix",
    "usedevelopmentstorage",
])  # fmt: skip
_SAFE_QUERY_PARAMETERS = frozenset([
    "alt", "dl", "download", "format", "generation", "inline", "raw", "ref", "revision",
    "snapshot", "version", "versionid",
])  # fmt: skip


def filter_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the options without credentials, and the names of those removed or shortened."""
    safe_options: dict[str, Any] = {}
    omitted_names: list[str] = []
    for name, value in options.items():
        key = str(name).lower()
        if key in _SAFE_OPTIONS and isinstance(value, Mapping):
            safe_options[name], nested_names = filter_options(value)
            omitted_names += [f"{name}.{nested_name}" for nested_name in nested_names]
        elif _is_safe_option(key, value):
            safe_options[name] = value
        else:
            omitted_names.append(str(name))
            if key in _ENDPOINT_OPTIONS and isinstance(value, str):
                safe_options[name] = _filter_endpoint(value)
            elif key == "connection_string" and isinstance(value, str):
                safe_options |= _filter_connection_string(value)
    return safe_options, omitted_names


def filter_query(query: str) -> str:
    """Return `query`, which is empty or starts with `?`, with only its safe parameters."""
    parameters = [
        parameter
        for parameter in query[1:].split("&")
        if parameter.partition("=")[0].lower() in _SAFE_QUERY_PARAMETERS and ";" not in parameter
    ]
    return "?" + "&".join(parameters) if parameters else ""


def _is_safe_option(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return True
    if not isinstance(value, str | int | float):
        return False
    if key in _ENDPOINT_OPTIONS:
        return _filter_endpoint(str(value)) == value
    return key in _SAFE_OPTIONS or (key == "token" and value in _SAFE_TOKENS)


def _filter_endpoint(url: str) -> str:
    """Return `url` without its userinfo and query. A proxy's URL may lack the scheme."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url).partition("?")[0]


def _filter_connection_string(connection_string: str) -> dict[str, str]:
    """Return adlfs's options for the same endpoint."""
    pairs = (field.partition("=") for field in connection_string.split(";"))
    fields = {
        name.lower(): _filter_endpoint(value)
        for name, _, value in pairs
        if name.lower() in _SAFE_CONNECTION_FIELDS
    }
    account, scheme = fields.get("accountname"), fields.get("defaultendpointsprotocol", "https")
    suffix = fields.get("endpointsuffix", "core.windows.net")
    endpoint = urlsplit(fields.get("blobendpoint") or f"{scheme}://{account}.blob.{suffix}")
    # adlfs ignores the environment if it has a connection string, but `account_host` implies HTTPS.
    if endpoint.scheme == "https" and "usedevelopmentstorage" not in fields:
        host = endpoint.netloc + endpoint.path
        return {"account_name": account or host.partition(".")[0], "account_host": host}
    return {"connection_string": ";".join(map("=".join, fields.items()))}
