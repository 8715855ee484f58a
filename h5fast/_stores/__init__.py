"""A store turns a selection of one array into work: for the native core where it can."""

import h5py

from h5fast._hdf5.describe import describe_held
from h5fast._model.description import Description
from h5fast._stores.base import WHOLE, Element, Store
from h5fast._stores.lazy import direct_store
from h5fast._stores.through_h5py import HeldStore
from h5fast._stores.virtual import VirtualStore

__all__ = ["WHOLE", "Element", "Store", "store_for", "store_for_held"]


def store_for(description: Description, opened_ns: int = 0) -> Store:
    """The store for one dataset.

    The stores of a file that was just written share cached chunks only if they have one
    `opened_ns`, as those do that forked workers make from one handle.
    """
    if description.layout.kind == "virtual":
        return VirtualStore(description)
    return direct_store(description, opened_ns)


def store_for_held(dataset: h5py.Dataset) -> Store:
    """The store for a dataset that the user has opened."""
    description = describe_held(dataset)
    is_on_disk = description.origin.path and not description.writable
    needs_handle = (
        not is_on_disk if description.layout.kind == "virtual" else description.layout.reason
    )
    return HeldStore(description, dataset) if needs_handle else store_for(description)
