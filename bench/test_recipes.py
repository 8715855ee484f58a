"""`Dataset.from_function` on each recipe, beside a stock DataLoader over the same code in h5py.

Both sides take the same samples in the same order, and deliver tensors. h5fast has its default
settings: no workers, and the default cache.
"""

import numpy as np
import pytest
from recipes import H5FAST, H5PY, RECIPES, ensure, steps_of_demos

import h5fast

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*a list")

# The samples in a timed pass, and the target against the better stock loader.
CASES = {
    "demos": (3200, 2),
    "episodes": (3200, 4),
    "volumes": (384, 1.3),
    "weather": (44, 10),
    "crops": (128, 3.5),
    "cells": (1024, 2.5),
    "traces": (5120, 5),
}


@pytest.fixture
def folder_of(workload):
    return lambda name: workload.settle(ensure(workload.folder / "recipes", name))


class OverH5py(torch.utils.data.Dataset):
    """What users write today: each process opens the files at its first sample."""

    def __init__(self, name, folder):
        self.name, self.folder, self.sample = name, folder, None

    def __getitem__(self, index):
        if self.sample is None:
            _, self.sample, self.transform = RECIPES[self.name][0](self.folder, H5PY)
        return self.transform(self.sample(index)) if self.transform else self.sample(index)


def stacked_or_listed(samples):
    """Arrays in a list stay NumPy's, which leave a worker much sooner than many tensors would."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: torch.utils.data.default_collate(column) if len(set(map(np.shape, column))) == 1
        else column
        for key, column in columns.items()
    }  # fmt: skip


def demos_padded_by_selection(folder, library):
    """The samples of `demos` without a transform. h5py refuses rows that repeat."""
    places = steps_of_demos(library.open(folder / "demos.hdf5"))

    def sample(i):
        each, t = places[i]
        steps = np.minimum(np.arange(t, t + 10), len(each["actions"]) - 1)
        return {key: x.lazy[steps] for key, x in each.items()}

    return len(places), sample, None


def our_loader(name, folder, count=None, variant=None):
    recipe, _, batch_size = RECIPES[name]
    length, sample, transform = (variant or recipe)(folder, H5FAST)
    dataset = h5fast.Dataset.from_function(sample, length, transform=transform)
    return h5fast.Loader(dataset, batch_size, shuffle=True, epoch_size=count, device="cpu")


def stock_loader(name, folder, batches, workers):
    return torch.utils.data.DataLoader(
        OverH5py(name, folder),
        batch_sampler=batches,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=stacked_or_listed,
    )


def last_of(batches):
    for batch in batches:  # noqa: B007
        pass
    return batch


def assert_same_batch(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in ours:
        for mine, other in zip(ours[key], theirs[key], strict=True):
            # The corners of the cubes come from different generators.
            assert mine.shape == other.shape if key == "cube" else np.array_equal(mine, other)


@pytest.mark.parametrize(
    ("name", "variant"), [*((name, None) for name in CASES), ("demos", demos_padded_by_selection)]
)
def test_later_epochs(race, folder_of, name, variant):
    folder, (count, target) = folder_of(name), CASES[name]
    loader = our_loader(name, folder, count, variant)
    if name == "traces":
        last_of(h5fast.Loader(loader.dataset, loader.batch_size))
    # Each round goes on to other samples, so that no cache holds just those that are timed.
    orders = {n: our_loader(name, folder, count).sampler for n in (0, 2)}
    stock = {f"DataLoader, {n} workers": stock_loader(name, folder, orders[n], n) for n in orders}
    shown = variant.__name__ if variant else name
    race(
        f"Recipe `{shown}`: {count} samples in batches of {loader.batch_size}",
        lambda: last_of(loader),
        {title: lambda each=each: last_of(each) for title, each in stock.items()},
        target=target,
        check=assert_same_batch,
        against="best",
    )


def test_the_first_epoch_of_traces(race, folder_of):
    """Each round opens the file anew, after the last one's handles have gone."""
    folder = folder_of("traces")
    batches = list(our_loader("traces", folder).sampler)
    race(
        "Recipe `traces`: the first epoch, from opening the file",
        lambda: last_of(our_loader("traces", folder)),
        {
            f"DataLoader, {n} workers": lambda n=n: last_of(
                stock_loader("traces", folder, batches, n)
            )
            for n in (0, 2)
        },
        target=0.8,
        check=assert_same_batch,
        rounds=3,
        against="best",
    )
