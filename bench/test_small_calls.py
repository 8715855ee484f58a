"""Small calls beyond `everyday.py`, on which h5fast is known to lose or has lost."""

import h5py
import numpy as np
import pytest
import torch
from racing import uncached
from test_handles_cost import same
from workloads import made

import h5fast

ROWS = range(200)


def write(path):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as f:
        f.create_dataset("gzip", data=rng.random((2000, 50)).round(2), compression="gzip")
        f.create_dataset("scaleoffset", data=rng.integers(99, size=(2000, 50)), scaleoffset=0)
        f["plain"], f["scale"] = rng.random((200, 50)), np.arange(200)
        f["plain"].attrs["unit"] = "m"
        f["scale"].make_scale()
        f["plain"].dims[0].attach_scale(f["scale"])
        f.create_dataset("names", data=list(map(str, ROWS)), dtype=h5py.string_dtype())
        f["pairs"] = np.array(
            [(i, str(i)) for i in ROWS], [("n", "i4"), ("s", h5py.string_dtype())]
        )
        layout = h5py.VirtualLayout((200, 50), "f8")
        for i in ROWS:
            layout[i] = h5py.VirtualSource(f.create_dataset(f"rows/{i}", data=rng.random(50)))
            f[f"text/{i}"] = str(i)
        f.create_virtual_dataset("virtual", layout)
        f["references"] = np.array([f[f"rows/{i}"].ref for i in ROWS], h5py.ref_dtype)
        f["linked"] = h5py.ExternalLink("small_calls_linked.h5", "plain")


def in_one_file(job):
    def run(path, opener):
        with opener(path) as f:
            return job(f)

    return run


def by_row(name, read=lambda x, i: x[i]):
    return in_one_file(lambda f: [read(x, i) for x in [f[name]] for i in ROWS])


def reopening(name, key):
    return lambda path, opener: [in_one_file(lambda f: f[name][key])(path, opener) for _ in ROWS]


JOBS = {
    "open, read one gzip row, close": reopening("gzip", 3),
    "open, read a small dataset, close": reopening("scale", ...),
    "rows of a gzip dataset": by_row("gzip"),
    "rows of a virtual dataset": by_row("virtual"),
    "rows under a filter that h5py decodes": by_row("scaleoffset"),
    "a compound with a string, by row": by_row("pairs", lambda x, i: x[i]["s"]),
    "strings by row through astype": by_row("names", lambda x, i: x.astype("S8")[i]),
    "scalar strings": in_one_file(lambda f: [x.asstr()[()] for x in f["text"].values()]),
    "storage properties": in_one_file(
        lambda f: [(x.chunks, x.compression, x.maxshape, x.fillvalue) for x in f["rows"].values()]
    ),
    "references": in_one_file(lambda f: [f[each][:] for each in f["references"][:]]),
    "dimension scales": by_row("plain", lambda x, i: x.dims[0][0][i]),
    "an attribute behind an external link": by_row("linked", lambda x, _: x.attrs["unit"]),
    "get of a missing name": in_one_file(lambda f: [f.get(f"none{i}") for i in ROWS]),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_small_call(workload, race, race_accelerated, name):
    made(workload.folder / "small_calls_linked.h5", write)
    path, job = made(workload.folder / "small_calls.h5", write), JOBS[name]
    workload.settle(path)
    ours = uncached(lambda: job(path, h5fast.open))
    race(f"`open`: {name}", ours, {"h5py": lambda: job(path, h5py.File)}, check=same)
    race_accelerated(name, lambda: job(path, h5py.File), None, check=same)


@pytest.mark.parametrize("workers", [0, 2])
def test_tiny_samples_of_another_dataset(race, workers):
    dataset = torch.utils.data.TensorDataset(torch.rand(8000, 32), torch.arange(8000))
    ours = h5fast.Loader(dataset, 64, workers=workers, persistent_workers=True, device="cpu")
    stock = torch.utils.data.DataLoader(
        dataset, 64, num_workers=workers, persistent_workers=workers > 0
    )
    race(
        f"Loader: a TensorDataset, {workers} workers",
        lambda: [int(batch[1][0]) for batch in ours],
        {"DataLoader": lambda: [int(batch[1][0]) for batch in stock]},
    )
