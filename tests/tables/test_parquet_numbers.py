"""Numeric Parquet columns, compared with pyarrow."""

import pickle

import numpy as np
import pytest

import h5fast

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")


def numbers(rows):
    """Runs, repeats at many distances, and dictionaries from one entry to more than fit."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 2**64, rows, np.uint64)
    columns = {f"few{n}": noise[rng.integers(0, min(n, rows), rows)] for n in (1, 2, 5, 300, 5000)}
    return pa.table(
        columns
        | {
            "bits": noise.view("f8"),
            "unsigned": noise.astype("u4"),
            "counter": np.arange(rows) - 7,
            "runs": np.repeat(rng.integers(-9, 9, rows), rng.integers(1, 40, rows))[:rows].astype(
                "i4"
            ),
            "wave": np.resize(np.float32([0.5, -0.0, np.nan, np.inf, 3, 3, 1]), rows),
        }
    )


def assert_same_bits(got, table):
    for name in table.column_names:
        ours, theirs = np.asarray(got[name]), table[name].to_numpy()
        assert (ours.dtype, ours.tobytes()) == (theirs.dtype, theirs.tobytes()), name


@pytest.mark.parametrize("batch_size", [7, 640, 1000, 2500])
@pytest.mark.parametrize("shuffle", [False, "chunks"])
@pytest.mark.parametrize("threads", [1, 3])
def test_batches_are_right_and_the_users_own(tmp_path, batch_size, shuffle, threads):
    table = numbers(6000)
    for number, (start, stop) in enumerate([(0, 1300), (1300, 1301), (1301, 4000), (4000, 6000)]):
        pq.write_table(table[start:stop], tmp_path / f"{number}.parquet", 1000)
    data = h5fast.Dataset(tmp_path, table.column_names)
    loader = h5fast.Loader(data, batch_size, shuffle=shuffle, prefetch=0, threads=threads)
    for _ in range(2):
        order = list(pickle.loads(pickle.dumps(loader)).sampler)
        for rows, batch in zip(order, loader, strict=True):
            assert_same_bits(batch, table.take(np.asarray(rows)))
            for column in batch.values():
                column[:] = 0


def test_partial_row_groups_of_widened_shards(tmp_path):
    pq.write_table(pa.table({"x": np.arange(30, dtype="i4")}), tmp_path / "0.parquet", 10)
    pq.write_table(pa.table({"x": np.arange(30, 60, dtype="f4")}), tmp_path / "1.parquet", 10)
    pq.write_table(pa.table({"x": np.arange(60.0, 90)}), tmp_path / "2.parquet", 10)
    data = h5fast.Dataset(tmp_path, "x")
    twice = [*range(60, 65), *range(60, 65)]
    for rows in (range(85), range(69, 59, -1), twice):
        assert data[list(rows)].tolist() == list(rows)


@pytest.mark.parametrize("checksum", [False, True])
def test_a_flipped_bit_gives_an_error_or_what_pyarrow_reads(tmp_path, checksum):
    values, path = np.resize(np.arange(9.0), 60), tmp_path / "a.parquet"
    options = {"store_schema": False, "write_statistics": False, "write_page_checksum": checksum}
    pq.write_table(pa.table({"x": values}), path, **options)
    sound = path.read_bytes()
    for place in range(4, len(sound) - 8):
        for bit in (1, 2, 16):
            path.write_bytes(sound[:place] + bytes([sound[place] ^ bit]) + sound[place + 1 :])
            try:
                got = h5fast.Dataset(path, "x")[:]
            except OSError, ValueError, KeyError, NotImplementedError:
                continue
            if not np.array_equal(got, values):
                file = pq.ParquetFile(path, page_checksum_verification=True)
                np.testing.assert_array_equal(got, file.read()["x"].to_numpy())


def test_short_page_raises_before_rows_are_shifted(tmp_path):
    """`iter_batches` would silently continue with the next row group."""
    options = {"use_dictionary": False, "compression": "none", "data_page_version": "1.0"}
    pq.write_table(pa.table({"x": np.arange(60.0)}), path := tmp_path / "a.parquet", 20, **options)
    # Thrift doubles the page's num_values: 20 becomes 18.
    path.write_bytes(path.read_bytes().replace(b"\x2c\x15\x28", b"\x2c\x15\x24", 1))
    with pytest.raises(h5fast.CorruptDataError, match="18 rows, but the footer says 20"):
        next(iter(h5fast.Loader(h5fast.Dataset(path, "x"), 30)))
