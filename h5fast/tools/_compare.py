"""`compare_speed`: h5py and h5fast on the same reads, with the results checked."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import h5py
import numpy as np

from h5fast import _core
from h5fast._accelerate.reads import h5py_alone
from h5fast._base import text
from h5fast._base.names import as_bytes
from h5fast._base.progress import Progress
from h5fast._base.threads import resolve_threads
from h5fast._catalog.lookup import full_name
from h5fast._handles.array import Array
from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.external import readable
from h5fast._hdf5.fallback import naming_errors
from h5fast._hdf5.files import identity_of, opened
from h5fast._hdf5.filters import filter_name
from h5fast._hdf5.raw import has_pointers
from h5fast._hdf5.tree import links_in
from h5fast._model.description import Description
from h5fast._model.grid import Box, grown
from h5fast._storage import expand
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import PathLike
from h5fast._storage.urls import StorageOptions, shown
from h5fast._stores import store_for
from h5fast._stores.vlen_sizes import bytes_in_memory, content_bytes, sizes_of
from h5fast.tools._same_values import same_values

# Of a larger dataset, only the start is read. Two results are held at a time.
MOST_BYTES = 256 * 2**20
_ROUNDS = 3
_SAMPLE_SHAPE, _SAMPLE_CHUNKS = (48, 512, 1024), (1, 256, 1024)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a report. Times are medians, with the file in the page cache."""

    path: str | None  # None for the sample
    name: str
    shape: tuple[int, ...]
    dtype: str
    filters: tuple[str, ...]
    nbytes: int
    bytes_read: int
    threads: int
    reason: str | None  # why h5fast leaves it to h5py
    h5py_seconds: float
    h5fast_seconds: float
    ratio: float
    equal: bool

    def __repr__(self) -> str:
        part = f"the first {text.size(self.bytes_read)} of " * (self.bytes_read != self.nbytes)
        timings = {
            "h5py": self.h5py_seconds,
            f"h5fast, {text.counted(self.threads, 'thread')}": self.h5fast_seconds,
        }
        rows = [
            ("", who, f"{seconds * 1000:,.1f} ms", f"{text.size(self.bytes_read / seconds)}/s")
            for who, seconds in timings.items()
        ]
        verdict = "The results are equal." if self.equal else "THE RESULTS DIFFER."
        return text.lines(
            [
                f"{self.name} in {self.path or 'a sample file'}: {text.sides(self.shape)}, "
                f"{self.dtype}, {' + '.join(self.filters) or 'no filters'}",
                f"Reading {part}{text.size(self.nbytes)}:",
                *text.table(rows),
                f"h5fast is {self.ratio:.1f}x as fast. {verdict}",
                *([f"h5fast leaves this dataset to h5py: {self.reason}."] if self.reason else []),
            ]
        )


def compare_speed(
    path: PathLike | None = None,
    name: str | None = None,
    *,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Comparison:
    """Time both readers on a dataset: by default the file's largest, or that of a sample file."""
    threads = resolve_threads(threads)
    if path is not None:
        file, *others = expand(path, storage_options)
        if others:
            raise ValueError(
                f"{shown(os.fsdecode(path))!r} matches {len(others) + 1} files; name one"
            )
        return _compare(file, name, threads, progress)
    with tempfile.TemporaryDirectory(prefix="h5fast-") as folder:
        file = os.path.join(folder, "sample.h5")
        _write_sample(file, progress)
        return replace(_compare(file, name, threads, progress), path=None)


def _write_sample(path: str, progress: bool) -> None:
    """A temperature field with weather and noise, written by h5py as netCDF-4 would store it."""
    rng = np.random.default_rng(0)
    steps, rows, columns = _SAMPLE_SHAPE
    climate = 250 + 50 * np.sin(np.linspace(0, np.pi, rows, dtype="f4"))[:, None]
    with h5py.File(path, "w") as file, Progress("writing a sample", shown=progress) as bar:
        dataset = file.create_dataset(
            "temperature", _SAMPLE_SHAPE, "f4", chunks=_SAMPLE_CHUNKS, compression=4, shuffle=True
        )
        for step in range(steps):
            weather = rng.standard_normal((rows, columns), "f4").cumsum(0).cumsum(1) / 40
            dataset[step] = np.round((climate + weather) * 128) / 128
            bar.show(step / steps)


def _compare(path: str, name: str | None, threads: int, progress: bool) -> Comparison:
    description = _described(path, name)
    name, shape = description.name, description.shape
    if not shape or 0 in shape:
        raise ValueError(f"{name!r} in {path!r} is a scalar or empty: there is nothing to time")
    unit, size = description.layout.chunks or (1,) * len(shape), description.dtype.itemsize
    if description.dtype.hasobject:
        # Their chunks hold only pointers, so the values of one can be of any size.
        unit, size = (1,) * len(shape), bytes_in_memory(store_for(description))
    sides = grown(unit, shape, MOST_BYTES // size)
    box: Box = tuple(map(slice, sides))

    def with_h5py() -> Any:
        with h5py_alone(), opened(path) as file, naming_errors(description):
            return readable(file[as_bytes(name)])[box]

    def with_h5fast() -> Any:
        # Like h5py, it starts from the path each time: no index or decoded chunk is kept.
        _core.clear_cache()
        return Array(store_for(_described(path, name))).read(box, threads=threads)

    with Progress("timing", shown=progress) as bar:
        # h5fast goes first, because h5py can hang on a damaged chunk.
        values = with_h5fast()
        equal = same_values(values, with_h5py())
        bytes_read = content_bytes(values, description.dtype)
        del values
        laps = []
        for lap in range(1, _ROUNDS + 1):
            bar.show(lap / (_ROUNDS + 1))
            laps.append((_seconds(with_h5py), _seconds(with_h5fast)))
    theirs, ours = map(statistics.median, zip(*laps, strict=True))
    return Comparison(
        str(path),
        name,
        shape,
        str(description.dtype),
        tuple(filter_name(number) for number, _ in description.layout.filters),
        bytes_read * math.prod(shape) // math.prod(sides),
        bytes_read,
        threads,
        store_for(description).reason(),
        theirs,
        ours,
        theirs / ours,
        equal,
    )


def _described(path: str, name: str | None) -> Description:
    with opened(path) as file:
        identity = identity_of(file, path)
        if name is None:
            names = [link.path for link in links_in(file) if link.kind == "dataset"]
            if not names:
                raise ValueError(f"{path!r} holds no dataset")
            name = max(names, key=lambda each: _nbytes(file, identity, each))
        return describe_in(file, identity, full_name(name))


def _nbytes(file: h5py.File, identity: FileIdentity, name: str) -> float:
    dataset = file[as_bytes(name)]
    kind, count = dataset.id.get_type(), math.prod(dataset.shape or (0,))
    if count and has_pointers(kind):
        return count * sizes_of(store_for(describe_in(file, identity, name))).delivered
    return count * kind.get_size()


def _seconds(read: Callable[[], Any]) -> float:
    start = time.perf_counter()
    _held = read()  # so that freeing it is not timed
    return time.perf_counter() - start
