"""The reference workloads: h5fast beside h5py, its other peers, and the limit."""

from functools import partial

import h5py
import numpy as np
import peers
import pytest
from limits import limit_of
from racing import CannotRead, timed, uncached, warmed

import h5fast
from h5fast import _core
from h5fast._catalog import recent


@pytest.fixture(scope="module")
def in_two_processes():
    processes = peers.TwoProcesses()
    with processes.pool:
        yield processes


@pytest.fixture
def with_peers(request):
    return not request.config.getoption("--no-peers")


def h5py_whole(path):
    with h5py.File(path) as file:
        return file["x"][...]


def first_call(path, **options):
    recent.kept.clear()
    _core.clear_cache()
    return h5fast.read(path, "x", **options)


@pytest.mark.parametrize(
    ("name", "target"), [("lzf", 12), ("climate", 10), ("tiny_chunks", 6), ("rows", 1.2)]
)
def test_whole(workload, race, in_two_processes, with_peers, name, target):
    path = workload(name)
    array = h5fast.open(path)["x"]
    limit = limit_of(path, "x", array.nbytes)
    rivals = {"h5py": lambda: h5py_whole(path), "limit": lambda: limit([[...]])}
    if with_peers:
        rivals["2 processes"] = lambda: in_two_processes.whole(path, "x", array)
        everything = tuple(slice(0, length) for length in array.shape)
        for peer, opener in peers.OPENERS.items():
            rivals[peer] = lambda opener=opener: peers.in_memory(opener(path, "x")[everything])
        for codec in peers.ZARR_CODECS:
            opener = peers.zarr_copy(path, "x", codec)
            rivals[codec] = lambda opener=opener: opener().read().result()
    rivals = {peer: warmed(rival) for peer, rival in rivals.items()}
    race(f"`{name}`, whole, first call", warmed(lambda: first_call(path)), rivals, target)


def test_whole_again(workload, race):
    path = workload("tiny_chunks")
    limit = limit_of(path, "x", h5fast.open(path)["x"].nbytes)
    rivals = {"h5py": lambda: h5py_whole(path), "limit": lambda: limit([[...]])}
    rivals = {peer: warmed(rival) for peer, rival in rivals.items()}
    race(
        "`tiny_chunks`, whole, again", warmed(uncached(lambda: h5fast.read(path, "x"))), rivals, 15
    )


def random_rows(count):
    return lambda rng, rows: rng.choice(rows, count, replace=False)


def random_windows(rng, rows):
    return [slice(at, at + 5000) for at in rng.integers(rows - 5000, size=64).tolist()]


def decoded_by(run):
    before = _core.counters()["chunks_decoded"]
    run()
    return _core.counters()["chunks_decoded"] - before


PATIENCE_SECONDS = 10  # for one round of a peer
BATCHES = {
    "samples": ("image", random_rows(64), 8, "`samples` image, random batches of 64", 4.5),
    "ecg": ("x", random_windows, 8, "`ecg`, 64 random windows", 5.5),
    "rows": ("x", random_rows(1024), 16, "`rows`, random batches of 1024", 22),
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches(workload, race, in_two_processes, with_peers, name):
    """From open handles. Times are for all the batches; the last one is checked."""
    field, draw, count, title, target = BATCHES[name]
    path = workload(name)
    array = h5fast.open(path)[field]
    rng = np.random.default_rng(0)
    batches = [draw(rng, len(array)) for _ in range(count)]
    by_rows = isinstance(batches[0], np.ndarray)
    singly = [batch.tolist() if by_rows else batch for batch in batches]

    def each(read, batches=singly):
        def run():
            for batch in batches:
                last = read(batch)
            return last

        return run

    ours = uncached(each(array.read if by_rows else array.read_many, batches))

    def through(opener):
        opened = []

        def read(batch):
            rest = tuple(slice(0, length) for length in array.shape[1:])
            if not opened:
                opened.append(opener(path, field))
                one = min(timed(lambda: opened[0][(slice(0, 1), *rest)]).seconds for _ in range(2))
                if one * len(batch) * count > PATIENCE_SECONDS:
                    raise CannotRead(f"{one * 1000:.0f} ms a row, so not raced")
            if by_rows:
                rows = [opened[0][(slice(i, i + 1), *rest)] for i in batch]
                return np.reshape(rows, (len(batch), *array.shape[1:]))  # hidefix drops axes of 1
            return [opened[0][(key, *rest)] for key in batch]

        return each(read)

    def through_zarr(opener):
        """Opened anew before the clock starts, which empties its cache as ours is emptied."""
        return lambda: timed(each(partial(peers.read_zarr, opener()), batches))

    limit = limit_of(path, field, np.asarray(ours().result).nbytes)
    jobs = [[batch] if by_rows else batch for batch in batches]
    # The limit knows no cache, so it is scaled to the chunks that we do decode.
    share = (decoded_by(ours) or 1) / (decoded_by(lambda: limit(jobs)) or 1)
    with h5py.File(path) as file:
        dataset = file[field]
        rivals = {
            "h5py": each(lambda batch: [dataset[key] for key in batch]),
            "limit": lambda: limit(jobs, share),
        }
        if by_rows:
            rivals["h5py, sorted list"] = each(
                lambda batch: dataset[np.sort(batch)][batch.argsort().argsort()], batches
            )
        if with_peers:
            rivals["2 processes"] = each(lambda batch: in_two_processes.batch(path, field, batch))
            rivals |= {peer: through(opener) for peer, opener in peers.OPENERS.items()}
            for codec in peers.ZARR_CODECS:
                rivals[codec] = through_zarr(peers.zarr_copy(path, field, codec))
        zarr = {"Zarr Blosc-zstd": 1.1} if array.chunks else {}
        race(f"{title}, {count} times", ours, rivals, target, other_targets=zarr)


def test_consecutive_rows(workload, race, with_peers):
    path = workload("ecg")
    array = h5fast.open(path)["x"]
    ours = uncached(lambda: [array[i] for i in range(20_000)])
    with h5py.File(path) as file:
        dataset = file["x"]
        rivals = {"h5py": lambda: [dataset[i] for i in range(20_000)]}
        if with_peers:
            copy = peers.zarr_copy(path, "x", "Zarr Blosc-zstd")()
            rivals["Zarr Blosc-zstd"] = lambda: [copy[i].read().result() for i in range(20_000)]
        race("`ecg`, 20,000 consecutive single rows", ours, rivals, 3)


@pytest.mark.parametrize("name", ["ecg", "rows"])
def test_repeated_read(workload, race, name):
    path = workload(name)

    def reopening():
        with h5py.File(path) as file:
            return file["x"][5]

    race(
        f'`{name}`, `read(path, "x", 5)` 1,000 times',
        lambda: [h5fast.read(path, "x", 5) for _ in range(1000)],
        {"h5py": lambda: [reopening() for _ in range(1000)]},
        10,
    )
