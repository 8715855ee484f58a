"""An `Array` as a Dask array, each of whose tasks carries only its own part of the index."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import require
from h5fast._base.old_pickles import old_names
from h5fast._base.pickles import picklable
from h5fast._base.threads import threads_for_dask
from h5fast._engine.work import Work
from h5fast._handles.array import Array
from h5fast._model.description import Shape, native_order
from h5fast._model.grid import grown
from h5fast._stores import Element, Store
from h5fast._stores.base import digest
from h5fast._stores.narrowing import Narrowing
from h5fast._stores.result import unnested
from h5fast._stores.vlen_sizes import bytes_in_memory

__all__ = ["to_dask"]
__getattr__ = old_names(__name__)


def to_dask(array: Array, chunks: Any = "auto") -> Any:
    """See `Array.to_dask`."""
    dask_array = require("dask.array", "dask")
    store, shape = array._store, array.shape
    if shape is None:
        raise ValueError(f"{array.name!r} has a null dataspace, which Dask cannot express")
    dtype, inner = unnested(store.dtype)
    if not shape or 0 in shape:
        values = array[...]
        return dask_array.from_array(values, chunks=values.shape)
    cuts = _cuts(store, _block_shape(store, chunks))
    name = f"h5fast-{digest(store.version(), cuts)}"
    spans = [[range(*pair) for pair in itertools.pairwise(each)] for each in cuts]
    places = list(itertools.product(*(range(len(each)) for each in spans)))
    narrowing, graph = Narrowing(store), {}
    for place, axes in zip(places, itertools.product(*spans), strict=True):
        block = DaskBlock(*narrowing.to(list(axes)), store.dtype, len(places))
        graph[(name, *place, *[0] * len(inner))] = (block,)
    sizes = [tuple(map(len, each)) for each in spans] + [(length,) for length in inner]
    return dask_array.Array(graph, name, tuple(sizes), meta=np.empty((0,) * len(sizes), dtype))


@picklable
@dataclasses.dataclass(frozen=True, eq=False)
class DaskBlock:
    """One task."""

    store: Store
    axes: list[range]
    dtype: np.dtype[Any]
    siblings: int

    def __call__(self) -> NDArray[Any]:
        allocate = np.zeros if self.dtype.base.names else np.empty
        out, work = allocate(tuple(map(len, self.axes)), self.dtype), Work()
        # A block within one part of a join would have that part's byte order.
        element = Element(native_order=self.dtype == native_order(self.dtype))
        try:
            self.store.plan(work, self.axes, out, element)
            work.run(threads_for_dask(self.siblings))
        finally:
            self.store.close()
        return out


def _block_shape(store: Store, chunks: Any) -> Shape:
    shape = store.shape or ()
    unit = store.description.layout.chunks or (1,) * len(shape)
    item_size = bytes_in_memory(store)
    if isinstance(chunks, str) and chunks == "auto":
        limit = require("dask.config", "dask").get("array.chunk-size")
        return grown(unit, shape, require("dask.utils", "dask").parse_bytes(limit) // item_size)
    sizes = require("dask.array.core", "dask").normalize_chunks(
        chunks,
        shape,
        dtype=np.dtype(f"V{item_size}"),
        previous_chunks=store.description.layout.chunks,
    )
    return tuple(
        length if max(each) == length else max(max(each) // side, 1) * side
        for each, side, length in zip(sizes, unit, shape, strict=True)
    )


def _cuts(store: Store, block: Shape) -> list[list[int]]:
    """Where blocks begin on each axis, and then its length."""
    sides = zip(store.shape or (), block, strict=True)
    cuts = [[*range(0, length, side), length] for length, side in sides]
    # The grid of each joined part starts at its own first row.
    cuts[0][:-1] = np.unique(store.chunk_starts(np.array(cuts[0][:-1]))).tolist()
    return cuts
