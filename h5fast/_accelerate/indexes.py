"""The stores of datasets that h5py has open, remembered by the identity of their files.

Nothing here refers to an object of h5py's, which would keep its file open.
"""

import io
import time
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import h5py
from h5py import h5d, h5f, h5fd, h5i
from h5py._objects import phil

from h5fast._accelerate.gauge import MOST_REMEMBERED, Traits
from h5fast._base.errors import NotNativeError, is_interruption
from h5fast._base.lru import Lru, remember
from h5fast._base.names import as_text
from h5fast._hdf5.describe import describe, describe_in_file_object
from h5fast._hdf5.files import identify, may_change
from h5fast._hdf5.library import HDF5_ERRORS
from h5fast._hdf5.opening import file_object_of
from h5fast._model.description import BEING_WRITTEN, Description
from h5fast._storage import SETTLED_NS, local
from h5fast._storage.urls import Url
from h5fast._stores import Store, store_for
from h5fast._stores.lazy import LazyStore, set_opening

CHANGED = "its file was changed, replaced or removed while it was open"
_BUFFER_CHANGED = "its BytesIO was written, or has exported its buffer"

_MOST_INDEX_BYTES = 256 * 2**20
_LEAST_INDEX_BYTES = 2**20  # so that their number is bounded too


class KeptIndex:
    """A dataset's store, and what else its reads must know."""

    def __init__(self, key: Hashable, store: Store, fills_gaps: bool) -> None:
        self.key = key
        self.store = store
        self.fills_gaps = fills_gaps  # otherwise HDF5 leaves the caller's memory as it is there
        # A `BytesIO`, and the snapshot of its bytes that the store reads.
        self.snapshot: tuple[weakref.ref[io.BytesIO], bytes] | None = None
        self._newest_file_number: Any = (0, 0)

    def note_file_number(self, number: Any) -> None:
        """A later opening must not find the uncompressed chunks that an earlier one cached."""
        if number > self._newest_file_number:
            self._newest_file_number = number
            set_opening(self.store, time.time_ns())

    def check_snapshot(self) -> None:
        """`getvalue` returns the same object until a `BytesIO` is written or exports its buffer."""
        if self.snapshot:
            source = self.snapshot[0]()
            if source is None or source.closed or source.getvalue() is not self.snapshot[1]:
                raise NotNativeError(_BUFFER_CHANGED)

    def close(self) -> None:
        with_descriptors.discard(self)
        self.store.close()


class _Opening(NamedTuple):
    stamp: tuple[int, ...]  # empty for a file object
    # HDF5's number for it, unless its indexes may be shared with other openings of the file.
    private: object


with_descriptors: set[KeptIndex] = set()
_kept: Lru[KeptIndex] = Lru(_MOST_INDEX_BYTES)
# By a dataset's key: what h5py has spent on it, or why it can have no index.
_spent: dict[Hashable, float | str] = {}
# These two go by HDF5's number for an open file, which it never uses again.
_openings: dict[Any, _Opening | str] = {}
_opened_at: dict[Any, int] = {}
_newest_number: Any = (0, 0)


def note_open_files() -> None:
    """Nobody knows when the files that are open already were opened."""
    global _newest_number
    for each in h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
        _newest_number = max(_newest_number, each.fileno)


def note_opening(file: h5f.FileID, when_ns: int) -> None:
    """A second handle has the first one's number, and shares its view of the file."""
    global _newest_number
    if (number := file.fileno) > _newest_number:
        _newest_number = number
        remember(_opened_at, number, when_ns, MOST_REMEMBERED)


def note_closing(file: h5f.FileID) -> None:
    """The index of a file object's dataset holds that object, or all its bytes."""
    close_descriptors()
    if file.valid and _openings.get(file.fileno) == (opening := _Opening((), file.fileno)):
        for index in _kept.values():
            if index.key[0] == opening:  # type: ignore[index]
                _kept.drop(index.key)


def close_descriptors() -> None:
    for index in list(with_descriptors):
        index.close()


def forget_all() -> None:
    close_descriptors()
    for table in (_kept, _spent, _openings):
        table.clear()


def index_for(dataset: h5py.Dataset, traits: Traits, cost: float) -> KeptIndex | None:
    """None until h5py's reads, with this one's `cost`, would have paid for making it."""
    number, address = traits.place
    opening = _openings.get(number)
    if opening is None:
        with phil:
            opening = _opening(h5i.get_file_id(dataset.id))
        remember(_openings, number, opening, MOST_REMEMBERED)
    if isinstance(opening, str):
        raise NotNativeError(opening)
    key = opening, address
    if index := _kept.get(key):
        index.note_file_number(number)
        return index
    spent = _spent.get(key, 0)
    if isinstance(spent, str):
        raise NotNativeError(spent)
    if spent + cost < traits.index_cost:
        remember(_spent, key, spent + cost, MOST_REMEMBERED)
        return None
    try:
        with phil:
            index = _indexed(dataset, key, opening)
    except (NotNativeError, *HDF5_ERRORS) as error:
        if is_interruption(error):
            raise
        remember(_spent, key, str(error), MOST_REMEMBERED)
        raise NotNativeError(str(error)) from None
    _spent.pop(key, None)
    index.note_file_number(number)
    table, home = index.store.description.chunk_table, index.store.description.file
    held = home.size if isinstance(home.path, Url) and home.path.kind is None else 0
    _kept.put(key, index, max(_LEAST_INDEX_BYTES, held + (0 if table is None else table.nbytes)))
    return index


def give_up(index: KeptIndex, reason: str) -> None:
    index.close()
    _kept.drop(index.key)
    # The file may only have moved, and then a later handle can index it where it is now.
    if reason != CHANGED:
        remember(_spent, index.key, reason, MOST_REMEMBERED)


def _stamp(file: h5f.FileID) -> tuple[int, ...]:
    return local.stamp(file.get_vfd_handle())


def _opening(file: h5f.FileID) -> _Opening | str:
    if may_change(file):
        return BEING_WRITTEN
    if file_object_of(file) is not None:
        return _Opening((), file.fileno)
    if file.get_access_plist().get_driver() != h5fd.SEC2:
        return "its file is not a plain file on disk"
    stamp, opened_at = _stamp(file), _opened_at.get(file.fileno)
    if opened_at is not None and stamp[-1] > opened_at:
        return CHANGED
    # HDF5 keeps the metadata that it has read. So it describes the file as it is now only if that
    # was last changed before it was opened.
    is_current = opened_at is not None and stamp[-1] + SETTLED_NS <= opened_at
    return _Opening(stamp, None if is_current else file.fileno)


def _described(dataset: h5py.Dataset, opening: _Opening) -> Description:
    if not opening.stamp:
        if description := describe_in_file_object(dataset):
            return description
        raise NotNativeError("only h5py can read it from its file object")
    file = h5i.get_file_id(dataset.id)
    home = identify(file)
    if home is None or _stamp(file) != opening.stamp:
        raise NotNativeError(CHANGED)
    # HDF5 keeps the sources open that it has met, and does not tell which files those were.
    if dataset.is_virtual:
        raise NotNativeError("it is a virtual dataset")
    return describe(dataset, home, as_text(dataset.name or ""), home, True)


def _indexed(dataset: h5py.Dataset, key: Hashable, opening: _Opening) -> KeptIndex:
    store = store_for(_described(dataset, opening))
    store = store.walked() if isinstance(store, LazyStore) else store
    description = store.description
    try:
        if reason := store.reason():
            raise NotNativeError(reason)
    finally:
        store.close()
    properties = dataset.id.get_create_plist()
    table = description.chunk_table
    is_whole = description.offset >= 0 if table is None else len(table) == description.chunk_count
    fills_gaps = is_whole or (
        properties.get_fill_time() != h5d.FILL_TIME_NEVER
        and properties.fill_value_defined() != h5d.FILL_VALUE_UNDEFINED
    )
    index = KeptIndex(key, store, fills_gaps)
    path = description.file.path
    if isinstance(path, Url) and path.kind is None and path.key.contents is not None:
        source = file_object_of(h5i.get_file_id(dataset.id))
        index.snapshot = weakref.ref(source), path.key.contents
    return index
