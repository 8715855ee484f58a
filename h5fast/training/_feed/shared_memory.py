"""The memory through which batches pass between a loader and its workers.

One sparse file, the *arena*, is created before the workers fork. It is as large as the machine's
memory, but only the pages in use exist, and each process maps only the *segments* that it uses. It
has no name, so it ends with the last process, however that ends, and /dev/shm does not limit it.

The loader's process alone cuts it into *blocks*. A block is in use for as long as any view of it
exists, here or in a forked child. It is then used again as it is: its pages stay mapped, and pinned
if they were.
"""

import bisect
import errno
import math
import mmap
import os
import resource
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.system import free_shared_pages
from h5fast.training._feed.forks import ForkTracker

type Bytes = NDArray[np.uint8]
# Pins the bytes at an address, and returns what unpins them.
type Pin = Callable[[int, int], Callable[[], object]]

# A free block gives its pages back once so many others have been taken in its place.
_PATIENCE = 4096
_FIRST_SEGMENT_BYTES = 1 << 20


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def typed(
    take: Callable[[int], Bytes], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """`np.empty`, in the bytes that `take` gives. Objects cannot be shared."""
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or not size:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, take(size))


class _Segment(NamedTuple):
    mapping: mmap.mmap
    offset: int
    address: int


class Arena:
    """Each segment is as large as all those before it, and no window spans two."""

    def __init__(self) -> None:
        self.size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if (
            max_file_size := resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        ) != resource.RLIM_INFINITY:
            self.size = min(self.size, max_file_size)
        self._segments: dict[int, _Segment] = {}
        # Unlike an anonymous mapping, a file counts against the commit limit only for used pages.
        self._descriptor = _core.create_memory_file("h5fast-batches")
        if self._descriptor is None:
            # Anonymous memory is shared only if it is mapped before the fork.
            self._first_segment_bytes = self.size
            self._add_segment(mmap.mmap(-1, self.size), 0)
        else:
            self._first_segment_bytes = _FIRST_SEGMENT_BYTES
            self._close_file = weakref.finalize(self, os.close, self._descriptor)
            os.ftruncate(self._descriptor, self.size)

    def find_offset(self, min_offset: int, size: int) -> int:
        """Return the first offset from `min_offset` at which `size` bytes fit in one segment."""
        offset = min_offset
        while offset + size <= self.size:
            if offset + size <= (stop := self._get_segment_bounds(offset)[1]):
                return offset
            offset = stop
        raise self._create_memory_error(min_offset)

    def map_segment(self, offset: int) -> _Segment:
        """Return the segment that contains `offset`, mapping it on first use."""
        start, stop = self._get_segment_bounds(offset)
        if (segment := self._segments.get(start)) is not None:
            return segment
        if self._descriptor is None or not self._close_file.alive:
            raise ValueError("the memory that was shared with the workers is closed")
        try:
            # Without a descriptor of its own, since a batch may outlive its workers.
            mapping = mmap.mmap(self._descriptor, stop - start, offset=start, trackfd=False)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise self._create_memory_error(start) from error
            raise
        mapping.madvise(mmap.MADV_DONTDUMP)
        return self._add_segment(mapping, start)

    def window(self, offset: int, size: int) -> Bytes:
        """A new array, which each view that is made of it keeps alive."""
        segment = self.map_segment(offset)
        return np.frombuffer(segment.mapping, np.uint8, size, offset - segment.offset)

    def offset_of(self, array: Bytes) -> int | None:
        address = address_of(array)
        for mapping, offset, segment_address in list(self._segments.values()):
            if 0 <= address - segment_address < len(mapping):
                return offset + address - segment_address
        return None

    def close(self) -> None:
        """Close the file. Each segment is unmapped with its last window."""
        if self._descriptor is not None:
            self._close_file()
        self._segments = {}

    def _get_segment_bounds(self, offset: int) -> tuple[int, int]:
        stop = self._first_segment_bytes << (offset // self._first_segment_bytes).bit_length()
        return (0 if offset < self._first_segment_bytes else stop // 2), min(stop, self.size)

    def _add_segment(self, mapping: mmap.mmap, offset: int) -> _Segment:
        address = address_of(np.frombuffer(mapping, np.uint8, 1))
        return self._segments.setdefault(offset, _Segment(mapping, offset, address))

    @staticmethod
    def _create_memory_error(used_bytes: int) -> MemoryError:
        return MemoryError(
            f"the batches in use fill the {used_bytes / 2**30:.1f} GiB that this process may share "
            f"with its workers: keep fewer of them, or lower workers or prefetch"
        )


@dataclass
class _Block:
    segment: _Segment
    offset: int
    size: int
    user: Hashable = None
    last_taken: int = 0
    # The forks that happened while it was in use, as numbered by `ForkTracker`.
    first_fork: int = 0
    stop_fork: int = 0
    window: Callable[[], Bytes | None] = lambda: None
    unpin: Callable[[], object] | None = None


def _rounded(size: int) -> int:
    """One of four sizes in each doubling, so that batches of similar sizes share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 3, 0))
    return max(1, -(-size // step)) * step


class Blocks:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._pid = os.getpid()
        self._lock = threading.RLock()  # The collector can call `close` inside `take`.
        self._all: list[_Block] = []  # In the order of their offsets.
        self._free: defaultdict[tuple[Hashable, int], list[_Block]] = defaultdict(list)
        self._without_pages: defaultdict[int, list[_Block]] = defaultdict(list)
        # A view can be dropped on any thread, also inside `take`, so that takes no lock.
        self._dropped: deque[_Block] = deque()
        self._inherited: list[_Block] = []  # Dropped here, but a forked child may have a view.
        self._forks = ForkTracker()
        self._taken = 0
        self._is_closed = False

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return typed(self.take, shape, dtype)

    def take(self, least: int, user: Hashable = None) -> Bytes:
        """Each user gets its own blocks back, since a process pays to map a page at first."""
        size = _rounded(least)
        with self._lock:
            while self._dropped:
                self._free_unless_inherited(self._dropped.popleft())
            if self._inherited and not self._free[user, size]:
                self._free_blocks_of_exited_children()
            self._taken += 1
            if self._taken % _PATIENCE == 0:
                self._empty_those_unused_since(self._taken - _PATIENCE)
            ready = self._free[user, size] or self._without_pages[size]
            block = ready.pop() if ready else self._cut(size)
            block.user, block.last_taken = user, self._taken
            block.first_fork = self._forks.fork_count
            self._forks.detects_exits = not self._is_closed
        window = self.arena.window(block.offset, size)
        block.window = weakref.ref(window)
        weakref.finalize(window, self._give_back, block).atexit = False
        return window

    def view(self, offset: int, size: int, pin: Pin | None) -> Bytes:
        """Some bytes of a block that is in use."""
        block = self._all[bisect.bisect(self._all, offset, key=lambda each: each.offset) - 1]
        window = block.window()
        assert window is not None
        if pin is not None and block.unpin is None:
            with self._lock:
                block.unpin = block.unpin or pin(address_of(window), block.size)
        return window[offset - block.offset :][:size]

    def close(self) -> None:
        """Give back the pages of each block, now or when its last view is dropped."""
        with self._lock:
            self._is_closed = True
            while self._dropped:
                self._free_unless_inherited(self._dropped.popleft())
            self._free_blocks_of_exited_children()
            self._forks.close()
            for block in self._inherited:
                self._unpin(block)
            self._empty_those_unused_since(self._taken + 1)
            # A batch that outlives its workers keeps only its own segment mapped.
            self._all, self._inherited = [], []
            self._free.clear()
            self._without_pages.clear()
            self.arena.close()

    def _cut(self, size: int) -> _Block:
        end = self._all[-1].offset + self._all[-1].size if self._all else 0
        offset = self.arena.find_offset(end, size)
        block = _Block(self.arena.map_segment(offset), offset, size)
        self._all.append(block)
        return block

    def _give_back(self, block: _Block) -> None:
        # In a forked child, the block is still its parent's.
        if self._pid != os.getpid():
            return
        block.stop_fork = self._forks.fork_count
        if not self._is_closed:
            self._dropped.append(block)
        elif self._is_inherited(block):
            self._unpin(block)  # Its pages are freed with the file.
        else:
            self._empty(block)

    def _is_inherited(self, block: _Block) -> bool:
        return self._forks.has_live_child(block.first_fork, block.stop_fork)

    def _free_unless_inherited(self, block: _Block) -> None:
        is_inherited = self._is_inherited(block)
        (self._inherited if is_inherited else self._free[block.user, block.size]).append(block)

    def _free_blocks_of_exited_children(self) -> None:
        self._forks.poll_children()
        inherited, self._inherited = self._inherited, []
        for block in inherited:
            self._free_unless_inherited(block)

    def _empty_those_unused_since(self, moment: int) -> None:
        for blocks in self._free.values():
            for block in [each for each in blocks if each.last_taken < moment]:
                self._empty(block)
                self._without_pages[block.size].append(block)
            blocks[:] = [each for each in blocks if each.last_taken >= moment]

    def _empty(self, block: _Block) -> None:
        self._unpin(block)
        free_shared_pages(block.segment.mapping, block.offset - block.segment.offset, block.size)

    @staticmethod
    def _unpin(block: _Block) -> None:
        if block.unpin is not None:
            block.unpin()
            block.unpin = None
