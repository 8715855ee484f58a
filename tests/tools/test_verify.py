import h5py
import numpy as np
import pandas as pd
import pytest
from oracle import counting, write

import h5fast

DATA = np.random.default_rng(0).integers(1000, size=(95, 40), dtype="i4")


def flip(path, offset, bits=0xFF):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bits]))


def chunks_of(path, name="x"):
    found = []
    with h5py.File(path) as file:
        file[name].id.chunk_iter(found.append)
    return found


def test_each_damaged_file_is_found(edge_files):
    paths = sorted((edge_files / "damaged").iterdir())
    report = h5fast.verify(paths)
    assert not report and {fault.path for fault in report.faults} == set(map(str, paths))
    whole = ("truncated.h5", "big_endian_bitfield.h5", "undefined_fill_unwritten.h5")
    single = [fault for fault in report.faults if not fault.path.endswith(whole)]
    assert len(single) == len(paths) - len(whole)
    assert {(each.dataset, each.rows, each.chunk) for each in single} == {("/x", (1, 2), (1, 0))}


def test_sound_files_pass_but_for_a_missing_source(edge_files):
    report = h5fast.verify(edge_files / "*.h5", against_h5py=True)
    assert {fault.path for fault in report.faults} == {str(edge_files / "virtual.h5")}
    assert all("no_such_file.h5" in fault.cause for fault in report.faults)


def test_a_hundred_flips_each_name_their_chunk(tmp_path):
    path, rng = tmp_path / "a.h5", np.random.default_rng(1)
    kinds = {"plain": None, "lzf": "lzf", "gzip": "gzip"}
    for name, compression in kinds.items():
        write(path, DATA, name, chunks=(10, 16), fletcher32=True, compression=compression)
    places = [(name, chunk) for name in kinds for chunk in chunks_of(path, name)]
    for _ in range(100):
        name, chunk = places[rng.integers(len(places))]
        offset, bits = chunk.byte_offset + rng.integers(chunk.size), rng.integers(1, 256)
        flip(path, offset, bits)
        (fault,) = h5fast.verify(path).faults
        row = chunk.chunk_offset[0]
        assert (fault.dataset, fault.chunk) == (f"/{name}", chunk.chunk_offset)
        assert fault.rows == (row, min(row + 10, 95))
        flip(path, offset, bits)


@pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}], ids=["native", "h5py"])
def test_every_bad_chunk_is_reported_even_if_it_was_cached(tmp_path, options):
    path = write(tmp_path / "a.h5", DATA, chunks=(10, 16), compression="gzip", **options)
    h5fast.read(path, "x", 0)
    bad = chunks_of(path)[::4]
    for chunk in bad:
        flip(path, chunk.byte_offset + chunk.size - 1)
    with counting() as spent:
        report = h5fast.verify(path)
    assert [fault.chunk for fault in report.faults] == [chunk.chunk_offset for chunk in bad]
    assert bool(spent["chunks_decoded"]) == (not options)
    assert all(fault.cause and "a.h5" not in fault.cause for fault in report.faults)


def test_datasets_without_a_checksum_are_named(tmp_path):
    path = write(tmp_path / "a.h5", DATA, "contiguous")
    write(path, DATA, "lzf", compression="lzf")
    write(path, DATA, "gzip", compression="gzip")
    write(path, DATA, "summed", fletcher32=True)
    write(path, ["a"], "strings", compression="gzip")
    with h5py.File(write(path, DATA, "skipped", compression="gzip", chunks=(1, 40)), "a") as file:
        file["skipped"].id.write_direct_chunk((3, 0), DATA[3].tobytes(), 1)
    report = h5fast.verify(path)
    assert report.ok and "could pass unseen" in str(report)
    names = {each.dataset for each in report.without_checksum}
    assert names == {"/contiguous", "/lzf", "/strings", "/skipped"}


def test_damage_in_a_virtual_source_is_found(tmp_path):
    source = write(tmp_path / "source.h5", DATA, compression="gzip")
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[...] = h5py.VirtualSource("source.h5", "x", DATA.shape)
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    flip(source, chunks_of(source)[0].byte_offset)
    assert [fault.path for fault in h5fast.verify(tmp_path / "v.h5").faults] == [str(source)]


def test_a_damaged_header_does_not_hide_other_datasets(tmp_path):
    path = write(write(tmp_path / "a.h5", DATA, "a"), DATA, compression="gzip")
    with h5py.File(path) as file:
        address = h5py.h5o.get_info(file["a"].id).addr
    flip(path, chunks_of(path)[0].byte_offset)
    flip(path, address)
    assert [fault.dataset for fault in h5fast.verify(path).faults] == ["/a", "/x"]


def test_against_h5py_notices_other_values(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", DATA, compression="gzip")
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *_: DATA + 1)
    assert h5fast.verify(path)
    (fault,) = h5fast.verify(path, against_h5py=True).faults
    assert (fault.rows, fault.cause) == ((0, 95), "h5py reads other values")


@pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}], ids=["native", "h5py"])
def test_only_the_stored_chunks_of_a_vast_dataset_are_read(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**12,), "i4", chunks=(100,), **options)[10**11] = 1
    report = h5fast.verify(tmp_path / "a.h5", against_h5py=True)
    assert report.ok and report.chunks == 1


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_the_booleans_of_a_pandas_store_are_verified(tmp_path, layout):
    path, name = tmp_path / "a.h5", "a/table" if layout == "table" else "a/block0_values"
    pd.DataFrame(DATA > 500).to_hdf(path, key="a", format=layout, complevel=1)
    assert not h5fast.verify(path).faults
    chunk = chunks_of(path, name)[0]
    flip(path, chunk.byte_offset + chunk.size // 2)
    assert [fault.dataset for fault in h5fast.verify(path).faults] == [f"/{name}"]
