"""What the cache keeps, what it gives up, and that it never outlives a change."""

import os
import time
from concurrent import futures

import h5py
import numpy as np
import pytest
from oracle import accelerated_eagerly, assert_same, counting, run_python, write

import h5fast

VALUES = np.arange(8192 * 64, dtype="i4").reshape(8192, 64)
LIMIT = VALUES.nbytes // 2
CHUNK_ROWS = 16
CHUNKS = len(VALUES) // CHUNK_ROWS
STORAGES = {"compressed": "lzf", "raw": None}


@pytest.fixture(autouse=True)
def _small_cache():
    h5fast.set_cache(LIMIT)
    yield
    h5fast.set_cache(None)


@pytest.fixture
def settled(monkeypatch):
    """Files look old enough that no change can hide in one tick of the clock."""
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 10**10)


def array_of(folder, chunk_rows=CHUNK_ROWS, factor=1, compression="lzf", values=VALUES):
    path = folder / f"{chunk_rows}-{factor}.h5"
    chunks = chunk_rows and (chunk_rows, *values.shape[1:])
    write(path, factor * values, chunks=chunks, compression=compression)
    return h5fast.open(path)["x"]


def spent_on(array, keys, values=VALUES):
    with counting() as spent:
        for key in keys:
            assert_same(array[key], values[key])
    return spent


def decodes(array, keys, values=VALUES):
    return spent_on(array, keys, values)["chunks_decoded"]


def share_hit(array, rng, chunks=CHUNKS, batch=1, width=64):
    """In one shuffled pass over the first chunks."""
    rows = np.arange(chunks * CHUNK_ROWS).reshape(chunks, CHUNK_ROWS)
    batches = rng.permutation(rows).reshape(-1, batch * CHUNK_ROWS)
    return spent_on(array, [(each, slice(width)) for each in batches])["cache_hits"] / chunks


def test_the_limit_can_be_set_and_restored(monkeypatch):
    assert h5fast.get_cache() == LIMIT
    h5fast.set_cache(np.int64(5))
    assert h5fast.get_cache() == 5
    monkeypatch.delenv("H5FAST_CACHE_BYTES", raising=False)
    h5fast.set_cache(None)
    assert h5fast.get_cache() == 128 * 2**20
    monkeypatch.setenv("H5FAST_CACHE_BYTES", "7")
    h5fast.set_cache(None)
    assert h5fast.get_cache() == 7


@pytest.mark.parametrize(
    ("limit", "error"), [(-1, ValueError), (1.5, TypeError), ("8G", TypeError)]
)
def test_a_bad_limit_is_refused_and_changes_nothing(limit, error):
    with pytest.raises(error, match="the cache's limit must be"):
        h5fast.set_cache(limit)
    assert h5fast.get_cache() == LIMIT


@pytest.mark.parametrize("compression", STORAGES.values(), ids=STORAGES)
@pytest.mark.parametrize(("limit", "passes"), [(2**30, 1), (None, 2)], ids=["chosen", "default"])
def test_whole_chunks_are_kept(tmp_path, compression, limit, passes):
    h5fast.set_cache(limit)
    array, rng = array_of(tmp_path, compression=compression), np.random.default_rng(0)
    for _ in range(passes):
        share_hit(array, rng, batch=32)
    with counting() as spent:
        assert share_hit(array, rng, batch=32) == 1
    assert spent["bytes_read"] == 0


@pytest.mark.parametrize("limit", [2**30, None])
def test_contiguous_rows_that_come_again_are_kept(tmp_path, limit):
    h5fast.set_cache(limit)
    array = array_of(tmp_path, None, compression=None)
    spent_on(array, [5, 5])
    assert spent_on(array, [5, 8000, np.s_[3:900, 7]])["bytes_read"] == 0
    assert spent_on(array, range(100))["jobs"] < 8


def test_by_default_much_raw_data_is_kept_little_by_little(tmp_path):
    h5fast.set_cache(None)
    values = np.tile(VALUES, (8, 1))
    array = array_of(tmp_path, 256, compression=None, values=values)
    keys = [slice(i, i + 256) for i in range(0, len(values), 256)]
    kept = [spent_on(array, keys, values)["chunks_kept"] for _ in range(3)]
    assert kept[0] == 0 and 0 < kept[2] < kept[1] < len(keys) // 3


def test_by_default_one_pass_over_raw_rows_reads_only_them(tmp_path):
    h5fast.set_cache(None)
    spent = spent_on(array_of(tmp_path, None, compression=None), range(0, 8192, 8))
    assert (spent["bytes_read"], spent["chunks_kept"]) == (VALUES.nbytes // 8, 0)


@pytest.mark.parametrize(
    ("compression", "batch", "width"),
    [("lzf", 1, 64), ("lzf", 32, 64), ("lzf", 1, 9), (None, 8, 64)],
)
@pytest.mark.parametrize("share", [0.25, 0.5, 0.8])
def test_shuffled_passes_hit_the_share_that_fits(tmp_path, share, compression, batch, width):
    h5fast.set_cache(int(share * VALUES.nbytes))
    array, rng = array_of(tmp_path, compression=compression), np.random.default_rng(0)
    shares = [share_hit(array, rng, batch=batch, width=width) for _ in range(4)]
    # A quarter of a small limit is for recent chunks, which crops keep pushing out.
    least = 0.95 if width == 64 else 0.73
    assert shares[0] == 0
    assert all(least * share <= each <= share for each in shares[1:]), shares


def test_random_rows_do_not_empty_it(tmp_path):
    rows = np.random.default_rng(0).integers(8192, size=5000).tolist()
    spent = spent_on(array_of(tmp_path), rows)
    assert spent["cache_renewals"] == 0 and spent["cache_hits"] > 0.4 * len(rows)


@pytest.mark.parametrize("compression", STORAGES.values(), ids=STORAGES)
@pytest.mark.parametrize("old_chunks", [CHUNKS, CHUNKS // 4])
def test_other_data_gets_the_cache_back(tmp_path, compression, old_chunks):
    old, rng = array_of(tmp_path), np.random.default_rng(0)
    new = h5fast.open(
        write(tmp_path / "new.h5", VALUES, chunks=old.chunks, compression=compression)
    )
    for _ in range(3):
        share_hit(old, rng, old_chunks)
    shares = [share_hit(new["x"], rng, CHUNKS // 3) for _ in range(5)]
    assert shares[3:] == [1, 1], shares


def test_a_small_set_that_comes_between_passes_does_not_empty_it(tmp_path):
    train, rng = array_of(tmp_path), np.random.default_rng(0)
    validate = h5fast.open(write(tmp_path / "v.h5", VALUES, chunks=train.chunks))["x"]
    with counting() as spent:
        for _ in range(4):
            share_hit(train, rng), share_hit(validate, rng, CHUNKS // 4)
    assert spent["cache_renewals"] == 0


@pytest.mark.parametrize("compression", STORAGES.values(), ids=STORAGES)
@pytest.mark.parametrize("limit", [LIMIT * 4, 2**30, None])
def test_one_whole_read_neither_fills_nor_flushes_it(tmp_path, limit, compression):
    h5fast.set_cache(limit)
    values = np.tile(VALUES, (4, 1))[:-5]
    used, whole = array_of(tmp_path), array_of(tmp_path, 100, 1, compression, values)
    rows = range(0, 4096, CHUNK_ROWS)
    decodes(used, rows)
    spent = spent_on(whole, [...], values)
    assert spent["chunks_kept"] == 0
    assert spent["chunks_decoded_into_place"] == (len(values) // 100 if compression else 0)
    assert decodes(used, rows) == 0


@pytest.mark.parametrize("limit", [2**30, None])
def test_a_whole_read_that_comes_again_is_kept(tmp_path, limit):
    h5fast.set_cache(limit)
    values = np.tile(VALUES, (4, 1))
    array = array_of(tmp_path, 128, values=values)
    assert [decodes(array, [...], values) for _ in range(3)] == [256, 256, 0]


def test_a_long_pass_in_slices_does_not_flush_it(tmp_path):
    used, rng = array_of(tmp_path), np.random.default_rng(0)
    share_hit(used, rng, CHUNKS // 4)
    for chunk_rows, compression in [(64, "lzf"), (512, None)]:
        other = array_of(tmp_path, chunk_rows, compression=compression)
        spent_on(other, [slice(i, i + 24) for i in range(0, 8192, 24)])
    assert share_hit(used, rng, CHUNKS // 4) == 1


@pytest.mark.parametrize(("limit", "expected"), [(0, 10), (1, 1), (LIMIT, 1), (None, 1)])
@pytest.mark.parametrize("keys", [range(10), [np.s_[4096:]] * 10], ids=["rows", "whole"])
def test_the_last_chunk_is_kept_whatever_its_size(tmp_path, limit, expected, keys):
    h5fast.set_cache(limit)
    # By default, a chunk that comes again moves to the arena.
    assert expected <= decodes(array_of(tmp_path, 4096), keys) <= expected + (limit is None)


def test_a_chunk_larger_than_the_limit_pushes_nothing_out(tmp_path):
    small, rows = array_of(tmp_path), range(0, 2048, CHUNK_ROWS)
    decodes(small, rows)
    assert decodes(array_of(tmp_path, 8192), range(40)) == 1
    assert decodes(small, rows) == 0


def test_a_chunk_in_steady_use_stays(tmp_path):
    array = array_of(tmp_path, 64)
    rows = [row for other in range(63 * 128, 0, -64) for row in (other, 8191)]
    decodes(array, range(0, 4096, 64))
    assert decodes(array, rows) <= 128 - 40


def test_chunks_that_fit_together_are_decoded_once(tmp_path):
    arrays = [array_of(tmp_path, rows) for rows in (280, 224, 115, 288)]
    assert sum(decodes(array, [row]) for row in range(2000) for array in arrays) == 8 + 9 + 18 + 7


def test_large_chunks_in_use_get_the_room_of_those_before_them(tmp_path):
    arrays = [array_of(tmp_path, rows) for rows in (700, 800)]
    assert sum(decodes(array, [row]) for row in range(8192) for array in arrays) <= 3 * (12 + 11)


def test_a_damaged_chunk_takes_room_once_and_is_never_served(tmp_path):
    path = write(tmp_path / "bad.h5", VALUES, chunks=(256, 64), compression="gzip")
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((0, 0), bytes(1000))
    good, bad = array_of(tmp_path, 64), h5fast.open(path)["x"]
    for row in range(40):
        with pytest.raises(h5fast.CorruptDataError):
            bad[row]
    assert [decodes(good, range(0, 2048, 64)) for _ in range(2)] == [32, 0]


@pytest.mark.parametrize("compression", STORAGES.values(), ids=STORAGES)
def test_cached_batches_need_no_job(tmp_path, compression):
    h5fast.set_cache(2**30)
    array = array_of(tmp_path, 100, compression=compression)
    flat = array_of(tmp_path, 300, compression=compression, values=VALUES[:, 0])
    batches = list(np.random.default_rng(0).integers(8192, size=(4, 50)))
    batches += [np.array([7]), np.array([8191, 0, 8191])]
    for each, values in [(array, VALUES), (flat, VALUES[:, 0])]:
        spent_on(each, [np.arange(0, 8192, 50)], values)
        assert spent_on(each, batches, values)["jobs"] == 0
        spent_on(each, [np.array([3, -1]), np.array([-1, 3]), np.array([], int)], values)
        for rows in ([3, 8192], [8192, 3]):
            with pytest.raises(IndexError):
                each[np.array(rows)]


@pytest.mark.usefixtures("settled")
def test_a_new_handle_finds_the_chunks_of_an_unchanged_file(tmp_path):
    path = write(tmp_path / "a.h5", VALUES, chunks=(64, 64), compression="lzf")
    write(path, -VALUES, "y", chunks=(64, 64), compression="lzf")
    assert [decodes(h5fast.open(path)["x"], [0, 100]) for _ in range(2)] == [2, 0]
    assert decodes(h5fast.open([path, path])["x"], [0, 100]) == 0
    assert decodes(h5fast.open(path)["y"], [0, 100], -VALUES) == 2


def test_it_does_not_while_the_file_could_change_with_no_trace(tmp_path):
    path = write(tmp_path / "a.h5", VALUES)
    with h5py.File(path) as file:
        offset = file["x"].id.get_offset()
    # Only the first write to a page of a mapping sets the file's times.
    mapped = np.memmap(path, VALUES.dtype, "r+", offset, VALUES.shape)
    h5fast.set_cache(2**30)
    handles = []
    for value in range(4):
        mapped[5000] = value
        handles.append(h5fast.open(path)["x"])
        assert handles[-1][5000].tolist() == h5fast.read(path, "x", 5000).tolist() == [value] * 64


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize(
    "options", [{}, {"chunks": (64, 64), "shuffle": True}], ids=["raw", "filtered"]
)
@pytest.mark.parametrize("key", [5000, np.array([5000, 5001]), np.s_[5000:5002, 1:]], ids=str)
def test_no_byte_outlives_a_rewrite_that_kept_the_size_and_time(tmp_path, options, key):
    h5fast.set_cache(2**30)
    path, other = (write(tmp_path / f"{k}.h5", k * VALUES, **options) for k in (1, 2))
    first = h5fast.open(path)["x"]
    assert spent_on(first, [key, key])["cache_hits"] == 1
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(2**20)
            file.write(other.read_bytes()[2**20 :])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with h5py.File(path) as file:
        now = file["x"][...]
    assert now[5000, 1] == 2 * VALUES[5000, 1]
    spent_on(first, [key], now)
    spent_on(h5fast.open(path)["x"], [key], now)


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("compression", STORAGES.values(), ids=STORAGES)
def test_verify_reads_the_disk(tmp_path, compression):
    h5fast.set_cache(2**30)
    assert spent_on(array_of(tmp_path, 64, 1, compression), [..., ...])["cache_hits"] == 128
    with counting() as spent:
        assert h5fast.verify(tmp_path / "64-1.h5").ok
    assert spent["cache_hits"] == 0 and spent["bytes_read"] > VALUES.nbytes // 2


@pytest.mark.linux
def test_only_what_is_kept_takes_memory(tmp_path):
    script = """
        import sys, h5fast
        def mib():
            return int(open("/proc/self/statm").read().split()[1]) / 256
        array = h5fast.open(sys.argv[1])["x"]
        array[0]
        before = mib()
        h5fast.set_cache(2**70)
        [array[row] for row in range(0, 8192, 64)]
        print(mib() - before)
    """
    path = write(tmp_path / "a.h5", VALUES, chunks=(64, 64), compression="lzf")
    assert float(run_python(script, path)) < 8


def test_threads_that_fight_for_room_get_the_right_values(tmp_path):
    h5fast.set_cache(LIMIT // 4)
    arrays = [
        (array_of(tmp_path, rows, factor), factor) for rows, factor in [(3, 1), (70, -2), (500, 3)]
    ]

    def read(seed):
        rng = np.random.default_rng(seed)
        for step in range(300):
            array, factor = arrays[rng.integers(3)]
            for row in (step * 20 + rng.integers(1500, size=2)).tolist():
                assert_same(array[row], factor * VALUES[row])

    with counting() as spent, futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(read, range(6)))
    assert spent["cache_hits"] > 0 and spent["cache_renewals"] > 0


@pytest.mark.parametrize("key", [7, slice(7, 9), (7, slice(3, None))])
def test_a_row_across_chunks_wakes_threads_only_to_decode(tmp_path, key):
    h5fast.set_cache(None)
    write(tmp_path / "a.h5", VALUES, chunks=(2048, 8), compression="lzf")
    array = h5fast.open(tmp_path / "a.h5")["x"]
    first = spent_on(array, [key])
    assert (first["chunks_decoded"], first["offers"]) == (8, 1)
    again = spent_on(array, [key] * 3)
    assert (again["cache_hits"], again["offers"]) == (24, 0)


@pytest.mark.parametrize("chunks", [None, (64, 64)])
@pytest.mark.parametrize("reader", ["read", "joined", "open", "accelerate"])
def test_new_opening_sees_write_through_memory_map(tmp_path, settled, chunks, reader):
    h5fast.set_cache(None)
    path, rows = write(tmp_path / "a.h5", VALUES[:512], chunks=chunks), list(range(0, 512, 2))
    with h5py.File(path) as file:
        dataset = file["x"].id
        offset = dataset.get_chunk_info(0).byte_offset if chunks else dataset.get_offset()
    first_value = np.memmap(path, "i4", "r+", offset, (1,))
    first_value[0] = 1  # later writes to this dirty page change neither mtime nor ctime

    def read_repeatedly():
        if reader in ("read", "joined"):
            name = "x" if reader == "read" else "[x]"
            return [h5fast.read(path, name, rows) for _ in range(8)]
        with (h5fast.open if reader == "open" else h5py.File)(path) as file:
            return [file["x"][rows] for _ in range(8)]

    with accelerated_eagerly(), counting() as spent:
        read_repeatedly()
        first_value[0] = 2
        assert [values[0, 0] for values in read_repeatedly()] == [2] * 8
    assert spent["jobs"]
    assert bool(spent["cache_hits"]) == (reader in ("open", "accelerate"))


@pytest.mark.parametrize("release", ["close", "drop", "accelerate", "read"])
def test_chunk_over_limit_is_released_with_its_handle(tmp_path, settled, release):
    path = write(tmp_path / "a.h5", VALUES, chunks=VALUES.shape, compression="lzf")
    if release == "read":
        h5fast.read(path, "x", 0)
    else:
        with accelerated_eagerly():
            file = (h5py.File if release == "accelerate" else h5fast.open)(path)
            array = file["x"]
            assert decodes(array, range(3)) == 1
            if release == "drop":
                del array, file
            else:
                file.close()
    assert decodes(h5fast.open(path)["x"], [1]) == 1
