"""Our own deflate decoder, on streams that zlib wrote in each of its ways."""

import zlib

import h5py
import numpy as np
import pytest
from oracle import counting

import h5fast
from h5fast import _core

SIZE = 150_000
KINDS = {
    "noisy signal": lambda rng: rng.normal(0, 2, SIZE).cumsum().astype(int),
    "long codes": lambda rng: rng.zipf(1.2, SIZE),
    "floats": lambda rng: rng.standard_normal(SIZE // 4, "f4").view("u1"),
    "noise, then runs": lambda rng: np.r_[rng.integers(99, size=SIZE - 50_000), [7] * 50_000],
    "coded, stored, coded": lambda rng: rng.integers(np.repeat([40, 256, 40], SIZE // 3)),
    "far repeats": lambda rng: np.tile(rng.integers(99, size=(SIZE // 50_000, 25_000)), 2).ravel(),
}


def write(path, stream):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (SIZE,), "u1", chunks=(SIZE,), compression="gzip")
        dataset.id.write_direct_chunk((0,), stream)


def read_and_count(path):
    before = _core.counters()["streams_in_lanes"]
    return h5fast.read(path, "x"), _core.counters()["streams_in_lanes"] - before


@pytest.fixture(autouse=True, params=[False, True], ids=["AVX2", "AVX-512"])
def is_wide(request):
    if not _core.use_tuned_kernels(True):
        pytest.skip("without AVX2, libdeflate decodes everything")
    if _core.use_wide_kernels(request.param) != request.param:
        pytest.skip("this CPU lacks AVX-512 with VBMI2")
    yield request.param
    _core.use_wide_kernels(True)


@pytest.fixture
def values():
    return KINDS["noisy signal"](np.random.default_rng(0)).astype("u1")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("level", [1, 4, 9])
@pytest.mark.parametrize(
    "strategy", [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE]
)
def test_it_decodes_what_zlib_wrote(tmp_path, kind, level, strategy):
    values = KINDS[kind](np.random.default_rng(level)).astype("u1")
    packer = zlib.compressobj(level, strategy=strategy)
    write(tmp_path / "a.h5", packer.compress(values) + packer.flush())
    found, in_lanes = read_and_count(tmp_path / "a.h5")
    assert np.array_equal(found, values)
    assert in_lanes == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory", [7, 8, 9], ids=["short blocks", "usual blocks", "long blocks"])
def test_long_blocks_are_parsed_in_wide_lanes(tmp_path, is_wide, kind, memory):
    values = KINDS[kind](np.random.default_rng(memory)).astype("u1")
    packer = zlib.compressobj(memLevel=memory)
    write(tmp_path / "a.h5", packer.compress(values) + packer.flush())
    with counting() as spent:
        assert np.array_equal(h5fast.read(tmp_path / "a.h5", "x"), values)
    assert (spent["streams_in_lanes"], spent["wide_rounds"] > 0) == (1, is_wide)


def test_a_stream_of_tiny_blocks_goes_to_libdeflate(tmp_path, values):
    packer = zlib.compressobj()
    pieces = [packer.compress(v) + packer.flush(zlib.Z_SYNC_FLUSH) for v in values.reshape(-1, 300)]
    write(tmp_path / "a.h5", b"".join(pieces) + packer.flush())
    found, in_lanes = read_and_count(tmp_path / "a.h5")
    assert np.array_equal(found, values)
    assert in_lanes == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: np.arange(SIZE // 4, dtype="i4"),
        lambda rng: np.arange(SIZE // 8) / 250,
        lambda rng: 10**18 + rng.integers(10**6, 10**7, SIZE // 8).cumsum(),
        lambda rng: rng.integers(np.repeat([256, 40], SIZE // 2)).astype("u1"),
    ],
    ids=["counter", "grid", "time stamps", "stored, then coded"],
)
def test_streams_on_which_lanes_do_not_pay_go_to_libdeflate(tmp_path, make):
    values = make(np.random.default_rng(0)).view("u1")
    write(tmp_path / "a.h5", zlib.compress(values))
    found, in_lanes = read_and_count(tmp_path / "a.h5")
    assert np.array_equal(found, values)
    assert in_lanes == 0


def test_a_table_of_noisy_records_is_decoded_in_lanes(tmp_path):
    rng, count = np.random.default_rng(0), SIZE // 32 + 1
    numbers = rng.normal(18, 2, count).round(3).astype("f4"), rng.poisson(0.3, count).astype("i4")
    table = np.rec.fromarrays([np.arange(count), *rng.uniform(0, 360, (2, count)), *numbers])
    write(tmp_path / "a.h5", zlib.compress(table.tobytes()[:SIZE], 4))
    found, in_lanes = read_and_count(tmp_path / "a.h5")
    assert found.tobytes() == table.tobytes()[:SIZE]
    assert in_lanes == 1


def test_bytes_after_the_stream_are_ignored(tmp_path, values):
    write(tmp_path / "a.h5", zlib.compress(values) + b"\xff" * 5000)
    found, in_lanes = read_and_count(tmp_path / "a.h5")
    assert np.array_equal(found, values)
    assert in_lanes == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda stream: stream[:-1],
        lambda stream: stream[: len(stream) // 2],
        lambda stream: stream[:-1] + bytes([stream[-1] ^ 1]),
        lambda stream: b"\x78\x9d" + stream[2:],
        lambda stream: b"\x78\xbb" + stream[2:],
    ],
    ids=["short checksum", "half", "wrong checksum", "wrong header", "dictionary"],
)
def test_damage_is_an_error_as_in_h5py(tmp_path, values, damage):
    write(tmp_path / "a.h5", damage(zlib.compress(values)))
    with h5py.File(tmp_path / "a.h5") as file, pytest.raises(OSError, match="filter"):
        file["x"][...]
    with pytest.raises(h5fast.CorruptDataError, match="deflate"):
        h5fast.read(tmp_path / "a.h5", "x")
