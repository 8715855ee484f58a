"""Prefetching, and what happens to it when things go wrong."""

import gc
import os
import time
import tracemalloc
import weakref
from itertools import islice

import h5py
import numpy as np
import pytest
import shards
from shards import eventually, flat, ids

import h5fast
from h5fast import Loader, _core
from h5fast.training._feed import prefetch


def is_empty_once_collected(objects):
    gc.collect()
    return not objects


@pytest.fixture
def queues(monkeypatch):
    """The queues of loads that a loader, or a thread that works for one, still holds."""
    alive = weakref.WeakSet()

    class Watched(prefetch._LoadQueue):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)

    monkeypatch.setattr(prefetch, "_LoadQueue", Watched)
    return alive


@pytest.fixture(scope="module", params=[4, 2048], ids=["narrow", "several blocks"])
def rows(request, tmp_path_factory):
    return shards.dataset(tmp_path_factory.mktemp("rows"), [300, 200], 9, request.param)


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_batches_that_were_handed_out_stay_as_they_are(rows, shuffle):
    loader = Loader(rows, 16, shuffle=shuffle)
    kept = []
    for _ in range(3):
        for step, batch in enumerate(loader):
            if step % 2:
                batch["x"][:] = -1
            else:
                kept.append(batch)
    assert len(ids(kept)) == 3 * 16


def test_prefetch_runs_into_the_next_epoch_and_no_further_than_asked(tmp_path):
    loader = Loader(h5fast.Dataset(shards.write(tmp_path, [64]), "x"), 8, shuffle=True, prefetch=3)

    def chunks():
        counters = _core.counters()
        return counters["chunks_decoded"] + counters["cache_hits"]

    before = chunks()
    assert len(list(loader)) == 8
    assert eventually(lambda: chunks() - before == 64 + 3 * 8)
    time.sleep(0.05)
    assert chunks() - before == 64 + 3 * 8
    assert len(list(loader)) == 8
    assert eventually(lambda: chunks() - before == 2 * 64 + 3 * 8)


def test_breaking_out_leaves_no_work_memory_or_descriptor(tmp_path, queues):
    loader = Loader(shards.dataset(tmp_path, [400], width=4096), 16, shuffle=True)
    ids(islice(loader, 2))
    descriptors = len(os.listdir("/dev/fd"))
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(30):
            ids(islice(loader, 2))
        assert eventually(lambda: len(queues) == 0)
        assert eventually(lambda: tracemalloc.get_traced_memory()[0] < 16 * 4096 * 4)
        assert len(os.listdir("/dev/fd")) <= descriptors
        ids(loader)
        assert len(queues) == 1
        del loader
        assert eventually(lambda: len(queues) == 0)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_without_a_thread_the_loop_does_the_work(rows, monkeypatch):
    expected = ids(Loader(rows, 16, shuffle="chunks"))
    monkeypatch.setattr(_core, "has_room_for_thread", lambda: False)
    assert ids(Loader(rows, 16, shuffle="chunks")) == expected


def test_two_passes_at_once_do_not_disturb_each_other(tmp_path):
    loader = Loader(shards.dataset(tmp_path, [100]), 8)
    left, right = zip(*zip(loader, loader, strict=True), strict=True)
    assert flat(ids(left)) == flat(ids(right)) == list(range(100))
    assert loader.epoch == 1


@pytest.mark.parametrize("change", ["replace", "rewrite", "truncate", "delete"])
def test_a_file_changed_between_epochs_is_noticed_before_its_bytes_are_used(tmp_path, change):
    paths = shards.write(tmp_path, [100, 100], chunk=5)
    loader = Loader(h5fast.Dataset(paths, ["id", "x"]), 10)
    assert flat(ids(loader)) == list(range(200))
    (tmp_path / "new").mkdir()
    (new,) = shards.write(tmp_path / "new", [100], chunk=5, first=5000)
    if change == "replace":
        new.replace(paths[1])
    elif change == "rewrite":
        paths[1].write_bytes(new.read_bytes())
    elif change == "truncate":
        os.truncate(paths[1], 3000)
    else:
        paths[1].unlink()

    seen = []
    with pytest.raises(h5fast.FileChangedError, match="part-1"):
        for batch in loader:
            seen += batch["id"].tolist()
    assert seen == list(range(len(seen)))
    assert loader.state_dict()["unread"] == [[len(seen), 200]]


def wait_for_prefetch(queues):
    assert eventually(lambda: all(queue._idle_tokens or queue._closed for queue in queues))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", ["one file", "joined", "virtual", "parquet"])
def test_batches_read_ahead_are_discarded_if_a_file_changes(tmp_path, queues, layout, workers):
    source = paths = shards.write(tmp_path, [8, 8] if layout == "joined" else [16], chunk=8)
    if layout == "one file":
        source = paths[0]
    elif layout == "virtual":
        virtual_layout = h5py.VirtualLayout((16,), "i8")
        virtual_layout[:] = h5py.VirtualSource(paths[0], "id", (16,))
        with h5py.File(source := tmp_path / "virtual.h5", "w") as file:
            file.create_virtual_dataset("id", virtual_layout)
    elif layout == "parquet":
        source = paths[0] = tmp_path / "table.parquet"
        pytest.importorskip("pandas").DataFrame({"id": range(16)}).to_parquet(source)
    dataset = h5fast.Dataset(source, "id", transform=abs)
    loader = Loader(dataset, 16, workers=workers, persistent_workers=True)
    assert flat(loader) == list(range(16))
    wait_for_prefetch(queues)
    with open(paths[-1], "ab") as stream:
        stream.write(bytes(8))
    with pytest.raises(h5fast.FileChangedError):
        next(iter(loader))


def test_next_pass_sees_writes_to_a_file_that_is_open_for_writing(tmp_path, queues):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        labels = file.create_dataset("label", data=np.zeros(8, "i8"))
        loader = Loader(h5fast.Dataset(file.filename, "label"), 4)
        for epoch in range(3):
            labels[:] = epoch
            assert flat(loader) == [epoch] * 8
            wait_for_prefetch(queues)


@pytest.mark.parametrize(("persistent_workers", "epoch_count"), [(False, 1), (True, 2)])
def test_largest_prefetch_reads_at_most_one_epoch_ahead(
    tmp_path, queues, persistent_workers, epoch_count
):
    dataset = h5fast.Dataset(shards.write(tmp_path, [64], chunk=8), "id", transform=abs)
    loader = Loader(dataset, 8, prefetch=4096, workers=1, persistent_workers=persistent_workers)
    before = _core.counters()
    assert flat(loader) == list(range(64))
    wait_for_prefetch(queues)
    after = _core.counters()
    chunk_count = sum(after[name] - before[name] for name in ("chunks_decoded", "cache_hits"))
    assert chunk_count == 8 * epoch_count


class Forgiving(h5fast.Dataset):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except h5fast.CorruptDataError:
            return np.int64(-1)


def test_a_damaged_chunk_raises_in_its_turn_where_a_subclass_can_catch_it(tmp_path, queues):
    (path,) = shards.write(tmp_path, [40])
    with h5py.File(path, "r+") as f:
        f["id"].id.write_direct_chunk((30,), b"not deflate")
    batches = iter(Loader(h5fast.Dataset(path, "id"), 4))
    assert flat(islice(batches, 7)) == list(range(28))
    with pytest.raises(h5fast.CorruptDataError):
        next(batches)
    del batches
    assert eventually(lambda: is_empty_once_collected(queues))
    assert flat(Loader(Forgiving(path, "id"), 4)) == [*range(30), -1, *range(31, 40)]


def test_a_batch_whose_transform_fails_is_not_counted_as_delivered(tmp_path):
    loader = Loader(h5fast.Dataset(shards.write(tmp_path, [40]), "id"), 4)
    loader.dataset.transform = list(range(9)).__getitem__
    with pytest.raises(IndexError):
        list(loader)
    assert loader.state_dict()["unread"] == [[8, 40]]


def test_both_sides_of_a_fork_finish_the_pass_and_the_next(tmp_path):
    shards.write(tmp_path, [3000], width=64)
    code = """
        import os, sys, h5fast, numpy as np

        data = h5fast.Dataset(sys.argv[1], ["id", "x"])
        for taken in (1, 5, 30):
            loader, plan = (h5fast.Loader(data, 100, shuffle=True) for _ in range(2))
            batches = iter(loader)
            seen = [next(batches) for _ in range(taken)]
            child = os.fork()
            seen += [*batches, *loader]
            assert [b["id"].tolist() for b in seen] == [*plan.sampler, *plan.sampler]
            assert all(np.array_equal(b["x"][:, 0], b["id"] * 10) for b in seen)
            if not child:
                sys.exit()
            print(os.waitpid(child, 0)[1])
    """
    assert shards.run_python(code, tmp_path / "part-0.h5").stdout.split() == ["0"] * 3


@pytest.fixture(scope="module")
def slow_file(tmp_path_factory):
    (path,) = shards.write(tmp_path_factory.mktemp("slow"), [600], width=8192)
    with h5py.File(path, "r+") as f:
        f["name"] = ["sample"] * 600
    return path


@pytest.mark.parametrize("ending", ["pass", "list(batches)", "sys.exit()"])
def test_the_interpreter_exits_quietly_with_prefetch_in_flight(slow_file, ending):
    code = f"""
        import sys, h5fast

        data = h5fast.Dataset(sys.argv[1], ["x", "name"])
        loader = h5fast.Loader(data, 50, shuffle=True, prefetch=8)
        batches = iter(loader)
        next(batches)
        {ending}
    """
    assert shards.run_python(code, slow_file).stderr == ""


def test_a_loader_still_works_in_an_exit_handler(slow_file):
    code = """
        import atexit, sys

        # Registered first, so that it runs after the loader's own clean-up.
        atexit.register(lambda: print(sum(map(len, loader)) == len(data)))
        import h5fast

        data = h5fast.Dataset(sys.argv[1], "x")
        loader = h5fast.Loader(data, 50)
        list(loader)
    """
    assert shards.run_python(code, slow_file).stdout == "True\n"
