"""The attributes of a group or a dataset."""

import sys
from collections.abc import Callable, Iterator, KeysView, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5i, h5t
from h5py._hl.base import KeysViewHDF5

from h5fast._base.errors import refuse_to_write
from h5fast._base.lru import remember
from h5fast._base.names import as_text
from h5fast._base.pickles import picklable
from h5fast._hdf5.files import ask, identify
from h5fast._hdf5.kept import KeptFile, keep, wrapped
from h5fast._hdf5.library import number_attribute
from h5fast._hdf5.numbers import standard_types
from h5fast._storage.identity import FileIdentity
from h5fast._storage.urls import Url

_STRING = h5py.string_dtype()
_MOST_VALUES = 2**16
_MOST_BYTES_A_VALUE = 512


@picklable
class Attributes(Mapping[str, Any]):
    """A read-only mapping with h5py's values. It remembers the small ones."""

    _is_linked = False  # a hint for `ask`, which a pickle drops
    # By object name, the version of the remote file behind an external link. The first read adds
    # it if it is missing. The handle owns this dict, since each `.attrs` is a new object.
    _linked_files: dict[str, FileIdentity] | None = None

    def __init__(
        self,
        file: FileIdentity,
        name: str,
        writable: bool,
        is_linked: bool = False,
        linked_files: dict[str, FileIdentity] | None = None,
    ) -> None:
        self._kept, self._name, self._is_linked = keep(file, writable), name, is_linked
        self._linked_files = linked_files

    @staticmethod
    def of(
        kept: KeptFile,
        name: str,
        is_linked: bool = False,
        linked_files: dict[str, FileIdentity] | None = None,
    ) -> Attributes:
        attributes = object.__new__(Attributes)
        attributes._kept, attributes._name, attributes._is_linked = kept, name, is_linked
        attributes._linked_files = linked_files
        return attributes

    def _query[Result](self, query: Callable[[Any], Result], is_bare: bool = True) -> Result:
        """Return `query(owner)`. Raise `FileChangedError` if a linked remote file has changed."""
        kept, name, linked_files = self._kept, self._name, self._linked_files
        if linked_files is None or not isinstance(kept.identity.path, Url):
            return ask(kept, name, query, is_bare, self._is_linked)

        def check_and_query(owner: Any) -> Result:
            file = identify(h5i.get_file_id(owner if is_bare else owner.id))
            if file and file != kept.identity:
                linked_files.setdefault(name, file).check(file)
            return query(owner)

        return ask(kept, name, check_and_query, is_bare, self._is_linked)

    def __getitem__(self, key: str) -> Any:
        kept = self._kept
        if (self._name, key) in kept.attribute_values:
            kept.check()  # after a new ctime, this clears the values
        if (value := kept.attribute_values.get((self._name, key))) is None:
            value = self._query(lambda owner: read_attribute(owner, key))
            # What lies behind an external link can change on its own, and is never at hand.
            if self._name not in kept.objects or not _is_small(value):
                return value
            remember(kept.attribute_values, (self._name, key), value, _MOST_VALUES)
        return value.copy() if type(value) is np.ndarray else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._query(_names))

    def __len__(self) -> int:
        return self._query(h5a.get_num_attrs)

    def __contains__(self, key: object) -> bool:
        if not key or not isinstance(key, str | bytes):
            return False
        return self._query(lambda owner: key in owner.attrs, is_bare=False)

    def keys(self) -> KeysView[str]:
        return KeysViewHDF5(self)

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    __setitem__ = __delitem__ = create = modify = update = refuse_to_write

    def __repr__(self) -> str:
        return f"<h5fast attributes of {self._name!r}: {list(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {
            "_file": self._kept.identity,
            "_name": self._name,
            "_writable": self._kept.writable,
        }
        return state | {"_linked_files": self._linked_files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._kept, self._name = keep(state["_file"], state["_writable"]), state["_name"]
        self._linked_files = state.get("_linked_files")


def _names(owner: Any) -> list[str]:
    count = h5a.get_num_attrs(owner)
    # Only several have an order, for which h5py reads the object's creation properties.
    if count == 1 and (name := h5a.open(owner, index=0).name).isascii():
        return [name.decode()]
    return list(wrapped(owner, read_only=True).attrs) if count else []


def read_attribute(owner: Any, key: Any) -> Any:
    """One number or string, which is the usual label, is read without h5py's general machinery."""
    if isinstance(key, str) and key.isascii():
        found = number_attribute(owner.id, key)
        if found and (number := standard_types().get(found[0])):
            return np.frombuffer(found[1], number.dtype)[0]
        attribute = h5a.open(owner, key.encode())
        stored = attribute.get_type()
        if (
            isinstance(stored, h5t.TypeStringID)
            and stored.is_variable_str()
            and attribute.shape == ()
        ):
            value = np.empty((), _STRING)
            attribute.read(value, h5t.PYTHON_OBJECT)
            return as_text(value.item())
    return wrapped(owner, read_only=True).attrs[key]


def _is_small(value: Any) -> bool:
    """And made of nothing that its reader could change for the next one."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and value.nbytes <= _MOST_BYTES_A_VALUE
    if isinstance(value, str | bytes):
        return sys.getsizeof(value) <= _MOST_BYTES_A_VALUE
    return isinstance(value, np.number | np.bool_)
