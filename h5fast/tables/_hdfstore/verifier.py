"""Verifying what a `Frame` retains of a pandas store, after the file's ctime has changed."""

import zlib
from typing import Any

import pandas as pd

from h5fast._base.errors import changed, raise_unless_from_file
from h5fast._base.pickles import picklable
from h5fast._storage.identity import FileIdentity


@picklable
class StoreVerifier:
    """The fields of one key share it. It refers to none of them, so it makes no reference cycle."""

    def __init__(self, identity: FileIdentity, key: str) -> None:
        self._identity, self._key = identity, key
        # These are set once the key has been interpreted.
        self.metadata: Any = None
        self.indexes: list[pd.Index] = []  # the labels, and each set of categories
        # By name, the CRC-32 of each dataset whose contents are held in memory.
        self.checksums: dict[str, int] = {}

    def record_contents(self, name: str, contents: bytes) -> None:
        self.checksums.setdefault(name, zlib.crc32(contents))

    def check(self) -> None:
        """Raise `FileChangedError` if what was recorded is stale. It usually costs one `stat`."""
        if self.metadata is None or (current := self._identity.get_current()) is self._identity:
            return
        try:
            is_unchanged = self._matches_file()
        except (LookupError, ValueError) as error:
            raise_unless_from_file(error)
            raise changed(current.path) from None
        if not is_unchanged:
            raise changed(current.path)
        self._identity = current

    def _matches_file(self) -> bool:
        # These modules import this one.
        from h5fast.tables._hdfstore.nodes import find_key
        from h5fast.tables._hdfstore.reader import interpret_node

        if isinstance(node := find_key(self._identity.path, self._key), FileIdentity):
            return False
        interpret_node(node)
        current = node.verifier
        assert current
        for child in node.children.values():
            if child.name in self.checksums and child.name not in current.checksums:
                child.read_contents()
        return (
            self.metadata == current.metadata
            and self.checksums.items() <= current.checksums.items()
            and len(self.indexes) == len(current.indexes)
            and all(map(pd.Index.identical, self.indexes, current.indexes))
        )
