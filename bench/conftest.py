import gc
import importlib.util
import multiprocessing
import os
import time
from pathlib import Path

import pytest
import workloads
from racing import Lap, Race, Results, same_arrays, timed, warmed

import h5fast
from h5fast import _core

FOLDER = Path(os.environ.get("H5FAST_BENCH_DIR", Path(__file__).parents[1] / ".bench"))
RESULTS = Results()

# The baselines get the fastest start method: under forkserver, each DataLoader imports torch again.
multiprocessing.set_start_method("fork")


def pytest_addoption(parser):
    # A name for each run, so that a partial one cannot replace a whole one.
    usual = FOLDER / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    parser.addoption(
        "--results", metavar="FILE", type=Path, default=usual, help="the JSON, beside its chart"
    )
    parser.addoption("--no-peers", action="store_true", help="race against h5py alone")


def pytest_collection_finish():
    """Each timing starts with a collection, which would walk all of torch, pandas and the rest."""
    gc.collect()
    gc.freeze()


class Workloads:
    folder = FOLDER

    def __call__(self, name):
        return self.settle(workloads.ensure(self.folder, name))

    @staticmethod
    def settle(path):
        """h5fast keeps no index of a file that is younger than two seconds."""
        time.sleep(max(0, path.stat().st_ctime + 2.1 - time.time()))
        return path


@pytest.fixture(scope="session")
def workload():
    Workloads.folder.mkdir(parents=True, exist_ok=True)
    return Workloads()


@pytest.fixture
def results(request):
    """Saved after each test, so that a crash keeps those before it."""
    yield RESULTS
    path = request.config.getoption("--results")
    path.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.save(path)


@pytest.fixture
def record(results, request):
    """Files a race under its module's name."""

    def add(race):
        race.subject = request.path.stem.removeprefix("test_").replace("_", " ").capitalize()
        results.races.append(race)
        return race

    return add


@pytest.fixture
def race(benchmark, record):
    """A rival that returns None, as a bare decoder does, is timed but not checked."""

    def run(title, ours, rivals, target=None, check=same_arrays, rounds=5, **options):
        result = Race(title, target, **options)
        lap = Lap(result, ours, rivals, check)
        if benchmark.stats is None and not benchmark.disabled:
            benchmark.pedantic(lap.run_ours, setup=lap.run_rivals, rounds=rounds)
        else:  # pytest-benchmark takes one race a test
            for _ in range(rounds):
                lap.run_rivals()
                lap.run_ours()
        lap.finish()
        benchmark.extra_info[title] = result.seconds
        return record(result)

    return run


@pytest.fixture
def race_accelerated(race):
    """The same code with `accelerate` and without. Each run starts with no index or chunk kept."""

    def run(title, job, target, warm=True, **options):
        def accelerated():
            _core.clear_cache()
            with h5fast.accelerate():
                return timed(job)

        ours, theirs = (warmed(each) if warm else each for each in (accelerated, job))
        race(f"`accelerate`: {title}", ours, {"h5py": theirs}, target, **options)

    return run


@pytest.fixture
def figure(results):
    return lambda title, value, target="": results.figures.append([title, value, target])


def pytest_unconfigure(config):
    """This hook comes after pytest's own last line."""
    if not (RESULTS.races or RESULTS.figures):
        return
    path = config.getoption("--results")
    print(f"\n{RESULTS.tables()}\n\nResults: {path}", end="", flush=True)
    if RESULTS.races and importlib.util.find_spec("matplotlib"):
        from chart import draw

        draw(RESULTS.races, path.with_suffix(".png"))
        print(f"; chart: {path.with_suffix('.png')}", end="")
    print()
