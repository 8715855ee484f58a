"""What PyTables, and so pandas, needs of a copy."""

import posixpath
import re

import h5py

from h5fast._base.names import as_bytes


def is_index(path: str) -> bool:
    return bool(re.search(r"/_i_[^/]+/[^/]+/", path))


def needs_its_chunks(file: h5py.File, path: str) -> bool:
    """An index counts in its own and its table's chunks, so queries miss rows if those change."""
    group, name = posixpath.split(path)
    return is_index(path) or as_bytes(posixpath.join(group, f"_i_{name}")) in file
