"""Deciding whether an index still describes a file of which only the ctime has changed.

The cause can be a chmod, a new link, a copy, or a rewrite that kept the size and the mtime. The
core decides that for an index that has metadata extents. For any other, h5py describes the
datasets again.
"""

from collections.abc import Iterable

import numpy as np

from h5fast._base.errors import changed, raise_unless_from_file
from h5fast._hdf5 import chunks
from h5fast._hdf5.describe import describe
from h5fast._hdf5.files import reopened
from h5fast._model.description import Description
from h5fast._model.index import Index, same_type


def revalidate_description(description: Description) -> Description:
    """Return it with the files' current ctimes, or raise `FileChangedError` if it is stale."""
    origin, file = description.origin.get_current(), description.file.get_current()
    if (origin, file) == (description.origin, description.file):
        return description
    _require_unchanged(description, (origin if file == description.file else file).path)
    return description.replace(origin=origin, file=file)


def revalidate_files(index: Index, file_indices: Iterable[int]) -> None:
    """Verify those of these files that have a new ctime and no extents, and record the ctime."""
    current = {
        file: identity.get_current()
        for file in file_indices
        if not index.has_extents(file) and (identity := index.identity(file)).has_new_ctime()
    }
    if not current:
        return
    files, origins = index.parts["file"], index.parts["origin"]
    is_affected = np.isin(files, list(current)) | np.isin(origins, list(current))
    # An index does not record which links pass through a file.
    if link_files := [current[file] for file in index.link_files if file in current]:
        is_affected |= files != origins
    for part in np.flatnonzero(is_affected).tolist():
        suspect = current.get(int(files[part])) or current.get(int(origins[part])) or link_files[0]
        _require_unchanged(index.part(part), suspect.path)
    for file, identity in current.items():
        index.seen[file] = identity.inode, identity.ctime_ns


def _require_unchanged(description: Description, path: str) -> None:
    """Raise `FileChangedError` for `path` unless h5py describes the dataset as before."""
    try:
        is_same = _is_same_storage(description, _describe_again(description))
    except (KeyError, TypeError, ValueError) as error:
        raise_unless_from_file(error)
        raise changed(path) from None
    if not is_same:
        raise changed(path)


def _describe_again(old: Description) -> Description:
    with reopened(old) as dataset:
        dtype = old.dtype if old.as_stored else None
        current = describe(dataset, old.origin, old.name, old.file, False, dtype)
        needs_table = current.needs_walk and old.chunk_table is not None
        return chunks.walked(dataset, current) if needs_table else current


def _is_same_storage(old: Description, current: Description) -> bool:
    # An index records neither the row shape nor the type of a part without rows.
    if old.shape and not old.shape[0]:
        return (current.shape or (0,))[0] == 0
    if old.shape != current.shape or not same_type(old.dtype, current.dtype):
        return False
    if old.layout.reason or old.layout.kind == "virtual":
        return True
    # A walk adds the fill value, and only a join records the meaning.
    fill = old.layout.fill if old.needs_walk else current.layout.fill
    layout = current.layout._replace(fill=fill, meaning=old.layout.meaning)
    if (old.layout, old.offset) != (layout, current.offset):
        return False
    table, current_table = old.chunk_table, current.chunk_table
    if table is None or not len(table):
        return True
    assert current_table is not None
    # The table of a Dask task lists only that task's chunks.
    rows = current_table["number"].searchsorted(table["number"])
    return bool(rows[-1] < len(current_table) and (current_table[rows] == table).all())
