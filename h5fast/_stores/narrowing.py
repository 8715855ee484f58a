"""Stores that serve one block of an array, and carry only that block's part of the index."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._engine.work import Work
from h5fast._model.description import Description
from h5fast._model.index import index_of
from h5fast._model.rows import divide_range
from h5fast._model.selection import Axis
from h5fast._stores import Element, Store, store_for
from h5fast._stores.joined import JoinedStore
from h5fast._stores.virtual import VirtualStore
from h5fast._stores.witnesses import FILES_A_TURN


class Narrowing:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._virtual_parts: dict[int, Store] = {}
        # Each block takes the next few, so that a graph does not grow by their product.
        self._witnesses = itertools.cycle(
            store.witnesses.files if isinstance(store, JoinedStore) else ()
        )

    def to(self, axes: list[range]) -> tuple[Store, list[range]]:
        """A store that can serve these axes and need serve no others, and the axes within it."""
        store = self._store
        if not isinstance(store, JoinedStore):
            return _narrowed(store, axes), axes
        index, stack = store.joined, []
        parts = [
            (n, index.part(n), [rows, *axes[1:]])
            for n, rows, _ in divide_range(index.bounds, axes[0])
        ]
        for is_virtual, run in itertools.groupby(parts, lambda p: p[1].layout.kind == "virtual"):
            if is_virtual:
                stack += [(_narrowed(self._part(store, n), at), at[0]) for n, _, at in run]
                continue
            _, descriptions, wanted = zip(*run, strict=True)
            first, *others = map(_with_chunks, descriptions, wanted)
            watched = dict.fromkeys(itertools.islice(self._witnesses, FILES_A_TURN))
            first = dataclasses.replace(first, link_files=tuple(watched))
            joined = JoinedStore(index_of([first, *others], index.folder))
            start = wanted[0][0].start
            stack.append((joined, range(start, start + sum(len(at[0]) for at in wanted))))
        if len(stack) == 1:
            return stack[0][0], [stack[0][1], *axes[1:]]
        return _Stack(stack), axes

    def _part(self, store: JoinedStore, number: int) -> Store:
        if number not in self._virtual_parts:
            self._virtual_parts[number] = store.store_of(number)
        return self._virtual_parts[number]


class _Stack(Store):
    """Given rows of several stores, one after another. It serves only all of them at once."""

    def __init__(self, parts: list[tuple[Store, range]]) -> None:
        super().__init__(parts[0][0].description)
        self._parts = parts

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        for store, rows in self._parts:
            store.plan(work, [rows, *axes[1:]], out[: len(rows)], element)
            out = out[len(rows) :]

    def reason(self) -> str | None:
        return next(filter(None, (store.reason() for store, _ in self._parts)), None)

    def close(self) -> None:
        for store, _ in self._parts:
            store.close()


def _narrowed(store: Store, axes: Sequence[Axis]) -> Store:
    if isinstance(store, VirtualStore):
        return store.narrowed(axes, _narrowed)
    if not store.description.layout.chunks or not (whole := store.index()):
        return store
    description = dataclasses.replace(whole.part(0), link_files=store.description.link_files)
    return store_for(_with_chunks(description, axes))


def _with_chunks(description: Description, axes: Sequence[Axis]) -> Description:
    """With only the chunks in the box around these ascending axes."""
    table, sides, grid = description.chunk_table, description.layout.chunks, description.grid
    if table is None or not sides:
        return description
    lowest = [axis[0] // side for axis, side in zip(axes, sides, strict=True)]
    highest = [axis[-1] // side for axis, side in zip(axes, sides, strict=True)]
    strides = [math.prod(grid[k + 1 :]) for k in range(len(sides))]
    ends = np.dot([lowest, highest], strides) + np.array([0, 1])
    table = table[slice(*table["number"].searchsorted(ends))]
    box = [range(low, high + 1) for low, high in zip(lowest, highest, strict=True)]
    # Look up the box's chunks in the table, or the table's in the box, whichever are fewer.
    if math.prod(map(len, box)) < len(table):
        numbers = np.ravel(sum(map(operator.mul, np.ix_(*box), strides)))
        rows = np.minimum(table["number"].searchsorted(numbers), len(table) - 1)
        inside = rows[table["number"][rows] == numbers]
    else:
        places = table["number"][:, None] // strides % grid
        inside = ((places >= lowest) & (places <= highest)).all(axis=1)
    return dataclasses.replace(description, chunk_table=table[inside])
