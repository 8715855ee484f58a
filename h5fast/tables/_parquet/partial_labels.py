"""The index of Parquet shards of which only some store one, as `pandas.concat` gives it.

pandas stores no column for an index that is a range, so filtering rows leaves such shards.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from h5fast._base.pickles import picklable
from h5fast._model.rows import Rows, divide
from h5fast._model.selection import Integers, positions_of
from h5fast.tables._errors import check_float_range


@picklable
class PartialIndex:
    def __init__(self, segments: Integers, numbered: dict[int, pd.RangeIndex]) -> None:
        self._segments, self._numbered = segments, numbered
        self._names = list(dict.fromkeys(index.name for index in numbered.values()))

    def read(self, rows: Rows, read_stored: Callable[[Rows], pd.DataFrame]) -> pd.Index:
        labels, is_stored = np.zeros(rows.total, np.int64), np.ones(rows.total, bool)
        for shard, runs in divide(self._segments, rows.starts, rows.counts):
            if (own := self._numbered.get(shard)) is not None:
                target, within = runs.target(), positions_of(runs.starts, runs.counts)
                labels[target], is_stored[target] = own.start + own.step * within, False
        positions = positions_of(rows.starts, rows.counts)
        stored = read_stored(Rows.of_positions(positions[is_stored])).index
        if _with_integers(stored.dtype) is np.float64 and labels.size:
            check_float_range([labels.min(), labels.max()], "the index", "floats in another shard")
        labels = labels.astype(_with_integers(stored.dtype))
        labels[is_stored] = stored.to_numpy(labels.dtype)
        name = stored.name if self._names == [stored.name] else None
        return pd.Index(labels, labels.dtype, name=name, tupleize_cols=False)


def _with_integers(dtype: object) -> type:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iuf" or dtype == np.uint64:
        return object
    return np.float64 if dtype.kind == "f" else np.int64
