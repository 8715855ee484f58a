"""Workers repeat no random draws, and a seed makes all of them reproducible."""

import functools
import gc
import random
import sys
import types
from itertools import islice

import numpy as np
import pytest
from shards import flat

from h5fast import Dataset, Loader
from h5fast.training._feed.seeding import find_generators

torch = pytest.importorskip("torch")

GLOBAL_GENERATOR = np.random.default_rng(0)
CONFIG_MODULE = types.ModuleType("config")
CONFIG_MODULE.generator = random.Random(0)


class RandomDataset:
    class_generator = np.random.Generator(np.random.Philox(0))

    def __init__(self):
        pcg64, legacy = np.random.default_rng(1), np.random.RandomState(0)
        legacy.normal()  # Caches the second value of a pair.
        torch_generator = torch.Generator().manual_seed(0)
        hidden = (torch.Generator().manual_seed(1),)
        gc.collect(0)  # Stops tracking the tuple.
        sequence, module = np.random.SeedSequence(0), types.ModuleType("augmentations")
        module.generator = random.Random(2)

        def draw_from_attribute():
            return draw_from_attribute.generator.random()

        draw_from_attribute.generator = random.Random(3)
        self.draws = [
            lambda: torch.rand((), dtype=torch.float64, generator=hidden[0]),
            lambda: np.random.default_rng(sequence.spawn(1)[0]).random(),
            lambda: module.generator.random(),
            draw_from_attribute,
            pcg64.random,
            lambda: pcg64.spawn(1)[0].random(),
            legacy.normal,
            random.Random(1).random,
            functools.partial(torch.rand, (), dtype=torch.float64, generator=torch_generator),
            lambda: GLOBAL_GENERATOR.random(),
            lambda: CONFIG_MODULE.generator.random(),
        ]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.array([self.class_generator.random(), *(float(draw()) for draw in self.draws)])


def collect_draws(dataset, **options):
    loader = Loader(dataset, 2, **{"workers": 2, "seed": 0, **options})
    return np.concatenate([*loader, *loader]).ravel().tolist()


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_held_generators_differ_by_worker_epoch_rank_and_seed(persistent_workers):
    collect = functools.partial(
        collect_draws, RandomDataset(), persistent_workers=persistent_workers
    )
    draws = collect(rank=0, world_size=2)
    assert collect(rank=0, world_size=2) == draws
    draws += collect(rank=1, world_size=2) + collect(seed=1)
    assert len(set(draws)) == len(draws)


def test_resumed_pass_repeats_no_draw_of_held_generators():
    first, resumed = (Loader(RandomDataset(), 2, workers=1, seed=0) for _ in range(2))
    batch = next(iter(first))
    resumed.load_state_dict(first.state_dict())
    draws = np.concatenate([batch, *resumed])
    assert np.unique(draws).size == draws.size == 8 * 12


def test_generators_with_equal_states_stay_equal():
    image_generator, mask_generator = np.random.default_rng(3), np.random.default_rng(3)
    dataset = Dataset.from_function(lambda _: image_generator.random() - mask_generator.random(), 8)
    assert collect_draws(dataset) == [0] * 16


def test_generator_is_found_through_import_in_function(monkeypatch):
    def draw():
        from augmentation_config import generator

        return generator.random()

    monkeypatch.setitem(sys.modules, "augmentation_config", CONFIG_MODULE)
    assert find_generators(draw) == [CONFIG_MODULE.generator]


def test_persistent_draws_do_not_depend_on_earlier_pass():
    def collect_after(step_count):
        loader = Loader(RandomDataset(), 1, workers=1, persistent_workers=True, seed=0)
        list(islice(loader, step_count))
        loader.set_epoch(1)
        return np.concatenate(list(loader))[:, 1:6].tolist()

    assert collect_after(1) == collect_after(8)


def test_generator_is_found_in_any_item_of_a_long_list():
    records = [{"index": [index]} for index in range(30_000)]
    records[12_345]["index"].append(generator := random.Random())
    assert find_generators(records) == [generator]


def test_global_generators_are_seeded_for_each_batch():
    dataset = Dataset.from_function(
        lambda _: np.array([random.random(), np.random.rand(), torch.rand(1, dtype=float).item()]),
        6,
    )
    draws = collect_draws(dataset, workers=1)
    assert collect_draws(dataset, workers=3) == draws
    ranks = [collect_draws(dataset, rank=rank, world_size=2) for rank in range(2)]
    for distinct in draws + collect_draws(dataset, seed=1), flat(ranks):
        assert len(set(distinct)) == len(distinct)


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_worker_info_and_initial_seed_are_as_in_torch(persistent_workers):
    def describe_worker(_):
        info = torch.utils.data.get_worker_info()
        return info.id, info.num_workers, info.dataset is subset, info.seed, torch.initial_seed()

    subset = torch.utils.data.Subset(range(9), range(6))
    loader = Loader(
        subset, 1, workers=2, persistent_workers=persistent_workers, collate=describe_worker
    )
    base_seeds = set()
    for _ in range(2):
        batches = list(loader)
        base_seeds.add(base_seed := batches[0][-1])
        assert batches == [(i, 2, True, base_seed + i, base_seed + i) for i in range(2)] * 3
    assert len(base_seeds) == 2 and torch.utils.data.get_worker_info() is None


def test_default_collate_in_a_worker_does_not_use_dev_shm():
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        return batch.tolist(), batch.is_shared()

    assert list(Loader(torch.arange(2), 2, workers=1, collate=collate)) == [([0, 1], False)]
