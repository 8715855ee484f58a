"""Asking h5py where a dataset's chunks are."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5i
from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.errors import NotNativeError, overlooking, raise_unless_from_file
from h5fast._hdf5 import library
from h5fast._hdf5.driver import require_room
from h5fast._hdf5.library import HDF5_ERRORS
from h5fast._hdf5.opening import opening_of
from h5fast._model.description import CHUNK, Description, Shape
from h5fast._model.grid import Box, corners_of
from h5fast._storage.urls import Url

MOST_CHUNKS = 2**31
# From this many chunks on, a walk would fill HDF5's cache.
MANY_CHUNKS = 1000

# HDF5 before 1.10.10 and 1.12.3 lacks the call that lists all chunks. Asking for each in turn takes
# time by the square of their number, which comes to about a second for this many.
_LISTS_CHUNKS = hasattr(h5d.DatasetID, "chunk_iter")
_MOST_CHUNKS_IN_TURN = 8192

type WalkWatcher = Callable[[_core.ChunkList], None]


def reports_true_addresses() -> bool:
    """Whether HDF5 does so in every file."""
    return bool(h5py.version.hdf5_version_tuple >= (1, 14, 4))


def require_true_addresses(dataset: h5py.Dataset) -> None:
    is_old = not reports_true_addresses()
    if is_old and h5i.get_file_id(dataset.id).get_create_plist().get_userblock():
        raise NotNativeError("HDF5 before 1.14.4 misplaces the chunks of a file with a user block")


def walked(
    dataset: h5py.Dataset, description: Description, watch: WalkWatcher | None = None
) -> Description:
    """The description with its chunk table, or with the reason why there can be none.

    Before a walk of many chunks, `watch` is given the list that it will fill.
    """
    try:
        table = table_of(dataset, description, watch)
        listed = description.replace(chunk_table=table)
        if len(table) == description.chunk_count:
            return listed
        return listed.with_layout(fill=fill_of(dataset, listed))
    except NotNativeError as error:
        return description.left_to_h5py(str(error))


def fill_of(dataset: h5py.Dataset, description: Description) -> bytes:
    """What h5py reads where nothing was written.

    Asking for the fill value is no substitute: it may be unused, undefined, or lost in conversion.
    """
    try:
        values = dataset[first_gap(description)]
    except HDF5_ERRORS as error:
        raise_unless_from_file(error)
        raise NotNativeError("parts were never written, and it has no fill value") from None
    if description.layout.heap:
        # Zeros in a chunk refer to an empty value. No reference to any other can be had.
        if isinstance(value := values.item(), bytes | np.ndarray) and not len(value):
            return b""
        raise NotNativeError("parts were never written, and its fill value has variable length")
    fill: bytes = values.tobytes()
    return fill if any(fill) else b""


def fetch(
    dataset: h5py.Dataset, description: Description, numbers: NDArray[np.int64]
) -> tuple[NDArray[Any], NDArray[np.uint8]] | None:
    """A table of these chunks and their stored bytes, without a walk. None if one is absent."""
    entries, stored = [], bytearray()
    corners = corners_of(numbers, description.shape or (), description.layout.chunks or ())
    for number, corner in zip(numbers.tolist(), corners.tolist(), strict=True):
        chunk = b""
        # h5py reports some absent chunks as a lack of memory. The walk will meet a real lack again.
        with contextlib.suppress(MemoryError), overlooking(*HDF5_ERRORS):
            mask, chunk = dataset.id.read_direct_chunk(tuple(corner))
        if not chunk:
            return None
        entries.append((number, len(stored), len(chunk), mask))
        stored += chunk
    return np.array(entries, CHUNK), np.frombuffer(stored, np.uint8)


def located(
    dataset: h5py.Dataset, description: Description, numbers: NDArray[np.int64]
) -> NDArray[Any] | None:
    """As `fetch`, for a remote file: the table says where HDF5 would have read these chunks."""
    opening = opening_of(h5i.get_file_id(dataset.id))
    assert opening
    tables = []
    for number in numbers[:, None]:
        with opening.noting_raw_reads() as reads:
            found = fetch(dataset, description, number)
        if found is None or [size for _, size in reads] != found[0]["size"].tolist():
            return None
        found[0]["offset"] = reads[0][0]
        tables.append(found[0])
    return np.concatenate(tables)


def first_gap(description: Description) -> Box:
    """The first element that was never written, of a dataset that has one."""
    shape, table = description.shape or (), description.chunk_table
    corner = [0] * len(shape)
    if table is not None and (sides := description.layout.chunks):
        number = np.count_nonzero(table["number"] == np.arange(len(table)))
        corner = corners_of(np.array([number]), shape, sides)[0].tolist()
    return tuple(slice(at, at + 1) for at in corner)


def table_of(
    dataset: h5py.Dataset, description: Description, watch: WalkWatcher | None = None
) -> NDArray[Any]:
    if not isinstance(description.file.path, Url):
        return _listed(dataset, description, watch)
    file = h5i.get_file_id(dataset.id)
    opening = opening_of(file)
    assert opening
    with opening.walking(file.get_create_plist().get_userblock()):
        return _listed(dataset, description, watch)


def _listed(
    dataset: h5py.Dataset, description: Description, watch: WalkWatcher | None
) -> NDArray[Any]:
    shape, chunks = description.shape, description.layout.chunks
    assert shape and chunks
    # Each stored chunk takes at least a byte, so a damaged index cannot keep the walk going.
    most = min(MOST_CHUNKS, description.file.size)
    damage = f"its chunk index is damaged, or lists over {most} chunks"
    require_room()
    limits = dataset.maxshape if len(shape) > 1 else shape
    suspect = limits.count(None) == 1 and limits[0] is not None
    if _LISTS_CHUNKS and not suspect:
        count = description.chunk_count
        found = _core.ChunkList(shape, chunks, most, min(count, most, 2**22))
        if count < MANY_CHUNKS:
            finished = library.chunk_iter(dataset.id, found)
        else:
            if watch:
                watch(found)
            with _small_metadata_cache(h5i.get_file_id(dataset.id)):
                finished = library.chunk_iter(dataset.id, found)
        if not finished and found.lacked_memory:
            raise MemoryError(f"cannot hold the list of the chunks of {description.name!r}")
        if not finished:
            raise NotNativeError(damage)
        return _sorted(np.frombuffer(memoryview(found), CHUNK))

    reports: list[tuple[int, ...]] = []

    def note(chunk: Any) -> bool | None:
        reports.append((*chunk.chunk_offset, chunk.byte_offset, chunk.size, chunk.filter_mask))
        return len(reports) > most or chunk.size > _core.MOST_CHUNK_BYTES or None

    try:
        if _LISTS_CHUNKS:
            gave_up = dataset.id.chunk_iter(note)
        elif (count := dataset.id.get_num_chunks()) <= _MOST_CHUNKS_IN_TURN:
            gave_up = any(note(dataset.id.get_chunk_info(i)) for i in range(count))
        else:
            raise NotNativeError(
                f"HDF5 {h5py.version.hdf5_version} is too slow to list over "
                f"{_MOST_CHUNKS_IN_TURN} chunks; h5py from PyPI comes with a newer one"
            )
        rows = np.array(reports, np.uint64).reshape(-1, len(shape) + 3)
    except HDF5_ERRORS as error:
        raise_unless_from_file(error)
        gave_up = True
    if gave_up:
        raise NotNativeError(damage)
    places = rows[:, :-3] // np.array(chunks, np.uint64)
    if suspect:
        _repair(places, shape, chunks, limits)
    # `write_direct_chunk` can store a chunk just past the end.
    inside = (places < np.array(description.grid, np.uint64)).all(axis=1)
    strides = [math.prod(description.grid[k + 1 :]) for k in range(len(shape))]
    table = np.empty(np.count_nonzero(inside), CHUNK)
    table["number"] = places[inside] @ np.array(strides, np.uint64)
    table["offset"], table["size"], table["mask"] = rows[inside, -3:].T
    return _sorted(table)


@contextlib.contextmanager
def _small_metadata_cache(file: h5f.FileID) -> Iterator[None]:
    """A walk meets each node once. Keeping them slows it by a quarter, and takes 20 MiB."""
    usual, small = file.get_mdc_config(), file.get_mdc_config()
    usual.set_initial_size = small.set_initial_size = True
    small.initial_size = small.min_size = small.max_size = 128 * 2**10
    file.set_mdc_config(small)
    try:
        yield
    finally:
        file.set_mdc_config(usual)


def _repair(
    places: NDArray[np.uint64], shape: Shape, chunks: Shape, limits: tuple[Any, ...]
) -> None:
    """Undo a fault of HDF5's extensible array, whose one unlimited axis need not be the first.

    It reports 0 on the axes before that one, and folds them into it. h5py does not tell which kind
    of index a dataset has, and HDF5 may be fixed, so the report itself must show the fault.
    """
    axis = limits.index(None)
    cells = [-(-limits[k] // chunks[k]) for k in range(axis)]
    if math.prod(cells) == 1 or places[:, :axis].any() or not places[:, axis].any():
        return
    if int(places[:, axis].max()) * chunks[axis] <= shape[axis]:
        raise NotNativeError("HDF5 may misreport the places of its chunks")
    for k in reversed(range(axis)):
        places[:, axis], places[:, k] = np.divmod(places[:, axis], np.uint64(cells[k]))


def _sorted(table: NDArray[Any]) -> NDArray[Any]:
    numbers = table["number"]
    if len(table) < 2 or (numbers[1:] > numbers[:-1]).all():
        return table
    table = table[numbers.argsort()]
    if (table["number"][1:] == table["number"][:-1]).any():
        raise NotNativeError("its chunk index lists a chunk twice")
    return table
