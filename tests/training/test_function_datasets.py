"""`Dataset.from_function` and `h5fast.rng`."""

import copy
import multiprocessing
import pickle
import random
import sys
import types
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import shards
from numpy.testing import assert_array_equal
from oracle import through_pickle
from shards import counted, flat, ids, rows_of

import h5fast
from h5fast.training._samples.collate import ListWatch


def reversed_rows(folder, transform=None, rows=24):
    f = h5fast.open(shards.write(folder, [rows // 2] * 2, chunk=4))
    number, x = f["id"], f["x"]

    def sample(i):
        assert type(i) is int
        return {"id": number.lazy[rows - 1 - i], "x": x.lazy[rows - 1 - i], "i": i}

    return h5fast.Dataset.from_function(sample, rows, transform=transform)


def draw(_=None):
    return int(h5fast.rng().integers(1 << 62))


@pytest.mark.parametrize("transform", [None, dict])
def test_samples_and_batches_are_what_the_function_asks_for(tmp_path, transform):
    data = reversed_rows(tmp_path, transform)
    assert len(data) == 24
    assert ids([data[3], data[-1], data[[0, 20]], data[:2]]) == [20, 0, [23, 3], [23, 22]]
    assert ids(data.__getitems__([1, 15])) == [22, 8]
    assert data[[5, 5]]["i"].tolist() == [5, 5]
    assert data[[]] == []
    assert flat(ids(h5fast.Loader(data, 5))) == list(range(23, -1, -1))
    assert counted("jobs", lambda: data[[2, 21, 9]]) == 1
    assert "24 samples of reversed_rows" in repr(data)
    with pytest.raises(IndexError):
        data[24]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [((3, 3), TypeError, "sample must be"), ((int, 2.5), TypeError, "length must be"),
     ((int, -1), ValueError, "length must be"), ((int, 3, 3), TypeError, "transform must be")],
)  # fmt: skip
def test_bad_arguments_name_their_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        h5fast.Dataset.from_function(*arguments)


def test_a_lazy_read_that_comes_too_late_is_refused(tmp_path):
    x = h5fast.open(shards.write(tmp_path, [4]))["x"]
    data = h5fast.Dataset.from_function(int, 4, lambda i: {"x": x.lazy[i]})
    with pytest.raises(TypeError, match=r"batch\['x'\] is a lazy read"):
        list(h5fast.Loader(data, 2))


def test_chunks_cannot_be_shuffled(tmp_path):
    with pytest.raises(ValueError, match=r"come from a function\. Use shuffle=True"):
        h5fast.Loader(reversed_rows(tmp_path), 4, shuffle="chunks")


def test_a_state_checks_only_the_length(tmp_path):
    loader = h5fast.Loader(reversed_rows(tmp_path), 4, shuffle=True)
    first = next(iter(loader))["i"].tolist()
    other = h5fast.Loader(h5fast.Dataset.from_function(int, 24), 4, shuffle=True)
    other.load_state_dict(loader.state_dict())
    assert sorted(first + flat(other)) == list(range(24))
    longer = h5fast.Loader(h5fast.Dataset.from_function(int, 25), 4, shuffle=True)
    with pytest.raises(ValueError, match="24 samples, not 25"):
        longer.load_state_dict(loader.state_dict())


def test_closures_pickle_and_copy(tmp_path):
    pytest.importorskip("cloudpickle")
    data = reversed_rows(tmp_path, lambda sample: sample["id"] + 1)
    for again in (through_pickle(data), copy.copy(data), copy.deepcopy(data)):
        assert pickle.loads(pickle.dumps(again))[[0, 1]].tolist() == [24, 23]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_closure_works_in_a_stock_data_loader(tmp_path, method):
    pytest.importorskip("cloudpickle")
    stock = pytest.importorskip("torch.utils.data").DataLoader
    data = reversed_rows(tmp_path, lambda sample: sample)
    loader = stock(data, 5, num_workers=1, multiprocessing_context=method)
    assert flat(ids(loader)) == list(range(23, -1, -1))


INTERACTIVE_SOURCE = """
import functools

def negate(value):
    return -value

class Negate:
    def __call__(self, value):
        return -value

    def apply(self, value):
        return -value
"""


@pytest.mark.parametrize(
    "expression", ["negate", "functools.partial(negate)", "Negate()", "Negate().apply"]
)
def test_interactive_callable_reaches_process_with_another_main(monkeypatch, expression):
    pytest.importorskip("cloudpickle")
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec(INTERACTIVE_SOURCE, vars(main))
    function = eval(expression, vars(main))
    dataset = h5fast.Dataset.from_function(function, 4, transform=function)
    assert copy.copy(dataset).transform is function
    transferred, stored = ForkingPickler.dumps(dataset), pickle.dumps(dataset)
    assert b"load_closure" not in stored
    assert pickle.loads(stored)[3] == 3
    main.__file__ = __file__  # A child process runs a script again.
    assert b"load_closure" not in bytes(ForkingPickler.dumps(dataset))
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    assert pickle.loads(transferred)[3] == 3


def test_closure_that_refers_to_its_dataset_pickles():
    pytest.importorskip("cloudpickle")
    dataset = h5fast.Dataset.from_function(abs, 4, transform=lambda value: value + len(dataset))
    assert through_pickle(dataset)[3] == 7


def test_a_subclass_is_honoured():
    class Shifted(h5fast.Dataset):
        def __getitem__(self, index):
            return super().__getitem__((index + 1) % len(self))

    data = Shifted.from_function(lambda i: (i, draw()), 4)
    numbers, draws = next(iter(h5fast.Loader(data, 4)))
    assert numbers.tolist() == [1, 2, 3, 0]
    assert draws.tolist() == flat(h5fast.Loader(h5fast.Dataset.from_function(draw, 4), 1))


def draws_of(dataset, batch_size=3, epoch=0, **options):
    loader = h5fast.Loader(dataset, batch_size, **options)
    loader.set_epoch(epoch)
    return np.concatenate(list(loader)).tolist()


def test_draws_are_fixed_by_seed_epoch_and_place():
    data = h5fast.Dataset.from_function(draw, 8)
    draws = draws_of(data)
    assert draws == draws_of(data, 5) == draws_of(data, shuffle=True)
    assert draws == flat(draws_of(data, rank=rank, world_size=2) for rank in range(2))
    others = draws_of(data, seed=1) + draws_of(data, seed=-1) + draws_of(data, epoch=1)
    assert len({*draws, *others}) == 32


def test_draws_stay_the_same_between_releases():
    data = h5fast.Dataset.from_function(lambda _: h5fast.rng().bit_generator.random_raw() >> 8, 2)
    assert draws_of(data, seed=3, epoch=1) == [14012133567745115, 55482329368344495]


def test_a_sample_that_is_drawn_twice_gets_two_generators():
    data = h5fast.Dataset.from_function(draw, 2)
    assert len(set(draws_of(data, 6, weights=[1, 0], epoch_size=6))) == 6


def test_the_transform_continues_where_the_sample_stopped(tmp_path):
    both = draws_of(h5fast.Dataset.from_function(lambda _: [draw(), draw()], 7))
    assert draws_of(h5fast.Dataset.from_function(draw, 7, lambda first: [first, draw()])) == both
    fields = shards.dataset(tmp_path, [7], transform=lambda _: [draw(), draw()])
    assert draws_of(fields) == both


def test_a_generator_spawns_and_pickles():
    def sample(_):
        first, second = h5fast.rng().spawn(2)
        twin = pickle.loads(pickle.dumps(h5fast.rng()))
        assert twin.random() == h5fast.rng().random()
        return [first.random(), second.random(), h5fast.rng().spawn(1)[0].random()]

    data = h5fast.Dataset.from_function(sample, 3)
    assert draws_of(data) == draws_of(data, 1)
    assert len(set(flat(draws_of(data)))) == 9


def test_outside_a_loader_draws_are_unseeded_and_differ_in_each_fork():
    data = h5fast.Dataset.from_function(draw, 2)
    draws = [data[0], data[0], *data[:], *data[:]]
    for _ in h5fast.Loader(data, 2):
        draws.append(draw())
    for _ in range(2):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            draws.append(pool.apply(draw))
    assert len({*draws, draw(), *draws_of(data)}) == 12


def test_trying_the_transform_on_the_extremes_disturbs_no_generator(tmp_path):
    def transform(_):
        return [draw(), random.getrandbits(30), np.random.randint(1 << 30)]

    paths = shards.write(tmp_path, [3, 4, 9])
    found = []
    for data in (
        h5fast.Dataset(paths, "id", window="file", transform=transform),
        h5fast.Dataset.from_function(transform, 3),
    ):
        random.seed(1)
        np.random.seed(1)
        found.append(draws_of(data, 2, prefetch=0))
    assert found[0] == found[1]


@pytest.mark.parametrize("convert", [np.asarray, "torch"])
@pytest.mark.parametrize("odd", [None, "shape", "type"])
def test_large_results_are_copied_early_and_stack_as_small_ones_do(convert, odd):
    convert = pytest.importorskip("torch").from_numpy if convert == "torch" else convert
    reused = np.empty(10_000, "f4")

    def values(i):
        width = 9_000 if (i, odd) == (2, "shape") else 10_000
        return rows_of(i, width).astype("f8" if (i, odd) == (2, "type") else "f4")

    def transform(i):
        reused[:] = i
        return {"pair": (convert(values(i)), i), "reused": convert(reused)}

    (batch,) = h5fast.Loader(h5fast.Dataset.from_function(int, 8, transform), 8)
    column, numbers = batch["pair"]
    assert numbers.tolist() == batch["reused"][:, -1].tolist() == list(range(8))
    assert type(column) is (list if odd == "shape" else type(convert(reused)))
    for i, row in enumerate(column):
        expected = values(i).astype("f8" if odd == "type" else "f4")
        assert_array_equal(np.asarray(row), expected, strict=True)


def test_a_field_that_turns_into_a_list_is_named_once():
    even, uneven = np.zeros((2, 3)), [np.zeros(3), np.zeros(4)]
    watch = ListWatch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (even, even, uneven, even, uneven):
            watch.check({"always": uneven, "pair": (even, x)})
    assert [str(each.message).split()[0] for each in caught] == ["batch['pair'][1]"]
