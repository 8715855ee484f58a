"""Integers that a null would convert to float64 are exact, or raise."""

import numpy as np
import pytest

import h5fast

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")

LARGE = 2**53 + 1


def raises_rounding_error():
    return pytest.raises(ValueError, match=rf"rounds values beyond 2\*\*53 such as -?{LARGE}")


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, LARGE, None]),
        pa.array([1, -LARGE, None]),
        pa.array([1, LARGE, None], pa.uint64()),
        pa.array([[1, 2], [3, LARGE], [None, 4]], pa.list_(pa.int64(), 2)),
    ],
    ids=["int64", "negative", "uint64", "fixed_size_list"],
)
def test_null_in_another_row_group_raises(tmp_path, column, statistics):
    table, path = pa.table({"id": column, "x": [1, 2, 3]}), tmp_path / "a.parquet"
    pq.write_table(table, path, row_group_size=1, write_statistics=statistics)
    with raises_rounding_error() as error:
        h5fast.Dataset(path, "id")
    assert "column 'id'" in str(error.value) and "a.parquet" in str(error.value)
    for rows in [...] if column.type.num_fields else [..., [1]]:
        with raises_rounding_error():
            h5fast.read_frame(path, rows=rows)
    assert h5fast.read_frame(path, columns=["x"])["x"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("statistics", [True, False])
def test_integers_within_float_range_are_exact(tmp_path, statistics):
    table, path = pa.table({"id": [2**53, -(2**53), None]}), tmp_path / "a.parquet"
    pq.write_table(table, path, row_group_size=1, write_statistics=statistics)
    for actual in h5fast.Dataset(path, "id")[:], h5fast.read_frame(path)["id"].to_numpy():
        np.testing.assert_array_equal(actual, [2.0**53, -(2.0**53), np.nan], strict=True)


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]"])
def test_nullable_pandas_column_is_exact_in_frame_and_raises_in_dataset(tmp_path, dtype):
    expected = pd.DataFrame({"id": pd.array([LARGE, None], dtype)})
    expected.to_parquet(tmp_path / "a.parquet")
    frame = h5fast.Frame(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(frame.read(), expected)
    with raises_rounding_error():
        h5fast.Dataset(frame, "id")


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[LARGE], [None]]),
        pa.array([{"a": LARGE}, {"a": None}]),
        pa.array([[{"a": [LARGE]}], [{"a": [None]}]]),
        pa.array([[("k", LARGE)], [("k", None)]], pa.map_(pa.string(), pa.int64())),
    ],
    ids=["list", "struct", "nested", "map"],
)
def test_nested_null_raises(tmp_path, column):
    pq.write_table(pa.table({"id": column}), path := tmp_path / "a.parquet", row_group_size=1)
    frame = h5fast.Frame(path)
    for read in frame.read, lambda: h5fast.Dataset(path, "id"):
        with raises_rounding_error():
            read()
    assert str(LARGE) in repr(frame[:1]["id"][0])


def test_null_list_or_null_in_another_member_keeps_integers(tmp_path):
    table = pa.table(
        {"list": [[LARGE], None], "struct": [{"a": LARGE, "b": None}, {"a": 1, "b": 1}]}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    batch = h5fast.Dataset(tmp_path / "a.parquet", table.column_names)[:]
    assert int(batch["list"][0][0]) == batch["struct"][0]["a"] == LARGE


@pytest.mark.parametrize("null_type", [pa.int64(), pa.int8(), pa.null()], ids=str)
def test_null_in_another_shard_raises(tmp_path, null_type):
    for name, column in {"0": pa.array([LARGE]), "1": pa.nulls(1, null_type)}.items():
        pq.write_table(pa.table({"id": column}), tmp_path / f"{name}.parquet")
    with raises_rounding_error():
        h5fast.Dataset(tmp_path, "id")
    with raises_rounding_error():
        h5fast.read_frame(tmp_path, rows=[0])


@pytest.mark.parametrize("levels", [["id"], ["x", "id"]])
@pytest.mark.parametrize("rows", [..., [0]])
def test_null_in_index_raises(tmp_path, levels, rows):
    frame = pd.DataFrame({"id": [LARGE, 0], "x": [1, 2], "y": 0.5}).set_index(levels)
    table = pa.Table.from_pandas(frame, preserve_index=True)
    table = table.set_column(table.column_names.index("id"), "id", pa.array([LARGE, None]))
    pq.write_table(table, tmp_path / "a.parquet")
    with raises_rounding_error():
        h5fast.read_frame(tmp_path / "a.parquet", rows=rows)


def test_range_index_beside_float_index_raises(tmp_path):
    pd.DataFrame({"x": 1}, pd.RangeIndex(LARGE, LARGE + 1)).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"x": 1}, [np.nan]).to_parquet(tmp_path / "1.parquet")
    with raises_rounding_error():
        h5fast.read_frame(tmp_path)


@pytest.mark.parametrize("shards", [[[LARGE, None]], [[LARGE], [1, None]], [[LARGE], [None]]])
def test_store_categorical_with_missing_value_raises_in_dataset(tmp_path, shards):
    pytest.importorskip("tables")
    for index, values in enumerate(shards):
        categories = pd.Index([value for value in values if value], "int64")
        column = pd.Categorical.from_codes([0 if value else -1 for value in values], categories)
        pd.DataFrame({"id": column}).to_hdf(tmp_path / f"{index}.h5", key="k", format="table")
    frame = h5fast.Frame(tmp_path / "*.h5")
    assert frame.read()["id"].cat.categories[0] == LARGE
    with raises_rounding_error():
        h5fast.Dataset(frame, "id")
