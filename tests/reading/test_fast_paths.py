"""Shortcuts of the native core: each gives the right values, and a counter shows that it ran."""

import ctypes
import errno
import os

import numpy as np
import pytest
from oracle import assert_same, counting, write

import h5fast
from h5fast import _core

VALUES = np.arange(40_000 * 64, dtype="i4").reshape(40_000, 64)
RWF_NOWAIT = 0x8  # from linux/fs.h


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    path = tmp_path_factory.mktemp("fast") / "a.h5"
    return write(path, VALUES, chunks=(1000, 64), compression="lzf")


def opened(path):
    array = h5fast.open(path)["x"]
    array[...]  # from here on, its chunk index is known
    return array


def test_a_cached_row_needs_no_job(chunked):
    array = opened(chunked)
    array[1000]
    with counting() as spent:
        for row in range(1001, 1011):
            assert_same(array[row], VALUES[row])
    assert (spent["jobs"], spent["cache_hits"], spent["bytes_read"]) == (0, 10, 0)


@pytest.mark.parametrize(
    ("key", "is_plain"),
    [
        *((key, True) for key in (np.s_[5, 3:], np.s_[9:2000:7], np.array([7, -3]), [3, 7])),
        *((key, True) for key in (np.s_[..., np.uint8(3)], np.s_[: np.int32(4), [5, -1]])),
        *((key, False) for key in (np.array([7, 3], "i4"), np.arange(40_000) < 3)),
    ],
    ids=str,
)
def test_plain_selections_are_not_parsed_in_python(chunked, key, is_plain):
    array = opened(chunked)
    with counting() as spent:
        assert_same(array[key], VALUES[key])
        assert_same(array.read_many([key, 4])[0], VALUES[key])
    assert (spent["jobs"], spent["plain_reads"]) == (2, 2 * is_plain)


def read_slowly(array, key, expected, threads=1, **faults):
    _core.clear_cache()
    _core.inject_faults(delay_us=20_000, **faults)
    try:
        with counting() as spent:
            assert_same(array.read(key, threads=threads), expected[key])
    finally:
        _core.inject_faults()
    return spent["jobs_widened"], spent["jobs_narrowed"]


def test_slow_storage_gets_more_threads(chunked):
    array = opened(chunked)
    for _ in range(2):
        assert read_slowly(array, np.s_[:], VALUES) == (1, 0)


def test_a_stream_gives_back_threads_that_slow_it_down(tmp_path):
    values = np.repeat(np.arange(1040, dtype="i4"), 2**15).reshape(1040, -1)
    array = opened(write(tmp_path / "a.h5", values, chunks=(2, 2**15), compression="lzf"))
    assert read_slowly(array, np.s_[::50], values) == (1, 0)
    # What scattered reads gained is no reason for a stream to start wide.
    assert read_slowly(array, np.s_[:], values, readers_collide=True) == (1, 1)


def test_a_stream_with_nothing_to_decode_starts_with_one_reader(tmp_path):
    values = np.repeat(np.arange(1040, dtype="i4"), 2**15).reshape(1040, -1)
    array = opened(write(tmp_path / "a.h5", values))
    # From two readers to one, then to four, and back.
    assert read_slowly(array, np.s_[:], values, threads=2, readers_collide=True) == (1, 2)


def test_threads_that_share_short_rows_have_their_own_descriptors(tmp_path):
    array = h5fast.open(write(tmp_path / "a.h5", VALUES))["x"]
    rows = np.random.default_rng(0).integers(len(VALUES), size=1000)
    for key, threads, expected in (rows, 2, True), (rows, 1, False), (np.s_[:], 2, False):
        _core.clear_cache()
        with counting() as spent:
            assert_same(array.read(key, threads=threads), VALUES[key])
        assert bool(spent["tasks_on_own_descriptor"]) == expected


def test_a_narrow_column_is_read_in_long_stretches(tmp_path):
    array = h5fast.open(write(tmp_path / "a.h5", VALUES))["x"]
    with counting() as spent:
        assert_same(array[:, 5], VALUES[:, 5])
    assert spent["lines_read_as_one"] == len(VALUES)


def read_nonblocking(descriptor, offset):
    """Return the errno of `preadv2` with RWF_NOWAIT, or 0. Some builds of Python lack that call."""
    buffer = ctypes.create_string_buffer(1)
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
    preadv2 = ctypes.CDLL(None, use_errno=True).preadv2
    size = preadv2(descriptor, iovec, 1, ctypes.c_int64(offset), RWF_NOWAIT)
    return ctypes.get_errno() if size < 0 else 0


@pytest.mark.linux("reads that do not wait")
def test_cold_scattered_rows_are_asked_for_together(tmp_path):
    path = write(tmp_path / "a.h5", VALUES)
    array, rows = h5fast.open(path)["x"], np.arange(39_000, 5000, -500)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        error_number = read_nonblocking(file.fileno(), 8192)
    if error_number == 0:
        pytest.skip("this file system keeps its files in memory")
    if error_number == errno.EOPNOTSUPP:
        pytest.skip("this file system has no reads that do not wait")
    assert error_number == errno.EAGAIN
    with counting() as spent:
        assert_same(array[rows], VALUES[rows])
    assert spent["reads_overlapped"] > 0
