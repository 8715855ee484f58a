"""Reading through h5py what the native core cannot, for any selection that the core takes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5s
from h5py._hl.selections import select
from numpy.typing import NDArray

from h5fast._base.errors import raise_unless_from_file
from h5fast._hdf5.boxes import boxes_for
from h5fast._hdf5.external import readable
from h5fast._hdf5.filters import INSTALL_PLUGINS, import_plugins, load_plugins
from h5fast._model.description import Description
from h5fast._model.selection import Axis, Integers
from h5fast._storage.urls import Url


@contextlib.contextmanager
def naming_errors(description: Description) -> Iterator[None]:
    """Give h5py its plugins, and say which dataset it failed on."""
    layout, hint = description.layout, ""
    advice = load_plugins(layout.filters)
    # A virtual dataset's filters are those of its sources, which only HDF5 may know.
    if layout.kind == "virtual" and not import_plugins():
        hint = f". {INSTALL_PLUGINS}"
    try:
        yield
    except OSError as error:
        raise_unless_from_file(error)
        if type(error) is not OSError or error.errno:
            raise
        # A filter that lacks memory just fails. If that is the cause, this raises MemoryError.
        np.empty(3 * min(math.prod(layout.chunks or ()) * description.dtype.itemsize, 2**32), "u1")
        cause = f"{advice or error}{hint}"
        named: Any = OSError(f"{description.file.path!r}, dataset {description.name!r}: {cause}")
        named.cause = cause  # as in `CorruptDataError`
        raise named from error


def with_values(dataset: h5py.Dataset, description: Description) -> h5py.Dataset:
    """`readable`, at no cost to a local file. `Store.check_sources` has checked for cycles."""
    if not isinstance(description.file.path, Url):
        return dataset
    return readable(dataset, check_cycles=False, pinned_files=description.link_files)


def read_into(
    dataset: h5py.Dataset,
    description: Description,
    axes: Sequence[Axis],
    out: NDArray[Any],
    path: tuple[str | int, ...],
    dtype: np.dtype[Any] | None = None,
) -> None:
    """`path` leads from an element to the wanted part of it, by member names and array indices.

    HDF5 converts the values to `dtype`, if it is given.
    """
    dataset = with_values(dataset, description)
    read: Callable[[Any], Any] = dataset.__getitem__
    if dtype is not None:
        read = dataset.astype(dtype).__getitem__
    elif description.as_stored:
        read = functools.partial(_stored_bytes, dataset, description.dtype)
    elif path and isinstance(path[0], str):
        read, path = dataset.fields(path[0]).__getitem__, path[1:]
    every = [slice(None)] * len(axes)
    with naming_errors(description):
        for box in boxes_for(description, axes):
            values = read(tuple(side.key for side in box))
            for step in path:
                values = values[step if isinstance(step, str) else (*every, step)]
            for k, side in enumerate(box):
                values = values[(*every[:k], side.take)]
            targets = [side.places for side in box]
            if sum(not isinstance(target, slice) for target in targets) > 1:
                targets = list(np.ix_(*map(_as_list, targets, out.shape)))
            out[tuple(targets)] = values


def _as_list(places: slice | Integers, length: int) -> Integers:
    return np.arange(*places.indices(length)) if isinstance(places, slice) else places


def _stored_bytes(dataset: h5py.Dataset, dtype: np.dtype[Any], key: Any) -> NDArray[Any]:
    """`dataset[key]` for a type that h5py cannot express, such as HDF5's time."""
    selection = select(dataset.shape, key)
    values = np.zeros(selection.mshape, dtype)
    space = h5s.create_simple(selection.mshape)
    dataset.id.read(space, selection.id, values, dataset.id.get_type())
    return values
