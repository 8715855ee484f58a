"""How many requests a read makes, how large, and how many at once."""

import asyncio
import gc
import itertools
import os
import sys
import threading

import h5py
import numpy as np
import pytest
from h5py._objects import phil
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, counting
from remote_files import ROWS, write_rows, write_shards

import h5fast
from h5fast._storage.remote import blocks, loop, transport
from h5fast._storage.remote.merging import transfers

MANY = np.random.default_rng(0).integers(0, 256, (20_000, 1024), "u1")
# The kinds of chunk index, by the format and the limits that lead to each.
INDEXES = {
    "B-tree 1": ("earliest", None),
    "fixed array": ("latest", None),
    "extensible array": ("latest", (None, 1024)),
    "B-tree 2": ("latest", (None, None)),
}


@pytest.fixture(scope="module", params=INDEXES)
def many_chunks(request, tmp_path_factory):
    path, (libver, maxshape) = tmp_path_factory.mktemp("many") / "a.h5", INDEXES[request.param]
    with h5py.File(path, "w", libver=libver, userblock_size=512) as file:
        file.create_dataset("x", data=MANY, chunks=(1, 1024), maxshape=maxshape, fletcher32=True)
    return path


def size_of(requests):
    return sum(each["bytes"] for each in requests)


@pytest.fixture
def fetches_on_demand(monkeypatch):
    """Counts the reads for which nothing had been fetched ahead."""
    misses, read = [], blocks.Reader.read

    def noting(reader, start, size):
        misses.extend([start] * (not all(map(reader._find, blocks._numbers(start, start + size)))))
        return read(reader, start, size)

    monkeypatch.setattr(blocks.Reader, "read", noting)
    blocks._cache.clear()
    return misses


def test_a_walk_is_fetched_ahead(server, many_chunks, fetches_on_demand, monkeypatch):
    assert h5fast.explain(server.url(many_chunks), "x").native
    with_hints = len(fetches_on_demand)
    assert with_hints < 8
    blocks._cache.clear()
    monkeypatch.setattr("h5fast._hdf5.index_hints._children_of", lambda _: ([], 0, False))
    assert h5fast.explain(server.url(many_chunks), "x").native
    assert len(fetches_on_demand) > with_hints + 2


def test_hints_change_no_result(server, many_chunks, monkeypatch):
    def wild(node):
        return np.frombuffer(node[:64].ljust(64), "<u2").tolist(), 5000, True

    monkeypatch.setattr("h5fast._hdf5.index_hints._children_of", wild)
    assert_same(h5fast.read(server.url(many_chunks), "x"), MANY)


def test_a_small_read_does_not_walk(server, many_chunks):
    blocks._cache.clear()
    array = h5fast.open(server.url(many_chunks))["x"]
    with counting() as spent:
        assert_same(array[12_000:12_050], MANY[12_000:12_050])
    requests = server.requests()
    assert spent["chunks_decoded"] == 50
    assert len(requests) < 9
    assert size_of(requests) < 600_000
    # Many such reads pay for a walk.
    for row in range(0, 20_000, 1000):
        assert_same(array[row], MANY[row])
    assert array._store._walked


def test_ranges_are_merged_and_split(server, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["raw"] = MANY
        file.create_dataset("small", data=MANY, chunks=(4, 1024))
        file.create_dataset("one", data=MANY, chunks=MANY.shape, fletcher32=True)
    for name in ("raw", "small", "one"):
        array = h5fast.open(server.url(path))[name]
        array._store.index()
        server.set()
        assert_same(array[...], MANY)
        sizes = [each["bytes"] for each in server.requests()]
        assert max(sizes) <= transport.LARGEST_REQUEST
        assert len(sizes) <= 50
        assert sum(sizes) < 1.05 * MANY.nbytes


def test_scattered_rows_are_fetched_side_by_side(server, many_chunks):
    array, rows = h5fast.open(server.url(many_chunks))["x"], np.arange(0, 20_000, 100)
    array._store.index()
    server.set(delay=0.2)
    assert_same(array[rows], MANY[rows])
    requests = server.requests()
    assert size_of(requests) < 1.1 * MANY[rows].nbytes
    assert 16 < max(each["active"] for each in requests) <= 200


def test_verify_merges_its_reads(server, many_chunks):
    assert h5fast.verify(server.url(many_chunks)).chunks == 20_000
    assert len(server.requests()) < 600


def test_many_files_are_indexed_side_by_side_and_reopened_with_few_requests(server, tmp_path):
    write_shards(tmp_path / "data", 100)
    glob, index = server.url(tmp_path / "data" / "*.h5"), tmp_path / "index"
    server.set(delay=0.1)
    h5fast.build_index(glob, index)
    assert max(each["active"] for each in server.requests()) > 16
    server.set()
    os.utime(index, (0, 0))  # a young file is fetched anew for each opening
    for place in (index, server.url(index)):
        array = h5fast.open(glob, index=place)["x"]
        assert len(server.requests()) <= 8
        assert_same(array[...], ROWS)
        server.set()


def test_no_wait_under_the_lock_of_h5py(server, tmp_path, monkeypatch):
    with h5py.File(path := write_rows(tmp_path / "a.h5"), "a") as file:
        file.create_dataset("far/away", data=MANY[:1000], chunks=(1, 1024), compression="lzf")
    under_lock, wait = [], loop.wait

    def noting(future):
        under_lock.extend([] if future.is_done else [phil._is_owned()])
        return wait(future)

    monkeypatch.setattr(loop, "wait", noting)
    server.set(delay=0.05)
    for read in (h5fast.read, lambda url, name, key: h5fast.open(url)[name][key]):
        blocks._cache.clear()
        assert_same(read(server.url(path), "far/away", 900), MANY[900])
    assert len(under_lock) >= 6
    assert not any(under_lock)


def test_restarts_leave_no_file_open(server, many_chunks):
    blocks._cache.clear()
    server.set(delay=0.02)
    gc.collect()
    gc.disable()
    try:
        before = h5py.h5f.get_obj_count()
        assert_same(h5fast.read(server.url(many_chunks), "x", 15_000), MANY[15_000])
        assert h5py.h5f.get_obj_count() == before
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_interrupted_wait_does_not_block_event_loop():
    """The profiler raises at each point in turn where CPython runs signal handlers."""

    def raise_at_event(frame, event, argument):
        if event in ("call", "c_return") and next(events) == event_index:
            raise KeyboardInterrupt

    loop.run(asyncio.sleep(0))
    for event_index in itertools.count():
        events, work = itertools.count(), asyncio.sleep(0.002)
        try:
            sys.setprofile(raise_at_event)
            loop.run(work)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            is_running = threading.Event()
            event_loop = loop.network().loop
            event_loop.call_soon_threadsafe(event_loop.call_later, 0.005, is_running.set)
            assert is_running.wait(30), event_index
    assert event_index > 10


def test_a_collection_on_the_network_thread_does_not_deadlock(server, tmp_path):
    done = threading.Event()

    async def collect():
        gc.collect()
        done.set()

    path, was_enabled = write_rows(tmp_path / "a.h5"), gc.isenabled()
    gc.disable()
    try:
        cycle = [h5py.File(path)]
        cycle.append(cycle)
        del cycle
        with phil:
            loop.start(collect())
            assert done.wait(30)
        assert not gc.get_freeze_count()
    finally:
        if was_enabled:
            gc.enable()
    gc.collect()
    h5py.File(path, "w").close()  # the garbage is not lost


@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 60))),
    st.integers(0, 9),
    st.integers(1, 50),
)
def test_transfers_cover_each_range_once(ranges, gap, largest):
    wanted = [(start, start + size, tag) for tag, (start, size) in enumerate(ranges)]
    covered = [[] for _ in wanted]
    for first, end, pieces in transfers(wanted, gap, largest):
        assert 0 < end - first <= largest
        assert (first, end) == (pieces[0][0], max(stop for _, stop, _ in pieces))
        for start, stop, tag in pieces:
            covered[tag] += range(start, stop)
    assert covered == [list(range(start, stop)) for start, stop, _ in wanted]
