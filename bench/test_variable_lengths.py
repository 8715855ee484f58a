"""Strings, ragged arrays and encoded frames. Each runner opens the file itself."""

import h5py
import numpy as np
import pytest
from racing import warmed
from workloads import made

import h5fast

# How many values, their type, and what makes one.
KINDS = {
    "strings": (300_000, h5py.string_dtype(), lambda i, rng: f"cell-{i:012}"),
    "short strings": (300_000, h5py.string_dtype(), lambda i, rng: str(i % 100)),
    "ragged": (50_000, h5py.vlen_dtype("f4"), lambda i, rng: np.ones(rng.integers(1, 60), "f4")),
    "encoded frames": (
        5_000,
        h5py.vlen_dtype("u1"),
        lambda i, rng: rng.integers(0, 256, rng.integers(10_000, 40_000), "u1"),
    ),
}
ROWS = np.random.default_rng(0).choice(5_000, 500, replace=False).tolist()
READS = {
    "whole": (lambda x: x[:], 3),
    "by row": (lambda x: [x[i] for i in range(500)], 1),
    "by random row": (lambda x: [x[i * (len(x) // 5_000)] for i in ROWS], 1),
}


def written(workload, kind):
    def write(path):
        (count, dtype, make), rng = KINDS[kind], np.random.default_rng(0)
        values = np.fromiter((make(i, rng) for i in range(count)), object)
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, dtype=dtype, compression="gzip")

    return made(workload.folder / f"vlen-{kind.replace(' ', '-')}.h5", write)


def same_values(ours, theirs):
    return list(map(bytes, ours)) == list(map(bytes, theirs))


@pytest.mark.parametrize("how", READS)
@pytest.mark.parametrize("kind", KINDS)
def test_variable_length(workload, race, kind, how):
    path, (read, target) = written(workload, kind), READS[how]

    def runner(opener):
        def run():
            with opener(path) as file:
                return read(file["x"])

        return warmed(run)

    race(f"{kind}, {how}", runner(h5fast.open), {"h5py": runner(h5py.File)}, target, same_values)
