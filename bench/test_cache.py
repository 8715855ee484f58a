"""Reads that the cache serves, and the memory that it takes."""

import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest

import h5fast
from h5fast import _core


@pytest.fixture(autouse=True)
def _default_cache() -> Iterator[None]:
    yield
    h5fast.set_cache(None)


@pytest.mark.parametrize("size", [64, 1024, 16384])
def test_cached_rows(workload: Any, race: Any, size: int) -> None:
    path = workload("rows")
    with h5py.File(path) as file:
        dataset = file["x"]
        mapped = np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape)
    h5fast.set_cache(2 * mapped.nbytes)
    array = h5fast.open(path)["x"]
    batches = np.random.default_rng(0).permutation(len(array))[: 2**19].reshape(-1, size)

    def read(source: Any) -> Any:
        for batch in batches:
            last = source[batch]
        return last

    title = f"`rows` in the cache, {len(batches):,} random batches of {size:,}"
    race(title, lambda: read(array), {"np.memmap": lambda: read(mapped)}, 0.7)


def test_share_that_fits(workload: Any, figure: Any) -> None:
    array = h5fast.open(workload("samples"))["image"]
    h5fast.set_cache(array.nbytes // 2)
    rng, shares = np.random.default_rng(0), []
    for _ in range(4):
        before = _core.counters()["cache_hits"]
        for batch in rng.permutation(len(array)).reshape(-1, 64):
            array[batch]
        shares.append(f"{(_core.counters()['cache_hits'] - before) / len(array):.0%}")
    figure("`samples` image with room for half: hits in each pass", ", ".join(shares), "50%")


def proportional_mib(process: int | None) -> float:
    """A page that several processes share is divided among them."""
    totals = Path(f"/proc/{process}/smaps_rollup").read_text()
    return int(totals.partition("Pss:")[2].split()[0]) / 1024


def test_memory_is_spent_once(workload: Any, figure: Any) -> None:
    array = h5fast.open(workload("samples"))["image"]
    array[0]
    fork = multiprocessing.get_context("fork")

    def mib_of_four_workers(limit: int) -> float:
        h5fast.set_cache(limit)
        barrier = fork.Barrier(5)

        def work(seed: int) -> None:
            for row in np.random.default_rng(seed).permutation(len(array)):
                array[row]
            barrier.wait(), barrier.wait()

        workers = [fork.Process(target=work, args=(seed,)) for seed in range(4)]
        for worker in workers:
            worker.start()
        barrier.wait(120)
        total = sum(proportional_mib(worker.pid) for worker in workers)
        barrier.wait()
        for worker in workers:
            worker.join()
        return total

    spent = mib_of_four_workers(8 << 30) - mib_of_four_workers(0)
    figure(
        "Four workers that each read all `samples` images: the cache's memory, against the data",
        f"{spent * 2**20 / array.nbytes:.2f}×",
        "1×",
    )
