"""`Array`: the handle on one dataset, or on several that are joined."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from h5fast._base.errors import refuse_to_write
from h5fast._base.pickles import picklable
from h5fast._base.threads import resolve_threads
from h5fast._engine.work import Work
from h5fast._handles.dims import Dimension
from h5fast._handles.lazy import LazyIndexer
from h5fast._handles.member import Member
from h5fast._handles.parts import Part, Parts
from h5fast._handles.views import FieldsView, StringView, TypeView, read_direct
from h5fast._hdf5.attributes import Attributes
from h5fast._hdf5.convert import differs_from_numpy
from h5fast._hdf5.files import ask
from h5fast._hdf5.kept import keep
from h5fast._hdf5.outline import Outline
from h5fast._stores import Store, store_for_held
from h5fast._stores.native import NativeStore
from h5fast._stores.result import plan_read, read_one

if TYPE_CHECKING:
    from h5fast._handles.file import File

_ITERATION_BYTES = 4 * 2**20


def _of_h5py(name: str) -> Any:
    def get(array: Array) -> Any:
        return array._ask(operator.attrgetter(name))

    return property(get, doc="As in h5py. Of joined files, the first one's.")


@picklable
class Array(Member):
    """A lazy, read-only array that is indexed like an `h5py.Dataset`.

    It can be shared by threads, forked and pickled. Get one from `h5fast.open(path)[name]`, or
    wrap a dataset that h5py has opened.
    """

    def __init__(self, dataset: h5py.Dataset) -> None:
        if not isinstance(dataset, Store | h5py.Dataset):
            raise TypeError(
                f"h5fast.Array takes an h5py.Dataset, not {type(dataset).__name__}; "
                "for a path, use h5fast.open(path)[name]"
            )
        self._hold(dataset if isinstance(dataset, Store) else store_for_held(dataset))

    def _hold(self, store: Store) -> None:
        description = store.description
        self._store = store
        self._outline: Outline | Store = store
        self._name = description.name
        self._kept = keep(description.origin, description.writable)

    @staticmethod
    def _of(file: File, name: str, outline: Outline | Store) -> Array:
        array = object.__new__(Array)
        array._file, array._kept, array._name, array._outline = file, file._kept, name, outline
        if type(outline) is not Outline:
            array._store = outline  # type: ignore[assignment]
        return array

    @cached_property
    def _store(self) -> Store:
        return self._file._described(self._name, cast(Outline, self._outline))

    @cached_property
    def _file(self) -> File:
        from h5fast._handles.file import File

        store = self._store
        files = [store.description.origin]
        if store.joined is not None:
            files = list(map(store.joined.identity, dict.fromkeys(store.joined.parts["origin"])))
        if not files[0].path:
            raise ValueError(f"no path on disk leads to {self._name!r}; ask h5py's own dataset")
        paths = list(dict.fromkeys(each.path for each in files))
        return object.__new__(File)._start(paths, keep(files[0], store.description.writable))

    def _root(self) -> File:
        return self._file._root()

    def _ask[Answer](self, question: Callable[[Any], Answer]) -> Answer:
        if isinstance(self._outline, Outline):
            return ask(self._kept, self._name, question)
        with self._outline.opened() as dataset:
            return question(dataset)

    def _is_joined(self) -> bool:
        joined = None if isinstance(self._outline, Outline) else self._outline.joined
        return joined is not None and len(joined.parts) > 1

    def _joined_key(self) -> Hashable:
        return self._store.version()

    def __getstate__(self) -> dict[str, Any]:
        own = ("_file", "_kept", "_key", "_name", "_outline")
        return {"_store": self._store} | {k: v for k, v in vars(self).items() if k not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(state["_store"])

    @property
    def shape(self) -> Any:
        """A tuple; or None for a null dataspace, as in h5py."""
        return self._outline.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._outline.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The chunk shape; of joined files, the first one's."""
        outline = self._outline
        if not isinstance(outline, Outline):
            return outline.description.layout.chunks
        if outline.offset >= 0:
            return None
        if outline.few_chunks:
            return outline.few_chunks[0]
        return (
            self._ask(operator.attrgetter("chunks"))
            if "_store" not in vars(self)
            else self._store.description.layout.chunks
        )

    compression = _of_h5py("compression")
    compression_opts = _of_h5py("compression_opts")
    shuffle = _of_h5py("shuffle")
    fletcher32 = _of_h5py("fletcher32")
    scaleoffset = _of_h5py("scaleoffset")
    filter_ids = _of_h5py("filter_ids")
    filter_names = _of_h5py("filter_names")
    fillvalue = _of_h5py("fillvalue")
    external = _of_h5py("external")
    is_virtual = _of_h5py("is_virtual")
    is_scale = _of_h5py("is_scale")

    @property
    def maxshape(self) -> Any:
        """Joined datasets cannot grow, so theirs is their shape."""
        return self.shape if self._is_joined() else self._ask(operator.attrgetter("maxshape"))

    @property
    def dims(self) -> Sequence[Dimension]:
        return tuple(Dimension(self, axis) for axis in range(self.ndim))

    def virtual_sources(self) -> list[Any]:
        self._require_alone("a list of virtual sources")
        return self._ask(h5py.Dataset.virtual_sources)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Of joined files, the first one's. All agree on scale and units."""
        if isinstance(self._outline, Outline):
            return Attributes.of(self._kept, self._name)
        if isinstance(self._outline, NativeStore) and not self._outline.is_linked():
            return Attributes.of(self._kept, self._name)
        return self._outline.attributes()

    @property
    def parts(self) -> Sequence[Part]:
        """The datasets that it joins, each with `path`, `name`, `start`, `stop` and `attrs`."""
        return Parts(self._store)

    @property
    def ndim(self) -> int:
        return len(self.shape or ())

    @property
    def size(self) -> Any:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size or 0) * self.dtype.itemsize

    @property
    def lazy(self) -> LazyIndexer:
        """`array.lazy[sel]` is a `Lazy`: the read of `array[sel]`, which `h5fast.load` does."""
        return LazyIndexer(self._store)

    def read(
        self,
        sel: Any = ...,
        *,
        out: NDArray[Any] | None = None,
        threads: int | None = None,
        progress: bool = False,
    ) -> Any:
        """What h5py returns for `dataset[sel]`. Lists may be in any order, and steps negative.

        `out` must have the result's shape and type, and is returned.
        """
        return read_one(self._store, sel, out, threads, progress)

    def __getitem__(self, sel: Any) -> Any:
        reader = self._store.plain_reader
        if reader is not None:
            values = reader[sel]
            if (
                values is not None
                or (values := reader.read(sel, resolve_threads(None))) is not None
            ):
                return values
        return read_one(self._store, sel, None, None, False)

    def read_many(
        self,
        sels: Iterable[Any],
        *,
        out: Iterable[NDArray[Any]] | None = None,
        threads: int | None = None,
        progress: bool = False,
    ) -> list[Any]:
        """`[self[sel] for sel in sels]` as one job, which decodes each chunk once."""
        keys = list(sels)
        if out is None and not progress and (reader := self._store.plain_reader):
            values = reader.read_many(keys, resolve_threads(threads))
            if values is not None:
                return values
        outs = [None] * len(keys) if out is None else list(out)
        if len(outs) != len(keys):
            raise ValueError(f"`out` has {len(outs)} arrays for {len(keys)} selections")
        work = Work()
        results = [
            plan_read(work, self._store, key, target, alone=False)
            for key, target in zip(keys, outs, strict=True)
        ]
        work.run(threads, progress)
        return [result() for result in results]

    def astype(self, dtype: DTypeLike | None) -> Any:
        """`array.astype("f4")[sel]` converts as HDF5 does, which clips what does not fit."""
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else TypeView(self, wanted)

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> StringView:
        """`array.asstr()[sel]` gives `str` for `bytes`."""
        return StringView(self, encoding, errors)

    def fields(self, names: str | Iterable[str]) -> FieldsView:
        """`array.fields(names)[sel]` gives one member of a compound type, or records of some."""
        return FieldsView(self, names)

    def read_direct(self, dest: NDArray[Any], source_sel: Any = None, dest_sel: Any = None) -> None:
        """`dest[dest_sel] = array[source_sel]`, converted as by `astype`."""
        read_direct(self._store, dest, source_sel, dest_sel)

    def iter_chunks(self, sel: Any = None) -> Iterator[tuple[slice, ...]]:
        """The slices of each chunk, within `sel`. Joined files go by the first one's chunks."""
        return h5py.Dataset.iter_chunks(self, sel)

    def refresh(self) -> None:
        """Catch up with a SWMR writer, if this wraps a dataset that follows one."""
        if self._store.description.writable:
            self._ask(h5py.Dataset.refresh)
        self._store.check()

    __setitem__ = resize = write_direct = refuse_to_write

    def to_dask(self, chunks: Any = "auto") -> Any:
        """A Dask array. `chunks` is as in Dask, rounded to whole chunks of the file."""
        from h5fast.dask import to_dask

        return to_dask(self, chunks)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a dataset without axes has no length")
        return self.shape[0]

    def len(self) -> int:
        return self.__len__()

    def __iter__(self) -> Iterator[Any]:
        rows = len(self)
        side = (self._store.description.layout.chunks or (1,))[0]
        step = max(_ITERATION_BYTES * rows // max(self.nbytes, 1), 1)
        if step > side:
            step -= step % side
        for start in range(0, rows, step):
            for row in self.read(slice(start, start + step)):
                # A view would keep its whole block alive.
                yield row.copy() if isinstance(row, np.ndarray | np.void) else row

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading an h5fast.Array makes a copy, but copy=False was given")
        uses_hdf5 = dtype is not None and differs_from_numpy(self.dtype, np.dtype(dtype))
        return np.asarray((self.astype(dtype) if uses_hdf5 else self)[...], dtype)

    def __repr__(self) -> str:
        return f"<h5fast.Array {self.name!r}: shape {self.shape}, type {self.dtype}>"

    def _repr_html_(self) -> str:
        from h5fast._handles.notebook import as_html

        return as_html(self._store)
