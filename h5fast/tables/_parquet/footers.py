"""What the footers and the paths of Parquet shards say."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas.core.arrays.arrow.extension_types  # noqa: F401 (teaches pyarrow periods and intervals)
import pyarrow as pa
import pyarrow.parquet as pq

from h5fast import _core
from h5fast._base.errors import CorruptDataError, changed, raise_unless_from_file
from h5fast._base.lru import remember
from h5fast._base.pickles import picklable
from h5fast._storage import for_each_file
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import name_below
from h5fast._storage.urls import Url
from h5fast.tables._errors import DAMAGED_METADATA, blaming
from h5fast.tables._shards import has_magic, shards_of

# For each file with a new ctime, the latest state in which its footer was unchanged.
_verified: dict[FileIdentity, FileIdentity] = {}
_MAX_VERIFIED_FILES = 2**16

_INTEGERS = ("INT32", "INT64")


@picklable
class Shard(NamedTuple):
    identity: FileIdentity
    footer: pq.FileMetaData
    schema: pa.Schema
    # For each column, the footer's number for the first of the flat columns that make it up.
    leaves: dict[str, int]
    # The values that folders named `key=value` give to all its rows.
    keys: dict[str, pa.DictionaryArray]

    def fields(self) -> dict[str, pa.Field]:
        from_path = {name: pa.field(name, value.type) for name, value in self.keys.items()}
        return {field.name: field for field in self.schema} | from_path

    def reading_metadata(self) -> AbstractContextManager[None]:
        return blaming(f"{self.identity.path!r}: {DAMAGED_METADATA}", but=ImportError)

    def group_rows(self) -> list[int]:
        """The rows of each row group. Some writers leave the footer's total wrong."""
        return [self.footer.row_group(n).num_rows for n in range(self.footer.num_row_groups)]

    def stored_ranges(self, number: int, names: Collection[str]) -> list[tuple[int, int]]:
        """Where these columns of a row group lie in the file."""
        ranges = []
        for name in filter(self.leaves.__contains__, names):
            for leaf in self._list_leaves(name):
                column = self._get_column_chunk(number, leaf)
                start = min(column.dictionary_page_offset or 2**63, column.data_page_offset)
                ranges.append((start, start + column.total_compressed_size))
        return ranges

    def holds_only_nulls(self, name: str) -> bool:
        """As far as the footer tells."""
        if name in self.keys or self.schema.field(name).type.num_fields:
            return False
        return all(
            not row_count or self.get_null_count(number, name) == row_count
            for number, row_count in enumerate(self.group_rows())
        )

    def get_null_count(self, number: int, name: str) -> int | None:
        """Return the null count of a column's first leaf in a row group, or None if unknown."""
        if name in self.keys:
            return self.keys[name].null_count
        if self.footer.schema.column(self.leaves[name]).max_definition_level == 0:
            return 0
        statistics = self._get_statistics(number, self.leaves[name])
        return statistics.null_count if statistics else None

    def extremes(self, number: int, name: str) -> pa.Array | None:
        """The least and greatest of a row group's integers or times, if the footer has them."""
        if name in self.keys:
            return None
        kind = self.schema.field(name).type
        is_time = pa.types.is_timestamp(kind) or pa.types.is_duration(kind)
        if not (is_time or pa.types.is_integer(kind)):
            return None
        statistics = self._get_statistics(number, self.leaves[name])
        if not (statistics and statistics.has_min_max and statistics.physical_type in _INTEGERS):
            return None
        # `min` and `max` would convert by the logical type, which can throw a C++ exception.
        raw = np.array([statistics.min_raw, statistics.max_raw], np.int64)
        return pa.array(raw if is_time else raw.astype(kind.to_pandas_dtype()), kind)

    def fits_float(self, number: int, name: str) -> bool:
        """Return whether statistics show that a row group's 64-bit integers are within 2**53."""
        if name in self.keys:
            return False
        # The raw statistics of uint64 are signed.
        lower_limit = 0 if "uint64" in str(self.schema.field(name).type) else -(2**53)
        for leaf in self._list_leaves(name):
            if self.footer.schema.column(leaf).physical_type == "INT64":
                if not (statistics := self._get_statistics(number, leaf)):
                    return False
                if not statistics.has_min_max:
                    if statistics.num_values:
                        return False
                elif not lower_limit <= statistics.min_raw <= statistics.max_raw <= 2**53:
                    return False
        return True

    def is_dense(self, number: int, name: str, kind: pa.DataType) -> bool:
        """Return whether statistics show a row group's column to be `kind`, with no null leaf."""
        if name in self.keys or self.schema.field(name).type != kind:
            return False
        statistics = (self._get_statistics(number, leaf) for leaf in self._list_leaves(name))
        return all(entry and entry.null_count == 0 for entry in statistics)

    def _list_leaves(self, name: str) -> range:
        first = self.leaves[name]
        return range(first, first + _leaf_count(self.schema.field(name).type))

    def _get_column_chunk(self, number: int, leaf: int) -> pq.ColumnChunkMetaData:
        return self._call_accessor(self.footer.row_group(number).column, leaf)

    def _get_statistics(self, number: int, leaf: int) -> pq.Statistics | None:
        chunk = self._get_column_chunk(number, leaf)
        return self._call_accessor(getattr, chunk, "statistics")

    def _call_accessor(self, accessor: Callable[..., Any], *arguments: Any) -> Any:
        """pyarrow's metadata accessors do not catch C++ exceptions, which abort the process."""
        try:
            return _core.call_catching(accessor, *arguments)
        except RuntimeError as error:
            raise_unless_from_file(error)
            raise CorruptDataError(f"{self.identity.path!r}, footer: {error}") from error


def _verify_footer(identity: FileIdentity, footer: pq.FileMetaData) -> None:
    """After a new ctime, raise `FileChangedError` unless the file still has this footer."""
    if not _verified.get(identity, identity).has_new_ctime():
        return
    current = identity.get_current()
    with opened(identity, None) as (file, _):
        if not file.metadata.equals(footer):
            raise changed(identity.path)
    remember(_verified, identity, current, _MAX_VERIFIED_FILES)


@contextmanager
def opened(identity: FileIdentity, footer: Any) -> Iterator[tuple[pq.ParquetFile, Any]]:
    """Whatever is read in this block is from the file that `identity` describes.

    A remote file comes with its `Stream`, and a local one with None.
    """
    identity.check()
    if footer is not None:
        _verify_footer(identity, footer)
    with ExitStack() as stack:
        with reading(identity, "footer"):
            remote = identity.open_bytes() if isinstance(identity.path, Url) else None
            source = pa.PythonFile(remote, "r") if remote else pa.OSFile(os.fsencode(identity.path))
            stream = stack.enter_context(source)
            file = pq.ParquetFile(
                stream, metadata=footer, pre_buffer=False, page_checksum_verification=True
            )
        yield file, remote
    identity.check()


@contextmanager
def reading(identity: FileIdentity, part: str) -> Iterator[None]:
    """Blames an error on that part of the file, unless the file has changed."""
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise_unless_from_file(error)
        identity.check()
        if isinstance(error, NotImplementedError) or getattr(error, "errno", None):
            raise
        raise CorruptDataError(f"{identity.path!r}, {part}: {error}") from error


def read_footers(paths: list[str]) -> list[Shard]:
    with for_each_file(shards_of, paths, paths[0]) as each:
        listed = list(each)
    with for_each_file(_read_footer, list(chain(*listed)), paths[0]) as each_shard:
        shards = list(each_shard)
    rest = iter(shards)
    for path, files in zip(paths, listed, strict=True):
        found = list(islice(rest, len(files)))
        if any("=" in os.path.dirname(name_below(path, file)) for file in files):
            misfit = f"{path!r}: its key=value folders do not fit"
            with blaming(misfit, (pa.ArrowInvalid, pa.ArrowTypeError)):
                _add_hive_keys(path, found)
    return shards


def _read_footer(path: str) -> Shard:
    identity = FileIdentity.of(path)
    if not has_magic(identity.open_bytes()):
        raise ValueError(
            f"{path!r} is not Parquet, so it cannot join the other shards; "
            "a glob such as '*.parquet' can leave it out"
        )
    with opened(identity, None) as (file, _), reading(identity, "footer"):
        footer, schema = file.metadata, file.schema_arrow
        firsts = accumulate((_leaf_count(kind) for kind in schema.types), initial=0)
    shard = Shard(identity, footer, schema, dict(zip(schema.names, firsts, strict=False)), {})
    for number, row_count in enumerate(shard.group_rows()):
        is_empty = not row_count and footer.num_columns
        if row_count < 0 or (is_empty and shard._get_column_chunk(number, 0).num_values):
            problem = f"row group {number} cannot have {row_count} rows"
            raise CorruptDataError(f"{path!r}, footer: {problem}")
    return shard


def _add_hive_keys(folder: str, shards: list[Shard]) -> None:
    """pyarrow parses the paths, so that the keys have the types that pandas gives them."""
    import pyarrow.dataset as ds
    from pyarrow.fs import _MockFileSystem

    by_path = {f"data/{name_below(folder, shard.identity.path)}": shard for shard in shards}
    # It opens the first file, which may be remote, only for its schema.
    first, in_memory = min(by_path), _MockFileSystem()
    in_memory.create_dir(os.path.dirname(first))
    schema = pa.schema({field.name: field for field in by_path[first].schema}.values())
    pq.write_table(schema.empty_table(), first, filesystem=in_memory)
    options = ds.FileSystemFactoryOptions(
        "data", ds.HivePartitioning.discover(infer_dictionary=True)
    )
    dataset = ds.FileSystemDatasetFactory(
        in_memory, sorted(by_path), ds.ParquetFileFormat(), options
    ).finish()
    names, dictionaries = dataset.partitioning.schema.names, dataset.partitioning.dictionaries
    for fragment in dataset.get_fragments():
        values = ds.get_partition_keys(fragment.partition_expression)
        for name, dictionary in zip(names, dictionaries, strict=True):
            value = values.get(name)
            code = pa.array([None if value is None else dictionary.index(value).as_py()], "int32")
            by_path[fragment.path].keys[name] = pa.DictionaryArray.from_arrays(code, dictionary)


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
