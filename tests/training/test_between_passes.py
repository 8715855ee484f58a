"""Subsets that change between passes."""

from itertools import islice

import numpy as np
import pytest
import shards
from oracle import through_pickle
from shards import flat, ids

from h5fast import Loader

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, Subset  # noqa: E402

from h5fast.torch import Sampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def data(tmp_path):
    return shards.dataset(tmp_path, [60, 40], chunk=4)


def take(loader, count):
    return ids(islice(loader, count))


def replace(outer):
    outer.indices = [9, 8, 7, 6, 5, 4]


def overwrite(outer):
    outer.indices[2] = 30


def lengthen(outer):
    outer.indices.extend(range(20, 31))


def empty(outer):
    outer.indices.clear()


def change_the_inner(outer):
    outer.dataset.indices[:] = outer.dataset.indices[::-1].copy()


def drop_the_inner(outer):
    outer.dataset = outer.dataset.dataset


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize(
    "change", [replace, overwrite, lengthen, empty, change_the_inner, drop_the_inner]
)
def test_a_changed_subset_is_followed_from_the_next_pass(data, shuffle, change):
    subset = Subset(Subset(data, np.arange(50, 100)), list(range(6)))
    loader = Loader(subset, 2, shuffle=shuffle)
    stock = DataLoader(subset, batch_sampler=Sampler(subset, 2, shuffle=shuffle))
    assert ids(loader) == ids(stock)
    change(subset)
    fresh = Loader(subset, 2, shuffle=shuffle)
    fresh.set_epoch(1)
    assert len(loader) == len(stock) == len(fresh)
    expected = ids(fresh)
    assert sorted(flat(expected)) == sorted(flat(ids(DataLoader(subset))))
    assert ids(through_pickle(loader)) == ids(loader) == ids(stock) == expected


def test_a_pass_that_is_running_keeps_its_samples(data):
    subset = Subset(data, list(range(80)))
    loader = Loader(subset, 4, prefetch=0)
    running = iter(loader)
    seen = take(running, 1)
    before = loader.state_dict()
    subset.indices[:] = [99, 98]
    assert loader.state_dict() == before
    assert ids(loader) == [[99, 98]]
    assert flat(seen + ids(running)) == list(range(80))


def test_a_state_between_passes_is_for_the_new_indices(data):
    subset, other = Subset(data, range(8)), Subset(data, range(3))
    loader, resumed = Loader(subset, 4, shuffle=True), Loader(other, 4, shuffle=True)
    ids(loader)
    subset.indices = other.indices = range(20, 40)
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(loader)
    assert resumed.epoch == 2


def test_a_position_among_the_old_indices_is_dropped_with_a_warning(data):
    subset = Subset(data, range(8))
    loader = Loader(subset, 4)
    take(loader, 1)
    loader.load_state_dict(loader.state_dict())
    subset.indices = range(10, 18)
    with pytest.warns(UserWarning, match="changed since load_state_dict"):
        assert flat(ids(loader)) == list(range(10, 18))
