"""Libraries that are built on h5py, with `accelerate` and without.

Each writes its own file, with its usual options for compression.
"""

import datetime

import h5py
import numpy as np
import pytest


@pytest.fixture
def written(workload):
    def ensure(name, write):
        path = workload.folder / name
        if not path.exists():
            partial = path.with_stem("partial")
            partial.unlink(missing_ok=True)
            write(partial, np.random.default_rng(0))
            partial.rename(path)
        return workload.settle(path)

    return ensure


def write_counts(path, rng):
    """Cells by genes, with 5% of the counts above zero."""
    import anndata
    import pandas
    from scipy import sparse

    cells, genes, per_cell = 20_000, 20_000, 1000
    columns = rng.integers(1, 2 * genes // per_cell - 2, (cells, per_cell)).cumsum(1) % genes
    columns.sort(axis=1)
    counts = rng.geometric(0.4, cells * per_cell).astype("f4")
    starts = np.arange(0, counts.size + 1, per_cell)
    matrix = sparse.csr_matrix((counts, columns.ravel(), starts), (cells, genes))
    obs = pandas.DataFrame({"type": rng.choice(list("ABCDE"), cells)}, map(str, range(cells)))
    anndata.AnnData(matrix, obs).write_h5ad(path, compression="gzip")


def same_matrices(ours, theirs):
    for part in ("data", "indices", "indptr"):
        assert np.array_equal(getattr(ours, part), getattr(theirs, part))


def test_anndata(written, race_accelerated):
    anndata = pytest.importorskip("anndata")
    path = written("counts.h5ad", write_counts)
    job = lambda: anndata.read_h5ad(path).X  # noqa: E731
    race_accelerated("anndata, `read_h5ad`", job, 3, check=same_matrices, rounds=3)


@pytest.mark.parametrize("order", ["random", "successive"])
def test_backed_anndata(written, race_accelerated, order):
    anndata = pytest.importorskip("anndata")
    path = written("counts.h5ad", write_counts)
    rows = np.random.default_rng(0).integers(20_000, size=300) if order == "random" else range(300)

    def job():
        data = anndata.read_h5ad(path, backed="r")
        try:
            matrix = data.X
            return np.concatenate([matrix[int(row)].data for row in rows])
        finally:
            data.file.close()

    race_accelerated(f"anndata, {order} backed rows", job, 0.85, warm=False, rounds=9)


def write_recording(path, rng):
    """A minute of 64 noisy channels at 30 kHz."""
    import pynwb

    file = pynwb.NWBFile("a recording", "id", datetime.datetime.now(datetime.UTC))
    voltage = (30 * rng.standard_normal((1_800_000, 64), "f4")).astype("i2")
    data = pynwb.H5DataIO(voltage, compression="gzip")
    file.add_acquisition(pynwb.TimeSeries(name="probe", data=data, unit="V", rate=30e3))
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)


def test_pynwb(written, race_accelerated):
    pynwb = pytest.importorskip("pynwb")
    path = written("recording.nwb", write_recording)

    def job():
        with pynwb.NWBHDF5IO(path) as io:
            return io.read().acquisition["probe"].data[:]

    race_accelerated("pynwb, a recording", job, 3, rounds=3)


def write_catalogue(path, rng):
    from astropy.table import Table

    count = 4_000_000
    columns = {
        "id": np.arange(count),
        "ra": rng.uniform(0, 360, count),
        "dec": rng.uniform(-90, 90, count),
        "magnitude": rng.normal(18, 2, count).round(3).astype("f4"),
        "flags": rng.poisson(0.3, count).astype("i4"),
    }
    Table(columns).write(path, "stars", format="hdf5", compression=True)


def test_astropy(written, race_accelerated):
    table = pytest.importorskip("astropy.table")
    path = written("catalogue.hdf5", write_catalogue)
    job = lambda: table.Table.read(path, "stars")  # noqa: E731
    race_accelerated("astropy, `Table.read`", job, 3, rounds=3)


def test_h5netcdf(workload, written, race_accelerated):
    h5netcdf = pytest.importorskip("h5netcdf")

    def write(path, _):
        with h5py.File(workload("climate")) as source, h5netcdf.File(path, "w") as file:
            cube = source["x"]
            file.dimensions = dict(zip(("time", "y", "x"), cube.shape, strict=True))
            options = {"chunks": cube.chunks, "compression": "gzip", "shuffle": True}
            file.create_variable("t", ("time", "y", "x"), data=cube[...], **options)

    path = written("climate_by_h5netcdf.nc", write)

    def job():
        with h5netcdf.File(path) as file:
            return file["t"][...]

    race_accelerated("h5netcdf, `climate`", job, 3, rounds=3)


def write_contacts(path, rng):
    """A contact map of 20,000 bins, densest near its diagonal."""
    import cooler
    import pandas

    bins = cooler.binnify(pandas.Series({"chr1": 200_000_000}), 10_000)
    first = rng.integers(len(bins), size=4_000_000)
    second = np.minimum(first + rng.geometric(0.003, len(first)) - 1, len(bins) - 1)
    pairs, counts = np.unique(first * len(bins) + second, return_counts=True)
    pixels = {"bin1_id": pairs // len(bins), "bin2_id": pairs % len(bins), "count": counts}
    cooler.create_cooler(str(path), bins, pandas.DataFrame(pixels))


@pytest.mark.parametrize("megabases", [0.2, 5])
def test_cooler(written, race_accelerated, megabases):
    cooler = pytest.importorskip("cooler")
    path = written("contacts.cool", write_contacts)
    starts = (10**6 * np.random.default_rng(0).integers(190, size=30)).tolist()

    def job():
        matrix = cooler.Cooler(str(path)).matrix(balance=False)
        return [matrix.fetch(("chr1", at, at + int(megabases * 10**6))) for at in starts]

    race_accelerated(f"cooler, regions of {megabases} Mb", job, 0.85, warm=False, rounds=9)
