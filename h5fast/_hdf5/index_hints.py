"""Fetching the nodes of a chunk index before HDF5 asks for them, one at a time.

These are only hints: a wrong guess about the format fetches bytes that nobody reads.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from h5fast._storage.remote.blocks import Reader

_MOST_NODES_AHEAD = 2048
_ADDRESS = 8  # bytes, in nearly every file
# A node of a version 1 B-tree: a header, and then keys with a child's address between each two.
_TREE_HEADER, _TREE_CHILDREN = 24, 64
_CHECKSUM = 4
# The most that a data block of an extensible array takes, unless it has pages.
_ARRAY_BLOCK = 24 * 2**10


class IndexHints:
    def __init__(self, reader: Reader, base: int) -> None:
        self._reader, self._base = reader, base
        self._inner: deque[tuple[int, int]] = deque()  # asked for; their children were not
        self._followed: set[int] = set()
        self._credit = _MOST_NODES_AHEAD

    def saw(self, start: int, node: bytes) -> None:
        """HDF5 has read this. It goes depth first, so the inner nodes are kept in that order."""
        self._credit += 1
        self._follow(start, node)
        while self._inner and self._credit > 0 and self._reader.has(*self._inner[0]):
            start, size = self._inner.popleft()
            self._follow(start, self._reader.read(start, size))

    def _follow(self, start: int, node: bytes) -> None:
        if start in self._followed:
            return
        children, size, are_inner = _children_of(node)
        places = [self._base + at for at in children if 0 < at < self._reader.file.size]
        if places:
            self._followed.add(start)
            self._credit -= len(places)
            self._reader.prefetch((at, at + size) for at in places)
            if are_inner:
                self._inner.extendleft((at, size) for at in reversed(places))


def _children_of(node: bytes) -> tuple[list[int], int, bool]:
    """What may be their addresses, their size, and whether they have children too."""
    signature, size = node[:4], len(node)
    if signature == b"TREE" and size > _TREE_HEADER and node[4] == 1 and node[5] > 0:
        key, rest = divmod(size - _TREE_HEADER - _TREE_CHILDREN * _ADDRESS, _TREE_CHILDREN + 1)
        if key > 0 and not rest:
            count = min(int.from_bytes(node[6:8], "little"), _TREE_CHILDREN)
            return _addresses(node, _TREE_HEADER + key, key + _ADDRESS, count), size, node[5] > 1
    # An extensible array's index block and its secondary blocks end with addresses.
    if signature in (b"EAIB", b"EASB") and size > _CHECKSUM + _ADDRESS:
        count, first = divmod(size - _CHECKSUM, _ADDRESS)
        return _addresses(node, first, _ADDRESS, count), _ARRAY_BLOCK, False
    # In a version 2 B-tree, they follow records whose size only its header tells. They lie 9 to
    # 16 bytes apart, and unused room is zeros, so each place in the last third is tried.
    if signature == b"BTIN" and (used := len(node.rstrip(b"\0"))) > 2 * _ADDRESS:
        first = used * 2 // 3
        return _addresses(node, first, 1, used - first - _ADDRESS), size, False
    return [], 0, False


def _addresses(node: bytes, first: int, step: int, count: int) -> list[int]:
    return np.ndarray((max(count, 0),), "<u8", node, first, (step,)).tolist()
