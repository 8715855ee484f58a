"""Any key, and any text for --select, is understood rightly or refused clearly."""

import contextlib
from argparse import ArgumentTypeError

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from oracle import assert_same, write
from troubles import EXAMPLES

import h5fast
from h5fast.cli._values import selection

VALUES = np.arange(5 * 4 * 3, dtype="i4").reshape(5, 4, 3)

small = st.integers(-6, 6)
integers = small | st.sampled_from([2**31, 2**63 - 1, 2**63, -(2**63), 2**64 - 1, -(10**30)])
bounds = st.none() | integers
blocks = st.integers(1, 3) | st.just(2**62)
entries = st.one_of(
    integers,
    st.builds(slice, bounds, bounds, bounds),
    st.lists(integers, max_size=4),
    st.builds(range, small, small),
    st.builds(
        h5py.MultiBlockSlice, st.integers(0, 5), st.integers(3, 4), blocks, st.integers(1, 3)
    ),
    hnp.arrays(
        st.sampled_from(["?", "i1", "u1", ">i4", "u8", "f4"]),
        st.sampled_from([(), (0,), (1,), (3,), (4,), (5,), (2, 2), (5, 4), (5, 4, 3)]),
    ),
    st.sampled_from(
        [..., ..., None, True, 1.0, "x", b"x", [[0]], [0, [1]], ["x"], [None], (0, 1), {}, {1}, 1j]
    ),
    st.sampled_from([slice("a"), slice(0.5), slice(np.uint64(1), np.int8(-1)), np.uint8(2)]),
)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "a.h5"
    write(path, VALUES, chunks=(2, 3, 2), compression=1)
    array = h5fast.open(path)["x"]
    with h5py.File(path, "r") as file:
        yield array, file["x"]


def outer_indexed(key):
    """What NumPy gives when each entry picks along its own axis."""
    values, axis = VALUES, 0
    for place, entry in enumerate(key):
        if entry is ...:
            axis = values.ndim - (len(key) - place - 1)
            continue
        if isinstance(entry, h5py.MultiBlockSlice):
            start, stride, count, block = entry.indices(values.shape[axis])
            entry = [start + i * stride + j for i in range(count) for j in range(block)]
        elif isinstance(entry, tuple | range):
            entry = list(entry)
        elif entry is True:
            entry = 1
        before = values.ndim
        values = values[(slice(None),) * axis + (entry,)]
        axis += values.ndim == before
    return values


@settings(max_examples=2 * EXAMPLES)
@given(key=st.lists(entries, max_size=4).map(tuple))
def test_any_key(both, key):
    array, dataset = both
    expected = None
    with contextlib.suppress(Exception):
        expected = dataset[key]
    try:
        actual = array[key]
    except (IndexError, TypeError, ValueError) as error:
        assert str(error)
        # h5py takes some nonsense too, if the result is empty or by cutting integers to fit.
        assert expected is None or expected.size == 0 or is_nonsense(key)
    else:
        assert_same(actual, outer_indexed(key) if expected is None else expected)


def is_nonsense(key):
    return any(
        isinstance(entry, np.ndarray) and entry.dtype == "u8" and (entry >= 2**63).any()
        for entry in key
    )


def as_text(entry):
    if isinstance(entry, slice):
        ends = entry.start, entry.stop, entry.step
        return ":".join("" if end is None else str(end) for end in ends)
    return "..." if entry is ... else str(entry)


@settings(max_examples=EXAMPLES)
@given(
    key=st.lists(
        integers
        | st.builds(slice, bounds, bounds, bounds)
        | st.lists(integers, min_size=1)
        | st.just(...),
        min_size=1,
    ),
    comma=st.sampled_from([",", ", ", " , "]),
)
def test_a_typed_selection_means_what_it_does_in_python(key, comma):
    assert selection(comma.join(map(as_text, key))) == tuple(key)


@settings(max_examples=2 * EXAMPLES)
@given(text=st.text("0129-+_:,.[] \n\x1c()e٣", max_size=12))
def test_any_text_is_a_selection_or_is_refused(text):
    try:
        key = selection(text)
    except ArgumentTypeError as error:
        assert repr(text) in str(error)
    else:
        assert selection(",".join(map(as_text, key))) == key


@pytest.mark.parametrize(
    "text", [" " * 10**5 + "x", "1" * 10**5, "[" + "1 ," * 10**5, ": " * 10**5], ids=len
)
def test_long_text_is_refused(text):
    with pytest.raises((ArgumentTypeError, ValueError)):  # argparse reports both
        selection(text)
