"""pandas stores against pandas, and Parquet batches against loops over pyarrow."""

import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from racing import Timed, uncached
from workloads import made

import h5fast

ROWS = 4_000_000
LEADS = [f"lead{number}" for number in range(12)]
WINDOW, WINDOWS = 5000, 200
SHARD_ROWS = (900_000, 317_000, 1_500_000, 1_283_000)
GROUP_ROWS = 1 << 17
BATCH = 1024
ITERROWS_ROWS = 20_000


def waveforms():
    """Slow waves with noise, which compress about as well as recorded ones."""
    rng = np.random.default_rng(0)
    seconds = np.arange(ROWS) / 500
    return pd.DataFrame(
        {
            lead: (400 * np.sin(seconds * (6 + number)) + rng.normal(0, 8, ROWS)).astype(np.int16)
            for number, lead in enumerate(LEADS)
        }
    )


@pytest.fixture(params=["numbered", "timed"])
def store(request, workload):
    def write(path):
        frame = waveforms()
        if request.param == "timed":
            frame.index = pd.date_range("2024", periods=ROWS, freq="2ms")
        frame.to_hdf(path, key="ecg", mode="w", format="table", complevel=4, index=False)

    return made(workload.folder / f"table_{request.param}.h5", write)


@pytest.fixture
def shards(workload):
    def write(folder):
        folder.mkdir(exist_ok=True)
        table = pa.Table.from_pandas(waveforms().astype(np.float32))
        for number, stop in enumerate(np.cumsum(SHARD_ROWS)):
            part = table[stop - SHARD_ROWS[number] : stop]
            pq.write_table(part, folder / f"part-{number}.parquet", row_group_size=GROUP_ROWS)

    return sorted(made(workload.folder / "parquet_shards", write).iterdir())


def same_frames(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        pd.testing.assert_frame_equal(got, expected)


def test_whole_table(race, store):
    race(
        f"{store.stem}: whole store",
        uncached(lambda: [h5fast.read_frame(store)]),
        {"pandas.read_hdf": lambda: [pd.read_hdf(store)]},
        target=4,
        check=same_frames,
        rounds=3,
    )


def test_table_windows(race, store):
    starts = np.random.default_rng(1).integers(0, ROWS - WINDOW, WINDOWS).tolist()
    frame = h5fast.Frame(store)
    with pd.HDFStore(store, "r") as opened:
        race(
            f"{store.stem}: {WINDOWS} windows of {WINDOW} rows",
            uncached(lambda: [frame[start : start + WINDOW] for start in starts]),
            {
                "open HDFStore": lambda: [
                    pd.read_hdf(opened, "ecg", start=start, stop=start + WINDOW) for start in starts
                ]
            },
            target=6,
            check=same_frames,
        )


def loader_batches(shards, batch_size, shuffle=False):
    return h5fast.Loader(h5fast.Dataset(shards, LEADS), batch_size, shuffle=shuffle)


def arrow_batches(shards, batch_size):
    for shard in shards:
        yield from pq.ParquetFile(shard).iter_batches(batch_size)


def total(batches):
    """The rows and a checksum, which does not depend on their order."""
    columns = [batch[LEADS[-1]] for batch in batches]
    return sum(map(len, columns)), np.concatenate(columns).sum(dtype=np.float64)


@pytest.mark.parametrize(
    ("batch_size", "shuffle"),
    [*((size, False) for size in (64, BATCH, 16_384, 65_536, 262_144)), (BATCH, "chunks")],
)
def test_parquet_against_bare_batches(race, shards, batch_size, shuffle):
    def bare():
        return total(
            {lead: column.to_numpy() for lead, column in zip(LEADS, batch.columns, strict=True)}
            for batch in arrow_batches(shards, batch_size)
        )

    race(
        f"Parquet: Loader, batches of {batch_size}, shuffle={shuffle}",
        lambda: total(loader_batches(shards, batch_size, shuffle)),
        {"iter_batches to numpy, in order": bare},
        target=None if shuffle else 1,
        rounds=3,
    )


def test_parquet_against_iterrows(race, shards):
    """Both times are for a million rows. iterrows is timed on fewer, or it would take minutes."""

    def ours():
        start, batches = time.perf_counter(), iter(loader_batches(shards, BATCH))
        first = next(batches)[LEADS[0]]
        rows = len(first) + sum(len(batch[LEADS[0]]) for batch in batches)
        return Timed((time.perf_counter() - start) * 1e6 / rows, first)

    def iterrows():
        start, values = time.perf_counter(), []
        for batch in arrow_batches(shards, BATCH):
            values += [row[LEADS[0]] for _, row in batch.to_pandas().iterrows()]
            if len(values) >= ITERROWS_ROWS:
                break
        return Timed((time.perf_counter() - start) * 1e6 / len(values), np.array(values[:BATCH]))

    race("Parquet: Loader, a million rows", ours, {"iterrows": iterrows}, target=50, rounds=3)
