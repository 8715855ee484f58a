"""Draws samples with replacement, each in proportion to its weight."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast._model.selection import Integers
from h5fast.training._order.mixing import fractions


@picklable
class Weights(NamedTuple):
    """Sample `i` is drawn for the fractions from `ends[i - 1]` up to `ends[i]`. The last is 1."""

    ends: NDArray[np.float64]
    digest: str


def checked_weights(given: Any) -> Weights:
    try:
        weights = np.asarray(given, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"weights must be a list or an array of numbers: {error}") from None
    if weights.ndim != 1:
        raise ValueError(f"weights must be one number for each sample, not shape {weights.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"weights must be finite and not negative, but weight {bad[0]} is {weights[bad[0]]}"
        )
    if not weights.any():
        raise ValueError("no weight is above zero, so no sample can be drawn")
    # Scaled first, so that the sum cannot overflow. Adding zero turns -0.0 into 0.0.
    ends = np.cumsum(weights / weights.max() + 0.0)
    ends /= ends[-1]
    return Weights(ends, hashlib.blake2b(ends.data, digest_size=16).hexdigest())


class WeightedDraws(NamedTuple):
    """The order of one epoch. Each position is drawn on its own."""

    weights: Weights
    key: int

    def take(self, start: int, stop: int) -> Integers:
        return self.weights.ends.searchsorted(fractions(start, stop, self.key), "right")

    def boundary(self, position: int) -> int:
        return position
