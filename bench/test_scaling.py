"""More threads, more data, and the memory that a read takes."""

import statistics
import time

import numpy as np
import pytest
from memory import measured
from racing import warmed
from test_reading import BATCHES, first_call
from workloads import enlarged

import h5fast
from h5fast import _core

WHOLE = ["lzf", "climate", "tiny_chunks"]


@pytest.mark.parametrize("name", WHOLE)
def test_two_threads(workload, race, name):
    path = workload(name)
    rivals = {"h5fast, one thread": lambda: first_call(path, threads=1)}
    race(f"`{name}`, two threads", lambda: first_call(path, threads=2), rivals, 1.85, rounds=9)


def one_thread_reader(workload, name):
    if name in WHOLE:
        path = workload(name)
        return lambda: first_call(path, threads=1)
    field, draw, *_ = BATCHES[name]
    array, rng = h5fast.open(workload(name))[field], np.random.default_rng(0)
    batches = iter([draw(rng, len(array)) for _ in range(99)])
    read = array.read_many if name == "ecg" else array.read
    return lambda: read(next(batches), threads=1)


@pytest.mark.parametrize("name", [*WHOLE, *BATCHES])
def test_serial_share(workload, figure, name):
    """The share of a one-thread read that is spent outside tasks, and Amdahl's ceiling."""
    read, shares = one_thread_reader(workload, name), []
    workload(name).read_bytes()  # a cold file would bring in more threads
    for _ in range(5 if name in WHOLE else 25):
        before, start = _core.counters()["task_nanoseconds"], time.perf_counter_ns()
        result = read()
        elapsed = time.perf_counter_ns() - start
        shares.append(1 - (_core.counters()["task_nanoseconds"] - before) / elapsed)
        del result
    serial = statistics.median(shares)
    assert serial > 0, "tasks overlapped, so the reads were not on one thread"
    ceiling = 1 / (serial + (1 - serial) / 32)
    figure(f"`{name}`: serial share; ceiling on 32 cores", f"{serial:.2%}; {ceiling:.1f}×")


def beyond_result(path):
    script = """
        array = h5fast.open(sys.argv[1])["x"]
        found["expected"] = (array[...].nbytes + array._store.index().chunks.nbytes) / 2**20
    """
    found = measured(script, path)
    return found["mib"] - found["expected"]


@pytest.mark.parametrize("name", WHOLE)
def test_ten_times_the_data(workload, figure, name):
    small, large = workload(name), enlarged(workload.folder, name, 10)
    expected = first_call(small)
    assert all(np.array_equal(part, expected) for part in np.split(first_call(large), 10))
    del expected
    # Ten results are kept for the small file too, so that both fill as much fresh memory.
    ratios = [
        10
        * warmed(lambda: first_call(large))().seconds
        / warmed(lambda: [first_call(small) for _ in range(10)])().seconds
        for _ in range(3)
    ]
    figure(f"`{name}` × 10: time", f"{statistics.median(ratios):.1f}×", "at most 11×")
    memory = f"{beyond_result(small):.0f} MiB; {beyond_result(large):.0f} MiB"
    figure(
        f"`{name}`, and × 10: peak beyond result and index", memory, "at most 100 MiB; no growth"
    )
