"""Indexing by pattern opens each dataset once, and finds what the general way finds."""

import h5py
import numpy as np
import pytest
from oracle import assert_same, write

import h5fast
from h5fast._catalog import build
from h5fast._hdf5 import describer, kept
from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.files import identity_of, opened
from h5fast._hdf5.name_patterns import PatternMatches
from h5fast._storage.identity import FileIdentity

STORAGE = [{}, {"compression": "gzip"}, {"chunks": (3,), "shuffle": True}]


@pytest.mark.parametrize("pattern", ["r*", "g*/x", "g*/?"])
def test_each_dataset_is_opened_once(tmp_path, monkeypatch, pattern):
    values = np.arange(12 * 5).reshape(12, 5)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for i, row in enumerate(values):
            file[f"g{i}/x"] = file.create_dataset(f"r{i}", data=row, **STORAGE[i % 3])
        file.create_group("rest"), file.create_group("gap")
    handle, names, real = h5fast.open(tmp_path / "a.h5"), [], kept.look_up
    monkeypatch.setattr(kept, "look_up", lambda *given: names.append(given[1]) or real(*given))
    monkeypatch.setattr(describer, "describe_in", None)
    assert_same(handle[pattern][...], values.ravel())
    datasets = [name for name in names if name[-1:] == b"x" or name[2:].isdigit() * (b"r" in name)]
    assert len([name for name in datasets if b"*" not in name]) == 12


@pytest.mark.parametrize(
    "link",
    [
        h5py.SoftLink("/absent"),
        h5py.ExternalLink("absent.h5", "/absent"),
        h5py.ExternalLink("a.h5", "/absent"),
    ],
    ids=["soft", "missing file", "missing object"],
)
@pytest.mark.parametrize("link_name", ["g1", "g1/x"])
def test_pattern_raises_on_dangling_link(tmp_path, link, link_name):
    path = write(write(tmp_path / "a.h5", [0], "g0/x"), [2], "g2/x")
    with h5py.File(path, "a") as file:
        file[link_name] = link
    for read in (
        lambda: h5fast.read(path, "g*/x"),
        lambda: h5fast.open(path, index=tmp_path / "index")["g*/x"],
        lambda: h5fast.Dataset(path, "g*/x"),
    ):
        with pytest.raises(KeyError, match=rf"'/{link_name}' in .*a link to '/absent'.*Restore"):
            read()
    assert "g*/x" in h5fast.open(path)
    assert h5fast.read(path, "g[!1]/x").tolist() == [0, 2]


def test_older_index_that_skipped_dangling_link_raises(tmp_path, monkeypatch):
    path, index = write(tmp_path / "a.h5", [0], "x0"), tmp_path / "index"
    with h5py.File(path, "a") as file:
        file["x1"] = h5py.ExternalLink("absent.h5", "x")
    matches = PatternMatches(["/x0"], [FileIdentity.absent(str(tmp_path / "absent.h5"))])
    with monkeypatch.context() as patch:
        patch.setattr(build, "matching_datasets", lambda _, __, test: test("/x0") and matches)
        h5fast.build_index(path, index, "x*")
    with pytest.raises(KeyError, match=r"absent\.h5"):
        h5fast.open(path, index=index)["x*"]


@pytest.mark.parametrize("mode", ["closed", "being written", "repacked"])
def test_the_short_cut_changes_no_description(tmp_path, mode):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        for i, options in enumerate([*STORAGE, {"chunks": (1,)}, {"scaleoffset": 0}]):
            made = file.create_dataset(f"x{i}", data=np.arange(20), dtype=">i2", **options)
            made.attrs["units"] = "m" * i
        file.create_dataset("x5", (20,), "f4", chunks=(10,), fillvalue=3)[:10] = 1
    if mode == "repacked":
        path = h5fast.repack([path, path], tmp_path / "joined.h5", chunks="keep").path
    with h5py.File(path, "a" if mode == "being written" else "r"), opened(str(path)) as file:
        identity = identity_of(file, str(path))
        for name in (f"/x{i}" for i in range(6)):
            both = (
                describer.Describer(file, identity, to_join=True)(name),
                describe_in(file, identity, name, to_join=True),
            )
            assert both[0].replace(chunk_table=None) == both[1].replace(chunk_table=None)
            assert np.array_equal(both[0].chunk_table, both[1].chunk_table)
            assert bool(both[0].breaks) == (mode == "repacked")
