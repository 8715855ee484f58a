"""Each layout of bench/recipes.py gives the samples of its h5py code, however it is read."""

import numpy as np
import pytest
from oracle import assert_same, counting
from recipes import H5FAST, H5PY, RECIPES, ensure

import h5fast
from h5fast import _core

pytestmark = pytest.mark.filterwarnings("ignore:.*a list")


def samples_of(name, folder, library):
    """The recipe, with random draws that depend only on the sample's number."""
    current = []
    library = library._replace(rng=lambda: np.random.default_rng(current[-1]))
    length, sample, transform = RECIPES[name][0](folder, library)
    return length, lambda i: current.append(i) or sample(i), transform


@pytest.fixture(scope="module", params=RECIPES)
def case(request, tmp_path_factory):
    """A dataset, and all its samples as h5py reads them."""
    folder = ensure(tmp_path_factory.mktemp("recipes"), request.param, small=True)
    length, sample, transform = samples_of(request.param, folder, H5PY)
    expected = [(transform or dict)(sample(i)) for i in range(length)]
    length, sample, transform = samples_of(request.param, folder, H5FAST)
    return h5fast.Dataset.from_function(sample, length, transform=transform), expected


def assert_batch_holds(batch, samples):
    assert list(batch) == list(samples[0])
    for key, column in batch.items():
        for actual, sample in zip(column, samples, strict=True):
            assert_same(actual, sample[key])


def test_single_samples(case):
    dataset, expected = case
    assert len(dataset) == len(expected) > 20
    for i, sample in enumerate(expected):
        assert_batch_holds({key: [value] for key, value in dataset[i].items()}, [sample])


def test_a_batch_is_one_native_job(case):
    dataset, expected = case
    numbers = [19, 0, 7, 16, 7]
    dataset[numbers]
    _core.clear_cache()
    with counting() as spent:
        batch = dataset[numbers]
    assert_batch_holds(batch, [expected[i] for i in numbers])
    # Variable-length data needs a second one, for the heaps that the first one points to.
    assert 1 <= spent["jobs"] <= 1 + ("jpeg" in batch)


def test_a_shuffled_epoch(case):
    dataset, expected = case
    loader = h5fast.Loader(dataset, 8, shuffle=True)
    order = list(loader.sampler)
    loader.set_epoch(0)
    for numbers, batch in zip(order, loader, strict=True):
        assert_batch_holds(batch, [expected[i] for i in numbers])
