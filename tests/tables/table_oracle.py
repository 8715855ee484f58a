"""Compares h5fast's frames with those of pandas."""

import numpy as np
import pandas as pd

import h5fast


def assert_same(got, expected):
    if isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(got, expected, check_exact=True)
    else:
        pd.testing.assert_frame_equal(got, expected, check_exact=True)


def row_choices(length, rng):
    low, high = sorted(rng.integers(0, length + 1, 2).tolist())
    yield from (slice(low, high), slice(-3, None), slice(None, None, 3), slice(None, None, -2))
    yield from (slice(0, 0), [], rng.random(length) < 0.3)
    if length:
        yield rng.integers(-length, length, 25).tolist()
        yield [length - 1]


def assert_reads_like(expected, paths, key=None):
    """Whole, and under random rows and columns."""
    rng = np.random.default_rng(0)
    frame = h5fast.Frame(paths, key)
    assert len(frame) == len(expected)
    for rows in row_choices(len(expected), rng):
        assert_same(frame[rows], expected.iloc[rows])
    assert_same(frame.read(), expected)
    if isinstance(expected, pd.Series):
        assert frame.dtypes.tolist() == [expected.dtype]
        return
    pd.testing.assert_series_equal(frame.dtypes, expected.dtypes)
    width = expected.shape[1]
    for rows in list(row_choices(len(expected), rng))[::3] if width else ():
        chosen = rng.permutation(width)[: rng.integers(1, width + 1)]
        got = h5fast.read_frame(paths, key, rows=rows, columns=expected.columns[chosen].tolist())
        assert_same(got, expected.iloc[rows, chosen])
