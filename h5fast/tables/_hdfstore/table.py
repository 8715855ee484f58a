"""The `table` format: one array of packed records, whose members are blocks of columns."""

from typing import Any

import pandas as pd

from h5fast.tables._hdfstore import columns as _columns
from h5fast.tables._hdfstore.columns import Level, PandasBlock, StoredFrame
from h5fast.tables._hdfstore.labels import whole_index
from h5fast.tables._hdfstore.nodes import Node

_SERIES = ("appendable_series", "appendable_multiseries")
_FRAMES = ("appendable_frame", "appendable_multiframe")


def bare_table(node: Node) -> StoredFrame:
    """A table that pandas did not write: each member is a column, and the rows are numbered."""
    table = node.children.get("table", node)
    names = [name for name in table.members if name]
    columns = []
    for name in names:
        stored = table.stored.member(name)
        if stored.dtype.kind == "S":
            block = _columns.string_block(stored, table, "nan")
        else:
            block = _columns.plain_block(stored, table.members[name])
        if block.width != 1:
            raise ValueError(f"the column {name!r} holds arrays; read it with h5fast.read")
        columns.append((block, 0))
    return StoredFrame(node, table.stored.shape[0], pd.Index(names), columns, [])


def pandas_table(group: Node) -> StoredFrame:
    table_type = group.get("table_type")
    if table_type == "generic_table":
        return bare_table(group)
    if table_type not in _SERIES + _FRAMES:
        raise ValueError(f"it is a table of the unknown type {table_type!r:.60}")
    table = _TableMetadata(group)
    [(axis, index_member)] = group.get("index_cols")
    labels, columns = table.columns()
    if table.levels:
        positions = [labels.tolist().index(name) for name in table.levels]
        index = []
        for name, position in zip(table.levels, positions, strict=True):
            block, place = columns[position]
            # pandas gives a Series back with the names that it made up for saving.
            unnamed = table_type in _FRAMES and _is_made_up(name)
            index.append(Level(block.column(place), None if unnamed else name))
        labels = labels.delete(positions)
        columns = [column for i, column in enumerate(columns) if i not in positions]
    else:
        index = [table.index(index_member)]
    length = table.node.stored.shape[0]
    if table_type in _FRAMES:
        return StoredFrame(group, length, labels, columns, index, transposed=axis == 1)
    [name] = labels
    return StoredFrame(group, length, labels, columns, index, (None if name == "values" else name,))


def _is_made_up(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("level_") and name[6:].isdigit()


class _TableMetadata:
    """Reads the description of each member from the attributes of the group and its table."""

    def __init__(self, group: Node) -> None:
        self.group = group
        self.node = group.child("table")
        self.info = group.get("info", None) or {}
        levels = group.get("levels", None)
        self.levels = levels if isinstance(levels, list) else []

    def columns(self) -> tuple[pd.Index, list[tuple[PandasBlock, int]]]:
        """The labels and the columns, in the order of the frame that was saved."""
        [(axis, order)] = self.group.get("non_index_axes")
        description = self.info.get(axis, {})
        make = pd.MultiIndex.from_tuples if description.get("type") == "MultiIndex" else pd.Index
        each, columns = [], []
        members = self.group.get("values_cols")
        if len(set(members)) != len(members):
            raise ValueError("a block of columns is listed twice")
        for member in members:
            block, items = self._block(member), list(self.node.get(f"{member}_kind"))
            if block.width != len(items):
                raise ValueError(f"{member!r} has {block.width} columns for {len(items)} labels")
            each.append(make(items))
            columns += [(block, place) for place in range(len(items))]
        labels = each[0].append(each[1:])
        if description.get("names") is not None:
            labels = labels.set_names(description["names"])
        wanted = make(list(order))
        if len(wanted) != len(labels):
            raise ValueError(f"it has {len(wanted)} labels for {len(labels)} columns")
        if wanted.equals(labels):
            return labels, columns
        positions = labels.get_indexer_for(wanted.unique())
        if sorted(positions) != list(range(len(labels))):
            raise ValueError("its list of columns does not match those that are stored")
        return labels[positions], [columns[position] for position in positions]

    def index(self, member: str) -> Level:
        stored, description = self._stored(member), self.info.get(member, {})
        kind = self.node.get(f"{member}_kind")
        name, freq = description.get("index_name"), description.get("freq")
        if self.node.get(f"{member}_meta", None) == "category":
            return Level(self._categorical(member), name)
        if kind == "string":
            missing = self.node.get(f"{member}_nan_rep", "nan") or None
            return Level(_columns.string_block(stored, self.group, missing), name)
        # pandas leaves the dates of a table's index as ordinals.
        if kind != "date" and (block := _columns.typed_block(stored, kind, description.get("tz"))):
            return Level(block, name, pd.tseries.frequencies.to_offset(freq))
        if freq is not None:
            return Level(_columns.period_block(stored, freq), name)
        return Level(_columns.plain_block(stored, self.node.members[member]), name)

    def _stored(self, member: str) -> Any:
        if not member or member not in self.node.members:
            raise ValueError(f"its table has no member {member!r:.60}")
        return self.node.stored.member(member)

    def _block(self, member: str) -> PandasBlock:
        stored, meta = self._stored(member), self.node.get(f"{member}_meta", None)
        if meta == "category":
            return self._categorical(member)
        if stored.dtype.kind == "S":
            # Only a data column, which is a member by itself, comes back as a nullable string.
            dtype = pd.StringDtype() if meta == "string" and len(stored.shape) == 1 else None
            return _columns.string_block(stored, self.group, self._missing_string(member), dtype)
        type_name = self.node.get(f"{member}_dtype", None) or ""
        block = _columns.typed_block(stored, type_name, self.info.get(member, {}).get("tz"))
        return block or _columns.plain_block(stored, self.node.members[member])

    def _missing_string(self, member: str) -> str | None:
        if self.group.get("data_col_nan_rep", False) or (
            member in self.levels and self.group.get("mi_level_nan_rep", False)
        ):
            return self.node.get(f"{member}_nan_rep", None)
        missing = self.group.get("nan_rep", None)
        return "nan" if missing is None else missing

    def _categorical(self, member: str) -> PandasBlock:
        categories = pd.Index([], dtype="float64")
        if (series := self.group.children.get(f"meta/{member}")) is not None:
            [(block, place)] = pandas_table(series).columns
            categories = whole_index([Level(block.column(place), None)])
        ordered = bool(self.info.get(member, {}).get("ordered"))
        return _columns.category_block(self.group, self._stored(member), categories, ordered)
