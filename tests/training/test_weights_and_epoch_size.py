"""Epochs that are no permutation of the samples."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import shards
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import through_pickle
from shards import flat, ids
from torch.utils.data import Subset

import h5fast
from h5fast import Loader
from h5fast.torch import Sampler

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZE = 60
SHUFFLES = st.sampled_from([False, True, "chunks"])
pytestmark = pytest.mark.filterwarnings("ignore:.* decodes about")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shards.dataset(tmp_path_factory.mktemp("shards"), [25, 0, 35], chunk=4)


def ranks(data, batch_size, world_size, **options):
    return [
        Loader(data, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def epoch_of(loaders):
    passes = [ids(loader) for loader in loaders]
    assert len(set(map(len, passes))) == 1
    return flat(flat(passes))


def test_samples_come_in_proportion_to_their_weights(data):
    weights, draws = np.arange(SIZE) % 4, 90_000
    drawn = np.array(flat(Sampler(data, 1000, weights=weights, epoch_size=draws)))
    counts, expected = np.bincount(drawn, minlength=SIZE), draws * weights / weights.sum()
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("scale", [1e308, 5e-324, True])
def test_only_the_ratios_of_weights_count(data, scale):
    plain = [0, 1] * (SIZE // 2)
    scaled = [scale * weight for weight in plain]
    assert ids(Loader(data, 7, weights=scaled)) == ids(Loader(data, 7, weights=plain))


def test_each_seed_and_epoch_draws_anew_and_a_pickle_goes_on_alike(data):
    loader = Loader(data, 7, weights=np.ones(SIZE))
    first, copy = ids(loader), through_pickle(loader)
    assert len(flat(first)) == SIZE > len(set(flat(first)))
    assert first != ids(loader) == ids(copy)
    assert first != ids(Loader(data, 7, weights=np.ones(SIZE), seed=1))


@settings(max_examples=40)
@given(SHUFFLES, st.integers(6, 150), st.integers(2, 20), st.lists(st.integers(1, 3), min_size=1))
def test_no_sample_repeats_before_all_were_seen(data, shuffle, epoch_size, batch_size, worlds):
    seen = []
    for epoch in range(2 * SIZE // epoch_size + 1):
        world_size = worlds[epoch % len(worlds)]
        options = {"shuffle": shuffle, "seed": 0, "epoch_size": epoch_size}
        loaders = ranks(data, batch_size, world_size, **options)
        for loader in loaders:
            loader.set_epoch(epoch)
        seen += epoch_of(loaders)
        assert len(seen) == (epoch + 1) * epoch_size
    laps = [seen[:SIZE], seen[SIZE : 2 * SIZE]]
    assert sorted(laps[0]) == sorted(laps[1]) == list(range(SIZE))
    assert (laps[0] != laps[1]) == bool(shuffle)


RUNS = st.tuples(st.integers(2, 20), st.integers(1, 3))
DRAWS = st.one_of(
    st.fixed_dictionaries({"shuffle": SHUFFLES}),
    st.just({"weights": np.arange(SIZE) % 3}),
)


@settings(max_examples=60)
@given(DRAWS, st.integers(30, 150), st.integers(0, 3), RUNS, RUNS, st.floats(0, 0.7))
def test_a_resume_at_other_sizes_gives_the_rest(data, draws, size, epoch, before, after, fraction):
    options = draws | {"epoch_size": size}
    whole, first = (ranks(data, *before, seed=5, **options) for _ in range(2))
    for loader in whole + first:
        loader.set_epoch(epoch)
    step = int(fraction * (len(first[0]) - 1))
    taken = flat(flat(ids(islice(loader, step)) for loader in first))
    second = ranks(data, *after, **options)
    for loader in second:
        loader.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    assert Counter(taken + epoch_of(second)) == Counter(epoch_of(whole))
    assert Counter(epoch_of(second)) == Counter(epoch_of(whole))


def test_short_epochs_of_chunks_decode_each_chunk_about_once(tmp_path):
    data = shards.dataset(tmp_path, [4000], chunk=10)
    loaders = ranks(data, 25, 2, shuffle="chunks", epoch_size=200, prefetch=0)
    assert 0 < shards.counted("chunks_decoded", lambda: epoch_of(loaders)) <= 2 * 200 // 10


def test_an_epoch_can_be_endless(data):
    loader = Loader(data, 50, shuffle="chunks", epoch_size=10**15)
    assert Counter(flat(ids(islice(loader, 6)))) == dict.fromkeys(range(SIZE), 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 3}, "3 weights for 60 samples"),
        ({"weights": [0] * SIZE}, "no weight is above zero"),
        ({"weights": [1, -1] * 30}, "weight 1 is -1"),
        ({"weights": [np.nan] * SIZE}, "weight 0 is nan"),
        ({"weights": np.ones((SIZE, 1))}, r"shape \(60, 1\)"),
        ({"weights": {0: 1}}, "a list or an array"),
        ({"weights": [1] * SIZE, "shuffle": "chunks"}, "cannot go with"),
        ({"epoch_size": 0}, "epoch_size"),
    ],
)
def test_bad_settings_are_named(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(data, 4, **options)


def test_settings_are_checked_again_when_a_subset_changes(data):
    subset = Subset(data, [1, 2, 3])
    weighted, short = Loader(subset, 2, weights=[1, 1, 1]), Loader(subset, 2, epoch_size=2)
    subset.indices = []
    with pytest.raises(ValueError, match="3 weights for 0 samples"):
        list(weighted)
    with pytest.raises(ValueError, match="empty dataset"):
        list(short)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ({}, {"weights": [1] * SIZE}, "with no weights"),
        ({"weights": [1] * SIZE}, {}, "with some weights"),
        ({"weights": [1] * SIZE}, {"weights": [1, 2] * 30}, "with other weights"),
        ({"epoch_size": 20}, {}, "epoch_size=20, not 60"),
    ],
)
def test_a_state_with_other_settings_is_refused(data, saved, loaded, message):
    state = Loader(data, 4, shuffle=True, **saved).state_dict()
    with pytest.raises(ValueError, match=message):
        Loader(data, 4, shuffle=True, **loaded).load_state_dict(state)


@pytest.mark.parametrize("name", ["weights", "short", "short chunks"])
def test_a_stored_state_still_resumes(name):
    case = json.loads((FIXTURES / "loader_states_v3.json").read_text())[name]
    loader = Loader(h5fast.Dataset(FIXTURES / "loader_data.h5", ["id", "x"]), 5, **case["options"])
    loader.load_state_dict(case["state"])
    assert flat(ids(loader)) == case["rest"]
