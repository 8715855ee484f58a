"""Our own deflate encoder, which writes level 1 for large chunks. zlib and h5py are the oracles."""

import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, write

import h5fast
from h5fast import _core

SMALLEST, WINDOW, BLOCK = 2**15, 2**15, 2**16 - 1


def encoded(data):
    """The stream, once zlib has accepted all of it."""
    (stream,) = _core.encode(np.frombuffer(data, "u1")[None], [(1, (1,))], 1)
    decoder = zlib.decompressobj()
    assert decoder.decompress(stream) == data
    assert decoder.eof
    assert not decoder.unused_data
    return stream


def noise(size, values=256):
    return np.random.default_rng(size).integers(values, size=size, dtype="u1").tobytes()


def repeated(piece, size):
    return (piece * (size // len(piece) + 1))[:size]


KINDS = {
    "noise": noise,
    "few values": lambda size: noise(size, 3),
    "no matches": lambda size: noise(size, 200),
    "constant": lambda size: b"\7" * size,
    "counter": lambda size: repeated(bytes(range(256)), size),
    "repeated noise": lambda size: repeated(noise(20_000), size),
    "planes": lambda size: (bytes(size // 3) + noise(size // 3) + noise(size, 9))[:size],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_length_of_the_last_block(kind):
    for size in (SMALLEST, *range(BLOCK - 5, BLOCK + 14), BLOCK + 258, BLOCK + 259, 2 * BLOCK):
        encoded(KINDS[kind](size))


@pytest.mark.parametrize("kind", KINDS)
def test_it_packs_about_as_well_as_zlib(kind):
    data = KINDS[kind](2**20)
    assert len(encoded(data)) < 1.05 * len(zlib.compress(data, 1))


def test_noise_is_stored_in_full_blocks():
    # This also shows which encoder ran, since libdeflate cuts its blocks elsewhere.
    data = noise(3 * BLOCK)
    blocks = [data[at : at + BLOCK] for at in range(0, len(data), BLOCK)]
    stored = (bytes([block is blocks[-1], 255, 255, 0, 0]) + block for block in blocks)
    assert encoded(data)[2:-4] == b"".join(stored)


@pytest.mark.parametrize("distance", [WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW])
def test_matches_reach_the_end_of_the_window_and_no_further(distance):
    stream = encoded(repeated(noise(distance, 64), 8 * distance))
    assert (len(stream) < 2 * distance) == (distance <= WINDOW)


def test_counts_that_would_make_the_code_too_deep():
    rare = [bytes([200 + k]) * round(1.7**k) for k in range(12)]
    data = np.frombuffer(b"".join(rare) + noise(60_000, 64), "u1")
    encoded(np.random.default_rng(0).permutation(data).tobytes())


@settings(max_examples=100, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 40_000), st.integers(1, 256), st.integers(0, 40_000)), min_size=1
    )
)
def test_any_mixture_of_noise_and_repeats(pieces):
    data = b""
    for size, values, distance in pieces:
        is_repeat = 0 < distance <= len(data)
        data += repeated(data[-distance:], size) if is_repeat else noise(size, values)
    encoded(repeated(data, max(len(data), SMALLEST)))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8"])
def test_h5py_reads_a_repacked_field(tmp_path, dtype):
    values = np.random.default_rng(0).normal(280, 15, (3, 200, 300)).astype(dtype)
    h5fast.repack(write(tmp_path / "a.h5", values), tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5") as file:
        assert file["x"].compression_opts == 1
        assert_same(file["x"][...], values)
