"""Virtual datasets are resolved to their sources."""

import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import MultiBlockSlice
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, h5py_read, run_python, through_pickle, write
from test_properties import keys, orthogonal

import h5fast
from h5fast._hdf5 import virtual as resolving
from h5fast._hdf5 import virtual_blocks
from h5fast._hdf5.virtual import _block
from h5fast._model.selection import select
from h5fast._stores import virtual

SOURCE = np.arange(1, 1 + 8 * 6, dtype="i4").reshape(8, 6)
BLOCKS = MultiBlockSlice(stride=4, block=2, count=2)
# Shape, and (where, from which part of the source).
NATIVE = {
    "stacked": ((3, 8, 6), [(0, ...), (2, ...)]),
    "tiled": ((10, 12), [(np.s_[:8, :6], ...), (np.s_[1:9, 6:], ...)]),
    "interleaved": ((8, 6), [(np.s_[0::2], np.s_[:4]), (np.s_[1::2], np.s_[4:])]),
    "thirds": ((12, 6), [(np.s_[0::3], np.s_[:4]), (np.s_[2::3], np.s_[::2])]),
    "strided_source": ((4, 3), [(..., np.s_[::2, 1::2])]),
    "column": ((8,), [(..., np.s_[:, 2])]),
    "blocks": ((8, 6), [(BLOCKS, np.s_[1:5]), (np.s_[2:4], np.s_[:2])]),
    "blocks_of_source": ((4, 6), [(..., BLOCKS)]),
}
BY_H5PY = {
    "overlapping": ((9, 6), [(np.s_[:8], ...), (np.s_[1:], ...)]),
    "reshaped": ((48,), [(..., ...)]),
    "converted": ((8, 6), [(..., ...)]),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtual")
    write(folder / "source.h5", SOURCE, chunks=(3, 4), compression="gzip")
    with h5py.File(folder / "virtual.h5", "w") as file:
        for name, (shape, blocks) in (NATIVE | BY_H5PY).items():
            layout = h5py.VirtualLayout(shape, "f8" if name == "converted" else "i4")
            for where, part in blocks:
                layout[where] = h5py.VirtualSource("source.h5", "x", SOURCE.shape)[part]
            file.create_virtual_dataset(name, layout, fillvalue=-5)
    return folder / "virtual.h5"


@pytest.mark.parametrize("name", NATIVE | BY_H5PY)
def test_whole(path, name):
    with counting() as spent:
        assert_same(h5fast.read(path, name), h5py_read(path, name))
    assert h5fast.explain(path, name).native == (name in NATIVE) == (spent["jobs"] == 1)
    assert spent["chunks_decoded"] <= 6


@given(st.sampled_from(list(NATIVE)), st.data())
def test_any_selection(path, name, data):
    key = data.draw(keys(NATIVE[name][0], beyond_h5py=True))
    assert_same(h5fast.read(path, name, key), orthogonal(h5py_read(path, name), key))


@pytest.mark.parametrize("name", ["stacked", "converted"])
def test_a_source_that_vanishes_is_noticed(path, tmp_path, name):
    folder = shutil.copytree(path.parent, tmp_path / "copy")
    array = h5fast.open(folder / path.name)[name]
    array[...]
    (folder / "source.h5").unlink()
    with pytest.raises(h5fast.FileChangedError, match=r"source\.h5"):
        array[...]


def stack_rows(folder, count, dtype="i4", **options):
    """Row `i` is in file `i // 2`. Returns the values."""
    values, layout = SOURCE.repeat(count, 0)[::8], h5py.VirtualLayout((count, 6), dtype)
    for i, row in enumerate(values):
        with h5py.File(folder / f"{i // 2}.h5", "a") as file:
            file[f"s{i}"] = row
        layout[i] = h5py.VirtualSource(f"{i // 2}.h5", f"s{i}", (6,))
    with h5py.File(folder / "v.h5", "w", **options) as file:
        file.create_virtual_dataset("x", layout)
    return values.astype(dtype)


@pytest.mark.parametrize("dtype", ["i4", "f8"], ids=["native", "converted"])
def test_a_read_opens_only_its_own_sources_and_each_once(tmp_path, monkeypatch, dtype):
    values = stack_rows(tmp_path, 20, dtype)
    described = calls_of(monkeypatch, resolving, "_described")
    openings = calls_of(monkeypatch, resolving, "opened")
    array = h5fast.open(tmp_path / "v.h5")["x"]
    for key in 7, np.s_[7:10], [19, 8], 7:
        with counting() as spent:
            assert_same(array[key], values[key])
        assert spent["jobs"] == (dtype == "i4")
    assert [name for *_, name in described] == ["s7", "s8", "s9", "s19"]
    assert len(openings) == 3
    assert_same(through_pickle(array)[...], values)
    assert len(described) == 20


def test_concurrent_first_reads_use_one_source_map(tmp_path, monkeypatch):
    values = stack_rows(tmp_path, 4, "i4")
    array = h5fast.open(tmp_path / "v.h5")["x"]

    def create_map_after_other_read(description):
        monkeypatch.undo()
        assert_same(array[0], values[0])  # as another thread would, while this map is created
        return virtual.VirtualMap(description)

    monkeypatch.setattr(virtual, "VirtualMap", create_map_after_other_read)
    assert_same(array[3], values[3])


@pytest.mark.parametrize("dtype", ["i4", "f8"], ids=["native", "converted"])
def test_a_file_that_one_read_met_is_watched_for_all_its_sources(tmp_path, dtype):
    values = stack_rows(tmp_path, 6, dtype)
    array = h5fast.open(tmp_path / "v.h5")["x"]
    assert_same(array[[0, 4]], values[[0, 4]])
    with h5py.File(tmp_path / "0.h5", "a") as file:
        file["s1"][...], file["more"] = -1, 0
    for row in 0, 1:
        with pytest.raises(h5fast.FileChangedError, match=r"0\.h5"):
            array[row]
    assert_same(array[2:], values[2:])


def test_what_h5py_must_read_does_not_hold_back_the_rest(tmp_path):
    values = stack_rows(tmp_path, 4)
    with h5py.File(tmp_path / "1.h5", "a") as file:
        file["s3"] = file.pop("s3")[...].astype("f8")
    array = h5fast.open(tmp_path / "v.h5")["x"]
    for key, jobs in (np.s_[:3], 1), (np.s_[2:], 0), (np.s_[1], 1):
        with counting() as spent:
            assert_same(array[key], values[key])
        assert spent["jobs"] == jobs
    assert "converts the type" in array._store.reason()


def test_h5py_gets_the_plugins_that_sources_need(tmp_path):
    write(tmp_path / "source.h5", SOURCE, **hdf5plugin.Bitshuffle())
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(SOURCE.shape, "i8")
        layout[...] = h5py.VirtualSource("source.h5", "x", SOURCE.shape)
        file.create_virtual_dataset("x", layout)
    script = "import sys, h5fast; print(h5fast.read(sys.argv[1], 'x').sum())"
    assert run_python(script, tmp_path / "virtual.h5") == str(SOURCE.sum())


def test_a_missing_source_warns_where_it_is_read(edge_files, recwarn):
    array = h5fast.open(edge_files / "virtual.h5")["seven_fill"]
    assert array[:2].all() and not recwarn
    with pytest.warns(UserWarning, match=r"no_such_file\.h5") as caught:
        assert (array[2] == 7).all()
    assert caught[0].filename == __file__


def interleave(path, count, width=1, rows=6):
    """Source `i` holds every `count`-th group of `width` rows. Returns the values."""
    values = np.arange(count * rows * 2, dtype="i4").reshape(-1, 2)
    layout = h5py.VirtualLayout(values.shape, "i4")
    with h5py.File(path, "w") as file:
        for i in range(count):
            own = values.reshape(-1, count, width, 2)[:, i].reshape(rows, 2)
            where = MultiBlockSlice(i * width, count * width, rows // width, width)
            layout[where] = h5py.VirtualSource(file.create_dataset(f"s{i}", data=own))
        file.create_virtual_dataset("x", layout)
    return values


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.mark.parametrize("width", [1, 3])
def test_interleaved_sources_are_not_compared_in_pairs(tmp_path, monkeypatch, width):
    values = interleave(tmp_path / "a.h5", 30, width)
    compared = calls_of(monkeypatch, virtual_blocks, "may_meet")
    array = h5fast.open(tmp_path / "a.h5")["x"]
    assert array._store.reason() is None and not compared
    # A row looks at its own source alone, on two axes.
    looks = calls_of(monkeypatch, virtual._Wanted, "within")
    assert_same(array[100], values[100])
    assert len(looks) == 2
    for key in ..., np.s_[170:3:-4], np.random.default_rng(0).integers(180, size=400):
        with counting() as spent:
            assert_same(array[key], values[key])
        assert spent["jobs"] == 1


@st.composite
def block_axes(draw):
    start, width, count = draw(st.integers(0, 12)), draw(st.integers(1, 3)), draw(st.integers(1, 4))
    stride = width + draw(st.integers(0, 5))
    space = h5py.h5s.create_simple((50,))
    space.select_hyperslab((start,), (count,), (stride,), (width,))
    return _block(space, (50,))[0]


@settings(max_examples=250)
@given(st.lists(st.tuples(block_axes(), block_axes()), max_size=4))
def test_blocks_overlap_if_an_element_is_mapped_twice(blocks):
    mapped = np.zeros((50, 50), int)
    for block in blocks:
        mapped[np.ix_(*block)] += 1
    assert virtual_blocks.any_overlap(blocks) == (mapped.max() > 1)


@settings(max_examples=250)
@given(block_axes(), keys((50,), beyond_h5py=True))
def test_the_overlap_with_a_block_is_all_that_is_wanted_of_it(block, key):
    (axis,) = select(key, (50,), np.dtype("i4")).axes
    assume(len(axis))
    wanted, inside = virtual._Wanted(axis), list(block)
    expected = [(place, inside.index(at)) for place, at in enumerate(axis) if at in inside]
    found = wanted.within(block)
    assert sorted(zip(found.places, found.offsets, strict=True)) == expected
    if expected:
        assert len(
            virtual_blocks.may_meet(virtual_blocks.combs([(block,)], 1), np.array([wanted.comb]))
        )
