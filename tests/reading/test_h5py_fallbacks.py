"""Conversions and metadata that only h5py can handle."""

import io
import struct

import h5py
import numpy as np
import pytest
from h5py import h5d, h5s, h5t
from numpy.dtypes import StringDType
from oracle import accelerated_eagerly, assert_same, counting, h5py_read, write

import h5fast

requires_hdf5_2 = pytest.mark.skipif(h5py.version.hdf5_version_tuple < (2,), reason="needs HDF5 2")


@pytest.mark.parametrize("name", ["variable", "fixed", "spaces", "scalar"])
@pytest.mark.parametrize("dtype", [StringDType(), StringDType(na_object=None)])
def test_stringdtype_matches_h5py(tmp_path, name, dtype):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("variable", (4,), h5py.string_dtype())[:2] = ["é", ""]
        file.create_dataset("scalar", (), h5py.string_dtype())
        file["fixed"] = np.array([b"ab\0cd", b"whole", b"", b"\0a"], "S5")
        padded = h5t.py_create(np.dtype("S5")).copy()
        padded.set_strpad(h5t.STR_SPACEPAD)
        file.create_dataset("spaces", (4,), h5py.Datatype(padded))[:3] = [b"a b", b"whole", b""]
    with h5py.File(path) as file:
        expected = np.asarray(file[name].astype(dtype)[...], dtype)
    array, destination = h5fast.open(path)[name], np.empty(expected.shape, dtype)
    array.read_direct(destination)
    for actual in array.astype(dtype)[...], np.asarray(array, dtype), destination:
        assert (actual.dtype, actual.tolist()) == (dtype, expected.tolist())
    if expected.ndim:
        joined, rows = h5fast.open([path, path])[name].astype(dtype), [7, 0, 2, 5, 2]
        assert joined[rows].tolist() == np.tile(expected, 2)[rows].tolist()
        assert joined[6] == expected[2]


def test_stringdtype_without_empty_strings_is_native(tmp_path):
    path = write(tmp_path / "a.h5", ["a", "b"])
    with counting() as counters:
        values = h5fast.open(path)["x"].astype(StringDType(na_object=None))[...]
    assert values.tolist() == ["a", "b"] and counters["jobs"]


@requires_hdf5_2
@pytest.mark.parametrize("dtype", ["f8", ">f4", "u1"])
def test_native_complex_converts_as_in_h5py(tmp_path, dtype):
    path, values = tmp_path / "a.h5", np.arange(-100, 500, 100) + 1j
    with h5py.File(path, "w", libver="latest") as file:
        dataset = h5d.create(file.id, b"x", h5t.COMPLEX_IEEE_F64LE, h5s.create_simple((6,)))
        dataset.write(h5s.ALL, h5s.ALL, values, h5t.COMPLEX_IEEE_F64LE)
        file["compound"] = values
    with h5py.File(path) as file:
        expected = file["x"].astype(dtype)[...]
    array, destination = h5fast.open(path)["x"], np.zeros((2, 6), dtype)
    array.read_direct(destination)
    for actual in array.astype(dtype)[...], np.asarray(array, dtype), *destination:
        assert_same(actual, expected)
    assert_same(array.astype(dtype)[2], expected[2])
    assert_same(h5fast.open([path, path])["x"].astype(dtype)[4:8], expected[[4, 5, 0, 1]])
    with pytest.raises(OSError, match="conversion"):
        h5fast.open(path)["compound"].astype(dtype)[...]


@requires_hdf5_2
def test_compressed_chunks_over_4_gib_go_to_h5py(tmp_path):
    path, length = tmp_path / "a.h5", 2**32 + 1024
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", (length,), "u1", chunks=(length,), compression=1, fillvalue=7)
    assert_same(h5fast.read(path, "x", np.s_[:5]), h5py_read(path, "x", np.s_[:5]))
    assert "4 GiB" in h5fast.explain(path, "x").reason


def write_invalid_fill_reference(path, **options):
    """The earliest format has no checksum in its object headers."""
    fill_value, values = b"no label here", [f"row {index}" for index in range(600)]
    with h5py.File(path, "w", libver="earliest") as file:
        dtype = h5py.string_dtype()
        file.create_dataset("x", data=values, dtype=dtype, fillvalue=fill_value, **options)
    content = path.read_bytes()
    reference = struct.pack("<IQ", len(fill_value), content.index(b"GCOL"))
    path.write_bytes(content.replace(reference, struct.pack("<IQ", len(fill_value), 2**24)))
    return path


@pytest.mark.parametrize("chunks", [None, (100,)])
def test_unreadable_creation_properties_go_to_h5py(tmp_path, chunks):
    path = write_invalid_fill_reference(tmp_path / "a.h5", chunks=chunks)
    expected = h5py_read(path, "x")
    assert "creation properties" in h5fast.explain(path, "x").reason
    for source in path, io.BytesIO(path.read_bytes()):
        assert_same(h5fast.read(source, "x"), expected)
        assert list(h5fast.open(source)["x"]) == expected.tolist()
        with h5py.File(source) as file:
            assert_same(h5fast.Array(file["x"])[...], expected)
        with accelerated_eagerly():
            assert_same(h5py_read(source, "x"), expected)
    assert_same(h5fast.read([path, path], "x"), np.tile(expected, 2))
    assert h5fast.verify(path).ok
