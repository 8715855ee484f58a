"""Damage to HDF5's global heap, which holds the pickled columns of the `fixed` format."""

import h5py
import pandas as pd
import pytest
from table_oracle import assert_same

import h5fast

DATA = pd.DataFrame({"first": ["a", "bc"], "n": [1, 2], "second": ["de", "f"]})
HEADER = 16


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The bytes of a store, and where the parts are that lead to the column "second"."""
    path = tmp_path_factory.mktemp("heap") / "a.h5"
    DATA.to_hdf(path, key="a")
    data = path.read_bytes()
    with h5py.File(path) as file:
        [first, second] = [
            dataset
            for word in (b"bc", b"de")
            for dataset in file["a"].values()
            if dataset.dtype == object and word in dataset[0].tobytes().split(b"]")[-1]
        ]
        return data, {
            "reference": second.id.get_chunk_info(0).byte_offset,
            "collection": data.index(b"GCOL"),
            "earlier object": data.index(first[0].tobytes()) - HEADER,
            "object": data.index(second[0].tobytes()) - HEADER,
        }


@pytest.mark.parametrize(
    ("part", "offset", "replacement"),
    [
        pytest.param("reference", 0, b"\xff" * 4, id="length past the file"),
        pytest.param("reference", 0, b"\x08\0", id="shorter length"),
        pytest.param("reference", 4, b"\xff" * 8, id="address past the file"),
        pytest.param("reference", 4, bytes(8), id="address of something else"),
        pytest.param("reference", 12, b"\x63", id="unknown number"),
        pytest.param("reference", 12, bytes(4), id="number of the free space"),
        pytest.param("collection", 0, b"X", id="signature"),
        pytest.param("collection", 4, b"\x02", id="version"),
        pytest.param("collection", 8, bytes(8), id="collection of no size"),
        pytest.param("earlier object", 0, bytes(2), id="early free space"),
        pytest.param("earlier object", 8, b"\xff" * 8, id="step past the file"),
        pytest.param("object", 0, b"\x63", id="other number"),
        pytest.param("object", 8, bytes(8), id="object of no size"),
        pytest.param("object", 8, b"\xff" * 8, id="object past the file"),
    ],
)
def test_a_damaged_heap_is_named(store, tmp_path, part, offset, replacement):
    data, start = bytearray(store[0]), store[1][part] + offset
    data[start : start + len(replacement)] = replacement
    (tmp_path / "a.h5").write_bytes(data)
    with pytest.raises(h5fast.CorruptDataError, match=r"a\.h5.*block\d_values.*heap"):
        h5fast.read_frame(tmp_path / "a.h5", columns=["second"])
    assert_same(h5fast.read_frame(tmp_path / "a.h5", columns=["n"]), DATA[["n"]])
