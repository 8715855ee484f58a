"""Which stores can go one below the other, and the blocks that result."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from h5fast.tables._errors import cannot_join
from h5fast.tables._fields import join
from h5fast.tables._hdfstore.columns import Level, ObjectBlock, PandasBlock, StoredFrame, recoded


def check_joinable(frames: Sequence[StoredFrame]) -> None:
    first, *others = frames
    for other in others:
        if difference := _difference(first, other):
            raise ValueError(cannot_join(first.node.identity, other.node.identity, difference))


def join_blocks(blocks: Sequence[PandasBlock]) -> PandasBlock:
    """One column of each file as one. Categories are united."""
    if len(blocks) == 1:
        return blocks[0]
    if any(isinstance(block, ObjectBlock) for block in blocks):
        return JoinedObjects(blocks)
    dtype = blocks[0].dtype
    if not isinstance(dtype, pd.CategoricalDtype):
        return PandasBlock(join([block.field for block in blocks]), dtype)
    each = [block.dtype.categories for block in blocks]
    filled = [categories for categories in each if len(categories)] or each
    united = filled[0].append(filled[1:]).unique()
    fields = [recoded(block.field, own, united) for block, own in zip(blocks, each, strict=True)]
    return PandasBlock(join(fields), pd.CategoricalDtype(united, dtype.ordered))


def join_index(frames: Sequence[StoredFrame]) -> list[Level]:
    """As `pandas.concat` does, keep a name or a frequency only if every file has it."""
    return [
        Level(
            join_blocks([level.block for level in levels]),
            _common([level.name for level in levels]),
            _common([level.freq for level in levels]),
            levels[0].coded,
            all(level.local_freq for level in levels),
        )
        for levels in zip(*(frame.levels for frame in frames), strict=True)
    ]


class JoinedObjects(PandasBlock):
    """One column of several files, of which some pickled it."""

    def __init__(self, blocks: Sequence[PandasBlock]) -> None:
        self._blocks = blocks
        self.field = join([block.field for block in blocks])

    @cached_property
    def dtype(self) -> Any:
        return _common([block.dtype for block in self._blocks]) or np.dtype(object)


def _common(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values[1:]) else None


def _difference(first: StoredFrame, other: StoredFrame) -> str | None:
    if (first.series is None) != (other.series is None):
        return "one holds a Series and the other a DataFrame"
    if not first.labels.equals(other.labels):
        if odd := first.labels.symmetric_difference(other.labels, sort=False).tolist():
            return f"only one of them has the columns {odd}"
        if not (first.labels.is_unique and other.labels.is_unique):
            return "their repeated column labels differ"
    columns = zip(first.labels, first.columns, other.columns_in_order(first.labels), strict=True)
    for label, (block, _), (other_block, _) in columns:
        if types := _other_types(block, other_block):
            return f"the column {label!r} {types}"
    if [level.coded for level in first.levels] != [level.coded for level in other.levels]:
        return "their indexes differ in the number of levels, or in how those are stored"
    for level, other_level in zip(first.levels, other.levels, strict=True):
        if types := _other_types(level.block, other_level.block):
            return f"the index {types}"
    return None


def _other_types(first: PandasBlock, other: PandasBlock) -> str | None:
    both = (first, other)
    pickled = any(isinstance(block, ObjectBlock) for block in both)
    if pickled and first.field.dtype == other.field.dtype:
        return None
    dtypes = [each.field.dtype if isinstance(each, ObjectBlock) else each.dtype for each in both]
    if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
        if dtypes[0].ordered or dtypes[1].ordered:
            return None if dtypes[0] == dtypes[1] else "has categories in different orders"
        dtypes = [dtype.categories.dtype for dtype in dtypes if len(dtype.categories)]
    if len(dtypes) < 2 or dtypes[0] == dtypes[1]:
        return None
    return f"is {dtypes[0]} in the first and {dtypes[1]} in the second"
