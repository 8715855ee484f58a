"""`Dataset`: samples by number."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, Self

import numpy as np

from h5fast._base.errors import raise_unless_from_file
from h5fast._base.pickles import picklable
from h5fast._engine.work import Work
from h5fast._handles.parts import Part
from h5fast.training._indices import Indices, as_array, is_single, sample_index, sample_indices
from h5fast.training._samples.calls import Calls, out_of_turn, raise_unless_from_sample
from h5fast.training._samples.closures import (
    migrate_closure,
    unwrap_function,
    wrap_unless_importable,
)
from h5fast.training._samples.collate import Path, collate
from h5fast.training._samples.early_rows import EarlyRows
from h5fast.training._samples.field_reader import SampleReader
from h5fast.training._samples.function_reader import FunctionReader
from h5fast.training._samples.memory import Allocate
from h5fast.training._samples.reading import Reading

# The samples of a batch that one job has read, while a subclass asks for them one at a time.
_read_ahead: ContextVar[tuple[Dataset, dict[int, Any]] | None] = ContextVar(
    "read_ahead", default=None
)


@picklable
class Dataset:
    """A map-style dataset over HDF5 files, a `File`, a `Frame` or Parquet files.

    `fields` is a name, a list of names, or a dict from key to name. A sample is an array for one
    name, and otherwise a dict of arrays. It holds one row; with `window=n`, `n` rows of one file,
    every `stride` rows or from each of `starts`; and with `window="file"`, a file's whole dataset.
    `transform` takes a sample and returns what to deliver. `index` names a saved index.
    `storage_options` are for URLs.

    `dataset[i]` is a sample, and `dataset[[i, j]]` a stacked batch. A dataset pickles and survives
    a fork. A subclass may override `__getitem__`, which is then given single indices only.
    """

    def __init__(
        self,
        source: Any,
        fields: Hashable | Sequence[Hashable] | Mapping[Any, Hashable],
        *,
        window: int | Literal["file"] | None = None,
        stride: int | None = None,
        starts: Any = None,
        transform: Callable[[Any], Any] | None = None,
        index: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.transform = _checked_transform(transform)
        self._reader: Any = SampleReader(
            source, fields, window, stride, starts, index, storage_options
        )

    @classmethod
    def from_function(
        cls,
        sample: Callable[[int], Any],
        length: int,
        transform: Callable[[Any], Any] | None = None,
    ) -> Self:
        """A dataset of `length` samples of any layout.

        `sample(i)` says what to read: it returns lazy reads, such as `array.lazy[i]`, and plain
        values, nested in any lists, tuples, mappings and dataclasses. `transform` gets the same
        structure with the values in it. The reads of a batch are one job.
        """
        dataset = cls.__new__(cls)
        dataset.transform = _checked_transform(transform)
        dataset._reader = FunctionReader(sample, length)
        return dataset

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        override = cls.__getitem__
        if override is Dataset.__getitem__ or hasattr(override, "splits_batches"):
            return

        @functools.wraps(override)
        def split_batches(self: Dataset, index: Any) -> Any:
            if is_single(index):
                return override(self, index)
            return _read_batch(self, index)

        vars(split_batches)["splits_batches"] = True
        cls.__getitem__ = split_batches  # type: ignore[method-assign]

    def __len__(self) -> int:
        return self._reader.size

    def __getitem__(self, index: Any) -> Any:
        if not is_single(index):
            return _read_batch(self, index)
        number = sample_index(index, self._reader.size)
        ahead = _read_ahead.get()
        if ahead is not None and ahead[0] is self and number in ahead[1]:
            sample = ahead[1].pop(number)
        else:
            sample = self._reader.read_one(number)
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A list of samples, read by one job. torch's `DataLoader` calls this."""
        if len(indices) and isinstance(indices[0], list):
            raise TypeError(
                "got a batch of batches: a DataLoader whose sampler yields batches, "
                "as h5fast.torch.Sampler does, needs batch_size=None"
            )
        return _read_now(self, indices, None).samples()

    def locate(self, index: int, field: Hashable = None) -> tuple[Part, int]:
        """The part of a field that a sample comes from, and the sample's first row in that part.

        `field` is a key of the sample, by default the first.
        """
        if not isinstance(self._reader, SampleReader):
            raise TypeError("only its own function knows where a sample of from_function lies")
        if reads_for_itself(self):
            raise TypeError(
                f"{type(self).__name__} has a length of its own, so only its __getitem__ knows "
                f"where a sample lies"
            )
        return self._reader.locate(sample_index(index, checked_length(self)), field)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        attributes, slots = _split_state(state)
        if "transform" not in attributes:
            return state
        attributes = attributes | {"transform": wrap_unless_importable(attributes["transform"])}
        return (attributes, slots) if slots else attributes

    def __setstate__(self, state: Any) -> None:
        attributes, slots = _split_state(state)
        vars(self).update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)
        if "transform" in attributes:
            vars(self)["transform"] = unwrap_function(attributes["transform"])

    def _set_version_2_state(self, state: Any) -> None:
        """Version 2 loads closures unchecked, and records at most the dataset's Python version."""
        python_version = state.pop("_python_version", None) if isinstance(state, dict) else None
        self.__setstate__(state)
        if "transform" in vars(self):
            self.transform = migrate_closure(self.transform, python_version)
        if isinstance(reader := vars(self).get("_reader"), FunctionReader):
            reader.sample = migrate_closure(reader.sample, python_version)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} samples of {self._reader}>"


def _split_state(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes and the slots. The state of a subclass with `__slots__` is a pair."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return attributes or {}, slots


def _checked_transform(transform: Any) -> Callable[[Any], Any] | None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable, not {transform!r}")
    return transform


def overrides_getitem(dataset: Dataset) -> bool:
    return type(dataset).__getitem__ is not Dataset.__getitem__


def makes_its_batches(dataset: Dataset) -> bool:
    """Whether a subclass has its own `__getitems__`. Only that knows what a batch holds."""
    return type(dataset).__getitems__ not in (Dataset.__getitems__, None)


def transforms(dataset: Dataset) -> bool:
    """Whether the user's code gets the samples once they are read."""
    return dataset.transform is not None or overrides_getitem(dataset)


def reads_for_itself(dataset: Dataset) -> bool:
    """Whether nothing can be read ahead for a subclass.

    With a length of its own, its indices say nothing about rows. And a `sample` function must not
    be called for a sample that it may not ask for.
    """
    reader = dataset._reader
    return overrides_getitem(dataset) and (
        len(dataset) != reader.size or not isinstance(reader, SampleReader)
    )


def checked_length(dataset: Dataset) -> int:
    length, stored = len(dataset), dataset._reader.size
    if length > stored and not overrides_getitem(dataset):
        raise ValueError(
            f"{type(dataset).__name__} counts {length} samples but has {stored}: "
            f"override __getitem__ as well as __len__"
        )
    return length


class PlannedSamples:
    """Some samples of one `Dataset`, on their way from the reader through the user's code."""

    def __init__(
        self,
        dataset: Dataset,
        indices: Indices,
        calls: Calls,
        reading: Reading | None = None,
        failed: bool = False,
    ) -> None:
        self.calls = calls
        self._dataset = dataset
        self._indices = indices
        self._reading = reading
        self._failed = failed

    def add_to(self, work: Work, allocate: Allocate | None) -> None:
        dataset = self._dataset
        if reads_for_itself(dataset):
            return
        self._reading = reading = dataset._reader.prepare(self._indices, self.calls)
        try:
            reading.add_to(work, None if transforms(dataset) or self.calls.errors else allocate)
        except Exception as error:
            self.survive(error)

    def survive(self, error: Exception) -> None:
        """Raise a read's error, unless a bad sample is to be skipped or a subclass may catch it."""
        raise_unless_from_file(error)
        if not (self.calls.skips or overrides_getitem(self._dataset)):
            raise error
        self._failed = True

    def stacked(self) -> Any:
        if self._reading is None or self._failed or transforms(self._dataset):
            return None
        return self._reading.stacked()

    def samples(self, read_failed: bool = False, early: EarlyRows | None = None) -> list[Any]:
        dataset, calls, reading = self._dataset, self.calls, self._reading
        failed = read_failed or self._failed
        if reading is None or overrides_getitem(dataset):
            numbers = as_array(self._indices).tolist()
            read = [] if failed or reading is None else reading.samples()
            token = _read_ahead.set((dataset, dict(zip(numbers, read, strict=False))))
            try:
                return calls.each(dataset.__getitem__, numbers, early)
            finally:
                _read_ahead.reset(token)
        if failed:
            samples = calls.each(reading.read_alone, range(len(self._indices)))
        else:
            samples = reading.samples()
        if dataset.transform is None:
            return samples if early is None else calls.each(lambda sample: sample, samples, early)
        return calls.each(dataset.transform, samples, early)


def uneven_paths(dataset: Any) -> set[Path]:
    """Where the samples differ in length, so that even a batch which could stack is a list."""
    if not isinstance(dataset, Dataset) or not isinstance(reader := dataset._reader, SampleReader):
        return set()
    if reader.uneven is None or reader.uneven[0] is not dataset.transform:
        # Only trying tells whether the user's code evens out the lengths. A sample that it
        # rejects may be one that nobody asks for, and fails in its turn otherwise.
        uneven: set[Path] = set()
        try:
            if extremes := sorted(reader.extremes()):
                with out_of_turn():
                    collate(Calls(0, 0, extremes).each(dataset.__getitem__, extremes), uneven)
        except Exception as error:
            raise_unless_from_sample(error)
        reader.uneven = (dataset.transform, uneven)
    return set(reader.uneven[1])


def _read_now(dataset: Dataset, index: Any, allocate: Allocate | None) -> PlannedSamples:
    indices = sample_indices(index, checked_length(dataset))
    work, planned = Work(), PlannedSamples(dataset, indices, Calls.direct(len(indices)))
    planned.add_to(work, allocate)
    try:
        work.run()
    except OSError as error:
        planned.survive(error)
    return planned


def _read_batch(dataset: Dataset, index: Any) -> Any:
    if isinstance(index, tuple):
        raise TypeError("a dataset has one axis: index it with an integer or a list of them")
    planned = _read_now(dataset, index, np.empty)
    if (batch := planned.stacked()) is not None:
        return batch
    samples = planned.samples()
    return collate(samples, uneven_paths(dataset)) if samples else []
