"""Dataset and Loader over stores and Parquet."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import through_pickle

import h5fast
from h5fast._base import pool
from h5fast.tables._parquet import row_groups

ROWS = 300


def data():
    rows = np.arange(ROWS)
    return pd.DataFrame(
        {
            "id": rows,
            "x": rows.astype("float32") / 4,
            "y": -rows.astype("float32"),
            "flag": rows % 3 == 0,
            "text": [f"é{i}" for i in rows],
            "time": pd.date_range("2024", periods=ROWS, freq="h", tz="Asia/Tokyo"),
            "word": pd.Categorical.from_codes(rows % 2, ["no", "yes"]),
            "label": pd.Categorical(rows % 4 * 10),
        }
    )


@pytest.fixture(scope="module", params=["fixed", "table", "parquet"])
def written(request, tmp_path_factory):
    """A folder with files of 100, 0, 30 and 170 rows."""
    frame, folder = data(), tmp_path_factory.mktemp(request.param)
    if request.param == "fixed":
        frame = frame.astype({"word": "str", "label": "int64"})
    for number, (start, stop) in enumerate([(0, 100), (100, 100), (100, 130), (130, 300)]):
        part, path = frame.iloc[start:stop], folder / f"part-{number}"
        if request.param == "parquet":
            part.to_parquet(path, row_group_size=32)
        elif len(part) or request.param == "fixed":
            # With PyTables 3.12, pandas cannot compress times in the fixed format.
            level = 1 if request.param == "table" else None
            part.to_hdf(path, key="a", format=request.param, complevel=level)
    return folder


@pytest.fixture
def shards(written, tmp_path):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    return h5fast.Frame(tmp_path / "part-*")


EXPECTED = {name: np.asarray(column) for name, column in data().items()}
EXPECTED["time"] = np.asarray(data()["time"].dt.tz_convert(None))


def assert_batch(batch, rows):
    for name, values in batch.items():
        np.testing.assert_array_equal(values, EXPECTED[name][rows], name, strict=True)


def test_samples_and_batches(shards):
    dataset = through_pickle(h5fast.Dataset(shards, list(shards.columns)))
    assert len(dataset) == ROWS
    assert dataset[101]["text"] == "é101"
    assert_batch(dataset[[299, 0, 100, 99, 0]], [299, 0, 100, 99, 0])


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.filterwarnings("ignore:shuffle=True decodes")
def test_two_ranks_get_each_row_once(shards, shuffle):
    dataset, seen = h5fast.Dataset(shards, list(shards.columns)), []
    for rank in (0, 1):
        loader = h5fast.Loader(dataset, 16, shuffle=shuffle, rank=rank, world_size=2)
        batches = list(loader)
        assert len(batches) == len(loader)
        for batch in batches:
            assert_batch(batch, batch["id"])
            seen += batch["id"].tolist()
    assert sorted(seen) == list(range(ROWS))


def test_windows_stay_inside_a_file(shards):
    dataset, starts = h5fast.Dataset(shards, ["id", "y", "text"], window=40, stride=30), []
    for batch in h5fast.Loader(dataset, 3, shuffle="chunks"):
        assert_batch(batch, batch["id"][:, :1] + np.arange(40))
        starts += batch["id"][:, 0].tolist()
    assert sorted(starts) == [0, 30, 60, 130, 160, 190, 220, 250]


def test_a_pass_resumes(shards):
    def loader():
        return h5fast.Loader(h5fast.Dataset(shards, "id"), 16, shuffle="chunks", seed=3)

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(np.concatenate(list(second)), np.concatenate(list(batches)))


def test_parquet_types_hold_for_every_batch(table_files):
    dataset = h5fast.Dataset(table_files / "shards", ["nullable", "vector", "name"])
    expected = pd.read_parquet(table_files / "shards")
    for rows in ([0, 1], [3999, 1004, 7, 1004]):
        batch = dataset[rows]
        for name in ("nullable", "name"):
            np.testing.assert_array_equal(batch[name], expected[name].to_numpy()[rows], strict=True)
        vectors = np.stack(expected["vector"].to_numpy()[rows])
        np.testing.assert_array_equal(batch["vector"], vectors, strict=True)


def test_parquet_lists_and_tensors(tmp_path):
    images = np.arange(36, dtype="u1").reshape(3, 3, 4)
    table = pa.table(
        {
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "gaps": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.int8(), 2)),
            "tokens": [[1], [], [2, 3]],
            "blob": [b"a", None, b"\0"],
        }
    )
    pq.write_table(table, tmp_path / "a", row_group_size=2)
    batch = h5fast.Dataset(tmp_path / "a", table.column_names)[[2, 1]]
    np.testing.assert_array_equal(batch["image"], images[[2, 1]], strict=True)
    np.testing.assert_array_equal(batch["gaps"], np.array([[5, 6], [3, np.nan]]), strict=True)
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[2, 3], []]
    assert batch["blob"].tolist() == [b"\0", None]


def test_a_work_reads_each_row_group_once(table_files, monkeypatch):
    monkeypatch.setattr(row_groups, "CACHE_BYTES", 0)
    calls, real = [], pq.ParquetFile.read_row_groups
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_groups", lambda *a, **k: calls.append(a) or real(*a, **k)
    )
    dataset = h5fast.Dataset(table_files / "shards", ["id", "value", "vector"])
    rows = np.random.default_rng(0).permutation(4000)
    np.testing.assert_array_equal(dataset[rows]["id"], rows)
    assert len(calls) == 4 + 4 + 5 + 5


@pytest.mark.parametrize("threads", [1, 5])
def test_the_loaders_threads_decode_parquet(table_files, monkeypatch, threads):
    told, real = set(), row_groups.run_all
    monkeypatch.setattr(row_groups, "run_all", lambda tasks, n: told.add(n) or real(tasks, n))
    dataset = h5fast.Dataset(table_files / "shards", "value")
    pool.one_at_a_time.offer(told.clear).result()  # After other tests' loads.
    assert sum(map(len, h5fast.Loader(dataset, 500, threads=threads))) == 4000
    assert told == {threads}


def test_a_changed_shard_stops_the_next_epoch(shards, tmp_path):
    loader = h5fast.Loader(h5fast.Dataset(shards, "id"), 10, prefetch=1)
    (tmp_path / "part-3").write_bytes((tmp_path / "part-0").read_bytes())
    with pytest.raises(h5fast.FileChangedError, match="part-3"):
        list(loader)
