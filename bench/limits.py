"""A read's limit: decompressing and clearing the result's pages, or a copy into fresh memory."""

import dataclasses
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from itertools import repeat
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from racing import Timed

import h5fast
from h5fast import _core
from h5fast._model.index import index_of
from h5fast._model.selection import select

_SHUFFLE, _FLETCHER32 = 2, 3


def bare_decoder(path: Path, name: str) -> Callable[[Sequence[Any]], float]:
    """Gives the time to decompress the chunks of some selections, from memory, into the cache.

    Fletcher32, unshuffling, reading and the result's memory are left out.
    """
    array = h5fast.open(path)[name]
    index = array._store.index()
    description = index.part(0)
    stored = np.fromfile(path, np.uint8)
    table = index.chunks.copy()
    filters = [number for number, _ in description.layout.filters]
    table["mask"] |= sum(
        1 << i for i, each in enumerate(filters) if each in (_SHUFFLE, _FLETCHER32)
    )
    table["size"] -= 4 * (_FLETCHER32 in filters)

    def seconds(keys: Sequence[Any]) -> float:
        axes = (select(key, array.shape, array.dtype).axes for key in keys)
        numbers = np.unique(np.concatenate([index.core.chunks_touched(each) for each in axes]))
        source = index_of([dataclasses.replace(description, chunk_table=table[numbers])]).core_over(
            stored
        )
        start = time.perf_counter()
        job = _core.check(source, h5fast.get_threads())
        job.wait()
        elapsed = time.perf_counter() - start
        assert not job.faults()
        return elapsed

    return seconds


def bare_preads(path: Path, name: str) -> Callable[[Sequence[Any]], float]:
    """Gives all cores' time for a `pread` of each listed row of a contiguous dataset."""
    with h5py.File(path) as file:
        first, size = file[name].id.get_offset(), file[name][0].nbytes

    def seconds(keys: Sequence[Any]) -> float:
        offsets = [first + size * row for key in keys if key is not ... for row in key.tolist()]
        with path.open("rb") as file:
            start = time.perf_counter()
            deque(map(os.pread, repeat(file.fileno()), repeat(size), offsets), 0)
            return (time.perf_counter() - start) / h5fast.get_threads()

    return seconds


def filling(size: int) -> Callable[[int, bool], float]:
    """Gives all cores' time to copy into so many new arrays, or only to touch each of their pages.

    As in a loop over batches, each array lives until the next is full. So the pages of small ones
    are reused, and cost nothing.
    """
    threads = h5fast.get_threads()
    values = np.array_split(np.ones(size, np.uint8), threads)
    pool = futures.ThreadPoolExecutor(threads)

    def touch(part: np.ndarray, _: np.ndarray) -> None:
        part[:: mmap.PAGESIZE] = 1

    def on_all_cores(work: Callable[..., object], parts: list[np.ndarray]) -> float:
        start = time.perf_counter()
        list(pool.map(work, parts, values))
        return time.perf_counter() - start

    def seconds(count: int, copy: bool) -> float:
        total = 0.0
        for _ in range(count):
            parts = np.array_split(np.empty(size, np.uint8), threads)
            waking = on_all_cores(lambda *_: None, parts)  # Python's cost, and no limit
            total += on_all_cores(np.copyto if copy else touch, parts) - waking
        return max(total, 0)

    return seconds


def limit_of(path: Path, name: str, size: int) -> Callable[..., Timed]:
    """Gives the limit for some jobs, each a list of selections whose results have `size` bytes.

    `decoded` is the share of their chunks that no cache would hold.
    """
    fetch = (bare_decoder if h5fast.open(path)[name].chunks else bare_preads)(path, name)
    fill = filling(size)

    def limit(jobs: Sequence[Sequence[Any]], decoded: float = 1) -> Timed:
        fetching = decoded * sum(map(fetch, jobs))
        return Timed(max(fetching + fill(len(jobs), False), fill(len(jobs), True)))

    return limit
