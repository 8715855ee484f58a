"""The cache that a process shares with its children."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from oracle import assert_same, counting, write

import h5fast
from h5fast import _core

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

VALUES = np.arange(4096 * 64, dtype="i4").reshape(4096, 64)
CHUNKS = 256
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _cache_for_one_array():
    h5fast.set_cache(VALUES.nbytes * 3 // 2)
    yield
    h5fast.set_cache(None)


@pytest.fixture(params=["lzf", None], ids=["compressed", "raw"])
def arrays(tmp_path, request):
    """By the factor that their values have."""
    options = {"chunks": (16, 64), "compression": request.param}
    return {
        k: h5fast.open(write(tmp_path / f"{k}.h5", k * VALUES, **options))["x"] for k in (1, 2, 3)
    }


def misses(arrays, factor, chunks=range(CHUNKS)):
    with counting() as spent:
        for chunk in chunks:
            rows = slice(16 * chunk, 16 * chunk + 16)
            assert_same(arrays[factor][rows], factor * VALUES[rows])
    return len(chunks) - spent["cache_hits"]


@contextlib.contextmanager
def worker(arrays):
    """Gives a forked process, and a function that has it call `misses`."""
    ours, theirs = FORK.Pipe()

    def serve():
        while True:
            theirs.send(misses(arrays, *theirs.recv()))

    def ask(*arguments):
        ours.send(arguments)
        assert ours.poll(60)
        return ours.recv()

    with forked(serve) as process:
        theirs.close()
        yield process, ask


@contextlib.contextmanager
def forked(target):
    process = FORK.Process(target=target)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def test_a_chunk_that_one_process_read_serves_all(arrays):
    with worker(arrays) as (_, first), worker(arrays) as (_, second):
        assert misses(arrays, 1, range(100)) == 100
        assert first(1, range(200)) == 100
        assert second(1) == CHUNKS - 200
        assert misses(arrays, 1) == first(1) == 0
    with worker(arrays) as (_, later):
        assert later(1) == 0


def test_workers_that_move_on_get_it_back_while_the_parent_sleeps(arrays):
    with worker(arrays) as (_, first), worker(arrays) as (_, second):
        first(1)
        assert [ask(2) for ask in (first, second, first, second)][-1] == 0
    assert misses(arrays, 2) == 0


def test_a_new_limit_is_this_process_s_own(arrays):
    with worker(arrays) as (_, ask):
        ask(1)
        h5fast.set_cache(2**30)
        assert (misses(arrays, 1), ask(1)) == (CHUNKS, 0)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_is_cut_off_inside_a_read_blocks_nobody(arrays, sent):
    begun = FORK.Event()

    def read_slowly():
        arrays[1][0]
        _core.inject_faults(delay_us=10**8)
        begun.set()
        arrays[1][16]

    with forked(read_slowly) as process:
        assert begun.wait(60)
        time.sleep(0.1)
        os.kill(process.pid, sent)
        misses(arrays, 1)
        assert misses(arrays, 1) <= 1
        for _ in range(3):
            misses(arrays, 2)
    # Once it is dead, what it held is taken over.
    assert [misses(arrays, 2) for _ in range(4)][-1] == 0


def test_workers_that_are_killed_at_any_instant_corrupt_nothing(arrays):
    h5fast.set_cache(VALUES.nbytes // 8)

    def churn():
        rng = np.random.default_rng(os.getpid())
        while True:
            factor, start = rng.integers(1, 4), rng.integers(CHUNKS - 20)
            misses(arrays, int(factor), [*range(start, start + 20)] * 4)

    with forked(churn) as survivor:
        for step in range(20):
            with forked(churn) as victim:
                misses(arrays, step % 3 + 1, [*range(step, step + 20)] * 8)
                assert victim.is_alive()
        assert survivor.is_alive()
    assert [misses(arrays, 1, range(20)) for _ in range(8)][-1] == 0


def test_set_cache_in_forked_child(arrays):
    misses(arrays, 1)

    def resize_and_read():
        h5fast.set_cache(2**24)
        assert misses(arrays, 1) == CHUNKS

    with forked(resize_and_read) as process:
        process.join(60)
        assert process.exitcode == 0
    assert misses(arrays, 1) == 0


SPAWNING_SCRIPT = """
import multiprocessing, sys, time
import h5py, h5fast

def read(path):
    time.time_ns = lambda: 2**62  # the file is older than the mtime granularity
    h5fast.open(path)["x"][:64]
    is_accelerated = h5py.Dataset.__getitem__.__code__.co_filename.endswith("patch.py")
    chunk_count = h5fast._core.counters()["chunks_decoded"]
    print(chunk_count, h5fast.get_cache(), h5fast.get_threads(), is_accelerated, flush=True)

def run_child(method, target, *arguments):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    process.join()

if __name__ == "__main__":
    h5fast.set_cache(1 << 24)
    h5fast.set_threads(5)
    h5fast.accelerate()
    run_child("forkserver", read, sys.argv[1])
    run_child("forkserver", run_child, "spawn", read, sys.argv[1])
"""


@pytest.mark.linux("memfd_create")
def test_spawned_descendants_inherit_settings_and_share_cache(tmp_path):
    path = write(tmp_path / "a.h5", VALUES, chunks=(16, 64), compression="lzf")
    (tmp_path / "script.py").write_text(SPAWNING_SCRIPT)
    output = subprocess.check_output([sys.executable, tmp_path / "script.py", path], text=True)
    assert output.splitlines() == [f"{chunk_count} {1 << 24} 5 True" for chunk_count in (4, 0)]
