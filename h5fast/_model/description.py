"""What h5py tells about one dataset, as plain data."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast._storage.identity import FileIdentity

# Mirrors `ChunkEntry` in csrc/plan/layout.h. Chunks are numbered in C order.
CHUNK = np.dtype([("number", "<i8"), ("offset", "<u8"), ("size", "<u4"), ("mask", "<u4")])

BEING_WRITTEN = "its file is open for writing, or follows a SWMR writer"

type Shape = tuple[int, ...]
type Filter = tuple[int, tuple[int, ...]]  # id, cd_values
type Fixup = tuple[int, int, int, int]  # kind, offset, size, count: see csrc/plan/fixups.h
type Heap = tuple[int, int, int]  # base address, bytes of an address, bytes of a size


@picklable
class Layout(NamedTuple):
    """What datasets that were created alike have in common."""

    kind: Literal["chunked", "contiguous", "compact", "virtual", "external"]
    chunks: Shape | None = None
    filters: tuple[Filter, ...] = ()
    fill: bytes = b""  # one element; empty if it is zero or is never needed
    fixups: tuple[Fixup, ...] = ()
    reason: str | None = None  # why h5py reads it; None if the native core does
    # Of a part of a join: attributes such as `units`, with their values as text.
    meaning: tuple[tuple[str, str], ...] = ()
    # Of variable-length values that the core reads. The chunks then hold references to them.
    heap: Heap | None = None

    def stored_size(self, dtype: np.dtype[Any]) -> int:
        """Of one element in a chunk."""
        return 8 + self.heap[1] if self.heap else dtype.itemsize

    def left_to_h5py(self, reason: str) -> Layout:
        return self._replace(reason=self.reason or reason)


@picklable
@dataclass(frozen=True)
class Description:
    origin: FileIdentity  # the file in which `name` leads to the dataset
    name: str
    file: FileIdentity  # the file that holds it: another one, behind an external link
    shape: Shape | None  # None for a null dataspace
    dtype: np.dtype[Any]
    layout: Layout
    offset: int = -1  # of contiguous data, if it was written
    chunk_table: NDArray[Any] | None = None  # None until the chunk index is walked
    breaks: tuple[int, ...] = ()  # in a repacked file, the rows at which its sources begin
    writable: bool = False  # this process has the file open for writing
    as_stored: bool = False  # `dtype` is the caller's reading of the stored bytes
    # Other files that decide where `name` leads, such as the middle of a chain of links.
    link_files: tuple[FileIdentity, ...] = ()

    @property
    def grid(self) -> Shape:
        """The number of chunks on each axis; () unless it is chunked."""
        return tuple(map(_cells, self.shape or (), self.layout.chunks or ()))

    @property
    def chunk_count(self) -> int:
        return math.prod(self.grid)

    @property
    def nbytes(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def needs_walk(self) -> bool:
        layout = self.layout
        return layout.kind == "chunked" and layout.reason is None and self.chunk_table is None

    def check(self) -> None:
        """Raise `FileChangedError` if its file changed, or one that leads to it."""
        for file in dict.fromkeys((self.origin, *self.link_files, self.file)):
            if file.path:
                file.check()

    def replace(self, **changes: Any) -> Description:
        """As `dataclasses.replace`, in a fifth of its time."""
        changed = object.__new__(Description)
        vars(changed).update(vars(self), **changes)
        return changed

    def with_layout(self, **changes: Any) -> Description:
        return self.replace(layout=self.layout._replace(**changes))

    def left_to_h5py(self, reason: str) -> Description:
        return self.with_layout(reason=reason)


def _cells(length: int, side: int) -> int:
    return -(-length // side)


def native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same type in this machine's byte order."""
    if dtype.subdtype:
        return np.dtype((native_order(dtype.subdtype[0]), dtype.subdtype[1]))
    if dtype.names is None:
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    assert dtype.fields is not None
    formats = [native_order(dtype[name]) for name in dtype.names]
    offsets = [dtype.fields[name][1] for name in dtype.names]
    return np.dtype(
        {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    )
