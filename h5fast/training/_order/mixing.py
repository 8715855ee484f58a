"""Seeded permutations and draws from integer arithmetic alone.

A saved loader state names positions in these orders, so they must never change. That rules out
numpy's generators, whose streams may differ between releases.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from h5fast._model.selection import Integers

# A Feistel network mixes poorly when its halves are tiny, so short ranges are sorted instead.
_LISTED_UP_TO = 1 << 14
_ROUNDS = 6


def derive_key(*parts: int | str) -> int:
    """64 bits that are unrelated for any two lists of parts: (1, 0) is not (0, 1)."""
    text = ",".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _hash(values: Integers, key: int) -> NDArray[np.uint64]:
    """Multiply and fold, with SplitMix64's constants. Only the high bits are fit for use."""
    mixed = values.view(np.uint64) + np.uint64(key)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    return mixed


def fractions(start: int, stop: int, key: int) -> NDArray[np.float64]:
    """For each of these positions, a random number from 0 up to 1, which it never reaches."""
    return (_hash(np.arange(start, stop, dtype=np.int64), key) >> np.uint64(11)) * 2.0**-53


def shuffled(size: int, key: int) -> Integers:
    """`range(size)` in a random order.

    Each value rides in the low bits of its own hash: a plain sort is several times as fast as an
    argsort, and has no ties to break.
    """
    low_bits = np.uint64((1 << size.bit_length()) - 1)
    values = np.arange(size, dtype=np.int64)
    tagged = _hash(values, key)
    tagged &= ~low_bits
    tagged |= values.view(np.uint64)
    tagged.sort()
    tagged &= low_bits
    return tagged.view(np.int64)


class Permutation:
    """A random order of `range(size)`, any part of which is computed without the rest.

    A position is a cell of a nearly square grid. Each round of a Feistel network rotates every row
    by a random amount and transposes the grid. The few cells past `size` go round again.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._listed: Integers | None = None
        if size <= _LISTED_UP_TO:
            self._listed = shuffled(size, key)
            return
        self._side = math.isqrt(size - 1) + 1
        rows = np.arange(self._side, dtype=np.int64)
        self._rotations = [
            (_hash(rows, derive_key(key, turn)) >> np.uint64(16)) % np.uint64(self._side)
            for turn in range(_ROUNDS)
        ]

    def take(self, start: int, stop: int) -> Integers:
        if self._listed is not None:
            return self._listed[start:stop]
        values = self._scramble(np.arange(start, stop, dtype=np.int64))
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._scramble(values[outside])
            outside = outside[values[outside] >= self._size]
        return values

    def _scramble(self, cells: Integers) -> Integers:
        side = np.uint64(self._side)
        row = cells.view(np.uint64) // side
        column = cells.view(np.uint64) - row * side
        for rotation in self._rotations:
            column += rotation.take(row.view(np.int64))
            # Unsigned subtraction wraps, so this is a remainder without a division.
            row, column = np.minimum(column, column - side), row
        return (row * side + column).view(np.int64)
