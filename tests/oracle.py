"""Comparing h5fast with h5py."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import textwrap

import h5py
import numpy as np

import h5fast
from h5fast import _core
from h5fast._accelerate import gauge


def assert_same(actual, expected):
    """The same type, shape and values; NaNs and signed zeros by their bits, padding aside."""
    assert type(actual) is type(expected)
    if isinstance(expected, h5py.Reference):
        assert bool(actual) == bool(expected)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert actual == expected
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(np.asarray(actual)[name], np.asarray(expected)[name])
        elif expected.dtype.kind == "O":
            for ours, theirs in zip(actual.flat, expected.flat, strict=True):
                assert_same(ours, theirs)
        elif expected.dtype.char in "gG":  # six bytes of each are padding
            np.testing.assert_array_equal(actual, expected)
        else:
            assert actual.tobytes() == expected.tobytes()


def h5py_read(path, name, key=...):
    with h5py.File(path, "r") as file:
        return file[name][key]


def change_ctime(path, change):
    """Repeat `change` until the clock has ticked."""
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        change()


def rewrite(path, source):
    """Overwrite `path` in place, keeping its size, its mtime and its first 4 KiB."""
    status, contents = path.stat(), source.read_bytes()
    assert (len(contents), contents[:4096]) == (status.st_size, path.read_bytes()[:4096])
    path.write_bytes(contents)
    change_ctime(path, lambda: os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns)))


def datasets_in(path):
    """Through links too, which `visit` would skip."""
    names, groups = [], set()

    def walk(group, prefix):
        groups.add(group.id)
        for name in group:
            try:
                member = group[name]
            except KeyError, OSError, RuntimeError, ValueError:
                continue
            if isinstance(member, h5py.Dataset):
                names.append(f"{prefix}/{name}")
            elif isinstance(member, h5py.Group) and member.id not in groups:
                walk(member, f"{prefix}/{name}")

    with h5py.File(path, "r") as file:
        walk(file, "")
    return names


def opens(path):
    try:
        h5py.File(path, "r").close()
    except OSError:
        return False
    return True


def write(path, data, name="x", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, **options)
    return path


def write_virtual(path, sources, name="x", row_count=2):
    """Stack `row_count` rows of each of `sources`, which are (file, dataset) pairs."""
    layout = h5py.VirtualLayout((row_count * len(sources),), "i4")
    for index, source in enumerate(sources):
        rows = slice(index * row_count, (index + 1) * row_count)
        layout[rows] = h5py.VirtualSource(*source, (row_count,))
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout, fillvalue=-1)
    return path


def is_native(path, name):
    return h5fast.open(path)[name]._store.reason() is None


@contextlib.contextmanager
def counting():
    """Gives a dict that ends up holding what the native core did inside the block."""
    before, spent = _core.counters(), {}
    yield spent
    spent.update({name: total - before[name] for name, total in _core.counters().items()})


def random_key(rng, shape, dtype):
    """A selection that h5py accepts."""
    entries, has_list = [], False
    for length in shape[: rng.integers(1, len(shape) + 1)]:
        kind = rng.integers(5) if length else 4
        if kind == 0:
            entries.append(int(rng.integers(-length, length)))
        elif kind == 1 and not has_list:
            has_list = True
            entries.append(np.unique(rng.integers(length, size=rng.integers(1, 6))).tolist())
        elif kind < 4:
            start, stop = sorted(rng.integers(length + 1, size=2).tolist())
            entries.append(slice(start, stop + 1, int(rng.choice([1, 1, 2, 5]))))
        else:
            entries.append(slice(None))
    if dtype.names and rng.random() < 0.4:
        count = rng.integers(1, min(len(dtype.names), 3) + 1)
        entries += [dtype.names[i] for i in rng.permutation(len(dtype.names))[:count]]
    return tuple(entries)


def run_python(script, *arguments, timeout=120, **environment):
    """Run a script in a new process, which must succeed. Returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def private_names(pickled):
    """The classes and functions of h5fast that a pickle names, but that are not public."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            is_ours = module.partition(".")[0] == "h5fast"
            if is_ours and name not in getattr(sys.modules.get(module), "__all__", ()):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(pickled)).load()
    return names


def through_pickle(handle):
    pickled = pickle.dumps(handle)
    assert not (names := private_names(pickled)), names
    return pickle.loads(pickled)


@contextlib.contextmanager
def accelerated_eagerly():
    """`accelerate`, with every read taken to gain."""
    usual, gauge.thresholds = gauge.thresholds, gauge.Thresholds(0, 0, 0)
    try:
        with h5fast.accelerate():
            yield
    finally:
        gauge.thresholds = usual
