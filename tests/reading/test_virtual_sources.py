"""Missing sources and cycles in virtual datasets, at any depth."""

import io
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from oracle import assert_same, h5py_read, through_pickle, write, write_virtual

import h5fast

TOPOLOGIES = ["direct", "nested", "prefix", "pattern"]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_interleaved_patterns(path, file_patterns):
    properties, limit = h5p.create(h5p.DATASET_CREATE), (h5s.UNLIMITED,)
    for index, pattern in enumerate(file_patterns):
        target = h5s.create_simple((0,), limit)
        target.select_hyperslab((2 * index,), limit, (2 * len(file_patterns),), (2,))
        properties.set_virtual(target, pattern.encode(), b"x", h5s.create_simple((2,)))
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"x", h5t.STD_I32LE, h5s.create_simple((0,), limit), properties)


def write_topology(topology, monkeypatch):
    """In top.h5, rows 0:2 come from a0.h5 and rows 2:4 from b0.h5."""
    for path in ("a0.h5", "b0.h5", "a1.h5"):
        write(path, np.array([1, 2], "i4"), compression="gzip")
    sources = [("a0.h5", "x"), ("b0.h5", "x")]
    if topology == "nested":
        write_virtual("middle.h5", sources[1:])
        sources[1] = "middle.h5", "x"
    if topology == "prefix":
        monkeypatch.setenv("HDF5_VDS_PREFIX", os.getcwd())
    if topology == "pattern":
        write_interleaved_patterns("top.h5", ["a%b.h5", "b%b.h5"])
    else:
        write_virtual("top.h5", sources)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_complete_sources_pass_every_check(topology, monkeypatch):
    write_topology(topology, monkeypatch)
    expected = h5py_read("top.h5", "x")
    dataset = h5fast.Dataset("top.h5", "x")
    assert_same(np.concatenate(list(h5fast.Loader(dataset, 3))), expected)
    assert through_pickle(dataset)[3] == 2
    assert_same(h5py_read(h5fast.repack("top.h5", "copy.h5").path, "x"), expected)
    report = h5fast.verify("top.h5")
    assert (report.ok, report.notes, report.chunks) == (True, [], len(expected) // 2)
    explanation = h5fast.explain("top.h5", "x")
    assert explanation.filters == ("deflate",)
    assert explanation.stored_bytes == report.chunks * h5fast.explain("a0.h5", "x").stored_bytes


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("missing", ["file", "dataset"])
def test_missing_source_raises_except_in_plain_read(topology, missing, monkeypatch):
    write_topology(topology, monkeypatch)
    os.remove("b0.h5")
    if missing == "dataset":
        write("b0.h5", [0], "other")
    with pytest.warns(UserWarning, match=r"b0\.h5"):
        assert_same(h5fast.read("top.h5", "x"), h5py_read("top.h5", "x"))
    dataset = h5fast.Dataset("top.h5", "x")
    for read in (
        lambda: dataset[2],
        lambda: list(h5fast.Loader(dataset, 2)),
        lambda: h5fast.Dataset(["a0.h5", "top.h5"], "x")[4],
        lambda: h5fast.repack("top.h5", "copy.h5"),
    ):
        with pytest.raises(OSError, match=r"'x' in 'b0\.h5'\. Restore"):
            read()
    assert not os.path.exists("copy.h5")
    (fault,) = h5fast.verify("top.h5").faults
    assert "b0.h5" in fault.cause
    if topology in ("direct", "nested"):
        assert dataset[1] == 2


@pytest.mark.parametrize("topology", ["direct", "nested"])
def test_missing_source_raises_in_function_dataset(topology, monkeypatch):
    write_topology(topology, monkeypatch)
    os.remove("b0.h5")
    array = h5fast.open("top.h5")["x"]
    dataset = h5fast.Dataset.from_function(lambda index: {"x": array.lazy[index]}, 4)
    assert dataset[1] == {"x": 2}
    for read in lambda: dataset[2], lambda: list(h5fast.Loader(dataset, 2)):
        with pytest.raises(OSError, match=r"'x' in 'b0\.h5'\. Restore"):
            read()


def test_dataset_detects_nested_source_removed_after_first_read(monkeypatch):
    write_topology("nested", monkeypatch)
    dataset = h5fast.Dataset("top.h5", "x")
    assert dataset[3] == 2
    os.remove("b0.h5")
    with pytest.raises(h5fast.FileChangedError, match=r"b0\.h5"):
        dataset[3]


def test_unmapped_region_of_nested_source_is_ignored():
    write("a.h5", np.array([1, 2], "i4"))
    write_virtual("middle.h5", [("a.h5", "x"), ("absent.h5", "x")])
    layout = h5py.VirtualLayout((2,), "i4")
    layout[:] = h5py.VirtualSource("middle.h5", "x", (4,))[:2]
    with h5py.File("top.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert h5fast.Dataset("top.h5", "x")[1] == 2


def write_cycle(kind):
    if kind == "two files":
        write_virtual("other.h5", [("top.h5", "x")])
    if kind == "link":
        with h5py.File("other.h5", "w") as file:
            file["x"] = h5py.ExternalLink("top.h5", "x")
    source = {"same file": ".", "own name": "top.h5"}.get(kind, "other.h5")
    return write_virtual("top.h5", [(source, "x")])


@pytest.mark.parametrize("kind", ["same file", "own name", "two files", "link"])
def test_cycle_raises(kind):
    path = write_cycle(kind)
    write("plain.h5", np.array([1, 2], "i4"))
    for read in (
        lambda: h5fast.read(path, "x"),
        lambda: h5fast.read(["plain.h5", path], "x"),
        lambda: h5fast.open(path)["x"].astype("f8")[0],
        lambda: h5fast.open(path)["x"]._store.version(),
        lambda: h5fast.Dataset(path, "x")[0],
        lambda: h5fast.explain(path, "x"),
        lambda: h5fast.repack(path, "copy.h5"),
        lambda: h5fast.tools.compare_speed(path),
    ):
        with pytest.raises(OSError, match=r"cyclic virtual dataset: .*top\.h5.* -> "):
            read()
    (fault,) = h5fast.verify(path, against_h5py=True).faults
    assert "cyclic" in fault.cause
    assert "cyclic" in h5fast.tools.explain_file(path).errors["/x"]


@pytest.mark.parametrize("options", [{"mode": "r+"}, {"driver": "core"}, {}])
def test_cycle_raises_for_open_h5py_dataset(options):
    path = write_cycle("same file")
    with h5py.File(path if options else io.BytesIO(Path(path).read_bytes()), **options) as file:
        for key in 0, ...:
            with pytest.raises(OSError, match="cyclic"):
                h5fast.Array(file["x"])[key]


def test_cycle_raises_for_file_object_and_xarray():
    path = write_cycle("same file")
    with pytest.raises(OSError, match="cyclic"):
        h5fast.read(io.BytesIO(Path(path).read_bytes()), "x")
    with h5py.File(path, "a") as file:
        file["x"].make_scale()  # xarray reads a coordinate when it opens the file
    with pytest.raises(OSError, match="cyclic"):
        pytest.importorskip("xarray").open_dataset(path, engine="h5fast").load()


def test_cycle_of_scalars_raises():
    properties, space = h5p.create(h5p.DATASET_CREATE), h5s.create(h5s.SCALAR)
    properties.set_virtual(space, b".", b"x", space)
    with h5py.File("top.h5", "w") as file:
        h5d.create(file.id, b"x", h5t.STD_I32LE, space, properties)
    for read in lambda: h5fast.read("top.h5", "x"), lambda: h5fast.repack("top.h5", "copy.h5"):
        with pytest.raises(OSError, match="cyclic"):
            read()
    assert "cyclic" in h5fast.verify("top.h5").faults[0].cause


def test_self_reference_without_cycle_matches_h5py():
    write("top.h5", np.array([1, 2], "i4"), "data")
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:2] = h5py.VirtualSource(".", "data", (2,))
    layout[2:] = h5py.VirtualSource(".", "x", (4,))[:2]
    with h5py.File("top.h5", "a") as file:
        file.create_virtual_dataset("x", layout)
    assert_same(h5fast.read("top.h5", "x"), h5py_read("top.h5", "x"))
    assert h5fast.verify("top.h5").ok
