from pathlib import Path

import h5py
import numpy as np
import pytest
from oracle import assert_same, h5py_read, run_python, write

import h5fast

FIXTURE = Path(__file__).parents[1] / "fixtures" / "repacked_v1.h5"


def shards(folder, lengths, first=0):
    """Shard `n` counts from `100 * n`."""
    return [
        write(folder / f"part-{n}.h5", 100 * n + np.arange(length), "g/x")
        for n, length in enumerate(lengths, first)
    ]


def windows(path, name="g/x"):
    dataset = h5fast.Dataset(path, name, window=3, stride=1)
    return [dataset[i].tolist() for i in range(len(dataset))]


def test_windows_stay_inside_their_sources(tmp_path):
    paths = shards(tmp_path, [4, 0, 2, 3])
    for path in paths:
        with h5py.File(path, "a") as file:
            file["alias"], file["soft"] = file["g/x"], h5py.SoftLink("g/x")
    h5fast.repack(tmp_path / "part-*.h5", tmp_path / "all.h5")
    for name in "g/x", "alias", "soft":
        assert windows(tmp_path / "all.h5", name) == [[0, 1, 2], [1, 2, 3], [300, 301, 302]]


def test_the_format_of_the_record_is_pinned(tmp_path):
    h5fast.repack(shards(tmp_path, [4, 0, 2, 3]), tmp_path / "all.h5")
    for path in FIXTURE, tmp_path / "all.h5":
        with h5py.File(path) as file:
            record = file["h5fast_sources"]
            assert record.attrs["version"] == 1
            assert list(record["names"].asstr()) == [f"part-{n}.h5" for n in range(4)]
            assert_same(record["rows/g/x"][...], np.array([[0, 4], [4, 4], [4, 6], [6, 9]]))
        assert windows(path) == [[0, 1, 2], [1, 2, 3], [300, 301, 302]]


@pytest.mark.filterwarnings("ignore:the sources differ")
def test_joined_files_keep_their_ranges_and_own_values_when_repacked_again(tmp_path):
    paths = shards(tmp_path, [3, 4, 3, 5, 3])
    for number, path in enumerate(paths):
        write(path, number, "patient")
    h5fast.repack(paths[:2], tmp_path / "a.h5")
    h5fast.repack(paths[3:], tmp_path / "b.h5")
    h5fast.repack([tmp_path / "a.h5", paths[2], tmp_path / "b.h5"], tmp_path / "c.h5")
    h5fast.repack(tmp_path / "c.h5", tmp_path / "d.h5", compression="zstd")
    assert windows(tmp_path / "d.h5") == windows(paths)
    with h5py.File(tmp_path / "d.h5") as file:
        assert list(file["h5fast_sources/names"].asstr()) == [path.name for path in paths]
        assert [file[f"h5fast_sources/own/{n}/patient"][()] for n in range(1, 5)] == [1, 2, 3, 4]


def test_differing_attributes_and_scalars_are_set_aside(tmp_path):
    paths = shards(tmp_path, [2, 2, 2])
    for path, site in zip(paths, "aab", strict=True):
        with h5py.File(path, "a") as file:
            file["rate"], file["site"] = 500, site
            file.attrs["site"] = file["g/x"].attrs["site"] = file["site"].attrs["note"] = site
    with pytest.warns(UserWarning, match="differ in attribute 'site' of '/'"):
        h5fast.repack(paths, tmp_path / "all.h5")
    with h5py.File(tmp_path / "all.h5") as file:
        assert (file["rate"][()], file["site"][()], file.attrs["site"]) == (500, b"a", "a")
        assert list(file["h5fast_sources/own"]) == ["2"]
        own = file["h5fast_sources/own/2"]
        assert own.attrs["site"] == own["g/x"].attrs["site"] == own["site"].attrs["note"] == "b"
        assert own["site"][()] == b"b" and "rate" not in own


def test_sources_may_differ_in_storage_and_byte_order(tmp_path):
    values = np.arange(60).reshape(20, 3)
    paths = [
        write(tmp_path / "0.h5", np.zeros(0)),
        write(tmp_path / "1.h5", values[:5].astype(">i4"), chunks=(2, 2), compression="lzf"),
        write(tmp_path / "2.h5", values[5:9].astype("<i4")),
        write(tmp_path / "3.h5", values[9:].astype(">i4"), scaleoffset=0),
    ]
    h5fast.repack(paths, tmp_path / "all.h5", chunks=(4, 2))
    assert_same(h5py_read(tmp_path / "all.h5", "x"), values.astype(">i4"))


def test_strings_and_references_join(tmp_path):
    paths = shards(tmp_path, [1, 500])
    for path in paths:
        with h5py.File(path, "a") as file:
            file["words"] = [path.name] * len(file["g/x"])
            file["refs"] = np.array([file["words"].ref], h5py.ref_dtype)
    h5fast.repack(paths, tmp_path / "all.h5")
    with h5py.File(tmp_path / "all.h5") as file:
        assert list(file["words"].asstr()) == ["part-0.h5"] + ["part-1.h5"] * 500
        assert [file[ref].name for ref in file["refs"]] == ["/words"] * 2


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("x", np.zeros((2, 4)), r"rows of shape \(4,\)"),
        ("x", np.zeros((2, 3), "f4"), "type float32"),
        ("x", 1.0, "no axes"),
        ("y", np.zeros((2, 3)), "no such object"),
    ],
)
def test_sources_that_cannot_join(tmp_path, name, values, message):
    paths = write(tmp_path / "a.h5", np.zeros((2, 3))), write(tmp_path / "b.h5", values, name)
    with pytest.raises(ValueError, match=rf"cannot join '/x' in '.*b\.h5'.*{message}"):
        h5fast.repack(paths, tmp_path / "all.h5")


@pytest.mark.parametrize("lacking", [0, 1, None])
def test_rows_under_another_scale_factor_are_refused(tmp_path, lacking):
    paths = shards(tmp_path, [2, 2])
    for number, path in enumerate(paths):
        with h5py.File(path, "a") as file:
            if number != lacking:
                file["g/x"].attrs["scale_factor"] = number + 1.5
    with pytest.raises(ValueError, match="scale_factor"):
        h5fast.repack(paths, tmp_path / "all.h5")


def test_more_sources_than_descriptors(tmp_path):
    shards(tmp_path, [3] * 300)
    script = """
        import resource, sys, h5fast
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        h5fast.repack(*sys.argv[1:])
    """
    run_python(script, tmp_path / "part-*.h5", tmp_path / "all.h5")
    expected = (100 * np.arange(300)[:, None] + np.arange(3)).ravel()
    assert_same(h5py_read(tmp_path / "all.h5", "g/x"), expected)
