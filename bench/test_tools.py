"""Repack, verify, Dask and xarray, each beside the usual way."""

import shlex
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from racing import uncached

import h5fast
from h5fast.cli import main

JOIN = """
import resource, sys, h5fast
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
h5fast.repack(sys.argv[1], sys.argv[2])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def peak_mib_of_repack(sources, target):
    command = [sys.executable, "-c", JOIN, sources, target]
    return int(subprocess.run(command, check=True, capture_output=True).stdout) / 1024


def test_rows_after_the_proposed_repack(workload, race, tmp_path, monkeypatch):
    path = workload("lzf")
    monkeypatch.chdir(tmp_path)
    command = shlex.split(h5fast.explain(path, "x").command)
    assert main(command[1:]) == 0
    rows = np.random.default_rng(0).integers(262_144, size=200).tolist()

    def reading(file):
        array = h5fast.open(file)["x"]
        return uncached(lambda: [array[row] for row in rows])

    race(
        "lzf, random rows, repacked", reading(command[3]), {"h5fast, as it was": reading(path)}, 20
    )


def test_repack_climate(workload, race, figure, tmp_path):
    path, ours, theirs = workload("climate"), tmp_path / "ours.h5", tmp_path / "theirs.h5"

    def with_h5py():
        with h5py.File(path) as source, h5py.File(theirs, "w") as copy:
            old = source["x"]
            new = copy.create_dataset(
                "x", old.shape, old.dtype, chunks=(1, *old.shape[1:]), compression=4, shuffle=True
            )
            for row in range(len(old)):
                new[row] = old[row]
        return theirs

    def same(*paths):
        assert np.array_equal(*(h5fast.read(each, "x") for each in paths))

    race(
        "climate, repack to gzip",
        uncached(lambda: h5fast.repack(path, ours, force=True).path),
        {"h5py": with_h5py},
        target=5,
        check=same,
        rounds=3,
    )
    ratio = ours.stat().st_size / theirs.stat().st_size
    figure("climate, repacked size against h5py's", f"{ratio:.3f}", "at most 1.05")
    peak = peak_mib_of_repack(path, tmp_path / "again.h5")
    figure("climate, peak memory of repack", f"{peak:.0f} MiB")


def test_join_many_files(figure, tmp_path):
    count, rng = 2_000, np.random.default_rng(0)
    signal = rng.integers(-99, 99, (50, 12), "i2")
    with h5py.File(tmp_path / "template", "w") as file:
        file.create_dataset("signal", data=signal, compression="gzip")
        file["label"] = np.arange(50)
    stored = (tmp_path / "template").read_bytes()
    for number in range(count):
        (tmp_path / f"{number}.h5").write_bytes(stored)
    start = time.perf_counter()
    peak = peak_mib_of_repack(tmp_path / "*.h5", tmp_path / "joined")
    seconds = time.perf_counter() - start
    assert np.array_equal(h5fast.read(tmp_path / "joined", "signal"), np.tile(signal, (count, 1)))
    figure(f"joining {count:,} files with 256 descriptors", f"{seconds:.1f} s, {peak:.0f} MiB")


def test_verify_climate(workload, race):
    path = workload("climate")

    def with_h5py():
        with h5py.File(path) as file:
            return all(row.size for row in file["x"])

    race("climate, verify", lambda: h5fast.verify(path).ok, {"h5py": with_h5py}, rounds=3)


class ReopenedDataset:
    """An h5py dataset does not pickle, so Dask's users send its name."""

    def __init__(self, path):
        self.path = path
        with h5py.File(path) as file:
            x = file["x"]
            self.shape, self.dtype, self.ndim, self.chunks = x.shape, x.dtype, x.ndim, x.chunks

    def __getitem__(self, key):
        with h5py.File(self.path) as file:
            return file["x"][key]


def test_mean_on_a_cluster(workload, race):
    distributed = pytest.importorskip("distributed")
    import cloudpickle
    import dask.array

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    path = workload("climate")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster),
    ):

        def with_h5py(chunks):
            return lambda: dask.array.from_array(ReopenedDataset(path), chunks).mean().compute()

        same_blocks = h5fast.open(path)["x"].to_dask().chunks
        race(
            "climate, mean on two Dask workers",
            lambda: h5fast.open(path)["x"].to_dask().mean().compute(),
            {"h5py, same blocks": with_h5py(same_blocks), "h5py, auto blocks": with_h5py("auto")},
            target=2.5,
            check=lambda ours, theirs: np.testing.assert_allclose(ours, theirs, 1e-5),
            against="best",
        )


def test_load_netcdf(workload, race):
    xarray = pytest.importorskip("xarray")
    path = workload.folder / "climate.nc"
    if not path.exists():
        cube = xarray.Dataset({"x": (("time", "y", "z"), h5fast.read(workload("climate"), "x"))})
        storage = {"zlib": True, "shuffle": True, "complevel": 4, "chunksizes": (1, 360, 720)}
        cube.to_netcdf(path.with_suffix(".partial"), engine="netcdf4", encoding={"x": storage})
        path.with_suffix(".partial").rename(path)

    def loading(engine):
        return lambda: xarray.load_dataset(path, engine=engine)

    race(
        "climate as netCDF, xarray",
        uncached(loading("h5fast")),
        {engine: loading(engine) for engine in ("netcdf4", "h5netcdf")},
        target=5,
        check=xarray.testing.assert_identical,
        rounds=3,
    )
