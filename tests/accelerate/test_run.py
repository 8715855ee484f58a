"""`h5fast run`."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from oracle import write

COMMAND = [sys.executable, "-m", "h5fast", "run"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.h5", np.ones((64, 2**14), "f4"), chunks=(4, 2**14), compression="gzip")


def run(script, *arguments, command=COMMAND, **environment):
    Path("program.py").write_text(textwrap.dedent(script))
    return subprocess.run(
        [*command, *(arguments or ["program.py"])],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )


@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_the_program_runs_as_under_python(start):
    script = """
        import sys
        print(__name__, __file__, sys.argv, sys.path, "numpy" in sys.modules)
        raise ValueError("its own")
    """
    arguments = *start, "--help", "-m", "a b", "--", ""
    theirs, ours = run(script, *arguments, command=[sys.executable]), run(script, *arguments)
    assert (ours.returncode, ours.stdout) == (1, theirs.stdout)
    assert ours.stderr == theirs.stderr + "h5fast run: the program read no dataset through h5py.\n"


@pytest.mark.parametrize("imports", ["h5py", "h5fast, h5py"])
def test_the_report(imports):
    write("a.h5", np.ones(2**20, "u1"), "raw")
    write("a.h5", np.ones(2**21, "i4"), "packed", scaleoffset=0)
    write("a.h5", np.ones(4, "u1, u1"), "pairs")
    done = run(
        f"""
        import {imports}, numpy
        f = h5py.File("a.h5")
        print(f["x"][:].sum() + numpy.asarray(f["x"]).sum())
        f["raw"][:], f["packed"][:], f["pairs"]["f0"], f["pairs"][0]
        raise SystemExit(7)
        """
    )
    assert (done.returncode, float(done.stdout)) == (7, 2**21)
    assert done.stderr.splitlines() == [
        "h5fast run: the program read 17 MiB in 6 reads.",
        "  Read natively: 8 MiB in 2 reads",
        "  Left to h5py: 9 MiB in 4 reads",
        "    8 MiB in 1 read: h5fast has no decoder for filter 6 (scaleoffset)",
        "    1 MiB in 1 read: not compressed, so there is nothing to gain",
        "    6 B in 2 reads: too small to gain",
    ]


def test_workers_count_however_they_start_and_end():
    done = run(
        """
        import multiprocessing, os, signal
        import h5py

        def read():
            assert h5py.File("a.h5")["x"][:].all()

        def read_and_die():
            read()
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            read()
            for method in ("fork", "spawn", "forkserver"):
                worker = multiprocessing.get_context(method).Process(target=read_and_die)
                worker.start()
                worker.join()
                assert worker.exitcode == -signal.SIGKILL
        """
    )
    assert done.returncode == 0, done.stderr
    assert "4 processes read 16 MiB in 4 reads.\n  Read natively: 16 MiB in 4 reads" in done.stderr


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWNER = 'user'")
    done = run(
        "import sitecustomize; print(sitecustomize.OWNER)", PYTHONPATH=str(tmp_path / "site")
    )
    assert done.stdout == "user\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program_and_the_report_follows(number):
    script = """
import signal, time, h5py
signal.signal(signal.SIGINT, signal.SIG_DFL)
h5py.File("a.h5")["x"][:]
print(flush=True)
time.sleep(100)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "-c", script], start_new_session=True, **pipes) as command:
        command.stdout.readline()
        command.send_signal(number)
        assert b"Read natively: 4 MiB" in command.communicate(timeout=60)[1]
    assert command.returncode == 128 + number


def test_wrong_use():
    missing = run("", "nothing.py")
    assert missing.returncode == 2 and "can't open file" in missing.stderr
    bare = subprocess.run(COMMAND, capture_output=True, text=True)
    assert bare.returncode == 2 and "SCRIPT | -m MODULE" in bare.stderr


def test_naming_python_is_explained():
    done = run("print('ran')", "python", "program.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert "leave out 'python'" in done.stderr
