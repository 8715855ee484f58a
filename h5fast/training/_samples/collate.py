"""Stacks whatever a transform or a subclass returns into a batch of the same structure."""

import contextlib
import sys
from collections.abc import Hashable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from h5fast._base.errors import warn
from h5fast._base.trees import get_children, get_node_kind, rebuild_node
from h5fast._handles.lazy import Lazy
from h5fast.training._samples.memory import Allocate

# The keys that lead from a sample to one of its arrays.
type Path = tuple[Hashable, ...]
# A longer list is taken to hold a batch's samples, and not a sample's fields.
_MOST_FIELDS_IN_LIST = 8
# Checking a smaller tensor costs more than copying it once more.
_LEAST_BYTES_IN_PLACE = 8 << 10


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def collate(
    samples: Sequence[Any],
    uneven: set[Path],
    path: Path = (),
    allocate: Allocate = np.empty,
    ready: Mapping[Path, Any] = {},
) -> Any:
    """Arrays at a path in `uneven` stay a list. So do those that cannot stack, which join it.

    `ready` has the fields that are stacked already.
    """
    if path in ready:
        return ready[path]
    first = samples[0]
    if type(first) is np.ndarray and path not in uneven and _are_alike(samples):
        # For small arrays, this takes a fifth of the time of `np.stack`.
        column = column_like(first, len(samples), allocate)
        column[...] = samples
        return column
    if isinstance(first, np.generic) and len(set(map(type, samples))) == 1 and path not in uneven:
        return np.array(samples)
    kind = get_node_kind(type(first))
    if kind == "mapping" or (kind == "dataclass" and len(set(map(type, samples))) == 1):
        children = {
            key: collate(column, uneven, (*path, key), allocate, ready)
            for key, column in transpose_nodes(samples).items()
        }
        return rebuild_node(first, children)

    if isinstance(first, list) and all(isinstance(x, Number) for s in samples for x in s):
        return collate([np.array(sample) for sample in samples], uneven, path, allocate)
    if path in uneven or (kind == "sequence" and len(set(map(len, samples))) > 1):
        uneven.add(path)
        return list(samples)
    if kind == "sequence":
        children = {
            index: collate(column, uneven, (*path, index), allocate, ready)
            for index, column in enumerate(zip(*samples, strict=True))
        }
        return rebuild_node(first, children)

    # A missing sequence is None, and may stand anywhere in the batch.
    first = next((sample for sample in samples if sample is not None), None)
    if _is_small_tensor(first):
        # Asking small tensors for their shapes costs more than stacking them, which checks those.
        with contextlib.suppress(RuntimeError, TypeError):
            return sys.modules["torch"].stack(samples)
    if isinstance(first, np.ndarray) or is_tensor(first):
        if len(set(map(np.shape, samples))) > 1:
            uneven.add(path)
            return list(samples)
        if not is_tensor(first):
            return np.stack(samples)
        in_place = allocate is not np.empty and stacks_in_place(first)
        in_place = in_place and samples[0].nbytes >= _LEAST_BYTES_IN_PLACE
        in_place = in_place and all(map(stacks_in_place, samples)) and _are_alike(samples)
        out = column_like(first, len(samples), allocate) if in_place else None
        return sys.modules["torch"].stack(samples, out=out)
    leaf_types = set(map(type, samples))
    if Lazy in leaf_types:
        raise TypeError(
            f"{_name_of(path)} is a lazy read that nothing has loaded. Return it from the `sample` "
            f"of Dataset.from_function, or pass it to h5fast.load"
        )
    if all(issubclass(leaf_type, np.generic | Number) for leaf_type in leaf_types):
        return np.array(samples)
    return np.fromiter(samples, object, len(samples))


def transpose_nodes(nodes: Sequence[Any]) -> dict[Any, list[Any]]:
    """Return, for each key of `nodes[0]`, the list of that child of every node."""
    rows: list[Any] = [node if type(node) is dict else get_children(node) for node in nodes]
    keys = rows[0].keys()
    for row in rows:
        if row is None or row.keys() != keys:
            raise ValueError(
                f"samples cannot form a batch: one has the keys {list(keys)}, and another "
                f"has {'none' if row is None else list(row)}"
            )
    return {key: [row[key] for row in rows] for key in keys}


def _is_small_tensor(value: Any) -> bool:
    return is_tensor(value) and stacks_in_place(value) and value.nbytes < _LEAST_BYTES_IN_PLACE


def _name_of(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def stacks_in_place(value: Any) -> bool:
    """Whether it is an array or a tensor with nothing to it but its bytes."""
    if type(value) is np.ndarray:
        return value.dtype.isnative and not (value.dtype.hasobject or value.dtype.names)
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is torch.Tensor
        and (value.is_cpu and value.layout == torch.strided and value.numel() > 0)
        and not (value.requires_grad or value.is_quantized)
    )


def column_like(value: Any, count: int, allocate: Allocate) -> Any:
    """Memory for `count` such arrays or tensors."""
    if type(value) is np.ndarray:
        return allocate((count, *value.shape), value.dtype)
    # As bytes, since numpy lacks some of torch's types.
    memory = sys.modules["torch"].from_numpy(allocate((count * value.nbytes,), np.dtype("u1")))
    return memory.view(value.dtype).view(count, *value.shape)


def _are_alike(samples: Sequence[Any]) -> bool:
    first = samples[0]
    kind, dtype, shape = type(first), first.dtype, first.shape
    for sample in samples:
        if type(sample) is not kind or sample.shape != shape or sample.dtype != dtype:
            return False
    return stacks_in_place(first)


class ListWatch:
    """Warns once when a field is an array in one batch and a list in another."""

    def __init__(self) -> None:
        self._is_list: dict[Path, bool] | None = {}

    def check(self, batch: Any, path: Path = ()) -> None:
        if self._is_list is None:
            return
        if get_node_kind(type(batch)) in ("mapping", "dataclass"):
            for key, part in (get_children(batch) or {}).items():
                self.check(part, (*path, key))
            return
        is_list = isinstance(batch, list)
        if not isinstance(batch, tuple) and self._is_list.setdefault(path, is_list) != is_list:
            self._is_list = None
            warn(
                f"{_name_of(path)} is an array in some batches and a "
                f"list in others, because its samples differ in shape. Pad or crop them in the "
                f"transform, or pass collate="
            )
        elif isinstance(batch, tuple) or (is_list and len(batch) <= _MOST_FIELDS_IN_LIST):
            for number, part in enumerate(batch):
                self.check(part, (*path, number))
