"""Reads one key of one or more pandas stores."""

import contextlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.internals import create_dataframe_from_blocks

from h5fast._base.pickles import picklable
from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast._model.rows import Rows
from h5fast._model.selection import positions_of
from h5fast._storage import for_each_file
from h5fast._storage.identity import FileIdentity
from h5fast.tables._errors import DAMAGED_METADATA, RefusedPickleError, blaming
from h5fast.tables._fields import HeldField, join
from h5fast.tables._frame import TableReader
from h5fast.tables._hdfstore.columns import ObjectBlock, PandasBlock, StoredFrame, to_pandas
from h5fast.tables._hdfstore.fixed import fixed_frame, fixed_series
from h5fast.tables._hdfstore.joining import check_joinable, join_blocks, join_index
from h5fast.tables._hdfstore.labels import make_index
from h5fast.tables._hdfstore.nodes import Node, find_key
from h5fast.tables._hdfstore.table import bare_table, pandas_table

_FORMATS = {
    None: bare_table,
    "frame": fixed_frame,
    "series": fixed_series,
    "frame_table": pandas_table,
    "series_table": pandas_table,
}


def open_store(paths: list[str], key: str | None) -> TableReader:
    # Saving an empty frame as a table writes no key, so such a file is an empty shard.
    with for_each_file(lambda path: find_key(path, key), paths, paths[0]) as each:
        found = list(each)
    frames = [interpret_node(node) for node in found if isinstance(node, Node)]
    if not frames:
        missing = ValueError if key is None else KeyError
        raise missing(f"{paths[0]!r} holds no DataFrame or Series")
    empty_files = [file for file in found if isinstance(file, FileIdentity)]
    empty_files += [frame.node.identity for frame in frames if not frame.length]
    frames = [frame for frame in frames if frame.length] or frames[:1]
    if not any(frame.transposed for frame in frames):
        return HdfReader(frames, empty_files)
    if len(frames) > 1:
        raise ValueError(f"{paths[0]!r} cannot join others: a table was saved with axes=[1]")
    return TransposedReader(frames[0], empty_files)


def interpret_node(node: Node) -> StoredFrame:
    what = f"{node.where}: {DAMAGED_METADATA}" if "pandas_type" in node.attributes else node.where
    with blaming(what, but=OSError):
        pandas_type = node.get("pandas_type", None)
        if pandas_type not in _FORMATS:
            raise ValueError(f"it is a {pandas_type!r:.60}, not a DataFrame or a Series")
        frame = _FORMATS[pandas_type](node)
        hash((frame.series, *(level.name for level in frame.levels), *frame.labels))
        shapes = [level.block.field.shape for level in frame.levels]
        shapes += [block.field.shape[:1] for block, _ in frame.columns]
        if any(shape != (frame.length,) for shape in shapes):
            raise ValueError("its index and its columns differ in length")
        _record_metadata(frame)
        return frame


def _record_metadata(frame: StoredFrame) -> None:
    verifier = frame.node.verifier
    assert verifier
    blocks = dict.fromkeys(block for block, _ in frame.columns)
    sources = {block: block.field.fingerprint() for block in blocks}
    # Asking an `ObjectBlock` for its dtype would load it.
    dtypes = [
        vars(block).get("dtype") for block in (*blocks, *(each.block for each in frame.levels))
    ]
    categories = [dtype.categories for dtype in dtypes if isinstance(dtype, pd.CategoricalDtype)]
    verifier.indexes = [frame.labels, *categories]
    columns = [(sources[block], position) for block, position in frame.columns]
    verifier.metadata = frame.node.list_metadata(), columns


def is_empty_store(path: str, key: str | None) -> bool:
    node = find_key(path, key)
    return not isinstance(node, Node) or not interpret_node(node).length


@picklable
class PlacedBlock(NamedTuple):
    """What one gather reads, and the positions of its columns in the result."""

    block: PandasBlock
    positions: NDArray[np.intp]


@picklable
class HdfReader(TableReader):
    """Stores join only if they agree in all their columns, so nothing is left for `check`."""

    def __init__(self, frames: Sequence[StoredFrame], empty_files: Sequence[FileIdentity]) -> None:
        check_joinable(frames)
        self.empty_files = empty_files
        self._index = join_index(frames)
        self._series = frames[0].series
        self.length = sum(frame.length for frame in frames)
        self.labels = frames[0].labels
        self.index_names = [level.name for level in self._index]
        # For each column, its block and its place there in each file.
        each = [frame.columns_in_order(self.labels) for frame in frames]
        self._columns = list(zip(*each, strict=True))

    def narrow(self, positions: list[int]) -> None:
        self.labels = self.labels[positions]
        self._columns = [self._columns[position] for position in positions]

    def dtypes(self) -> list[Any]:
        dtypes = np.full(len(self.labels), np.dtype(object), object)
        for block, positions in self._blocks:
            # The other columns stay readable, so one that is refused is no error yet.
            with contextlib.suppress(RefusedPickleError):
                dtypes[positions] = [block.dtype] * len(positions)
        return dtypes.tolist()

    def read(self, rows: Rows, threads: int) -> pd.DataFrame | pd.Series:
        work = Work()
        labels = [_gather(work, level.block.field, rows) for level in self._index]
        values = [_gather(work, block.field, rows) for block, _ in self._blocks]
        work.run(threads)
        if self._index:
            index = make_index(self._index, labels, None if rows.span is None else rows.span.step)
        else:
            index = rows.take(pd.RangeIndex(self.length))
        blocks = list(map(_frame_block, values, self._blocks))
        frame = create_dataframe_from_blocks(blocks, index, self.labels.view())
        if self._series is None or not blocks:
            return frame
        series = frame.iloc[:, 0]
        series.name = self._series[0]
        return series

    def field(self, position: int) -> Field:
        return self._column(position).as_samples(self.labels[position])

    def _column(self, position: int) -> PandasBlock:
        return join_blocks([block.column(place) for block, place in self._columns[position]])

    @cached_property
    def _blocks(self) -> list[PlacedBlock]:
        """Whole blocks where all their columns are wanted and every file agrees, else columns."""
        together: dict[tuple[PandasBlock, ...], list[tuple[tuple[int, ...], int]]] = {}
        for position, column in enumerate(self._columns):
            blocks, places = zip(*column, strict=True)
            together.setdefault(blocks, []).append((places, position))
        placed = []
        for blocks, members in together.items():
            members.sort()
            positions = np.array([position for _, position in members], np.intp)
            in_step = all(set(places) == {place} for place, (places, _) in enumerate(members))
            if in_step and all(_is_numpy_block(block, len(members)) for block in blocks):
                joined = PandasBlock(join([block.field for block in blocks]))
                placed.append(PlacedBlock(joined, positions))
            else:
                placed += [PlacedBlock(self._column(one.item()), one) for one in positions[:, None]]
        return placed


@picklable
class TransposedReader(TableReader):
    """A table saved with `axes=[1]`. Its records are columns, so any row needs them all."""

    def __init__(self, stored: StoredFrame, empty_files: Sequence[FileIdentity]) -> None:
        self.empty_files = empty_files
        self._node = stored.node
        stored.node.child("table").read_contents()  # records its checksum
        self._frame = HdfReader([stored], ()).read(Rows.of_range(range(stored.length)), 1).T
        self.length = len(self._frame)
        self.index_names = list(self._frame.index.names)
        self.labels = self._frame.columns

    def narrow(self, positions: list[int]) -> None:
        self._frame = self._frame.iloc[:, positions]
        self.labels = self._frame.columns

    def dtypes(self) -> list[Any]:
        return self._frame.dtypes.tolist()

    def read(self, rows: Rows, threads: int) -> pd.DataFrame:
        self._node.identity.check()
        if self._node.verifier:
            self._node.verifier.check()
        return self._frame.take(positions_of(rows.starts, rows.counts))

    def field(self, position: int) -> Field:
        values = self._frame.iloc[:, position].to_numpy()
        name = f"{self._node.name}/{self.labels[position]}"
        load = partial(np.asarray, values)
        node = self._node
        return HeldField(node.identity, name, values.shape, values.dtype, load, node.verifier)


def _is_numpy_block(block: PandasBlock, width: int) -> bool:
    is_plain = not isinstance(block, ObjectBlock) and block.field.shape[1:] == (width,)
    return is_plain and isinstance(block.dtype, np.dtype)


def _gather(work: Work, field: Field, rows: Rows) -> NDArray[Any]:
    out = np.empty((rows.total, *field.shape[1:]), field.dtype)
    if rows.total:
        field.gather(work, rows.starts, rows.counts, out)
    return out


def _frame_block(values: NDArray[Any], placed: PlacedBlock) -> tuple[Any, NDArray[np.intp]]:
    """The values as a DataFrame holds them, so that it copies nothing and guesses no type."""
    array = to_pandas(values, placed.block.dtype)
    # pandas keeps numpy values and times with the columns first, and other types flat.
    if isinstance(array, np.ndarray | pd.arrays.DatetimeArray | pd.arrays.PeriodArray):
        array = array.T if array.ndim == 2 else array[None]
    return array, placed.positions
