from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FILTERS: dict[int, str]  # those with a native decoder, by id
MOST_CHUNK_BYTES: int
MOST_THREADS: int
HEADER_BYTES: int

# A range; an array of positions; or an array of rows (start, count, first place in the output).
type Axis = range | NDArray[np.int64]
# The output has the array's axes, then those of one element. The number is the first byte wanted
# of each element, and the flag asks for native byte order.
type Request = tuple[Index, Sequence[Axis], NDArray[Any], int, bool]
# The same for a plain key and whole elements. The output is contiguous, and of any shape.
type PlainRequest = tuple[Index, object, NDArray[Any], bool]
type Filters = Sequence[tuple[int, Sequence[int]]]
# Chunk shape (None if contiguous), filters, fill value, fixups (kind, offset, size, count), and the
# format of the heap (base address, bytes of an address, bytes of a size) if values lie there.
type Layout = tuple[
    Sequence[int] | None, Filters, bytes, Sequence[Sequence[int]], Sequence[int] | None
]

class Files:
    """Where the bytes of an index come from: see csrc/storage/byte_source.h."""

class LocalFiles(Files):
    def __init__(
        self,
        folder: bytes,
        paths: NDArray[np.uint8],
        entries: NDArray[Any],
        seen: NDArray[Any],
        indexed_ns: int,
    ) -> None: ...
    def set_metadata_extents(self, ranges: NDArray[Any], extents: NDArray[Any], /) -> None: ...
    def check_file(self, file: int, /) -> None:
        """Check one file as a read from it would."""

    def close(self) -> None:
        """Close idle descriptors. They are opened again when needed."""

class RemoteFiles(Files):
    def __init__(
        self,
        folder: bytes,
        paths: NDArray[np.uint8],
        entries: NDArray[Any],
        owner: object,
        access: int,
        contents: tuple[bytes, ...],
    ) -> None:
        """Orders name `id(owner)`. See csrc/storage/remote.h."""

    def close(self) -> None:
        """They hold no descriptors."""

class Order:
    """Bytes that a task waits for."""

    @property
    def file(self) -> tuple[int, bytes, int, int]:
        """The id of its owner, its path, its size and its version."""

    @property
    def extents(self) -> list[tuple[int, int]]:
        """Where each starts and stops."""

    @property
    def is_open(self) -> bool: ...
    def fill(self, extent: int, offset: int, content: bytes | memoryview, /) -> None: ...
    def fail(self, error_number: int, cause: str, /) -> None: ...

class MemoryFiles(Files):
    def __init__(self, stored: NDArray[np.uint8], origin: Files) -> None:
        """Chunk offsets point into `stored`. Errors name the files of `origin`."""

class Index:
    """The tables of a Python `Index`, not copied. Jobs leave out parts whose layout is None."""

    def __init__(
        self,
        shape: Sequence[int],
        item_size: int,
        layouts: Sequence[Layout | None],
        parts: NDArray[Any],
        chunks: NDArray[Any],
        names: NDArray[np.uint8],
        files: Files,
        item_type: type[bytes] | np.dtype[Any] | None = None,
    ) -> None:
        """With an `item_type`, elements are references to the heap, and outputs hold objects."""

    def set_opened_ns(self, opened_ns: int, /) -> None:
        """Identify the handle that reads through it, for the cache. 0 means that there is none."""

    def chunks_touched(self, axes: Sequence[Axis]) -> NDArray[np.int64]:
        """The numbers of the chunks that a selection needs, part by part."""

class PlainReader:
    """Runs a job for a plain key (csrc/python/plain_selection.h). None means that it declines."""

    def __init__(
        self,
        index: Index,
        dtype: np.dtype[Any],
        native_order: bool,
        check: Callable[[], None] | None,
        /,
    ) -> None:
        """`check` is called before each read."""

    def __getitem__(self, key: object, /) -> Any:
        """A row that is in the cache; otherwise None."""

    def read(self, key: object, threads: int, /) -> Any: ...
    def read_many(self, keys: list[Any], threads: int, /) -> list[Any] | None: ...
    def request(self, key: object, out: NDArray[Any], native_order: bool, /) -> PlainRequest:
        """The read of a plain key, for a job that reads more."""

def plain_key(key: object, shape: tuple[int, ...], /) -> tuple[Any, tuple[int, ...]] | None:
    """If it is plain, a key that means the same and cannot change, and the result's shape."""

class ReadCost:
    """What h5py would spend on a read: see csrc/python/read_cost.h."""

    def __init__(
        self,
        axes: Sequence[tuple[int, int]],
        item_cost: float,
        listed_cost: float,
        chunk_cost: float,
        cached_chunks: float,
        few_items: float,
        least: float,
        /,
    ) -> None: ...
    def __getitem__(self, key: object, /) -> float | None: ...

class Job:
    def wait(self, report: Callable[[float], object] | None = None) -> None:
        """Work and wait. `report` gets the share that is done, about every 50 ms."""

    def cancel(self) -> None:
        """Return once no thread writes to the outputs."""

    def faults(self) -> list[Exception]:
        """What a finished `check` found."""

class Hdf5:
    def __init__(self, address_of: Callable[[str], int], /) -> None: ...
    def look_up(
        self, file: int, name: bytes, with_facts: bool, /
    ) -> tuple[int, int, tuple[Any, ...] | None] | None: ...
    def number_attribute(self, owner: int, name: str, /) -> tuple[bytes, bytes] | None: ...

class ChunkList:
    """Takes the reports of `H5Dchunk_iter`. Its buffer holds the chunk table."""

    def __init__(
        self, shape: Sequence[int], chunk: Sequence[int], most: int, expected: int, /
    ) -> None: ...
    @property
    def callback(self) -> tuple[int, int]:
        """The addresses of the function and of its data."""

    def room(self) -> NDArray[np.uint8]:
        """The memory that the first `expected` entries will fill."""

    def read_as_listed(self, request: Request, threads: int) -> Job:
        """A job on an index over `room`, which the walk drives. Keep it until the walk ends."""

    @property
    def reader_has_all(self) -> bool:
        """Whether that job can be waited for: every chunk was listed, in order."""

    @property
    def lacked_memory(self) -> bool:
        """Whether that is why the walk failed."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def submit(requests: list[Request | PlainRequest], threads: int, background: bool) -> Job:
    """Start a read. Unless it is in the background, `wait` must follow at once.

    Variable-length values are read in the background too, but only `wait` makes their objects.
    """

def check(index: Index, threads: int) -> Job:
    """Start to decode every stored chunk, keeping only the faults."""

def encode(chunks: NDArray[np.uint8], filters: Filters, threads: int) -> list[bytes]:
    """Apply the filters to each row. Deflate, shuffle, Fletcher32, LZ4 and zstd can write."""

def mailbox() -> int:
    """A descriptor that can be read while there are orders to take."""

def take_orders() -> list[Order]: ...
def driver_definition(get_driver_info: int, /) -> int:
    """The address of the file driver in csrc/python/driver.h."""

def take_trouble() -> BaseException | None:
    """What was raised on this thread while HDF5 used that driver."""

def list_mappings(block: bytes, length_size: int, shape: Sequence[int]) -> bytes: ...
def keeps_inode_numbers(path: bytes, /) -> bool:
    """Whether its file system does, while nobody has the file open."""

def create_memory_file(name: str, /) -> int | None:
    """Return a descriptor from `memfd_create`, or None except on Linux. Raises `OSError`."""

def call_catching(function: Callable[..., Any], /, *arguments: Any) -> Any:
    """Call a C-level `function`. A C++ exception that escapes from it becomes a Python one."""

def has_room_for_thread() -> bool:
    """Whether enough memory is left to start one safely: see csrc/base/system.h."""

def prepare_thread() -> None:
    """The first thing that a new thread calls."""

def set_cache_bytes(size: int, eager: bool = True, arena_descriptor: int = -1) -> None:
    """Unless it is eager, a chunk must be missed twice to be kept for long."""

def get_arena_descriptor() -> int:
    """The descriptor with which a spawned child shares this process's cache, or -1."""

def install_read_trace(get_handle_address: int, /) -> None: ...
def take_traced_reads() -> bytes: ...
def cache_bytes() -> int: ...
def clear_cache() -> None: ...
def counters() -> dict[str, int]: ...

# For tests and benchmarks.
def use_tuned_kernels(wanted: bool, /) -> bool: ...
def use_wide_kernels(wanted: bool, /) -> bool: ...
def inject_faults(
    *,
    delay_us: int = 0,
    most_bytes: int = 0,
    error_number: int = 0,
    error_every: int = 1,
    readers_collide: bool = False,
) -> None: ...
