"""Writes a folder of fixtures for `test_old_pickles.py`: `python tests/make_pickles.py FOLDER`.

Run it with the release whose pickles are to be pinned, and never again for the same folder.
"""

import contextlib
import json
import operator
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from object_server import Served

import h5fast
from h5fast.torch import Sampler

# Pickles hold absolute paths. These lead to the working directory, wherever a test runs.
HERE = "/proc/self/cwd/"


def write_files():
    for n in (0, 1):
        rows = np.arange(40) + 40 * n
        with h5py.File(f"{n}.h5", "w") as f:
            f.attrs["number"] = n
            f["id"] = rows
            x = rows[:, None] * 10 + np.arange(4, dtype="i4")
            f.create_dataset("x", data=x, chunks=(8, 4), compression="gzip").attrs["units"] = "mV"
            f.create_dataset("text", data=list(map(str, rows)), dtype=h5py.string_dtype())
            for demo in (1, 2):
                f[f"data/demo_{demo}/obs"] = rows[: 10 * demo] * demo
                f[f"data/demo_{demo}/act"] = -rows[: 10 * demo] * demo
        frame = pd.DataFrame({"a": rows, "b": rows / 2, "c": [f"row {row}" for row in rows]})
        frame.to_parquet(f"{n}.parquet", row_group_size=16)
        frame.to_hdf(f"fixed{n}.h5", key="k")
        frame.to_hdf(f"table{n}.h5", key="k", format="table", index=False, complevel=1)
    with h5py.File("other.h5", "w") as f:
        f.create_dataset("many", data=np.arange(400, dtype="i2"), chunks=(2,))
        f["scalar"] = 7
        f["linked"] = h5py.ExternalLink("1.h5", "x")
        layout = h5py.VirtualLayout((80,), "i8")
        for n in (0, 1):
            layout[n::2] = h5py.VirtualSource(f"{n}.h5", "id", (40,))
        f.create_virtual_dataset("virtual", layout)


def used(array):
    array[...]
    return array


def after_two_batches(loader):
    batches = iter(loader)
    next(batches), next(batches)
    loader.load_state_dict(loader.state_dict())
    return loader


def handles():
    both = HERE + "[01].h5"
    one, other, joined = (
        h5fast.open(HERE + "0.h5"),
        h5fast.open(HERE + "other.h5"),
        h5fast.open(both),
    )
    indexed = h5fast.open(both, index=HERE + "all.h5idx")
    arrays = {
        "chunked": one["x"],
        "contiguous": one["id"],
        "strings": one["text"],
        "scalar": other["scalar"],
        "unwalked": h5fast.open(HERE + "other.h5")["many"],
        "walked": used(other["many"]),
        "linked": other["linked"],
        "unresolved": h5fast.open(HERE + "other.h5")["virtual"],
        "virtual": used(other["virtual"]),
        "joined": joined["x"],
        "pattern": joined["data/*/obs"],
        "indexed": indexed["x"],
    }
    frames = {
        "parquet": h5fast.Frame(HERE + "*.parquet"),
        "columns": h5fast.Frame(HERE + "*.parquet", columns=["c", "a"]),
        "fixed": h5fast.Frame(HERE + "fixed0.h5"),
        "table": h5fast.Frame(HERE + "table0.h5"),
        "fixed_joined": h5fast.Frame(HERE + "fixed?.h5"),
        "table_joined": h5fast.Frame(HERE + "table?.h5"),
    }
    rows = h5fast.Dataset(both, ["id", "x"])
    datasets = {
        "rows": rows,
        "windows": h5fast.Dataset(both, "x", window=5, stride=3, transform=np.negative),
        "starts": h5fast.Dataset(both, "x", window=2, starts=[50, 3]),
        "files": h5fast.Dataset(both, {"o": "data/*/obs", "a": "data/*/act"}, window="file"),
        "parquet": h5fast.Dataset(HERE + "*.parquet", ["a", "b"]),
        "table": h5fast.Dataset(frames["table_joined"], ["a", "c"]),
        "function": h5fast.Dataset.from_function(
            partial(operator.getitem, [{"x": one["x"].lazy[i], "n": i} for i in range(9)]), 9
        ),
    }
    twice = torch.utils.data.ConcatDataset([rows, rows])
    subset = torch.utils.data.Subset(rows, range(70, 10, -3))
    loaders = {
        "fresh": h5fast.Loader(rows, 7, shuffle=True, seed=3),
        "resuming": after_two_batches(h5fast.Loader(rows, 7, shuffle="chunks", seed=3)),
        "subset": after_two_batches(h5fast.Loader(subset, 4, shuffle=True, device="cpu")),
        "parquet": h5fast.Loader(datasets["parquet"], 7, shuffle="chunks", rank=1, world_size=2),
        "weighted": after_two_batches(h5fast.Loader(rows, 7, weights=range(80), epoch_size=30)),
        "workers": h5fast.Loader(datasets["function"], 4, workers=1, errors="skip"),
        "wrapped": after_two_batches(h5fast.Loader(twice, 50, shuffle="chunks")),
    }
    samplers = {
        "fresh": Sampler(rows, 7, shuffle=True, seed=3),
        "resuming": after_two_batches(Sampler(rows, 7, shuffle="chunks")),
    }
    lazy = ("chunked", "strings", "walked", "virtual", "joined", "indexed")
    return {
        "File": {"one": one, "group": one["data"], "joined": joined, "indexed": indexed},
        "Array": arrays,
        "View": {"astype": one["x"].astype("f4"), "asstr": one["text"].asstr()},
        "Lazy": {"plain": one["x"].lazy[3:9, 1], "joined": joined["x"].lazy[[70, 2]]},
        "Parts": {"joined": joined["x"].parts},
        "Frame": frames,
        "Dataset": datasets,
        "Loader": loaders,
        "Sampler": samplers,
        "Dask": {name: arrays[name].to_dask(16) for name in lazy},
    }


def plain(value):
    """As JSON holds it."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return value.decode() if isinstance(value, bytes) else value


def contents(kind, handle):
    """All that a program gets from it."""
    match kind:
        case "File":
            name = "x" if "x" in handle else "*/obs"
            return plain([list(handle), dict(handle.attrs), handle[name][...]])
        case "Array":
            return plain([handle[...], dict(handle.attrs), str(handle.dtype)])
        case "View":
            return plain(handle[2:9])
        case "Lazy":
            return plain(h5fast.load(handle))
        case "Parts":
            return plain([[part.name, part.start, part.stop, dict(part.attrs)] for part in handle])
        case "Frame":
            return plain([handle[...].to_dict("split"), handle[[9, 2]].to_dict("split")])
        case "Dataset":
            return plain([list(handle), handle[[1, 0]]])
        case "Dask":
            return plain(handle.compute())
    return plain([list(handle), list(handle), handle.state_dict()["epoch"]])


def pickle_unusable_handles():
    """Handles that `contents` cannot read on every Python, or after the server has stopped."""
    closure = h5fast.Dataset.from_function(lambda index: index, 4, lambda value: -value)
    with Served(Path.cwd()) as server:
        signed = h5fast.open(f"{server.root}/0.h5?signature=dummy")["x"]
        return pickle.dumps({"python": sys.version_info[:2], "closure": closure, "signed": signed})


def main(folder):
    os.makedirs(folder)
    with contextlib.chdir(folder):
        write_files()
        mtimes = {name: os.stat(name).st_mtime_ns for name in sorted(os.listdir())}
        Path("mtimes.json").write_text(json.dumps(mtimes) + "\n")
        Path("unusable.pickle").write_bytes(pickle_unusable_handles())
        expected = {}
        for kind, named in handles().items():
            pickles = {name: pickle.dumps(handle) for name, handle in named.items()}
            Path(f"{kind}.pickle").write_bytes(pickle.dumps(pickles))
            expected[kind] = {
                name: contents(kind, pickle.loads(each)) for name, each in pickles.items()
            }
        Path("contents.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
