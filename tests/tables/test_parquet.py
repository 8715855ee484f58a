"""Parquet, with pandas.read_parquet as the oracle."""

import contextlib
import datetime as dt
import resource
import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_oracle import assert_reads_like, assert_same

import h5fast
from h5fast.tables import is_parquet
from h5fast.tables._parquet import row_groups

ROWS = 50


def variety():
    rows = np.arange(ROWS)
    late = rows < 45
    times = pd.date_range("2024", periods=ROWS, freq="h", tz="Europe/Paris")
    frame = pd.DataFrame(
        {
            "n": rows,
            "nullable": pd.Series(rows, dtype="Int16").where(late),
            "flag": pd.Series(rows % 2 == 0, dtype=object).where(late, None),
            "text": pd.Series([f"é{i}" for i in rows]).where(late),
            "category": pd.Categorical.from_codes(rows // 20 - 1, ["z", "unused", "a"], True),
            "time": times,
            "span": times - times[0],
            "period": pd.period_range("2020-01", periods=ROWS, freq="M"),
            "interval": pd.interval_range(0, ROWS),
            "date": [dt.date(2020, 1, 1) + dt.timedelta(int(i)) for i in rows],
            "decimal": [Decimal(int(i)) / 4 for i in rows],
            "list": [list(range(i % 3)) for i in rows],
            "a.b": rows / 2,
            "a": [{"b": int(i)} for i in rows],
        }
    )
    frame.attrs = {"unit": ["mV"]}
    return frame


FRAMES = {
    "types": variety(),
    "range_index": variety()[["n"]].set_axis(pd.RangeIndex(200, 100, -2, name="r")),
    "unnamed_index": variety()[["n", "text"]].iloc[::-1].sample(frac=1, random_state=0),
    "time_index": variety().set_index("time"),
    "category_index": variety().set_index("category"),
    "multi_index": variety().set_index(["text", "n"]),
    "int_labels": pd.DataFrame(np.eye(ROWS, 3)),
    "multi_labels": pd.DataFrame(
        np.eye(ROWS, 4), columns=pd.MultiIndex.from_product([["a", "b"]] * 2)
    ),
    "no_rows": variety()[["n", "text", "time"]].iloc[:0],
    "only_index": variety().set_index("text")[[]],
}


@pytest.fixture
def reads(monkeypatch):
    """The row groups and columns that pyarrow is asked for."""
    calls, real = [], pq.ParquetFile.read_row_groups

    def spy(file, numbers, columns, **options):
        calls.extend((file.metadata.num_rows, number, sorted(columns)) for number in numbers)
        return real(file, numbers, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", spy)
    return calls


@pytest.mark.parametrize("case", FRAMES)
def test_files_that_pandas_wrote(tmp_path, case):
    FRAMES[case].to_parquet(tmp_path / "a.parquet", row_group_size=7)
    expected = pd.read_parquet(tmp_path / "a.parquet")
    assert_reads_like(expected, tmp_path / "a.parquet")
    assert h5fast.read_frame(tmp_path / "a.parquet").attrs == expected.attrs


@pytest.mark.parametrize("pattern", ["", "part-*.parquet"])
def test_shards_as_a_folder_or_a_glob(table_files, pattern):
    assert_reads_like(pd.read_parquet(table_files / "shards"), table_files / "shards" / pattern)


def test_corpus_files_equal_pandas(corpus):
    paths = sorted((corpus / "parquet-testing").glob("*.parquet"))
    assert len(paths) > 20
    for path in paths:
        try:
            assert_reads_like(pd.read_parquet(path), path)
        except Exception as error:
            error.add_note(path.name)
            raise


@pytest.mark.parametrize("statistics", [True, False])
def test_types_do_not_depend_on_the_rows_read(tmp_path, statistics):
    words = pa.array(["a", "a", "b", "c"])
    table = pa.table({"n": [1, 2, 3, None], "whole": [1, 2, 3, 4], "flag": [True] * 3 + [None]})
    for number in (0, 1):
        rows = slice(2 * number, 2 * number + 2)
        part = table[rows].append_column("word", words[rows].dictionary_encode())
        pq.write_table(part, tmp_path / f"{number}.parquet", write_statistics=statistics)
    assert_reads_like(pd.read_parquet(tmp_path), tmp_path)


def test_a_level_of_the_index_with_a_null_keeps_its_type(tmp_path):
    frame = pd.DataFrame({"a": pd.Series([1, 2, 3, None], dtype=object), "b": 1, "x": 0.5})
    frame.set_index(["a", "b"]).to_parquet(tmp_path / "a.parquet")
    expected = pd.read_parquet(tmp_path / "a.parquet")
    assert_same(h5fast.read_frame(tmp_path / "a.parquet", rows=[1, 0]), expected.iloc[[1, 0]])


def test_views_of_strings_are_read_in_any_order(tmp_path):
    kinds = {"s": pa.string_view(), "b": pa.binary_view()}
    table = pa.table({name: pa.array(list("abcde"), kind) for name, kind in kinds.items()})
    pq.write_table(table, tmp_path / "a", 3)
    rows = [4, 2, 0, 0]
    assert_same(h5fast.Frame(tmp_path)[rows], pd.read_parquet(tmp_path).iloc[rows])
    assert h5fast.Dataset(tmp_path / "a", "s")[rows].tolist() == list("ecaa")


def test_a_column_that_pyarrow_cannot_convert_without_a_chunk(tmp_path):
    lists = pa.array([[1], [2], [], None], pa.list_view(pa.int8()))
    pq.write_table(pa.table({"x": lists}), tmp_path / "a.parquet")
    frame = h5fast.Frame(tmp_path / "a.parquet")
    assert_same(frame[:], pd.read_parquet(tmp_path / "a.parquet"))
    assert frame[[]].shape == (0, 1)


def test_numbers_go_straight_into_numpys_memory(tmp_path):
    frame = pd.DataFrame(np.eye(50_000, 4)).rename(columns=str).assign(n=1)
    frame.insert(2, "flag", True)
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=5000)
    opened = h5fast.Frame(tmp_path / "a.parquet")
    opened[:1]
    before = pa.total_allocated_bytes()
    got = opened[:]
    assert pa.total_allocated_bytes() - before < 0.1 * frame.memory_usage().sum()
    assert_same(got, frame)


@pytest.mark.parametrize(("length", "calls"), [(10, ["abc"]), (1 << 17, ["a", "b", "c"])])
def test_short_columns_are_read_together_and_long_ones_alone(tmp_path, reads, length, calls):
    frame = pd.DataFrame(np.eye(length, 3, dtype="i2"), columns=list("abc"))
    frame.to_parquet(tmp_path / "a.parquet")
    assert_same(h5fast.read_frame(tmp_path, threads=1), frame)
    assert ["".join(columns) for _, _, columns in reads] == calls


@pytest.mark.parametrize(("length", "tasks"), [(10, 1), (1 << 17, 3)])
def test_threads_share_the_columns_of_one_long_row_group(tmp_path, monkeypatch, length, tasks):
    counts, real = [], row_groups.run_all

    def spy(steps, threads):
        counts.append(len(steps))
        real(steps, threads)

    monkeypatch.setattr(row_groups, "run_all", spy)
    frame = pd.DataFrame(np.eye(length, 4, dtype="i2"), columns=list("abcd"))
    frame.to_parquet(tmp_path / "a.parquet")
    assert_same(h5fast.read_frame(tmp_path, threads=3), frame)
    assert max(counts) == tasks


def test_only_the_needed_row_groups_and_columns_are_read(table_files, reads):
    frame = h5fast.Frame(table_files / "shards", columns=["value", "id"])
    assert len(frame) == 4000
    assert frame.dtypes.tolist() == [np.float64, np.int64]
    assert reads == []
    assert frame[[1001, 300, 1000]]["id"].tolist() == [1001, 300, 1000]
    assert sorted(reads) == [(317, 0, ["id", "value"]), (1000, 1, ["id", "value"])]
    frame[1002:1005]
    assert len(reads) == 2


@pytest.mark.parametrize("threads", [1, 3])
def test_a_thread_opens_each_file_once_for_all_its_row_groups(tmp_path, monkeypatch, threads):
    frame = pd.DataFrame({"a": np.arange(400, dtype="i2"), "b": 0.5})
    for part in range(2):
        path = tmp_path / f"{part}.parquet"
        frame[200 * part :][:200].to_parquet(path, row_group_size=5, index=False)
    openings, real = [], row_groups.opened
    monkeypatch.setattr(row_groups, "opened", lambda *given: openings.append(1) or real(*given))
    assert_same(h5fast.read_frame(tmp_path, columns=["a"], threads=threads), frame[["a"]])
    assert 2 <= len(openings) <= 2 * threads


def test_the_cache_of_row_groups_is_bounded(table_files, reads, monkeypatch):
    monkeypatch.setattr(row_groups, "CACHE_BYTES", 1)
    frame = h5fast.Frame(table_files / "shards", columns=["id"])
    for row in (0, 1, 300, 0):
        assert frame[row]["id"].tolist() == [row]
    assert [number for _, number, _ in reads] == [0, 1, 0]


def test_changing_a_result_does_not_change_the_next(tmp_path):
    variety().to_parquet(tmp_path / "a.parquet")
    frame = h5fast.Frame(tmp_path / "a.parquet", columns=["n", "a.b", "time", "nullable"])
    first = frame[3:9]
    expected = first.copy()
    first.iloc[0] = first.iloc[1]
    assert_same(frame[3:9], expected)


def test_a_folder_sorts_naturally_and_skips_markers(tmp_path):
    for number in (10, 2):
        pq.write_table(pa.table({"n": [number]}), tmp_path / f"part-{number}")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-2.crc").write_text("sum")
    assert is_parquet(tmp_path)
    assert h5fast.read_frame(tmp_path)["n"].tolist() == [2, 10]


def test_hive_keys_become_columns(tmp_path):
    frame = pd.DataFrame({"x": range(12), "year": [2023, 2024] * 6, "site": ["a/b", "é", "c"] * 4})
    frame.to_parquet(tmp_path / "k=v", partition_cols=["year", "site"])
    expected = pd.read_parquet(tmp_path / "k=v")
    order = h5fast.read_frame(tmp_path / "k=v")["x"]
    assert sorted(order) == list(range(12))
    expected = expected.set_index("x", drop=False).loc[order].reset_index(drop=True)
    assert_reads_like(expected, tmp_path / "k=v")


def test_shards_may_differ_in_how_they_store_the_same_values(tmp_path):
    tables = [
        pa.table({"s": pa.array([], pa.null())}),
        pa.table({"s": pa.nulls(1), "n": [1], "list": [[]]}),
        pa.table({"n": [2], "s": ["a"], "list": [["x"]]}),
        pa.table({"s": pa.array(["b"], pa.large_string()), "n": [3], "list": [["y"]]}),
    ]
    for number, codec in enumerate(["none", "gzip", "zstd", "snappy"]):
        pq.write_table(tables[number], tmp_path / f"{number}.pq", compression=codec)
    expected = pa.table({"s": [None, "a", "b"], "n": [1, 2, 3], "list": [[], ["x"], ["y"]]})
    assert_reads_like(expected.to_pandas(), tmp_path)


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"x": [1.5], "y": [1]}, r"columns \['y'\]"), ({"x": ["a"]}, "'x' is double .* string")],
)
def test_shards_that_disagree_are_named(tmp_path, other, cause):
    for number, columns in enumerate([{"x": [0.5]}, {"x": [2.5]}, other]):
        pq.write_table(pa.table(columns), tmp_path / f"{number}.parquet")
    with pytest.raises(ValueError, match=rf"0\.parquet.*2\.parquet.*{cause}"):
        h5fast.Frame(tmp_path)


def test_files_that_are_not_parquet_are_named(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="no keys"):
        h5fast.Frame(tmp_path, "x")
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(h5fast.CorruptDataError, match=r"b\.parquet.*footer"):
        h5fast.Frame(tmp_path)
    (tmp_path / "b.parquet").write_text("x\n1\n")
    assert not is_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet.*not Parquet"):
        h5fast.Frame(tmp_path)
    (tmp_path / "b.parquet").rename(tmp_path / "README.md")
    (tmp_path / "a.parquet").rename(tmp_path / "z.parquet")
    with pytest.raises(ValueError, match=r"README\.md.*not Parquet.*glob"):
        h5fast.Frame(tmp_path)


def test_a_damaged_page_is_named(tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"x": np.arange(200.0)})
    pq.write_table(table, path, 100, compression="none", write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[data.index(np.float64(150).tobytes())] ^= 1
    path.write_bytes(data)
    assert h5fast.read_frame(path, rows=[5])["x"].tolist() == [5]
    with pytest.raises(h5fast.CorruptDataError, match=r"a\.parquet.*row group 1"):
        h5fast.read_frame(path)


@pytest.mark.parametrize("directory", [".", "key=1"])
def test_duplicate_name_blocks_only_that_column(tmp_path, directory):
    (tmp_path / directory).mkdir(exist_ok=True)
    table = pa.table([[1, 2], [{"p": 1, "q": 2}] * 2, ["u", "v"], [3, None]], ["a", "b", "a", "c"])
    pq.write_table(table, tmp_path / directory / "0.parquet")
    pq.write_table(table.remove_column(0), tmp_path / directory / "1.parquet")
    actual = h5fast.read_frame(tmp_path, columns=["b", "c"])
    expected = pa.concat_tables([table.select(["b", "c"])] * 2).to_pandas()
    pd.testing.assert_frame_equal(actual, expected)
    assert h5fast.Dataset(tmp_path, "c")[2] == 3
    for read in h5fast.read_frame, lambda path: h5fast.Dataset(path, "a"):
        with pytest.raises(ValueError, match=r"0\.parquet' has 2 columns named 'a'"):
            read(tmp_path)


def test_open_files_respect_descriptor_limit(tmp_path, monkeypatch):
    for index in range(40):
        pq.write_table(pa.table({"x": [index]}), tmp_path / f"{index}.parquet")
    original, open_files, counts = row_groups.opened, [], []

    @contextlib.contextmanager
    def count_open_files(*arguments):
        with original(*arguments) as file:
            open_files.append(file)
            counts.append(len(open_files))
            time.sleep(0.002)  # Lets every thread that is permitted open its file.
            yield file
            open_files.pop()

    monkeypatch.setattr(row_groups, "opened", count_open_files)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (24, 24))
    assert h5fast.read_frame(tmp_path, threads=40)["x"].tolist() == list(range(40))
    assert len(counts) == 40 and max(counts) <= 3


@pytest.mark.parametrize(
    ("valid", "corrupt"),
    [
        pytest.param(b"\x1c\x15\x04\x19", b"\x1c\x15\x02\x19", id="physical type"),
        pytest.param(b"\x08\x63" + bytes(7), b"\x07\x63" + bytes(6), id="short maximum"),
        pytest.param(b"\x19\x26\x00\xc8\x01", b"\x19\x16\xc8\x01", id="short level histogram"),
    ],
)
def test_corrupt_column_metadata_raises(tmp_path, valid, corrupt):
    """pyarrow's accessors abort the process on each of these."""
    pq.write_table(pa.table({"x": range(100)}), path := tmp_path / "a.parquet")
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer = content[start:-8].replace(valid, corrupt)
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    for read in h5fast.read_frame, lambda path: h5fast.Dataset(path, "x"):
        with pytest.raises(h5fast.CorruptDataError, match=r"a\.parquet', footer"):
            read(path)


def test_small_row_groups_are_decoded_together(tmp_path, monkeypatch):
    monkeypatch.setattr("h5fast.tables._parquet.row_groups._VALUES_FOR_A_THREAD", 100)
    expected = pd.DataFrame({"x": np.arange(1000.0), "y": np.arange(1000)})
    for index, rows in enumerate([slice(333), slice(333, None)]):
        expected[rows].to_parquet(tmp_path / f"{index}.parquet", index=False, row_group_size=10)
    calls, original = [], pq.ParquetFile.read_row_groups
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_groups", lambda *a, **k: calls.append(a) or original(*a, **k)
    )
    frame = h5fast.Frame(tmp_path)
    for rows in slice(None), slice(15, 987), slice(320, 345):
        calls.clear()
        pd.testing.assert_frame_equal(frame[rows], expected[rows])
        assert 0 < len(calls) < 30
