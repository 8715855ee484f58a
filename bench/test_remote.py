"""Reads over HTTP at 20 ms a request, from a server that shares these cores; and file objects."""

import contextlib
import functools
import io
import math
import time
from itertools import islice
from pathlib import Path

import fsspec
import h5py
import numpy as np
import psutil
import pytest
from object_server import FAULTS, Served
from peers import read_zarr, zarr_copy
from racing import Timed, duration, same_arrays, timed, warmed
from stock import TRAINING
from workloads import made

import h5fast
from h5fast import _core
from h5fast._storage.remote import blocks

DELAY = 0.02
MIB = 2**20
# The last downloads the whole file as it opens it.
CACHES = [
    *[("none", 0), ("readahead", 5 * MIB), ("bytes", 5 * MIB), ("background", 4 * MIB)],
    *[("blockcache", size * MIB) for size in (1, 4, 16, 64)],
    ("all", 0),
]


@pytest.fixture(scope="module")
def server(workload):
    with Served(workload.folder) as served:
        served.set(delay=DELAY)
        yield served


def first_call(url, name, key=...):
    _core.clear_cache()
    blocks._cache.clear()
    return h5fast.read(url, name, key)


def over_fsspec(url, name, key, cache, patience=math.inf):
    """Raises TimeoutError once it has taken `patience` seconds."""
    options = {"cache_type": cache[0], "block_size": cache[1] or None}
    deadline = time.perf_counter() + patience

    def seek(*place):
        if time.perf_counter() > deadline:
            raise TimeoutError
        return type(given).seek(given, *place)

    with fsspec.filesystem("http").open(url, **options) as given, h5py.File(given) as file:
        if patience < math.inf:
            given.seek = seek
        return file[name][key]


def at_its_best(url, name, key, caches):
    """h5py with the cache setting that is fastest here, and with the fastest that reads ranges.

    A setting is given up once it cannot be either, since the worst would take an hour.
    """
    runs = {cache: functools.partial(over_fsspec, url, name, key, cache) for cache in caches}
    seconds = {}
    for cache in reversed(caches):
        patience = min((seconds[each] for each in seconds if each[0] != "all"), default=math.inf)
        with contextlib.suppress(TimeoutError):
            seconds[cache] = timed(functools.partial(runs[cache], patience)).seconds
    ranked = sorted(seconds, key=seconds.get)
    chosen = [ranked[0], next(cache for cache in ranked if cache[0] != "all")]
    return {f"h5py, {kind} {size // MIB or ''}".strip(): runs[kind, size] for kind, size in chosen}


@pytest.mark.parametrize(
    ("file", "name", "target"),
    [("climate", "x", 2.5), ("samples", "image", 3), ("tiny_chunks", "x", None)],
)
def test_first_calls(workload, server, race, figure, request, file, name, target):
    url, key, title = server.url(path := workload(file)), ..., f"Remote `{file}`, whole"
    if file == "samples":
        key = np.sort(np.random.default_rng(0).choice(1024, 256, replace=False))
        title = "Remote `samples`, 256 random images"
    rivals = at_its_best(url, name, key, CACHES)
    # Its Zarr copy would take 200,000 requests.
    if file != "tiny_chunks" and not request.config.getoption("--no-peers"):
        opened = zarr_copy(path, name, "Zarr Blosc-zstd", server.root)
        keys = key if file == "samples" else [key]
        rivals["tensorstore"] = lambda: np.squeeze(read_zarr(opened(), keys))
    rivals = {peer: warmed(rival) for peer, rival in rivals.items()}
    result = race(title, warmed(lambda: first_call(url, name, key)), rivals, target, rounds=3)
    server.requests()
    first_call(url, name, key)
    requests = server.requests()
    with h5py.File(path) as local:
        stored = local[name].id.get_storage_size()
        if file == "samples":
            stored = sum(local[name].id.get_chunk_info(n).size for n in key)
    share = sum(each["bytes"] for each in requests) / stored
    cost = (
        f"{duration(result.seconds['h5fast'])}, {len(requests)} requests, {share:.2f}× their bytes"
    )
    figure(title, cost, {"samples": "1.5× their bytes", "tiny_chunks": "6 s"}.get(file, ""))


@pytest.mark.parametrize(
    ("file", "key"), [("ecg", np.s_[3_000_000:3_005_000]), ("tiny_chunks", np.s_[70_000:70_100])]
)
def test_small_first_calls(workload, server, race, file, key):
    url = server.url(workload(file))
    rivals = at_its_best(url, "x", key, [("blockcache", MIB // 16), *CACHES])
    race(
        f"Remote `{file}`, one short run of rows",
        lambda: first_call(url, "x", key),
        rivals,
        rounds=3,
    )


def epochs(source, count):
    """The time of so many shuffled epochs with no cache, and the last batch."""
    fields, _, batch_size = TRAINING["samples"]
    h5fast.set_cache(0)
    try:
        loader = h5fast.Loader(h5fast.Dataset(source, fields), batch_size, shuffle=True)
        start = time.perf_counter()
        for epoch in range(count):
            loader.set_epoch(epoch)
            (last,) = islice(loader, len(loader) - 1, None)
        return Timed(time.perf_counter() - start, last["image"])
    finally:
        h5fast.set_cache(None)


@pytest.mark.parametrize("kind", ["threaded", "lean"])
def test_loader(workload, race, figure, kind):
    path, shares = workload("samples"), []
    script = Path(__file__).with_name("lean_server.py") if kind == "lean" else None
    with Served(workload.folder, script) as served:
        if kind == "threaded":
            served.set(delay=DELAY)

        def remotely():
            clocks = [psutil.Process(served.process.pid), psutil.Process()]
            before = [sum(each.cpu_times()[:2]) for each in clocks]
            result = epochs(served.url(path), 4)
            after = [sum(each.cpu_times()[:2]) for each in clocks]
            shares.append(np.subtract(after, before) / result.seconds)
            return result

        title = f"Remote `samples`, shuffled `Loader`, {kind} server"
        race(title, remotely, {"h5fast, local": lambda: epochs(path, 4)}, 0.25)
    theirs, ours = np.median(shares, axis=0)
    figure(title, f"{ours:.2f} cores for h5fast, {theirs:.2f} for the server", "bound by CPU")


def test_an_epoch_through_failures(workload, server, figure):
    path, (fields, _, batch_size) = workload("samples"), TRAINING["samples"]
    _core.clear_cache()
    server.set(delay=DELAY, faults=FAULTS, share=0.1)
    try:
        here, there = (
            h5fast.Loader(h5fast.Dataset(source, fields), batch_size, shuffle=True)
            for source in (path, server.url(path))
        )
        seconds, batches = timed(lambda: list(there))
        requests = server.requests()
    finally:
        server.set(delay=DELAY)
    for ours, expected in zip(batches, here, strict=True):
        for name in fields:
            same_arrays(ours[name], expected[name])
    failed = sum(bool(each["fault"]) for each in requests)
    outcome = f"right, in {duration(seconds)}; {failed} of {len(requests)} requests failed"
    figure("Remote `samples`, an epoch through failures", outcome, "complete and right")


def test_a_thousand_files(workload, server, figure, tmp_path):
    def write(folder):
        folder.mkdir()
        rng = np.random.default_rng(0)
        for number in range(1000):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                for name in "xy":
                    values = rng.integers(0, 99, (128, 1024), "u1")
                    file.create_dataset(name, data=values, chunks=(8, 1024), compression="gzip")

    glob, index = server.url(made(workload.folder / "remote_files", write) / "*.h5"), tmp_path / "i"
    for title, target in (("indexing", ""), ("reopening from the saved index", "a handful")):
        blocks._cache.clear()
        server.requests()
        seconds, shape = timed(lambda: h5fast.open(glob, index=index)["y"].shape)
        assert shape == (128_000, 1024)
        cost = f"{duration(seconds)}, {len(server.requests())} requests"
        figure(f"1,000 remote files, {title}", cost, target)


@pytest.mark.parametrize("file", ["climate", "rows"])
def test_bytes_io(workload, race, file):
    given = io.BytesIO(workload(file).read_bytes())

    def with_h5py():
        with h5py.File(given) as opened:
            return opened["x"][...]

    race(f"`{file}`, whole, from a `BytesIO`", lambda: h5fast.read(given, "x"), {"h5py": with_h5py})
