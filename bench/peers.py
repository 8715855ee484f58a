"""What a user could pick instead. Each opener returns an array that takes a tuple of slices."""

import functools
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from racing import CannotRead

import h5fast


@functools.cache
def _kept_open(path: Path, name: str) -> h5py.Dataset:
    return h5py.File(path)[name]


def _read_each(path: Path, name: str, keys: Sequence[Any]) -> list[Any]:
    return [_kept_open(path, name)[key] for key in keys]


def _read_half(path: Path, name: str, half: int, memory: str) -> None:
    with h5py.File(path) as file:
        dataset = file[name]
        rows = np.s_[: len(dataset) // 2] if half == 0 else np.s_[len(dataset) // 2 :]
        dataset.read_direct(np.memmap(memory, dataset.dtype, "r+", shape=dataset.shape), rows, rows)


class TwoProcesses:
    """h5py in two processes that are already running."""

    def __init__(self) -> None:
        self.pool = multiprocessing.get_context("spawn").Pool(2)

    def batch(self, path: Path, name: str, keys: Sequence[Any]) -> list[Any]:
        halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        first, second = self.pool.starmap(_read_each, [(path, name, half) for half in halves])
        return first + second

    def whole(self, path: Path, name: str, like: Any) -> Any:
        """Into shared memory, since a pipe would cost more than the second process gains."""
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as memory:
            values = np.memmap(memory, like.dtype, "w+", shape=like.shape)
            self.pool.starmap(_read_half, [(path, name, half, memory.name) for half in range(2)])
        return values


def open_hidefix(path: Path, name: str) -> Any:
    import hidefix

    try:
        return hidefix.Index(str(path)).dataset(name)
    except RuntimeError as error:
        raise CannotRead(str(error).splitlines()[0].rpartition(": ")[2].lower()) from error


@functools.cache
def _try_pyfive(path: Path, name: str) -> None:
    import pyfive

    try:
        pyfive.File(str(path))[name][:1]
    except Exception as error:
        raise CannotRead(type(error).__name__) from error


def open_pyfive(path: Path, name: str) -> Any:
    import pyfive

    _try_pyfive(path, name)
    return pyfive.File(str(path))[name]


def _is_mapped(values: Any) -> bool:
    base = getattr(values, "base", None)
    return isinstance(values, np.memmap) or (base is not None and _is_mapped(base))


def in_memory(values: Any) -> Any:
    """pyfive answers for contiguous data with a memory map, of which nothing is read yet."""
    return np.array(values) if _is_mapped(values) else values


OPENERS = {"hidefix": open_hidefix, "pyfive": open_pyfive}

ZARR_CODECS = {
    "Zarr zlib": {"id": "zlib", "level": 4},
    "Zarr Blosc-zstd": {"id": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 1},
}


def zarr_copy(path: Path, name: str, codec: str, served: str | None = None) -> Callable[[], Any]:
    """Converts the dataset once, with its own chunks. Returns what opens it in tensorstore.

    `served` is the URL of the file's folder, from which it is then read.
    """
    import tensorstore

    folder = path.with_name(f"{path.stem}-{name}-{ZARR_CODECS[codec]['id']}.zarr")
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        with h5py.File(path) as file:
            values, chunks = file[name][...], file[name].chunks
        metadata = {
            "shape": values.shape,
            # Zarr must have chunks; these suit scattered short rows.
            "chunks": chunks or (64, *values.shape[1:]),
            "dtype": values.dtype.str,
            "compressor": ZARR_CODECS[codec],
        }
        spec = {"driver": "zarr", "kvstore": f"file://{partial}/", "metadata": metadata}
        spec["context"] = {"file_io_sync": False}
        tensorstore.open(spec, create=True, delete_existing=True).result().write(values).result()
        partial.rename(folder)
    # The same cache as h5fast has, and no checks for staleness, which would only slow it.
    spec = {
        "driver": "zarr",
        "kvstore": f"{served}/{folder.name}/" if served else f"file://{folder}/",
        "context": {
            "cache_pool": {"total_bytes_limit": h5fast.get_cache()},
            "http_request_concurrency": {"limit": 192},
        },
        "recheck_cached_data": False,
    }
    return lambda: tensorstore.open(spec, read=True).result()


def read_zarr(array: Any, keys: Sequence[Any]) -> list[Any]:
    """All at once, so that tensorstore uses every core."""
    if isinstance(keys, np.ndarray):
        return array[keys].read().result()
    return [future.result() for future in [array[key].read() for key in keys]]
