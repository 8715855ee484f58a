"""Choosing the chunks and filters of a new dataset."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from h5py import h5z

from h5fast import _core
from h5fast._hdf5.raw import has_pointers
from h5fast._model.description import Filter, Layout, Shape
from h5fast._model.grid import box_at, grown, sample_chunks
from h5fast.tools._checksums import CHECKING_FILTERS, DEFLATE, FLETCHER32
from h5fast.tools._repack.gaps import has_gaps
from h5fast.tools._repack.plan import PlannedDataset
from h5fast.tools._repack.reader import StoredBytesReader

COMPRESSORS: dict[str, list[Filter]] = {
    "gzip": [(DEFLATE, (4,))],
    "zstd": [(32015, (3,))],
    "lz4": [(32004, (0,))],
    "none": [],
}
_TRIAL_BYTES = 256 * 2**10
_CLOSE = 1.04


class RepackOptions(NamedTuple):
    chunks: str | Shape
    compression: str
    threads: int


def layout_for(planned: PlannedDataset, options: RepackOptions) -> Layout:
    chunks = _chunks(planned, options)
    if chunks is None:
        return Layout("contiguous")
    if (size := math.prod(chunks) * planned.datatype.get_size()) > _core.MOST_CHUNK_BYTES // 2:
        raise ValueError(
            f"chunks of {chunks} would be too large for {planned.description.name!r}: {size} bytes"
        )
    filters = list(COMPRESSORS[options.compression])
    if has_pointers(planned.datatype):
        # HDF5 itself writes these, and it has no other compressor built in.
        filters = filters and list(COMPRESSORS["gzip"])
    elif filters:
        filters = _by_trial(planned, chunks, filters[0])
    had = planned.old_filters
    is_checked = any(number in CHECKING_FILTERS for number, _ in filters)
    if FLETCHER32 in had or (not is_checked and had.intersection(CHECKING_FILTERS)):
        filters.append((FLETCHER32, ()))
    return Layout("chunked", chunks, tuple(filters))


def _chunks(planned: PlannedDataset, options: RepackOptions) -> Shape | None:
    shape, own, wanted = planned.shape, planned.description.layout.chunks, options.chunks
    if own and (0 in shape or planned.needs_its_chunks):
        return own
    can_grow = planned.limits != shape
    if 0 in shape and not can_grow:
        return None
    needs_chunks = can_grow or (planned.is_written and has_gaps(planned))
    if not isinstance(wanted, str) and len(wanted) == len(shape):
        sides = wanted
    elif wanted != "sample" and own:
        sides = own
    elif wanted != "sample" and options.compression == "none" and not needs_chunks:
        return None
    else:
        return sample_chunks(tuple(length or 1 for length in shape), planned.datatype.get_size())
    limits = planned.limits
    return tuple(min(side, limit or side) for side, limit in zip(sides, limits, strict=True))


def _by_trial(planned: PlannedDataset, chunks: Shape, compressor: Filter) -> list[Filter]:
    """The first pipeline that comes close to the smallest, on a box from the middle.

    Shuffling helps smooth numbers and harms sparse ones. On noisy numbers, deflate's fastest level
    does nearly as well as its usual one.
    """
    shape, size = planned.shape, planned.datatype.get_size()
    shuffle: list[Filter] = [(h5z.FILTER_SHUFFLE, (size,))] if size > 1 else []
    if planned.nbytes < _TRIAL_BYTES or not planned.is_written:
        return [*shuffle, compressor]
    sides = grown((1,) * len(shape), tuple(map(min, chunks, shape)), _TRIAL_BYTES // size)
    corner = [(length - side) // 2 for length, side in zip(shape, sides, strict=True)]
    with contextlib.closing(StoredBytesReader(planned, 1)) as reader:
        trial = reader.read(box_at(corner, sides, shape)).view(np.uint8).reshape(1, -1)
    levels = [(DEFLATE, (1,)), compressor] if compressor[0] == DEFLATE else [compressor]
    pipelines: list[list[Filter]] = [[*first, level] for level in levels for first in (shuffle, [])]
    sizes = [len(_core.encode(trial, each, 1)[0]) for each in pipelines]
    return next(each for each, n in zip(pipelines, sizes, strict=True) if n <= _CLOSE * min(sizes))


def set_layout(properties: Any, planned: PlannedDataset) -> None:
    if planned.new_layout.chunks:
        properties.set_chunk(planned.new_layout.chunks)
    for number, values in planned.new_layout.filters:
        # Only an optional filter can be named without its plugin, or used on pointers.
        is_required = number == FLETCHER32 and not has_pointers(planned.datatype)
        flags = h5z.FLAG_MANDATORY if is_required else h5z.FLAG_OPTIONAL
        properties.set_filter(number, flags, values)
