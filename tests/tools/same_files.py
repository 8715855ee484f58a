"""Comparing a repacked file with its source, through h5py alone."""

import h5py
import numpy as np
from oracle import assert_same


def assert_same_value(ours, theirs, new, old):
    if isinstance(theirs, h5py.Reference):
        assert bool(ours) == bool(theirs)
        if theirs:
            assert new[ours] == new[old[theirs].name]
        if theirs and isinstance(theirs, h5py.RegionReference):
            assert_same(new[ours][ours], old[theirs][theirs])
    elif isinstance(theirs, np.ndarray | np.void) and theirs.dtype.hasobject:
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        names = theirs.dtype.names
        pairs = [(ours[n], theirs[n]) for n in names or ()] or zip(
            ours.flat, theirs.flat, strict=True
        )
        for pair in pairs:
            assert_same_value(*pair, new, old)
    else:
        assert_same(ours, theirs)


def assert_same_files(new_path, old_path):
    with h5py.File(new_path) as new, h5py.File(old_path) as old:

        def compare(ours, theirs, key):
            try:
                expected = theirs[key]
            except OSError, TypeError, ValueError, KeyError:
                return  # h5py cannot express it
            assert_same_value(ours[key], expected, new, old)

        def compare_objects(name, theirs):
            ours = new[name]
            assert type(ours) is type(theirs)
            assert sorted(ours.attrs, key=str) == sorted(theirs.attrs, key=str)
            for key in theirs.attrs:
                compare(ours.attrs, theirs.attrs, key)
            if isinstance(theirs, h5py.Group):
                assert list(ours) == list(theirs)
            if isinstance(theirs, h5py.Dataset):
                assert (ours.shape, ours.maxshape) == (theirs.shape, theirs.maxshape)
                assert ours.id.get_type() == theirs.id.get_type()
                if (theirs.size or 0) < 10**7:
                    compare(ours, theirs, ...)

        compare_objects("/", old["/"])
        old.visititems(compare_objects)
