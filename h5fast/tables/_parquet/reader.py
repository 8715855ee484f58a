"""Reads rows of Parquet shards as a DataFrame."""

import copy
import json
import operator
from collections.abc import Mapping, Set
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from h5fast._base.pickles import picklable
from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast._model.rows import Rows, divide
from h5fast._model.selection import positions_of
from h5fast.tables._frame import TableReader
from h5fast.tables._parquet.arrow_types import is_number
from h5fast.tables._parquet.field import ParquetField
from h5fast.tables._parquet.footers import read_footers
from h5fast.tables._parquet.partial_labels import PartialIndex
from h5fast.tables._parquet.row_groups import RowGroups, check_nested_integers, rows_of
from h5fast.tables._parquet.schema import JoinedSchema, range_index


@picklable
class ParquetReader(TableReader):
    # Older pickles lack these.
    _unreadable: Mapping[str, str] = {}
    _widened: Set[str] = frozenset()
    _arrow_backed: Set[str] = frozenset()
    _partial_index: PartialIndex | None = None

    def __init__(self, paths: list[str]) -> None:
        found = read_footers(paths)
        self.empty_files = [shard.identity for shard in found if not any(shard.group_rows())]
        # An empty shard's types are often guesses.
        shards = [shard for shard in found if any(shard.group_rows())] or found[:1]
        joined = JoinedSchema(shards)
        schema, self._stored_index = joined.schema, joined.stored_index
        self._unreadable, self._widened = joined.unreadable, frozenset(joined.widened)
        self._arrow_backed = joined.arrow_backed
        self._groups = RowGroups(shards, schema)
        self.length = int(self._groups.bounds[-1])
        self._range = range_index(shards[0], self.length)
        with shards[0].reading_metadata():
            empty = _without_rows(schema).to_pandas(use_threads=False)
            attrs = json.loads((schema.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
            self._attrs = dict(attrs or empty.attrs)
            self._names = [name for name in schema.names if name not in self._stored_index]
            self._dtypes = dict(zip(self._names, empty.dtypes, strict=True))
            if joined.numbered:
                self._partial_index = PartialIndex(self._groups.segments, joined.numbered)
        self.labels = empty.columns
        self.index_names = list(empty.index.names) if self._stored_index else [self._range.name]

    def check(self) -> None:
        for name in self._names + self._stored_index:
            self._check(name)

    def narrow(self, positions: list[int]) -> None:
        self.labels = self.labels[positions]
        self._names = [self._names[position] for position in positions]

    def dtypes(self) -> list[Any]:
        return self.read(Rows.of_range(range(0)), 1).dtypes.tolist()

    def field(self, position: int) -> Field:
        self._check(self._names[position])
        return ParquetField(self._groups, self._names[position])

    def read(self, rows: Rows, threads: int) -> pd.DataFrame:
        work, parts = Work(), []
        for dtype, fields in self._numbers.items():
            block = np.empty((len(fields), rows.total), dtype)
            for field, out in zip(fields.values(), block, strict=True):
                field.gather(work, rows.starts, rows.counts, out)
            parts.append(pd.DataFrame(block.T, columns=list(fields), copy=False))
        work.run(threads)
        others = [self._names[position] for position in self._others]
        if self._partial_index is None:
            converted = self._converted(others, self._stored_index, rows, threads)
            index = converted.index if self._stored_index else rows.take(self._range)
        else:
            converted = self._converted(others, [], rows, threads)
            read_stored = partial(self._converted, [], self._stored_index, threads=threads)
            index = self._partial_index.read(rows, read_stored)
        if self._others or not parts:
            converted.index, converted.columns = pd.RangeIndex(rows.total), self._others
            parts.append(converted)
        frame = parts[0] if len(parts) == 1 else pd.concat(parts, axis=1).sort_index(axis=1)
        frame.index, frame.columns = index, self.labels.view()
        frame.attrs = copy.deepcopy(self._attrs)
        return frame

    def _check(self, name: str) -> None:
        if name in self._unreadable:
            raise ValueError(self._unreadable[name])
        if name in self._widened:
            self._groups.check_fit(name)
            self._widened -= {name}

    @cached_property
    def _numbers(self) -> dict[np.dtype[Any], dict[int, ParquetField]]:
        """The plain numbers, by type and position. They go straight into the frame's memory."""
        numbers: dict[np.dtype[Any], dict[int, ParquetField]] = {}
        for position, name in enumerate(self._names):
            kind = self._groups.schema.field(name).type
            is_plain = is_number(kind) and isinstance(self._dtypes[name], np.dtype)
            if is_plain and (pa.types.is_floating(kind) or self._groups.counts_nulls(name)):
                field = ParquetField(self._groups, name)
                numbers.setdefault(field.dtype, {})[position] = field
        return numbers

    @cached_property
    def _others(self) -> list[int]:
        return sorted(set(range(len(self._names))).difference(*self._numbers.values()))

    def _converted(
        self, names: list[str], levels: list[str], rows: Rows, threads: int
    ) -> pd.DataFrame:
        """Columns and the levels of a stored index, as pyarrow gives them to pandas."""
        if not names and not levels:
            return pd.DataFrame(index=range(rows.total))
        table = self._table(names + levels, rows, threads)
        kept = {i: table[name] for i, name in enumerate(names) if name in self._arrow_backed}
        for position in kept:
            table = table.set_column(position, names[position], pa.nulls(rows.total, pa.int8()))
        frame = table.to_pandas(use_threads=threads > 1)
        for position, column in kept.items():
            frame.isetitem(position, pd.arrays.ArrowExtensionArray(column))
        if rows.span != range(self.length):
            self._widen(frame, names, levels)
        self._check_rounding(table, frame)
        return frame

    def _check_rounding(self, table: pa.Table, frame: pd.DataFrame) -> None:
        """Raise if `frame`, whose columns and then index levels are `table`, rounds an integer."""
        column_count = len(frame.columns)
        for position, field in enumerate(table.schema):
            is_integer = pa.types.is_integer(field.type)
            if is_integer and field.type.bit_width < 64:
                continue
            if is_integer or getattr(field.type, "storage_type", field.type).num_fields:
                if position < column_count:
                    dtype = frame.iloc[:, position].dtype
                else:
                    dtype = frame.index.get_level_values(position - column_count).dtype
                if is_integer and dtype.kind == "f":
                    self._groups.check_float_conversion(field.name)
                elif not is_integer and dtype == np.dtype(object):
                    check_nested_integers(field.name, table[position])

    def _table(self, names: list[str], rows: Rows, threads: int) -> pa.Table:
        groups = self._groups
        runs_of = dict(divide(groups.bounds, rows.starts, rows.counts))
        sizes = np.diff(groups.bounds)
        partly = {group for group, runs in runs_of.items() if runs.counts.sum() < sizes[group]}
        sources = {group: runs.source() for group, runs in runs_of.items()}

        def cut(group: int, _: str, column: pa.ChunkedArray) -> list[pa.Array]:
            return rows_of(column, sources[group]).chunks

        cuts = groups.visit(dict.fromkeys(runs_of, names), cut, threads, keep=partly)
        order = None
        places = np.concatenate([runs.places for runs in runs_of.values()] or [rows.starts])
        if (np.diff(places) < 0).any():
            counts = np.concatenate([runs.counts for runs in runs_of.values()])
            order = np.empty(rows.total, np.int64)
            order[positions_of(places, counts)] = np.arange(rows.total)
        fields, columns = [], []
        for name in names:
            field = groups.schema.field(name)
            chunks = [chunk for group in runs_of for chunk in cuts[group, name]]
            if pa.types.is_dictionary(field.type):
                chunks = _with_dictionary(chunks, groups.dictionary(name), field.type.ordered)
                field = field.with_type(chunks[0].type)
            column = pa.chunked_array(chunks or [pa.nulls(0, field.type)], field.type)
            fields.append(field)
            columns.append(column if order is None else rows_of(column, order))
        return pa.Table.from_arrays(columns, schema=pa.schema(fields, groups.schema.metadata))

    def _widen(self, frame: pd.DataFrame, names: list[str], stored: list[str]) -> None:
        """Widen integers and booleans that have nulls in other rows, as a whole read would."""
        for position, name in enumerate(names):
            if self._widens(name):
                frame.isetitem(position, _widened(frame.iloc[:, position]))
        found = [frame.index.get_level_values(i) for i in range(len(stored))]
        levels = [
            _widened(level) if self._widens(name) else level
            for level, name in zip(found, stored, strict=True)
        ]
        if any(map(operator.is_not, levels, found)):
            frame.index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)

    def _widens(self, name: str) -> bool:
        kind = self._groups.schema.field(name).type
        narrow = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        return narrow and self._groups.has_nulls(name)


def _without_rows(schema: pa.Schema) -> pa.Table:
    """pyarrow aborts the process when it converts some types of a column with no chunk."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _with_dictionary(chunks: list[pa.Array], dictionary: pa.Array, ordered: bool) -> list[pa.Array]:
    """The same values as codes into one dictionary. There is always a chunk to carry it."""
    codes = [pc.index_in(chunk.dictionary, dictionary).take(chunk.indices) for chunk in chunks]
    return [
        pa.DictionaryArray.from_arrays(part, dictionary, ordered=ordered)
        for part in codes or [pa.array([], pa.int32())]
    ]


def _widened(values: Any) -> Any:
    if not isinstance(values.dtype, np.dtype):
        return values
    return values.astype(np.float64 if values.dtype.kind in "iuf" else object)
