"""The size of the buffer of shuffle="chunks"."""

import json
from itertools import islice

import h5py
import numpy as np
import pytest
import shards
from shards import flat, ids

import h5fast
from h5fast import Loader

MIB = 1 << 20


def create_unwritten_dataset(directory, chunk_count, chunk_bytes, chunk_rows=256):
    """No chunk is stored, and the tests read only indices."""
    with h5py.File(directory / "a.h5", "w") as file:
        chunks = chunk_rows, chunk_bytes // chunk_rows
        shape = chunk_count * chunk_rows, chunks[1]
        file.create_dataset("x", shape, "u1", chunks=chunks, compression="gzip")
    return h5fast.Dataset(directory / "a.h5", "x")


@pytest.mark.parametrize(
    ("chunk_count", "chunk_bytes", "min_chunk_count"),
    [
        (100, 50 << 10, 65),
        (10, MIB, 10),
        (200, MIB, 28),
        (200, 32 * MIB, 15),
        (10, 512 * MIB, 7),
        (100, 200 * MIB, 14),
    ],
)
def test_batches_mix_chunks_within_memory_limit(
    tmp_path, chunk_count, chunk_bytes, min_chunk_count
):
    loader = Loader(
        create_unwritten_dataset(tmp_path, chunk_count, chunk_bytes), 128, shuffle="chunks", seed=0
    )
    batches = list(loader.sampler)
    assert sorted(flat(batches)) == list(range(chunk_count * 256))
    assert np.mean([len({row // 256 for row in batch}) for batch in batches]) >= min_chunk_count
    assert loader.sampler._get_buffer_size()[0] * chunk_bytes // 256 <= 1024 * MIB


def test_split_chunks_are_read_correctly(tmp_path, monkeypatch):
    monkeypatch.setattr("h5fast.training._order.buffer_size._MAX_BYTES", 160 * 56)
    loader = Loader(shards.dataset(tmp_path, [250, 100, 3], chunk=100), 16, shuffle="chunks")
    assert loader.state_dict()["max_group_samples"] == 10
    assert sorted(flat(ids(loader))) == list(range(353))


@pytest.mark.parametrize(("buffer_bytes", "chunk_count"), [(1, 1), (4 * MIB, 4), (1 << 50, 40)])
def test_shuffle_buffer_bytes_sets_chunk_count(tmp_path, buffer_bytes, chunk_count):
    data = create_unwritten_dataset(tmp_path, 40, MIB)
    loader = Loader(data, 256, shuffle="chunks", shuffle_buffer_bytes=buffer_bytes)
    assert len({row // 256 for row in flat(islice(loader.sampler, chunk_count))}) == chunk_count
    loader.set_epoch(0)
    assert len({row // 256 for row in next(iter(loader.sampler))}) >= min(chunk_count, 35)


@pytest.mark.parametrize("resumed_bytes", [None, 5000])
def test_resumed_epoch_keeps_saved_buffer_size(tmp_path, resumed_bytes):
    data = shards.dataset(tmp_path, [400], chunk=10)

    def create_loader(buffer_bytes):
        return Loader(data, 20, shuffle="chunks", shuffle_buffer_bytes=buffer_bytes)

    loader, resumed, following = map(create_loader, (2000, resumed_bytes, resumed_bytes or 2000))
    running = iter(loader)
    ids(islice(running, 7))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    following.set_epoch(1)
    assert [ids(resumed), ids(resumed)] == [ids(running), ids(following)]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "shuffle_buffer_bytes": 1},
        {"shuffle": "chunks", "shuffle_buffer_bytes": 0},
    ],
)
def test_invalid_shuffle_buffer_bytes_raises(tmp_path, options):
    with pytest.raises(ValueError, match="shuffle_buffer_bytes"):
        Loader(shards.dataset(tmp_path, [4]), 2, **options)


def test_sampler_warns_if_buffer_exceeds_cache(tmp_path):
    sampler_type = pytest.importorskip("h5fast.torch").Sampler
    with pytest.warns(UserWarning, match="buffer of 512 MiB exceeds the cache"):
        sampler_type(create_unwritten_dataset(tmp_path, 200, 32 * MIB), 8, shuffle="chunks")
