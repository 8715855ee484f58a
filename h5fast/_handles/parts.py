"""The datasets that an array joins, as users see them."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from h5fast._base.pickles import picklable
from h5fast._hdf5.attributes import Attributes
from h5fast._stores import Store


@picklable
@dataclasses.dataclass(frozen=True)
class Part:
    """One dataset of an array, which gives it the rows from `start` up to `stop`."""

    path: str
    name: str
    start: int
    stop: int
    attrs: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)


@picklable
class Parts(Sequence[Part]):
    """Makes a part when it is asked for, since an array can have millions."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return 1 if self._store.joined is None else len(self._store.joined.parts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"part {index} is out of range: the array has {len(self)}")
        store, number = self._store, operator.index(index) % len(self)
        if store.joined is None:
            part, rows, attrs = store.description, (store.shape or (0,))[0], store.attributes()
            return Part(str(part.origin.path), part.name, 0, rows, attrs)
        part, (start, stop) = store.joined.part(number), store.joined.bounds[number : number + 2]
        attrs = Attributes(part.origin, part.name, part.writable, False, {part.name: part.file})
        return Part(str(part.origin.path), part.name, int(start), int(stop), attrs)

    def __repr__(self) -> str:
        shown = [*map(repr, self[:3]), *([f"and {len(self) - 3:,} more"] if len(self) > 3 else [])]
        return f"[{', '.join(shown)}]"
