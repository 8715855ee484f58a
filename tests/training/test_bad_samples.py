"""A bad sample fails its own batch and no other, or is skipped alone."""

import warnings

import h5py
import numpy as np
import pytest
import shards
from shards import flat, ids

import h5fast
from h5fast import Loader

BAD = range(130, 140)


@pytest.fixture(scope="module", params=[4, 100], ids=["narrow", "wide"])
def damaged(request, tmp_path_factory):
    (path,) = shards.write(tmp_path_factory.mktemp("bad"), [300], chunk=10, width=request.param)
    with h5py.File(path, "r+") as f:
        f["x"].id.write_direct_chunk((BAD.start, 0), b"not deflate")
    return path


def dataset(path, kind):
    if kind == "function":
        x = h5fast.open(path)["x"]
        return h5fast.Dataset.from_function(lambda i: {"id": i, "x": x.lazy[i]}, 300)
    return h5fast.Dataset(path, ["id", "x"], transform=dict if kind == "transform" else None)


CASES = pytest.mark.parametrize(
    ("kind", "shuffle", "workers"),
    [("fields", False, 0), ("fields", True, 0), ("fields", "chunks", 0), ("transform", True, 0),
     ("transform", "chunks", 2), ("function", False, 0), ("function", True, 2)],
)  # fmt: skip


@CASES
def test_the_error_belongs_to_its_own_batch(damaged, kind, shuffle, workers):
    data = dataset(damaged, kind)
    loader = Loader(data, 7, shuffle=shuffle, workers=workers)
    plan = Loader(data, 7, shuffle=shuffle).sampler
    for epoch in range(2):
        batches = iter(loader)
        for expected in plan:
            if set(expected) & set(BAD):
                with pytest.raises(h5fast.CorruptDataError) as caught:
                    next(batches)
                assert caught.value.chunk == (130, 0)
            else:
                assert ids([next(batches)]) == [expected]
        assert list(batches) == [] and loader.epoch == epoch + 1


def test_the_healthy_batches_of_a_failed_load_are_not_read_sample_by_sample(damaged):
    loader = Loader(dataset(damaged, "fields"), 10, errors="skip", prefetch=0)
    with pytest.warns(UserWarning, match="skipped"):
        assert shards.counted("jobs", lambda: ids(loader)) < 50


@CASES
def test_skipping_drops_the_bad_samples_alone(damaged, kind, shuffle, workers):
    data = dataset(damaged, kind)
    loader = Loader(data, 16, shuffle=shuffle, workers=workers, errors="skip")
    plan = Loader(data, 16, shuffle=shuffle).sampler
    with pytest.warns(UserWarning, match=r"skipped sample 13\d: CorruptDataError") as warned:
        assert ids(loader) == [[i for i in batch if i not in BAD] for batch in plan]
    assert len(warned) == 5 and warned[0].filename == shards.__file__
    assert (loader.stats.samples, loader.stats.skipped) == (290, 10)
    assert loader.state_dict() == plan.state_dict()


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_wholly_bad_batch_is_replaced_so_that_ranks_stay_in_step():
    data = h5fast.Dataset.from_function(lambda i: i // (i >= 20), 40)

    def batches(rank, workers):
        loader = Loader(data, 4, rank=rank, world_size=2, workers=workers, errors="skip")
        return [batch.tolist() for batch in loader]

    first, second = batches(0, 0), batches(1, 0)
    assert first == batches(0, 2) and flat(second) == list(range(20, 40))
    assert len(first) == len(second) and all(len(batch) == 1 and batch[0] >= 20 for batch in first)


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_stand_in_is_never_a_sample_without_weight():
    data = h5fast.Dataset.from_function(lambda i: i // (i != 0), 40)
    loader = Loader(data, 1, weights=[9, 1] + [0] * 38, errors="skip")
    assert flat(loader) == [1] * 40 and loader.stats.skipped


@pytest.mark.filterwarnings("ignore:skipped")
def test_if_no_sample_is_healthy_the_error_is_raised():
    with pytest.raises(ZeroDivisionError, match="no healthy sample among 9"):
        list(Loader(h5fast.Dataset.from_function(lambda i: i // 0, 9), 4, errors="skip"))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_does_not_end_the_epoch_nor_is_a_failing_collate_skipped(workers):
    data = h5fast.Dataset.from_function(lambda i: next(iter([i] * i)), 4)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(data, 2, workers=workers))
    with pytest.raises(TypeError):
        list(Loader(range(4), 2, workers=workers, collate=abs, errors="skip"))


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_a_timeout_is_never_skipped_but_waits_for_its_batch(errors):
    def sample(index):
        if index == 2:
            raise TimeoutError
        return index

    batches = iter(Loader(h5fast.Dataset.from_function(sample, 4), 1, errors=errors))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(TimeoutError):
        next(batches)
    assert flat(batches) == [3]


@pytest.mark.filterwarnings("error:skipped")
def test_a_lasting_error_that_is_no_samples_fault_does_not_hold_the_loop_for_ever():
    batches = iter(Loader(h5fast.Dataset.from_function(lambda i: i // i, 4), 2, errors="skip"))
    for _ in range(2):
        with pytest.raises(UserWarning):
            next(batches)
    assert flat(batches) == [1, 1]


def test_a_file_that_cannot_be_planned_fails_only_its_own_batches(tmp_path):
    paths = shards.write(tmp_path, [20, 20, 20], chunk=5)
    loader = Loader(h5fast.Dataset(paths, ["id", "x"]), 8, errors="skip")
    paths[1].unlink()
    with pytest.warns(UserWarning, match="FileChangedError"):
        batches = ids(loader)
    assert len(batches) == 8 and set(flat(batches)) == {*range(20), *range(40, 60)}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_field_that_turns_into_a_list_is_warned_of_once(workers):
    data = [{"x": np.zeros(1 + (i % 4 == 3))} for i in range(12)]
    loader = Loader(data, 2, workers=workers)
    with pytest.warns(UserWarning, match=r"batch\['x'\] is an array in some") as warned:
        assert [type(batch["x"]) for batch in [*loader, *loader]] == [np.ndarray, list] * 6
    assert len(warned) == 1
    with warnings.catch_warnings(action="error"):
        list(Loader(data, 2, workers=workers, collate=lambda s: s if len(s[1]["x"]) > 1 else 0))
