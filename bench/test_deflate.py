"""Our deflate decoder beside libdeflate, on the same chunks in memory."""

import h5py
import numpy as np
import pytest
from limits import bare_decoder
from racing import Timed, uncached, warmed

import h5fast
from h5fast import _core

WORKLOADS = [("samples", "image"), ("samples", "meta"), ("ecg", "x"), ("climate", "x")]
SIZE = 2**23
OTHERS = {
    "random floats": lambda rng: rng.standard_normal(SIZE, "f4"),
    "half zeros": lambda rng: np.maximum(rng.standard_normal(SIZE, "f4"), 0),
    "small int32": lambda rng: rng.poisson(30, SIZE).astype("i4"),
    "a counter": lambda rng: np.arange(SIZE, dtype="i4"),
    "time stamps": lambda rng: 10**18 + rng.integers(10**6, 10**7, SIZE // 2).cumsum(),
    "a grid": lambda rng: np.linspace(0, 1, SIZE // 2),
    "token ids": lambda rng: (rng.zipf(1.2, SIZE) % 50_000).astype("i4"),
    "records": lambda rng: np.rec.fromarrays([np.arange(SIZE // 8), *rng.random((3, SIZE // 8))]),
    "noisy int16": lambda rng: rng.normal(0, 100, 2 * SIZE).astype("i2"),
}


def race_libdeflate(race, title, path, name):
    decode = bare_decoder(path, name)

    def timed(tuned=True, wide=True):
        _core.use_tuned_kernels(tuned)
        _core.use_wide_kernels(wide)
        return Timed(decode([...]))

    rivals = {"libdeflate": lambda: timed(False), "h5fast, AVX2 only": lambda: timed(wide=False)}
    race(f"{title}, inflating", timed, rivals, rounds=9)


@pytest.mark.parametrize(("name", "field"), WORKLOADS)
def test_workloads(workload, race, name, field):
    race_libdeflate(race, f"`{name}` {field}", workload(name), field)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", OTHERS)
def test_other_values(tmp_path, race, kind, shuffle):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = OTHERS[kind](np.random.default_rng(0))
        file.create_dataset("x", data=values, chunks=(2**16,), compression="gzip", shuffle=shuffle)
    race_libdeflate(race, kind + ", shuffled" * shuffle, tmp_path / "a.h5", "x")


@pytest.mark.parametrize(("name", "field"), [("samples", "image"), ("climate", "x")])
def test_most_that_splitting_one_stream_could_gain(workload, tmp_path, race, name, field):
    """No way to share one stream among cores can beat streams that were apart from the start."""
    with h5py.File(workload(name)) as source, h5py.File(tmp_path / "a.h5", "w") as file:
        values = source[field][: len(source[field]) // 4]
        options = {"compression": "gzip", "shuffle": source[field].shuffle}
        for dataset, pieces in ("one", 1), ("many", 16):
            chunks = (len(values) // pieces, *values.shape[1:])
            file.create_dataset(dataset, data=values, chunks=chunks, **options)

    def reading(dataset):
        return warmed(uncached(lambda: h5fast.read(tmp_path / "a.h5", dataset)))

    title = f"A quarter of `{name}` in 16 chunks"
    race(title, reading("many"), {"h5fast, in one chunk": reading("one")})
