"""What the code that is asking a `Sampler` for batches will do with them.

No trainer tells a sampler that it is wrapped, so the call stack is inspected.
"""

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_ACCELERATE = "accelerate.data_loader"
_TORCH = "torch.utils.data.dataloader"


def _walk_stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _find_caller(module: str, *classes: str, method: str | None = None) -> Any:
    """Return the innermost instance of `classes` that is running `method`, or any method."""
    if module not in sys.modules:
        return None
    types = tuple(getattr(sys.modules[module], name) for name in classes)
    callers = (
        frame.f_locals.get("self")
        for frame in _walk_stack()
        if method in (None, frame.f_code.co_name)
    )
    return next((caller for caller in callers if issubclass(type(caller), types)), None)


def find_accelerate_divider() -> Any:
    """Return accelerate's object that will divide the batches among the ranks, or None."""
    return _find_caller(_ACCELERATE, "BatchSamplerShard", "DataLoaderDispatcher")


def find_accelerate_loader() -> Any:
    """Return accelerate's loader if it is iterating, or None."""
    return _find_caller(_ACCELERATE, "DataLoaderShard", "DataLoaderDispatcher", method="__iter__")


def find_worker_iterator() -> Any:
    """Return the iterator of a `DataLoader` with workers that is requesting a batch, or None."""
    iterator = _find_caller(_TORCH, "_BaseDataLoaderIter")
    return iterator if iterator is not None and iterator._num_workers else None


def is_loader_starting() -> bool:
    return _find_caller(_TORCH, "DataLoader") is not None


def is_wrapped_by_generator() -> bool:
    """Return whether a generator, which ends at the first `StopIteration`, requests for torch."""
    frames = itertools.takewhile(lambda frame: frame.f_code.co_name != "_next_index", _walk_stack())
    return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in list(frames))


def find_rebuilt_batch_sampler() -> Any:
    """Return the `batch_sampler` whose class Lightning is calling to build a copy, or None."""
    for frame in _walk_stack():
        if frame.f_code.co_name == "_dataloader_init_kwargs_resolve_sampler":
            return frame.f_locals.get("batch_sampler")
    return None
