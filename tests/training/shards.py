"""Small files whose every row tells its own number."""

import subprocess
import sys
import textwrap
import time

import h5py
import numpy as np

import h5fast
from h5fast import _core


def rows_of(ids, width=4):
    return (np.asarray(ids)[..., None] * 10 + np.arange(width)).astype("f4")


def write(folder, lengths, chunk=1, width=4, first=0):
    """One file for each length, with `id` and `x`. Returns their paths."""
    paths = []
    for number, length in enumerate(lengths):
        ids = np.arange(first, first + length)
        first += length
        paths.append(folder / f"part-{number}.h5")
        with h5py.File(paths[-1], "w") as f:
            for name, data in (("id", ids), ("x", rows_of(ids, width))):
                chunks, maxshape = (chunk, *data.shape[1:]), (None, *data.shape[1:])
                f.create_dataset(name, data=data, chunks=chunks, maxshape=maxshape, compression=1)
    return paths


def dataset(folder, lengths, chunk=1, width=4, **options):
    return h5fast.Dataset(write(folder, lengths, chunk, width), ["id", "x"], **options)


def ids(batches):
    """The ids of each batch, once its `x` is seen to belong to them."""
    found = []
    for batch in batches:
        x = np.asarray(batch["x"])
        np.testing.assert_array_equal(x, rows_of(batch["id"], x.shape[-1]), strict=True)
        found.append(batch["id"].tolist())
    return found


def flat(batches):
    return [sample for batch in batches for sample in batch]


def counted(name, action):
    """How far `action` moves a counter of the native core."""
    before = _core.counters()[name]
    action()
    return _core.counters()[name] - before


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def run_python(code, *arguments, env=None):
    """What a fresh interpreter prints. It must exit cleanly."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert done.returncode == 0, done.stderr
    return done
