"""Copies each large array into its batch as soon as the user's code has made it.

It is then still in the CPU's cache, and the next sample reuses its memory. Holding all the samples
of a batch until they are stacked makes the kernel map and clear as many pages again.
"""

from functools import cached_property
from typing import Any

from h5fast._base.trees import get_children, rebuild_node
from h5fast.training._samples.collate import Path, column_like, stacks_in_place
from h5fast.training._samples.memory import Allocate

_LARGE_BYTES = 32 << 10
# For fewer samples, looking for large arrays costs more than it saves.
FEWEST_EARLY_ROWS = 8


class EarlyRows:
    def __init__(self, places: list[int], uneven: set[Path], allocate: Allocate) -> None:
        self.wants_more = True
        self._places = places
        self._uneven = uneven
        self._allocate = allocate
        self._columns: dict[Path, Any] = {}
        self._filled: dict[Path, int] = {}
        self._node_paths: set[Path] = set()  # of the nodes that contain a column
        self._is_first = True

    def keep(self, place: int, sample: Any) -> Any:
        """The sample, with views of the batch for its large arrays. The first one decides which."""
        sample = self._with_rows(place, sample, ())
        self._is_first, self.wants_more = False, bool(self._columns)
        return sample

    def complete(self) -> dict[Path, Any]:
        """The fields that every sample has filled."""
        count = len(self._places)
        return {path: whole for path, whole in self._columns.items() if self._filled[path] == count}

    @cached_property
    def _slots(self) -> dict[int, int]:
        return {place: slot for slot, place in enumerate(self._places)}

    def _with_rows(self, place: int, value: Any, path: Path) -> Any:
        if (self._is_first or path in self._node_paths) and (children := get_children(value)):
            rows = {key: self._with_rows(place, x, (*path, key)) for key, x in children.items()}
            return rebuild_node(value, rows) if path in self._node_paths else value
        if not stacks_in_place(value) or path in self._uneven:
            return value
        if self._is_first and value.nbytes >= _LARGE_BYTES:
            self._columns[path] = column_like(value, len(self._places), self._allocate)
            self._node_paths.update(path[:depth] for depth in range(len(path)))
        if (whole := self._columns.get(path)) is None:
            return value
        if (type(value), value.dtype, value.shape) != (type(whole), whole.dtype, whole.shape[1:]):
            return value
        slot = self._slots[place]
        whole[slot] = value
        self._filled[path] = self._filled.get(path, 0) + 1
        return whole[slot, ...]
