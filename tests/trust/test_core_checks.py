"""`_core` checks all that it is given. The sanitizer run shows that it stays in bounds."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import write
from troubles import EXAMPLES

import h5fast
from h5fast import _core

VALUES = np.arange(12 * 10, dtype="i4").reshape(12, 10)
EXTREMES = [-(2**63), -(2**31), -1, 0, 2**31, 2**32 - 1, 2**62, 2**63 - 1]
numbers = st.sampled_from(EXTREMES) | st.integers(-3, 30) | st.integers(0, 5000)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core")
    layouts = [{"chunks": (3, 4), "compression": 1, "shuffle": True}, {"chunks": (2, 10)}, {}]
    paths = [
        write(folder / f"{number}.h5", rows, **options)
        for number, (rows, options) in enumerate(zip(np.split(VALUES, 3), layouts, strict=True))
    ]
    return h5fast.open(paths)["x"]._store.index()


def read(core, axes=(range(12), range(10)), out=None, offset=0, threads=2):
    """Into the middle of a larger array, whose margins must stay as they were."""
    room = np.full((14, 12), -7, "i4")
    try:
        request = core, axes, room[1:-1, 1:-1] if out is None else out, offset, True
        _core.submit([request], threads, False).wait()
        return room[1:-1, 1:-1].copy()
    finally:
        room[1:-1, 1:-1] = -7
        assert (room == -7).all()


def core_of(index, shape=(12, 10), item_size=4, layout=None, **tables):
    layouts = [(*(layout or each[1:5]), None) for each in index.layouts]
    tables = {"parts": index.parts, "chunks": index.chunks, "names": index.names} | tables
    return _core.Index(shape, item_size, layouts, files=index.open_files, **tables)


@pytest.mark.parametrize(
    "wrong",
    [
        {"axes": [range(12)]},
        {"axes": [range(12), range(10), range(1)]},
        {"axes": [range(1, 13), range(10)]},
        {"axes": [range(-1, 11), range(10)]},
        {"axes": [range(11), range(10)]},
        {"axes": [range(0, 12 * 2**59, 2**59), range(10)]},
        {"axes": [np.arange(13) % 12, range(10)]},
        {"axes": [np.array([12]), range(10)]},
        {"axes": [np.array([-1]), range(10)]},
        {"axes": [np.array([0.5]), range(10)]},
        {"axes": [np.array([[0, 2]]), range(10)]},
        {"axes": [np.array([[0, -1, 0]]), range(10)]},
        {"axes": [np.array([[0, 2, 11]]), range(10)]},
        {"axes": [np.array([[0, 1, -1]]), range(10)]},
        {"axes": [np.array([[2**63 - 1, 2**63 - 1, 0]]), range(10)]},
        {"axes": ["rows", range(10)]},
        {"out": np.zeros(120, "i4")},
        {"out": np.zeros((12, 10), "i8")},
        {"out": np.zeros((12, 10, 0), "i4")},
        {"out": np.zeros((12, 10, 4), "i2")[..., ::2]},
        {"out": np.zeros((12, 10), object)},
        {"out": np.broadcast_to(np.int32(0), (12, 10))},
        {"out": VALUES.tolist()},
        {"offset": -1},
        {"offset": 1},
        {"offset": 2**63 - 1},
        {"threads": 0},
        {"threads": _core.MOST_THREADS + 1},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_request_is_refused(index, wrong):
    assert (read(index.core) == VALUES).all()
    with pytest.raises(ValueError):
        read(index.core, **wrong)


@pytest.mark.parametrize("core", [None, 5, "core"])
def test_only_an_index_is_read(index, core):
    for use in (read, lambda core: _core.check(core, 1).wait()):
        use(index.core)
        with pytest.raises((TypeError, RuntimeError)):
            use(core)


@pytest.mark.parametrize(
    "wrong",
    [
        {"shape": ()},
        {"shape": (12,) + (1,) * 32},
        {"shape": (12, -1)},
        {"shape": (13, 10)},
        {"shape": (12, 2**62)},
        {"item_size": 0},
        {"item_size": -4},
        {"layout": ((3,), [], b"", [])},
        {"layout": ((3, 0), [], b"", [])},
        {"layout": ((2**15, 2**15), [], b"", [])},
        {"layout": ((2**62, 2**62), [], b"", [])},
        {"layout": (None, [(1, [])], b"", [])},
        {"layout": ((3, 4), [(499, [])], b"", [])},
        {"layout": ((3, 4), [(1, [])] * 33, b"", [])},
        {"layout": ((3, 4), [], b"abc", [])},
        {"layout": ((3, 4), [], b"", [(9, 0, 4, 1)])},
        {"layout": ((3, 4), [], b"", [(0, 1, 4, 1)])},
        {"layout": ((3, 4), [], b"", [(0, -1, 4, 1)])},
        {"layout": ((3, 4), [], b"", [(0, 0, 0, 1)])},
        {"layout": ((3, 4), [], b"", [(0, 0, 2**62, 4)])},
        {"parts": np.zeros(0, "V72")},
        {"parts": np.zeros(9, "i8")},
        {"chunks": np.zeros(8, "V24")[::2]},
        {"chunks": np.zeros(49, "u1")[1:].view("V24")},
        {"names": np.zeros((2, 2), "u1")},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_index_is_refused(index, wrong):
    assert (read(core_of(index)) == VALUES).all()
    with pytest.raises(ValueError):
        core_of(index, **wrong)


def test_damaged_tables_give_an_error_or_stay_in_bounds(index):
    outcomes = set()

    @settings(max_examples=EXAMPLES)
    @given(st.data())
    def attempt(data):
        tables = {
            name: getattr(index, name).copy() for name in ("parts", "chunks", "files", "seen")
        }
        for _ in range(data.draw(st.integers(1, 3))):
            words = tables[data.draw(st.sampled_from(["parts", "chunks", "files"]))].view("i8")
            words[data.draw(st.integers(0, len(words) - 1))] = data.draw(numbers)
        rows = data.draw(st.sampled_from([range(12), range(11, -1, -1), np.arange(12) * 5 % 12]))
        try:
            core = dataclasses.replace(index, **tables).core
            values = read(core, [rows, range(10)])
            check = _core.check(core, 2)  # it also meets parts that the rows pass over
        except (ValueError, h5fast.CorruptDataError, h5fast.FileChangedError) as error:
            outcomes.add(type(error))
            return
        outcomes.add("right" if (values == VALUES[rows]).all() else "misled")
        check.wait()
        assert all(isinstance(fault, OSError) for fault in check.faults())

    attempt()
    assert outcomes >= {"right", ValueError, h5fast.CorruptDataError, h5fast.FileChangedError}
