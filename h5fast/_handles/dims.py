"""The axes of an array, with their labels and dimension scales."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from h5fast._hdf5.groups import name_of, scales_of

if TYPE_CHECKING:
    from h5fast._handles.array import Array


class Dimension:
    """As h5py's: the scales of one axis, by number or by name."""

    def __init__(self, array: Array, axis: int) -> None:
        self._array, self._axis = array, axis

    @property
    def label(self) -> str:
        return self._array._ask(lambda dataset: dataset.dims[self._axis].label)

    def keys(self) -> list[str]:
        return self._array._ask(lambda dataset: dataset.dims[self._axis].keys())

    def values(self) -> list[Array]:
        return [self._scale(name) for name in self._names()]

    def items(self) -> list[tuple[str, Array]]:
        return list(zip(self.keys(), self.values(), strict=True))

    def __getitem__(self, key: int | str) -> Array:
        if isinstance(key, str):
            if key not in (keys := self.keys()):
                raise KeyError(f"axis {self._axis} has no scale {key!r}, only {keys}")
            key = keys.index(key)
        return self._scale(self._names()[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dimension) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._array, self._axis))

    def __repr__(self) -> str:
        return f"<dimension {self._axis}, {self.label!r}, of {self._array!r}>"

    def _names(self) -> list[str]:
        kept = self._array._kept
        return self._array._ask(
            lambda dataset: [name_of(kept, each) for each in scales_of(dataset.id, self._axis)]
        )

    def _scale(self, name: str) -> Any:
        array = self._array
        if not array._is_joined():
            return array.file[name]
        # Only the first axis is joined, and so is only its scale.
        if self._axis:
            return type(array.file)(array._store.description.file.path)[name]
        if len(scale := array.file[name]) != len(array):
            raise ValueError(
                f"{name!r}, the scale of the first part of {array.name!r}, has {len(scale)} "
                f"values for {len(array)} rows; read the scales of all the parts by a pattern"
            )
        return scale
