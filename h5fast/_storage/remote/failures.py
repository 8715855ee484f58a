"""What a failed request means: whether to try again, and what to tell the user."""

import contextlib
import errno
import json
import re
import time
from collections.abc import Collection, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any

from h5fast._storage.urls import Url

TRIES = 10
_NUMBERS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_OF_CREDENTIALS = re.compile("Credential|Authentication|RefreshError|Token")
# The errors that the status alone would misclassify, by the start of their detail.
_S3_CREDENTIAL_ERROR = re.compile("ExpiredToken|InvalidToken|TokenRefreshRequired")
_S3_TRANSIENT_ERROR = re.compile(r"RequestTimeout|SlowDown|Throttling")
_GCS_TRANSIENT_ERROR, _GCS_TRANSIENT_ATTEMPTS = "Invalid Credentials", 4
_MAX_ERROR_BODY_BYTES = 4096
_SHORTEST_SECRET = 6


class Failure(Exception):
    """It holds only text, since a library's own error can hold a request with its credentials."""

    retry_after_seconds: float = 0

    def __init__(self, number: int, cause: str, tries: int = 1, status: int = 0) -> None:
        super().__init__(cause)
        self.number, self.cause, self.status = number, cause, status
        self.tries = tries  # that are worth making, in all


class WebPageFailure(Failure):
    """The response is an HTML page, which can be a login form."""


def of_status(status: int, detail: str = "", headers: Mapping[str, str] | None = None) -> Failure:
    phrase = next((each.phrase for each in HTTPStatus if each == status), "")
    cause = f"the server answered {status} {phrase}".strip() + (f" ({detail})" if detail else "")
    failure = Failure(_NUMBERS.get(status, errno.EREMOTE), cause, 1, status)
    if status in (408, 429) or status >= 500 or _S3_TRANSIENT_ERROR.match(detail):
        failure.tries = TRIES
    elif _S3_CREDENTIAL_ERROR.match(detail):
        failure.number = errno.EACCES
    elif status == 401 and detail.startswith(_GCS_TRANSIENT_ERROR):
        failure.tries = _GCS_TRANSIENT_ATTEMPTS
    failure.retry_after_seconds = _parse_retry_after(headers or {})
    return failure


async def check_status(response: Any, url: Url, expected_statuses: Collection[int]) -> None:
    """Raise for an aiohttp `response` with another status, with the cause that its body names."""
    if response.status in expected_statuses:
        return
    body = b""
    # The status must be reported even if the body is truncated.
    with contextlib.suppress(Exception):
        while len(body) < _MAX_ERROR_BODY_BYTES and (part := await response.content.readany()):
            body += part
    detail = _parse_error_body(body.decode(errors="replace"), url.kind == "gcs")
    raise of_status(response.status, _without_secrets(detail, url), response.headers)


def _parse_error_body(body: str, is_from_gcs: bool) -> str:
    """Return only the code and message, since the rest of a body can repeat the credentials."""
    if fields := re.findall(r"<(?:Code|Message)>([^<]*)", body):
        return ": ".join(fields)
    if not is_from_gcs or body.lstrip().startswith("<"):
        return ""
    try:
        return str(json.loads(body)["error"]["message"])
    except ValueError, LookupError, TypeError:
        return body  # a download's errors are plain text


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds. The header holds that or a date by the server's clock."""
    if (text := headers.get("retry-after", "").strip()).isdecimal():
        return float(text)
    if (retry_time := parse_date(text)) is None:
        return 0
    return max(retry_time - (parse_date(headers.get("date", "")) or time.time()), 0)


def parse_date(text: str) -> int | None:
    """Return the Unix time of an HTTP date, or None if `text` is not one."""
    fields = parsedate_tz(text)
    return None if fields is None else mktime_tz(fields)


def of_error(error: Exception, url: Url) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, PermissionError) and url.describe_omitted() in str(error):
        return Failure(errno.EACCES, url.describe_omitted())  # raised by `Url.address`
    text = _without_secrets(str(error), url)
    for source in (error, error.__cause__):
        status, detail, headers = _get_response_fields(source)
        if status:
            failure = of_status(status, _without_secrets(detail, url) or text, headers)
            if isinstance(error, PermissionError):
                failure.number = errno.EACCES
            return failure
    cause = f"{type(error).__name__}: {text}".removesuffix(": ")
    if isinstance(error, FileNotFoundError):
        return of_status(404)
    if isinstance(error, PermissionError) or _OF_CREDENTIALS.search(type(error).__name__):
        return Failure(errno.EACCES, cause)
    if text.startswith("Forbidden"):  # gcsfs
        return of_status(403)
    # Wrong options, a wrong URL or a bad certificate.
    if isinstance(error, TypeError | ValueError | LookupError | AttributeError):
        return Failure(errno.EINVAL, cause)
    return Failure(errno.EREMOTE, cause, TRIES)


def _get_response_fields(error: Any) -> tuple[int, str, Mapping[str, str] | None]:
    """Return the status or 0, S3's code and message, and the headers, from any client's error."""
    if isinstance(response := getattr(error, "response", None), dict):
        metadata, fields = response.get("ResponseMetadata", {}), response.get("Error", {})
        statuses, headers = [metadata.get("HTTPStatusCode")], metadata.get("HTTPHeaders")
    else:
        statuses = [vars(error).get(name) for name in ("status", "status_code", "code") if error]
        fields, headers = {}, getattr(error if response is None else response, "headers", None)
    error_statuses = (status for status in statuses if isinstance(status, int) and status > 299)
    detail = ": ".join(fields[name] for name in ("Code", "Message") if fields.get(name))
    return next(error_statuses, 0), detail, headers


def _without_secrets(text: str, url: Url) -> str:
    text = re.sub(r"(?<=//)[^/\s]*@|\?[^\s'\"]+", "", text.partition("\n")[0])
    for secret in _texts_in([url.options, url.key]):
        if len(secret) >= _SHORTEST_SECRET and not secret.startswith("http"):
            text = text.replace(secret, "***")
    return text[:300]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
