"""Lets accelerate gather the last steps of a `Sampler`, whose batch sizes differ among the ranks.

`Accelerator.gather` needs equal shapes, which accelerate gets by repeating samples. A `Sampler`
repeats none, and accelerate has no hook, so that method is wrapped once such a step occurs.
"""

import functools
import importlib
from typing import Any

_FLAG = "_h5fast_is_ragged"


def allow_ragged_batches(loader: Any, is_ragged: bool = True) -> None:
    """Set whether `gather` accepts unequal row counts while `loader` is iterating."""
    if is_ragged:
        _wrap_gather()
    setattr(loader, _FLAG, is_ragged)


@functools.cache
def _wrap_gather() -> None:
    accelerate, torch = map(importlib.import_module, ("accelerate", "torch"))
    original = accelerate.Accelerator.gather

    def gather_rows(tensor: Any) -> Any:
        parts = accelerate.utils.gather_object([torch.atleast_1d(tensor.detach().cpu().clone())])
        return torch.cat(parts).to(tensor.device)

    @functools.wraps(original)
    def gather(accelerator: Any, tensor: Any) -> Any:
        if not getattr(accelerator.gradient_state.active_dataloader, _FLAG, False):
            return original(accelerator, tensor)
        return accelerate.utils.recursively_apply(gather_rows, tensor, error_on_other_type=True)

    accelerate.Accelerator.gather = gather
