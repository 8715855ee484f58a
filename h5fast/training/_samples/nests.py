"""Reads the nests that a sample function returned: as single samples, or stacked as a batch.

Both ways add every read to one work, and return a function that gives the result once that work is
done. As from any `Dataset`, the values have native byte order.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import h5py
import numpy as np

from h5fast._base.trees import get_node_kind, rebuild_node
from h5fast._engine.work import Work
from h5fast._handles.lazy import Lazy, lazies_in, plan_into, plan_load
from h5fast._model.description import native_order
from h5fast.training._samples.collate import collate, transpose_nodes
from h5fast.training._samples.memory import Allocate

type Result = Callable[[], Any]


def plan_samples(work: Work, nests: Sequence[Any]) -> Callable[[], list[Any]]:
    """Each nest with its values, in memory of its own. The nests may differ in any way."""
    return plan_load(work, list(nests), in_native_order=True)


def plan_batch(work: Work, nests: Sequence[Any], allocate: Allocate = np.empty) -> Result:
    """What collating the samples would give, but decoded straight into memory from `allocate`."""
    if not nests:
        return list
    first = nests[0]
    if len(set(map(type, nests))) == 1:
        if isinstance(first, Lazy) and (result := _plan_column(work, nests, allocate)):
            return result
        kind = get_node_kind(type(first))
        # `collate` stacks a list of numbers as one array, and keeps sequences of unequal lengths.
        if kind and (kind != "sequence" or (lazies_in(first) and _agree(map(len, nests)))):
            columns = transpose_nodes(nests)
            fields = {key: plan_batch(work, column, allocate) for key, column in columns.items()}
            return lambda: rebuild_node(first, {key: field() for key, field in fields.items()})
    samples = plan_samples(work, nests)
    return lambda: collate(samples(), set(), (), allocate)


def _plan_column(work: Work, lazies: Sequence[Lazy], allocate: Allocate) -> Result | None:
    """None if only the values can tell how they collate."""
    stored = lazies[0]._dtype
    dtype = native_order(stored)
    shapes: list[Any] = [lazy._shape if lazy._extent else None for lazy in lazies]
    if None in shapes or (() in shapes and any(shapes)):
        return None
    if any(native_order(each) != dtype for each in {x._dtype for x in lazies}):
        return None
    if dtype.hasobject:
        allocate = np.empty
    column: Any
    if _agree(shapes):
        column = allocate((len(lazies), *shapes[0]), dtype)
        outs = column if shapes[0] else column[:, None]
    else:
        ends = list(accumulate(map(math.prod, shapes), initial=0))
        block = allocate((ends[-1],), dtype)
        spans = zip(pairwise(ends), shapes, strict=True)
        column = outs = [block[start:stop].reshape(shape) for (start, stop), shape in spans]
    for lazy, out in zip(lazies, outs, strict=True):
        plan_into(work, lazy, out, True)
    # Sequences are a list even when their lengths happen to agree.
    if not any(shapes) and h5py.check_vlen_dtype(stored) not in (None, str, bytes):
        return column.tolist
    return lambda: column


def _agree(values: Any) -> bool:
    return len(set(values)) == 1
