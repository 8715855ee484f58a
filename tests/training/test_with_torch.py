import json
import multiprocessing

import h5py
import numpy as np
import pytest
import shards
from shards import flat, ids

import h5fast
from h5fast import Loader

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, Subset, random_split  # noqa: E402

from h5fast.torch import Sampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def data(tmp_path):
    return shards.dataset(tmp_path, [30, 0, 41], chunk=4)


@pytest.mark.parametrize(
    ("workers", "method"), [(0, None), (3, "fork"), (1, "spawn"), (1, "forkserver")]
)
def test_a_stock_loader_gives_the_same_batches_however_it_starts_workers(data, workers, method):
    data[:]
    part = random_split(data, [50, 21], torch.Generator().manual_seed(0))[0]
    batches = list(DataLoader(part, 8, num_workers=workers, multiprocessing_context=method))
    assert isinstance(batches[0]["x"], torch.Tensor)
    assert flat(ids(batches)) == part.indices
    assert shards.counted("jobs", lambda: list(DataLoader(part, 8))) == 7


def test_a_forgotten_batch_size_of_none_is_named(data):
    with pytest.raises(TypeError, match="batch_size=None"):
        next(iter(DataLoader(data, sampler=Sampler(data, 4))))


def test_a_samplers_warning_points_at_the_line_that_made_it(tmp_path):
    with pytest.warns(UserWarning, match="chunks") as caught:
        Sampler(shards.dataset(tmp_path, [2000], chunk=50), 16, shuffle=True)
    assert [warning.filename for warning in caught] == [__file__]


def test_torch_integers_index_and_count(data):
    assert data[torch.tensor(5)]["id"].shape == ()
    assert ids([data[torch.tensor([5])], data[[torch.tensor(2), 70]]]) == [[5], [2, 70]]
    assert flat(ids(DataLoader(Subset(data, torch.tensor([9, 3, 40])), 2))) == [9, 3, 40]
    loader = Loader(
        data, torch.tensor(8), seed=np.int64(1), rank=np.int32(0), world_size=np.int8(1)
    )
    loader.set_epoch(torch.tensor(2))
    next(iter(loader))
    assert json.loads(json.dumps(loader.state_dict()))["epoch"] == 2


class Paired(h5fast.Dataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return torch.from_numpy(sample["x"]), int(sample["id"])


def test_a_subclass_gives_the_same_batch_by_every_way(tmp_path):
    data = Paired(shards.write(tmp_path, [9]), ["id", "x"])
    for loader in (
        DataLoader(data, 4),
        DataLoader(data, sampler=Sampler(data, 4), batch_size=None),
        Loader(data, 4, device="cpu"),
    ):
        x, numbers = next(iter(loader))
        assert isinstance(numbers, torch.Tensor)
        assert ids([{"x": x, "id": numbers}]) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize("subset", [False, True])
def test_the_sampler_gives_the_loaders_batches(data, shuffle, subset):
    expected = list(range(71))
    if subset:
        data = Subset(Subset(data, range(70, 0, -1)), [5, 60, 7, 7, *range(10, 50)])
        expected = sorted(70 - index for index in data.indices)
    seen = []
    for rank in range(2):
        options = {"shuffle": shuffle, "seed": 2, "rank": rank, "world_size": 2}
        loader = Loader(data, 5, **options)
        stock = DataLoader(data, sampler=Sampler(data, 5, **options), batch_size=None)
        assert len(stock) == len(loader)
        assert ids(stock) == ids(loader)
        seen += ids(stock)
        assert seen[-len(loader) :] == ids(loader)
    assert sorted(flat(seen)) == expected


def test_fields_that_torch_cannot_hold_stay_as_they_are(tmp_path):
    held = {
        "big": np.arange(4, dtype=">f4"),
        "flag": np.ones(4, "?"),
        "u2": np.arange(4, dtype="u2"),
    }
    kept = {"text": np.array([b"a"] * 4), "record": np.zeros(4, "i1,f8"), "long": np.ones(4, "g")}
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f.update(held | kept)
    for transform in (None, dict):
        data = h5fast.Dataset(tmp_path / "a.h5", [*held, *kept], transform=transform)
        (batch,) = Loader(data, 4, device="cpu")
        for name, values in held.items():
            assert isinstance(batch[name], torch.Tensor)
            assert batch[name].tolist() == values.tolist()
        for name, values in kept.items():
            np.testing.assert_array_equal(batch[name], values, strict=True)
        assert next(iter(Loader(data, 4, device="meta")))["big"].is_meta


def test_a_device_that_cannot_be_used_is_refused_at_once(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device in ("cuda", "gpu"):
        with pytest.raises(ValueError, match=f"device='{device}'"):
            Loader(data, 4, device=device)


def one_of_two_ranks(folder, rank, workers):
    data = h5fast.Dataset(folder / "*.h5", "id", transform=int)
    loader = Loader(data, 5, shuffle="chunks", device="cpu", workers=workers)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    steps = []
    for batch in loader:
        steps.append([None, None])
        torch.distributed.all_gather_object(steps[-1], (batch.tolist(), loader.state_dict()))
    torch.distributed.destroy_process_group()
    return steps


@pytest.mark.usefixtures("data")
def test_two_real_ranks_see_each_sample_once_and_agree_on_the_state(tmp_path):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        arguments = [(tmp_path, 0, 2), (tmp_path, 1, 1)]
        ranks = pool.starmap_async(one_of_two_ranks, arguments, chunksize=1)
        steps, _ = ranks.get(timeout=120)
    assert len(steps) == 8
    assert sorted(flat(batch for step in steps for batch, _ in step)) == list(range(71))
    assert all(step[0][1] == step[1][1] for step in steps)


def test_small_tensors_are_asked_for_their_shapes_only_if_they_do_not_stack(monkeypatch):
    asked, real = [], np.shape
    monkeypatch.setattr(np, "shape", lambda value: asked.append(value) or real(value))
    even = list(torch.arange(12).reshape(4, 3))
    (batch,) = h5fast.Loader(even, 4)
    assert torch.equal(batch, torch.stack(even))
    assert not asked
    for odd in (torch.arange(2), torch.arange(0), None):
        (batch,) = h5fast.Loader([*even, odd], 5)
        assert isinstance(batch, list)
        assert all(got is given for got, given in zip(batch, [*even, odd], strict=True))
