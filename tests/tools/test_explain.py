import shlex
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from oracle import counting, random_key, write

import h5fast
from h5fast import _core, tools
from h5fast.cli import main

DATA = np.arange(600 * 256, dtype="f4").reshape(600, 256)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "my data.h5", DATA, chunks=(128, 16), compression="lzf")


@pytest.mark.parametrize("kind", ["single", "joined", "virtual", "joined virtual"])
def test_the_cost_is_what_a_read_decodes(path, tmp_path, kind):
    other = write(tmp_path / "b.h5", DATA[:70], chunks=(9, 100), compression="gzip")
    paths = {
        "single": path,
        "joined": [other, path],
        "virtual": tmp_path / "v.h5",
        "joined virtual": [write(tmp_path / "c.h5", DATA[:9], compression=1), tmp_path / "v.h5"],
    }[kind]
    layout = h5py.VirtualLayout((370, 256), "f4")
    layout[:70] = h5py.VirtualSource(other, "x", (70, 256))
    layout[70:] = h5py.VirtualSource(path, "x", DATA.shape)[::2]
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    array, rng = h5fast.open(paths)["x"], np.random.default_rng(0)
    keys = [random_key(rng, array.shape, array.dtype) for _ in range(40)]
    for key in [*keys, np.s_[::-7, 3], np.s_[[300, 2, 2]], np.s_[5:5]]:
        cost = h5fast.explain(paths, "x", key).selection
        _core.clear_cache()
        with counting() as spent:
            assert array[key].nbytes == cost.delivered_bytes
        assert (cost.chunks, cost.decoded_bytes) == (
            spent["chunks_decoded"],
            spent["bytes_decoded"],
        )


@pytest.mark.parametrize("key", [np.s_[5], np.s_[:, 7]])
def test_the_proposed_command_mends_the_read(path, tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    before = h5fast.explain(path, "x", key)
    assert before.sample.amplification == 128 and before.command in str(before)
    command = shlex.split(before.command)
    assert main(command[1:]) == 0
    assert h5fast.explain(command[3], "x", key).selection.amplification == 1


def test_good_chunks_get_no_advice(tmp_path):
    path = write(tmp_path / "a.h5", DATA, chunks=(1, 256), compression="gzip", shuffle=True)
    report = h5fast.explain(path, "x")
    assert (report.native, report.reason, report.command) == (True, None, None)
    assert report.filters == ("shuffle", "deflate")
    with h5py.File(path) as file:
        assert report.compression_ratio == DATA.nbytes / file["x"].id.get_storage_size()


def test_it_says_why_h5py_reads_a_dataset(edge_files):
    report = h5fast.explain(edge_files / "other_filters.h5", "scaleoffset")
    assert not report.native and "scaleoffset" in report.reason and report.reason in str(report)


def test_a_vast_grid_is_not_listed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**8, 10**6), "u1", chunks=(10, 10), compression="gzip")
    assert h5fast.explain(tmp_path / "a.h5", "x").selection.chunks == 10**12
    assert len(h5fast.open(tmp_path / "a.h5")["x"]._repr_html_()) < 10_000


def test_every_edge_dataset_is_explained_and_drawn(edge_files):
    for path in edge_files.glob("*.h5"):
        overview = h5fast.tools.explain_file(path)
        assert overview.datasets and not overview.errors
        for each in overview.datasets:
            assert each.name in str(overview) and each.name in str(each)
            ElementTree.fromstring(h5fast.open(path)[each.name]._repr_html_())


def test_the_picture_shows_the_grid_and_escapes_names(tmp_path):
    path = write(tmp_path / "a.h5", DATA, "<script>", chunks=(200, 128))
    picture = ElementTree.fromstring(h5fast.open(path)["<script>"]._repr_html_())
    assert picture.find(".//caption").text.endswith("/<script>")
    assert picture.find(".//path").get("d").count("M") == 2 + 1
    assert [label.text for label in picture.iter("text")] == ["256", "600"]


@pytest.mark.parametrize("key", [np.s_[:], np.s_[1000:9000], np.s_[::8], np.s_[:, :]], ids=str)
def test_no_advice_slows_the_read_that_was_asked_about(tmp_path, key):
    values = np.zeros((20_000, 128), "f4")
    path = write(tmp_path / "a.h5", values, chunks=(1000, 128), compression="gzip")
    report = h5fast.explain(path, "x", key)
    assert (report.better_chunks, report.command, report.effects) == (None, None, ())
    assert h5fast.explain(path, "x").better_chunks == "sample"


def test_fewer_bytes_do_not_pay_for_a_slower_compressor(tmp_path):
    values = np.zeros((8, 2**16), "f4")
    for name in "gzip", "lzf":
        write(tmp_path / "a.h5", values, name, chunks=values.shape, compression=name)
    assert h5fast.explain(tmp_path / "a.h5", "gzip", np.s_[:4]).command
    assert not h5fast.explain(tmp_path / "a.h5", "lzf", np.s_[:4]).command


@pytest.mark.parametrize(
    ("key", "slowed"), [(5, "one column"), (np.s_[:, 7], "one sample")], ids=str
)
def test_it_says_what_the_repack_does_to_other_reads(path, tmp_path, key, slowed):
    report = h5fast.explain(path, "x", key)
    h5fast.repack(path, tmp_path / "new.h5", chunks=report.better_chunks)
    keys = {"the selection": key, "one sample": 0, "a whole read": ..., "one column": np.s_[:, 0]}
    assert [effect.read for effect in report.effects] == list(keys)
    for effect in report.effects:
        for file, cost in (path, effect.before), (tmp_path / "new.h5", effect.after):
            _core.clear_cache()
            with counting() as spent:
                h5fast.read(file, "x", keys[effect.read])
            assert spent["chunks_decoded"] == cost.chunks
            assert spent["bytes_decoded"] == cost.decoded_bytes
    slower = [line.split("  ")[2] for line in str(report).splitlines() if line.endswith("slower")]
    assert slowed in slower and "the selection" not in slower
    assert f"It slows {slowed} of /x" in str(h5fast.tools.explain_file(path, key))


@pytest.fixture
def ragged(tmp_path):
    """Each dataset, and the bytes that it holds."""
    record = np.dtype([("n", "i4"), ("text", h5py.string_dtype())])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("text", data=[["é" * 500] * 2] * 200, compression="gzip")
        file["few"], file["one"], file["blank"] = ["a" * n for n in range(20)], "abc", [""] * 3
        file["records"] = np.array([(1, "x" * 96)] * 100, record)
        file["numbers"] = np.zeros(9000)
        rows = file.create_dataset("rows", (100,), h5py.vlen_dtype("f8"))
        for row in range(100):
            rows[row] = np.zeros(30)
    sizes = {"text": 400_000, "few": 190, "one": 3, "blank": 0, "records": 10_000, "rows": 24_000}
    return tmp_path / "a.h5", sizes


def test_variable_length_values_count_by_their_content(ragged):
    path, sizes = ragged
    assert {name: h5fast.explain(path, name).nbytes for name in sizes} == sizes
    report = h5fast.explain(path, "text", np.s_[:3, 0])
    assert report.selection.delivered_bytes == 3000 and "about 391 KiB" in str(report)
    assert 400_000 < report.stored_bytes < path.stat().st_size and report.command is None
    for member, size in ("n", 400), ("text", 9600):
        assert h5fast.explain(path, "records", member).selection.delivered_bytes == size
    assert "variable length" in h5fast.open(path)["text"]._repr_html_()


def test_bench_counts_variable_length_values_by_their_content(ragged, monkeypatch):
    path, sizes = ragged
    for name in "few", "blank", "records", "rows":
        report = h5fast.tools.compare_speed(path, name)
        assert report.nbytes == report.bytes_read == sizes[name]
    monkeypatch.setattr("h5fast.tools._compare.MOST_BYTES", 50_000)
    report = h5fast.tools.compare_speed(path)
    assert (report.name, report.nbytes) == ("/text", 400_000)
    assert 25_000 < report.bytes_read <= 50_000


def test_unreadable_values_have_an_unknown_size(ragged):
    path, _ = ragged
    path.write_bytes(path.read_bytes().replace(b"GCOL", b"none"))
    report = h5fast.explain(path, "text")
    assert report.lengths == "unreadable" and "unknown" in str(report)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "chunked"])
def test_stored_sizes_come_from_the_index(tmp_path, monkeypatch, options):
    paths, expected = [write(tmp_path / name, DATA, **options) for name in ("a.h5", "b.h5")], 0
    for path in paths:
        with h5py.File(path) as file:
            expected += file["x"].id.get_storage_size()
    monkeypatch.setattr("h5fast.tools._explain.reopened", None)
    assert h5fast.explain(paths, "x").stored_bytes == expected


@pytest.mark.parametrize("files", [1, 2])
def test_a_file_is_not_opened_again_for_each_dataset(tmp_path, monkeypatch, capsys, files):
    for number in range(files):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for i in range(100):
                file[f"{i:03}"] = np.arange(4)
            if number:
                del file["007"]
            else:
                file["text"] = ["a", "bc"]
    openings, real = [], h5py.h5f.open
    monkeypatch.setattr(h5py.h5f, "open", lambda *a, **k: openings.append(a) or real(*a, **k))
    names = [f"/{i:03}" for i in range(100) if files == 1 or i != 7]
    overview = tools.explain_file(tmp_path / "*.h5", progress=True)
    assert [
        each.name for each in overview.datasets if each.dtype == "int64" and each.shape
    ] == names
    assert ("/007" in overview.errors) == (files == 2)
    assert len(openings) < 30 * files
    assert "explaining" in (shown := capsys.readouterr().err) and " 49%" in shown
