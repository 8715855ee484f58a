"""How the samples of a dataset, or of a nest of torch's wrappers, lie in chunks."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from h5fast._base.pickles import picklable
from h5fast._engine.field import Chunking, Field
from h5fast._model.rows import bounds_of
from h5fast._model.selection import Integers
from h5fast.training._indices import Indices, as_array
from h5fast.training._samples.collate import Path
from h5fast.training._samples.dataset import (
    Dataset,
    makes_its_batches,
    reads_for_itself,
    transforms,
    uneven_paths,
)
from h5fast.training._samples.evidence import Evidence, collect, digest, digest_files, joined
from h5fast.training._samples.field_reader import SampleReader
from h5fast.training._samples.sampling import FileSamples, RowSamples, Strided
from h5fast.training._samples.wrappers import is_stack, members_of, stack_keys, unwrapped

# These figures decide the order of shuffle="chunks": a change needs a new state version.
MIB = 1 << 20
USUAL_BUFFER = 24 * MIB  # Fits the chunk cache, which is all that a Sampler's workers have.
LARGEST_BUFFER = 128 * MIB
_GROUPS_IN_BUFFER = 16
_MOST_GROUPS = 1 << 20
_GROUP_TO_WASTE = 8  # A group's size, against what its edges cause to be decoded twice.
_OBJECT_BYTES = 256  # A guess at a string's size.
INDEX_BYTES = 32  # What planning takes for each sample.
_PROBED_MEMBERS = 4


@picklable
class Groups(NamedTuple):
    """Samples that share chunks, and so are best read together.

    With the samples sorted by their first row, group `i` is those from `bounds[i]` to
    `bounds[i + 1]`. `by_row` is that sorted list, or None if they are sorted already.
    A footprint's `buffer_samples` is the limit of states 1 to 3, and part of every state's digest.
    """

    bounds: Integers
    by_row: Integers | None
    buffer_samples: int


@picklable
class FieldSizes(NamedTuple):
    """The typical sizes of one field."""

    chunking: Chunking
    rows: int
    row_bytes: int
    chunk_rows: int
    sample_rows: int


def _measure(field: Field, length: int | None, samples: int) -> FieldSizes:
    chunking = field.chunking()
    rows = field.shape[0]
    item_bytes = _OBJECT_BYTES if field.dtype.hasobject else field.dtype.itemsize
    row_bytes = max(1, item_bytes * math.prod(field.shape[1:]))
    stretches = np.diff(chunking.bounds)
    chunk_rows = 1
    if rows:
        middle = np.argsort(chunking.chunk_rows, kind="stable")
        typical = middle[stretches[middle].cumsum().searchsorted((rows + 1) // 2)]
        chunk_rows = int(min(chunking.chunk_rows[typical], stretches[typical]))
    sample_rows = rows // max(samples, 1) if length is None else length
    return FieldSizes(chunking, rows, row_bytes, chunk_rows, max(sample_rows, 1))


@picklable
class Footprint:
    """The samples that a dataset held when this was made.

    Subsets are taken off `dataset`. What is left is ours, or one of torch's that combines
    `members`, or one that can only be indexed. Only a dataset of fields has extents.
    """

    members: Sequence[Footprint] = ()

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._picks, self.size = unwrapped(dataset)
        self._sampling: Any = None
        self._extents: list[FieldSizes] = []
        self.sample_bytes = self.widest_field_bytes = self._stored_bytes = 1
        if members := members_of(self.dataset):
            self.members = [Footprint(member) for member in members]
            combine = sum if is_stack(self.dataset) else max
            self.sample_bytes = combine(member.sample_bytes for member in self.members)
            self._stored_bytes = sum(member._stored_bytes for member in self.members)
        elif isinstance(self.dataset, Dataset) and isinstance(self.dataset._reader, SampleReader):
            self._measure_fields(self.dataset._reader)

    def _measure_fields(self, reader: SampleReader) -> None:
        self._sampling = sampling = reader.sampling
        self._extents = [
            _measure(field, length, sampling.size)
            for field, length in zip(reader.fields, sampling.lengths, strict=True)
        ]
        field_bytes = [extent.row_bytes * extent.sample_rows for extent in self._extents]
        self.sample_bytes = sum(field_bytes)
        self.widest_field_bytes = max(field_bytes)
        self._row_bytes = sum(extent.row_bytes for extent in self._extents)
        self._stored_bytes = sum(extent.row_bytes * extent.rows for extent in self._extents)

    def updated(self, dataset: Any) -> Footprint:
        """This footprint, unless `dataset` holds other samples by now."""
        inner, picks, size = unwrapped(dataset)
        members = members_of(inner)
        is_same = (
            inner is self.dataset
            and (size, len(members)) == (self.size, len(self.members))
            and np.array_equal(picks, self._picks)  # type: ignore[arg-type]
            and all(old.updated(new) is old for old, new in zip(self.members, members, strict=True))
        )
        return self if is_same else Footprint(dataset)

    @property
    def has_fields(self) -> bool:
        """Whether this is one dataset of fields, whose indices say which rows to read."""
        return self._knows_rows and not makes_its_batches(self.dataset)

    @property
    def _knows_rows(self) -> bool:
        return bool(self._extents) and not reads_for_itself(self.dataset)

    @property
    def runs_user_code(self) -> bool:
        if self.members:
            return any(member.runs_user_code for member in self.members)
        return not self.has_fields or transforms(self.dataset)

    @cached_property
    def member_bounds(self) -> Integers:
        """The first sample of each member of a `ConcatDataset`, then the number of samples."""
        return bounds_of(np.array([member.size for member in self.members]))

    @cached_property
    def uneven_in_members(self) -> set[Path]:
        of_members = (
            member.uneven_in_members if member.members else uneven_paths(member.dataset)
            for member in self.members
        )
        if not is_stack(self.dataset):
            return next(filter(None, of_members), set())
        keys = stack_keys(self.dataset) or range(len(self.members))
        return {(key, *path) for key, paths in zip(keys, of_members, strict=True) for path in paths}

    def check_chunks(self) -> None:
        """Refuse shuffle="chunks" unless it is known which chunks each sample reads."""
        if (unknown := self._unknown_dataset) is not None:
            kind = "a function" if isinstance(unknown, Dataset) else f"a {type(unknown).__name__}"
            raise ValueError(
                f'shuffle="chunks" must know which chunks a sample reads before it is made, and '
                f"cannot where samples come from {kind}. Use shuffle=True"
            )

    @cached_property
    def _unknown_dataset(self) -> Any:
        if self.members:
            unknown = (member._unknown_dataset for member in self.members)
            return next((dataset for dataset in unknown if dataset is not None), None)
        return None if self._extents else self.dataset

    @property
    def samples_are_rows(self) -> bool:
        """Whether sample `i` is row `i`."""
        return isinstance(self._sampling, RowSamples) and self._picks is None

    def in_dataset(self, indices: Indices) -> Indices:
        """The dataset's own numbers for samples of the subset."""
        return indices if self._picks is None else self._picks[as_array(indices)]

    def fingerprint(self, with_groups: bool) -> str:
        of_groups = [self._groups_fingerprint] if with_groups else []
        return digest([self._data_fingerprint, *of_groups])

    def evidence(self) -> Evidence:
        if not self._extents:
            stride = -(-len(self.members) // _PROBED_MEMBERS) or 1
            return joined([member.evidence() for member in self.members[::stride]])
        reader = self.dataset._reader
        if reader.evidence is None:
            segments = [field.segments() for field in reader.fields]
            if not isinstance(self._sampling, FileSamples):
                segments = [reduce(np.union1d, segments)] * len(segments)
            row_bytes = [extent.row_bytes for extent in self._extents]
            chunk_bytes = sum(extent.row_bytes * extent.chunk_rows for extent in self._extents)
            names = reader.file_names()
            reader.evidence = collect(reader.fields, segments, row_bytes, chunk_bytes, names)
        return reader.evidence

    @cached_property
    def files_digest(self) -> str | None:
        return digest_files(self._iter_paths())

    def _iter_paths(self) -> Iterator[str]:
        for member in self.members:
            yield from member._iter_paths()
        if self._extents:
            yield from self.dataset._reader.iter_data_paths()

    @cached_property
    def _data_fingerprint(self) -> str:
        if not self._extents:
            members = [member._data_fingerprint for member in self.members]
            return digest([self.size, self._picks, *members])
        fields = sorted(field.fingerprint() for field in self.dataset._reader.fields)
        return digest([self.size, self._picks, *fields, *self._sampling.identity])

    @cached_property
    def _groups_fingerprint(self) -> str:
        return digest(self.groups or ())

    def amplification(self, batch_size: int) -> float:
        """The bytes that a fully shuffled batch decodes for each byte that it delivers."""
        samples = min(batch_size, self.size)
        if not samples or self._unknown_dataset is not None or self._samples_own_their_chunks():
            return 1.0
        if self.members:
            ratios = [member.amplification(batch_size) for member in self.members]
            weights = [member.size * member.sample_bytes for member in self.members]
            return float(np.average(ratios, weights=weights))
        decoded = sum(
            min(samples * (extent.sample_rows + extent.chunk_rows - 1), extent.rows)
            * extent.row_bytes
            for extent in self._extents
        )
        return decoded / (samples * self.sample_bytes)

    @cached_property
    def stored_bytes_per_sample(self) -> int:
        """Less than `sample_bytes` where windows overlap."""
        return max(1, min(self.sample_bytes, self._stored_bytes // max(self.size, 1)))

    @cached_property
    def groups(self) -> Groups | None:
        """None if no two samples have a chunk in common that is worth keeping together."""
        if self.size < 2 or self._unknown_dataset is not None:
            return None
        if self.members:
            return self._groups_of_members()
        if not self._knows_rows or self._samples_own_their_chunks():
            return None
        # The field with the largest chunks loses most when they are split, so it draws the lines.
        lead = max(self._extents, key=lambda extent: extent.chunk_rows * extent.row_bytes)
        chunks = self._chunks_in_group(lead)
        if chunks == 1 and lead.chunking.chunk_rows.max() == 1:
            return None
        rows = _first_rows_of_groups(lead.chunking, chunks)

        by_row = None
        if isinstance(self._sampling, Strided) and self._picks is None:
            bounds = self._sampling.count_before(rows)
        else:
            number = [extent is lead for extent in self._extents].index(True)
            starts = self._sampling.runs(as_array(self.in_dataset(range(self.size))))[number].starts
            if (np.diff(starts) < 0).any():
                by_row = np.argsort(starts, kind="stable")
                starts = starts[by_row]
            bounds = starts.searchsorted(rows)
        return self._groups(bounds, by_row)

    def _groups_of_members(self) -> Groups | None:
        if is_stack(self.dataset):
            lead = max(self.members, key=lambda each: each.amplification(1) * each.sample_bytes)
            labels = lead._group_labels(0)
        else:
            firsts = zip(self.members, self.member_bounds.tolist(), strict=False)
            labels = np.concatenate([member._group_labels(first) for member, first in firsts])
        labels = labels if self._picks is None else labels[self._picks]
        by_row = np.argsort(labels, kind="stable") if (np.diff(labels) < 0).any() else None
        changes = np.diff(labels if by_row is None else labels[by_row])
        return self._groups(np.flatnonzero(changes) + 1, by_row)

    def _group_labels(self, first: int) -> Integers:
        """For each sample, the number of its group, counting from `first`."""
        if self.groups is None:
            return np.arange(first, first + self.size)
        bounds, by_row, _ = self.groups
        labels = np.repeat(np.arange(first, first + len(bounds) - 1), np.diff(bounds))
        return labels if by_row is None else labels[np.argsort(by_row)]

    def _groups(self, bounds: Integers, by_row: Integers | None) -> Groups | None:
        # A subclass may count fewer samples than are stored.
        bounds = np.union1d(bounds[bounds < self.size], [0, self.size])
        if len(bounds) > self.size:
            return None
        return Groups(bounds, by_row, self._buffer_samples(self.size // (len(bounds) - 1)))

    def _buffer_samples(self, group_samples: int) -> int:
        most = LARGEST_BUFFER // (self.sample_bytes + INDEX_BYTES)
        usual = USUAL_BUFFER // (self.stored_bytes_per_sample + INDEX_BYTES)
        # Windows that overlap many times over deliver far more than they decode. Their buffer
        # outgrows one job, rather than shrink to a few chunks.
        usual = min(usual, max(most // 2, usual // 3))
        return max(usual, min(_GROUPS_IN_BUFFER * group_samples, most), 1)

    def _samples_own_their_chunks(self) -> bool:
        return isinstance(self._sampling, FileSamples) and all(
            extent.chunk_rows == 1 or np.isin(segments, extent.chunking.bounds).all()
            for extent, segments in zip(self._extents, self._sampling.segments, strict=True)
        )

    def _chunks_in_group(self, lead: FieldSizes) -> int:
        """Enough that the chunks which two groups both need are a small share of either."""
        waste = 0
        for extent in self._extents:
            window, chunk = extent.sample_rows, extent.chunk_rows
            if isinstance(self._sampling, Strided):
                stride = self._sampling.stride
                tiles = (chunk % stride == 0 and window <= stride) or stride % chunk == 0
            else:
                stride, tiles = extent.rows // max(self._sampling.size, 1), chunk == 1
            aligned = (tiles or window == 1) and lead.chunk_rows % chunk == 0
            waste += (
                max(window - max(stride, 1), 0) + (0 if aligned else chunk)
            ) * extent.row_bytes
        chunk_bytes = lead.chunk_rows * self._row_bytes
        wanted = -(-_GROUP_TO_WASTE * waste // chunk_bytes)
        largest = min(LARGEST_BUFFER, self._stored_bytes) // _GROUPS_IN_BUFFER
        return max(1, min(wanted, largest // chunk_bytes))


def _first_rows_of_groups(chunking: Chunking, chunks_in_group: int) -> Integers:
    """The first row of every so many chunks, found without listing them all."""
    bounds, chunk_rows = chunking
    counts = -(-np.diff(bounds) // np.maximum(chunk_rows, 1))
    ends = counts.cumsum()
    chunks = int(counts.sum())
    firsts = np.arange(0, chunks, max(chunks_in_group, -(-chunks // _MOST_GROUPS)))
    stretch = ends.searchsorted(firsts, "right")
    return bounds[stretch] + (firsts - (ends - counts)[stretch]) * chunk_rows[stretch]
