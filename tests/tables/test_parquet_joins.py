"""Parquet shards as pipelines leave them, with the shards read one by one as the oracle."""

import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import through_pickle
from table_oracle import assert_reads_like, assert_same

import h5fast

NOON = dt.datetime(2024, 1, 1, 12)


def save(folder, shards, **options):
    for number, shard in enumerate(shards):
        table = shard if isinstance(shard, pa.Table) else pa.Table.from_pandas(shard)
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=2, **options)
    return folder


def columns(*arrays):
    return [pa.table({"x": array, "n": range(len(array))}) for array in arrays]


def recount(path, old, new, following):
    """Change a count of rows in a footer, where Thrift doubles it."""
    before, after = (bytes([0x16, 2 * count]) + following for count in (old, new))
    assert path.read_bytes().count(before) == 1
    path.write_bytes(path.read_bytes().replace(before, after))


@pytest.mark.parametrize("total", [0, 2, 9])
@pytest.mark.parametrize("alone", [False, True])
def test_the_row_groups_count_and_not_the_footers_total(tmp_path, total, alone):
    frames = [pd.DataFrame({"a": [1, 2, 3]}), pd.DataFrame({"a": [4, 5]})][: 2 - alone]
    recount(save(tmp_path, frames) / "0.parquet", 3, total, following=b"\x19\x2c")
    assert pq.read_metadata(tmp_path / "0.parquet").num_rows == total
    assert_reads_like(pd.concat(frames, ignore_index=True), tmp_path)
    windows = h5fast.Dataset(tmp_path, "a", window="file")
    assert [window.tolist() for window in windows] == [frame["a"].tolist() for frame in frames]


def test_a_row_group_with_values_but_no_rows_is_damage(tmp_path):
    recount(save(tmp_path, [pd.DataFrame({"a": [1, 2, 3]})]) / "0.parquet", 1, 0, b"\x26")
    with pytest.raises(h5fast.CorruptDataError, match=r"0\.parquet.*row group 1 .* 0 rows"):
        h5fast.Frame(tmp_path)


INDEXES = {
    "filtered": [range(5), [5, 6, 9], range(10, 16, 2)],
    "stored_first": [[2**60 + 1, 3, 9], range(4, 1, -1)],
    "named": [pd.RangeIndex(3, name="id"), pd.Index([7, 5, 9], "int32", name="id")],
    "named_in_one": [pd.Index([7, 5, 9], name="id"), range(3)],
    "floats": [range(2), [0.5, 2, 1]],
    "text": [range(2), ["a", "b", "c"]],
    "times": [pd.date_range("2024", periods=3, tz="UTC"), range(2)],
    "levels": [range(2), pd.MultiIndex.from_product([[1], ["a", "b"]])],
}


@pytest.mark.parametrize("case", INDEXES)
def test_an_index_that_only_some_shards_store(tmp_path, case):
    frames = [pd.DataFrame({"x": range(len(index)), "s": "a"}, index) for index in INDEXES[case]]
    expected = pd.concat(frames)
    assert_reads_like(expected, save(tmp_path, frames))
    assert_same(through_pickle(h5fast.Frame(tmp_path))[:], expected)


def test_different_indexes_block_frames_but_not_fields(tmp_path):
    frames = [pd.DataFrame({"x": [1, 2], name: ["a", "b"]}).set_index(name) for name in "ij"]
    with pytest.raises(ValueError, match=r"0\.parquet.*1\.parquet.*columns \['i'\]"):
        h5fast.Frame(save(tmp_path, frames), columns=["x"])
    assert h5fast.Dataset(tmp_path, "x")[[3, 0]].tolist() == [2, 1]


def categories(*words):
    return pa.array(words).dictionary_encode()


# Each shard's column, then the type that holds all.
WIDENED = {
    "integers": (pa.array([1, -2], "i1"), pa.array([2**32 - 1, 0, 1], "u4"), "i8"),
    "integers_with_nulls": (pa.array([1, None], "i1"), pa.array([300], "i2"), "i2"),
    "hashes": (pa.array([2**62 + 1]), pa.array([2**64 - 1, 3], "u8"), "u8"),
    "unsigned_then_negative": (pa.array([2**62 + 1], "u8"), pa.array([-1]), "i8"),
    "floats": (pa.array([0.5], "f4"), pa.array([0.1, 1e300]), "f8"),
    "whole_then_floats": (pa.array([2**53, 1, 2]), pa.array([0.5], "f4"), "f8"),
    "decimals": (pa.array([Decimal("123.5")]), pa.array([Decimal("0.125")]), pa.decimal128(6, 3)),
    "times": (
        pa.array([NOON], pa.timestamp("ms", "UTC")),
        pa.array([1000], pa.timestamp("ns", "UTC")),
        pa.timestamp("ns", "UTC"),
    ),
    "spans": (pa.array([1], pa.duration("us")), pa.array([2], pa.duration("s")), pa.duration("us")),
    "bytes": (pa.array([b"a"], pa.binary(1)), pa.array([b"bc"]), pa.binary()),
    "words_then_categories": (pa.array(["a", None]), categories("b", None, "a"), pa.string()),
    "categories_then_words": (categories("b"), pa.array(["a", None]), categories("a").type),
    "lists": (pa.array([[1], None, []]), pa.array([[0.5]], pa.list_(pa.float32(), 1)), None),
    "null_member": (pa.array([{"a": 1, "b": None}, None]), pa.array([{"a": 2, "b": "p"}]), None),
    "reordered_members": (pa.array([{"a": 1, "b": 2}]), pa.array([{"b": 3, "a": 0.5}, None]), None),
    "another_member": (pa.array([{"a": 1}]), pa.array([{"a": 2, "b": "p"}]), None),
    "structs_in_lists": (
        pa.ListArray.from_arrays(
            [0, 0, 2], pa.array([{"a": "p", "b": None}, {"a": "q", "b": None}])
        ),
        pa.ListArray.from_arrays([0, 1], pa.array([{"b": [0.5], "a": "r"}])),
        None,
    ),
    "maps": (
        pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        pa.array([[("k", 0.5)]], pa.map_(pa.string(), pa.float64())),
        pa.map_(pa.string(), pa.float64()),
    ),
}


@pytest.mark.parametrize("case", WIDENED)
def test_types_that_differ_are_widened(tmp_path, case):
    *arrays, kind = WIDENED[case]
    whole = pa.array([value for array in arrays for value in array.to_pylist()], kind)
    expected = pa.table({"x": whole}).to_pandas()
    save(tmp_path, [pa.table({"x": array}) for array in arrays])
    assert_reads_like(expected, tmp_path)
    pq.write_table(pa.table({"x": whole}), tmp_path / "_whole")
    got, wanted = (h5fast.Dataset(path, "x") for path in (tmp_path, tmp_path / "_whole"))
    rows = list(range(len(whole)))
    assert_same(pd.Series(got[rows]), pd.Series(wanted[rows]))


def test_vectors_of_different_widths_of_number_stay_vectors(tmp_path):
    narrow = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2))
    save(tmp_path, columns(narrow, pa.array([[0.1, 7]], pa.list_(pa.float64(), 2))))
    batches = list(h5fast.Loader(h5fast.Dataset(tmp_path, "x"), 3))
    expected = np.array([[1, 2], [3, 4], [5, 6], [0.1, 7]])
    np.testing.assert_array_equal(np.concatenate(batches), expected, strict=True)


@pytest.mark.parametrize(
    ("first", "second", "value"),
    [
        ("Float32", "Float64", 0.1),
        ("Int8", "float64", 0.1),
        ("int8", "Int64", 2**60 + 1),
        ("UInt8", "uint16", 300),
        ("int8[pyarrow]", "int64[pyarrow]", 300),
        ("datetime64[ms, UTC]", "datetime64[ns, UTC]", 1),
    ],
)
def test_the_first_shards_pandas_type_narrows_nothing(tmp_path, first, second, value):
    frames = [pd.Series([x]).astype(t).to_frame("x") for x, t in ((1, first), (value, second))]
    assert_reads_like(pd.concat(frames, ignore_index=True), save(tmp_path, frames))


LOSSY = {
    "beyond_floats": ([0.5], [1, 2, 2**53 + 1]),
    "beyond_floats_in_a_list": ([[0.5]], [[2**53 + 1]]),
    "beyond_floats_in_a_struct": ([{"a": 0.5}], [{"a": -(2**53) - 1}]),
    "both_signs": ([-1], pa.array([2**63], "u8")),
    "beyond_nanoseconds": (pa.array([1], pa.timestamp("ns")), [dt.datetime(9999, 1, 1)]),
    "zones": (pa.array([1], pa.timestamp("us", "UTC")), [NOON]),
    "flags": ([True], [2]),
    "members": ([{"a": 1}], [{"a": "p"}]),
    "text_and_bytes": (["a"], [b"a"]),
}


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("case", LOSSY)
def test_what_no_type_holds_blocks_only_its_column(tmp_path, case, statistics):
    save(tmp_path, columns(*LOSSY[case]), write_statistics=statistics)
    message = r"0\.parquet.*1\.parquet.* cannot join: the column 'x' is"
    with pytest.raises(ValueError, match=message):
        h5fast.Frame(tmp_path)
    with pytest.raises(ValueError, match=message):
        h5fast.Dataset(tmp_path, "x")
    numbers = [n for array in LOSSY[case] for n in range(len(array))]
    assert h5fast.read_frame(tmp_path, columns="n")["n"].tolist() == numbers


def test_statistics_spare_the_pass_that_checks_a_widened_column(tmp_path, monkeypatch):
    times = [pa.array([1], pa.timestamp(unit)) for unit in ("ns", "ms")]
    save(tmp_path, [pa.table({"x": [x], "t": t}) for x, t in zip((0.5, 1), times, strict=True)])
    monkeypatch.delattr(pq.ParquetFile, "read_row_groups")
    assert h5fast.Frame(tmp_path).dtypes.tolist() == ["float64", "datetime64[ns]"]


@pytest.mark.parametrize("holder", [0, 1])
def test_an_extra_column_blocks_only_itself(tmp_path, holder):
    frames = [pd.DataFrame({"a": [1, 2, 3], "s": "p"})] * 2
    expected = pd.concat(frames, ignore_index=True)
    frames[holder] = frames[holder].assign(b=pd.array([1, None, 2]))[["b", "a", "s"]]
    save(tmp_path, frames)
    assert_same(h5fast.read_frame(tmp_path, columns=["a", "s"]), expected)
    loader = h5fast.Loader(h5fast.Dataset(tmp_path, "a"), 4)
    assert np.concatenate(list(loader)).tolist() == expected["a"].tolist()
    for chosen in (None, ["b"]):
        with pytest.raises(ValueError, match=r"0\.parquet.*1\.parquet.*columns \['b'\]"):
            h5fast.Frame(tmp_path, columns=chosen)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([[2**60 + 1, None], None, []]),
        pa.array([{"a": 1}, None, {"a": None}]),
        pa.array([[1], [2], [3]], pa.list_(pa.int8(), 1)),
        pa.array([b"a", None, b"c"], pa.binary(1)),
        pa.array(["a", None, "c"]).dictionary_encode(),
    ],
    ids=lambda values: str(values.type),
)
def test_arrow_backed_columns_that_pandas_cannot_read_back(tmp_path, values):
    frame = pd.DataFrame({"n": [1, 2, 3], "x": pd.arrays.ArrowExtensionArray(values), "s": "a"})
    save(tmp_path, [frame])
    assert_same(h5fast.read_frame(tmp_path, columns=["n", "s"]), frame[["n", "s"]])
    for rows in (slice(None), [2, 0], []):
        assert_same(h5fast.read_frame(tmp_path, rows=rows), frame.iloc[rows])
    if values.type == pa.list_(pa.int64()):
        with pytest.raises(ValueError, match="rounds values"):
            h5fast.Dataset(tmp_path, "x")
    else:
        assert h5fast.Dataset(tmp_path, ["n", "x"])[[2, 0]]["n"].tolist() == [3, 1]


def test_a_type_from_a_missing_library_blocks_only_its_column(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"n": [1], "x": [0.5]}))
    described = table.schema.pandas_metadata
    described["columns"][1]["numpy_type"] = "unit[metre]"
    save(tmp_path, [table.replace_schema_metadata({"pandas": json.dumps(described)})])
    assert h5fast.read_frame(tmp_path, columns="n")["n"].tolist() == [1]
    with pytest.raises(ValueError, match=r"0\.parquet.*'x'.*unit\[metre\]"):
        h5fast.Frame(tmp_path)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [pd.array([1, None], "Int64"), [None, None]])
def test_large_integers_stay_exact_beside_nulls(tmp_path, other, order):
    frames = [pd.DataFrame({"x": [2**53 + 1, 2]}), pd.DataFrame({"x": other})][::order]
    expected = pd.concat([frame.astype("Int64") for frame in frames], ignore_index=True)
    assert_reads_like(expected, save(tmp_path, frames))


@pytest.mark.parametrize("order", [1, -1])
def test_text_beside_a_shard_of_nan(tmp_path, order):
    frames = [pd.DataFrame({"x": ["a", "b"]}), pd.DataFrame({"x": [np.nan] * 3})][::order]
    values = h5fast.read_frame(save(tmp_path, frames))["x"]
    assert values.fillna("-").tolist() == pd.concat(frames)["x"].fillna("-").tolist()
    pd.DataFrame({"x": [np.nan, 1.5]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(ValueError, match="cannot join"):
        h5fast.Frame(tmp_path)
