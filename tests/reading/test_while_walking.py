"""A large first read, which decodes while the chunk index is still being walked."""

import time

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, h5py_read

import h5fast
from h5fast import _core
from h5fast._catalog import recent
from h5fast._hdf5 import library

ROWS = 8001
VALUES = np.arange(ROWS * 9, dtype=">i4").reshape(ROWS, 9)
CHUNKS = 4001 * 3


def write(path, written=np.s_[:], values=VALUES, **options):
    libver = options.pop("libver", None)
    with h5py.File(path, "w", libver=libver) as file:
        dataset = file.create_dataset(
            "x", values.shape, values.dtype, chunks=(2, 4), fletcher32=True, **options
        )
        for rows in written if isinstance(written, list) else [written]:
            dataset[rows] = values[rows]
    return path


def first_read(path, key=..., threads=3, **options):
    recent.kept.clear()
    _core.clear_cache()  # all indexes share the chunks of a file that is 2 s old
    with counting() as spent:
        values = h5fast.read(path, "x", key, threads=threads, **options)
    return values, spent


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("walk") / "a.h5")


@pytest.mark.parametrize(
    "key",
    [..., np.s_[1501:7777], np.s_[::-3], np.s_[7:, [8, 0]], np.arange(ROWS)[::-1] * 7 % ROWS],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_it_is_one_job_with_the_right_values(path, key, threads):
    values, spent = first_read(path, key, threads)
    assert_same(values, VALUES[key])
    assert spent["jobs"] == 1


def test_a_long_walk_is_native_and_keeps_few_nodes(path, monkeypatch):
    walk, cache_sizes = library.chunk_iter, []

    def walk_and_note(dataset, into):
        cache_sizes.append(h5py.h5i.get_file_id(dataset).get_mdc_config().max_size)
        return walk(dataset, into)

    monkeypatch.setattr(library, "chunk_iter", walk_and_note)
    with h5py.File(path) as file:
        usual = file.id.get_mdc_config().max_size
        assert_same(h5fast.Array(file["x"])[...], VALUES)
        assert file.id.get_mdc_config().max_size == usual
    assert cache_sizes == [128 * 2**10]


def test_a_short_walk_needs_no_second_opening(tmp_path, monkeypatch):
    array = h5fast.open(write(tmp_path / "a.h5", values=VALUES[:20]))["x"]
    monkeypatch.setattr(h5py, "File", None)
    assert_same(array[...], VALUES[:20])


def test_chunks_are_decoded_before_the_walk_returns(path, monkeypatch):
    walk = library.chunk_iter

    def walk_and_linger(*arguments):
        before, finished = _core.counters()["chunks_decoded"], walk(*arguments)
        for _ in range(6000):
            if _core.counters()["chunks_decoded"] > before:
                return finished
            time.sleep(0.01)
        pytest.fail("nothing was decoded")

    monkeypatch.setattr(library, "chunk_iter", walk_and_linger)
    values, spent = first_read(path)
    assert_same(values, VALUES)
    assert spent["chunks_decoded"] == CHUNKS


def test_each_chunk_is_decoded_once_into_any_output(path):
    out = np.zeros((ROWS, 18), VALUES.dtype)[::-1, ::2]
    _, spent = first_read(path, out=out)
    assert_same(out, VALUES)
    assert spent["chunks_decoded"] == CHUNKS


@pytest.mark.parametrize(
    "written", [[np.s_[2:]], [np.s_[:3000], np.s_[3002:]], [np.s_[:8000]], [np.s_[:0]]]
)
def test_a_gap_makes_it_start_again(tmp_path, written):
    path = write(tmp_path / "a.h5", written, fillvalue=-1)
    assert_same(first_read(path)[0], h5py_read(path, "x"))


@pytest.mark.parametrize("maxshape", [None, (None, 9), (None, None), (ROWS, None), (9000, 20)])
def test_each_kind_of_chunk_index(tmp_path, maxshape):
    path = write(
        tmp_path / "a.h5", [np.s_[4000:], np.s_[:4000]], libver="latest", maxshape=maxshape
    )
    values, spent = first_read(path)
    assert_same(values, VALUES)
    assert spent["chunks_decoded"] == CHUNKS


def test_members_of_a_record(tmp_path):
    records = np.rec.fromarrays([VALUES, -VALUES, VALUES / 2], names="a,b,c").view(np.ndarray)
    path = write(tmp_path / "a.h5", values=records)
    assert_same(first_read(path, ("c", "a"))[0], h5py_read(path, "x", ("c", "a")))


@pytest.mark.parametrize("row", [0, 8000])
def test_a_damaged_chunk_is_named(tmp_path, row):
    path = write(tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((row, 4), bytes(range(36)))
    with pytest.raises(h5fast.CorruptDataError) as caught:
        first_read(path)
    assert caught.value.chunk == (row, 4)


def test_the_callers_file_keeps_its_metadata_cache(path):
    with h5py.File(path) as file:
        before = file.id.get_mdc_size()[:2], file.id.get_mdc_config().max_size
        assert_same(h5fast.Array(file["x"])[...], VALUES)
        assert (file.id.get_mdc_size()[:2], file.id.get_mdc_config().max_size) == before
