"""Each short cut of the loader is taken where it should be, and gives the same batches."""

import threading

import numpy as np
import pytest
import shards
from shards import flat, ids

import h5fast
from h5fast import Loader
from h5fast._stores.array_field import ArrayField
from h5fast.training._feed.destination import Destination


@pytest.fixture
def run_lengths(monkeypatch):
    """The rows in each run that an array is asked for."""
    lengths, gather = [], ArrayField.gather

    def noting(field, work, starts, counts, out):
        lengths.extend(counts.tolist())
        gather(field, work, starts, counts, out)

    monkeypatch.setattr(ArrayField, "gather", noting)
    return lengths


@pytest.mark.parametrize(
    ("shuffle", "width", "shortest"), [(False, 4, 50), ("chunks", 4, 50), ("chunks", 65, 1)]
)
def test_rows_are_read_as_long_runs_if_in_order_or_narrow(
    tmp_path, run_lengths, shuffle, width, shortest
):
    data = shards.dataset(tmp_path, [1000], chunk=50, width=width)
    loader, twin = (Loader(data, 50, shuffle=shuffle, prefetch=0) for _ in range(2))
    assert ids(loader) == list(twin.sampler)
    assert min(run_lengths) == shortest


def test_batches_are_cut_ahead_of_the_loop(tmp_path, monkeypatch):
    threads = set()

    def wrap(_, columns):
        threads.add(threading.current_thread())
        return columns

    monkeypatch.setattr(Destination, "wrap", wrap)
    assert flat(ids(Loader(shards.dataset(tmp_path, [100]), 8))) == list(range(100))
    assert threads and threading.current_thread() not in threads


def test_parquet_numbers_without_nulls_are_indexed_by_numpy(tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"id": np.arange(100)}), tmp_path / "a.parquet", row_group_size=30)
    monkeypatch.delattr("h5fast.tables._parquet.field._to_numpy")
    assert h5fast.Dataset(tmp_path / "a.parquet", "id")[[70, 3, 41]].tolist() == [70, 3, 41]
