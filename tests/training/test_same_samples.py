"""However an epoch is divided, it has the same samples, and each has the same random numbers."""

import json
from itertools import islice

import numpy as np
import pytest
import shards
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import h5fast

pytestmark = pytest.mark.filterwarnings("ignore:.*decodes about")
SIZE = 60


def draw():
    return int(h5fast.rng().integers(1 << 62))


def numbers_only(sample):
    # A plain assert would make each fork search all of pytest for generators.
    np.testing.assert_array_equal(sample["x"], shards.rows_of(sample["id"]))
    return np.array([sample["id"], sample.get("first", 0), draw()])


class Foreign:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return np.array([index, draw(), draw()])


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Each gives rows of a sample's id, and what `sample` and `transform` drew for it."""
    paths = shards.write(tmp_path_factory.mktemp("shards"), [35, 25], chunk=5)
    f = h5fast.open(paths)
    number, x = f["id"], f["x"]

    def sample(i):
        row = (i + draw()) % SIZE
        return {"id": number.lazy[row], "x": x.lazy[row], "first": draw()}

    return {
        "fields": h5fast.Dataset(paths, ["id", "x"], transform=numbers_only),
        "function": h5fast.Dataset.from_function(sample, SIZE, numbers_only),
        "stacked": h5fast.Dataset.from_function(lambda i: [i, draw(), draw()], SIZE),
        "foreign": Foreign(),
    }


def dataset_of(datasets, kind):
    if not kind.startswith("joined"):
        return datasets[kind]
    data = pytest.importorskip("torch.utils.data")
    others = ["fields"] * 2 if kind == "joined fields" else ["function", "foreign"]
    joined = data.ConcatDataset([datasets[name] for name in ["fields", *others]])
    return data.Subset(joined, range(3 * SIZE - 1, 0, -3))


def rows(batches):
    return [tuple(row) for batch in batches for row in batch.tolist()]


divisions = st.fixed_dictionaries(
    {"world_size": st.integers(1, 3), "batch_size": st.integers(2, 9), "workers": st.integers(0, 2)}
)


@pytest.mark.parametrize(
    "kind", ["fields", "function", "stacked", "foreign", "joined fields", "joined"]
)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    shuffle=st.sampled_from([True, "weights", "chunks", False]),
    epoch_size=st.none() | st.integers(10, 2 * SIZE + 10),
    seed=st.integers(0, 99),
    before=divisions,
    after=divisions,
    data=st.data(),
)
def test_workers_ranks_and_resuming_change_nothing(
    datasets, kind, shuffle, epoch_size, seed, before, after, data
):
    dataset, order = dataset_of(datasets, kind), {"epoch_size": epoch_size, "seed": seed}
    if shuffle == "weights":
        order["weights"] = np.arange(SIZE) % 4
    else:
        order["shuffle"] = shuffle if "fields" in kind else bool(shuffle)
    parts = 1
    if order.get("shuffle") == "chunks":
        parts = after["world_size"] = before["world_size"]

    def ranks(world_size, **options):
        options["persistent_workers"] = True  # Forking takes most of this test's time.
        return [
            h5fast.Loader(dataset, rank=rank, world_size=world_size, **order, **options)
            for rank in range(world_size)
        ]

    plain = ranks(parts, batch_size=1000)
    expected = [shards.flat(map(rows, plain)) for _ in range(3)]
    assert len({row[2] for row in shards.flat(expected)}) == 3 * (epoch_size or SIZE)

    loaders = ranks(**before)
    assert shards.flat(map(rows, loaders)) == expected[0]
    steps = data.draw(st.integers(1, len(loaders[0])))
    shares = [rows(islice(loader, steps)) for loader in loaders]
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
    taken = set(shards.flat(shares))
    assert shards.flat(shares) == [row for row in expected[1] if row in taken]

    left = [row for row in expected[1] if row not in taken]
    assume(not 0 < len(left) < after["world_size"])
    loaders = ranks(**after)
    for loader in loaders:
        loader.load_state_dict(json.loads(state))
    if left:
        assert shards.flat(map(rows, loaders)) == left
    assert shards.flat(map(rows, loaders)) == expected[2]
