"""The `climate` values under each plugin filter, and in one huge chunk."""

import h5py
import hdf5plugin
import pytest
from racing import warmed
from test_reading import first_call, h5py_whole

FILTERS = {
    "zstd": hdf5plugin.Zstd(),
    "LZ4": hdf5plugin.LZ4(),
    "bitshuffle": hdf5plugin.Bitshuffle(cname="none"),
    "bitshuffle-LZ4": hdf5plugin.Bitshuffle(cname="lz4"),
    "bitshuffle-zstd": hdf5plugin.Bitshuffle(cname="zstd"),
    "Blosc": hdf5plugin.Blosc(),
    "Blosc2": hdf5plugin.Blosc2(),
}


def rewritten(workload, label, **options):
    path = workload.folder / f"climate-{label}.h5"
    if not path.exists():
        with h5py.File(path.with_suffix(".partial"), "w") as file:
            file.create_dataset("x", data=first_call(workload("climate")), **options)
        path.with_suffix(".partial").rename(path)
    return path


@pytest.mark.parametrize("name", FILTERS)
def test_filter(workload, race, name):
    path = rewritten(workload, name, chunks=(1, 360, 720), **FILTERS[name])
    rivals = {"h5py": warmed(lambda: h5py_whole(path))}
    race(f"`climate` under {name}", warmed(lambda: first_call(path)), rivals, 1.5)


def test_one_chunk(workload, race):
    path = rewritten(workload, "one-chunk", chunks=(64, 720, 1440), **FILTERS["bitshuffle-LZ4"])
    rivals = {"h5py": lambda: h5py_whole(path)}
    rivals["h5fast, one thread"] = lambda: first_call(path, threads=1)
    rivals = {name: warmed(rival) for name, rival in rivals.items()}
    race("`climate` as one bitshuffle-LZ4 chunk", warmed(lambda: first_call(path)), rivals)
