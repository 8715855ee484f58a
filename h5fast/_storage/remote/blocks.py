"""Small reads of remote files, as of their metadata, through one cache of blocks."""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable

from h5fast._base.errors import NotYet, raising_trouble
from h5fast._storage.remote import loop, transport
from h5fast._storage.remote.merging import Transfer, transfers
from h5fast._storage.remote.transport import Pinned, naming

type _Blocks = loop.LoopFuture[dict[int, bytes]]  # those of one request, by number

_BLOCK = 4096
_MOST_BLOCKS = 64 * 2**20 // _BLOCK
LEAST_FETCH = 64 * 2**10
_MOST_FETCH = 8 * 2**20
_GAP = 32 * 2**10
_MOST_RESTARTS = 8

# The oldest go first, so that the blocks of one request go together.
_cache: OrderedDict[tuple[object, int], _Blocks] = OrderedDict()
os.register_at_fork(after_in_child=_cache.clear)


class _Mood(threading.local):
    is_impatient = False


_mood = _Mood()


def outside_lock[Result](work: Callable[[], Result]) -> Result:
    """Does work that holds h5py's lock, but waits for the network without it.

    A read of a block that is not here yet ends the work, which starts again when the block has
    come. Work that needs very many blocks is left to wait where it is.
    """
    for _ in range(0 if _mood.is_impatient else _MOST_RESTARTS):
        try:
            _mood.is_impatient = True
            with raising_trouble():
                return work()
        except NotYet as missing:
            wait = missing.wait
        finally:
            _mood.is_impatient = False
        wait()
    return work()


def keep_start(file: Pinned, start: bytes) -> None:
    if file.url.kind is not None:
        blocks: _Blocks = loop.LoopFuture()
        blocks.set_result(
            {n: start[n * _BLOCK : (n + 1) * _BLOCK] for n in _numbers(0, len(start))}
        )
        _keep(_key_of(file), blocks.result, blocks)


class Reader:
    """Reads of one file. Those that follow one another fetch more and more."""

    def __init__(self, file: Pinned) -> None:
        self.file, self._key = file, _key_of(file)
        self.is_near = file.url.kind is None and not file.url.key.has_ranges
        self._end = self._step = 0  # of the latest fetch

    def read(self, start: int, size: int) -> bytes:
        """Fewer at the end of the file."""
        if start >= (stop := min(start + size, self.file.size)):
            return b""
        with naming(self.file.url):
            if self.is_near:
                return self.file.url.key.read(start, stop)
            if stop - start > _MOST_FETCH:
                return loop.run(transport.fetch_large(self.file, start, stop))
            numbers = _numbers(start, stop)
            found = {number: self._find(number) for number in numbers}
            if not all(found.values()):
                follows = -_GAP <= start - self._end <= self._step
                self._step = min(2 * self._step, _MOST_FETCH) if follows else 0
                self._step = max(self._step, LEAST_FETCH)
                self._end = max(stop, start + self._step)
                found |= self.prefetch([(start, self._end)])
            content = b"".join([self._awaited(found[number])[number] for number in numbers])  # type: ignore[arg-type]
        return content[start % _BLOCK :][: stop - start]

    def has(self, start: int, size: int) -> bool:
        """Whether `read` would not wait."""
        found = map(self._find, _numbers(start, min(start + size, self.file.size)))
        return all(blocks and blocks.is_done for blocks in found)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> dict[int, _Blocks]:
        """Start to fetch what is not on its way. The ranges may lie anywhere."""
        if self.is_near:
            return {}
        size = self.file.size
        wanted = {n for start, stop in ranges for n in _numbers(start, min(stop, size))}
        found = {number: blocks for number in wanted if (blocks := self._find(number))}
        missing = ((n * _BLOCK, min((n + 1) * _BLOCK, size), n) for n in wanted - found.keys())
        for transfer in transfers(missing, _GAP, transport.LARGEST_REQUEST):
            numbers = [number for *_, number in transfer.pieces]
            blocks = loop.start(self._fetch(transfer))
            _keep(self._key, numbers, blocks)
            found |= dict.fromkeys(numbers, blocks)
        return found

    def _find(self, number: int) -> _Blocks | None:
        """A request that failed is made again."""
        blocks = _cache.get((self._key, number))
        return None if blocks is None or blocks.error is not None else blocks

    def _awaited(self, blocks: _Blocks) -> dict[int, bytes]:
        def wait() -> None:
            with naming(self.file.url):
                loop.wait(blocks)

        if _mood.is_impatient and not blocks.is_done:
            raise NotYet(wait)
        return loop.wait(blocks)

    async def _fetch(self, transfer: Transfer[int]) -> dict[int, bytes]:
        first, end, pieces = transfer
        content = await transport.fetch(self.file, first, end)
        return {number: content[start - first : stop - first] for start, stop, number in pieces}


def _key_of(file: Pinned) -> object:
    return f"{file.url} {file.url.access} {file.size} {file.version}"


def _numbers(start: int, stop: int) -> range:
    return range(start // _BLOCK, -(-stop // _BLOCK)) if start < stop else range(0)


def _keep(key: object, numbers: Iterable[int], blocks: _Blocks) -> None:
    for number in numbers:
        _cache[key, number] = blocks
        # Another thread may have made room meanwhile.
        with contextlib.suppress(KeyError):
            _cache.move_to_end((key, number))
            if len(_cache) > _MOST_BLOCKS:
                _cache.popitem(last=False)
