"""Distinguishes a pickle that may be stored from a *transfer*, which is loaded at once.

Only a transfer may hold credentials. Transfers are made by `multiprocessing`, `copy`, Dask and a
`Loader`'s workers. Of these only `multiprocessing` has a pickler with a hook: Dask calls plain
`pickle.dumps` on graphs that xarray builds. So the others are recognized by the calling module.
"""

import inspect
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

_TRANSFER_MODULES = frozenset([
    "copy", "dask.local", "dask.multiprocessing", "dask.tokenize", "distributed.protocol.pickle",
    "h5fast.training._feed.messages", __name__,
])  # fmt: skip
# These can be on the stack between a reducer and the code that started the pickle.
_PICKLER_PACKAGES = frozenset(["cloudpickle", "copyreg", "h5fast", "pickle"])


def is_transfer() -> bool:
    """Return whether the pickle in progress is a transfer. Call it from a reducer.

    Only the innermost caller counts, so `torch.save` in a worker or a Dask task is no transfer.
    """
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        module = frame.f_globals.get("__name__", "")
        if module in _TRANSFER_MODULES:
            return True
        if module.partition(".")[0] not in _PICKLER_PACKAGES:
            break
    return False


def register_transfer_reducer[Class: type](cls: Class) -> Class:
    """Make `is_transfer` true while `multiprocessing` pickles an instance of `cls`."""
    ForkingPickler.register(cls, _reduce_for_transfer)
    return cls


def _reduce_for_transfer(value: Any) -> Any:
    return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
