"""What groups and arrays have in common, as in h5py: a place in a file."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import h5py
from h5py import h5i

from h5fast._hdf5.files import identify, may_change
from h5fast._hdf5.groups import address_of
from h5fast._hdf5.kept import KeptFile
from h5fast._hdf5.links import is_same_file
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import real

if TYPE_CHECKING:
    from h5fast._handles.file import File


class Member:
    _kept: KeptFile
    _name: str

    def _ask[Answer](self, question: Callable[[Any], Answer]) -> Answer:
        """`question(h5py's object)`. Of joined ones, that is the first."""
        raise NotImplementedError

    def _root(self) -> File:
        """The root group of the files in which its name leads to it."""
        raise NotImplementedError

    def _is_joined(self) -> bool:
        raise NotImplementedError

    def _joined_key(self) -> Hashable:
        """What tells it from others, if it joins several objects."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self._name

    @property
    def parent(self) -> Any:
        return self._root()[self._name.rpartition("/")[0] or "/"]

    @property
    def file(self) -> Any:
        """The root group. Behind an external link, it is that of the other file."""
        root = self._root()
        home = None if self._is_joined() else self._ask(self._home_of)
        if home is None or home.path == root.filename or is_same_file(home.path, root.filename):
            return root
        return type(root)(home.path)

    @property
    def ref(self) -> h5py.Reference:
        self._require_alone("a reference")
        return self._ask(lambda found: found.ref)

    @property
    def regionref(self) -> Regions:
        self._require_alone("a reference")
        return Regions(self)

    @property
    def id(self) -> Any:
        raise AttributeError(
            "h5fast's handles have no HDF5 identifier; for code that needs one, "
            "use h5py with h5fast.accelerate()"
        )

    def flush(self) -> None:
        """There is never anything to write."""

    def _require_alone(self, what: str) -> None:
        if self._is_joined():
            raise TypeError(f"{what} belongs to one file: open that file alone")

    def _home_of(self, found: Any) -> FileIdentity | None:
        is_at_hand = self._kept.objects.get(self._name) is found.id
        return self._kept.identity if is_at_hand else identify(h5i.get_file_id(found.id))

    @cached_property
    def _key(self) -> Hashable:
        def place(found: Any) -> Hashable:
            if (home := self._home_of(found)) is None:
                return found.id.fileno, address_of(found.id)
            state = None if may_change(h5i.get_file_id(found.id)) else home[1:4]
            return real(home.path), state, address_of(found.id)

        return self._joined_key() if self._is_joined() else self._ask(place)

    def __eq__(self, other: object) -> bool:
        """As in h5py, handles are equal if they stand for one object, by whatever names."""
        if not isinstance(other, Member):
            return NotImplemented
        return self is other or self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __bool__(self) -> bool:
        return True


class Regions:
    """Tells what a region reference selects. Making one would write to the file."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def shape(self, ref: h5py.RegionReference) -> tuple[int, ...]:
        return self._member._ask(lambda found: found.regionref.shape(ref))

    def selection(self, ref: h5py.RegionReference) -> tuple[int, ...]:
        return self._member._ask(lambda found: found.regionref.selection(ref))
