import h5py
import numpy as np
import pytest
import shards
from oracle import through_pickle

import h5fast


@pytest.fixture
def demos(tmp_path):
    """Two files of two groups. Each row of `x` holds its own number; one group is empty."""
    first = 0
    for file, lengths in enumerate([(3, 0), (2, 4)]):
        with h5py.File(tmp_path / f"{file}.h5", "w") as f:
            for group, length in enumerate(lengths):
                f[f"d{group}/x"] = np.arange(first, first + length)
                f[f"d{group}/x"].attrs["task"] = 10 * file + group
                f[f"d{group}/y"] = np.zeros(length)
                first += length
    return tmp_path / "?.h5"


@pytest.mark.parametrize("saved", [False, True])
def test_parts_name_each_dataset_with_its_rows_and_attributes(demos, tmp_path, saved):
    index = tmp_path / "index" if saved else None
    x = h5fast.open(demos, index=index)["*/x"]
    assert [(part.start, part.stop) for part in x.parts] == [(0, 3), (3, 3), (3, 5), (5, 9)]
    assert [part.attrs["task"] for part in x.parts] == [0, 1, 10, 11]
    for part in x.parts:
        with h5py.File(part.path) as f:
            assert f[part.name][...].tolist() == x[part.start : part.stop].tolist()
    assert x.parts[-1] == x.parts[3] == x.parts[1:][2] == through_pickle(x.parts[3])
    assert through_pickle(x.parts)[2].attrs == {"task": 10}
    assert "1 more" in repr(x.parts)
    with pytest.raises(IndexError, match="has 4"):
        x.parts[4]


def test_one_dataset_is_one_part(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f["x"], f["scalar"] = np.arange(5), 1
        f["x"].attrs["units"] = "m"
        assert h5fast.Array(f["x"]).parts[0].attrs == {"units": "m"}
    f = h5fast.open(tmp_path / "a.h5")
    (part,) = f["x"].parts
    assert (part.path, part.name, part.start, part.stop) == (str(tmp_path / "a.h5"), "/x", 0, 5)
    assert f["scalar"].parts[0].stop == 0
    assert h5fast.Dataset(f, "x").locate(-1) == (part, 4)


@pytest.mark.parametrize(
    "options", [{}, {"window": 2, "stride": 1}, {"window": 2, "starts": [7, 0]}, {"window": "file"}]
)
def test_a_sample_is_where_locate_says(demos, options):
    data = h5fast.Dataset(demos, {"a": "*/x", "b": "*/y"}, **options)
    for number, sample in enumerate(data):
        part, row = data.locate(number)
        values = np.atleast_1d(sample["a"]).tolist()
        with h5py.File(part.path) as f:
            assert f[part.name][row : row + len(values)].tolist() == values
        assert data.locate(number, "b")[0].name == part.name.replace("x", "y")


def test_an_empty_file_is_located_too(demos):
    data = h5fast.Dataset(demos, "*/x", window="file")
    assert [data.locate(i)[0].attrs["task"] for i in range(4)] == [0, 1, 10, 11]


@pytest.mark.parametrize("suffix", ["parquet", "h5"])
def test_a_row_of_a_table_is_located_in_its_file(tmp_path, suffix):
    pd = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow" if suffix == "parquet" else "tables")
    paths = [str(tmp_path / f"{number}.{suffix}") for number in range(3)]
    for path, length in zip(paths, [2, 0, 3], strict=True):
        frame = pd.DataFrame({"n": np.arange(length)})
        frame.to_parquet(path) if suffix == "parquet" else frame.to_hdf(path, key="k")
    data = h5fast.Dataset(h5fast.Frame(paths), "n")
    found = [data.locate(i) for i in range(5)]
    assert [row for _, row in found] == list(data)
    assert [part.path for part, _ in found] == [paths[0]] * 2 + [paths[2]] * 3


class Doubled(h5fast.Dataset):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index // 2)


def test_what_cannot_be_located_says_why(tmp_path):
    paths = shards.write(tmp_path, [4])
    with pytest.raises(IndexError):
        h5fast.Dataset(paths, "x").locate(4)
    with pytest.raises(KeyError, match="no field 'id'"):
        h5fast.Dataset(paths, "x").locate(0, "id")
    with pytest.raises(TypeError, match="length of its own"):
        Doubled(paths, "x").locate(1)
    with pytest.raises(TypeError, match="function"):
        h5fast.Dataset.from_function(int, 4).locate(1)
