"""What h5py reads for us takes the same selections, and costs what was asked for."""

from unittest import mock

import h5py
import numpy as np
import pytest
from h5py import MultiBlockSlice
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, write
from test_properties import keys, orthogonal

import h5fast
from h5fast._hdf5 import boxes, fallback
from h5fast._hdf5.describe import describe_held
from h5fast._stores.through_h5py import HeldStore

VALUES = np.arange(12 * 40 * 25).reshape(12, 40, 25)


@pytest.fixture(scope="module")
def arrays():
    with h5py.File.in_memory() as file:
        file.create_dataset("chunked", data=VALUES, chunks=(4, 3, 5), scaleoffset=0)
        file["contiguous"], file["text"] = VALUES, VALUES.astype("S").astype(object)
        found = {name: h5fast.Array(file[name]) for name in file}
        found["as stored"] = as_stored(file["chunked"])
        yield found


def as_stored(dataset):
    return h5fast.Array(HeldStore(describe_held(dataset, dataset.dtype), dataset))


@settings(max_examples=250)
@given(st.data(), st.sampled_from([700, 2**24]), st.sampled_from([1, 2**16]))
def test_any_selection(arrays, data, box_bytes, call_bytes):
    name = data.draw(st.sampled_from(list(arrays)))
    key = list(data.draw(keys(VALUES.shape, beyond_h5py=True)))
    theirs = key.copy()
    for axis in range(len(key)):
        if not data.draw(st.integers(0, 3)):
            key[axis], theirs[axis] = MultiBlockSlice(1, 8, 2, 2), [1, 2, 9, 10]
    limits = mock.patch.multiple(boxes, BOX_BYTES=box_bytes, _CALL_BYTES=call_bytes)
    with limits, counting() as spent:
        actual = arrays[name][tuple(key)]
    values = VALUES.astype("S").astype(object) if name == "text" else VALUES
    assert_same(actual, orthogonal(values, theirs))
    assert spent["jobs"] == 0


@pytest.fixture
def fetched(monkeypatch):
    """The number of values in each box that h5py is asked for."""
    sizes, real = [], h5py.Dataset.__getitem__

    def counted(dataset, key, **options):
        box = real(dataset, key, **options)
        sizes.append(np.size(box))
        return box

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    return sizes


@pytest.mark.parametrize("stored_bytes", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, [0, 799], :],
        np.s_[:, :, [0, 799]],
        np.s_[:, ::799, ::799],
        np.s_[[0, 1], MultiBlockSlice(0, 798, 2, 2), MultiBlockSlice(0, 798, 2, 2)],
    ],
    ids=str,
)
def test_chunks_in_between_are_not_read(tmp_path, key, stored_bytes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (2, 800, 800), "i4", chunks=(2, 100, 100), compression=1)
        dataset[:, ::799], dataset[:, :, ::799] = 1, 2
        dataset.id.write_direct_chunk((0, 400, 400), b"damaged")
        if key[1] != slice(None):
            dataset.id.write_direct_chunk((0, 400, 0), b"damaged")
        array = as_stored(dataset) if stored_bytes else h5fast.Array(dataset)
        assert_same(array[key], dataset[key])
        with pytest.raises(OSError, match="dataset '/x'"):
            array[...]


def test_values_in_between_are_not_read_from_a_heap_a_source_or_a_long_row(tmp_path, fetched):
    path = write(tmp_path / "a.h5", np.full((50, 40), b"text", object), "text")
    with h5py.File(path, "a") as file:
        layout = h5py.VirtualLayout((3, 50_000), "f8")
        layout[...] = h5py.VirtualSource(
            file.create_dataset("flat", data=np.eye(3, 50_000, 0, "f4"))
        )
        file.create_virtual_dataset("virtual", layout)
        for dataset in file.values():
            array, expected = h5fast.Array(dataset), dataset[:, [0, dataset.shape[1] - 1]]
            fetched.clear()
            assert_same(array[:, [0, -1]], expected)
            assert sum(fetched) == expected.size


@pytest.mark.parametrize("chunks", [(10, 500), (10, 1)], ids=str)
def test_a_dense_list_is_one_slice(tmp_path, fetched, chunks):
    values = np.arange(10 * 2000).reshape(10, 2000)
    path = write(tmp_path / "a.h5", values, chunks=chunks, scaleoffset=0)
    columns = np.random.default_rng(0).permutation(2000)[:1500]
    assert_same(h5fast.read(path, "x", np.s_[:, columns]), values[:, columns])
    assert len(fetched) == 1


def test_a_column_of_each_chunk_takes_bounded_memory(tmp_path, monkeypatch, fetched):
    values = np.arange(10 * 2000).reshape(10, 2000)
    path = write(tmp_path / "a.h5", values, chunks=(10, 100), scaleoffset=0)
    monkeypatch.setattr(boxes, "BOX_BYTES", 4 * 1000 * 8)
    assert_same(h5fast.read(path, "x", np.s_[:, np.arange(7, 2000, 100)]), values[:, 7::100])
    assert len(fetched) == 5 and max(fetched) <= 4000


@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_one_row_goes_to_h5py_as_it_is(tmp_path, shape):
    values = np.arange(np.prod(shape)).reshape(shape)
    write(tmp_path / "a.h5", values, scaleoffset=0)
    array = h5fast.open(tmp_path / "a.h5")["x"]
    with mock.patch.object(fallback, "read_into", side_effect=AssertionError):
        for row in (0, np.uint8(5)):
            assert_same(array[row], values[row])
    assert_same(array[-1], values[-1])
    with pytest.raises(IndexError):
        array[6]
