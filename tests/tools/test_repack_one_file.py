import errno
import os
import shutil
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, h5py_read, run_python, write
from same_files import assert_same_files

import h5fast
from h5fast import _core
from h5fast._hdf5 import raw

DATA = np.random.default_rng(0).normal(size=(300, 16, 20)).round(1).astype("f4")


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.h5", DATA, chunks=(100, 4, 4), compression="lzf")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "b.h5"


def test_every_edge_file_is_copied_exactly(edge_files, target):
    with pytest.raises(OSError, match=r"no_such_file\.h5"):
        h5fast.repack(edge_files / "virtual.h5", target)
    for path in sorted(set(edge_files.glob("*.h5")) - {edge_files / "virtual.h5"}):
        h5fast.repack(path, target, force=True)
        assert_same_files(target, path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folder", ["hdf5-json", "pynwb", "h5py", "mat-jl"])
def test_public_files_are_copied_exactly(corpus, target, folder):
    paths = [path for path in sorted((corpus / folder).iterdir()) if h5py.is_hdf5(path)]
    assert paths
    for path in paths:
        h5fast.repack(path, target, force=True)
        assert_same_files(target, path)


@settings(max_examples=40)
@given(st.data())
def test_any_chunk_shape_keeps_the_values(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    old = tuple(data.draw(st.integers(1, length)) for length in shape)
    new = tuple(data.draw(st.integers(1, 12)) for _ in shape)
    dtype = data.draw(st.sampled_from(["u1", ">i2", "f8", "c8", "S3"]))
    compression = data.draw(st.sampled_from(["gzip", "zstd", "lz4", "none"]))
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    folder = tmp_path_factory.mktemp("any")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("h5fast.tools._repack.reader.BOX_BYTES", 64)
        h5fast.repack(write(folder / "a", values, chunks=old), folder / "b", new, compression)
    with h5py.File(folder / "b") as file:
        assert file["x"].chunks == tuple(map(min, new, shape))
        assert_same(file["x"][...], values)


def test_the_default_is_a_gzip_chunk_for_each_sample(source, target):
    write(source, np.arange(10_000), "label")
    with counting() as spent:
        report = h5fast.repack(source, target)
    assert spent["chunks_decoded"] >= 60 + 300
    assert (report.datasets, report.bytes_after) == (2, target.stat().st_size)
    with h5py.File(target) as file:
        assert (file["x"].chunks, file["x"].compression) == ((1, 16, 20), "gzip")
        assert file["label"].chunks == (512,)


@pytest.mark.parametrize(("compression", "number"), [("zstd", 32015), ("lz4", 32004)])
def test_plugin_filters_are_written_without_the_plugin(source, target, compression, number):
    script = """
        import sys
        sys.modules["hdf5plugin"] = None
        import h5fast
        h5fast.repack(*sys.argv[1:3], compression=sys.argv[3])
    """
    run_python(script, source, target, compression)
    with h5py.File(target) as file:
        assert file["x"].id.get_create_plist().get_filter_by_id(number)
        assert_same(file["x"][...], DATA)


@pytest.mark.parametrize("compression", ["gzip", "zstd", "none"])
@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}])
def test_checksums_are_kept(tmp_path, target, options, compression):
    h5fast.repack(write(tmp_path / "a.h5", DATA, **options), target, compression=compression)
    assert not h5fast.verify(target).without_checksum
    with h5py.File(target) as file:
        assert file["x"].fletcher32 == ("fletcher32" in options or compression != "gzip")


def test_links_references_scales_and_types_stay_valid(tmp_path, source):
    write(tmp_path / "other.h5", [1, 2])
    with h5py.File(source, "a") as file:
        group = file.create_group("ordered", track_order=True)
        for name in "zäa":
            group[name] = group.attrs[name] = name
        file["z_type"] = np.dtype([("a", "i2"), ("b", "f8")])
        file.create_dataset("typed", (4,), file["z_type"])[1] = (1, 2.5)
        file["t"] = np.arange(300.0)
        file["t"].make_scale("time")
        file["x"].dims[0].attach_scale(file["t"])
        file["hard"], file["ordered/loop"] = file["x"], file["/"]
        file["soft"], file["broken"] = h5py.SoftLink("/x"), h5py.SoftLink("/nothing")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
        file.attrs["large"] = np.arange(8000.0)
        file.attrs["to"] = group.ref
        file.attrs["region"] = file["x"].regionref[3:5, 1]
        file.create_dataset("refs", (3,), h5py.ref_dtype)[:2] = [file["t"].ref, group.ref]
    (tmp_path / "elsewhere").mkdir()
    target = tmp_path / "elsewhere" / "b.h5"
    h5fast.repack(source, target)
    assert_same_files(target, source)
    with h5py.File(target) as file:
        assert file["hard"] == file["x"] == file["soft"]
        assert file["ordered/loop"] == file["/"]
        assert file.get("broken", getlink=True).path == "/nothing"
        assert list(file["outside"]) == [1, 2]
        assert file["x"].dims[0]["time"] == file["t"]
        assert file["typed"].id.get_type().committed()
        assert list(file["ordered"].attrs) == list("zäa")


def test_a_user_block_is_kept(tmp_path, target):
    h5py.File(tmp_path / "a.mat", "w", userblock_size=512).close()
    with open(write(tmp_path / "a.mat", DATA), "r+b") as file:
        file.write(b"MATLAB 7.3")
    h5fast.repack(tmp_path / "a.mat", target)
    assert target.read_bytes().startswith(b"MATLAB 7.3")
    assert_same(h5py_read(target, "x"), DATA)


def test_a_vast_sparse_dataset_stays_sparse(tmp_path, target):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (10**10, 200), "f4", chunks=(10, 50), fillvalue=7)
        x[10**9 + 3, 60] = 1
    assert h5fast.repack(tmp_path / "a.h5", target, compression="none").bytes_after < 20_000
    assert h5py_read(target, "x", np.s_[10**9 + 3 : 10**9 + 5, 60]).tolist() == [1, 7]


def test_growing_the_copy_reveals_the_fill_value(tmp_path, target):
    write(tmp_path / "a.h5", [1, 2, 3], maxshape=(None,), fillvalue=9)
    h5fast.repack(tmp_path / "a.h5", target, chunks=(2,))
    with h5py.File(target, "a") as file:
        file["x"].resize((5,))
        assert list(file["x"]) == [1, 2, 3, 9, 9]


def test_the_sources_of_a_virtual_dataset_are_decoded_natively(source, target, tmp_path):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[...] = h5py.VirtualSource(source, "x", DATA.shape)
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with counting() as spent:
        h5fast.repack(tmp_path / "v.h5", target, "keep", "none")
    assert spent["chunks_decoded"] >= 3 * 4 * 5
    assert_same(h5py_read(target, "x"), DATA)


def test_the_type_of_ragged_numbers_is_not_examined_for_each_row(tmp_path, target, monkeypatch):
    rows = np.array([np.arange(1 + row % 7) for row in range(1000)], object)
    source = write(tmp_path / "a.h5", rows, dtype=h5py.vlen_dtype("i8"))
    monkeypatch.setattr(raw, "_leaves", examine := mock.Mock(wraps=raw._leaves))
    h5fast.repack(source, target)
    assert 0 < examine.call_count < 100
    assert_same_files(source, target)


def test_no_source_and_no_existing_file_is_replaced(source, target, tmp_path, edge_files):
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(source)
    for same in source, tmp_path / "link":
        with pytest.raises(ValueError, match="is a source"):
            h5fast.repack(source, same, force=True)
    for name in "virtual.h5", "links.h5", "link_target.h5":
        shutil.copy(edge_files / name, tmp_path)
    for name in "virtual.h5", "links.h5":
        with pytest.raises(ValueError, match="a source needs it"):
            h5fast.repack(tmp_path / name, tmp_path / "link_target.h5", force=True)
    target.write_text("mine")
    with pytest.raises(FileExistsError, match="force"):
        h5fast.repack(source, target)
    assert target.read_text() == "mine"
    h5fast.repack(source, target, force=True)
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": (1, 2)}, "2 axes"),
        ({"chunks": (0, 1, 1)}, "positive"),
        ({"chunks": "rows"}, "'sample'"),
        ({"compression": "lzma"}, "gzip, zstd"),
    ],
)
def test_wrong_options(source, target, options, message):
    with pytest.raises(ValueError, match=message):
        h5fast.repack(source, target, **options)


def test_a_damaged_source_leaves_nothing(edge_files, tmp_path, target):
    with pytest.raises(h5fast.CorruptDataError):
        h5fast.repack(edge_files / "damaged" / "decodes_short.h5", target)
    assert not os.listdir(tmp_path)


def test_the_check_catches_a_wrong_copy(source, target, tmp_path, monkeypatch):
    encode = _core.encode
    monkeypatch.setattr(_core, "encode", lambda chunks, *rest: encode(chunks[::-1], *rest))
    with pytest.raises(OSError, match="'/x' differs from its source"):
        h5fast.repack(source, target)
    assert os.listdir(tmp_path) == ["a.h5"]


def test_repack_works_from_inside_an_h5py_callback(tmp_path, target):
    script = """
        import sys, h5py, h5fast
        h5fast.tools._repack.reader.BOX_BYTES = 4096
        with h5py.File(sys.argv[1]) as file:
            print(file.visit(lambda _: h5fast.repack(*sys.argv[1:]).datasets))
    """
    source = write(tmp_path / "a.h5", DATA.astype("i4"), chunks=(2, 16, 20), scaleoffset=0)
    assert run_python(script, source, target) == "1"


@pytest.mark.parametrize("kind", ["strings", "attributes", "contiguous", "chunked"])
def test_a_disk_that_fills_amid_values_is_named(tmp_path, target, kind):
    texts = ["text" * 250] * 3000  # more than HDF5 caches
    with h5py.File(tmp_path / "a.h5", "w") as file:
        holder = file.attrs if kind == "attributes" else file
        if kind == "chunked":
            file.create_dataset("x", data=np.ones(400_000), chunks=(1000,))
        else:
            holder["x"] = np.ones(400_000) if kind == "contiguous" else texts
    script = """
        import resource, sys, h5fast
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, -1))
        try:
            h5fast.repack(*sys.argv[1:], "keep", "none")
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert run_python(script, tmp_path / "a.h5", target) == f"{errno.EFBIG} {target}"
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_disk_that_fills_as_the_copy_closes_is_named(tmp_path, target):
    """h5py then raises a `RuntimeError`, which has the cause only in its text."""
    write(tmp_path / "a.h5", np.arange(30), chunks=(10,))
    script = """
        import resource, sys, h5fast
        size = h5fast.repack(*sys.argv[1:]).bytes_after
        for limit in range(0, size, size // 40):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
            try:
                h5fast.repack(*sys.argv[1:], force=True)
            except OSError as error:
                print(error.errno, error.filename, type(error.__cause__).__name__)
    """
    lines = set(run_python(script, tmp_path / "a.h5", target).splitlines())
    assert lines == {f"{errno.EFBIG} {target} {cause}" for cause in ("OSError", "RuntimeError")}


def test_no_spare_room_stays_in_the_copy(tmp_path, target):
    assert h5fast.repack(write(tmp_path / "a.h5", ["a", "b"]), target).bytes_after < 20_000


def test_a_full_disk_keeps_the_old_target(source, target, tmp_path):
    write(source, ["text" * 50] * 300, "words")
    target.write_text("old")
    script = """
        import resource, sys, h5fast
        for limit in 0, 3_000, 50_000, 150_000:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
            try:
                h5fast.repack(*sys.argv[1:], force=True)
            except OSError as error:
                print(error.errno, error.filename)
    """
    assert run_python(script, source, target).splitlines() == [f"{errno.EFBIG} {target}"] * 4
    assert (target.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["a.h5", "b.h5"])
