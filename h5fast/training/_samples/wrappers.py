"""Sees through torch's `Subset`, `ConcatDataset` and `StackDataset`, without importing torch."""

import os
import sys
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

from h5fast._handles.file import File
from h5fast._model.selection import Integers
from h5fast.tables import Frame
from h5fast.training._indices import sample_indices
from h5fast.training._samples.dataset import Dataset, checked_length


def _is_plain(dataset: Any, name: str) -> bool:
    """Whether it is of this class of torch's, or of a subclass that gives the same samples."""
    kind = getattr(sys.modules.get("torch.utils.data"), name, None)
    return (
        kind is not None
        and isinstance(dataset, kind)
        and all(
            getattr(type(dataset), method, None) is getattr(kind, method, None)
            for method in ("__getitem__", "__getitems__", "__len__")
        )
    )


def is_stack(dataset: Any) -> bool:
    return _is_plain(dataset, "StackDataset")


def stack_keys(stack: Any) -> list[Hashable] | None:
    """None if its samples are tuples."""
    return list(stack.datasets) if isinstance(stack.datasets, dict) else None


def members_of(dataset: Any) -> Sequence[Any]:
    """The datasets that this one joins or stacks; none if it does neither."""
    if is_stack(dataset):
        members = dataset.datasets.values() if stack_keys(dataset) else dataset.datasets
        is_intact = all(len(member) == len(dataset) for member in members)
    elif _is_plain(dataset, "ConcatDataset"):
        members = dataset.datasets
        is_intact = list(accumulate(map(len, members))) == list(dataset.cumulative_sizes)
    else:
        return ()
    if not is_intact:
        raise ValueError(
            f"a dataset in a {type(dataset).__name__} has changed its length: make a new "
            f"{type(dataset).__name__}"
        )
    return list(members)


def unwrapped(dataset: Any) -> tuple[Any, Integers | None, int]:
    """The dataset in a nest of subsets, the samples that they pick of it, and how many."""
    picks = None
    while _is_plain(dataset, "Subset"):
        indices = sample_indices(dataset.indices, len(dataset.dataset))
        picks = indices if picks is None else indices[picks]
        dataset = dataset.dataset
    length = checked_length(dataset) if isinstance(dataset, Dataset) else _foreign_length(dataset)
    return dataset, picks, length if picks is None else len(picks)


def _foreign_length(dataset: Any) -> int:
    kind = type(dataset)
    if isinstance(dataset, str | bytes | os.PathLike | File | Frame):
        raise TypeError(
            f"expected a dataset, not a {kind.__name__}: say what a sample is, with "
            f"h5fast.Dataset(source, fields)"
        )
    iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    if isinstance(dataset, iterable) or not (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    ):
        raise TypeError(
            f"expected an h5fast.Dataset or another map-style dataset, which has a length and is "
            f"indexed by integers, not {kind.__name__}"
        )
    return len(dataset)
