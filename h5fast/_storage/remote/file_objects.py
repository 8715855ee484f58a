"""Reading from the file objects that users pass, each in the best way that it allows."""

import asyncio
import contextlib
import errno
import io
import os
import pickle
import re
import sys
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from h5py._objects import phil

from h5fast._base.pickles import picklable
from h5fast._base.transfers import is_transfer, register_transfer_reducer
from h5fast._storage.credentials import filter_options
from h5fast._storage.remote import loop
from h5fast._storage.remote.collecting import guard_this_thread
from h5fast._storage.remote.failures import Failure
from h5fast._storage.remote.stores import STORES, VERSION_SEPARATORS, split_version
from h5fast._storage.remote.transport import naming
from h5fast._storage.urls import SCHEMES, Url, parse

_OF_FSSPEC = {store.file_system.partition(".")[0] for store in STORES.values()}
_SAMPLE_BYTES = 4096

_waiting: deque[tuple[Callable[[], bytes], Future[bytes]]] = deque()
os.register_at_fork(after_in_child=_waiting.clear)


def name_for(given: Any) -> str:
    """A path or a URL if the object reads from one, and otherwise a name that holds the object."""
    given = given if hasattr(given, "read") else given.open()
    if _has_ranges(given):
        given.fs.loop.call_soon_threadsafe(guard_this_thread)
    if isinstance(given, io.TextIOBase):
        raise TypeError("the file object must be opened in binary mode, 'rb'")
    if getattr(given, "closed", False) is True:
        raise ValueError("the file object is closed")
    return path_of(given) or url_of(given) or _held(given)


def descriptor_of(given: Any) -> int | None:
    """That of a file which `open` gave. A subclass or a wrapper may change the bytes."""
    raw = given.raw if type(given) in (io.BufferedReader, io.BufferedRandom) else given
    return raw.fileno() if type(raw) is io.FileIO else None


def path_of(given: Any) -> str | None:
    if type(given).__module__ == "fsspec.implementations.local":
        given = given.f
    if (descriptor := descriptor_of(given)) is None or isinstance(given.name, int):
        return None
    if given.writable():
        given.flush()
    path = os.path.abspath(os.fsdecode(given.name))
    is_there = os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))
    return path if is_there else None


def url_of(given: Any) -> Url | None:
    """That of a file of fsspec's, if its name and its file system's options are all it takes."""
    fs = given.fs if _package_of(type(given)) in _OF_FSSPEC and _has_ranges(given) else None
    kind = next((k for k, s in STORES.items() if _is_class(type(fs), s.file_system)), None)
    if kind is None or fs.storage_args:  # type: ignore[union-attr]
        return None
    options = {name: value for name, value in fs.storage_options.items() if name != "loop"}  # type: ignore[union-attr]
    if kind == "http":
        return parse(given.path, options | given.kwargs)
    scheme = next(scheme for scheme in SCHEMES if SCHEMES[scheme] == kind)
    if version := getattr(given, "version_id", None) or getattr(given, "generation", None):
        bucket, key, _ = given.fs.split_path(given.path)
        address = f"{scheme}://{bucket}/{key}{VERSION_SEPARATORS[kind]}{version}"
        return parse(address, options | {"version_aware": True})
    address = f"{scheme}://{given.fs._strip_protocol(given.path)}"
    tag = given.details.get("generation") or given.details.get("ETag") or given.details.get("etag")
    # A name that ends like a generation is literal only if a generation follows it.
    if kind == "gcs" and options.get("version_aware", True) and _has_generation_suffix(given):
        address += f"{VERSION_SEPARATORS[kind]}{tag}"
    url = parse(address, options)
    if tag:
        url.expected_versions = {address: (given.size, str(tag))}
    return url


def _has_generation_suffix(gcs_file: Any) -> bool:
    return gcs_file.fs._split_path(gcs_file.path, version_aware=True)[2] is not None


def _is_plain_memory(given: Any) -> bool:
    return type(given) is io.BytesIO and not vars(given)


def _package_of(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def _has_ranges(given: Any) -> bool:
    """fsspec's files fetch a range with no position, and its async ones many at a time.

    A wrapper that passes attributes on, or a subclass with its own `read`, may give other bytes.
    """
    kind = type(given)
    readers = {_package_of(getattr(kind, name, None)) for name in ("read", "readinto")}
    is_plain = hasattr(kind, "_fetch_range") and readers <= _OF_FSSPEC
    return is_plain and given.fs.async_impl and bool(given.size)


def _is_class(kind: type, name: str) -> bool:
    """A subclass of the user's may do more."""
    package, *_, last = name.split(".")
    is_known = _package_of(kind) == package
    return is_known and any(each.__name__ == last for each in kind.__mro__)


def can_reopen(given: Any) -> bool:
    """Whether `name_for(given)` reads the version that `given` has read, or else raises.

    Range requests bypass an fsspec file's cache, so they need a version to compare.
    """
    if not _has_ranges(given):
        return True
    url = url_of(given)
    return url is not None and bool(url.expected_versions or split_version(url)[1])


def _held(given: Any) -> Url:
    name = f"<{type(given).__name__}>"
    with naming(Url(name)):
        return Url.of(name, {}, FileObject(given))


class _FilePickler(pickle.Pickler):
    """Records whether it pickles an fsspec file or file system that may hold credentials."""

    has_credentials = False

    def reducer_override(self, value: Any) -> Any:
        if (spec := sys.modules.get("fsspec.spec")) is None:
            return NotImplemented
        if isinstance(value, spec.AbstractFileSystem):
            _, omitted_names = filter_options(value.storage_options)
            self.has_credentials |= bool(omitted_names or value.storage_args)
        elif isinstance(value, spec.AbstractBufferedFile | sys.modules["fsspec.core"].OpenFile):
            _, omitted_names = filter_options(getattr(value, "kwargs", {}))
            has_userinfo_or_query = re.search(r"://([^/]*@|.*\?)", value.path)
            self.has_credentials |= bool(omitted_names or has_userinfo_or_query)
        return NotImplemented


@register_transfer_reducer
@picklable
class FileObject:
    """One state of a file object. Whoever passes it again gets another, since it may change."""

    _is_omitted = False  # whether a pickle left out the object

    def __init__(self, given: Any) -> None:
        self._token, self._pid = uuid.uuid4().hex, os.getpid()
        # `getvalue` copies nothing until somebody writes to the object.
        self.contents: bytes | None = given.getvalue() if _is_plain_memory(given) else None
        self.has_ranges = _has_ranges(given)
        self._given = given if self.contents is None else None
        if self.contents is None:
            with _naming_errors():
                self.size, self._sample = self._look_at(given)
        else:
            self.size = len(self.contents)

    def read(self, start: int, stop: int) -> bytes:
        if self.contents is not None:
            return self.contents[start:stop]
        with _naming_errors():
            found = self._range_of(self._own_object(), start, stop)
        if len(found) != stop - start:
            raise Failure(errno.ESTALE, "was changed")
        return found

    async def fetch(self, start: int, stop: int, is_wanted: Callable[[], bool]) -> bytes:
        def read() -> bytes:
            return self.read(start, stop) if is_wanted() else b""

        if self.contents is not None:
            return read()
        if self.has_ranges:
            async with loop.network().turns_for_objects:
                return await asyncio.to_thread(read)
        result: Future[bytes] = Future()
        _waiting.append((read, result))
        if len(_waiting) == 1:  # otherwise a thread is on its way, or at work
            loop.start_thread(_read_waiting)
        return await asyncio.wrap_future(result)

    def _own_object(self) -> Any:
        """Another process needs a copy, since a parent's shares its position or its connections."""
        if self._is_omitted:
            raise Failure(
                errno.EACCES,
                "This handle was loaded from a pickle, which omits a file object that may hold "
                "credentials; open the file again",
            )
        if self._pid != os.getpid():
            copy = pickle.loads(self._pickle_object()[0])
            # The copy may have opened a path anew.
            if self._look_at(copy) != (self.size, self._sample):
                raise Failure(errno.ESTALE, "was replaced")
            self._inherited, self._given, self._pid = self._given, copy, os.getpid()
        return self._given

    def _look_at(self, given: Any) -> tuple[int, int]:
        """Its size, and a checksum of both its ends."""
        if self.has_ranges:
            return given.size, 0  # its ranges keep to a version by themselves, or not at all
        with phil:
            given.seek(0, os.SEEK_END)
            size = given.tell()
        starts = max(size - _SAMPLE_BYTES, 0), 0
        ends = (self._range_of(given, at, min(at + _SAMPLE_BYTES, size)) for at in starts)
        return size, zlib.crc32(b"".join(ends))

    def _range_of(self, given: Any, start: int, stop: int) -> bytes:
        if self.has_ranges:
            return bytes(given._fetch_range(start, stop))
        # The program may read the same object through h5py.
        with phil:
            given.seek(start)
            content = bytearray(stop - start)
            done = 0
            while done < len(content) and (count := _read_into(given, memoryview(content)[done:])):
                done += count
            return bytes(memoryview(content)[:done])

    def _pickle_object(self) -> tuple[bytes, bool]:
        """Return the pickle of the file object, and whether it may hold credentials."""
        pickler = _FilePickler(buffer := io.BytesIO())
        try:
            pickler.dump(self._given)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"another process cannot read from this file object ({error}); "
                "pass a path, a URL or a BytesIO"
            ) from None
        return buffer.getvalue(), pickler.has_credentials

    def __getstate__(self) -> dict[str, Any]:
        pickled, has_credentials = self._pickle_object()
        state = vars(self) | {"_given": pickled, "_inherited": None}
        if has_credentials and not is_transfer():
            state |= {"_given": pickle.dumps(None), "_is_omitted": True}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _given=pickle.loads(state["_given"]), _pid=0)

    def __repr__(self) -> str:
        return self._token


def _read_into(given: Any, room: memoryview) -> int:
    """By the method that h5py would call, since a subclass may change only that one."""
    if hasattr(given, "readinto"):
        return given.readinto(room)
    part = given.read(len(room))
    room[: len(part)] = part
    return len(part)


@contextlib.contextmanager
def _naming_errors() -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        cause = f"The file object failed with {type(error).__name__}: {error}"
        raise Failure(errno.EREMOTE, cause.partition("?")[0]) from None


def _read_waiting() -> None:
    with phil:
        while _waiting:
            read, result = _waiting.popleft()
            try:
                result.set_result(read())
            except Failure as failure:
                result.set_exception(failure)
            except BaseException:
                _waiting.appendleft((read, result))
                raise


def read_for_others() -> None:
    """A thread that waits for a job while it holds h5py's lock keeps our threads from reading."""
    if _waiting and phil._is_owned():
        _read_waiting()
