"""The Loader's workers beside a stock DataLoader's, both over the same `Dataset`."""

import io
import time
from itertools import chain, repeat

import h5py
import numpy as np
import pytest
from racing import Timed
from workloads import made

import h5fast

torch = pytest.importorskip("torch")

WORKERS, BATCH_SIZE, SAMPLES = 2, 64, 2048


def holding_the_gil(sample):
    """About a millisecond of pure Python, then a crop."""
    total = sum(value * value for value in sample["image"][0].tobytes())
    return {"image": sample["image"][:, :80, :144], "label": sample["label"], "total": total}


def with_python_transform(workload):
    dataset = h5fast.Dataset(workload("samples"), ["image", "label"], transform=holding_the_gil)
    return torch.utils.data.Subset(dataset, range(min(len(dataset), SAMPLES // 2)))


def with_jpegs(workload):
    images = pytest.importorskip("PIL.Image")

    def write(path):
        rng = np.random.default_rng(0)
        with h5py.File(path, "w") as file:
            file["label"] = np.arange(SAMPLES)
            jpegs = file.create_dataset("jpeg", (SAMPLES,), h5py.vlen_dtype("u1"))
            for row in range(SAMPLES):
                coarse = images.fromarray(rng.integers(0, 256, (32, 32, 3), "u1"))
                coarse.resize((256, 256)).save(stream := io.BytesIO(), "JPEG", quality=90)
                jpegs[row] = np.frombuffer(stream.getvalue(), "u1")

    def decode(sample):
        return {
            "image": np.array(images.open(io.BytesIO(sample["jpeg"]))),
            "label": sample["label"],
        }

    path = made(workload.folder / "jpegs.h5", write)
    return h5fast.Dataset(path, ["jpeg", "label"], transform=decode)


CASES = pytest.mark.parametrize(
    ("title", "make"),
    [("a transform that holds the GIL", with_python_transform), ("JPEG decoding", with_jpegs)],
    ids=["gil", "jpeg"],
)


def our_loader(dataset):
    options = {"workers": WORKERS, "persistent_workers": True, "device": "cpu"}
    return h5fast.Loader(dataset, BATCH_SIZE, shuffle=True, **options)


def later_epochs(loader, epochs=2):
    """Batches that were made ahead count neither at the start nor at the end."""
    batches = chain.from_iterable(repeat(loader))
    for _ in range(len(loader)):
        next(batches)
    start = time.perf_counter()
    for _ in range(epochs * len(loader)):
        last = next(batches)
    return Timed(time.perf_counter() - start, last)


@CASES
def test_against_stock_workers(race, workload, title, make):
    dataset = make(workload)

    def stock():
        order = our_loader(dataset).sampler
        options = {"batch_sampler": order, "num_workers": WORKERS, "persistent_workers": True}
        return later_epochs(torch.utils.data.DataLoader(dataset, **options))

    race(
        f"Loader with {WORKERS} workers: {title}",
        lambda: later_epochs(our_loader(dataset)),
        {f"DataLoader, {WORKERS} workers": stock},
        target=1,
        check=lambda ours, theirs: torch.testing.assert_close(ours, theirs, rtol=0, atol=0),
        rounds=3,
    )


@CASES
def test_waiting_with_workers(figure, workload, title, make):
    loader = our_loader(make(workload))
    step = 2 * later_epochs(loader, 1).seconds / len(loader)
    slept = elapsed = 0.0
    for _ in range(3):
        # The workers start each epoch only when the loop does, so its first batch is not counted.
        batches = iter(loader)
        next(batches)
        start = time.perf_counter()
        for _ in range(len(loader) - 1):
            before = time.perf_counter()
            time.sleep(step)
            slept += time.perf_counter() - before
            next(batches)
        elapsed += time.perf_counter() - start
    waiting = 1 - slept / elapsed
    title = f"Loader with {WORKERS} workers: waiting, with {title} and steps twice as long"
    figure(title, f"{waiting:.1%}", "under 2%")
