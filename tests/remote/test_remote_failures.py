"""Servers that fail, refuse, stall or change their files."""

import os
import select
import signal
import subprocess
import sys
import textwrap
import time

import h5py
import numpy as np
import pytest
from object_server import FAULTS
from oracle import assert_same, run_python, through_pickle
from remote_files import ROWS, write_rows, write_shards

import h5fast
from h5fast._storage.remote import blocks


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.h5")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_through_a_tenth_of_failures(server, hurried, tmp_path, workers):
    write_shards(tmp_path, 20)
    h5fast.set_cache(0)
    try:
        glob = server.url(tmp_path / "*.h5")
        file = h5fast.open(glob)
        server.set(faults=FAULTS, share=0.1)
        dataset = h5fast.Dataset(file, ["x", "raw", "text"])
        batches = list(h5fast.Loader(dataset, 20, shuffle=True, workers=workers, errors="skip"))
    finally:
        h5fast.set_cache(None)
    rows = np.concatenate([batch["x"] for batch in batches])
    assert_same(np.unique(rows, axis=0), np.unique(ROWS, axis=0))
    assert_same(np.concatenate([batch["raw"] for batch in batches]), rows)
    texts = [text for batch in batches for text in batch["text"]]
    assert texts == [f"row {row[0]}".encode() for row in rows]
    assert {each["fault"] for each in server.requests()} == {None, *FAULTS}


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("throttle", "429 Too Many Requests"),
        ("error", "503 Service Unavailable"),
        ("reset", "reset|disconnected"),
        ("cut", "payload is not completed"),
        ("stall", "was silent"),
        ("stall in the body", "was silent"),
    ],
)
def test_a_lasting_failure_is_named(server, hurried, monkeypatch, path, fault, named):
    array = h5fast.open(url := server.url(path))["raw"]
    monkeypatch.setenv("H5FAST_STALL_SECONDS", "0.02" if "stall" in fault else "30")
    server.set(faults=[fault])
    with pytest.raises(OSError, match=rf"Gave up after 10 tries.*({named}).*{url}") as caught:
        array[...]
    assert not isinstance(caught.value, h5fast.CorruptDataError | h5fast.FileChangedError)
    server.set()
    monkeypatch.delenv("H5FAST_STALL_SECONDS")
    assert_same(array[...], ROWS)


def test_an_outage_is_no_fault_of_the_file(server, hurried, tmp_path):
    """Nothing is skipped, reported as damage, taken for absent, or left to h5py for it."""
    source = write_rows(tmp_path / "source.h5")
    with h5py.File(path := write_rows(tmp_path / "a.h5"), "a") as file:
        layout = h5py.VirtualLayout(ROWS.shape, "f8")  # HDF5 converts it, and so opens the source
        layout[:] = h5py.VirtualSource(source.name, "x", ROWS.shape)
        file.create_virtual_dataset("virtual", layout)
        file["link"] = h5py.ExternalLink(source.name, "x")
    file = h5fast.open(url := server.url(path))
    dataset, virtual = h5fast.Dataset(url, "x"), file["virtual"]
    virtual._store.reason()
    reads = [
        lambda: list(h5fast.Loader(dataset, 50, errors="skip")),
        lambda: h5fast.verify(url),
        lambda: file.get("text"),
        lambda: file.get("link"),
        lambda: virtual[...],
    ]
    server.set(faults=["error"])
    file.close()
    for read in reads:
        blocks._cache.clear()
        with pytest.raises(OSError, match="503"):
            read()
    server.set()
    assert_same(virtual[...], ROWS.astype("f8"))
    assert_same(file["link"][...], ROWS)
    assert file["text"]._store.reason() is None


def test_missing_and_refused(server, path):
    missing = server.url(path.with_name("missing.h5"))
    for read in (h5fast.open, h5fast.verify, h5fast.Frame, lambda url: h5fast.read(url, "x")):
        with pytest.raises(FileNotFoundError, match=r"missing\.h5"):
            read(missing)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        h5fast.open(server.url(path.with_name("*.nc")))
    array = h5fast.open(server.url(path))["x"]
    server.set(needs="a password")
    for read in (lambda: h5fast.open(server.url(path)), lambda: array[...]):
        with pytest.raises(PermissionError, match="403"):
            read()
    assert len(server.requests()) < 5


def test_a_web_page(server, path):
    with pytest.raises(OSError, match="answers with a web page"):
        h5fast.open(server.url(path.parent))


def test_nobody_listens(hurried):
    import socket

    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"4 tries.*Cannot connect"):
            h5fast.open(f"http://127.0.0.1:{silent.getsockname()[1]}/a.h5")


def test_a_server_that_ignores_ranges(server, path):
    array = h5fast.open(server.url(path))["x"]
    server.set(ignores_range=True)
    for read in (lambda: h5fast.open(server.url(path)), lambda: array[200]):
        with pytest.raises(OSError, match="ignores requests for a range"):
            read()
        assert len(server.requests()) == 1


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("change", ["same size", "shorter", "removed"])
def test_a_replaced_object(server, path, tmp_path, validator, change):
    server.set(validators=[validator])
    os.utime(path, (0, time.time() - 100))
    file = h5fast.open(url := server.url(path), index=tmp_path / "index")
    handles = [file["raw"], through_pickle(file["x"]), h5fast.open(url)["text"]]
    if change == "removed":
        path.unlink()
    else:
        with h5py.File(path, "r+") as writable:
            writable["raw"][...] = 0
        if change == "shorter":
            write_rows(path, ROWS[:8])
        os.utime(path, (0, time.time() - 10))
    for array in handles:
        with pytest.raises(h5fast.FileChangedError, match=url):
            array[300:]
    if change == "same size":
        assert not h5fast.read(url, "raw").any()
        with pytest.raises(h5fast.FileChangedError):
            h5fast.open(url, index=tmp_path / "index")["x"]


@pytest.mark.parametrize(
    ("validators", "age"), [([], 9), (["Last-Modified"], 9), (["ETag", "Last-Modified"], -1000)]
)
def test_a_new_read_sees_a_change_that_kept_the_version(
    server, tmp_path, monkeypatch, validators, age
):
    monkeypatch.setenv("H5FAST_ASSUME_IMMUTABLE", "0" if validators else "1")
    server.set(validators=validators)
    path, when = tmp_path / "a.h5", time.time() - age
    for rows in (range(400), range(399, -1, -1)):  # the chunks then lie in another order
        with h5py.File(path, "w", rdcc_nbytes=0) as file:
            file.create_dataset("x", ROWS.shape, "i4", chunks=(50, 500), fletcher32=True)
            for row in rows:
                file["x"][row] = ROWS[row] + rows[0]
        os.utime(path, (when, when))
        for _ in range(3):
            assert_same(h5fast.read(server.url(path), "x", np.s_[:60]), ROWS[:60] + rows[0])


def test_a_handle_does_not_move_on_to_a_newer_file(server, path):
    file = h5fast.open(server.url(path))
    write_rows(path, ROWS[1:])
    with pytest.raises(h5fast.FileChangedError):
        h5fast.Dataset(file, "x")


def test_a_new_handle_follows_a_link_anew(server, path, tmp_path):
    with h5py.File(holder := tmp_path / "holder.h5", "w") as file:
        file["link"] = h5py.ExternalLink(path.name, "raw")
    os.utime(holder, (0, 0))
    old = h5fast.open(server.url(holder))["link"]
    write_rows(path, ROWS[1:])
    assert_same(h5fast.open(server.url(holder))["link"][...], ROWS[1:])
    with pytest.raises(h5fast.FileChangedError):
        old[...]


INTERRUPTED = """
    import sys, h5fast, h5py
    from h5fast._storage.remote import blocks
    root, how = sys.argv[1:]
    file = h5fast.open(root + "/part-8.h5")
    array, frame = file["raw"], h5fast.Frame(root + "/a.parquet") if how == "parquet" else None
    shards = [f"{root}/part-{n}.h5" for n in range(8, 12)]
    joined = h5fast.open(shards)
    loader = h5fast.Loader(h5fast.Dataset(shards, "raw"), 10)
    read = {
        "chunks": lambda: array[...],
        "metadata": lambda: list(file["x"].attrs),
        "files": lambda: joined["x"],
        "loader": lambda: list(loader),
        "parquet": lambda: frame.read(),
    }[how]
    file.close(), blocks._cache.clear()
    print("ready", flush=True)
    input()
    try:
        print("reading", flush=True)
        read()
    except KeyboardInterrupt:
        print("stopped", flush=True)
    input()
    read()
"""


@pytest.mark.parametrize("how", ["chunks", "metadata", "files", "loader", "parquet"])
def test_ctrl_c_stops_a_stalled_read(server, tmp_path, how):
    write_shards(tmp_path)
    if how == "parquet":
        import pandas as pd

        pd.DataFrame(ROWS[:, :50]).rename(columns=str).to_parquet(
            tmp_path / "a.parquet", row_group_size=40
        )
    script = textwrap.dedent(INTERRUPTED)
    # The signal can fall between the making of a coroutine and its start.
    unstarted = "-Wignore:coroutine:RuntimeWarning"
    command = [sys.executable, unstarted, "-c", script, server.url(tmp_path), how]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A read that went on waiting would outlast the test.
    environment = os.environ | {"H5FAST_STALL_SECONDS": "100000"}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            server.set(faults=["stall"])
            print(file=process.stdin, flush=True)
            # A late request from the setup must not trigger the signal before the `try`.
            assert process.stdout.readline() == "reading\n"
            while not server.requests():
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline() == "stopped\n"
            server.set()
            assert process.communicate("\n", 60) == ("", "")
            assert process.returncode == 0
        finally:
            process.kill()


@pytest.mark.parametrize("read", ["walk", "chunks", "loader", "workers", "files"])
def test_a_program_ends_while_a_daemon_thread_is_stalled(server, tmp_path, read):
    script = """
        import json, sys, threading, time, urllib.request, h5fast
        root, url, how = sys.argv[1:]
        file, dataset = h5fast.open(url), h5fast.Dataset(url, "many")
        many, raw = file["many"], file["raw"]
        many.read(0), raw.read(0)
        read = {
            "walk": many.read,
            "chunks": raw.read,
            "loader": lambda: list(h5fast.Loader(dataset, 64)),
            "workers": lambda: list(h5fast.Loader(dataset, 64, workers=1)),
            "files": lambda: h5fast.build_index([url + "?1", url + "?2"], "unused"),
        }[how]
        ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        ask(root, b'{"faults": ["stall"]}').close()
        threading.Thread(target=read, daemon=True).start()
        while not json.load(ask(root, b"null")):
            time.sleep(0.01)
    """
    with h5py.File(path := write_rows(tmp_path / "a.h5"), "a") as file:
        file.create_dataset("many", data=np.tile(ROWS, (5, 1)), chunks=(1, 500), compression="lzf")
    script = script.replace('"unused"', repr(str(tmp_path / "index")))
    run_python(
        script, server.root, server.url(path), read, timeout=60, H5FAST_STALL_SECONDS="100000"
    )


def test_a_missing_back_end_gives_its_install_command():
    script = """
        import sys, h5fast
        assert not {"fsspec", "asyncio", "aiohttp"} & set(sys.modules)
        sys.modules.update(dict.fromkeys(["fsspec", "s3fs", "gcsfs", "adlfs"]))
        for scheme in "https", "s3", "gs", "az":
            try:
                h5fast.open(scheme + "://127.0.0.1/a.h5")
            except ImportError as error:
                print(str(error).split("`")[1])
    """
    packages = ["fsspec aiohttp", "s3fs", "gcsfs", "adlfs"]
    assert run_python(script).splitlines() == [f"pip install {each}" for each in packages]


def test_unknown_schemes(path):
    with pytest.raises(ValueError, match="not 'sftp'; open it with fsspec"):
        h5fast.open("sftp://127.0.0.1/a.h5")
    assert_same(h5fast.read(path.as_uri(), "x"), ROWS)
    write_rows(path, chunk=400)
    assert path.as_uri() in h5fast.explain(path.as_uri(), "x").command
