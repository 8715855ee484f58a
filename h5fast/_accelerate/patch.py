"""Putting h5fast's methods in place of h5py's, and taking them out again.

`np.asarray`, `astype`, `fields` and `asstr` need none of their own: they call the others.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import h5py
from h5py._hl import files
from h5py._objects import phil
from numpy.typing import NDArray

from h5fast._accelerate import indexes, reads, tally
from h5fast._accelerate.gauge import TOO_SMALL, Gauge, gauge_of, remembered
from h5fast._accelerate.reads import AllLeft, Left
from h5fast._base.errors import CorruptDataError, is_interruption
from h5fast._base.inherit import register_setting
from h5fast._hdf5.library import HDF5_ERRORS
from h5fast._model.selection import members_in

Method = Callable[..., Any]

# Where a dataset carries its gauge, among what h5py itself keeps until `refresh`.
_GAUGE = "h5fast"
# Iteration reads whole chunks, if their rows fit into the larger size.
_BLOCK_BYTES, _MOST_BLOCK_BYTES = 8 * 2**20, 64 * 2**20

# h5py's lock guards both, since it is the one lock that a fork never leaves taken.
_in_force: set[Acceleration] = set()
_replaced: list[tuple[Any, str, Method, Method]] = []  # the owner, the name, theirs and ours


class Acceleration:
    """What `accelerate` returns. h5py is restored once every one of them is undone."""

    def undo(self) -> None:
        with phil:
            _in_force.discard(self)
            if not _in_force:
                _restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def accelerate() -> Acceleration:
    """Make h5py's larger reads use all cores, in every library and thread of this process.

    The objects, values and errors stay h5py's. It lasts until the result's `undo` is called, or
    until the end of `with h5fast.accelerate():`.
    """
    acceleration = Acceleration()
    with phil:
        if not _in_force:
            _install()
        _in_force.add(acceleration)
    return acceleration


def _install() -> None:
    indexes.note_open_files()
    register_setting("accelerate", lambda: (accelerate, ()))
    for owner, name, wrap in (
        (h5py.Dataset, "__getitem__", _get_item),
        (h5py.Dataset, "read_direct", _read_direct),
        (h5py.Dataset, "__iter__", _iterate),
        (h5py.File, "close", _close),
        (files, "make_fid", _open),
    ):
        theirs = getattr(owner, name)
        ours = functools.wraps(theirs)(wrap(theirs))
        _replaced.append((owner, name, theirs, ours))
        setattr(owner, name, ours)


def _restore() -> None:
    register_setting("accelerate", None)
    while _replaced:
        owner, name, theirs, ours = _replaced.pop()
        # If another library has wrapped ours since, it stays, and passes every read on.
        if getattr(owner, name) is ours:
            setattr(owner, name, theirs)
    indexes.forget_all()
    remembered.clear()


def _gauge(dataset: h5py.Dataset) -> Gauge | str:
    try:
        gauge = dataset._cache_props.get(_GAUGE)
        if gauge is None:
            gauge = dataset._cache_props[_GAUGE] = gauge_of(dataset)
    except (*HDF5_ERRORS, AttributeError) as error:
        if is_interruption(error):
            raise
        return "h5py cannot describe it"
    return gauge


def _attempt(
    read: Method, dataset: h5py.Dataset, gauge: Gauge, cost: float | None, *arguments: Any
) -> Any:
    if cost is None or not _in_force:
        return Left(gauge.reason)
    values = reads.attempt(read, dataset, gauge, cost, *arguments)
    if type(values) is AllLeft:
        dataset._cache_props[_GAUGE] = str(values)
    elif tally.folder and type(values) is not Left:
        tally.add(tally.NATIVE, values)
    return values


def _get_item(theirs: Method) -> Method:
    def __getitem__(self: h5py.Dataset, args: Any, new_dtype: Any = None) -> Any:
        try:
            gauge: Any = self._cache_props.get(_GAUGE) or _gauge(self)  # usually without a call
        except AttributeError:
            gauge = TOO_SMALL
        if type(gauge) is str:
            reason = gauge
        else:
            reason = gauge.reason
            if (cost := gauge.costs[args]) is not None:
                reason = _attempt(reads.get_item, self, gauge, cost, args, new_dtype)
                if not isinstance(reason, Left):
                    return reason
        values = theirs(self, args) if new_dtype is None else theirs(self, args, new_dtype)
        # h5py comes back here without the names of fields, and that read is the one to count.
        if tally.folder and (self._fast_read_ok or not members_in(args)):
            tally.add(reason, values)
        return values

    return __getitem__


def _read_direct(theirs: Method) -> Method:
    def read_direct(
        self: h5py.Dataset, dest: Any, source_sel: Any = None, dest_sel: Any = None
    ) -> None:
        reason = gauge = _gauge(self)
        if isinstance(gauge, Gauge):
            key, dest_key = (... if each is None else each for each in (source_sel, dest_sel))
            reason = _attempt(reads.read_direct, self, gauge, gauge.costs[key], key, dest, dest_key)
            if not isinstance(reason, Left):
                return
        theirs(self, dest, source_sel, dest_sel)
        if tally.folder:
            tally.add(str(reason), dest if dest_sel is None else reads.view(dest, dest_sel))

    return read_direct


def _iterate(theirs: Method) -> Method:
    def __iter__(self: h5py.Dataset) -> Iterator[Any]:
        # A subclass may have rows of its own making.
        is_plain = type(self).__getitem__ is h5py.Dataset.__getitem__
        return _rows(self, theirs) if is_plain else theirs(self)

    return __iter__


def _rows(dataset: h5py.Dataset, theirs: Method) -> Iterator[Any]:
    """Reads ahead in blocks that grow, so that a loop which ends early has wasted little."""
    gauge = _gauge(dataset)
    if not isinstance(gauge, Gauge):
        yield from theirs(dataset)
        return
    row_bytes = gauge.traits.row_bytes
    side = min(gauge.traits.rows_decoded_together, _MOST_BLOCK_BYTES // row_bytes + 1)
    # The gauge of a file that is being written can be out of date.
    start, rows = 0, len(dataset)
    while start < rows:
        stop = min(start + max(min(start, _BLOCK_BYTES // row_bytes) // side, 1) * side, rows)
        block = _block(dataset, start, stop)
        # A view would keep its whole block alive.
        gives_views = block is not None and (block.ndim > 1 or block.dtype.kind == "V")
        for at in range(start, stop):
            if block is None or not dataset.id.valid:
                yield dataset[at]
            else:
                yield block[at - start].copy() if gives_views else block[at - start]
        start = stop


def _block(dataset: h5py.Dataset, start: int, stop: int) -> NDArray[Any] | None:
    gauge = _gauge(dataset)
    if not isinstance(gauge, Gauge) or stop - start == 1:
        return None
    key, cost = slice(start, stop), gauge.cost_by_rows(start, stop)
    # The sound rows before a damaged one must still be given out.
    with contextlib.suppress(CorruptDataError):
        block = _attempt(reads.get_item, dataset, gauge, cost, key, None)
        return None if isinstance(block, Left) else block
    return None


def _close(theirs: Method) -> Method:
    def close(self: h5py.File) -> None:
        indexes.note_closing(self.id)
        theirs(self)

    return close


def _open(theirs: Method) -> Method:
    def make_fid(*arguments: Any, **options: Any) -> Any:
        now = time.time_ns()
        file = theirs(*arguments, **options)
        indexes.note_opening(file, now)
        return file

    return make_fid
