from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from shards import flat

import h5fast

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.mark.parametrize("transform", [None, lambda tokens: tokens])
def test_a_list_column_comes_as_a_list_of_arrays_that_may_be_changed(tmp_path, transform):
    tokens = [[1, 2], [3, 4], None, [], [5, 6, 7], [8]]
    pq.write_table(pa.table({"tokens": tokens}), tmp_path / "a.parquet")
    data = h5fast.Dataset(tmp_path / "a.parquet", "tokens", transform=transform)
    even = data[[0, 0]]
    assert isinstance(even, list)
    even[0][:] = -1
    assert even[1].tolist() == [1, 2]
    batches = list(h5fast.Loader(data, 2))
    assert all(isinstance(batch, list) for batch in batches)
    assert [None if each is None else each.tolist() for each in flat(batches)] == tokens


def test_a_saved_index_is_refused_by_name(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", tmp_path, h5fast.Frame(tmp_path)):
        with pytest.raises(ValueError, match="a table takes none"):
            h5fast.Dataset(source, "x", index=tmp_path / "a.h5idx")
    with pytest.raises(FileNotFoundError, match="missing"):
        h5fast.Dataset(tmp_path / "missing.h5", "x", index=tmp_path / "a.h5idx")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.linux("/proc/self/io")
def test_what_is_read_ahead_of_an_epoch_is_not_read_again(tmp_path, rank):
    rng = np.random.default_rng(0)
    for number, rows in enumerate([90_000, 23_170, 0, 140_480, 46_360]):
        table = pa.table({"x": rng.random(rows)})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=10_000)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    data = h5fast.Dataset(tmp_path, "x")
    data[0]  # Whatever a first read imports is no data.
    loader = h5fast.Loader(data, 2560, shuffle="chunks", rank=rank, world_size=2)
    before, epochs = bytes_read(), 4
    for _ in range(epochs):
        list(loader)
    # A rank reads half of each epoch, and may have read the next. A second read would give 1.
    assert 0.4 < (bytes_read() - before) / (epochs * size) < 0.7


def is_arrow_view(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), pa.Buffer)


@pytest.mark.parametrize("batch_size", [7, 250, 1100])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (1, 2)])
def test_zero_copy_batches_are_exact_writable_and_independent(
    tmp_path, monkeypatch, batch_size, rank, world_size
):
    monkeypatch.setattr("h5fast.training._feed.zero_copy._MAX_SMALL_LOAD_ROWS", 1000)
    rows = np.arange(9000)
    expected = {
        "id": rows,
        "again": rows,
        "vector": np.stack([rows, -rows], axis=1).astype("f4"),
        "flag": rows % 3 == 0,
        "gaps": np.where(rows == 4321, np.nan, rows),
    }
    vector = pa.FixedSizeListArray.from_arrays(expected["vector"].ravel(), 2)
    gaps = pa.array(rows, mask=rows == 4321)
    table = pa.table({"id": rows, "vector": vector, "flag": expected["flag"], "gaps": gaps})
    for index, (start, stop) in enumerate(pairwise([0, 3001, 3001, 3002, 9000])):
        pq.write_table(table[start:stop], tmp_path / f"{index}.parquet", row_group_size=700)
    dataset = h5fast.Dataset(tmp_path, {key: key for key in expected} | {"again": "id"})
    dataset[[0, 5000]]  # Caches two row groups.
    loader = h5fast.Loader(dataset, batch_size, rank=rank, world_size=world_size, threads=2)
    for _ in range(2):
        view_rows, row_count = Counter(), 0
        for batch in loader:
            indices = batch["id"].copy()
            assert indices[0] == rank * 4500 + row_count
            row_count += len(indices)
            for key, column in batch.items():
                np.testing.assert_array_equal(column, expected[key][indices], strict=True)
                view_rows[key] += len(column) * is_arrow_view(column)
                column[...] = 0
        assert row_count == 9000 // world_size
        assert min(view_rows["id"], view_rows["vector"]) > row_count / 2
    assert dataset[[1, 5000]]["id"].tolist() == [1, 5000]
