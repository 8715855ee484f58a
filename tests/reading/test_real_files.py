"""Every dataset of the hazard files and of the public corpus, against h5py."""

import collections
import zlib

import h5py
import hdf5plugin  # noqa: F401 (the oracle needs its filters)
import numpy as np
import pytest
from oracle import assert_same, counting, datasets_in, h5py_read, opens, random_key

import h5fast
from h5fast import _core

pytestmark = pytest.mark.filterwarnings("ignore:virtual dataset")
LARGEST = 2**28


def could_be_native(dataset):
    """Judged without h5fast: of a fixed-size type, with values, and under our filters."""
    properties = dataset.id.get_create_plist()
    filters = {properties.get_filter(i)[0] for i in range(properties.get_nfilters())}
    return (
        properties.get_layout() in (h5py.h5d.CHUNKED, h5py.h5d.CONTIGUOUS)
        and bool(dataset.shape and dataset.size)
        and not dataset.dtype.hasobject
        and filters <= set(_core.FILTERS)
    )


def compare_all(paths):
    """Returns, for each dataset that could be native, whether it is chunked and why it is not."""
    outcomes = []
    for path in paths:
        for name in datasets_in(path):
            try:
                with h5py.File(path, "r") as file:
                    dataset = file[name]
                    shape, dtype, chunked = dataset.shape, dataset.dtype, bool(dataset.chunks)
                    eligible = could_be_native(dataset)
                    whole = dataset.nbytes < LARGEST
                    expected = dataset[... if whole else (0,) * len(shape)]
            except OSError, TypeError, ValueError, KeyError:
                continue
            try:
                reason = h5fast.explain(path, name).reason
                with counting() as spent:
                    actual = h5fast.read(path, name, ... if whole else (0,) * len(shape))
                assert_same(actual, expected)
                assert reason or spent["jobs"] or not eligible
                compare_selections(path, name, shape if whole else None, dtype)
            except Exception as error:
                error.add_note(f"{path.name}: {name}")
                raise
            if eligible:
                outcomes.append((chunked, reason))
    return outcomes


def compare_selections(path, name, shape, dtype):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    keys = [random_key(rng, shape, dtype) for _ in range(4)] if shape else [()] * (shape == ())
    array = h5fast.open(path)[name]
    assert array.dtype == dtype
    for key in keys:
        assert_same(array[key], h5py_read(path, name, key))


def report(outcomes):
    reasons = collections.Counter(reason for _, reason in outcomes)
    print(*(f"{count:5} {reason or 'native'}" for reason, count in reasons.most_common()), sep="\n")
    return reasons[None] / len(outcomes)


def test_hazard_files(edge_files):
    outcomes = compare_all(sorted(edge_files.glob("*.h5")))
    assert len(outcomes) > 250
    assert report(outcomes) > 0.85  # these files were made to hold what h5py must read


def test_corpus(corpus):
    paths = [path for path in sorted(corpus.rglob("*")) if path.is_file() and opens(path)]
    outcomes = compare_all(paths)
    assert len(outcomes) > 1000
    assert report(outcomes) >= 0.95
    assert report([each for each in outcomes if each[0]]) >= 0.98


@pytest.mark.parametrize(
    ("file", "name", "cause"),
    [
        ("compact", "x", "compact"),
        ("external_storage", "x", "external"),
        ("converted_types", "twelve_bits", "converts"),
        ("object_types", "in_compound", "variable-length"),
        ("object_types", "strings", None),
        ("object_types", "ragged", None),
        ("other_filters", "scaleoffset", "scaleoffset"),
        ("blosc_codecs", "snappy_shuffle1", "Snappy"),
        ("unfiltered_edges", "shuffle", "edge chunks"),
        ("unlimited_not_first", "plausible", "misreport"),
        ("unfiltered_edges", "shuffle_control", None),
        ("unlimited_not_first", "middle", None),
        ("array_fill", "x", None),
        ("string_padding", "space_in_compound", None),
        ("links", "soft_to_external", None),
        ("virtual", "seven_fill", None),
    ],
)
def test_who_reads_it(edge_files, file, name, cause):
    report = h5fast.explain(edge_files / f"{file}.h5", name)
    assert report.native == (cause is None)
    assert report.native or cause in report.reason


@pytest.mark.parametrize(
    "name",
    [
        "chunk_past_end",
        "fletcher32_flipped",
        "deflate_flipped",
        "deflate_bad_adler",
        "deflate_cut",
        "lzf_bad_reference",
        "lz4_bad_block_size",
        "decodes_short",
        "decodes_long",
        "zstd_cut",
    ],
)
def test_a_damaged_chunk_is_named_and_the_others_are_read(edge_files, name):
    path = edge_files / "damaged" / f"{name}.h5"
    for key in (..., 1, np.s_[1, 3:9]):
        with pytest.raises(h5fast.CorruptDataError, match=rf"{name}\.h5.*'/x'.*chunk at \(1, 0\)"):
            h5fast.read(path, "x", key)
    assert_same(h5fast.read(path, "x", [0, 2]), h5py_read(path, "x", [0, 2]))


@pytest.mark.parametrize("name", ["truncated", "undefined_fill_unwritten", "big_endian_bitfield"])
def test_what_h5py_refuses_is_refused(edge_files, name):
    with pytest.raises(OSError, match=rf"{name}\.h5") as caught:
        h5fast.read(edge_files / "damaged" / f"{name}.h5", "x", 0)
    assert caught.type is OSError


def test_an_unknown_filter_is_named(edge_files):
    path = edge_files / "damaged" / "unknown_filter.h5"
    with pytest.raises(OSError, match=r"filter 499.*hdf5plugin"):
        h5fast.read(path, "x")
    assert_same(h5fast.read(path, "x", [0, 2]), h5py_read(path, "x", [0, 2]))
