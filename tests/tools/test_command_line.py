import errno
import json
import os
import subprocess
import sys
import tempfile
from unittest import mock

import h5py
import numpy as np
import pytest
from oracle import counting, run_python, write

import h5fast
from h5fast.cli import main
from h5fast.cli._values import selection

DATA = np.arange(400 * 256, dtype="i4").reshape(400, 256)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command beside `a.h5`, and gives its code and both its outputs."""
    monkeypatch.chdir(tmp_path)
    write("a.h5", DATA, chunks=(100, 8), compression="gzip")

    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [
        ("explain a.h5 x --select 0:64,:", "chunks", [100, 8]),
        ("explain a.h5", "errors", {}),
        ("verify a.h5 --against-h5py", "chunks", 128),
        ("index a.h5 a.h5 -o a.index", "shapes", {"/x": [800, 256]}),
        ("repack a.h5 b.h5 --chunks 4,256 --compression lz4 --force", "datasets", 1),
        ("bench a.h5 --threads 1", "equal", True),
    ],
)
def test_each_command_reports_as_text_and_as_json(run, command, key, value):
    code, out, err = run(*command.split())
    assert (code, err) == (0, "") and out.strip()
    code, out, err = run(*command.split(), "--json")
    assert (code, json.loads(out)[key], err) == (0, value, "")
    assert "Exit codes" in run(command.split()[0], "--help")[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "COMMAND"),
        ("verify nothing.h5", "nothing.h5"),
        ("verify .", "folder"),
        ("verify a.h5 --threads 0", "threads"),
        ("explain a.h5 y", "no object '/y'"),
        ("explain a.h5 x --select 400", "out of range"),
        ("explain a.h5 --select 1,2,3", "fits no dataset"),
        ("explain a.h5 x --select open('made','w')", "cannot read"),
        ("repack a.h5 a.h5 --force", "is a source"),
        ("repack a.h5 b.h5 --chunks 1x2", "1,256"),
        ("repack a.h5 no/b.h5", "No such folder"),
        ("index a.h5 -o a.h5", "index"),
    ],
)
def test_wrong_use_exits_with_2(run, command, cause):
    code, out, err = run(*command.split())
    assert (code, out) == (2, "") and cause in err
    assert os.listdir() == ["a.h5"]


def test_a_fault_exits_with_1(run, edge_files):
    path = edge_files / "damaged" / "deflate_cut.h5"
    code, out, _ = run("verify", "a.h5", path)
    assert code == 1 and "/x, rows 1:2" in out and "1 fault in 2 files" in out
    assert run("repack", path, "b.h5")[0] == run("bench", path)[0] == 1


@pytest.mark.linux("a limit on the address space")
def test_a_real_lack_of_memory_exits_with_3(run):
    with h5py.File("large.h5", "w") as file:
        file.create_dataset("x", (2**30,), "i1", chunks=(2**10,))[0] = 1
    script = """
        import resource, h5fast.cli
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
        print(h5fast.cli.main("repack large.h5 b.h5 --chunks 1000000000 --threads 1".split()))
    """
    assert run_python(script) == "3"
    assert sorted(os.listdir()) == ["a.h5", "large.h5"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "not enough memory"),
        (OSError("HDF5 cannot read its values: memory allocation failed"), "not enough memory"),
        (OSError(errno.EMFILE, "Too many open files"), "Too many open files"),
        (AssertionError("a slip of ours"), "Traceback"),
    ],
)
def test_what_is_not_the_fault_of_the_data_exits_with_3(run, monkeypatch, error, cause):
    # HDF5's words count only while memory is really short.
    monkeypatch.setattr(h5fast._core, "has_room_for_thread", lambda: False)
    monkeypatch.setattr(h5fast, "verify", mock.Mock(side_effect=error))
    code, out, err = run("verify", "a.h5", "--json")
    assert code == 3 and cause in err and json.loads(out)["error"] in err


def test_selections_are_parsed():
    assert selection("0:64,:") == np.s_[0:64, :]
    assert selection(" [3, -1], ..., ::-2, 1_000, ") == np.s_[[3, -1], ..., ::-2, 1000]


def test_names_cannot_drive_the_terminal(run):
    name = "\x1b]0;title\x07\x9b2J\n\u202e"
    with h5py.File(write("b\x1b[2J.h5", DATA, name, compression="lzf"), "a") as file:
        file["link"] = h5py.SoftLink(name + "gone")
        file[b"not utf-8 \xff"] = np.zeros(3, [(name, "i4")])
    for command in "explain", "verify", "bench", "index -o i", "explain --json":
        code, out, _ = run(*command.split(), "b\x1b[2J.h5")
        assert code == 0 and "title" in out and out.replace("\n", "").isprintable()
    assert run("explain", "a.h5", name)[2].strip().isprintable()


def test_a_bar_is_drawn_on_a_terminal(run):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "h5fast", "verify", "a.h5"]
    done = subprocess.run(command, stderr=theirs, stdout=subprocess.PIPE, check=True)
    with open(ours, "rb", closefd=False) as terminal:
        assert b"verifying [" in terminal.readline() and b"No faults" in done.stdout
    os.close(ours), os.close(theirs)


def test_bench_writes_and_removes_a_sample(run, tmp_path, monkeypatch):
    monkeypatch.setattr("h5fast.tools._compare._SAMPLE_SHAPE", (2, 512, 1024))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with counting() as spent:
        code, out, _ = run("bench")
    assert code == 0 and "x as fast. The results are equal." in out
    assert (spent["chunks_decoded"], spent["cache_hits"]) == (4 * 4, 0)
    assert os.listdir() == ["a.h5"]


def test_bench_reads_only_the_start_of_the_largest_dataset(run, monkeypatch):
    monkeypatch.setattr("h5fast.tools._compare.MOST_BYTES", 150_000)
    report = h5fast.tools.compare_speed(write("a.h5", DATA[:5], "small"))
    assert (report.name, report.bytes_read, report.equal) == ("/x", 100 * 1024, True)


def test_bench_fails_if_the_results_differ(run, monkeypatch):
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *_: DATA + 1)
    code, out, _ = run("bench", "a.h5")
    assert code == 1 and "DIFFER" in out
