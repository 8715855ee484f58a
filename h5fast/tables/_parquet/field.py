"""One Parquet column as numpy rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from h5fast._base.errors import CorruptDataError
from h5fast._base.pickles import picklable
from h5fast._engine.field import Chunking
from h5fast._engine.work import Work
from h5fast._model.rows import divide
from h5fast._model.selection import Integers
from h5fast._storage.urls import Url
from h5fast.tables._fields import digest
from h5fast.tables._parquet.row_groups import RowGroups, rows_of

type Replace = Callable[[NDArray[Any]], object]


@picklable
class ParquetField:
    def __init__(self, groups: RowGroups, name: str) -> None:
        self._groups = groups
        self._name = name
        kind, row_shape = _element(groups.schema.field(name).type)
        self.shape = (int(groups.bounds[-1]), *row_shape)
        self.dtype: np.dtype[Any] = np.dtype(object)
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            if not groups.has_nulls(name):
                self.dtype = np.dtype(kind.to_pandas_dtype())
            elif pa.types.is_integer(kind):
                groups.check_float_conversion(name)
                self.dtype = np.dtype(np.float64)
        elif pa.types.is_floating(kind):
            self.dtype = np.dtype(kind.to_pandas_dtype())
        elif pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
            self.dtype = np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
        else:
            # Any rows can meet in a batch, where stacking would convert integers beside floats.
            groups.check_float_conversion(name, is_float=False)

    def segments(self) -> Integers:
        return self._groups.segments

    def chunking(self) -> Chunking:
        return Chunking(self._groups.bounds, np.diff(self._groups.bounds))

    def fingerprint(self) -> str:
        files = [(shard.identity.size, shard.identity.header_hash) for shard in self._groups.shards]
        return digest(files, self._name, self.shape)

    @property
    def supports_replace(self) -> bool:
        """Remote row groups are excluded, because each is a separate concurrent request."""
        return not (self.dtype.hasobject or isinstance(self._groups.shards[0].identity.path, Url))

    @staticmethod
    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """As `np.empty`, from Arrow's memory pool."""
        return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * dtype.itemsize))

    def gather(
        self,
        work: Work,
        starts: Integers,
        counts: Integers,
        out: NDArray[Any],
        replace: Replace | None = None,
    ) -> None:
        """See `Field.gather`. With `replace`, the rows must be a single run.

        Instead of filling `out`, the work may then pass `replace` the buffer that Arrow decoded
        into, as a writable array like `out` that no cache or other output refers to.
        """
        if self._groups not in work.shared:
            work.shared[self._groups] = _Gathers(self._groups)
            work.defer_threaded(work.shared[self._groups].run)
        work.shared[self._groups].add(self._name, starts, counts, out, replace)


class _Gathers:
    """All that one Work wants of the same shards, so that each row group is read once."""

    def __init__(self, groups: RowGroups) -> None:
        self._groups = groups
        # The columns of a batch share their runs, which are then divided only once.
        self._batches: dict[tuple[int, int], tuple[Integers, Integers, list[Any]]] = {}
        # The row groups that are decoded into one uncached buffer for each column.
        self._span = range(0)
        self._span_key: tuple[int, int] | None = None

    def add(
        self,
        name: str,
        starts: Integers,
        counts: Integers,
        out: NDArray[Any],
        replace: Replace | None,
    ) -> None:
        key = id(starts), id(counts)
        _, _, outs = self._batches.setdefault(key, (starts, counts, []))
        if replace and self._span_key is None:
            self._span_key = key
            self._span = self._groups.find_span(int(starts[0]), int(starts[0] + counts[0]))
        outs.append((name, out, replace if self._span and key == self._span_key else None))

    def run(self, threads: int) -> None:
        copies: dict[int, dict[str, list[Any]]] = {}
        bounds, span = self._groups.bounds.copy(), self._span
        spans = {span.start: span.stop} if span else {}
        if not span and len(self._batches) == 1:
            ((starts, counts, _),) = self._batches.values()
            if len(starts) == 1:
                spans = self._groups.merge_small_groups(starts[0], starts[0] + counts[0])
        for first, stop in spans.items():
            # The first row group gets all rows of the span, and the others get none.
            bounds[first + 1 : stop] = bounds[stop]
        unused = np.diff(bounds)
        for starts, counts, outs in self._batches.values():
            for group, placed in divide(bounds, starts, counts):
                source, target = placed.source(), placed.target()
                unused[group] -= placed.counts.sum()
                for name, out, replace in outs:
                    outputs = copies.setdefault(group, {}).setdefault(name, [])
                    outputs.append((source, out, target, replace))

        def copy(group: int, name: str, column: pa.ChunkedArray) -> None:
            is_handed_over = False  # A column can be requested under two keys.
            for source, out, target, replace in copies[group][name]:
                if replace and not is_handed_over and (view := _view_as(out, column)) is not None:
                    replace(view[source])
                    is_handed_over = True
                else:
                    out[target] = _rows_as(out, column, source)

        partly_used = {group for group in copies if unused[group] > 0}
        self._groups.visit(copies, copy, threads, partly_used, spans, is_retained=bool(span))


def _view_as(like: NDArray[Any], column: pa.ChunkedArray) -> NDArray[Any] | None:
    """Return a writable view of `column` with the dtype and row shape of `like`, if it has one."""
    if column.num_chunks != 1 or like.dtype.kind not in "iuf":
        return None
    array = column.chunk(0) if like.ndim == 1 else _flattened(column.chunk(0))
    if array.null_count or array.type != pa.from_numpy_dtype(like.dtype):
        return None
    values = np.frombuffer(array.buffers()[1], like.dtype, len(array), array.offset * like.itemsize)
    return values.reshape(len(column), *like.shape[1:]) if values.flags.writeable else None


def _rows_as(like: NDArray[Any], column: pa.ChunkedArray, rows: slice | Integers) -> NDArray[Any]:
    if column.num_chunks == 1 and like.ndim == 1 and like.dtype.kind in "iuf":
        chunk = column.chunk(0)
        if not chunk.null_count and not pa.types.is_dictionary(chunk.type):
            return chunk.to_numpy()[rows]  # A view of Arrow's memory, which numpy indexes sooner.
    parts = [_to_numpy(chunk, like) for chunk in rows_of(column, rows).chunks]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _element(kind: pa.DataType) -> tuple[pa.DataType, tuple[int, ...]]:
    """The type of one value, and the shape of a row."""
    if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation in (
        None,
        list(range(len(kind.shape))),
    ):
        return kind.value_type, tuple(kind.shape)
    if pa.types.is_fixed_size_list(kind):
        element, shape = _element(kind.value_type)
        return element, (kind.list_size, *shape)
    return (kind.value_type if pa.types.is_dictionary(kind) else kind), ()


def _to_numpy(array: pa.Array, like: NDArray[Any]) -> NDArray[Any]:
    """Rows that can be assigned to those of `like`."""
    shape = (len(array), *like.shape[1:])
    if like.ndim > 1:
        array = _flattened(array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if like.dtype == object:
        return array.to_pandas().to_numpy(object).reshape(shape)
    if array.null_count and like.dtype.kind in "iub":
        raise CorruptDataError("a Parquet column has nulls, though its footer says it has none")
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _flattened(array: pa.Array) -> pa.Array:
    """The values of nested fixed-size lists. A missing list gives a null for each of its own."""
    while _element(array.type)[1]:
        array = getattr(array, "storage", array)
        if array.null_count:
            blank = pa.scalar([None] * array.type.list_size, array.type)
            array = array.fill_null(blank)
        array = array.flatten()
    return array
