"""Fields made from other fields, or from values in memory."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from h5fast._base.old_pickles import old_names
from h5fast._base.pickles import picklable
from h5fast._engine.field import Chunking, Field
from h5fast._engine.work import Work
from h5fast._model.rows import bounds_of, divide
from h5fast._model.selection import Integers
from h5fast._storage.identity import FileIdentity


def digest(*facts: Any) -> str:
    """Saved loader states hold these, so it cannot become the arrays' `digest`."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def read_whole(field: Field) -> NDArray[Any]:
    out = np.empty(field.shape, field.dtype)
    if out.size:
        work = Work()
        field.gather(work, np.array([0]), np.array([len(out)]), out)
        work.run()
    return out


@picklable
class ConvertedField:
    """Another field's values after `convert`, or with no `convert`, its bytes as another type."""

    def __init__(
        self,
        base: Field,
        dtype: DTypeLike,
        convert: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
    ) -> None:
        self._base = base
        self._convert = convert
        self.shape = base.shape
        self.dtype = np.dtype(dtype)

    def column(self, number: int) -> ConvertedField:
        base: Any = self._base
        return ConvertedField(base.column(number), self.dtype, self._convert)

    def segments(self) -> Integers:
        return self._base.segments()

    def chunking(self) -> Chunking:
        return self._base.chunking()

    def fingerprint(self) -> str:
        return self._base.fingerprint()

    def gather(self, work: Work, starts: Integers, counts: Integers, out: NDArray[Any]) -> None:
        convert = self._convert
        if convert is None:
            self._base.gather(work, starts, counts, out.view(self._base.dtype))
            return
        stored = np.empty(out.shape, self._base.dtype)
        self._base.gather(work, starts, counts, stored)
        work.then(lambda: np.copyto(out, convert(stored)))


@picklable
class JoinedField:
    """Fields of one type, one below the other."""

    def __init__(self, parts: Sequence[Field]) -> None:
        self._parts = parts
        self._bounds = bounds_of([part.shape[0] for part in parts])
        self.shape = (int(self._bounds[-1]), *parts[0].shape[1:])
        self.dtype = parts[0].dtype

    def segments(self) -> Integers:
        return self._bounds

    def chunking(self) -> Chunking:
        each = [part.chunking() for part in self._parts]
        return Chunking(
            bounds_of(np.concatenate([np.diff(chunking.bounds) for chunking in each])),
            np.concatenate([chunking.chunk_rows for chunking in each]),
        )

    def fingerprint(self) -> str:
        return digest(*(part.fingerprint() for part in self._parts))

    def gather(self, work: Work, starts: Integers, counts: Integers, out: NDArray[Any]) -> None:
        for number, placed in divide(self._bounds, starts, counts):
            target = placed.target()
            if isinstance(target, slice):
                self._parts[number].gather(work, placed.starts, placed.counts, out[target])
            else:
                rows = np.empty((len(target), *out.shape[1:]), out.dtype)
                self._parts[number].gather(work, placed.starts, placed.counts, rows)
                work.then(lambda target=target, rows=rows: out.__setitem__(target, rows))  # type: ignore[misc]


def join(parts: Sequence[Field]) -> Field:
    return parts[0] if len(parts) == 1 else JoinedField(parts)


@picklable
class HeldField:
    """Values that can only be had whole: `load` gives them all, and is cheap the second time."""

    _verifier: Any = None  # as in `ArrayField`

    def __init__(
        self,
        identity: FileIdentity,
        name: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        load: Callable[[], NDArray[Any]],
        verifier: Any,
        place: int | None = None,
    ) -> None:
        self._verifier = verifier
        self._identity = identity
        self._name = name
        self._load = load
        self._place = place
        self.shape = shape
        self.dtype = np.dtype(dtype)

    def column(self, number: int) -> HeldField:
        shape, load = self.shape[:1], self._load
        return HeldField(
            self._identity, self._name, shape, self.dtype, load, self._verifier, number
        )

    def values(self) -> NDArray[Any]:
        return self._load() if self._place is None else self._load()[:, self._place]

    def segments(self) -> Integers:
        return bounds_of(self.shape[:1])

    def chunking(self) -> Chunking:
        return Chunking(self.segments(), np.ones(1, np.int64))

    def fingerprint(self) -> str:
        identity = self._identity
        return digest(identity.size, identity.header_hash, self._name, self._place, self.shape)

    def gather(self, work: Work, starts: Integers, counts: Integers, out: NDArray[Any]) -> None:
        def copy() -> None:
            self._identity.check()
            if self._verifier:
                self._verifier.check()
            for _, placed in divide(self.segments(), starts, counts):
                out[...] = self.values()[placed.source()]

        work.defer(copy)


__getattr__ = old_names(__name__)
