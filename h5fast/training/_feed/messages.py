"""Passes any value to another process, with the bytes of its arrays in the arena.

Pickle carries only the structure. An array that lies in the arena is named by its place there, and
any other is first copied into it.
"""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from h5fast.training._feed.shared_memory import Arena, Bytes
from h5fast.training._samples.collate import is_tensor, stacks_in_place


class Message(NamedTuple):
    structure: bytes
    places: list[tuple[int, int]]  # The offset and the size of each array.


def _tensor_from(raw: Bytes, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].from_numpy(raw).view(dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """numpy would put a strided array into the pickle, and torch any tensor."""
        if type(value) is np.ndarray and not value.flags.forc:
            return value.copy().__reduce_ex__(5)
        if is_tensor(value) and not value.is_nested and stacks_in_place(value):
            flat = value.resolve_conj().resolve_neg().contiguous().as_strided([value.numel()], [1])
            raw = flat.view(sys.modules["torch"].uint8).numpy()
            return _tensor_from, (raw, value.dtype, tuple(value.shape))
        return NotImplemented


def pack(value: Any, arena: Arena, take: Callable[[int], Bytes]) -> tuple[Message, list[Bytes]]:
    """The message, and the views that must be kept for as long as its reader needs them."""
    arrays: list[Bytes] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if size := buffer.raw().nbytes:
            arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        return not size

    structure = io.BytesIO()
    _Pickler(structure, 5, buffer_callback=set_aside).dump(value)
    offsets = [arena.offset_of(array) for array in arrays]
    if outside := [number for number, offset in enumerate(offsets) if offset is None]:
        room = take(sum(aligned(len(arrays[number])) for number in outside))
        offset = arena.offset_of(room) or 0
        for number in outside:
            size = len(arrays[number])
            room[:size] = arrays[number]
            arrays[number], offsets[number] = room[:size], offset
            room, offset = room[aligned(size) :], offset + aligned(size)
    places = [(offset or 0, len(array)) for offset, array in zip(offsets, arrays, strict=True)]
    return Message(structure.getvalue(), places), arrays


def unpack(message: Message, view: Callable[[int, int], Bytes]) -> Any:
    return pickle.loads(message.structure, buffers=[view(*place).data for place in message.places])


def aligned(size: int) -> int:
    """So that the next array starts on a cache line."""
    return -(-size // 64) * 64
