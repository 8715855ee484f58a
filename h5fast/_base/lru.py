"""Keeping what was used last."""

from collections.abc import Hashable
from typing import Any


class Lru[Value]:
    """Holds values up to a total size, and always the latest.

    Each step is one atomic use of a dict, so there is no lock for a fork to inherit. Threads that
    race can only make it forget something.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: dict[Hashable, tuple[Value, int]] = {}  # the latest last

    def get(self, key: Hashable) -> Value | None:
        entry = self._entries.pop(key, None)
        return entry and self._entries.setdefault(key, entry)[0]

    def put(self, key: Hashable, value: Value, size: int = 1) -> None:
        self._entries.pop(key, None)
        self._entries[key] = value, size
        entries = self._entries.copy()
        held = sum(size for _, size in entries.values())
        for old, (_, size) in list(entries.items())[:-1]:
            if held <= self._most:
                break
            self._entries.pop(old, None)
            held -= size

    def drop(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def values(self) -> list[Value]:
        return [value for value, _ in self._entries.copy().values()]

    def clear(self) -> None:
        self._entries.clear()


def remember[Value](entries: dict[Any, Value], key: Hashable, value: Value, most: int) -> None:
    """For entries that are too many and too cheap to put in order at each use.

    Once there are `most`, every other one goes. Shuffled passes over more than that still find a
    share of them.
    """
    if len(entries) >= most:
        for old in list(entries)[::2]:
            entries.pop(old, None)
    entries[key] = value
