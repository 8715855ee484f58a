"""The arguments of `h5py.File` that `open` takes too."""

import io
from collections.abc import Mapping
from typing import Any

# They tune HDF5's caches, locks and writing, and change no value that is read.
_IGNORED = frozenset(
    [
        "alignment_interval",
        "alignment_threshold",
        "backing_store",
        "block_size",
        "libver",
        "locking",
        "meta_block_size",
        "min_meta_keep",
        "min_raw_keep",
        "page_buf_size",
        "rdcc_nbytes",
        "rdcc_nslots",
        "rdcc_w0",
        "swmr",
        "track_order",
        "track_times",
    ]
)
_DRIVERS_OF_PLAIN_FILES = (None, "sec2", "stdio", "core")


def check_options(mode: object, options: Mapping[str, Any]) -> None:
    if mode != "r":
        raise io.UnsupportedOperation(
            f"h5fast only reads, so the mode must be 'r', not {mode!r}; to write, use h5py"
        )
    if unknown := sorted(options.keys() - _IGNORED - {"driver"}):
        raise TypeError(f"h5fast.open got an unexpected keyword argument {unknown[0]!r}")
    if (driver := options.get("driver")) not in _DRIVERS_OF_PLAIN_FILES:
        raise ValueError(
            f"h5fast opens plain files, not those of the driver {driver!r}; "
            "open it with h5py, and give a dataset to h5fast.Array"
        )
