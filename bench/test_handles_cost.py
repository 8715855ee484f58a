"""Look-ups, attributes and small reads through `h5fast.open`, against `h5py.File`."""

import random
import time
from functools import partial

import everyday
import h5py
import numpy as np
import pytest
from memory import measured
from racing import Race, Timed, uncached
from workloads import made

import h5fast

SIBLINGS = (10_000, 100_000)
TARGETS = {"strings by row": 1, "ragged by row": 1, "strings whole": 3, "ragged whole": 3}


def same(ours, theirs):
    if isinstance(theirs, list | tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    return bool(np.array_equal(ours, theirs))


@pytest.mark.parametrize("name", everyday.WITH_A_FILE)
def test_an_everyday_job(workload, race, name):
    file, job = everyday.WITH_A_FILE[name]
    run = partial(everyday.with_a_file, everyday.ensure(workload.folder / "everyday") / file, job)
    rivals = {"h5py": partial(run, h5py.File)}
    ours = uncached(partial(run, h5fast.open))
    race(f"`open`: {name}", ours, rivals, TARGETS.get(name, 0.8), same)


def siblings(folder, count):
    def write(path):
        with h5py.File(path, "w") as f:
            for i in range(count):
                f[f"r{i:06}"] = np.arange(i, i + 16)

    return made(folder / f"siblings-{count}.h5", write)


def look_ups(path, names, opener):
    with opener(path) as f:
        start = time.perf_counter()
        shapes = [f[name].shape for name in names]
        return Timed(time.perf_counter() - start, shapes)


def test_a_look_up_among_more_siblings(workload, race, figure):
    seconds = []
    for count in SIBLINGS:
        names = [f"r{i:06}" for i in random.Random(0).sample(range(count), 2000)]
        run = partial(look_ups, siblings(workload.folder, count), names)
        title = f"2,000 look-ups among {count:,} siblings"
        rivals = {"h5py": partial(run, h5py.File)}
        seconds.append(race(title, partial(run, h5fast.open), rivals, 0.8).seconds)
    ours, theirs = ((seconds[1][who] - seconds[0][who]) / 2000e-6 for who in ("h5fast", "h5py"))
    figure("What ten times the siblings add to a look-up", f"{ours:.1f} µs", f"h5py's {theirs:.1f}")


def test_memory_after_reading_every_sibling(workload, record):
    script = """
        file = __import__(sys.argv[2]).File(sys.argv[1])
        for name in file:
            file[name][...]
    """
    path = siblings(workload.folder, SIBLINGS[1])
    peaks = {module: measured(script, path, module)["mib"] for module in ("h5fast", "h5py")}
    record(Race("Memory, not time: reading 100,000 datasets", seconds=peaks, unit="MiB"))
