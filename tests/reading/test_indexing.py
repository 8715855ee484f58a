"""Each kind of index gives h5py's result, or h5py's type of exception."""

import h5py
import numpy as np
import pytest
from h5py import MultiBlockSlice
from oracle import assert_same, h5py_read

import h5fast

VALUES = np.arange(6 * 5 * 4, dtype=">i4").reshape(6, 5, 4)
RECORDS = np.zeros(6, [("a", "u1"), ("b", ">f8", (2,)), ("c", "S2")])
RECORDS["a"], RECORDS["b"], RECORDS["c"] = range(6), VALUES[:, 0, :2], b"hi"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("indexing") / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(4, 2, 3), compression="gzip")
        file.create_dataset("records", data=RECORDS, chunks=(4,), compression="lzf")
        file.create_dataset(
            "mixed", data=np.array([(1, "a")], [("n", "i4"), ("s", h5py.string_dtype())])
        )
        file.create_dataset("no_rows", (0, 3), "f4")
        file.create_dataset("pairs", (3,), np.dtype(("i2", (2,))))[...] = [[1, 2], [3, 4], [5, 6]]
        file["scalar"], file["text"], file["null"] = 2.5, "text", h5py.Empty("f4")
        file["record"] = RECORDS[1]
        file["texts"] = ["a", "b", "c"]
        file["region"] = file["x"].regionref[1:3, 2]
        file["object"] = file["x"].ref
    return path


ACCEPTED = {
    "x": [
        *((), ..., -1, True, np.int8(2), np.uint64(2), np.array(3), (1, 2, 3), (1, ..., 2, 3)),
        *(
            np.s_[2:2],
            np.s_[9:],
            np.s_[: 99 : 10**30],
            np.s_[..., 1],
            np.s_[np.int64(1) : np.int8(4)],
        ),
        *([], [1, -1], range(1, 4), ((1, 2),), np.array([1, 5], "u8"), np.s_[0, :, [1, 2]]),
        *(VALUES % 3 == 0, VALUES < 0, np.arange(6) > 2, np.s_[:, np.arange(5) != 1]),
        [True, False, True, False, False, False],
        MultiBlockSlice(start=1, count=2, stride=3, block=2),
        (MultiBlockSlice(stride=3, block=2), [0, 4], MultiBlockSlice(stride=2)),
    ],
    "records": ["a", "b", ("c", "a"), (2, "a"), ("b", 2), (2, "c", "a"), ("a", [1, 3]), 2],
    "mixed": ["n", "s", ("s", "n"), 0, (0, "s")],
    "no_rows": [..., np.s_[:, 1], []],
    "pairs": [..., 1, [0, 2]],
    "scalar": [(), ...],
    "text": [(), ...],
    "null": [(), ...],
    "texts": [1, [0, 2], np.s_[1:1]],
}
REFUSED = {
    "x": [
        *(6, -7, [7], [-7], (0, 5), 2**70, np.array([2**63], "u8"), np.s_[::0], (..., ...)),
        *((0, 0, 0, 0), "a", None, (0, None), 1.0, [1.0], np.array([]), [[1]], ([1], [1]), ["a"]),
        *(np.ones(5, bool), np.ones((6, 5), bool), np.s_[1.0:], {}, MultiBlockSlice(count=9)),
    ],
    "records": ["z", ("a", "a"), (1, 1)],
    "no_rows": [0],
    "pairs": [(0, 0)],
    "scalar": [0, np.s_[:]],
    "null": [0],
    "texts": [3],
}


def cases(table):
    return [(name, key) for name, keys in table.items() for key in keys]


@pytest.mark.parametrize(("name", "key"), cases(ACCEPTED))
def test_accepted(path, name, key):
    if isinstance(key, slice) and key.step == 10**30:  # h5py overflows
        expected = VALUES[key]
    else:
        expected = h5py_read(path, name, key)
    assert_same(h5fast.read(path, name, key), expected)
    assert_same(h5fast.open(path)[name].read_many([key])[0], expected)


@pytest.mark.parametrize(("name", "key"), cases(REFUSED))
def test_refused(path, name, key):
    with pytest.raises((IndexError, ValueError, TypeError, OverflowError, OSError)) as by_h5py:
        h5py_read(path, name, key)
    expected = IndexError if by_h5py.type in (OverflowError, OSError) else by_h5py.type
    with pytest.raises(expected):
        h5fast.read(path, name, key)


def test_a_list_entry_equal_to_the_length_is_out_of_range(path):
    with pytest.raises(IndexError, match="index 6"):
        h5fast.read(path, "x", [6])


def test_references(path):
    file = h5fast.open(path)
    assert_same(file[file["object"][()]][...], VALUES)
    region = file["region"][()]
    assert_same(file[region][region], h5py_read(path, "x", region))


def test_torch_integers(path):
    torch = pytest.importorskip("torch")
    array = h5fast.open(path)["x"]
    for key in (torch.tensor(2), torch.tensor([2]), torch.tensor([4, 1])):
        assert_same(array[key], VALUES[key.numpy()])
    assert_same(array[torch.tensor(1) : torch.tensor(3)], VALUES[1:3])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("x", VALUES > 50),
        ("x", (1, 2, 3)),
        ("records", "b"),
        ("records", ("c", "a")),
        ("scalar", ()),
        ("text", ...),
        ("texts", [0, 2]),
        ("pairs", ...),
        ("record", "b"),
    ],
)
def test_out_is_filled_and_returned(path, name, key):
    expected = h5py_read(path, name, key)
    expected = np.asarray(expected, ">i4" if name == "x" else None)
    out = np.zeros(expected.shape, expected.dtype, order="F")
    assert h5fast.read(path, name, key, out=out) is out
    assert_same(out, expected)


def test_masked_truth_values_select_nothing(path):
    rows = np.ma.masked_array([True, True, False, True, True, False], [0, 1, 1, 0, 1, 0])
    points = np.ma.masked_array(VALUES % 2 == 0, VALUES % 3 == 0)
    for key in (rows, (0, 0, rows[:4]), points, np.ma.masked_array([1, 4])):
        assert_same(h5fast.read(path, "x", key), h5py_read(path, "x", key))
    assert h5fast.Dataset(path, "x")[rows].tolist() == VALUES[[0, 3]].tolist()


def test_a_masked_position_is_an_error(path):
    key = np.ma.masked_array([0, 2, 4], [0, 1, 0])
    for read in (h5py_read, h5fast.read):
        with pytest.raises(np.ma.MaskError):
            read(path, "x", key)
    with pytest.raises(np.ma.MaskError):
        h5fast.Dataset(path, "x", window=2, starts=key)
