"""Many files, or many datasets of one file, as one array."""

import os

import h5py
import numpy as np
import pytest
from hypothesis import given
from oracle import assert_same, counting, run_python, write
from test_properties import keys, orthogonal

import h5fast

VALUES = np.arange(70 * 6, dtype="i4").reshape(70, 6)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """They differ in all that may differ, and sort wrongly as text."""
    folder = tmp_path_factory.mktemp("shards")
    write(folder / "part-1.h5", np.empty(0, "f8"))
    write(folder / "part-2.h5", VALUES[:9].astype(">i4"), chunks=(4, 6), compression="gzip")
    write(folder / "part-3.h5", VALUES[9:20])
    write(folder / "part-9.h5", VALUES[20:20])
    write(folder / "part-10.h5", VALUES[20:41], chunks=(5, 2), compression="lzf", shuffle=True)
    write(folder / "part-11.h5", VALUES[41:50].astype(">i4"), chunks=(2, 6), scaleoffset=0)
    write(folder / "target.h5", VALUES[50:])
    with h5py.File(folder / "part-12.h5", "w") as file:
        layout = h5py.VirtualLayout((20, 6), "i4")
        layout[:] = h5py.VirtualSource("target.h5", "x", (20, 6))
        file.create_virtual_dataset("x", layout)
    return folder


@pytest.fixture(scope="module")
def joined(shards):
    return h5fast.open(shards / "part-*.h5")["x"]


@given(keys(VALUES.shape, beyond_h5py=True))
def test_any_selection(joined, key):
    assert_same(joined[key], orthogonal(VALUES, key))


def test_one_job_spans_files_in_the_order_of_a_list(shards):
    with counting() as spent:
        result = h5fast.read([shards / f"part-{i}.h5" for i in (10, 2, 3, 2)], "x")
    assert_same(result, np.concatenate([VALUES[20:41], VALUES[:20], VALUES[:9]]))
    assert spent["jobs"] == 1


def test_cached_rows_come_in_native_order(shards):
    array = h5fast.open([shards / "part-2.h5", shards / "part-3.h5"])["x"]
    assert_same(np.stack([array[i] for i in range(20)]), VALUES[:20])


def test_the_part_that_h5py_reads_is_named(joined):
    assert "part-11.h5" in joined._store.reason()


@pytest.mark.parametrize(
    ("data", "name", "error", "match"),
    [
        (VALUES[:, :5], "x", ValueError, r"odd\.h5.*shape \(5,\)"),
        (VALUES.astype("f4"), "x", ValueError, r"odd\.h5.*float32"),
        (VALUES.astype(h5py.enum_dtype({"a": 0}, "i4")), "x", ValueError, r"odd\.h5.*'a'"),
        (3, "x", ValueError, r"odd\.h5.*scalar"),
        (VALUES, "y", KeyError, r"odd\.h5.*'/x'"),
    ],
)
def test_a_file_that_cannot_join_is_named(shards, tmp_path, data, name, error, match):
    with pytest.raises(error, match=match):
        h5fast.read([shards / "part-3.h5", write(tmp_path / "odd.h5", data, name)], "x")


@pytest.mark.filterwarnings("ignore:virtual dataset")
def test_a_missing_virtual_source_fills_only_its_own_rows(shards, tmp_path):
    with h5py.File(tmp_path / "v.h5", "w") as file:
        layout = h5py.VirtualLayout((2, 6), "i4")
        layout[:] = h5py.VirtualSource("absent.h5", "x", (2, 6))
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    paths = [tmp_path / "v.h5", shards / "part-11.h5", tmp_path / "v.h5"]
    assert h5fast.read(paths, "x", np.s_[[12, 2, 0], 0]).tolist() == [-1, 41 * 6, -1]


def test_members_must_mean_the_same(tmp_path):
    kinds = [h5py.enum_dtype({"a": i, "b": 1 - i}, "u1") for i in range(2)]
    paths = [write(tmp_path / f"{i}.h5", np.zeros(2, [("e", kinds[i])])) for i in range(2)]
    with pytest.raises(ValueError, match=r"1\.h5"):
        h5fast.read(paths, "x")


def test_a_file_that_this_process_is_writing_joins_but_is_not_saved(tmp_path):
    write(tmp_path / "0.h5", VALUES[:9])
    with h5py.File(tmp_path / "1.h5", "w") as file:
        file.create_dataset("x", data=VALUES[9:], maxshape=(None, 6))
        assert_same(h5fast.read(tmp_path / "*.h5", "x"), VALUES)
        with pytest.warns(UserWarning, match="open for writing"):
            assert_same(h5fast.open(tmp_path / "*.h5", index=tmp_path / "i")["x"][...], VALUES)
    assert not (tmp_path / "i").exists()


def test_variable_length_strings_join(tmp_path):
    paths = [write(tmp_path / f"{i}.h5", [f"{i}a", f"{i}b"]) for i in range(3)]
    paths.insert(1, write(tmp_path / "empty.h5", np.empty(0, h5py.string_dtype())))
    assert h5fast.read(paths, "x", [5, 0, 3]).tolist() == [b"2b", b"0a", b"1b"]


def test_a_reference_is_not_followed_in_another_file(edge_files):
    file = h5fast.open([edge_files / "object_types.h5"] * 2)
    with pytest.raises(TypeError, match="one file"):
        file[file["references"][1]]


def test_a_pattern_joins_the_datasets_of_each_file(tmp_path):
    path = tmp_path / "a.h5"
    for bed, rows in {"bed10": VALUES[30:], "bed2": VALUES[:30]}.items():
        write(path, rows, f"{bed}/ecg", compression="gzip")
    write(path, [1], "notes/text")
    write(path, [7], "t[0]")
    assert_same(h5fast.read(path, "*/ecg"), VALUES)
    assert_same(h5fast.open([path, path])["bed*/ecg"][65:75], np.roll(VALUES, 5, 0)[:10])
    assert h5fast.read(path, "t[0]").tolist() == [7]
    with pytest.raises(KeyError, match=r"a\.h5.*\*/eeg"):
        h5fast.read(path, "*/eeg")


def test_many_files_under_few_descriptors_and_in_several_processes(tmp_path):
    for i in range(200):
        write(tmp_path / f"{i}.h5", np.full((2, 3), i), compression="gzip")
    script = """
        import resource, sys, numpy, h5fast, h5fast._catalog.build
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        h5fast._catalog.build._FILES_WORTH_A_PROCESS = 50
        h5fast.set_threads(2)
        rows = numpy.random.default_rng(0).permutation(400)
        assert (h5fast.read(sys.argv[1] + "/*.h5", "x", rows)[:, 0] == rows // 2).all()
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime > 0
        try:
            h5fast.read(sys.argv[1] + "/*.h5", "y")
        except KeyError as error:
            print(error)
    """
    (tmp_path / "sitecustomize.py").write_text("print('a banner, as on clusters')")
    search = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    assert "0.h5" in run_python(script, tmp_path, PYTHONPATH=search)
