"""Every dataset of the hazard files and of the public corpus, over HTTP and from memory."""

import functools
import io
import zlib

import h5py
import hdf5plugin  # noqa: F401 (the oracle needs its filters)
import numpy as np
import pytest
from object_server import Served
from oracle import assert_same, counting, datasets_in, opens, random_key

import h5fast

pytestmark = pytest.mark.filterwarnings("ignore:virtual dataset")
LARGEST = 2**28


def needs_other_files(dataset, path):
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    is_linked = dataset.file.filename != str(path)
    return is_linked or dataset.external or any(each.file_name != "." for each in sources)


def compare(path, source, alone):
    """Returns how many datasets were compared, and how many of them were read natively."""
    compared = native = 0
    opened = functools.cache(lambda: h5fast.open(source))
    for name in datasets_in(path):
        with h5py.File(path, "r") as file:
            try:
                dataset = file[name]
                shape, whole = dataset.shape, dataset.nbytes < LARGEST
                keys = [... if whole else (0,) * len(shape)]
                if shape and whole:
                    rng = np.random.default_rng(zlib.crc32(name.encode()))
                    keys.insert(0, random_key(rng, shape, dataset.dtype))
                expected = [dataset[key] for key in keys]
                if alone and needs_other_files(dataset, path):
                    continue
            except OSError, TypeError, ValueError, KeyError, RuntimeError:
                continue
        try:
            with counting() as spent:
                for key, values in zip(keys, expected, strict=True):
                    assert_same(opened()[name][key], values)
            is_native = h5fast.open(path)[name]._store.reason() is None
            assert is_native == (opened()[name]._store.reason() is None)
            assert spent["jobs"] or not is_native or dataset_is_unsourced(path, name)
        except Exception as error:
            error.add_note(f"{path}: {name}")
            raise
        compared, native = compared + 1, native + is_native
    return np.array([compared, native])


def dataset_is_unsourced(path, name):
    return h5fast.open(path)[name].is_virtual


def compare_all(folder, paths, way):
    if way == "BytesIO":
        return sum(compare(path, io.BytesIO(path.read_bytes()), True) for path in paths)
    with Served(folder) as served:
        return sum(compare(path, served.url(path), False) for path in paths)


@pytest.mark.parametrize("way", ["HTTP", "BytesIO"])
def test_hazard_files(edge_files, way):
    compared, native = compare_all(edge_files, sorted(edge_files.glob("*.h5")), way)
    print(compared, native)
    assert native > 250


@pytest.mark.parametrize("way", ["HTTP", "BytesIO"])
def test_corpus(corpus, way):
    paths = [path for path in sorted(corpus.rglob("*")) if path.is_file() and opens(path)]
    compared, native = compare_all(corpus, paths, way)
    print(len(paths), compared, native)
    assert native > 1000


@pytest.mark.parametrize("way", ["HTTP", "BytesIO"])
def test_parquet_corpus(corpus, way):
    from pandas.testing import assert_frame_equal

    compared = 0
    with Served(corpus) as served:
        for path in sorted(corpus.rglob("*.parquet")):
            source = served.url(path) if way == "HTTP" else io.BytesIO(path.read_bytes())
            try:
                expected = h5fast.read_frame(path)
            except (OSError, ValueError, NotImplementedError) as error:
                with pytest.raises(type(error)):
                    h5fast.read_frame(source)
            else:
                assert_frame_equal(h5fast.read_frame(source), expected)
                compared += 1
    assert compared > 10
