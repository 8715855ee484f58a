"""The `fixed` format: one array for each block of columns, and one for each axis."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast.tables._errors import blaming
from h5fast.tables._fields import HeldField
from h5fast.tables._hdfstore import columns as _columns
from h5fast.tables._hdfstore.columns import Level, ObjectBlock, PandasBlock, StoredFrame
from h5fast.tables._hdfstore.labels import MAX_LABELS, whole_index
from h5fast.tables._hdfstore.nodes import Node


def fixed_series(group: Node) -> StoredFrame:
    index = _axis(group, "index")
    name = group.get("name", None)
    labels = pd.Index(["values" if name is None else name], tupleize_cols=False)
    length = index[0].block.field.shape[0]
    block = _block(group.child("values"), length, labels)
    return StoredFrame(group, length, labels, [(block, 0)], index, series=(name,))


def fixed_frame(group: Node) -> StoredFrame:
    if group.get("ndim", 2) != 2:
        raise ValueError(f"it has {group.get('ndim')!r:.20} axes")
    labels = _labels(group, "axis0")
    index = _axis(group, "axis1")
    length = index[0].block.field.shape[0]
    columns: dict[int, tuple[PandasBlock, int]] = {}
    for number in range(group.get("nblocks")):
        items = _labels(group, f"block{number}_items")
        block = _block(group.child(f"block{number}_values"), length, items)
        for place, position in enumerate(labels.get_indexer(items).tolist()):
            if position < 0 or position in columns:
                raise ValueError(f"the column {items[place]!r:.60} is unknown, or stored twice")
            columns[position] = (block, place)
    if len(columns) != len(labels):
        raise ValueError(f"it has {len(labels)} labels for {len(columns)} columns")
    return StoredFrame(group, length, labels, [columns[i] for i in range(len(labels))], index)


def _labels(group: Node, name: str) -> pd.Index:
    levels = _axis(group, name)
    if levels[0].block.field.shape[0] > MAX_LABELS:
        raise ValueError(f"its columns are over the limit of {MAX_LABELS}")
    return whole_index(levels)


def _axis(group: Node, name: str) -> list[Level]:
    variety = group.get(f"{name}_variety")
    if variety == "regular":
        return [_level(group, name)]
    if variety != "multi" or group.get(f"{name}_nlevels") < 1:
        raise ValueError(f"the axis {name!r} is of the unknown variety {variety!r:.60}")
    levels = []
    for number in range(group.get(f"{name}_nlevels")):
        values = whole_index([_level(group, f"{name}_level{number}")])
        codes = _stored(group.child(f"{name}_label{number}"), ())
        block = _columns.category_block(group, codes, values, ordered=False)
        levels.append(Level(block, values.name, coded=True))
    return levels


def _level(group: Node, name: str) -> Level:
    node = group.child(name)
    kind, label = node.get("kind"), node.get("name", None)
    if node.stored is None:
        objects = PickledArray(node, None, "the index, or the list of columns,")
        held = HeldField(node.identity, node.name, objects().shape, object, objects, node.verifier)
        return Level(PandasBlock(held), label)
    stored = _stored(node, ())
    if kind == "category":
        categories = whole_index(_axis(group, f"{name}_categories"))
        ordered = bool(node.get("ordered", False))
        return Level(_columns.category_block(group, stored, categories, ordered), label)
    if kind == "string":
        missing = node.get("nan_rep", "nan") or None
        return Level(_columns.string_block(stored, group, missing), label)
    if block := _columns.typed_block(stored, kind, node.get("tz", None)):
        return Level(block, label, _frequency(node) if kind != "date" else None, local_freq=True)
    if kind == "integer" and node.get("index_class", None) == "period":
        return Level(_columns.period_block(stored, node.get("freq")), label)
    if kind not in ("integer", "float", "bool", "object"):
        raise ValueError(f"{node.name!r} is an index of the unknown kind {kind!r:.60}")
    return Level(_plain(node, stored), label)


def _frequency(node: Node) -> Any:
    freq = node.get("freq", None)
    # pandas.read_hdf gives no frequency for one that was pickled before pandas 1.1.
    if freq is None or str(node.attributes["freq"]).startswith("b'ccopy_reg"):
        return None
    return pd.tseries.frequencies.to_offset(freq)


def _block(node: Node, length: int, labels: pd.Index) -> PandasBlock:
    type_name = node.get("value_type", None) or ""
    if node.stored is None:
        shape = (length, len(labels))
        what = f"the column {labels[0]!r}" if len(labels) == 1 else f"one of {labels.tolist()}"
        load = PickledArray(node, shape, what)
        held = HeldField(node.identity, node.name, shape, object, load, node.verifier)
        if type_name == "str":
            return PandasBlock(held, _columns.string_dtype())
        return PandasBlock(held, pd.StringDtype()) if type_name == "string" else ObjectBlock(held)
    stored = _stored(node, (len(labels),))
    block = _columns.typed_block(stored, type_name, node.get("tz", None))
    block = block or (PandasBlock(stored) if stored.dtype.kind == "S" else _plain(node, stored))
    if block.width != len(labels):
        raise ValueError(f"{node.name!r} has {block.width} columns for {len(labels)} labels")
    return block


def _plain(node: Node, stored: Any) -> PandasBlock:
    is_empty = "shape" in node.attributes
    return PandasBlock(stored) if is_empty else _columns.plain_block(stored, node.members[""])


def _stored(node: Node, row_shape: tuple[int, ...]) -> Any:
    """The raw values of an array, with the rows first."""
    if "shape" in node.attributes:
        # An empty array is stored as one meaningless number.
        if 0 not in node.get("shape"):
            raise ValueError(f"{node.name!r} is marked as empty, but its shape is not")
        type_name = node.get("value_type")
        is_time = type_name.startswith(("datetime", "time", "period"))
        dtype = np.dtype("i8" if is_time else type_name)
        if dtype.kind not in "biufcSO":
            raise ValueError(f"{node.name!r} has the unknown type {type_name!r:.60}")
        values = np.empty((0, *row_shape), dtype)
    elif len(node.stored.shape) == 2 and not node.get("transposed", False):
        values = node.read_contents().T
    else:
        return node.stored
    load = partial(np.asarray, values)
    return HeldField(node.identity, node.name, values.shape, values.dtype, load, node.verifier)


@picklable
class PickledArray:
    """Loads a pickled array when it is first called, and keeps it."""

    def __init__(self, node: Node, shape: tuple[int, int] | None, what: str) -> None:
        self._node = node
        self._shape = shape
        self._what = what
        self._values: NDArray[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledArray, (self._node, self._shape, self._what)

    def __call__(self) -> NDArray[Any]:
        if self._values is None:
            with blaming(f"{self._node.where}: cannot read {self._what}", ValueError):
                loaded = self._node.unpickled(self._node.read_contents().tobytes(), self._what)
                self._values = self._shaped(loaded)
        return self._values

    def _shaped(self, values: Any) -> NDArray[Any]:
        if not isinstance(values, np.ndarray) or not values.ndim:
            raise ValueError("the pickle holds no array")
        if self._shape is None:
            return values.ravel()
        if values.ndim == 1:
            values = values[:, None]
        elif not self._node.get("transposed", False):
            values = values.T
        if values.shape != self._shape:
            raise ValueError(f"its shape is {values.shape}, not {self._shape}")
        return values
