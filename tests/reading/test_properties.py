"""Any shape, chunking, type, filters and selection, against h5py."""

import math
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from edge_cases import DEFLATE, FLETCHER32, LZ4, LZF, SHUFFLE, ZSTD, create, plist, plugin
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, h5py_read

import h5fast
from h5fast import _core

DTYPES = [
    *("u1", "<i2", ">i2", "<f2", ">f4", "<f8", "<c8", ">c16", "?", "S3", "V20"),
    ("<i2", (3,)),
    [("a", "u1"), ("b", ">f8"), ("c", "<i2", (2,))],
    h5py.enum_dtype({"low": 0, "high": 1}, basetype=">i4"),
]
PLUGINS = [plugin(each()) for each in (hdf5plugin.Bitshuffle, hdf5plugin.Blosc, hdf5plugin.Blosc2)]
PIPELINES = st.one_of(
    st.lists(st.sampled_from([DEFLATE, SHUFFLE, FLETCHER32, LZF, ZSTD, LZ4]), max_size=3),
    st.sampled_from([[SHUFFLE, DEFLATE], *([each] for each in PLUGINS)]),
)


@st.composite
def datasets(draw):
    rank = draw(st.integers(1, 4))
    longest = (3000, 150, 20, 7)[rank - 1]
    shape = tuple(draw(st.integers(1, longest)) for _ in range(rank))
    chunks = None
    if draw(st.integers(0, 5)):
        chunks = tuple(draw(st.integers(math.ceil(length / 40), length + 2)) for length in shape)
    return {
        "shape": shape,
        "dtype": np.dtype(draw(st.sampled_from(DTYPES))),
        "chunks": chunks,
        "filters": draw(PIPELINES) if chunks else [],
        "written": draw(st.sampled_from([1, 1, 1, 0.5, 0])),
        "seed": draw(st.integers(0, 99)),
    }


def write_dataset(path, shape, dtype, chunks, filters, written, seed):
    rng = np.random.default_rng(seed)
    size = math.prod(shape) * dtype.itemsize
    raw = rng.integers(2 if dtype == "?" else 256, size=size, dtype="u1")
    raw[rng.random(size) < 0.7] = 0
    values = np.frombuffer(raw, dtype).reshape(shape + dtype.shape)
    properties = plist(chunks, filters)
    if dtype.kind in "iuf":
        properties.set_fill_value(np.array(1, dtype))
    with h5py.File(path, "w") as file:
        dataset = create(file, "x", shape, dtype, properties, chunks and (None,) * len(shape))
        if rows := int(written * shape[0]):
            dataset[-rows:] = values[-rows:]


@st.composite
def keys(draw, shape, beyond_h5py):
    entries, has_list = [], False
    for length in shape[: draw(st.integers(0, len(shape)))]:
        position = st.integers(-length, length - 1)
        end = st.none() | st.integers(-length - 2, length + 2)
        steps = [None, 1, 2, 3, 50, *([-1, -2, -7] if beyond_h5py else [])]
        kinds = [position, st.builds(slice, end, end, st.sampled_from(steps))]
        if not has_list:
            increasing = st.sets(st.integers(0, length - 1), max_size=20).map(sorted)
            kinds.append(st.lists(position, max_size=20) if beyond_h5py else increasing)
        entries.append(draw(st.one_of(kinds)))
        has_list |= isinstance(entries[-1], list)
    return tuple(entries)


def orthogonal(values, key):
    """NumPy's result, but with a list's axis left in place."""
    for axis, entry in reversed(list(enumerate(key))):
        values = np.asarray(values[(*[slice(None)] * axis, entry, ...)])
    return values if values.ndim else values[()]


@pytest.fixture(params=[True, False], ids=["tuned", "portable"])
def kernels(request):
    _core.use_tuned_kernels(request.param)
    yield request.param
    _core.use_tuned_kernels(True)


@settings(max_examples=150)
@given(datasets(), st.data())
def test_reads_agree_with_h5py(tmp_path_factory, kernels, dataset, data):
    path = tmp_path_factory.getbasetemp() / "property.h5"
    write_dataset(path, **dataset)
    whole = h5py_read(path, "x")
    array = h5fast.open(path)["x"]
    with counting() as spent:
        assert_same(array[...], whole)
    assert spent["jobs"] == 1

    for _ in range(3):
        key = data.draw(keys(dataset["shape"], beyond_h5py=False))
        expected = h5py_read(path, "x", key)
        assert_same(array[key], expected)
        # With `out`, the selection is parsed in Python and written through strides.
        out = np.empty((*np.shape(expected), 2), whole.dtype)[..., 0]
        assert_same(array.read(key, out=out, threads=3), np.asarray(expected, whole.dtype))

    wild = [data.draw(keys(dataset["shape"], beyond_h5py=True)) for _ in range(3)]
    _core.clear_cache()
    with counting() as spent:
        results = array.read_many(wild)
    assert spent["chunks_decoded"] <= array._store.description.chunk_count
    for key, result in zip(wild, results, strict=True):
        assert_same(result, orthogonal(whole, key))


COMPRESSORS = [DEFLATE, LZF, ZSTD, LZ4, *PLUGINS]


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=str)
@pytest.mark.parametrize("before", [[], [SHUFFLE], [FLETCHER32, SHUFFLE]], ids=len)
@pytest.mark.parametrize("after", [[], [FLETCHER32], [SHUFFLE]], ids=str)
def test_each_compressor_among_other_filters(tmp_path, before, compressor, after):
    path = tmp_path / "a.h5"
    write_dataset(path, (400,), np.dtype("<i4"), (20,), [*before, compressor, *after], 1, 0)
    for key in (..., 5):  # past the cache, and into it
        assert_same(h5fast.read(path, "x", key), h5py_read(path, "x", key))


BANDS, BY_LINES = "chunks_in_bands", "chunks_unshuffled_in_place"
INTO_PLACE, SHARED, LANES = "chunks_decoded_into_place", "chunks_shared", "streams_in_lanes"
ONE_CHUNK = {"chunks": (3000, 700)}
CPU_INFO = Path("/proc/cpuinfo")
HAS_LANES = CPU_INFO.exists() and "avx2" in CPU_INFO.read_text()


@pytest.mark.parametrize(
    ("options", "ways"),
    [
        ({"chunks": (500, 4), "compression": "lzf", "fletcher32": True}, [BANDS]),
        ({"chunks": (1500, 3), "compression": "gzip", "shuffle": True}, [BANDS, LANES]),
        ({"chunks": (1, 700), "compression": "lzf"}, [INTO_PLACE]),
        ({"chunks": (700, 300), "compression": "gzip", "shuffle": True}, [BY_LINES, LANES]),
        ({**ONE_CHUNK, **hdf5plugin.LZ4(nbytes=2**18)}, [INTO_PLACE, SHARED]),
        ({**ONE_CHUNK, **hdf5plugin.Bitshuffle()}, [INTO_PLACE, SHARED]),
        ({**ONE_CHUNK, **hdf5plugin.Blosc()}, [INTO_PLACE, SHARED]),
        ({**ONE_CHUNK, **hdf5plugin.Blosc2()}, [INTO_PLACE, SHARED]),
        ({**ONE_CHUNK, "compression": 1, "shuffle": True}, [INTO_PLACE, SHARED, LANES]),
        ({"chunks": (900, 100)}, []),
        ({}, []),
    ],
    ids=str,
)
def test_large_reads_take_the_tuned_ways(tmp_path, kernels, options, ways):
    rng = np.random.default_rng(0)
    values = np.maximum(rng.integers(-999, 999, (3000, 700)), 0).astype(">f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, **options)
        file.create_dataset("twin", data=values.view("f4"), **options)
    array, twin = (h5fast.open(tmp_path / "a.h5")[name] for name in ("x", "twin"))
    _core.set_cache_bytes(0)
    try:
        # The twin has the same bytes but none to swap, so only its decoding can be shared.
        with counting() as spent:
            assert_same(twin.read(..., threads=4), values.view("f4"))
        taken = {way for way in (BANDS, BY_LINES, INTO_PLACE, SHARED, LANES) if spent[way]}
        assert taken == set(ways) - (set() if kernels and HAS_LANES else {LANES})
        if not ways:  # read straight from the file
            assert (spent["chunks_decoded"], spent["bytes_read"]) == (0, values.nbytes)

        rows = rng.integers(3000, size=300)
        for key in (..., np.s_[5:, 7:-2], np.s_[::-3], rows, np.s_[:, 5], (rows, slice(3, 600, 2))):
            with counting() as spent:
                assert_same(array.read(key, threads=4), values[key])
            assert spent["jobs"] == 1
    finally:
        h5fast.set_cache(None)
