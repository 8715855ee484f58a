"""`loader.stats` names the limit, and the loader reads as far ahead as the cores need.

The loader's clock is replaced by one that only the tests move.
"""

import time
from collections import Counter
from itertools import islice

import pytest
import shards
from shards import eventually

import h5fast
from h5fast import Loader, _core
from h5fast.training._feed import feeds, iterator, loads, prefetch, stats, tasks


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def slowed(self, function, seconds):
        def slow(*arguments):
            self.now += seconds
            return function(*arguments)

        return slow


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in feeds, iterator, stats, tasks:
        monkeypatch.setattr(module, "perf_counter", clock)
    h5fast.set_threads(4)
    h5fast.set_cache(0)
    yield clock
    h5fast.set_threads(None)
    h5fast.set_cache(None)


def test_a_loader_that_keeps_up(tmp_path, clock):
    batches = Loader(shards.dataset(tmp_path, [40], transform=clock.slowed(dict, 0.01)), 10)
    assert str(batches.stats) == "No batch has been handed out yet."
    for _ in range(2):
        for _ in batches:
            clock.now += 13.2
        assert str(batches.stats) == (
            "1 samples a second (40 samples). The loop waited 1.0% of the time.\n"
            "The limit was your loop's own step. The loader keeps up."
        )


@pytest.mark.parametrize("kind", ["transform", "sample", "collate"])
def test_the_users_code_as_the_limit(tmp_path, clock, kind):
    slow = {kind: clock.slowed(lambda value: value, 1)}
    data = shards.dataset(tmp_path, [40], transform=slow.get("transform"))
    data = h5fast.Dataset.from_function(slow[kind], 40) if kind == "sample" else data
    batches = Loader(data, 10, collate=slow.get("collate"))
    list(islice(batches, 2))
    found = batches.stats
    assert (found.samples, found.waiting) == (20, 1)
    assert (found.limit, found.advice) == ("code", "Set workers=4.")


def test_workers_report_their_time(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(iterator.WorkerFeed, "take", clock.slowed(iterator.WorkerFeed.take, 1))
    data = h5fast.Dataset.from_function(clock.slowed(int, 1000), 8)
    for workers, advice in (2, "Set workers=4."), (4, "Each core has a worker"):
        batches = Loader(data, 2, workers=workers)
        list(batches)
        assert batches.stats.limit == "code" and batches.stats.advice.startswith(advice)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"threads": 1}, "threads=4"), ({"shuffle": True}, 'shuffle="chunks"'), ({}, "set_cache")],
)
def test_decoding_as_the_limit(tmp_path, clock, monkeypatch, options, advice):
    monkeypatch.setattr(prefetch.Prefetcher, "take", clock.slowed(prefetch.Prefetcher.take, 1))
    data = shards.dataset(tmp_path, [400], chunk=5, transform=clock.slowed(dict, 0.001))
    batches = Loader(data, 10, **options)
    list(batches)
    assert batches.stats.limit == "decoding" and advice in batches.stats.advice


def test_storage_as_the_limit(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(feeds.FieldFeed, "take", clock.slowed(feeds.FieldFeed.take, 1))
    batches = Loader(shards.dataset(tmp_path, [200], width=20_000), 20, shuffle=True)
    _core.inject_faults(delay_us=3000)
    try:
        list(batches)
        list(batches)
    finally:
        _core.inject_faults()
    assert batches.stats.limit == "storage"


@pytest.mark.parametrize(
    ("threads", "bytes_a_thread", "ahead"), [(2, 1 << 20, 2), (16, 1 << 20, 8), (16, 1, 2)]
)
def test_the_default_prefetch_grows_with_the_threads_within_a_limit_on_memory(
    tmp_path, monkeypatch, threads, bytes_a_thread, ahead
):
    monkeypatch.setattr(loads, "_USUAL_LOAD_BYTES", 0)
    monkeypatch.setattr(prefetch, "LARGEST_BUFFER", 0)
    monkeypatch.setattr(prefetch, "_BYTES_A_THREAD", bytes_a_thread)
    calls, finish = Counter(), loads.Load.finish
    monkeypatch.setattr(loads.Load, "finish", lambda load: calls.update(["load"]) or finish(load))
    batches = iter(Loader(shards.dataset(tmp_path, [100]), 4, shuffle=True, threads=threads))
    next(batches)
    assert eventually(lambda: calls["load"] == 1 + ahead)
    time.sleep(0.05)
    assert calls["load"] == 1 + ahead


def test_samples_of_a_function_are_read_ahead_but_not_for_the_next_pass(tmp_path):
    x, asked = h5fast.open(shards.write(tmp_path, [40]))["x"], []
    x[...]
    data = h5fast.Dataset.from_function(lambda i: asked.append(i) or x.lazy[i], 40)
    batches = iter(Loader(data, 4, prefetch=3))
    assert shards.counted("jobs", lambda: next(batches)) == 4 and asked == list(range(16))
    assert len(list(batches)) == 9 and asked == list(range(40))
