"""Jobs whose cost is in a file's metadata: xarray, virtual datasets, patterns, explain, Parquet."""

import time

import everyday
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
from h5py import h5d
from racing import uncached
from workloads import made

import h5fast
from h5fast import tools


@pytest.fixture(scope="module")
def everyday_files(workload):
    return everyday.ensure(workload.folder / "everyday")


@pytest.mark.parametrize("name", everyday.WITH_XARRAY)
def test_xarray(race, everyday_files, name):
    file, job = everyday.WITH_XARRAY[name]

    def through(engine):
        # netCDF4's cache ends with each opening too.
        return uncached(lambda: everyday.with_an_engine(everyday_files / file, job, engine))

    race(name, through("h5fast"), {"netcdf4": through("netcdf4")}, target=0.8, rounds=9)


def test_xarray_with_many_attributes(race, tmp_path):
    attributes = {f"text{i}": "words " * i for i in range(10)} | {"valid_range": [0.0, 1]}
    fields = {f"v{k}": (("y", "x"), np.ones((9, 9)), attributes) for k in range(100)}
    xarray.Dataset(fields).to_netcdf(tmp_path / "a.nc", engine="netcdf4")

    def opening(engine):
        return lambda: xarray.open_dataset(tmp_path / "a.nc", engine=engine).close()

    rivals = {engine: opening(engine) for engine in ("netcdf4", "h5netcdf")}
    race("xarray: open 100 variables of 12 attributes", opening("h5fast"), rivals, target=0.8)


@pytest.mark.parametrize("rows", [np.s_[500], np.s_[:]], ids=["one row", "all rows"])
def test_virtual_sources_in_their_own_files(race, workload, rows, request):
    def write(folder):
        folder.mkdir(exist_ok=True)
        layout = h5py.VirtualLayout((1000, 4096), "f4")
        for i in range(1000):
            with h5py.File(folder / f"{i}.h5", "w") as file:
                file.create_dataset(
                    "x", data=np.arange(i, i + 4096, dtype="f4"), compression="gzip"
                )
            layout[i] = h5py.VirtualSource(f"{i}.h5", "x", (4096,))
        with h5py.File(folder / "all.h5", "w") as file:
            file.create_virtual_dataset("v", layout)

    path = made(workload.folder / "virtual_files", write) / "all.h5"

    def through(opener):
        return lambda: everyday.with_a_file(path, lambda file: file["v"][rows], opener)

    title = f"{request.node.callspec.id} of a virtual dataset over 1,000 files"
    race(title, through(h5fast.open), {"h5py": through(h5py.File)}, rounds=9)


def small_datasets(workload, count):
    def write(path):
        with h5py.File(path, "w") as file:
            for i in range(count):
                file.create_dataset(f"r{i}", data=np.arange(256, dtype="i2"), compression="gzip")

    return made(workload.folder / f"datasets-{count}.h5", write)


def test_indexing_by_pattern(race, workload):
    path = small_datasets(workload, 10_000)

    def low_level():
        """The least that an index needs of each dataset."""
        names, chunks, rows = [], [], 0
        with h5py.File(path) as file:
            file.id.links.iterate(names.append)
            for name in names:
                dataset = h5d.open(file.id, name)
                properties = dataset.get_create_plist()
                filters = list(map(properties.get_filter, range(properties.get_nfilters())))
                chunks.append((dataset.dtype, properties.get_chunk(), filters))
                dataset.chunk_iter(chunks.append)
                rows += dataset.shape[0]
        return rows

    race(
        "indexing 10,000 datasets by pattern",
        lambda: len(h5fast.open(path)["r*"]),
        {"h5py's low-level calls": low_level},
        rounds=3,
    )


def test_explain_is_linear(figure, workload):
    each = {}
    for count in 10_000, 100_000:
        path, start = small_datasets(workload, count), time.perf_counter()
        assert len(str(tools.explain_file(path)).splitlines()) > count
        each[count] = (time.perf_counter() - start) / count
    figure(
        "explain, for each of 10,000; of 100,000 datasets",
        "; ".join(f"{seconds * 1000:.2f} ms" for seconds in each.values()),
        "the same",
    )


def test_one_parquet_column(race, workload):
    def write(path):
        columns = np.random.default_rng(0).random((50, 500_000), "f4")
        table = pa.table({f"c{k}": column for k, column in enumerate(columns)})
        pq.write_table(table, path, row_group_size=1000, use_dictionary=False)

    path = made(workload.folder / "small_groups.parquet", write)
    frame, file = h5fast.Frame(path, columns=["c7"]), pq.ParquetFile(path)
    race(
        "Parquet: one of 50 columns, in 500 row groups",
        lambda: frame[:],
        {"open ParquetFile": lambda: file.read(["c7"]).to_pandas()},
    )
