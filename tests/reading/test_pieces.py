"""Which stored datasets a selection falls in."""

import h5py
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import h5fast
from h5fast._model.rows import bounds_of, divide_axis
from h5fast._model.selection import positions_and_places, runs, select


@st.composite
def axes(draw, length):
    rows = st.integers(0, length - 1)
    if draw(st.booleans()):
        starts = np.array(draw(st.lists(rows, min_size=1)))
        return runs(starts, np.array([draw(st.integers(0, length - at)) for at in starts]))
    key = draw(st.slices(length) | st.lists(rows))
    return select(key, (length,), np.dtype("i4")).axes[0]


@given(st.lists(st.integers(0, 5), min_size=1).filter(sum), st.data())
def test_each_row_comes_from_its_own_part(lengths, data):
    bounds, axis = bounds_of(lengths), data.draw(axes(sum(lengths)))
    expected = positions_and_places(axis)[0] if len(axis) else []
    assume(len(expected))
    out = np.full(len(expected), -1)
    for part, rows, view in divide_axis(bounds, axis):
        positions, places = positions_and_places(rows)
        assert 0 <= positions.min() <= positions.max() < lengths[part]
        out[view][places] = positions + bounds[part]
    assert out.tolist() == list(expected)


@pytest.mark.parametrize("key", [np.s_[::-1], np.s_[3:9:2], [11, 0, 5]])
def test_pieces_lead_through_joins_and_virtual_datasets(tmp_path, key):
    with h5py.File(tmp_path / "0.h5", "w") as f:
        f["x"] = np.arange(4)
    with h5py.File(tmp_path / "1.h5", "w") as f:
        layout = h5py.VirtualLayout((8,), "i8")
        for n, name in enumerate("ab"):
            layout[n::2] = h5py.VirtualSource(f.create_dataset(name, data=np.arange(4 + n, 12, 2)))
        f.create_virtual_dataset("x", layout)
    store, found = h5fast.open(tmp_path / "*.h5")["x"]._store, []
    for description, (axis,) in store.pieces(select(key, (12,), store.dtype).axes):
        assert description.layout.kind == "contiguous"
        with h5py.File(description.file.path) as f:
            found += f[description.name][...][positions_and_places(axis)[0]].tolist()
    assert sorted(found) == sorted(np.arange(12)[key])
