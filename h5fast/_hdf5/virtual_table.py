"""A virtual dataset's mappings, as its file stores them.

HDF5 tells them only by copying them all, which costs more than h5py's reading of a few rows. So
their block is fetched from the file here, and HDF5 decodes only the selections that are needed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from h5py import h5g, h5s

from h5fast import _core
from h5fast._base.names import as_bytes, as_text
from h5fast._base.pickles import picklable
from h5fast._hdf5.files import opened_as
from h5fast._model.description import Description, Shape
from h5fast._model.selection import Integers

# These mirror `MappingColumn` in csrc/plan/mappings.h.
_FILE, _NAME, _ORIGIN, _TARGET, _END, _BOX = range(6)
_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 8, 16
_VIRTUAL_LAYOUTS = (b"\4\3", b"\5\3")  # the message's version, and the layout's class
_SELECT_ALL_BYTES = 16

_number = functools.partial(int.from_bytes, byteorder="little")


@picklable
class MappingTable(NamedTuple):
    block: bytes
    rows: Integers

    @property
    def boxes(self) -> Integers:
        """For each mapping and axis, a first and a last position that enclose its target."""
        return self.rows[:, _BOX:].reshape(len(self.rows), (self.rows.shape[1] - _BOX) // 2, 2)

    def source_name(self, number: int) -> tuple[str, str]:
        """The file and the dataset, as they are stored."""
        file, name = (
            "." if start < 0 else as_text(self.block[start : self.block.index(0, start)])
            for start in self.rows[number, _FILE : _NAME + 1].tolist()
        )
        return file, name

    def origin(self, number: int, shape: Shape) -> h5s.SpaceID:
        return self._selection(number, _ORIGIN, shape)

    def target(self, number: int, shape: Shape) -> h5s.SpaceID:
        return self._selection(number, _TARGET, shape)

    def _selection(self, number: int, column: int, shape: Shape) -> h5s.SpaceID:
        start, stop = self.rows[number, column : column + 2].tolist()
        return h5s.decode(_encoded_extent(shape) + self.block[start:stop])


@functools.lru_cache(16)
def _encoded_extent(shape: Shape) -> bytes:
    """An encoded dataspace ends with its selection."""
    return bytes(h5s.create_simple(shape).encode()[:-_SELECT_ALL_BYTES])


def mapping_table(description: Description) -> MappingTable:
    """Of a dataset that has values, in a file that is not being written.

    A format that is unknown here raises `ValueError`.
    """
    home, shape = description.file, description.shape or ()
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(opened_as(description.origin))
        address = h5g.get_objinfo(file.id, as_bytes(description.name)).objno[0]
        if home != description.origin:
            file = stack.enter_context(opened_as(home))
        stream = stack.enter_context(home.open_bytes())
        creation = file.id.get_create_plist()
        base, (offset_size, length_size) = creation.get_userblock(), creation.get_sizes()

        def read(at: int, size: int) -> bytes:
            if max(at, size) > home.size:
                raise ValueError("its header points past the end of the file")
            stream.seek(base + at)
            return stream.read(size)

        messages = _messages(read, address, offset_size, length_size)
        layout = next((body for kind, body in messages if kind == _LAYOUT_MESSAGE), b"")
        if layout[:2] not in _VIRTUAL_LAYOUTS:
            raise ValueError("its layout has a new format")
        heap, index = layout[2 : 2 + offset_size], layout[2 + offset_size : 6 + offset_size]
        block = bytes(1 + length_size + 4)  # without mappings, it has none
        if heap.strip(b"\xff"):
            block = _heap_object(read, _number(heap), _number(index), length_size)
    rows = np.frombuffer(_core.list_mappings(block, length_size, shape), np.int64)
    return MappingTable(block, rows.reshape(-1, _BOX + 2 * len(shape)))


def _messages(
    read: Callable[[int, int], bytes], address: int, offset_size: int, length_size: int
) -> Iterator[tuple[int, bytes]]:
    """The kind and the body of each message in an object's header."""
    start = read(address, 34)
    if start[:5] == b"OHDR\2":
        flags = start[5]
        at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
        blocks = [(address + at + width, _number(start[at : at + width]))]
        kind_size, head_size, margin = 1, 6 if flags & 4 else 4, 4
    elif start[:1] == b"\1":
        blocks = [(address + 16, _number(start[8:12]))]
        kind_size, head_size, margin = 2, 8, 0
    else:
        raise ValueError("its header has a new format")
    for place in blocks:  # it grows
        block, at = read(*place), 0
        while at + head_size <= len(block):
            kind = _number(block[at : at + kind_size])
            size = _number(block[at + kind_size : at + kind_size + 2])
            body, at = block[at + head_size : at + head_size + size], at + head_size + size
            if kind == _CONTINUATION_MESSAGE:
                # In version 2, a signature and a checksum surround the messages.
                length = _number(body[offset_size : offset_size + length_size]) - 2 * margin
                if (more := (_number(body[:offset_size]) + margin, max(length, 0))) not in blocks:
                    blocks.append(more)
            yield kind, body


def _heap_object(
    read: Callable[[int, int], bytes], address: int, index: int, length_size: int
) -> bytes:
    """A collection of the global heap, and each object in it, starts with 8 bytes and a size."""
    head_size = _aligned(8 + length_size)
    head = read(address, 8 + length_size)
    at, end = address + head_size, address + _number(head[8:])
    while head.startswith(b"GCOL\1") and at + head_size <= end:
        entry = read(at, 8 + length_size)
        if _number(entry[:2]) == index:
            return read(at + head_size, _number(entry[8:]))
        at += head_size + _aligned(_number(entry[8:]))
    raise ValueError("its mappings are not in the global heap")


def _aligned(size: int) -> int:
    return size + -size % 8
