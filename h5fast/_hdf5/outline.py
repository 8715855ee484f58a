"""What the look-up of a dataset tells, and the short cut from there to a `Description`.

The short cut takes only scalars, and plain numbers that are all written, contiguously or in a few
chunks. Tests hold it to what `describe` says.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d

from h5fast import _core
from h5fast._base.errors import NotNativeError
from h5fast._hdf5.chunks import reports_true_addresses
from h5fast._hdf5.filters import require_native
from h5fast._hdf5.numbers import NumberType, standard_types
from h5fast._model.description import CHUNK, Description, Filter, Fixup, Layout, Shape
from h5fast._storage.identity import FileIdentity

# Without storage in its file, a dataset reports the last byte of the user block as its offset.
_LEAST_USER_BLOCK = 512
IS_SCALAR = "it is a scalar"
_SCALAR = Layout("contiguous", None, (), reason=IS_SCALAR)


class Outline(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    number: NumberType | None
    offset: int
    stored_bytes: int
    few_chunks: tuple[Shape, tuple[Filter, ...], bytes] | None


def outline_of(dataset: h5d.DatasetID, facts: tuple[Any, ...]) -> Outline:
    """`facts` are those of csrc/python/look_up.h."""
    number = standard_types().get(facts[1])
    return Outline._make((facts[0], number.dtype if number else dataset.dtype, number, *facts[2:]))


def plain_description(file: FileIdentity, name: str, outline: Outline) -> Description | None:
    """The file is neither repacked nor being written."""
    shape, dtype, number, offset, stored_bytes, few_chunks = outline
    is_in_file = 0 < offset < 2**62 and (offset + 1) % _LEAST_USER_BLOCK != 0
    if shape == () and is_in_file:
        return Description(file, name, file, shape, dtype, _SCALAR)
    if not (number and shape):
        return None
    if few_chunks and reports_true_addresses():
        sides, filters, entries = few_chunks
        table = np.frombuffer(entries, CHUNK)
        layout = _layout(sides, filters, number.fixups)
        fits = math.prod(sides) * dtype.itemsize <= _core.MOST_CHUNK_BYTES
    else:
        table, layout = None, _layout(None, (), number.fixups)
        fits = is_in_file and 0 < math.prod(shape) * dtype.itemsize <= stored_bytes < 2**62
    if not (fits and layout):
        return None
    return Description(file, name, file, shape, dtype, layout, offset, table)


@functools.lru_cache(256)
def _layout(
    sides: Shape | None, filters: tuple[Filter, ...], fixups: tuple[Fixup, ...]
) -> Layout | None:
    try:
        require_native(filters)
    except NotNativeError:
        return None
    return Layout("chunked" if sides else "contiguous", sides, filters, fixups=fixups)
