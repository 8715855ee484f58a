"""Write the fuzzers' first inputs: the stored chunks of the edge-case files.

python fuzz/seeds.py FOLDER
"""

import hashlib
import itertools
import random
import struct
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import edge_cases

FILTERS_OF = {"lzf": {32000}, "framing": {32004, 32008}, "blosc": {32001, 32026}}
ALL_FILTERS = {1, 2, 3, 32015}.union(*FILTERS_OF.values())
MOST_STORED_BYTES = 32 * 2**10
MOST_DECODED_BYTES = 2 * 2**20


def inputs_of(dataset: h5py.Dataset) -> Iterator[tuple[list[int], bytes]]:
    """Filter ids, and a chunk in the form that stored_chunk.h describes."""
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(i) for i in range(properties.get_nfilters())]
    if not filters or any(number not in ALL_FILTERS for number, *_ in filters):
        return
    size = dataset.id.get_type().get_size()
    for side in dataset.chunks:
        size *= side
    described = b"".join(
        struct.pack(f">HB{len(values)}I", number, len(values), *values)
        for number, _, values, _ in filters
    )
    chunks = []
    dataset.id.chunk_iter(chunks.append)
    stored = Path(dataset.file.filename).read_bytes()
    for chunk in chunks[:2]:
        if chunk.size <= MOST_STORED_BYTES and size < MOST_DECODED_BYTES:
            head = size.to_bytes(3) + bytes([chunk.filter_mask % 256, len(filters)]) + described
            yield (
                [number for number, *_ in filters],
                head + stored[chunk.byte_offset :][: chunk.size],
            )


def write_large_chunks(path: Path) -> None:
    """Chunks that store small, but are large enough to be shared between threads."""
    values = np.arange(300 * 1000, dtype="i4").reshape(300, 1000) // 5000
    with h5py.File(path, "w") as file:
        for name, options in {
            "lz4": hdf5plugin.LZ4(nbytes=2**18),
            "bitshuffle": hdf5plugin.Bitshuffle(nelems=2**14),
            "blosc": hdf5plugin.Blosc(),
            "blosc2": hdf5plugin.Blosc2(),
        }.items():
            file.create_dataset(name, data=values, chunks=values.shape, **options)


def deflate_streams() -> Iterator[bytes]:
    """Raw streams with every kind of block, and with codes both short and long."""
    rng = np.random.default_rng(0)
    strategies = zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE
    for size, strategy, memory in itertools.product((300, 3000, 12000), strategies, (2, 8)):
        for values in (
            rng.geometric(0.4, size),
            rng.zipf(1.5, size),
            rng.normal(0, 2, size).cumsum().astype(int),
            rng.integers(256, size=size),
            rng.integers(9, size=size).repeat(rng.geometric(0.1, size)),
        ):
            packer = zlib.compressobj(6, zlib.DEFLATED, -15, memory, strategy)
            yield packer.compress(values.astype("u1").tobytes()) + packer.flush()


def heap_inputs(path: Path) -> Iterator[bytes]:
    """Small files that HDF5 wrote, in the form that heap.cpp describes."""
    rng, rows = np.random.default_rng(0), 12
    for base, address, size, longest in itertools.product((0, 1), range(3), range(3), (9, 700)):
        properties = h5py.h5p.create(h5py.h5p.FILE_CREATE)
        properties.set_userblock(512 * base)
        properties.set_sizes(2 << address, 2 << size)
        with h5py.File(h5py.h5f.create(bytes(path), fcpl=properties)) as file:
            dataset = file.create_dataset("x", (rows,), h5py.vlen_dtype("u2"))
            for row in range(rows - 1):
                dataset[row] = np.arange(rng.integers(longest) if row != 5 else 3 * longest)
            offset, length = dataset.id.get_offset(), dataset.id.get_storage_size()
        stored = path.read_bytes()
        data = stored[offset : offset + length] + stored[length:]
        for are_characters, largest, runs in ((0, 11, (0, rows, 3, 2)), (1, 6, (0, rows, 0, 0))):
            yield (
                bytes([base, address, size, 1, are_characters, rows - 1, 9, largest, *runs]) + data
            )
        yield bytes([base, address, size, 1, 0, rows - 1, 0, 0, 5, 1, 0, 0]) + data


def main(folder: Path) -> None:
    def save(target: str, seed: bytes) -> None:
        (folder / target).mkdir(parents=True, exist_ok=True)
        (folder / target / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def save_chunks(_: str, dataset: object) -> None:
        if isinstance(dataset, h5py.Dataset):
            for numbers, seed in inputs_of(dataset):
                save("pipeline", seed)
                for target, wanted in FILTERS_OF.items():
                    if len(numbers) == 1 and numbers[0] in wanted:
                        save(target, seed)

    with tempfile.TemporaryDirectory() as files:
        edge_cases.main(Path(files))
        write_large_chunks(Path(files, "large.h5"))
        for seed in heap_inputs(Path(files, "heap")):
            save("heap", seed)
        for path in Path(files).glob("*.h5"):
            with h5py.File(path, "r") as file:
                file.visititems(save_chunks)
    for stream in deflate_streams():
        save("deflate", b"\0" + stream)
        save("deflate", b"\1" + stream[:500])
    # This target reads its input as a row of choices, so any bytes are sound.
    for number in range(200):
        save("selection", random.Random(number).randbytes(400))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
