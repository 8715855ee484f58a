"""Feeding a training loop. Each of these folders imports only those before it.

`_samples` says what a sample is, and reads it. `_order` says which samples a rank takes at each
step. `_feed` joins the two: `Loader` cuts a pass into loads, and runs them ahead of the loop.
"""

from h5fast.training._feed.loader import Loader
from h5fast.training._order.schedule import Schedule
from h5fast.training._samples.calls import rng
from h5fast.training._samples.dataset import Dataset

__all__ = ["Dataset", "Loader", "Schedule", "rng"]
