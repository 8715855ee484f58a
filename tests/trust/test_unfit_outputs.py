"""`out=` is filled exactly, or refused before anything is written."""

import numpy as np
import pytest
from oracle import assert_same, counting
from troubles import LAYOUTS, VALUES, write_values

import h5fast

KEY = np.s_[3:43, 1000:1100]
EXPECTED = VALUES[KEY]


@pytest.fixture(scope="module", params=LAYOUTS)
def array(request, tmp_path_factory):
    return h5fast.open(write_values(tmp_path_factory.mktemp("out") / "a.h5", request.param))["x"]


@pytest.mark.parametrize(
    "view",
    [
        lambda room: room[10:50, 10:110],
        lambda room: room[:80:2, :300:3],
        lambda room: room[39::-1, 99::-1],
        lambda room: room.T[:40, :100],
        lambda room: room.reshape(-1).view("u1")[1:16001].view("i4").reshape(40, 100),
    ],
    ids=["window", "strided", "reversed", "transposed", "unaligned"],
)
def test_a_view_is_filled_and_nothing_around_it(array, view):
    room, expected = np.full((2, 300, 300), -1, "i4")
    view(expected)[...] = EXPECTED
    out = view(room)
    with counting() as spent:
        assert array.read(KEY, out=out, threads=2) is out
    assert spent["jobs"] == 1
    assert_same(room, expected)


def read_only(out):
    out.flags.writeable = False
    return out


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (read_only(np.zeros((40, 100), "i4")), ValueError, "read-only"),
        (np.broadcast_to(np.int32(0), (40, 100)), ValueError, "read-only"),
        (np.zeros((40, 99), "i4"), ValueError, "shape"),
        (np.zeros((100, 40), "i4"), ValueError, "shape"),
        (np.zeros(4000, "i4"), ValueError, "shape"),
        (np.zeros((40, 100), "i8"), TypeError, "type"),
        (np.zeros((40, 100), "f4"), TypeError, "type"),
        (np.zeros((40, 100), ">i4"), TypeError, "type"),
        (np.zeros((40, 100), object), TypeError, "type"),
        (bytearray(16000), TypeError, "NumPy array"),
    ],
)
def test_an_unfit_output_is_refused_untouched(array, out, error, cause):
    with pytest.raises(error, match=cause):
        array.read(KEY, out=out)
    fit = np.zeros_like(EXPECTED)
    with pytest.raises(error, match=cause):
        array.read_many([KEY, KEY], out=[fit, out])
    assert not np.any(out) and not fit.any()
