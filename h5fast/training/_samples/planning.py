"""The way of one batch, for every kind of dataset.

`plan` calls the `sample` functions and adds all the reads to one work. Once that is done, `finish`
runs the rest of the user's code and collates. Where none follows, the samples were read straight
into their batch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from h5fast._engine.work import Work
from h5fast.training._indices import Indices, as_array
from h5fast.training._samples import collate as stacking
from h5fast.training._samples.calls import Calls, Failure
from h5fast.training._samples.dataset import (
    Dataset,
    PlannedSamples,
    makes_its_batches,
    transforms,
    uneven_paths,
)
from h5fast.training._samples.early_rows import FEWEST_EARLY_ROWS, EarlyRows
from h5fast.training._samples.field_reader import FieldReading
from h5fast.training._samples.footprint import Footprint
from h5fast.training._samples.memory import Allocate, Columns
from h5fast.training._samples.wrappers import is_stack, stack_keys


class Planned(Protocol):
    @property
    def calls(self) -> Calls: ...

    def stacked(self) -> Any:
        """The batch, if it was read as one; otherwise None."""

    def samples(self, read_failed: bool, early: EarlyRows | None) -> Sequence[Any]:
        """Each sample after the user's code. One that has an error in `calls` may be anything."""


def plan(
    footprint: Footprint,
    work: Work,
    indices: Indices,
    calls: Calls,
    allocate: Allocate | None = None,
) -> Planned:
    """`indices` count the footprint's samples.

    `allocate` is only for the batch's own memory. Leave it out if a `collate` gets the samples.
    """
    dataset, indices = footprint.dataset, footprint.in_dataset(indices)
    if isinstance(dataset, Dataset) and not makes_its_batches(dataset):
        planned = PlannedSamples(dataset, indices, calls)
        planned.add_to(work, allocate)
        return planned
    if not footprint.members:
        return _Foreign(calls, dataset, as_array(indices).tolist())
    if is_stack(dataset):
        as_batch = allocate is not None and _is_read_as_batch(footprint)
        allocate = allocate if as_batch else None
        members = [plan(member, work, indices, calls, allocate) for member in footprint.members]
        return _Stacked(calls, stack_keys(dataset), members, as_batch)

    indices, bounds = as_array(indices), footprint.member_bounds
    owners = bounds.searchsorted(indices, "right") - 1
    shares = []
    for owner in np.unique(owners).tolist():
        slots = np.flatnonzero(owners == owner).tolist()
        own = indices[slots] - bounds[owner]
        shares.append((slots, plan(footprint.members[owner], work, own, calls.of(slots))))
    return _Joined(calls, shares)


def from_columns(
    footprint: Footprint, indices: Indices, columns: Columns | None, calls: Calls
) -> Planned:
    """A batch of fields that a load has read, or with None failed to. `indices` are in_dataset."""
    reading = FieldReading(footprint.dataset._reader, indices, columns)
    return PlannedSamples(footprint.dataset, indices, calls, reading, failed=columns is None)


def finish(
    footprint: Footprint,
    planned: Planned,
    allocate: Allocate = np.empty,
    collate: Callable[[Any], Any] | None = None,
    read_failed: bool = False,
) -> tuple[Any, list[Failure]]:
    """The batch, and the samples that were skipped. If those are all, the batch is None.

    After `read_failed`, each sample is read alone, so that only the bad ones fail.
    """
    calls = planned.calls
    is_whole = not (collate or read_failed or calls.errors)
    if is_whole and (batch := planned.stacked()) is not None:
        return batch, []
    uneven = set() if collate else _uneven_paths(footprint)
    pays = collate is None and len(calls.places) >= FEWEST_EARLY_ROWS
    early = EarlyRows(calls.places, uneven, allocate) if pays else None
    samples = planned.samples(read_failed, early)
    failures = list(map(Failure._make, sorted(calls.errors.items()))) if calls.errors else []
    if failures and not (samples := [samples[slot] for slot in calls.healthy()]):
        return None, failures
    if collate is not None:
        return collate(samples), failures
    return stacking.collate(
        samples, uneven, (), allocate, early.complete() if early else {}
    ), failures


def _uneven_paths(footprint: Footprint) -> set[stacking.Path]:
    if footprint.members:
        return set(footprint.uneven_in_members)
    return uneven_paths(footprint.dataset)


def _is_read_as_batch(footprint: Footprint) -> bool:
    if is_stack(footprint.dataset):
        return all(map(_is_read_as_batch, footprint.members))
    dataset = footprint.dataset
    return isinstance(dataset, Dataset) and not (transforms(dataset) or makes_its_batches(dataset))


class _Foreign(NamedTuple):
    """Samples of a dataset that is not ours, which reads them itself."""

    calls: Calls
    dataset: Any
    numbers: list[int]

    def stacked(self) -> None:
        return None

    def samples(self, read_failed: bool, early: EarlyRows | None) -> Sequence[Any]:
        if callable(read_batch := getattr(self.dataset, "__getitems__", None)):
            return self.calls.together(read_batch, self.numbers)
        return self.calls.each(self.dataset.__getitem__, self.numbers, early)


class _Stacked(NamedTuple):
    calls: Calls
    keys: list[Hashable] | None
    members: list[Planned]
    is_read_as_batch: bool

    def stacked(self) -> Any:
        if not self.is_read_as_batch:
            return None
        batches = [member.stacked() for member in self.members]
        return None if any(batch is None for batch in batches) else self._pack(batches)

    def samples(self, read_failed: bool, early: EarlyRows | None) -> Sequence[Any]:
        columns = [_counted_samples(member, read_failed, None) for member in self.members]
        return [self._pack(values) for values in zip(*columns, strict=True)]

    def _pack(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self.keys is None else dict(zip(self.keys, values, strict=True))


class _Joined(NamedTuple):
    calls: Calls
    # For each member of a `ConcatDataset` that has samples in the batch, their slots in it.
    shares: list[tuple[list[int], Planned]]

    def stacked(self) -> None:
        return None

    def samples(self, read_failed: bool, early: EarlyRows | None) -> Sequence[Any]:
        samples = [None] * len(self.calls.places)
        for slots, member in self.shares:
            for slot, sample in zip(
                slots, _counted_samples(member, read_failed, early), strict=True
            ):
                samples[slot] = sample
        return samples


def _counted_samples(member: Planned, read_failed: bool, early: EarlyRows | None) -> Sequence[Any]:
    samples, wanted = member.samples(read_failed, early), len(member.calls.places)
    if len(samples) != wanted:
        raise ValueError(f"__getitems__ gave {len(samples)} samples for {wanted} indices")
    return samples
