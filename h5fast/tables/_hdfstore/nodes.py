"""The groups and datasets of a store's key, with their attributes as PyTables would give them."""

import os
from dataclasses import dataclass
from typing import Any

from h5fast._base.pickles import picklable
from h5fast._hdf5.pandas_store import CopiedNode, copy_key, find_pickle
from h5fast._storage import outside_lock
from h5fast._storage.identity import FileIdentity
from h5fast._stores import store_for
from h5fast._stores.array_field import ArrayField
from h5fast._stores.result import read_one
from h5fast.tables._errors import RefusedPickleError, blaming
from h5fast.tables._fields import read_whole
from h5fast.tables._hdfstore.unpickle import unpickle
from h5fast.tables._hdfstore.verifier import StoreVerifier

MAX_ATTRIBUTE_BYTES = 16 << 20
_REQUIRED: Any = object()


@picklable
@dataclass
class Node:
    """A group or a dataset. Attributes that are bytes may be pickles, and wait until asked for."""

    identity: FileIdentity
    name: str
    attributes: dict[str, Any]
    children: dict[str, Node]
    # The Field of a dataset that is no pickle.
    stored: Any
    members: dict[str, str]  # As in `CopiedNode`.
    verifier: StoreVerifier | None = None  # Older pickles have none.

    @property
    def where(self) -> str:
        return f"{self.identity.path!r}, {self.name!r}"

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """An attribute, as PyTables would give it."""
        value = self.attributes.get(name, default)
        if value is _REQUIRED:
            raise ValueError(f"{self.name!r} has no attribute {name!r}")
        if not isinstance(value, bytes):
            return value
        # Python 2 stored text as bytes too. Only a few pickles have no line break.
        if not value.endswith(b".") or (b"\n" not in value and value not in (b"N.", b"(t.")):
            return value.decode()
        where = f"the attribute {name!r} of {self.name!r}"
        if len(value) > MAX_ATTRIBUTE_BYTES:
            raise ValueError(f"{where} is over the limit of {MAX_ATTRIBUTE_BYTES} bytes")
        with blaming(where, ValueError):
            return self.unpickled(value, f"the attribute {name!r}")

    def unpickled(self, data: bytes, what: str) -> Any:
        """The value of one of this node's pickles. A refusal names it as `what`."""
        try:
            return unpickle(data)
        except RefusedPickleError as cause:
            raise RefusedPickleError(
                f"{self.where}: {what} is a pickle of {cause}, which h5fast refuses because "
                "loading such pickles can run code. Leave a refused column out with `columns=`. "
                "Or, if you trust the file, load it with pandas.read_hdf, convert the values "
                "(astype(str); index.freq = None; tz_convert to a named zone) and re-save it with "
                "to_hdf(..., format='table') or to_parquet"
            ) from None

    def read_contents(self) -> Any:
        """Return a dataset's array, or the bytes of its pickle, for the caller to retain."""
        if self.stored is None:
            values = read_one(
                store_for(find_pickle(self.identity, self.name)), 0, None, None, False
            )
        else:
            values = read_whole(self.stored)
        if self.verifier:
            self.verifier.record_contents(self.name, values.tobytes())
        return values

    def list_metadata(self) -> list[Any]:
        """Return the attributes, shapes and dtypes of this node and those below it."""
        # A NaN attribute must equal itself.
        attributes = {
            key: value if value == value else "nan" for key, value in self.attributes.items()
        }
        layout = self.stored and (self.stored.shape, self.stored.dtype, self.members)
        return [self.name, attributes, layout, *map(Node.list_metadata, self.children.values())]

    def child(self, name: str) -> Node:
        if name not in self.children:
            raise ValueError(f"{self.name!r} lacks its part {name!r}")
        return self.children[name]


def find_key(path: str, key: str | None) -> Node | FileIdentity:
    """The node of one key, or just the file if that holds nothing at all."""
    if os.path.isdir(path):
        raise ValueError(f"{path!r} is a folder with no Parquet shards; give stores as a glob")
    identity = FileIdentity.of(path)
    copied = outside_lock(path, lambda: copy_key(identity, key))
    if copied is None:
        return identity
    return _node(identity, copied, StoreVerifier(identity, copied.name))


def _node(identity: FileIdentity, copied: CopiedNode, verifier: StoreVerifier) -> Node:
    children = {name: _node(identity, child, verifier) for name, child in copied.children.items()}
    description = copied.description
    stored = None if description is None else ArrayField.of(store_for(description), verifier)
    return Node(
        identity, copied.name, copied.attributes, children, stored, copied.members, verifier
    )
