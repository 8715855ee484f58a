"""Reads the row groups of Parquet shards, and remembers the last few."""

import contextlib
import copy
import itertools
import os
import resource
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from h5fast._base.errors import CorruptDataError, changed, raise_unless_from_file
from h5fast._base.lru import Lru
from h5fast._base.pickles import picklable
from h5fast._base.pool import run_all
from h5fast._base.threads import resolve_threads
from h5fast._model.rows import bounds_of
from h5fast._model.selection import Integers
from h5fast._storage.identity import FileIdentity
from h5fast._storage.urls import Url
from h5fast.tables._errors import check_float_range
from h5fast.tables._parquet.arrow_types import cast, list_wide_integers, may_not_fit
from h5fast.tables._parquet.footers import Shard, opened, reading
from h5fast.tables._parquet.schema import misfit

# The row group that was used last is kept whatever its size, or each window would decode it again.
CACHE_BYTES = 128 << 20
# Counted for each cached row group, which bounds their number too.
_GROUP_OVERHEAD = 128 << 10
_VALUES_FOR_A_THREAD = 1 << 17
_MOST_IN_FLIGHT, _IN_FLIGHT_BYTES = 32, 128 * 2**20

type Columns = dict[str, pa.ChunkedArray]
type _Task = tuple[int, list[str]]  # a row group, and some of its columns

# A token for each thread of this process that is in `_work_off`, and so has a file open.
_active_readers: set[object] = set()
os.register_at_fork(after_in_child=_active_readers.clear)


def rows_of(column: pa.ChunkedArray, rows: slice | Integers) -> pa.ChunkedArray:
    if isinstance(rows, slice):
        return column[rows]
    # Arrow cannot take from views.
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string()).take(rows).cast(column.type)
    if pa.types.is_binary_view(column.type):
        return column.cast(pa.large_binary()).take(rows).cast(column.type)
    return column.take(rows)


def check_nested_integers(name: str, column: pa.ChunkedArray) -> None:
    """Raise if converting `column` to objects would round the integers in its lists or structs."""
    for leaf in list_wide_integers(column):
        if leaf.null_count:
            check_float_range(_get_extremes(leaf), f"column {name!r}")


def _get_extremes(integers: pa.ChunkedArray) -> list[int]:
    return [value for value in pc.min_max(integers).as_py().values() if value is not None]


@picklable
class RowGroups:
    """The row groups of all shards, numbered through. No file stays open."""

    _fits_float: frozenset[str] = frozenset()
    # The entries of `_has_nulls` and of `_fits_float` (with `is_float`) that no footer confirms.
    _scanned_for_nulls: frozenset[str] = frozenset()
    _scanned_for_floats: frozenset[tuple[str, bool]] = frozenset()

    def __init__(self, shards: list[Shard], schema: pa.Schema) -> None:
        self.shards, self.schema = shards, schema
        each = [shard.group_rows() for shard in shards]
        numbers = [(shard, n) for shard in shards for n in range(shard.footer.num_row_groups)]
        counts = [count for own in each for count in own]
        self._groups = list(itertools.compress(numbers, counts))
        self.bounds = bounds_of([count for count in counts if count])
        if (self.bounds < 0).any():
            raise CorruptDataError(f"{shards[0].identity.path!r}: the footers count too many rows")
        self.segments = bounds_of(list(map(sum, each)))
        self._has_nulls: dict[str, bool] = {}
        self._dictionaries: dict[str, pa.Array] = {}

    @cached_property
    def _recent(self) -> Lru[Columns]:
        return Lru(CACHE_BYTES)

    @cached_property
    def _current_identities(self) -> dict[FileIdentity, FileIdentity]:
        """For each file with a new ctime, the state for which `_revalidate` last ran."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        omitted = "_recent", "_current_identities"
        return {key: value for key, value in vars(self).items() if key not in omitted}

    def find_span(self, start: int, stop: int) -> range:
        """Return the row groups that hold these rows, or none if they are in several shards."""
        first, last = (self.bounds.searchsorted([start, stop - 1], "right") - 1).tolist()
        is_one_shard = self._groups[first][0] is self._groups[last][0]
        return range(first, last + 1) if is_one_shard else range(0)

    def merge_small_groups(self, start: int, stop: int) -> dict[int, int]:
        """Return `visit`'s `spans` for the row groups within these rows.

        Each call to pyarrow costs about as much as decoding 20,000 values.
        """
        spans: dict[int, int] = {}
        first = int(self.bounds.searchsorted(start))
        last = int(self.bounds.searchsorted(stop, "right")) - 1
        while first < last - 1 and not isinstance(self.shards[0].identity.path, Url):
            row = self.bounds[first]
            shard_stop = self.segments[self.segments.searchsorted(row, "right")]
            max_row = min(row + _VALUES_FOR_A_THREAD, shard_stop, stop)
            end = max(int(self.bounds.searchsorted(max_row, "right")) - 1, first + 1)
            if end > first + 1:
                spans[first] = end
            first = end
        return spans

    def visit[Result](
        self,
        wanted: Mapping[int, Collection[str]],
        use: Callable[[int, str, pa.ChunkedArray], Result],
        threads: int | None = None,
        keep: Collection[int] = (),
        spans: Mapping[int, int] = MappingProxyType({}),
        is_retained: bool = False,
    ) -> dict[tuple[int, str], Result]:
        """Call `use` with each wanted column of each row group, on the thread that decoded it.

        The groups in `keep` go into the cache; any other is dropped as soon as it is used.
        For each item of `spans`, the groups from its key up to its value bypass the cache, and are
        decoded together under that key. `is_retained` is whether `use` keeps those columns.
        """
        threads = resolve_threads(threads)
        self._revalidate({self._groups[group][0].identity for group in wanted})
        results = {}
        missing: dict[int, list[str]] = {}
        cached_files = set()
        for group, names in wanted.items():
            if known := {} if group in spans else self._recent.get(group) or {}:
                cached_files.add(self._groups[group][0].identity)
            for name in names:
                if name in known:
                    results[group, name] = use(group, name, known[name])
                else:
                    missing.setdefault(group, []).append(name)

        for identity in cached_files:
            identity.check()

        turns = threading.Semaphore(threads)

        def get_stop(group: int) -> int:
            return spans.get(group, group + 1)

        def decode(file: pq.ParquetFile, group: int, names: list[str]) -> None:
            kept = {}
            groups = range(group, get_stop(group))
            try:
                with turns:
                    for name, column in self._read(
                        file, groups, names, is_retained and group in spans
                    ):
                        results[group, name] = use(group, name, column)
                        if group in keep and group not in spans:
                            kept[name] = column
            except CorruptDataError:
                # Decoding a span's row groups separately raises an error that names the group.
                for index in groups if len(groups) > 1 else ():
                    deque(self._read(file, range(index, index + 1), names, False), maxlen=0)
                raise
            if kept:
                self._remember(group, kept)

        # With too few row groups to go round, threads share the columns of each.
        tasks: deque[_Task] = deque()
        for group, names in sorted(missing.items()):
            values = int(self.bounds[get_stop(group)] - self.bounds[group]) * len(names)
            max_lanes = threads if is_retained else -(-threads // len(missing))
            lanes = min(max_lanes, len(names), 1 + values // _VALUES_FOR_A_THREAD)
            tasks += [(group, names[lane::lanes]) for lane in range(lanes)]
        width = max(threads, self._in_flight(tasks))
        indices = range(min(width, len(tasks)))
        run_all([partial(self._work_off, tasks, decode, index > 0) for index in indices], width)
        return results

    def _revalidate(self, identities: Collection[FileIdentity]) -> None:
        """After a new ctime, drop cached values, and repeat the scans that decided dtypes."""
        current = {
            identity: identity.get_current()
            for identity in identities
            if self._current_identities.get(identity, identity).has_new_ctime()
        }
        if not current:
            return
        rescan = copy.copy(self)
        rescan._has_nulls, rescan._dictionaries = {}, {}
        rescan._fits_float = rescan._scanned_for_nulls = frozenset()
        rescan._scanned_for_floats = frozenset()
        for name in self._scanned_for_nulls:
            if rescan.has_nulls(name) != self._has_nulls[name]:
                raise changed(next(iter(current)).path)
        for name, is_float in self._scanned_for_floats:
            rescan.check_float_conversion(name, is_float)
        self._recent.clear()
        self._dictionaries = {}
        self._current_identities.update(rescan._current_identities | current)

    def _in_flight(self, tasks: deque[_Task]) -> int:
        """How many threads should wait for remote row groups, while others decode."""
        path = self.shards[0].identity.path if tasks else None
        if not isinstance(path, Url) or path.kind is None:
            return 0
        largest = max(sum(stop - start for start, stop in self._ranges(*task)) for task in tasks)
        return min(_MOST_IN_FLIGHT, _IN_FLIGHT_BYTES // max(largest, 1))

    def _ranges(self, group: int, names: list[str]) -> list[tuple[int, int]]:
        shard, number = self._groups[group]
        return shard.stored_ranges(number, names)

    def _work_off(self, tasks: deque[_Task], do: Callable[..., None], is_optional: bool) -> None:
        """One thread's share. It keeps a file open for as long as its tasks lie in that file.

        An optional thread does nothing if readers already use an eighth of RLIMIT_NOFILE.
        """
        token = object()
        try:
            _active_readers.add(token)
            max_readers = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
            if is_optional and len(_active_readers) > max_readers:
                return
            for _, run in itertools.groupby(_taken(tasks), lambda at: id(self._groups[at[0]][0])):
                first = next(run)
                shard = self._groups[first[0]][0]
                with opened(shard.identity, shard.footer) as (file, remote):
                    for task in itertools.chain([first], run):
                        if remote:
                            remote.expect(self._ranges(*task))
                        do(file, *task)
        except BaseException:
            tasks.clear()
            raise
        finally:
            _active_readers.discard(token)

    def has_nulls(self, name: str) -> bool:
        """Whether a null is anywhere in a column of numbers, or of fixed-size lists of them."""
        if name not in self._has_nulls:
            counts = {group: self._null_count(group, name) for group in self._holding(name)}
            unknown = {group: [name] for group, count in counts.items() if count is None}
            self._has_nulls[name] = any(counts.values()) or any(
                self.visit(unknown, lambda _, __, column: _holds_null(column)).values()
            )
            if unknown and not any(counts.values()):
                self._scanned_for_nulls |= {name}
        return self._has_nulls[name]

    def counts_nulls(self, name: str) -> bool:
        """Whether the footers can answer `has_nulls`."""
        return all(self._null_count(group, name) is not None for group in self._holding(name))

    def dictionary(self, name: str) -> pa.Array:
        """The categories of a column. No footer has them, and each row group has its own."""
        if (dictionary := self._dictionaries.get(name)) is None:
            each = self.visit(
                dict.fromkeys(self._holding(name), (name,)),
                lambda _, __, column: [chunk.dictionary for chunk in column.chunks],
            )
            parts = [part for key in sorted(each) for part in each[key]]
            kind = self.schema.field(name).type.value_type
            dictionary = self._dictionaries[name] = pa.chunked_array(parts, kind).unique()
        return dictionary

    def check_fit(self, name: str) -> None:
        """Raise now, and not in the middle of an epoch, if the common type cannot hold a value."""
        common, unknown = self.schema.field(name).type, {}
        for group in self._holding(name):
            shard, number = self._groups[group]
            kind = shard.keys[name].type if name in shard.keys else shard.schema.field(name).type
            if may_not_fit(kind, common):
                if (ends := shard.extremes(number, name)) is None:
                    unknown[group] = [name]
                else:
                    self._in_common_type(shard, name, pa.chunked_array([ends]))
        self.visit(unknown, lambda *_: None)

    def check_float_conversion(self, name: str, is_float: bool = True) -> None:
        """Raise if a column has an integer that float64 could round.

        Unless `is_float`, only nested integers with a null among them, in any row, count.
        """
        kind = self.schema.field(name).type
        if name in self._fits_float or not list(list_wide_integers(pa.chunked_array([], kind))):
            return
        groups = self._holding(name)
        chunks = [self._groups[group] for group in groups]
        if not all(shard.fits_float(number, name) for shard, number in chunks) and (
            is_float or not all(shard.is_dense(number, name, kind) for shard, number in chunks)
        ):
            summaries = self.visit(
                dict.fromkeys(groups, (name,)),
                lambda _, __, column: [
                    (leaf.null_count, _get_extremes(leaf)) for leaf in list_wide_integers(column)
                ],
            )
            for leaf in zip(*(summaries[group, name] for group in groups), strict=True):
                if is_float or any(null_count for null_count, _ in leaf):
                    for (shard, _), (_, extremes) in zip(chunks, leaf, strict=True):
                        check_float_range(extremes, f"column {name!r} of {shard.identity.path!r}")
            self._scanned_for_floats |= {(name, is_float)}
        self._fits_float |= {name}

    def _holding(self, name: str) -> list[int]:
        """The row groups that have a column. Only an index may be missing from some."""
        groups = enumerate(self._groups)
        return [i for i, (shard, _) in groups if name in shard.leaves or name in shard.keys]

    def _in_common_type(self, shard: Shard, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        kind = self.schema.field(name).type
        if column.type == kind:
            return column
        try:
            return pa.chunked_array([cast(chunk, kind) for chunk in column.chunks], kind)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise_unless_from_file(error)
            raise misfit(self.shards, shard, name, error) from error

    def _null_count(self, group: int, name: str) -> int | None:
        shard, number = self._groups[group]
        return shard.get_null_count(number, name)

    def _read(
        self, file: pq.ParquetFile, groups: range, names: list[str], is_retained: bool
    ) -> Iterator[tuple[str, pa.ChunkedArray]]:
        shard = self._groups[groups[0]][0]
        numbers = [self._groups[group][1] for group in groups]
        length = int(self.bounds[groups.stop] - self.bounds[groups.start])
        # Long columns come one at a time, so that Arrow never holds all of a large row group.
        together = len(names) if is_retained else max(1, _VALUES_FOR_A_THREAD // length)
        label = f"group {numbers[0]}" if len(numbers) == 1 else f"groups {numbers[0]}-{numbers[-1]}"
        with reading(shard.identity, f"row {label}"):
            for start in range(0, len(names), together):
                some = names[start : start + together]
                stored = [name for name in some if name not in shard.keys]
                table = file.read_row_groups(numbers, stored, use_threads=False)
                if stored and len(table) != length:
                    raise OSError(f"it has {len(table)} rows, but the footer says {length}")
                for name in some:
                    if name in shard.keys:
                        column = pa.chunked_array([shard.keys[name].take(np.zeros(length, "i4"))])
                    else:
                        column = table[name]
                    yield name, self._in_common_type(shard, name, column)

    def _remember(self, group: int, columns: Columns) -> None:
        columns = (self._recent.get(group) or {}) | columns
        size = sum(column.get_total_buffer_size() for column in columns.values())
        self._recent.put(group, columns, size + _GROUP_OVERHEAD)


def _taken(tasks: deque[_Task]) -> Iterator[_Task]:
    """Other threads take from them too."""
    with contextlib.suppress(IndexError):
        while True:
            yield tasks.popleft()


def _holds_null(column: pa.ChunkedArray) -> bool:
    for chunk in column.chunks:
        chunk = getattr(chunk, "storage", chunk)
        while not chunk.null_count and pa.types.is_fixed_size_list(chunk.type):
            chunk = chunk.flatten()
        if chunk.null_count:
            return True
    return False
