"""A file with a new ctime, but the same size, mtime and header: a rewrite, a chmod or a copy."""

import contextlib
import os
import pickle
import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
from oracle import assert_same, change_ctime, counting, rewrite

import h5fast
from h5fast._catalog import lookup, saved
from h5fast._stores import native, revalidate
from h5fast.dask import to_dask

ROW_COUNT = 160  # enough chunks for a lazy index, and for several B-tree nodes
VALUES = np.arange(ROW_COUNT * 16, dtype="i4").reshape(ROW_COUNT, 16)
SWAPPED_ORDER = [*range(100), 101, 100, *range(102, ROW_COUNT)]


def write_file(path, row_order=range(ROW_COUNT)):
    """`row_order` decides the chunks' addresses, but not the values."""
    with h5py.File(path, "w") as file:
        file["padding"] = np.arange(1024)
        dataset = file.create_dataset("x", VALUES.shape, "i4", chunks=(1, 16), fletcher32=True)
        for row in row_order:
            dataset.id.write_direct_chunk((row, 0), VALUES[row].tobytes(), filter_mask=1)
    os.utime(path, (1e9, 1e9))
    return path


def replace_by_copy(path, source):
    change_ctime(path, lambda: os.replace(shutil.copy2(source, path.with_suffix(".new")), path))


def change_permissions(path):
    change_ctime(path, lambda: path.chmod(0o444))


def add_hard_link(path):
    link = path.with_suffix(".link")
    change_ctime(path, lambda: (link.unlink(missing_ok=True), link.hardlink_to(path)))


def rename_and_restore(path):
    change_ctime(path, lambda: path.rename(path.with_suffix(".moved")).rename(path))


@pytest.fixture
def path(tmp_path):
    return write_file(tmp_path / "a.h5")


@pytest.fixture
def update(tmp_path):
    return write_file(tmp_path / "update.h5", SWAPPED_ORDER)


@pytest.fixture(params=["single", "joined", "saved", "linked"])
def array(request, path, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "SETTLED_NS", 0)
    if request.param == "linked":
        with h5py.File(tmp_path / "link.h5", "w") as file:
            file["x"] = h5py.ExternalLink(path.name, "x")
        path = tmp_path / "link.h5"
    index = tmp_path / "index" if request.param == "saved" else None
    array = h5fast.open(path, index=index)["x" if request.param == "single" else "[x]"]
    assert_same(array[...], VALUES)
    return array


@pytest.mark.parametrize("chmods", [False, True])
def test_rewrite_raises(array, path, update, chmods):
    rewrite(path, update)
    if chmods:
        change_permissions(path)
    for read in (lambda: array[100], lambda: array[...], lambda: h5fast.load(array.lazy[100])):
        with pytest.raises(h5fast.FileChangedError, match=path.name):
            read()


@pytest.mark.parametrize("change", [rewrite, replace_by_copy])
def test_rewrite_raises_after_unpickling(array, path, update, change):
    pickled = pickle.dumps(array)
    change(path, update)
    with pytest.raises(h5fast.FileChangedError, match=path.name):
        pickle.loads(pickled)[...]


@pytest.mark.parametrize("change", [change_permissions, add_hard_link, rename_and_restore])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_metadata_operation_keeps_handle_native(array, path, change, is_lazy):
    change(path)
    for _ in range(2):  # the second read restores the fast path of a lazy index
        assert_same(h5fast.load(array.lazy[...]) if is_lazy else array[...], VALUES)
    with counting() as spent:
        assert_same(array[...], VALUES)
    assert spent["jobs"] == spent["plain_reads"] == 1


def test_pickle_reads_copy(array, path):
    pickled = pickle.dumps(array)
    replace_by_copy(path, path)
    assert_same(pickle.loads(pickled)[...], VALUES)


@pytest.mark.parametrize("change", [rewrite, replace_by_copy])
def test_saved_index_rejects_rewritten_file(path, update, tmp_path, change):
    paths = [write_file(tmp_path / "first.h5"), path]
    h5fast.build_index(paths, tmp_path / "index")
    change(path, update)
    array = h5fast.open(paths, index=tmp_path / "index")["x"]
    assert_same(array[:ROW_COUNT], VALUES)
    with pytest.raises(h5fast.FileChangedError, match=path.name):
        array[ROW_COUNT]


def test_saved_index_verifies_copy_without_h5py(path, tmp_path, tmp_path_factory, monkeypatch):
    write_file(tmp_path / "b.h5", SWAPPED_ORDER)
    h5fast.build_index(tmp_path / "*.h5", tmp_path / "index")
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "data")
    monkeypatch.delattr(lookup, "build_indexes")
    monkeypatch.delattr(revalidate, "describe")
    actual = h5fast.open(copy / "*.h5", index=copy / "index")["x"][...]
    assert_same(actual, np.concatenate([VALUES, VALUES]))


def write_small_file(path, **options):
    """The dataset's metadata lies beyond the header, and the file's size is fixed."""
    with h5py.File(path, "w", userblock_size=8192) as file:
        file.create_dataset("x", **options)
    os.truncate(path, 2**15)
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}], ids=["native", "h5py"])
@pytest.mark.parametrize("values", [VALUES[:9], VALUES[:8].astype("u4")], ids=["shape", "dtype"])
def test_rewrite_of_shape_or_dtype_raises(tmp_path, options, values):
    path = write_small_file(tmp_path / "a.h5", data=VALUES[:8], **options)
    array = h5fast.open(path)["x"]
    assert_same(array[...], VALUES[:8])
    rewrite(path, write_small_file(tmp_path / "b.h5", data=values, **options))
    with pytest.raises(h5fast.FileChangedError):
        array[...]


def test_rewrite_of_values_only_is_not_served_from_cache(tmp_path):
    path = write_small_file(tmp_path / "a.h5", data=VALUES[:8], chunks=(4, 16), shuffle=True)
    array = h5fast.open(path)["x"]
    assert_same(array[1], VALUES[1])
    with h5py.File(shutil.copy(path, tmp_path / "b.h5"), "r+") as file:
        file["x"][1] = -1
    os.truncate(tmp_path / "b.h5", 2**15)
    os.utime(tmp_path / "b.h5", (1e9, 1e9))
    rewrite(path, tmp_path / "b.h5")
    assert_same(array[1], np.full(16, -1, "i4"))


def test_empty_part_that_gained_rows_raises(tmp_path):
    paths = [
        write_small_file(tmp_path / "a.h5", data=VALUES[:8]),
        write_small_file(tmp_path / "b.h5", data=VALUES[:0]),
    ]
    h5fast.build_index(paths, tmp_path / "index")
    rewrite(paths[1], paths[0])
    with pytest.raises(h5fast.FileChangedError, match=r"b\.h5"):
        h5fast.open(paths, index=tmp_path / "index")["x"][...]


def write_virtual_file(path, source_rows):
    layout = h5py.VirtualLayout((4, 16), "i4")
    layout[:] = h5py.VirtualSource("a.h5", "x", VALUES.shape)[source_rows]
    with h5py.File(path, "w", userblock_size=8192) as file:
        file.create_virtual_dataset("x", layout)
    os.utime(path, (1e9, 1e9))
    return path


def test_rewritten_virtual_dataset_uses_new_mappings(path, tmp_path):
    virtual_path = write_virtual_file(tmp_path / "virtual.h5", np.s_[:4])
    array = h5fast.open(virtual_path)["x"]
    assert_same(array[...], VALUES[:4])
    rewrite(virtual_path, write_virtual_file(tmp_path / "b.h5", np.s_[4:8]))
    assert_same(array[...], VALUES[4:8])
    change_permissions(virtual_path)
    path.unlink()
    with pytest.raises(h5fast.FileChangedError, match="was removed"):
        array[...]


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_dask_task_revalidates_joined_file(path, update, is_rewritten):
    pytest.importorskip("dask.array")
    pickled = pickle.dumps(to_dask(h5fast.open([path, path])["x"], chunks=(80, 16)))
    replace_by_copy(path, update if is_rewritten else path)
    with pytest.raises(h5fast.FileChangedError) if is_rewritten else contextlib.nullcontext():
        actual = pickle.loads(pickled).compute(scheduler="synchronous")
        assert_same(actual, np.concatenate([VALUES, VALUES]))


@pytest.mark.parametrize("is_traced", [False, True])
def test_index_built_beside_writer_rejects_rewrite(path, update, tmp_path, monkeypatch, is_traced):
    paths = [write_file(tmp_path / "first.h5"), path]
    if not is_traced:
        paths[0] = write_link_file(tmp_path / "link.h5", "first.h5")
    with h5py.File(tmp_path / "log.h5", "w"):
        h5fast.build_index(paths, tmp_path / "index", "x")
    rewrite(path, update)
    if is_traced:
        monkeypatch.delattr(revalidate, "describe")
    array = h5fast.open(paths, index=tmp_path / "index")["x"]
    assert_same(array[:ROW_COUNT], VALUES)
    with pytest.raises(h5fast.FileChangedError, match=path.name):
        array[ROW_COUNT:]


def write_link_file(path, target, name="x"):
    with h5py.File(path, "w", userblock_size=8192) as file:
        file["x"] = h5py.ExternalLink(target, name)
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("rewritten", ["origin.h5", "middle.h5"])
def test_link_chain_survives_chmod_and_rejects_new_target(path, tmp_path, monkeypatch, rewritten):
    monkeypatch.setattr("h5fast._stores.witnesses._LONGEST_PAUSE", 0)
    with h5py.File(path, "a") as file:
        file["y"] = -VALUES
    middle = write_link_file(tmp_path / "middle.h5", path.name)
    with h5py.File(middle, "a") as file:
        file["y"] = h5py.ExternalLink(path.name, "y")
    array = h5fast.open(write_link_file(tmp_path / "origin.h5", middle.name))["x"]
    link = tmp_path / rewritten
    change_ctime(link, lambda: link.chmod(0o600))
    assert_same(array[...], VALUES)
    target = path.name if link == middle else middle.name
    contents = link.read_bytes()
    offset = contents.index(f"{target}\0x".encode()) + len(target) + 1
    (tmp_path / "new.h5").write_bytes(contents[:offset] + b"y" + contents[offset + 1 :])
    rewrite(link, tmp_path / "new.h5")
    with pytest.raises(h5fast.FileChangedError, match=rewritten):
        array[...]


def test_dask_name_changes_after_rewrite(array, path):
    pytest.importorskip("dask.array")
    name = to_dask(array).name
    assert to_dask(pickle.loads(pickle.dumps(array))).name == name
    rewrite(path, path)
    assert to_dask(array).name != name


def test_blosc2_stays_native_after_chmod(tmp_path):
    path = write_small_file(tmp_path / "a.h5", data=VALUES, chunks=(80, 16), **hdf5plugin.Blosc2())
    array = h5fast.open(path)["x"]
    change_permissions(path)
    for _ in range(2):
        with counting() as spent:
            assert_same(array[...], VALUES)
    assert spent["jobs"] == spent["plain_reads"] == 1


def test_read_retries_when_ctime_changes_during_revalidation(tmp_path, monkeypatch):
    path = write_small_file(tmp_path / "a.h5", data=VALUES)
    array, pending_changes = h5fast.open(path)["x"], [change_permissions] * 2

    def revalidate_and_change(description):
        current = revalidate.revalidate_description(description)
        if pending_changes:
            pending_changes.pop()(path)
        return current

    monkeypatch.setattr(native, "revalidate_description", revalidate_and_change)
    change_permissions(path)
    assert_same(array[...], VALUES)
    assert not pending_changes


@pytest.mark.parametrize("is_converted", [False, True])
def test_version_2_index_revalidates_only_newer_files(
    path, update, tmp_path, monkeypatch, is_converted
):
    paths, index = [write_file(tmp_path / "first.h5"), path], tmp_path / "index"
    h5fast.build_index(paths, index, "x")
    header, offset = saved._read_header(contents := index.read_bytes(), 0)
    del header["arrays"]["/x"]["verification"]
    contents = bytearray().join(saved._pack_segment(header, [contents[offset:]]))
    contents[8] = 2
    index.write_bytes(contents)
    with monkeypatch.context() as patch:
        patch.delattr(revalidate, "describe")
        assert_same(h5fast.open(paths, index=index)["x"][ROW_COUNT:], VALUES)
    while path.stat().st_ctime_ns <= index.stat().st_mtime_ns:
        rewrite(path, update)
    if is_converted:
        h5fast.open(paths, index=index)["padding"]
    array = h5fast.open(paths, index=index)["x"]
    assert_same(array[:ROW_COUNT], VALUES)
    with pytest.raises(h5fast.FileChangedError, match=path.name):
        array[ROW_COUNT:]
