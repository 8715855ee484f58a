"""Reads samples that are the same rows, or the same files, of some fields."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import h5py
import numpy as np

from h5fast._base.errors import raise_unless_from_file
from h5fast._base.pickles import picklable
from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast._handles.file import fields_of
from h5fast._handles.parts import Part, Parts
from h5fast._storage import is_file_object
from h5fast._stores.array_field import ArrayField, paths_of_parts
from h5fast._stores.virtual import VirtualStore
from h5fast.training._indices import Indices
from h5fast.training._samples.calls import Calls
from h5fast.training._samples.collate import Path
from h5fast.training._samples.evidence import Evidence, below_common_folder
from h5fast.training._samples.matching_patterns import paired
from h5fast.training._samples.memory import Allocate, Columns, SampleMemory
from h5fast.training._samples.sampling import FileSamples, RowSamples, Sampling, choose_sampling

# How many samples are searched for variable-length sequences that differ in length.
_PROBED_SAMPLES = 256
_NO_INDEX_FOR_TABLES = "index= is for HDF5 datasets; a table takes none"


@picklable
class SampleReader:
    """A dataset of fields, without the user's code. It keeps its names out of a subclass's way."""

    evidence: Evidence | None = None  # Collected when a state is first saved or loaded.
    _table_paths: Sequence[str] = ()
    _tables_with_rows: Sequence[str] = ()

    def __init__(
        self,
        source: Any,
        fields: Any,
        window: Any,
        stride: Any,
        starts: Any,
        index: Any,
        options: Any = None,
    ) -> None:
        from h5fast.tables import Frame, frame_for_fields, is_parquet

        if isinstance(source, Iterator) and not is_file_object(source):
            source = list(source)
        # A set has another order in each process, and the ranks must agree.
        source, fields = (
            sorted(names, key=str) if isinstance(names, set | frozenset) else names
            for names in (source, fields)
        )
        # With a saved index, no file is to be touched.
        if (
            index is None
            and not isinstance(source, Frame | Mapping)
            and is_parquet(source, options)
        ):
            source = frame_for_fields(source, options)
        is_table = isinstance(source, Frame)
        # A tuple may be one label of a table whose columns have several levels.
        is_label = is_table and isinstance(fields, tuple) and fields in list(source.columns)
        self.keys: list[Hashable] | None
        if isinstance(fields, Mapping):
            self.keys, self.names = list(fields), list(fields.values())
        elif isinstance(fields, Hashable) and (is_label or not isinstance(fields, tuple)):
            self.keys, self.names = None, [fields]
        else:
            self.keys = self.names = list(dict.fromkeys(fields))
        if not self.names:
            raise ValueError("fields is empty: name at least one dataset or column")

        self.fields: list[Field]
        if is_table:
            if index is not None:
                raise ValueError(_NO_INDEX_FOR_TABLES)
            self.fields = [source.field(name) for name in self.names]
            self._table_paths = source._paths
            empty = {str(file.path) for file in source._source.empty_files}
            self._tables_with_rows = [path for path in source._paths if path not in empty]
        else:
            try:
                found = fields_of(source, self.names, index, options)
            except OSError as error:
                raise_unless_from_file(error)
                if (
                    index is not None
                    and not isinstance(source, Mapping)
                    and is_parquet(source, options)
                ):
                    raise ValueError(_NO_INDEX_FOR_TABLES) from None
                raise
            self.fields = paired(self.names, found, isinstance(window, str))
        self.sampling = choose_sampling(self.names, self.fields, window, stride, starts)
        # A transform, and where what it returns differs in length.
        self.uneven: tuple[Any, set[Path]] | None = None

    def __str__(self) -> str:
        return str(self.names)

    @property
    def size(self) -> int:
        return self.sampling.size

    def read(self, indices: Indices) -> Columns:
        return _read(self.fields, self.sampling, indices)

    def read_one(self, number: int) -> Any:
        return self.pack([column[0] for column in self.read(range(number, number + 1))])

    def prepare(self, indices: Indices, calls: Calls) -> FieldReading:
        return FieldReading(self, indices)

    def pack(self, values: Sequence[Any]) -> Any:
        """A sample or a batch, from a value for each field."""
        return values[0] if self.keys is None else dict(zip(self.keys, values, strict=True))

    def locate(self, sample: int, key: Hashable) -> tuple[Part, int]:
        keys = self.keys or self.names
        if key is not None and key not in keys:
            raise KeyError(f"the dataset has no field {key!r}, only {keys}")
        number = 0 if key is None else keys.index(key)
        field = self.fields[number]
        starts, counts = self.sampling.runs(range(sample, sample + 1))[number]
        row = int(starts[0])
        if self._table_paths:
            paths, bounds = self._tables_with_rows or self._table_paths, field.segments()
            if len(paths) != len(bounds) - 1:
                raise ValueError("the files of this table cannot be told apart: open it again")
            file = int(bounds[:-1].searchsorted(row, "right")) - 1
            start, stop = bounds[file : file + 2].tolist()
            return Part(str(paths[file]), self.names[number], start, stop, {}), row - start
        assert isinstance(field, ArrayField)
        if (index := field.store.joined) is None:
            found = 0
        elif counts[0]:
            found = int(index.bounds.searchsorted(row, "right")) - 1
        else:
            # An empty file has no row to search for. Each break before it began a sample too.
            found = sample - int(index.breaks.searchsorted(row, "right"))
            found = max(found, int(index.bounds[1:].searchsorted(row)))
        part = Parts(field.store)[found]
        return part, row - part.start

    def file_names(self) -> list[bytes]:
        """In their order, and without what changes when their folder is moved."""
        field = self.fields[0]
        if isinstance(field, ArrayField) and field.store.joined:
            return [path for path, _ in groupby(paths_of_parts(field.store.joined))]
        return below_common_folder(self._table_paths)

    def iter_data_paths(self) -> Iterator[str]:
        """Yield the files that hold the values, with repeats, and through virtual datasets."""
        if self._table_paths:
            yield from self._table_paths
            return
        for store in (field.store for field in self.fields if isinstance(field, ArrayField)):
            for part in store.parts() if store.joined else [store.description]:
                is_virtual = part.layout.kind == "virtual"
                for source in VirtualStore(part).describe_sources() if is_virtual else [part]:
                    yield source.file.path

    def extremes(self) -> set[int]:
        """The shortest and the longest sample of each field whose samples differ in length."""
        lengths: list[Any] = []
        if isinstance(self.sampling, FileSamples):
            lengths += map(np.diff, self.sampling.segments)
        objects = [
            field
            for field in self.fields
            if field.dtype.kind == "O" and h5py.check_string_dtype(field.dtype) is None
        ]
        if objects and isinstance(self.sampling, RowSamples):
            first = RowSamples(min(self.sampling.size, _PROBED_SAMPLES), len(objects))
            for column in _read(objects, first, range(first.size)):
                if isinstance(column, list):
                    lengths.append([0 if each is None else len(each) for each in column])
        ends = [(int(np.argmin(each)), int(np.argmax(each))) for each in lengths]
        return {sample for pair in ends if pair[0] != pair[1] for sample in pair}


class FieldReading:
    """The `Reading` of a dataset of fields. With `columns`, a load has read it already."""

    def __init__(
        self, reader: SampleReader, indices: Indices, columns: Columns | None = None
    ) -> None:
        self._reader = reader
        self._indices = indices
        self._read = columns

    def add_to(self, work: Work, allocate: Allocate | None) -> None:
        reader, allocate = self._reader, allocate or np.empty
        self._memory = SampleMemory(reader.fields, reader.sampling, self._indices, allocate)
        self._memory.gather(work, 0, len(self._indices))

    def stacked(self) -> Any:
        return self._reader.pack(self._columns())

    def samples(self) -> list[Any]:
        keys, columns = self._reader.keys, self._columns()
        if keys is None:
            return list(columns[0])
        samples: list[dict[Hashable, Any]] = [{} for _ in range(len(self._indices))]
        for key, column in zip(keys, columns, strict=True):
            for sample, value in zip(samples, column, strict=False):
                sample[key] = value
        return samples

    def read_alone(self, slot: int) -> Any:
        return self._reader.read_one(int(self._indices[slot]))

    def _columns(self) -> Columns:
        return self._memory.columns(0, len(self._indices)) if self._read is None else self._read


def _read(fields: Sequence[Field], sampling: Sampling, indices: Indices) -> Columns:
    memory = SampleMemory(fields, sampling, indices, np.empty)
    work = Work()
    memory.gather(work, 0, len(indices))
    work.run()
    return memory.columns(0, len(indices))
