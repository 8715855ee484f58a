"""When `accelerate` takes a read, what it remembers, and how it is undone."""

import contextlib
import errno
import gc
import io
import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
from oracle import accelerated_eagerly, assert_same, counting, run_python, write

import h5fast
from h5fast import _core
from h5fast._accelerate import indexes

VALUES = np.arange(2**20, dtype="i4").reshape(256, 4096)
LAYOUT = {"chunks": (16, 4096), "compression": "gzip", "compression_opts": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("accelerate") / "a.h5", VALUES, **LAYOUT)


@pytest.fixture
def path(original, tmp_path):
    return shutil.copy(original, tmp_path / "a.h5")


@pytest.fixture
def accelerated():
    with h5fast.accelerate():
        yield


@pytest.fixture
def described(monkeypatch):
    """The names of the datasets that were indexed. Files count as settled at once."""
    names, describe = [], indexes.describe
    monkeypatch.setattr(indexes, "SETTLED_NS", 0)
    monkeypatch.setattr(indexes, "describe", lambda *each: names.append(each[2]) or describe(*each))
    return names


def is_native(dataset, key=..., values=VALUES):
    with counting() as spent:
        assert_same(dataset[key], values[key])
    return bool(spent["jobs"])


def methods():
    return dict(vars(h5py.Dataset)), dict(vars(h5py.File)), h5py._hl.files.make_fid


def test_it_nests_and_is_undone_in_any_order(path):
    before = methods()
    with h5py.File(path) as file:
        dataset = file["x"]
        with h5fast.accelerate():
            with h5fast.accelerate():
                assert is_native(dataset)
            assert is_native(dataset)
            lasting = h5fast.accelerate()
        assert is_native(dataset)
        with pytest.raises(KeyError), h5fast.accelerate():
            lasting.undo()
            lasting.undo()
            assert is_native(dataset)
            raise KeyError
        assert not is_native(dataset)
    assert methods() == before


def test_another_librarys_wrapper_outlasts_it(path, monkeypatch):
    monkeypatch.setattr(h5py.Dataset, "__getitem__", h5py.Dataset.__getitem__)
    with h5fast.accelerate():
        inner = h5py.Dataset.__getitem__
        outer = h5py.Dataset.__getitem__ = lambda self, key: inner(self, key)
    assert h5py.Dataset.__getitem__ is outer
    with h5py.File(path) as file:
        assert not is_native(file["x"])


@pytest.mark.parametrize(
    ("key", "gains"),
    [
        (np.s_[:], True),
        (np.s_[16:32], True),
        (np.s_[..., 100:3000], True),
        (list(range(0, 256, 2)), True),
        (np.s_[5], False),
        (np.s_[np.int64(5), 7], False),
        (np.s_[5:7], False),
        (np.s_[:, 7], False),  # h5py's cache holds all its chunks
        ([3, 9], False),
    ],
    ids=str,
)
def test_the_selection_decides(path, accelerated, key, gains):
    with h5py.File(path, rdcc_nbytes=2**23) as file:
        dataset = file["x"]
        assert is_native(dataset)
        assert is_native(dataset, key) == gains


def test_a_chunk_that_h5py_cannot_cache_is_decoded_once(path, accelerated):
    with h5py.File(path, rdcc_nbytes=2**10) as file:
        dataset = file["x"]
        dataset[...]
        with counting() as spent:
            assert [dataset[5, k] for k in range(50)] == VALUES[5, :50].tolist()
    assert spent["jobs"] == 50
    assert spent["chunks_decoded"] <= 1


def test_a_dataset_that_only_h5pys_cache_holds_goes_back_to_it(path, accelerated):
    with h5py.File(path, rdcc_nbytes=2**23) as file:
        dataset, taken = file["x"], []
        for _ in range(5):
            _core.clear_cache()
            taken.append(is_native(dataset))
    assert taken == [True, True, True, False, False]


def test_small_and_uncompressed_datasets_are_not_indexed(path, accelerated, described):
    write(path, VALUES, "raw")
    write(path, VALUES[:4], "small", compression="gzip")
    with h5py.File(path) as file:
        assert not is_native(file["raw"])
        assert not is_native(file["small"], values=VALUES[:4])
    assert not described


def test_an_index_is_made_once_it_pays_and_outlives_the_file(original, accelerated, described):
    taken = []
    for start in range(0, 256, 16):
        with h5py.File(original) as file:
            taken.append(is_native(file["x"], np.s_[start : start + 16]))
    assert taken == sorted(taken)
    assert 2 < taken.count(False) < 10
    assert described == ["/x"]


def test_a_young_file_is_indexed_for_each_opening(path, accelerated, described, monkeypatch):
    monkeypatch.setattr(indexes, "SETTLED_NS", 10**12)
    for _ in range(2):
        with h5py.File(path) as file:
            assert is_native(file["x"]) and is_native(file["x"])
    assert len(described) == 2


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("change", ["unlink", "replace", "rename", "swap_folder"])
def test_an_open_file_outlives_its_name(path, accelerated, described, change, indexed):
    other = write(path.with_name("b.h5"), -VALUES, **LAYOUT)
    with h5py.File(path) as file:
        dataset = file["x"]
        assert not indexed or is_native(dataset)
        if change == "unlink":
            path.unlink()
        elif change == "replace":
            other.replace(path)
        elif change == "rename":
            path.rename(path.with_name("c.h5"))
            other.rename(path)
        else:
            moved = path.parent.rename(f"{path.parent}-moved")
            path.parent.mkdir()
            (moved / "b.h5").rename(path)
        for each in (dataset, file["x"]):
            assert_same(each[...], VALUES)
            assert_same(np.asarray(each, "f8"), VALUES.astype("f8"))
        if change != "unlink":
            with h5py.File(path) as new:
                assert is_native(new["x"], values=-VALUES)
            assert_same(dataset[...], VALUES)


def test_a_stale_handle_leaves_no_index_for_the_new_content(path, accelerated, described):
    other = write(path.with_name("b.h5"), -VALUES, **LAYOUT | {"chunks": (32, 4096)})
    with h5py.File(path) as file:
        dataset = file["x"]
        dataset[0, 0]
        path.write_bytes(other.read_bytes())
        with h5py.File(path), contextlib.suppress(OSError):
            dataset[...]
    with h5py.File(path) as file:
        assert is_native(file["x"], values=-VALUES)


def test_a_file_that_can_change_is_left_to_h5py(path, accelerated):
    with h5py.File(path) as file:
        assert is_native(file["x"])
    with h5py.File(path, "r+") as writer, h5py.File(path) as reader:
        dataset = reader["x"]
        writer["x"][...] = -VALUES
        assert not is_native(dataset, values=-VALUES)
    with h5py.File(path, swmr=True) as file:
        assert not is_native(file["x"], values=-VALUES)
    with h5py.File(path) as file:
        assert is_native(file["x"], values=-VALUES)


def test_other_drivers_are_left_to_h5py(path, accelerated):
    with h5py.File(path, driver="stdio") as a, h5py.File(path, driver="core") as b:
        assert not is_native(a["x"]) and not is_native(b["x"])


def test_external_links_and_a_changed_working_folder(path, accelerated, monkeypatch):
    with h5py.File(path.with_name("link.h5"), "w") as file:
        file["x"] = np.zeros(3)
        file["y"] = h5py.ExternalLink("a.h5", "x")
    monkeypatch.chdir(path.parent)
    with h5py.File("link.h5") as file:
        dataset = file["y"]
        os.chdir("/")
        assert is_native(dataset)


def test_a_closed_dataset_raises_as_in_h5py(path):
    def errors():
        with h5py.File(path) as file:
            dataset, unread = file["x"], file["x"]
            dataset[...]
            rows = iter(dataset)
            next(rows)
        found = []
        for read in (lambda: dataset[...], lambda: unread[...], lambda: next(rows)):
            with pytest.raises(Exception) as caught:
                read()
            found.append((caught.type, str(caught.value)))
        return found

    expected = errors()
    with accelerated_eagerly():
        assert errors() == expected


def test_nothing_stays_open(path, accelerated):
    def is_open():
        return os.path.realpath(path) in [each.path for each in psutil.Process().open_files()]

    with h5py.File(path) as file:
        dataset = file["x"]
        assert is_native(dataset) and is_open()
    assert not is_open()
    gc.disable()
    try:
        assert is_native(h5py.File(path)["x"])
        assert not is_open()
    finally:
        gc.enable()
    h5py.File(path, "w").close()


def test_a_fault_of_the_system_is_left_to_h5py(path, accelerated):
    with h5py.File(path) as file:
        dataset = file["x"]
        assert is_native(dataset)
        _core.clear_cache()
        _core.inject_faults(error_number=errno.EIO)
        try:
            assert_same(dataset[...], VALUES)
        finally:
            _core.inject_faults()
        assert is_native(dataset)


def test_a_filter_that_h5py_lacks_still_raises(tmp_path):
    path = write(tmp_path / "a.h5", VALUES, chunks=(16, 4096), **hdf5plugin.Zstd())
    script = """
        import sys, h5fast, h5py
        h5fast.accelerate()
        try:
            h5py.File(sys.argv[1])["x"][...]
        except OSError:
            print("refused")
    """
    assert run_python(script, path, HDF5_PLUGIN_PATH=str(tmp_path)) == "refused"


def test_iteration_reads_ahead_a_little(path, accelerated):
    with h5py.File(path) as file:
        file["x"][...]
        _core.clear_cache()
        with counting() as first:
            assert next(iter(file["x"])).base is None
        with counting() as spent:
            assert_same(np.array(list(file["x"])), VALUES)
    assert first["chunks_decoded"] == 1
    assert 0 < spent["jobs"] < 8


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "gzip"])
def test_large_reads_of_variable_length_data(tmp_path, options):
    texts = np.array([f"cell é{i}" for i in range(30_000)], object)
    ragged = np.array([np.arange(i % 7, dtype="f4") for i in range(5000)], object)
    path = write(tmp_path / "a.h5", texts, "texts", dtype=h5py.string_dtype(), **options)
    write(path, ragged, "ragged", dtype=h5py.vlen_dtype("f4"), **options)
    for name, read in [
        ("texts", lambda x: x[:]),
        ("texts", lambda x: x.asstr()[5:]),
        ("texts", np.asarray),
        ("ragged", lambda x: x[...]),
        ("ragged", lambda x: np.array(list(x), object)),
    ]:
        with h5py.File(path) as file:
            expected = read(file[name])
            with h5fast.accelerate(), counting() as spent:
                assert_same(read(file[name]), expected)
        assert spent["collections_read"]


def test_a_subclass_iterates_over_its_own_rows(path, accelerated):
    class Sums(h5py.Dataset):
        def __getitem__(self, key):
            return super().__getitem__(key).sum()

    with h5py.File(path) as file:
        assert list(Sums(file["x"].id)) == VALUES.sum(1).tolist()


def test_the_tools_still_compare_with_h5py_itself(path):
    def jobs():
        with counting() as spent:
            assert h5fast.verify(path, against_h5py=True)
            assert h5fast.tools.compare_speed(path).equal
        return spent["jobs"]

    expected = jobs()
    with accelerated_eagerly():
        assert jobs() == expected


def test_threads_read_while_others_open_close_and_undo(path):
    def work(number):
        with h5fast.accelerate(), h5py.File(path) as own:
            key = np.s_[number : number + 200]
            assert_same((own["x"] if number % 2 else shared)[key], VALUES[key])

    before = methods()
    # A dataset that fits h5py's cache goes back to h5py if much is decoded during its reads.
    file = h5py.File(path, rdcc_nbytes=2**20)
    with file, ThreadPoolExecutor(4) as pool, counting() as spent:
        shared = file["x"]
        list(pool.map(work, range(24)))
    assert spent["jobs"] == 24
    assert methods() == before


def test_a_forked_child_reads_the_parents_dataset(path, accelerated):
    with h5py.File(path) as file:
        dataset = file["x"]
        assert is_native(dataset)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(not is_native(dataset))
        )
        child.start()
        child.join()
    assert child.exitcode == 0


def test_a_stock_data_loader(path, accelerated):
    data = pytest.importorskip("torch.utils.data")

    class Blocks(data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, number):
            with counting() as spent:
                block = dataset[16 * number : 16 * number + 16]
            return block, spent["jobs"]

    with h5py.File(path, rdcc_nbytes=2**20) as file:
        dataset = file["x"]
        loader = data.DataLoader(Blocks(), 4, num_workers=2, multiprocessing_context="fork")
        blocks, jobs = map(np.concatenate, zip(*loader, strict=True))
    assert_same(blocks.reshape(VALUES.shape), VALUES)
    assert jobs[-2:].all()


@pytest.mark.parametrize("through_buffer", [False, True])
def test_rewritten_bytes_io_gives_new_values(through_buffer):
    source = io.BytesIO()
    with h5py.File(source, "w") as file:
        offset = file.create_dataset("x", data=VALUES[:8]).id.get_offset()
    with accelerated_eagerly(), h5py.File(source) as file:
        dataset, rows = file["x"], list(range(8))
        assert is_native(dataset, rows) and is_native(dataset, rows)
        if through_buffer:
            source.getbuffer()[offset : offset + VALUES[:8].nbytes] = (-VALUES[:8]).tobytes()
        else:
            source.seek(offset)
            source.write((-VALUES[:8]).tobytes())
        assert_same(dataset[rows], -VALUES[:8])
        assert_same(file["x"][rows], -VALUES[:8])
