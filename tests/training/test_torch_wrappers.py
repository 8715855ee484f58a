"""The Loader over torch's `Subset`, `ConcatDataset` and `StackDataset`, and over any dataset."""

import h5py
import numpy as np
import pytest
import shards
from shards import counted, flat, ids

import h5fast
from h5fast._engine.work import Work
from h5fast.training._samples.calls import Calls
from h5fast.training._samples.footprint import Footprint
from h5fast.training._samples.planning import finish, plan

pytest.importorskip("torch")
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, StackDataset, Subset

from h5fast.torch import Sampler


def draw(_=None):
    return int(h5fast.rng().integers(1 << 62))


class Plain:
    def __init__(self, function, length):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(range(self.length)[index])


class Batched(Plain):
    calls = 0

    def __getitems__(self, indices):
        self.calls += 1
        return [self.function(index) for index in indices]


def nested(rng, leaves, depth):
    """A random nest, whose samples are integers or tuples and dicts of them."""
    if depth == 0:
        return leaves[rng.integers(len(leaves))]
    inner, kind = nested(rng, leaves, depth - 1), rng.integers(4)
    picks = [rng.integers(-len(inner), len(inner), 9).tolist() for _ in range(2)]
    if kind == 0:
        return Subset(inner, picks[0])
    if kind == 1:
        return ConcatDataset([Subset(inner, picks[0]), Subset(inner, []), inner])
    other = ConcatDataset([leaves[i] for i in rng.permutation(len(leaves))])
    members = Subset(inner, picks[0]), Subset(other, rng.integers(len(other), size=9))
    return StackDataset(*members) if kind == 2 else StackDataset(a=members[0], b=members[1])


def sample_of(batch, slot):
    if isinstance(batch, dict):
        return {key: sample_of(part, slot) for key, part in batch.items()}
    return tuple(sample_of(x, slot) for x in batch) if isinstance(batch, tuple) else batch[slot]


def read(dataset, indices, skips=False):
    footprint, work, failed = Footprint(dataset), Work(), False
    planned = plan(footprint, work, np.array(indices), Calls(0, 0, indices, skips), np.empty)
    try:
        work.run()
    except OSError:
        failed = True
    return finish(footprint, planned, read_failed=failed)


@pytest.mark.parametrize("seed", range(30))
def test_any_nest_gives_what_torch_gives_in_one_job(tmp_path, seed):
    paths = shards.write(tmp_path, [7, 9], chunk=3)
    array = h5fast.open(paths)["id"]
    leaves = [
        h5fast.Dataset(paths, "id"),
        h5fast.Dataset(paths[::-1], "id", transform=lambda x: -x),
        h5fast.Dataset.from_function(lambda i: array.lazy[i + 3], 11),
        Plain(lambda i: 100 + i, 3),
        Batched(lambda i: 200 + i, 4),
    ]
    data = nested(np.random.default_rng(seed), leaves[: 3 + 2 * (seed % 2)], 1 + seed % 3)
    batches = zip(h5fast.Loader(data, 4, shuffle=True), Sampler(data, 4, shuffle=True), strict=True)
    for batch, indices in batches:
        assert [sample_of(batch, slot) for slot in range(len(indices))] == [
            data[i] for i in indices
        ]
    assert counted("jobs", lambda: read(data, range(len(data)))) <= 1


def test_a_stack_without_user_code_is_read_straight_into_its_batch(tmp_path):
    data, made = shards.dataset(tmp_path, [6]), []

    def allocate(shape, dtype):
        made.append(np.empty(shape, dtype))
        return made[-1]

    footprint, work = Footprint(StackDataset(data, Subset(data, range(5, -1, -1)))), Work()
    planned = plan(footprint, work, range(2), Calls(0, 0, range(2)), allocate)
    work.run()
    batch, _ = finish(footprint, planned, allocate)
    assert ids(batch) == [[0, 1], [5, 4]]
    assert len(made) == 4
    assert np.shares_memory(batch[1]["x"], made[-1])


def test_a_field_of_unequal_samples_stays_a_list_inside_wrappers(tmp_path):
    files = h5fast.Dataset(shards.write(tmp_path, [2, 2, 5]), "id", window="file")
    batch = next(iter(h5fast.Loader(StackDataset(a=ConcatDataset([files]), b=range(3)), 2)))
    assert isinstance(batch["a"], list)
    assert batch["b"].tolist() == [0, 1]


def test_any_map_style_dataset_is_taken():
    batched = Batched(int, 10)
    for data in (list(range(10)), np.arange(10), Plain(int, 10), batched):
        assert flat(h5fast.Loader(data, 5, rank=1, world_size=2, prefetch=0)) == [5, 6, 7, 8, 9]
        stock = DataLoader(data, batch_sampler=Sampler(data, 4, shuffle=True))
        assert sorted(flat(stock)) == list(range(10))
        with pytest.raises(ValueError, match=f"come from a {type(data).__name__}"):
            h5fast.Loader(ConcatDataset([data]), 5, shuffle="chunks")
    assert batched.calls == 1 + 3


def test_what_is_no_map_style_dataset_is_refused(tmp_path):
    class Stream(IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 0

    (path,) = shards.write(tmp_path, [2])
    for data in (Stream(), iter([1]), None, {1}):
        with pytest.raises(TypeError, match="map-style"):
            h5fast.Loader(data, 1)
    for data in (path, str(path), h5fast.open(path)):
        with pytest.raises(TypeError, match=r"h5fast.Dataset\(source, fields\)"):
            h5fast.Loader(data, 1)


def test_each_sample_keeps_its_generator_inside_any_wrapper():
    class Forwarding(Subset):
        def __getitems__(self, indices):
            return self.dataset.__getitems__(indices)

    ours = h5fast.Dataset.from_function(draw, 6)
    expected = flat(h5fast.Loader(ours, 4))
    mixed = ConcatDataset([Subset(ours, [5, 0, 1]), Plain(draw, 3)])
    for data in (Plain(draw, 6), Plain(ours.__getitem__, 6), Forwarding(ours, range(6)), mixed):
        assert flat(h5fast.Loader(data, 4)) == expected


def test_an_error_belongs_to_its_own_sample_in_every_member(tmp_path):
    def failing_at(bad):
        def function(i):
            value = draw()
            if i == bad:
                raise KeyError(bad)
            return value

        return function

    (path,) = shards.write(tmp_path, [8])
    array = h5fast.open(path)["id"]
    data = StackDataset(
        h5fast.Dataset.from_function(lambda i: array.lazy[i], 8),
        h5fast.Dataset.from_function(failing_at(1), 8),
        h5fast.Dataset(path, "id", transform=failing_at(3)),
        ConcatDataset([Plain(failing_at(0), 4), Plain(failing_at(3), 4)]),
    )
    batch, failures = read(data, range(8), skips=True)
    assert batch[0].tolist() == [2, 4, 5, 6]
    assert [(each.place, each.error.args[0]) for each in failures] == [
        (0, 0), (1, 1), (3, 3), (7, 3),
    ]  # fmt: skip
    assert [x.tolist() for x in batch] == [x.tolist() for x in read(data, [2, 4, 5, 6])[0]]
    assert read(data, [1, 3], skips=True)[0] is None
    with pytest.raises(KeyError):
        read(data, [2, 3])
    lazy_pair = StackDataset(*data.datasets[:2])
    assert read(lazy_pair, range(3), skips=True)[0][0].tolist() == [0, 2]
    batch, failures = read(Batched(failing_at(2), 4), range(4), skips=True)
    assert batch.tolist() == read(Plain(draw, 4), [0, 1, 3])[0].tolist()


def test_a_damaged_chunk_fails_only_its_own_samples(tmp_path):
    (path,) = shards.write(tmp_path, [6], chunk=2)
    with h5py.File(path, "r+") as f:
        f["id"].id.write_direct_chunk((2,), b"not deflate")
    array = h5fast.open(path)["id"]
    function = h5fast.Dataset.from_function(lambda i: array.lazy[i], 6)
    data = ConcatDataset([h5fast.Dataset(path, "id"), function])
    batch, failures = read(data, range(12), skips=True)
    assert batch.tolist() == [0, 1, 4, 5] * 2
    assert [each.place for each in failures] == [2, 3, 8, 9]
    assert {type(each.error) for each in failures} == {h5fast.CorruptDataError}


@pytest.fixture
def halves(tmp_path):
    paths = shards.write(tmp_path, [800, 800], chunk=20)
    return [h5fast.Dataset(path, ["id", "x"]) for path in paths]


def test_chunks_are_shuffled_through_wrappers(halves):
    picks = np.random.default_rng(0).permutation(1600)[:1200]
    joined = ConcatDataset(halves)
    for data, expected in ((joined, range(1600)), (Subset(joined, picks), sorted(picks))):
        for pair in (False, True):
            source = StackDataset(data, data) if pair else data
            loader = h5fast.Loader(source, 50, shuffle="chunks", shuffle_buffer_bytes=8000)
            batches = ids(batch[1] if pair else batch for batch in loader)
            assert sorted(flat(batches)) == list(expected) != flat(batches)
            # A full shuffle would put about 37 chunks in a batch.
            assert np.mean([len({i // 20 for i in batch}) for batch in batches]) < 16
    with pytest.warns(UserWarning, match='shuffle="chunks" decodes each chunk'):
        h5fast.Loader(joined, 8, shuffle=True)


def test_a_state_tells_the_members_and_their_order(halves, tmp_path):
    loader = h5fast.Loader(ConcatDataset(halves), 100)
    next(iter(loader))
    same = h5fast.Loader(ConcatDataset(halves), 100)
    same.load_state_dict(loader.state_dict())
    assert ids(same)[0][0] == 100
    for other in (halves[::-1], [halves[0], Subset(halves[1], range(799, -1, -1))]):
        with pytest.raises(ValueError, match="other data"):
            h5fast.Loader(ConcatDataset(other), 100).load_state_dict(loader.state_dict())


def test_a_subset_inside_a_wrapper_is_followed_from_the_next_pass(halves):
    subset = Subset(halves[0], [1, 2])
    loader = h5fast.Loader(ConcatDataset([subset, Subset(halves[1], [0])]), 3)
    assert ids(loader) == [[1, 2, 800]]
    subset.indices = [7, 8]
    assert ids(loader) == [[7, 8, 800]]
    subset.indices = [7]
    with pytest.raises(ValueError, match="make a new ConcatDataset"):
        ids(loader)
