"""Read from threads, forked children, loaders and their workers at once, checking every value.

Memory, descriptors and child processes must stay flat.

python fuzz/soak.py [--minutes 15]
"""

import argparse
import collections
import contextlib
import ctypes
import itertools
import os
import pickle
import signal
import statistics
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

import h5fast

FILES, ROWS_A_FILE, COLUMNS = 6, 1500, 384
ROWS = FILES * ROWS_A_FILE
LAYOUTS: dict[str, dict[str, Any]] = {
    "deflate": {"chunks": (32, COLUMNS), "compression": 1, "shuffle": True, "fletcher32": True},
    "lzf": {"chunks": (100, 8), "compression": "lzf"},
    "zstd": {"chunks": (1, COLUMNS), **hdf5plugin.Zstd(1)},
    "blosc2": {"chunks": (500, COLUMNS), **hdf5plugin.Blosc2()},
    "bitshuffle": {"chunks": (64, 128), **hdf5plugin.Bitshuffle()},
    "contiguous": {},
    "left_to_h5py": {"chunks": (50, COLUMNS), "scaleoffset": 0},
}
VALUES = np.arange(ROWS * COLUMNS, dtype="i4").reshape(ROWS, COLUMNS) // 3
READERS, LOADERS, WORKERS = 8, 2, 2
CHILD_PATIENCE_SECONDS = 300
# From the second quarter of the run to the last, by their medians.
MOST_GROWTH = {
    "MiB resident": 32,
    "MiB shared": 64,
    "MiB allocated": 16,
    "descriptors": 8,
    "children": 4,
}

Rng = np.random.Generator


def write_files(folder: Path) -> list[Path]:
    paths = [folder / f"part-{number}.h5" for number in range(FILES)]
    for path, rows in zip(paths, np.split(np.arange(ROWS), FILES), strict=True):
        with h5py.File(path, "w") as file:
            file["row"] = rows
            for name, options in LAYOUTS.items():
                file.create_dataset(name, data=VALUES[rows], **options)
    return paths


def check(actual: np.ndarray, expected: np.ndarray) -> int:
    if not np.array_equal(actual, expected):
        raise AssertionError("a wrong value")
    return expected.size


def random_rows(rng: Rng, rows: int) -> Any:
    start = int(rng.integers(rows))
    keys = [start, rng.integers(rows, size=20), slice(start, start + 700), slice(start, None, -37)]
    return keys[rng.integers(len(keys))]


class Soak:
    """Each job does one round, and returns how many values it checked."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.file = h5fast.open(paths)
        self.lasting = self.with_workers(np.random.default_rng(0))
        self.lasting.persistent_workers = True

    def read(self, rng: Rng) -> int:
        name = str(rng.choice(list(LAYOUTS)))
        key = random_rows(rng, ROWS), slice(int(rng.integers(COLUMNS)), None)
        way = rng.integers(8)
        if way == 0:
            number, rows = rng.integers(FILES), random_rows(rng, ROWS_A_FILE)
            values = h5fast.read(self.paths[number], name, rows)
            return check(values, np.split(VALUES, FILES)[number][rows])
        if way == 1:
            return check(pickle.loads(pickle.dumps(self.file[name]))[key], VALUES[key])
        if way == 2:
            keys = [random_rows(rng, ROWS) for _ in range(4)]
            found = self.file[name].read_many(keys)
            return sum(check(each, VALUES[key]) for each, key in zip(found, keys, strict=True))
        return check(self.file[name].read(key, threads=int(rng.integers(1, 5))), VALUES[key])

    def load(self, rng: Rng, most_batches: int = 90) -> int:
        """Often the loader is dropped in mid-epoch, with reads in flight."""
        name = str(rng.choice(list(LAYOUTS)))
        dataset = h5fast.Dataset(self.file, [name, "row"])
        shuffle = [False, True, "chunks", "chunks"][rng.integers(4)]
        loader = h5fast.Loader(dataset, 128, shuffle=shuffle, seed=int(rng.integers(1000)))
        batches = itertools.islice(loader, rng.integers(1, most_batches))
        return sum(check(batch[name], VALUES[batch["row"]]) for batch in batches)

    def with_workers(self, rng: Rng) -> h5fast.Loader:
        name = str(rng.choice(list(LAYOUTS)))
        array, shuffle = self.file[name], [True, "chunks", None][rng.integers(3)]
        dataset = h5fast.Dataset(self.file, {"x": name, "row": "row"}, transform=dict)
        if shuffle is None:
            dataset = h5fast.Dataset.from_function(lambda i: {"x": array.lazy[i], "row": i}, ROWS)
        return h5fast.Loader(dataset, 128, shuffle=shuffle or False, workers=WORKERS)

    def work(self, rng: Rng) -> int:
        """One loader keeps its workers for the whole run, and the others fork theirs in the fray.

        Some batches are checked late, when their memory would have been used again if it were free.
        """
        loader = self.lasting if rng.integers(2) else self.with_workers(rng)
        loader.set_epoch(int(rng.integers(1000)))
        checked, kept = 0, []
        for batch in itertools.islice(loader, rng.integers(1, 90)):
            checked += check(batch["x"], VALUES[batch["row"]])
            if rng.integers(8) == 0:
                kept.append(batch)
        return checked + sum(check(batch["x"], VALUES[batch["row"]]) for batch in kept)

    def fork(self, rng: Rng) -> int:
        own = np.random.default_rng(rng.integers(2**32))
        answer, to = os.pipe()
        child = os.fork()
        if child == 0:
            try:
                signal.alarm(CHILD_PATIENCE_SECONDS)
                checked = sum(self.read(own) for _ in range(5)) + self.load(own, 3)
                os.write(to, str(checked).encode())
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        os.close(to)
        with open(answer, "rb") as pipe:
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                raise AssertionError(f"a forked child ended with status {status}")
            # Not to its end: a worker that another thread forked may hold the pipe open.
            return int(pipe.read1())


class MallocTotals(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


MALLINFO = ctypes.CDLL(None).mallinfo2
MALLINFO.restype = MallocTotals


def allocated_bytes() -> int:
    """Unlike resident memory, this leaves out what malloc merely keeps for later."""
    totals = MALLINFO().fields
    return totals[4] + totals[7]  # mapped on their own, and in arenas


def children() -> int:
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            count += len((thread / "children").read_text().split())
    return count


def usage() -> dict[str, float]:
    _, pages, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return {
        "MiB resident": (pages - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20,
        # The workers' memory grows to what the most batches that were ever kept at once need.
        "MiB shared": shared * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "MiB allocated": allocated_bytes() / 2**20,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "children": children(),
        "threads": len(os.listdir("/proc/self/task")),
    }


def run(soak: Soak, seconds: float) -> list[dict[str, float]]:
    """Returns the usage at even intervals."""
    stop = threading.Event()

    def repeat(job: Callable[[Rng], int], seed: int) -> collections.Counter[str]:
        rng, done = np.random.default_rng(seed), collections.Counter[str]()
        try:
            while not (stop.is_set() and done):
                done.update({"values checked": job(rng), f"{job.__name__}s": 1})
        finally:
            stop.set()
        return done

    jobs = [soak.read] * READERS + [soak.load] * LOADERS + [soak.work, soak.fork]
    samples, end = [], time.monotonic() + seconds
    with futures.ThreadPoolExecutor(len(jobs)) as threads:
        results = threads.map(repeat, jobs, itertools.count())
        try:
            while (time.monotonic() < end or len(samples) < 4) and not stop.wait(seconds / 200):
                samples.append(usage())
        finally:
            stop.set()
        totals = sum(results, collections.Counter[str]())
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()) + "; none wrong")
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=15)
    seconds = parser.parse_args().minutes * 60
    warnings.filterwarnings("ignore", "shuffle=True decodes")
    h5fast.set_cache(32 << 20)  # It is full within the first quarter.
    with tempfile.TemporaryDirectory() as folder:
        samples = run(Soak(write_files(Path(folder))), seconds)
    grown = []
    for what in samples[0]:
        quarters = np.array_split([sample[what] for sample in samples], 4)
        medians = [round(statistics.median(quarter)) for quarter in quarters]
        print(f"{what}, in each quarter of the run: {medians}")
        if what in MOST_GROWTH and medians[3] - medians[1] > MOST_GROWTH[what]:
            grown.append(what)
    ctypes.CDLL(None).malloc_trim(0)
    print(f"MiB resident once malloc has given back what is free: {usage()['MiB resident']:.0f}")
    if grown:
        raise SystemExit(f"not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()
