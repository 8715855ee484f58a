"""What a loader delivers, in which order, and how it resumes."""

import json
import os
import tracemalloc
import warnings
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import shards
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import through_pickle
from shards import flat, ids

import h5fast
from h5fast import Loader

SHUFFLES = [False, True, "chunks"]
pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True decodes")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return shards.write(tmp_path_factory.mktemp("shards"), [40, 0, 7, 1, 83, 29], chunk=6)


@pytest.fixture(scope="module")
def data(paths):
    return h5fast.Dataset(paths, ["id", "x"])


def ranks(data, batch_size, world_size, **options):
    return [
        Loader(data, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


RUNS = st.tuples(st.integers(2, 40), st.integers(1, 4))
WINDOWS = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"window": st.integers(1, 9), "stride": st.integers(1, 9)}),
    st.fixed_dictionaries({"window": st.just(3), "starts": st.lists(st.integers(48, 128))}),
)


@settings(max_examples=120)
@given(st.integers(1, 6), WINDOWS, st.sampled_from(SHUFFLES), RUNS, RUNS, st.floats(0, 1))
def test_each_sample_comes_once_across_a_resume_at_other_sizes(
    paths, files, windows, shuffle, before, after, fraction
):
    data = h5fast.Dataset(paths if "starts" in windows else paths[:files], ["id", "x"], **windows)
    assume(len(data) >= before[1] * 2)
    first = ranks(data, *before, shuffle=shuffle, seed=3)
    step = int(fraction * (len(first[0]) - 1))
    seen = [ids(islice(loader, step)) for loader in first]
    (saved,) = {json.dumps(loader.state_dict()) for loader in first}
    assume(len(data) - len(flat(flat(seen))) >= after[1] * 2)

    second = ranks(data, *after, shuffle=shuffle, seed=3)
    for loader in second:
        loader.load_state_dict(json.loads(saved))
    rest = [ids(loader) for loader in second]
    assert len({len(batches) for batches in rest}) == 1
    assert all(0 < len(batch) <= after[0] for batch in flat(rest))
    everything = sorted(flat(ids([data[:]])))
    assert sorted(flat(flat(seen + rest))) == everything

    following = [ids(loader) for loader in second]
    assert all(len(batches) == len(second[0]) for batches in following)
    assert sorted(flat(flat(following))) == everything


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_the_order_depends_on_seed_and_epoch_alone(data, shuffle):
    def order(epoch, batch_size=16, **options):
        loader = Loader(data, batch_size, shuffle=shuffle, **options)
        loader.set_epoch(epoch)
        return flat(ids(loader))

    loader = Loader(data, 16, shuffle=shuffle)
    assert [flat(ids(loader)) for _ in range(3)] == [order(0), order(1), order(2)]
    assert order(1) == order(1, 7, threads=1, prefetch=0) == order(1, 500, threads=3, prefetch=9)
    assert len({tuple(order(epoch, seed=seed)) for epoch in (0, 1) for seed in (0, 1, -1)}) == 6
    loader.set_epoch(1)
    assert flat(ids(loader)) == order(1)


def test_the_epoch_is_fixed_at_the_first_batch_and_moves_on_with_the_last(data):
    loader, reference = Loader(data, 50, shuffle=True), Loader(data, 50, shuffle=True)
    reference.set_epoch(4)
    iter(loader)
    batches = iter(loader)
    loader.set_epoch(4)
    fourth, fifth = ids(reference), ids(reference)
    assert ids(islice(batches, len(loader))) == fourth
    assert ids(islice(loader, 2)) == fifth[:2]
    assert ids(through_pickle(loader)) == ids(loader) == fifth


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("taken", [0, 3, 10])
def test_a_resume_gives_the_very_batches_that_would_have_followed(data, shuffle, taken):
    reference, loader = (Loader(data, 16, shuffle=shuffle, seed=5) for _ in range(2))
    expected = ids(reference) + ids(reference)
    batches = iter(loader)
    ids(islice(batches, taken))
    resumed = Loader(data, 16, shuffle=shuffle)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict()["unread"] in (loader.state_dict()["unread"], [[0, 160]])
    assert len(resumed) == 10
    assert (ids(resumed) + ids(resumed))[: 20 - taken] == expected[taken:]


@pytest.mark.parametrize(("taken", "epoch", "left"), [(3, 0, 7), (3, 1, 10), (10, 0, 0)])
def test_set_epoch_after_a_load_keeps_the_position_only_in_the_saved_epoch(
    data, taken, epoch, left
):
    loader = Loader(data, 16, shuffle=True)
    ids(islice(loader, taken))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(epoch)
    assert len(ids(loader)) == left
    assert loader.epoch == epoch + 1


def test_a_state_from_other_data_is_refused_and_one_from_a_copy_is_not(tmp_path, paths, data):
    state = Loader(data, 8).state_dict()
    fields = ["id", "x"]
    others = shards.write(tmp_path, [40, 0, 7, 1, 83, 29], chunk=6, first=1000)
    for other in (
        h5fast.Dataset(paths[:-1], fields),
        h5fast.Dataset(paths[::-1], fields),
        h5fast.Dataset(others, fields),
        h5fast.Dataset(paths, "id"),
        h5fast.Dataset(paths, fields, window=1),
    ):
        with pytest.raises(ValueError, match="other data"):
            Loader(other, 8).load_state_dict(state)
    for path, copy in zip(paths, others, strict=True):
        copy.write_bytes(path.read_bytes())
    moved = Loader(h5fast.Dataset(others, fields), 8)
    moved.load_state_dict({**state, "epoch": 7})
    assert moved.epoch == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 5}, "version 5"), ({"shuffle": True}, "shuffle=True"), ({"epoch": -1}, "damaged"),
     ({"unread": [[0, 161]]}, "damaged"), ({"unread": [[0, 9], [5, 20]]}, "damaged"),
     ({"unread": 3}, "damaged"), ({"probes": 3}, "damaged"), ({"parts": 10**12}, "damaged"),
     ({"max_group_samples": 1}, "damaged"), ({"shuffle_buffer_samples": -1}, "damaged")],
)  # fmt: skip
def test_an_unusable_state_is_refused_and_changes_nothing(data, change, message):
    loader = Loader(data, 8)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**state, **change})
    assert loader.state_dict() == state


def test_a_rest_too_small_for_the_ranks_can_be_skipped_as_the_error_says(data):
    loader, resumed = Loader(data, 159), Loader(data, 8, rank=0, world_size=2)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"state leaves 1 .*drop_last.*set_epoch\(1\)"):
        list(resumed)
    resumed.set_epoch(1)
    assert flat(ids(resumed)) == list(range(80))


def test_ranks_that_cannot_be_evened_out_are_told_of_drop_last(data):
    with pytest.raises(ValueError, match="drop_last"):
        next(iter(Loader(data, 1, rank=0, world_size=3)))
    taken = [ids(loader) for loader in ranks(data, 7, 3, drop_last=True, shuffle="chunks")]
    assert np.shape(taken) == (3, 7, 7)
    assert len(np.unique(taken)) == 3 * 7 * 7
    assert ids(Loader(data, 161, drop_last=True)) == []


@pytest.mark.parametrize(
    ("variables", "first"),
    [({"RANK": "1", "WORLD_SIZE": "2"}, 80), ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, 0),
     ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, 0)],
)  # fmt: skip
def test_the_launcher_is_asked_when_iteration_starts(data, monkeypatch, variables, first):
    loader = Loader(data, 8)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert flat(ids(loader)) == list(range(first, 160))
    assert len(Loader(data, 8, world_size=1)) == 20


def test_srun_tasks_without_process_group_need_world_size(data, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    loader = Loader(data, 8)
    assert len(loader) == 5
    with pytest.raises(ValueError, match=r"4 srun tasks.*world_size=4.*world_size=1"):
        next(iter(loader))
    assert flat(ids(Loader(data, 8, world_size=4))) == list(range(120, 160))
    assert flat(ids(Loader(data, 8, world_size=1))) == list(range(160))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert flat(ids(loader)) == list(range(80, 120))


@pytest.mark.parametrize(
    ("options", "error"),
    [({"batch_size": 0}, ValueError), ({"batch_size": 2.0}, TypeError), ({"seed": 0.5}, TypeError),
     ({"shuffle": "chunk"}, ValueError), ({"prefetch": -1}, ValueError),
     ({"threads": 0}, ValueError), ({"rank": 2, "world_size": 2}, ValueError),
     ({"world_size": 2}, ValueError)],
)  # fmt: skip
def test_bad_arguments_are_named(data, options, error):
    with pytest.raises(error, match=next(iter(options))):
        len(Loader(data, **{"batch_size": 4, **options}))


def test_a_wasteful_full_shuffle_warns_once_and_names_the_cure(tmp_path):
    wasteful = shards.dataset(tmp_path, [2000], chunk=50)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = Loader(wasteful, 16, shuffle=True)
        ids(loader), ids(loader)
        Loader(wasteful, 16, shuffle="chunks")
        Loader(shards.dataset(tmp_path, [2000], chunk=50, window=10), 16, shuffle=True)
    assert [(w.filename, 'shuffle="chunks"' in str(w.message)) for w in caught] == [
        (__file__, True)
    ]


COUNT_DECODING = """
    import sys, h5fast
    from h5fast import _core

    for shuffle, world_size, options in eval(sys.argv[2]):
        data = h5fast.Dataset(sys.argv[1], ["id", "x"], **options)
        before = _core.counters()["chunks_decoded"]
        for rank in range(world_size):
            ranks = {"rank": rank, "world_size": world_size}
            list(h5fast.Loader(data, 37, shuffle=shuffle, prefetch=0, **ranks))
        print(_core.counters()["chunks_decoded"] - before)
"""


def test_each_chunk_is_decoded_about_once_even_without_the_cache(tmp_path):
    shards.write(tmp_path, [12_800, 12_800], chunk=100)
    runs = [(False, 1, {}), ("chunks", 1, {}), ("chunks", 3, {})]
    runs.append(("chunks", 1, {"window": 120, "stride": 25}))
    env = {**os.environ, "H5FAST_CACHE_BYTES": "0"}
    done = shards.run_python(COUNT_DECODING, tmp_path / "*.h5", runs, env=env)
    in_order, shuffled, three_ranks, windows = map(int, done.stdout.split())
    chunks = 2 * 256
    assert in_order == shuffled == chunks
    assert chunks <= three_ranks <= chunks + 2 * 2
    assert chunks <= windows <= 1.2 * chunks


def test_many_tiny_batches_of_one_large_chunk_keep_the_samplers_order(tmp_path):
    data = shards.dataset(tmp_path, [10_000], chunk=10_000)
    loader, plan = (Loader(data, 2, shuffle="chunks") for _ in range(2))
    assert [batch["id"].tolist() for batch in loader] == list(plan.sampler)


def test_a_chunk_shuffle_mixes_chunks_and_their_rows(tmp_path):
    batches = np.array(
        ids(Loader(shards.dataset(tmp_path, [6400], chunk=50), 64, shuffle="chunks"))
    )
    assert min(len(set(batch // 50)) for batch in batches) >= 10
    assert (np.diff(batches) == 1).mean() < 0.02
    assert np.ptp(batches[0]) > 3200


def test_windows_that_overlap_heavily_are_read_in_bounded_loads(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f.create_dataset("x", data=np.arange(400_000), chunks=(50_000,), compression="gzip")
    data = h5fast.Dataset(tmp_path / "a.h5", "x", window=5000, stride=1)
    tracemalloc.start()
    batch = next(iter(Loader(data, 8, shuffle="chunks", prefetch=0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(batch, batch[:, :1] + np.arange(5000))
    assert peak < 140 << 20


FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_shuffle_orders_are_those_of_the_first_release(tmp_path):
    for case in json.loads((FIXTURES / "loader_orders.json").read_text()):
        data = shards.dataset(tmp_path, case["files"], case["chunk"], **case["dataset"])
        loader = Loader(data, 8, **{"seed": 0, **case["loader"]})
        # A state of version 3 selects the size that the shuffle buffer had then.
        loader.load_state_dict({**loader.state_dict(), "version": 3})
        loader.set_epoch(case["epoch"])
        order = flat(loader.sampler)
        assert order[:8] + order[-8:] == case["first and last samples"]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("version", ["", "_v2", "_v3", "_v4"])
def test_a_state_of_each_version_still_resumes(version, shuffle):
    saved = json.loads((FIXTURES / f"loader_states{version}.json").read_text())[str(shuffle)]
    data = h5fast.Dataset(FIXTURES / "loader_data.h5", ["id", "x"])
    loader, resaved = (Loader(data, 5, shuffle=shuffle) for _ in range(2))
    loader.load_state_dict(saved["state"])
    resaved.load_state_dict(loader.state_dict())
    assert loader.state_dict() == {**loader.state_dict(), **saved["state"], "version": 4}
    assert flat(ids(loader)) == flat(ids(resaved)) == saved["rest"]
