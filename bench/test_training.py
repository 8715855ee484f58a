"""The Loader beside a stock DataLoader over h5py, and how long it makes a training loop wait."""

import time
from itertools import chain, islice

import pytest
from racing import Timed, uncached
from stock import TRAINING, OverH5py

import h5fast
from h5fast import _core

torch = pytest.importorskip("torch")

# The batches that are timed, and the target against the stock loader.
CASES = {"samples": (16, 3), "ecg": (24, 2.5), "rows": (100, 30)}


def our_loader(path, name, short_epochs=False, **options):
    (fields, windows, batch_size), (count, _) = TRAINING[name], CASES[name]
    _core.clear_cache()
    dataset = h5fast.Dataset(path, fields, **windows)
    if short_epochs:
        step = len(dataset) // (count * batch_size)
        dataset = torch.utils.data.Subset(dataset, range(0, len(dataset), step))
    return h5fast.Loader(dataset, batch_size, shuffle=True, **{"device": "cpu", **options})


def stock_loader(path, name, workers, **options):
    """Takes our shuffled batches in our order, so that the results can be compared."""
    order = list(islice(our_loader(path, name).sampler, CASES[name][0]))
    dataset = OverH5py(path, name)
    return torch.utils.data.DataLoader(dataset, batch_sampler=order, num_workers=workers, **options)


def last_of(batches, count):
    return next(islice(batches, count - 1, None))


def assert_same_batch(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_samples_a_second(race, workload, name):
    path = workload(name)
    batch_size, (count, target) = TRAINING[name][2], CASES[name]

    def ours():
        start = time.perf_counter()
        batches = iter(our_loader(path, name))
        last = last_of(batches, count)
        return Timed(time.perf_counter() - start, last)

    def stock(workers):
        batches = iter(stock_loader(path, name, workers))
        next(batches)
        start = time.perf_counter()
        last = last_of(batches, count - 1)
        return Timed((time.perf_counter() - start) * count / (count - 1), last)

    race(
        f"Loader: {count} shuffled batches of {batch_size} from `{name}`",
        uncached(ours),
        {"DataLoader, 0 workers": lambda: stock(0), "DataLoader, 2 workers": lambda: stock(2)},
        target=target,
        check=assert_same_batch,
        rounds=3,
        against="best",
    )


@pytest.mark.parametrize("name", CASES)
def test_share_of_the_run_spent_waiting(figure, workload, name):
    loader = our_loader(workload(name), name, short_epochs=True)
    start = time.perf_counter()
    last_of(loader, len(loader))
    decode_time = (time.perf_counter() - start) / len(loader)

    # The first batch of all has nothing to hide behind; every later one counts.
    loader = our_loader(workload(name), name, short_epochs=True)
    batches = chain.from_iterable([loader] * 3)
    next(batches)
    slept, start = 0.0, time.perf_counter()
    for _ in range(3 * len(loader) - 1):
        before = time.perf_counter()
        time.sleep(2 * decode_time)
        slept += time.perf_counter() - before
        next(batches)
    waiting = 1 - slept / (time.perf_counter() - start)
    title = f"Loader: waiting in 3 short epochs of `{name}`, with steps of twice the decode time"
    figure(title, f"{waiting:.1%}", "under 2%")
