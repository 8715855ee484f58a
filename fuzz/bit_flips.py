"""Flip single bits in stored chunks, under every filter, and compare h5fast with h5py.

python fuzz/bit_flips.py [--count 10000] [--seed 0]
"""

import argparse
import collections
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

import h5fast

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from edge_cases import DEFLATE, FLETCHER32, LZ4, LZF, SHUFFLE, ZSTD, create, plist, plugin, ramp

CHECKSUMMED = {
    "deflate": [DEFLATE],
    "deflate of noise": [DEFLATE],  # which goes to our own decoder
    "deflate of long noise": [DEFLATE],  # and to its wide lanes
    "shuffle, deflate": [SHUFFLE, DEFLATE],
    "fletcher32": [FLETCHER32],
    "lzf, fletcher32": [LZF, FLETCHER32],
    "fletcher32, shuffle, deflate": [FLETCHER32, SHUFFLE, DEFLATE],
    "zstd, fletcher32": [ZSTD, FLETCHER32],
}
PIPELINES = CHECKSUMMED | {
    "none": [],
    "shuffle": [SHUFFLE],
    "lzf": [LZF],
    "shuffle, lzf": [SHUFFLE, LZF],
    "lz4": [LZ4],
    "lz4 blocks": [plugin(hdf5plugin.LZ4(nbytes=1024))],
    "zstd": [ZSTD],
    **{
        f"bitshuffle {codec}": [plugin(hdf5plugin.Bitshuffle(cname=codec))]
        for codec in ("none", "lz4", "zstd")
    },
    **{
        f"{kind.__name__.lower()} {codec}": [plugin(kind(codec))]
        for kind in (hdf5plugin.Blosc, hdf5plugin.Blosc2)
        for codec in ("blosclz", "lz4", "zlib", "zstd")
    },
}
CHUNK, LONG_CHUNK = (1, 20, 51), (1, 300, 51)
PATIENCE_SECONDS = 30

REFUSED, AS_H5PY = "CorruptDataError", "as h5py"
OLD_PLUGIN = "the values written, where an old hdf5plugin fails"
ALLOWED = (REFUSED, AS_H5PY, OLD_PLUGIN)

Case = tuple[str, int]  # dataset, row
Outcome = bytes | str  # the values, or what happened instead


def write_cases(path: Path, count: int, seed: int) -> tuple[dict[Case, int], dict[str, bytes]]:
    """Each row is the same chunk with another bit flipped. Returns the bits and the true values."""
    rng = np.random.default_rng(seed)
    smooth = ramp(rng, CHUNK)
    noisy, long = (rng.integers(-9999, 9999, shape, "i4") for shape in (CHUNK, LONG_CHUNK))
    bits, written = {}, {}
    with h5py.File(path, "w") as file:
        for number, (name, filters) in enumerate(PIPELINES.items()):
            rows = len(range(number, count, len(PIPELINES)))
            values = long if "long" in name else noisy if "noise" in name else smooth
            written[name] = values.tobytes()
            chunk = values.shape
            dataset = create(file, name, (rows, *chunk[1:]), values.dtype, plist(chunk, filters))
            dataset[:1] = values
            dataset.flush()
            mask, sound = dataset.id.read_direct_chunk((0, 0, 0))
            assert mask == 0, f"{name} was skipped"
            # Headers are where a bit does most harm, so a quarter of the flips fall at the front.
            for row in range(rows):
                bit = int(rng.integers(8 * (len(sound) if row % 4 else min(len(sound), 32))))
                stored = bytearray(sound)
                stored[bit // 8] ^= 1 << bit % 8
                dataset.id.write_direct_chunk((row, 0, 0), stored)
                bits[name, row] = bit
    return bits, written


def serve(opener: Callable[[Path], Any], path: Path, cases: Sequence[Case], to: Connection) -> None:
    file = opener(path)
    for name, row in cases:
        try:
            to.send(file[name][row].tobytes())
        except Exception as error:
            to.send(type(error).__name__)


def outcomes(opener: Callable[[Path], Any], path: Path, cases: Sequence[Case]) -> list[Outcome]:
    """Reads in another process, which is replaced if it crashes or hangs."""
    context = multiprocessing.get_context("fork")
    found: list[Outcome] = []
    while len(found) < len(cases):
        answers, to = context.Pipe(duplex=False)
        reader = context.Process(target=serve, args=(opener, path, cases[len(found) :], to))
        reader.start()
        to.close()
        try:
            while len(found) < len(cases) and answers.poll(PATIENCE_SECONDS):
                found.append(answers.recv())
            if len(found) < len(cases):
                found.append("a hang")
        except EOFError:
            found.append("a crash")
        reader.kill()
        reader.join()
    return found


def verdicts(path: Path, cases: list[Case], written: dict[str, bytes]) -> dict[Case, str]:
    ours = dict(zip(cases, outcomes(h5fast.open, path, cases), strict=True))
    found = {case: outcome for case, outcome in ours.items() if isinstance(outcome, str)}
    read = [case for case in cases if case not in found]
    for case, theirs in zip(read, outcomes(h5py.File, path, read), strict=True):
        if theirs != ours[case]:  # an earlier chunk may have harmed that process
            (theirs,) = outcomes(h5py.File, path, [case])
        if ours[case] != written[case[0]] and case[0] in CHECKSUMMED:
            found[case] = "wrong values despite a checksum"
        elif ours[case] == theirs:
            found[case] = AS_H5PY
        elif ours[case] == written[case[0]]:
            # Older C-Blosc2 refuses harmless sizes and versions in a header, which newer accepts.
            is_stricter = "blosc2" in case[0] and int(hdf5plugin.version.split(".")[0]) < 7
            found[case] = OLD_PLUGIN if is_stricter else "the values written, where h5py fails"
        else:
            found[case] = f"wrong values; h5py: {theirs if isinstance(theirs, str) else 'others'}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "flipped.h5")
        bits, written = write_cases(path, options.count, options.seed)
        found = verdicts(path, list(bits), written)
    for name in PIPELINES:
        tally = collections.Counter(found[case] for case in bits if case[0] == name)
        print(f"{name:30}", dict(sorted(tally.items())))
    print(f"{len(found)} flips:", dict(sorted(collections.Counter(found.values()).items())))
    failures = [
        f"{case[0]}, byte {bit // 8}, bit {bit % 8}: {found[case]}"
        for case, bit in bits.items()
        if found[case] not in ALLOWED
    ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
