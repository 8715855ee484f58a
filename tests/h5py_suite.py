"""Runs h5py's own tests with and without `accelerate`, and fails if one passes only without.

    python tests/h5py_suite.py

Those tests read little, and mostly from files that are open for writing. So a third run takes
every read to gain, and flushes and indexes such a file anew for each. This file is also the pytest
plugin that sets up each run.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODES = ("plain", "accelerated", "forced")
passed = []


def pytest_addoption(parser):
    parser.addoption("--mode", choices=MODES)


def pytest_configure(config):
    import h5fast

    if config.getoption("--mode") != "plain":
        h5fast.accelerate()
    if config.getoption("--mode") == "forced":
        force()


def force():
    import h5py
    from h5py import h5f, h5i

    from h5fast import _core
    from h5fast._accelerate import gauge, indexes, patch
    from h5fast._hdf5 import describe

    def afresh(read):
        @functools.wraps(read)
        def flushed(dataset, *arguments, **options):
            if dataset.id.valid and (file := h5i.get_file_id(dataset.id)).get_intent():
                if file.get_intent() == h5f.ACC_RDWR:
                    h5f.flush(file)
                dataset._cache_props.pop(patch._GAUGE, None)
                gauge.remembered.clear()
                indexes.forget_all()
                _core.clear_cache()
            return read(dataset, *arguments, **options)

        return flushed

    gauge.thresholds = gauge.Thresholds(0, 0, 0)
    indexes.may_change = describe.may_change = lambda file: file.get_intent() > h5f.ACC_RDWR
    indexes.note_opening = lambda *_: None
    h5py.Dataset.__getitem__ = afresh(h5py.Dataset.__getitem__)
    h5py.Dataset.read_direct = afresh(h5py.Dataset.read_direct)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed.append(report.nodeid)


def pytest_sessionfinish():
    from h5fast import _core

    Path("result.json").write_text(json.dumps([passed, _core.counters()["jobs"]]))


def run(mode):
    """The tests that passed, the number of native reads, and what pytest printed."""
    command = ["pytest", "-q", "-p", "h5py_suite", f"--mode={mode}", "--pyargs", "h5py"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)},
            capture_output=True,
            text=True,
        )
        if not (result := Path(folder, "result.json")).exists():
            sys.exit(f"The {mode} run did not finish:\n{done.stdout}{done.stderr}")
        names, jobs = json.loads(result.read_text())
    print(f"{mode}: {len(names)} tests passed, with {jobs} native reads", flush=True)
    return set(names), jobs, done.stdout


def main():
    expected = run("plain")[0]
    for mode in MODES[1:]:
        names, jobs, printed = run(mode)
        if lost := sorted(expected - names):
            sys.exit("\n".join([printed, "These pass only without accelerate():", *lost]))
    if len(expected) < 500 or jobs < 200:
        sys.exit("Too little was tested.")


if __name__ == "__main__":
    main()
