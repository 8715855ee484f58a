import contextlib
import os
import pickle
import signal
import tracemalloc

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, through_pickle, write

import h5fast
from h5fast import _core
from h5fast._stores.narrowing import Narrowing

dask = pytest.importorskip("dask")
DATA = np.arange(100 * 60, dtype="i4").reshape(100, 60)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.h5", DATA, chunks=(10, 8), compression="gzip")


def computed_elsewhere(array):
    return through_pickle(array).compute(scheduler="sync")


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [("auto", (100, 60)), ((25, 20), (20, 16)), (3, (10, 8)), ({0: 30}, (30, 60)), (-1, (100, 60))],
)
def test_blocks_are_whole_chunks_each_decoded_once(path, chunks, expected):
    array = h5fast.open(path)["x"].to_dask(chunks)
    assert array.chunksize == expected
    _core.clear_cache()
    with counting() as spent:
        assert_same(array.compute(), DATA)
    assert (spent["chunks_decoded"], spent["cache_hits"]) == (80, 0)


@pytest.mark.filterwarnings("ignore:virtual dataset")
def test_every_edge_dataset(edge_files):
    for path in edge_files.glob("*.h5"):
        for each in h5fast.tools.explain_file(path).datasets:
            array = h5fast.open(path)[each.name]
            if not array.shape or array.dtype.hasobject:
                continue
            halves = array.to_dask(
                tuple(max(n // 2, 1) if k < 3 else -1 for k, n in enumerate(array.shape))
            )
            expected = array[...]
            actual = computed_elsewhere(halves)
            if expected.dtype.names:
                actual = actual.astype(expected.dtype)
            assert actual.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")
            assert_same(actual.astype(expected.dtype), expected)


def test_scalars_strings_and_files_in_memory(tmp_path):
    file = h5fast.open(write(write(tmp_path / "a.h5", 2.5), ["a", "bc", "d"], "words"))
    assert file["x"].to_dask().compute() == 2.5
    assert list(computed_elsewhere(file["words"].to_dask(2))) == [b"a", b"bc", b"d"]
    with h5py.File.in_memory() as memory:
        array = h5fast.Array(memory.create_dataset("x", data=DATA))
        assert_same(array.to_dask(30).compute(), DATA)


def test_joined_files_are_cut_on_their_own_grids(tmp_path):
    paths = [
        write(tmp_path / "0.h5", DATA[:23].astype(">i4"), chunks=(5, 60), compression="lzf"),
        write(tmp_path / "1.h5", DATA[:0]),
        write(tmp_path / "2.h5", DATA[23:60], chunks=(7, 9), compression="gzip"),
        write(tmp_path / "3.h5", DATA[60:80].astype(">i4")),
        write(tmp_path / "4.h5", DATA[80:], scaleoffset=0),
    ]
    array = h5fast.open(paths)["x"].to_dask((10, -1))
    assert np.cumsum(array.chunks[0]).tolist()[:6] == [10, 20, 30, 37, 44, 60]
    assert_same(computed_elsewhere(array), DATA)


@pytest.mark.parametrize("files", [1, 3])
def test_a_task_carries_only_its_part_of_the_index(tmp_path, files):
    path = write(tmp_path / "a.h5", DATA, chunks=(1, 1), compression="lzf")
    array = h5fast.open([path] * files)["x"].to_dask((10, 6))
    assert max(len(pickle.dumps(task)) for task in dict(array.dask).values()) < 4000
    assert_same(computed_elsewhere(array[:20]), DATA[:20])


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("rows", [-1, 1], ids=["columns", "rows"])
def test_a_block_does_not_go_through_the_whole_index(tmp_path, files, rows):
    values = np.ones((150, 150), "u1")
    path = write(tmp_path / "a.h5", values, chunks=(1, 1))
    array = h5fast.open([path] * files)["x"]
    narrowing = Narrowing(array._store)
    axes = [range(150 * files), range(70, 71)] if rows < 0 else [range(70, 71), range(150)]
    narrowing.to(axes)
    tracemalloc.start()
    narrowing.to(axes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.size * 4  # a pass over the table makes 16 bytes for each chunk


def test_blocks_over_chunks_that_were_never_written(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (30, 20, 9), "i4", chunks=(2, 3, 4), fillvalue=7)
        dataset[:21:4, :11], dataset[9:, 16, 1] = 1, 2
        expected = dataset[...]
    for chunks in (-1, 3, 4), (-1, -1, 4), (4, -1, -1), (10, 9, -1):
        assert_same(h5fast.open(tmp_path / "a.h5")["x"].to_dask(chunks).compute(), expected)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("chunks", [(2, -1), (-1, 6), (35, 31)], ids=str)
def test_tasks_of_a_virtual_dataset_need_no_hdf5(tmp_path, monkeypatch, joined, chunks):
    layout = h5py.VirtualLayout(DATA.shape, "i4")
    with h5py.File(tmp_path / "v.h5", "w") as file:
        for i in range(20):
            source = file.create_dataset(f"s{i}", data=DATA[i::20], chunks=(1, 2))
            layout[i::20] = h5py.VirtualSource(source)
        file.create_virtual_dataset("x", layout)
    paths, expected = [tmp_path / "v.h5"], DATA
    if joined:
        plain = write(tmp_path / "a.h5", DATA[:3].astype(">i4"))
        paths = [plain, plain, *paths, plain]
        expected = np.concatenate([DATA[:3], DATA[:3], DATA, DATA[:3]])
    array = h5fast.open(paths)["x"].to_dask(chunks)
    if chunks == (2, -1):  # two of the twenty sources, and a fifth of their chunks
        assert max(len(pickle.dumps(task)) for task in dict(array.dask).values()) < 5000
    monkeypatch.setattr(h5py, "File", None)
    assert_same(computed_elsewhere(array), expected)


def test_blocks_of_long_strings_stay_within_the_limit(tmp_path):
    path = write(tmp_path / "a.h5", ["x" * 10_000] * 100)
    with dask.config.set({"array.chunk-size": 105_000}):
        assert h5fast.open(path)["x"].to_dask().chunksize == (10,)


@pytest.mark.parametrize("name", ["a.h5", "*a.h5", "v.h5"])
def test_the_token_follows_the_files(path, tmp_path, name):
    def token():
        return h5fast.open(tmp_path / name)["x"].to_dask().name

    write(tmp_path / "0a.h5", DATA)
    layout = h5py.VirtualLayout(DATA.shape, "i4")
    layout[...] = h5py.VirtualSource(path, "x", DATA.shape)
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    before = token()
    assert token() == before
    path.unlink()
    write(path, DATA + 1, chunks=(10, 8), compression="gzip")
    assert token() != before


def test_a_cluster_finishes_when_a_worker_is_killed(path):
    distributed = pytest.importorskip("distributed")
    from h5fast._base.threads import threads_for_dask

    def killing_the_first_worker(block):
        with contextlib.suppress(FileExistsError):
            path.with_suffix(".killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    array = h5fast.open(path)["x"].to_dask((10, 16))
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert array.mean().compute() == DATA.mean()
        assert client.submit(threads_for_dask).result() == 1
        assert (
            sum(each["jobs"] for each in client.run(lambda: h5fast._core.counters()).values()) >= 40
        )
        workers = set(client.nthreads())
        assert (
            array.map_blocks(killing_the_first_worker, meta=array._meta).mean().compute()
            == DATA.mean()
        )
        assert len(workers - set(client.nthreads())) == 1
