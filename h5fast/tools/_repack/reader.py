"""Reading the parts of a planned dataset as one array of stored bytes."""

import dataclasses
import math
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import NotNativeError
from h5fast._base.lru import Lru
from h5fast._engine.work import Request, Work
from h5fast._hdf5 import raw
from h5fast._hdf5.fallback import naming_errors
from h5fast._hdf5.files import reopened
from h5fast._model.description import Description, Shape
from h5fast._model.grid import BOX_BYTES, Box, box_at, box_axes, box_shape, corners_of, grown
from h5fast._model.index import index_of
from h5fast._model.rows import divide_range
from h5fast._stores import WHOLE, Store, store_for
from h5fast.tools._progress import Show
from h5fast.tools._repack.gaps import written_cells
from h5fast.tools._repack.plan import PlannedDataset

_MOST_BOX_BYTES = 2 * BOX_BYTES
_MOST_CHUNKS_A_BOX = 2**16
_MOST_POINTER_ROWS = 4096


class StoredBytesReader:
    """For types without pointers. It gives them as opaque elements."""

    def __init__(self, planned: PlannedDataset, threads: int) -> None:
        self._datatype, self._threads = planned.datatype, threads
        self.dtype = np.dtype(f"V{planned.datatype.get_size()}")
        self._parts = [part.description for part in planned.parts]
        opaque_parts = [dataclasses.replace(each, dtype=self.dtype) for each in self._parts]
        self._index = index_of(opaque_parts)
        self._memory = np.empty(0, self.dtype)
        self._virtual: Lru[Store] = Lru(1)

    def close(self) -> None:
        self._index.open_files.close()

    def read(self, box: Box) -> NDArray[Any]:
        """The result lasts until the next read: fresh memory would cost as much as decoding."""
        shape, work, is_native = box_shape(box), Work(), True
        if len(self._memory) < math.prod(shape):
            self._memory = np.empty(math.prod(shape), self.dtype)
        out = self._memory[: math.prod(shape)].reshape(shape)
        work.add(Request(self._index.core, box_axes(box), out))
        try:
            work.run(self._threads)
        except NotNativeError:
            is_native = False
        # The job leaves out the parts that are virtual, or that only HDF5 can read.
        for number, rows, places in divide_range(self._index.bounds, box_axes(box)[0]):
            description, inside = self._parts[number], (slice(rows.start, rows.stop), *box[1:])
            if description.layout.reason or not is_native:
                self._read_with_hdf5(description, inside, out[places])
            elif description.layout.kind == "virtual":
                self._read_virtual(number, inside, out[places])
        return out

    def _read_with_hdf5(self, description: Description, box: Box, out: NDArray[Any]) -> None:
        # `reopened` loads plugins only for what is left to h5py.
        with (
            reopened(description.left_to_h5py("a repack reads it through HDF5")) as dataset,
            naming_errors(description),
            raw.stored_values(dataset.id, self._datatype, box) as values,
        ):
            out[...] = values.view(self.dtype)[..., 0]

    def _read_virtual(self, number: int, box: Box, out: NDArray[Any]) -> None:
        store, work = self._virtual.get(number) or store_for(self._parts[number]), Work()
        self._virtual.put(number, store)
        values = np.ndarray(out.shape, store.dtype, out.view(np.uint8).data)
        store.plan(work, box_axes(box), values, WHOLE)
        work.run(self._threads)


def boxes_to_copy(planned: PlannedDataset, chunks: Shape | None) -> list[Box]:
    """Boxes of whole new chunks, which as far as memory allows hold whole old ones too."""
    shape, size = planned.shape, planned.datatype.get_size()
    new = tuple(map(min, chunks or (1,) * len(shape), shape))
    old = map(min, planned.description.layout.chunks or new, shape)
    factors = [-(-theirs // ours) for theirs, ours in zip(old, new, strict=True)]
    while math.prod(factors) * math.prod(new) * size > _MOST_BOX_BYTES and max(factors) > 1:
        longest = factors.index(max(factors))
        factors[longest] = -(-factors[longest] // 2)
    unit = [factor * side for factor, side in zip(factors, new, strict=True)]
    most = min(BOX_BYTES // size, _MOST_CHUNKS_A_BOX * math.prod(chunks or shape))
    sides = grown(unit, shape, most)
    corners = corners_of(written_cells(planned, sides), shape, sides)
    return [box_at(corner, sides, shape) for corner in corners.tolist()]


def pointer_boxes(
    planned: PlannedDataset, show: Show
) -> Generator[tuple[int, Any, Any, raw.Raw, Box]]:
    """For each written box: its source, its dataset and type, its values, and its place. Close it.

    Values can have any size, so boxes start small and grow while they stay small.
    """
    step = 1
    for source, description, top, written in planned.parts:
        with reopened(description) as dataset, naming_errors(description):
            kind = dataset.id.get_type()
            for (at, *starts), (end, *stops) in map(np.ndarray.tolist, written):
                rest = list(map(slice, starts, stops))
                while at < end:
                    stop = min(at + step, end)
                    with raw.stored_values(dataset.id, kind, (slice(at, stop), *rest)) as values:
                        size = raw.held_bytes(kind, values)
                        yield source, dataset.id, kind, values, (slice(top + at, top + stop), *rest)
                    show((top + stop) / planned.rows)
                    fitting = (stop - at) * BOX_BYTES // 4 // size
                    at, step = stop, max(min(fitting, 4 * step, _MOST_POINTER_ROWS), 1)
