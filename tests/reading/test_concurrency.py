"""Threads, forks, spawned processes, and how many threads a read takes."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import assert_same, run_python, write

import h5fast
from h5fast._base import system

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
VALUES = np.arange(2000 * 300, dtype="i4").reshape(2000, 300)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("concurrency") / "a.h5"
    write(path, VALUES, "packed", chunks=(7, 300), compression="gzip", shuffle=True)
    write(path, VALUES, "plain")
    return write(path, VALUES, "by_h5py", chunks=(100, 300), scaleoffset=0)


def check_random_reads(file, seed):
    rng = np.random.default_rng(seed)
    for name in file:
        for key in (..., int(rng.integers(2000)), rng.integers(2000, size=100)):
            assert_same(file[name][key], VALUES[key])
    return True


def test_threads_share_handles(path):
    file = h5fast.open(path)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check_random_reads, [file] * 32, range(32)))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_processes_get_handles_by_pickle(path, method):
    file = h5fast.open(path)
    check_random_reads(file, 0)
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert all(pool.starmap_async(check_random_reads, [(file, i) for i in range(4)]).get(60))


def test_a_fork_while_other_threads_read(path):
    file, stop = h5fast.open(path), threading.Event()

    def keep_reading():
        while not stop.is_set():
            check_random_reads(h5fast.open(path), 0)

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for seed in range(15):
                check_random_reads(file, seed)
                child = multiprocessing.get_context("fork").Process(
                    target=check_random_reads, args=(file, seed), daemon=True
                )
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop.set()
    for reader in readers:
        reader.result()


@pytest.mark.linux("/proc/self/task")
def test_slow_storage_gets_more_threads_for_a_while_and_a_small_read_none(path):
    script = """
        import os, sys, time, h5fast
        h5fast.set_threads(2)
        count = lambda: len(os.listdir("/proc/self/task"))
        array, start = h5fast.open(sys.argv[1])["packed"], count()
        array[3]
        print(count() - start)
        h5fast._core.inject_faults(delay_us=2000)
        assert array.read(slice(0, None, 7), threads=2)[-1, 0] == 1995 * 300
        print(count() - start > 8)
        deadline = time.monotonic() + 60
        while count() - start > 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        print(count() - start)
    """
    assert run_python(script, path).split() == ["0", "True", "2"]


@pytest.fixture
def machine(monkeypatch):
    """Sixteen cores, and no launcher."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "LOCAL_", "WORLD_", "H5FAST_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    files = {"/proc/self/cgroup": "0::/job/step"}
    monkeypatch.setattr(system, "_read", lambda path: files.get(str(path), ""))
    yield files
    h5fast.set_threads(None)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 16),
        ({"H5FAST_THREADS": "3"}, 3),
        ({"LOCAL_WORLD_SIZE": "4"}, 4),
        ({"LOCAL_WORLD_SIZE": "32"}, 1),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, 8),
        ({"LOCAL_RANK": "-1", "WORLD_SIZE": "-1"}, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),8", "SLURM_NODEID": "3"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "64"}, 16),
    ],
)
def test_default_threads(machine, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert h5fast.get_threads() == expected


def test_a_quota_limits_the_threads(machine):
    machine["/sys/fs/cgroup/job/step/cpu.max"] = "max 100000"
    machine["/sys/fs/cgroup/job/cpu.max"] = "250000 100000"
    assert h5fast.get_threads() == 3
    machine["/proc/self/cgroup"] = "3:cpu,cpuacct:/"
    machine["/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us"] = "200000"
    machine["/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us"] = "100000"
    assert h5fast.get_threads() == 2


def test_set_threads(machine, monkeypatch):
    h5fast.set_threads(5)
    assert h5fast.get_threads() == 5
    with pytest.raises(ValueError, match="from 1"):
        h5fast.set_threads(0)
    h5fast.set_threads(None)
    monkeypatch.setenv("H5FAST_THREADS", "many")
    with pytest.raises(ValueError, match="H5FAST_THREADS"):
        h5fast.get_threads()
