"""The mappings that are read from a file are those that HDF5 reports."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5f, h5p, h5s, h5t
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, h5py_read

import h5fast
from h5fast import _core
from h5fast._hdf5 import describe, virtual, virtual_table

SHAPE = (70_000, 6)
# Start, count, stride and width. HDF5 stores selections in as few bytes as their numbers need.
TARGETS = [
    [((0, 0), (1, 1), None, (2, 6))],
    [((3, 1), (5, 2), (4, 3), (2, 1))],
    [((69_000, 2), (1, 1), None, (9, 1))],
    [((50, 0), (1, 1), None, (1, 2)), ((60, 3), (1, 1), None, (4, 3))],
]
NAMES = [(".", "x"), ("a source.h5", "a long name"), ("a source.h5", "é"), (".", "a long name")]


def write_mappings(path, newest, sizes=(8, 8), user_block=0, attributes=0):
    creation, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    creation.set_sizes(*sizes), creation.set_userblock(user_block)
    access.set_libver_bounds(
        h5f.LIBVER_LATEST if newest else h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST
    )
    properties = h5p.create(h5p.DATASET_CREATE)
    if attributes:
        properties.set_attr_phase_change(100, 90), properties.set_obj_track_times(True)
        properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED * newest)
    for slabs, names in zip(TARGETS, NAMES, strict=True):
        target = h5s.create_simple(SHAPE)
        target.select_none()
        for slab in slabs:
            target.select_hyperslab(*slab, op=h5s.SELECT_OR)
        origin = h5s.create_simple((100,))
        origin.select_hyperslab((2,), (target.get_select_npoints(),), (3,))
        properties.set_virtual(target, *(name.encode() for name in names), origin)
    with h5py.File(h5f.create(bytes(path), fcpl=creation, fapl=access)) as file:
        file.attrs["before it in the heap"] = "abc"
        made = h5d.create(file.id, b"v", h5t.STD_I32LE, h5s.create_simple(SHAPE), properties)
        file["x"] = file["a long name"] = np.arange(100, dtype="i4")
        for number in range(attributes):
            h5py.Dataset(made).attrs[f"a{number}"] = np.arange(number)


def table_of(path, name="v"):
    return virtual_table.mapping_table(h5fast.open(path)[name]._store.description)


def positions(space):
    return space.get_select_hyper_blocklist().tolist()


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"sizes": (4, 4)}, {"user_block": 512}, {"attributes": 30}], ids=str
)
def test_each_format_of_the_file(tmp_path, newest, options):
    write_mappings(tmp_path / "a.h5", newest, **options)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["other name"] = h5py.ExternalLink("a.h5", "v")
    table = table_of(tmp_path / "link.h5", "other name")
    assert list(map(table.source_name, range(len(table.rows)))) == NAMES
    with h5py.File(tmp_path / "a.h5") as file:
        properties = file["v"].id.get_create_plist()
    for number in range(len(NAMES)):
        target = properties.get_virtual_vspace(number)
        assert positions(table.target(number, SHAPE)) == positions(target)
        assert table.boxes[number].T.tolist() == list(map(list, target.get_select_bounds()))
        origin = properties.get_virtual_srcspace(number)
        assert positions(table.origin(number, (100,))) == positions(origin)


@pytest.mark.parametrize("newest", [False, True])
def test_unlimited_and_absent_mappings(tmp_path, newest):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest" if newest else None) as file:
        source = file.create_dataset("x", data=np.arange(5), maxshape=(None,))
        layout = h5py.VirtualLayout((8,), "i8", maxshape=(None,))
        layout[3 : h5s.UNLIMITED] = h5py.VirtualSource(source)[: h5s.UNLIMITED]
        file.create_virtual_dataset("v", layout, fillvalue=-1)
        file.create_virtual_dataset("none", h5py.VirtualLayout((3,), "i8"), fillvalue=-1)
    assert table_of(tmp_path / "a.h5").boxes.tolist() == [[[3, 7]]]
    for name, key in ("v", np.s_[:3]), ("v", np.s_[2:]), ("none", ...):
        assert_same(
            h5fast.read(tmp_path / "a.h5", name, key), h5py_read(tmp_path / "a.h5", name)[key]
        )


def test_a_format_of_the_future_is_left_to_h5py(tmp_path, monkeypatch):
    write_mappings(path := tmp_path / "a.h5", newest=True)
    monkeypatch.setattr(virtual_table, "_VIRTUAL_LAYOUTS", ())
    with counting() as spent, pytest.warns(UserWarning, match="a source.h5"):
        assert_same(h5fast.read(path, "v", np.s_[:2]), h5py_read(path, "v")[:2])
    assert not spent["jobs"] and "new format" in h5fast.explain(path, "v").reason


def test_a_read_does_not_have_hdf5_copy_the_mappings(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        layout = h5py.VirtualLayout((2, 3), "i8")
        layout[1] = h5py.VirtualSource(file.create_dataset("x", data=[1, 2, 3]))
        assert describe._is_virtual(file.create_virtual_dataset("v", layout).id)
        others = [
            file["x"],
            file.create_dataset("unwritten", (3,), "i4"),
            file.create_dataset("chunked", (3,), "i4", chunks=(1,)),
            file.create_dataset("external", (3,), "i4", external=[(tmp_path / "raw", 0, 12)]),
            file.create_dataset("empty", (0,), "i4"),
        ]
        assert not any(describe._is_virtual(each.id) for each in others)
    monkeypatch.setattr(virtual, "reopened", None)
    assert h5fast.read(tmp_path / "a.h5", "v", 1).tolist() == [1, 2, 3]


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("mappings") / "a.h5" for _ in range(2)]
    for newest, path in enumerate(paths):
        write_mappings(path, newest)
    return [table_of(path).block for path in paths]


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_block_is_refused_or_stays_in_bounds(blocks, data):
    block = bytearray(data.draw(st.sampled_from(blocks)))
    places = st.integers(0, len(block) - 1)
    for at, value in data.draw(st.dictionaries(places, st.integers(0, 255), max_size=3)).items():
        block[at] = value
    block = bytes(block[: data.draw(st.none() | places)])
    try:
        rows = np.frombuffer(_core.list_mappings(block, 8, SHAPE), np.int64).reshape(-1, 9)
    except ValueError:
        return
    assert (rows[:, :5] < len(block)).all() and (rows[:, 1:] >= 0).all()
    assert (rows[:, 5::2] <= rows[:, 6::2]).all() and (rows[:, 6::2] < SHAPE).all()
