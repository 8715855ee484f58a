"""How much decoded data is kept for later reads."""

import operator
from multiprocessing.reduction import DupFd
from typing import Any

from h5fast import _core
from h5fast._base.inherit import Call, register_setting
from h5fast._base.threads import environment_number

_DEFAULT_BYTES = 128 * 2**20


def set_cache(bytes: int | None) -> None:
    """Keep up to so many bytes of decoded data, and drop what is kept now. 0 keeps nothing.

    `None` restores the default, which is `H5FAST_CACHE_BYTES` or 128 MiB. Memory is taken only as
    data is kept, and child processes that are started afterwards share it.
    """
    if bytes is None and (bytes := environment_number("H5FAST_CACHE_BYTES")) is None:
        register_setting("cache", None)
        return _core.set_cache_bytes(_DEFAULT_BYTES, eager=False)
    try:
        limit = operator.index(bytes)
    except TypeError:
        raise TypeError(
            f"the cache's limit must be a whole number of bytes, such as 8 << 30, not {bytes!r}"
        ) from None
    if limit < 0:
        raise ValueError(f"the cache's limit must be 0 or more bytes, not {limit}")
    register_setting("cache", _export_cache)
    return _core.set_cache_bytes(min(limit, 2**63 - 1))


def _export_cache() -> Call:
    descriptor = _core.get_arena_descriptor()
    if descriptor < 0:
        return set_cache, (get_cache(),)
    return _attach_cache, (get_cache(), DupFd(descriptor))


def _attach_cache(limit: int, descriptor: Any) -> None:
    register_setting("cache", _export_cache)
    _core.set_cache_bytes(limit, arena_descriptor=descriptor.detach())


def get_cache() -> int:
    """The most bytes of decoded data that are kept: see `set_cache`."""
    return _core.cache_bytes()
