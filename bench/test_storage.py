"""Cold files and slow storage."""

import os
from collections import deque

import numpy as np
import pytest
import torch
from racing import timed, warmed
from stock import TRAINING, OverH5py
from test_reading import first_call, h5py_whole

import h5fast
from h5fast import _core


def cold(path, read):
    """`warmed` makes each runner follow itself, so none inherits another's freed memory."""

    def run():
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)
        return timed(read)

    return warmed(run)


def race_cold(race, title, path, ours, rivals, target=None, **options):
    buffer = bytearray(2**20)

    def from_end_to_end():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    rivals = {**rivals, "disk's rate": from_end_to_end}
    rivals = {name: cold(path, rival) for name, rival in rivals.items()}
    race(f"{title}, cold", cold(path, ours), rivals, target, **options)
    # Random reads leave the file cached in small pages, which would slow every later benchmark.
    cold(path, from_end_to_end)()


@pytest.mark.parametrize(
    ("name", "target"), [("lzf", None), ("climate", None), ("tiny_chunks", None), ("rows", 1)]
)
def test_cold(workload, race, name, target):
    path = workload(name)
    rivals = {"h5py": lambda: h5py_whole(path)}
    race_cold(race, f"`{name}`, whole", path, lambda: first_call(path), rivals, target)


# A tenth of `rows` already touches four fifths of the file's pages.
@pytest.mark.parametrize(
    ("name", "count", "part"),
    [("samples", None, "a shuffled epoch"), ("rows", 102_400, "a tenth of a shuffled epoch")],
    ids=["samples", "rows"],
)
def test_cold_epoch(workload, race, name, count, part):
    """The files are open and the stock workers are running before the clock starts."""
    path, (fields, _, batch_size) = workload(name), TRAINING[name]
    dataset = h5fast.Dataset(path, fields)

    def our_loader():
        _core.clear_cache()
        return h5fast.Loader(dataset, batch_size, shuffle=True, epoch_size=count, device="cpu")

    order = list(our_loader().sampler)

    def stock(workers):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = torch.utils.data.DataLoader(OverH5py(path, name), batch_sampler=order, **options)
        return lambda: deque(loader, 1)[0]

    race_cold(
        race,
        f"Loader: {part} of `{name}`",
        path,
        lambda: deque(our_loader(), 1)[0],
        {f"DataLoader, {workers} workers": stock(workers) for workers in (0, 2)},
        check=lambda ours, theirs: torch.testing.assert_close(ours, theirs, rtol=0, atol=0),
        rounds=3,
        against="best",
    )


def test_slow_storage(workload, race):
    array = h5fast.open(workload("samples"))["image"]
    rng = np.random.default_rng(0)
    batches = [rng.choice(len(array), 64, replace=False) for _ in range(16)]

    def read(delay_us):
        _core.inject_faults(delay_us=delay_us)
        try:
            for batch in batches:
                _core.clear_cache()
                last = array[batch]
        finally:
            _core.inject_faults()
        return last

    title = "`samples`, 16 batches, with 2 ms added to each `pread`"
    race(title, lambda: read(2000), {"h5fast, no delay": lambda: read(0)}, 0.7)
