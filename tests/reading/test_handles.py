"""`File`, `Array` and `read` as users meet them."""

import os
import pickle
import shutil
import time

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, is_native, run_python, through_pickle, write

import h5fast
from h5fast import _core
from h5fast._catalog import recent

VALUES = np.arange(40_000, dtype="f4").reshape(4000, 10)


@pytest.fixture
def path(tmp_path):
    path = write(tmp_path / "a.h5", VALUES, chunks=(100, 10), compression="gzip")
    with h5py.File(path, "a") as file:
        file["group/y"] = np.arange(4000)
        file.attrs["title"], file["x"].attrs["unit"], file["group"].attrs["n"] = "t", "mV", 3
    return path


@pytest.fixture
def settled(monkeypatch):
    """As if the files were old enough for `read` to keep their indexes."""
    monkeypatch.setattr(recent, "SETTLED_NS", 0)


def test_a_file_is_a_mapping(path):
    with h5fast.open(path) as file:
        assert (list(file), len(file), list(file["group"])) == (["group", "x"], 2, ["y"])
        assert "group/y" in file and "z" not in file and file.get("z") is None
        assert (dict(file.attrs), file["x"].attrs["unit"], file["group"].attrs["n"]) == (
            {"title": "t"},
            "mV",
            3,
        )
        assert file["group"]["y"].name == "/group/y" and file["group"]["/x"].shape == (4000, 10)
        found = {}
        file.visititems(lambda name, member: found.update({name: type(member)}))
        assert found == {"group": h5fast.File, "group/y": h5fast.Array, "x": h5fast.Array}


def test_an_array_looks_like_a_dataset(path):
    array = h5fast.open(path)["x"]
    assert (array.chunks, len(array), array.ndim, array.size, array.nbytes) == (
        (100, 10),
        4000,
        2,
        40_000,
        160_000,
    )
    assert_same(np.asarray(array), VALUES)
    assert_same(np.asarray(array, "f8"), VALUES.astype("f8"))
    assert_same(np.stack(list(array)), VALUES)


def test_errors_name_the_cause(path, tmp_path):
    (tmp_path / "text.h5").write_text("not HDF5")
    for error, match, arguments in [
        (FileNotFoundError, "absent.h5", (tmp_path / "absent.h5", "x")),
        (FileNotFoundError, r"\*\.nc", (tmp_path / "*.nc", "x")),
        (IsADirectoryError, tmp_path.name, (tmp_path, "x")),
        (OSError, "text.h5", (tmp_path / "text.h5", "x")),
        (KeyError, "a.h5.*'/z'", (path, "z")),
        (TypeError, "is a group", (path, "group")),
        (TypeError, "paths must be", (3, "x")),
        (ValueError, "empty", ([], "x")),
    ]:
        with pytest.raises(error, match=match):
            h5fast.read(*arguments)


def test_several_names_are_one_job(path):
    out = {"x": np.empty((3, 10), "f4")}
    with counting() as spent:
        result = h5fast.read(path, ["x", "group/y"], [9, 2, 2], out=out)
    assert spent["jobs"] == 1 and result["x"] is out["x"]
    assert_same(result["x"], VALUES[[9, 2, 2]])
    assert result["group/y"].tolist() == [9, 2, 2]


def test_a_loop_over_rows_decodes_each_chunk_once_and_survives_a_large_read(path, tmp_path):
    large = write(
        tmp_path / "large.h5", np.ones((40, 2**20), "u1"), chunks=(1, 2**20), compression="lzf"
    )
    array = h5fast.open(path)["x"]
    _core.clear_cache()
    with counting() as spent:
        assert_same(np.stack([array[i] for i in range(4000)]), VALUES)
    assert spent["chunks_decoded"] == 40
    h5fast.read(large, "x", np.s_[:, 1:])
    with counting() as spent:
        assert_same(array[150], VALUES[150])
    assert spent["chunks_decoded"] == 0


@pytest.mark.parametrize(("size", "decoded"), [(0, "2"), (2**70, "1")])
def test_the_cache_can_be_turned_off_or_unlimited(path, size, decoded):
    script = """
        import sys, h5fast
        array = h5fast.open(sys.argv[1])["x"]
        array[0], array[1]
        print(h5fast._core.counters()["chunks_decoded"])
    """
    assert run_python(script, path, H5FAST_CACHE_BYTES=str(size)) == decoded


def test_a_large_index_is_walked_only_once_reads_have_paid_for_it(tmp_path):
    values = np.arange(2 * 20_000).reshape(-1, 2)
    array = h5fast.open(write(tmp_path / "a.h5", values, chunks=(1, 2), compression="lzf"))["x"]
    with counting() as spent:
        assert_same(array[[7, 19_999]], values[[7, 19_999]])
    assert spent["chunks_decoded"] == 2 and array._store._walked is None
    for i in range(30):
        assert_same(array[i], values[i])
    assert array._store._walked is not None


def test_read_reuses_the_index_but_sees_a_rewrite(path, settled):
    h5fast.read(path, "x", 5)
    with counting() as spent:
        h5fast.read(path, "x", 6)
    assert spent["cache_hits"] == 1
    before = path.stat()
    time.sleep(0.02)
    with h5py.File(path, "r+") as file:
        file["x"][5] = 0
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not h5fast.read(path, "x", 5).any()


def test_read_sees_what_this_process_has_not_flushed(path, settled):
    h5fast.read(path, "x", 5)
    with h5py.File(path, "r+") as file:
        file["x"][5] = -1
        assert h5fast.read(path, "x", 5).tolist() == [-1] * 10


def test_a_handle_notices_that_this_process_resized_its_dataset(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=VALUES, maxshape=(None, None))
        array = h5fast.open(tmp_path / "a.h5")["x"]
        assert_same(array[3], VALUES[3])
        dataset.resize((4000, 1))
        with pytest.raises(h5fast.FileChangedError):
            array[3]


def test_a_handle_from_a_writer_notices_another_type(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = h5fast.Array(file.create_dataset("x", data=[0, 1]))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [0.5, 1.5]
    with pytest.raises(h5fast.FileChangedError):
        array[...]


def test_a_stale_h5py_handle_does_not_mislead_read(path, tmp_path):
    other = write(tmp_path / "b.h5", np.ones(999), "first")
    write(other, VALUES[::-1], chunks=(100, 10), compression="gzip")
    stale = h5py.File(path)["x"]
    assert_same(stale[...], VALUES)
    shutil.copyfile(other, path)
    with counting() as spent:
        assert_same(h5fast.read(path, "x"), VALUES[::-1])
    assert spent["chunks_decoded"] == 40


def test_links_that_lead_nowhere(path):
    with h5py.File(path, "a") as file:
        file["latest"] = h5py.SoftLink("/gone")
    file = h5fast.open(path)
    assert "latest" in file and dict(file.items())["latest"] is None
    with pytest.raises(KeyError, match="latest"):
        file["*/y"]


def test_nothing_blocks_a_later_writer_or_stays_open(path, edge_files, tmp_path, settled):
    for name in ("links.h5", "link_target.h5"):
        shutil.copy(edge_files / name, tmp_path)
    descriptors = os.listdir("/dev/fd")
    h5fast.read(path, "x")
    assert len(os.listdir("/dev/fd")) <= len(descriptors)
    arrays = [h5fast.open(path)["x"], h5fast.open(tmp_path / "links.h5")["external"]]
    assert all(array[0].size for array in arrays)
    script = "import sys, h5py; [h5py.File(each, 'r+').close() for each in sys.argv[1:]]"
    run_python(script, path, tmp_path / "link_target.h5")


def test_wrapping_an_h5py_dataset(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with h5py.File(path.name, locking=False) as file:
        monkeypatch.chdir("/")
        array = h5fast.Array(file["x"])
        assert array.attrs["unit"] == "mV"
    with counting() as spent:
        assert_same(through_pickle(array)[...], VALUES)
    assert spent["chunks_decoded"] == 40


def test_wrapping_a_dataset_in_memory_or_being_written(path):
    with h5py.File("memory", "w", driver="core", backing_store=False) as file:
        dataset = file.create_dataset("x", data=[1, 2], maxshape=(None,))
        array = h5fast.Array(dataset)
        dataset.resize((3,))
        assert array[::-1].tolist() == [0, 2, 1]
        with pytest.raises(TypeError, match="no path"):
            pickle.dumps(array)
    with open(path, "rb") as stream, h5py.File(stream) as file:
        assert_same(h5fast.Array(file["x"])[[3, 1]], VALUES[[3, 1]])


@pytest.mark.parametrize(
    "name",
    [
        "with space.h5",
        "é心.hdf5",
        "run[1]/a[b].h5",
        "no_extension",
        "a*.dat",
        pytest.param(os.fsdecode(b"\xff.h5"), marks=pytest.mark.linux("names that are not UTF-8")),
    ],
)
def test_odd_paths(path, tmp_path, name):
    odd = tmp_path / name
    odd.parent.mkdir(exist_ok=True)
    path.rename(odd)
    assert_same(h5fast.read(str(odd), "x"), VALUES)
    assert_same(h5fast.read([odd, odd], "x", 4001), VALUES[1])
    assert is_native(odd, "x")


def test_home_symlinks_and_a_change_of_folder(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/link.h5").symlink_to(path)
    (tmp_path / "short").symlink_to(tmp_path / "deep/er")
    monkeypatch.chdir(tmp_path)
    files = [h5fast.open(each) for each in ("~/a.h5", "~/*.h5", "a.h5", "short/../link.h5")]
    monkeypatch.chdir("/")
    for file in files:
        assert_same(file["x"][...], VALUES)


def test_a_pickle_is_refused_once_the_file_is_other(path):
    pickled = pickle.dumps(h5fast.open(path)["x"])
    path.unlink()
    write(path, VALUES + 1, chunks=(100, 10), compression="gzip")
    with pytest.raises(h5fast.FileChangedError, match=r"a\.h5"):
        pickle.loads(pickled)[0]


def test_progress(path, capsys):
    assert_same(h5fast.read(path, "x", progress=True), VALUES)
    assert "100%" in capsys.readouterr().err


def test_importing_brings_no_extras():
    extras = {"torch", "pandas", "pyarrow", "dask", "xarray", "hdf5plugin"}
    assert run_python(f"import sys, h5fast; print({extras} & set(sys.modules))") == "set()"


def test_native_filters_need_no_plugin_and_others_name_it(edge_files):
    script = """
        import sys
        sys.modules["hdf5plugin"] = None
        import h5fast
        assert h5fast.read(sys.argv[1], "zstd").any()
        try:
            h5fast.read(sys.argv[1], "bzip2")
        except OSError as error:
            print(error)
        del sys.modules["hdf5plugin"]
        assert h5fast.read(sys.argv[1], "bzip2").any()
    """
    # Importing netCDF4, as other tests do, points the variable at its own bzip2 filter.
    message = run_python(script, edge_files / "zstd_and_bzip2.h5", HDF5_PLUGIN_PATH=str(edge_files))
    assert "307 (bzip2)" in message and "pip install hdf5plugin" in message


def test_one_read_of_more_than_4_gib(tmp_path):
    """The file is sparse, but the result is not."""
    size = 2**32 + 2**21
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 3 * size:
        pytest.skip("too little memory")
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, size - 1]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (size,), "u1", fill_time="never")
        for value, at in enumerate(marks, 1):
            dataset[at] = value
    with counting() as spent:
        result = h5fast.read(tmp_path / "a.h5", "x")
    assert spent["bytes_read"] == size
    assert result[marks].tolist() == [1, 2, 3, 4, 5, 6] and np.count_nonzero(result) == 6
