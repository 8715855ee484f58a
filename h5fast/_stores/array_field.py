"""An HDF5 array, or a member or column of one, as a `Field`."""

import dataclasses
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast._engine.field import Chunking
from h5fast._engine.work import Work
from h5fast._model.description import Shape, native_order
from h5fast._model.index import Index
from h5fast._model.selection import Axis, Integers, runs
from h5fast._storage.urls import Url, plain_name
from h5fast._stores import Element, Store
from h5fast._stores.base import require_sources
from h5fast._stores.result import unnested


@picklable
@dataclasses.dataclass(frozen=True)
class ArrayField:
    store: Store
    shape: Shape
    dtype: np.dtype[Any]
    element: Element
    fixed: tuple[int, ...] = ()  # the positions that `column` chose on axes 1, 2, ...
    # Its `check()` raises if metadata that gives these values their meaning has changed.
    verifier: Any = None

    @staticmethod
    def of(store: Store, verifier: Any = None) -> ArrayField:
        if not store.shape:
            name, path = store.description.name, store.description.origin.path
            raise ValueError(f"{name!r} in {path!r} has no axis, so no rows")
        dtype, inner = unnested(native_order(store.dtype))
        element = Element(native_order=True)
        return ArrayField(store, store.shape + inner, dtype, element, (), verifier)

    def member(self, name: str) -> ArrayField:
        dtype, inner = unnested(self.dtype[name])
        element = self.element.member(self.dtype, name)
        return ArrayField(self.store, self.shape + inner, dtype, element, self.fixed, self.verifier)

    def column(self, j: int) -> ArrayField:
        """The field `[:, j]`."""
        j = range(self.shape[1])[j]
        shape = (self.shape[0], *self.shape[2:])
        if len(self.fixed) + 1 < len(self.store.shape or ()):
            return dataclasses.replace(self, shape=shape, fixed=(*self.fixed, j))
        # The axis belongs to an array type.
        offset = self.element.offset + j * self.dtype.itemsize * int(np.prod(shape[1:]))
        return dataclasses.replace(
            self, shape=shape, element=Element(offset, (*self.element.path, j), True)
        )

    def gather(self, work: Work, starts: Integers, counts: Integers, out: NDArray[Any]) -> None:
        if out.size == 0:
            return
        if self.verifier and self.verifier not in work.shared:
            work.shared[self.verifier] = True
            work.then(self.verifier.check)
        stored = self.store.shape or ()
        axes: list[Axis] = [runs(starts, counts), *(range(j, j + 1) for j in self.fixed)]
        axes += map(range, stored[len(axes) :])
        if self.fixed:
            out = out[(slice(None), *[None] * len(self.fixed))]
        if out.ndim > len(axes) and not out[(0,) * len(axes)].flags.c_contiguous:
            # The core writes each element in one piece.
            strided, out = out, np.empty(out.shape, out.dtype)
            work.then(lambda: np.copyto(strided, out))
        require_sources(work)
        self.store.plan(work, axes, out, self.element)

    def segments(self) -> Integers:
        return self.store.segments()

    def chunking(self) -> Chunking:
        return self.store.chunking()

    def fingerprint(self) -> str:
        return f"{self.store.fingerprint()}{[*self.element.path, *self.fixed] or ''}"


def paths_of_parts(index: Index) -> list[bytes]:
    """The file in which each part was found, below the files' common folder."""
    text = index.paths.tobytes()
    spans = zip(index.files["path_begin"].tolist(), index.files["path_end"].tolist(), strict=True)
    paths = [text[begin:end] for begin, end in spans]
    if isinstance(index.folder, Url):
        paths = [os.fsencode(plain_name(index.folder, os.fsdecode(path))) for path in paths]
    return [paths[file] for file in index.parts["origin"].tolist()]
