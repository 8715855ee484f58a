"""What tells a dataset from another whose files have the same sizes and first bytes.

Saved states hold these digests, so a change to any of them needs a new state version.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from h5fast._base.errors import raise_unless_from_file
from h5fast._base.pickles import picklable
from h5fast._base.pool import run_all
from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast._model.selection import Integers
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import common_folder, name_below

_FEWEST_PROBES, _MOST_PROBES = 2, 16
_DECODED_BYTES = 64 << 20  # By all the probes together, unless the fewest take more.
_PROBE_BYTES = 4096
_RANGES_PER_FILE = 3
_CONCURRENT_FILES = 32  # The threads mostly wait for storage.


@picklable
class Evidence(NamedTuple):
    # A digest of a few rows at each of some places; None where they cannot be read.
    probes: list[str | None]
    # Digests of the files' names, sorted and as given; none if the probes prove the order.
    names: list[str]

    def difference(self, other: Evidence) -> str | None:
        if self.names[:1] == other.names[:1] and self.names != other.names:
            return "the files have the same names, but come in another order"
        if len(self.probes) != len(other.probes) or any(
            ours and theirs and ours != theirs
            for ours, theirs in zip(self.probes, other.probes, strict=True)
        ):
            return "the files have the same sizes, but other values or another order"
        return None


def digest(parts: Iterable[Any]) -> str:
    hashed = hashlib.blake2b(digest_size=16)
    for part in parts:
        data = part.astype("<i8").tobytes() if isinstance(part, np.ndarray) else str(part).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()


def collect(
    fields: Sequence[Field],
    segments: Sequence[Integers],
    row_bytes: Sequence[int],
    chunk_bytes: int,
    names: Sequence[bytes],
) -> Evidence:
    """Probe files that are evenly spread, or each file at the same places if they are few."""
    most = min(max(_DECODED_BYTES // chunk_bytes, _FEWEST_PROBES), _MOST_PROBES)
    files = np.flatnonzero(reduce(np.add, map(np.diff, segments)))
    chosen = (
        files if len(files) <= most else files[np.arange(most) * (len(files) - 1) // (most - 1)]
    )
    places = most // max(len(chosen), 1)

    def probe(file: int, place: int) -> str | None:
        work, columns = Work(), []
        try:
            for field, bounds, size in zip(fields, segments, row_bytes, strict=True):
                low, high = bounds[file : file + 2].tolist()
                count = min(max(_PROBE_BYTES // size, 1), high - low)
                start = low + (high - low - count) * (2 * place + 1) // (2 * places)
                columns.append(np.empty((count, *field.shape[1:]), field.dtype))
                if count:
                    field.gather(work, np.array([start]), np.array([count]), columns[-1])
            work.run()
        except Exception as error:
            # A checkpoint must not be lost for a chunk that training may never ask for.
            raise_unless_from_file(error)
            return None
        return _hash(sorted(_hash(_contents(column)).encode() for column in columns))

    by_file = [tuple(probe(file, place) for place in range(places)) for file in chosen.tolist()]
    probes = [each for of_file in by_file for each in of_file]
    # Then copies may have any names, even each other's.
    if len(set(by_file)) == len(files) and all(probes):
        return Evidence(probes, [])
    return Evidence(probes, [_hash(sorted(names)), _hash(names)])


def digest_files(paths: Iterable[str]) -> str | None:
    """Return a digest of a few byte ranges of every file, or None if one cannot be read.

    `collect` must decode a chunk for each probe, so it cannot cover many files. It does cover
    `_FEWEST_PROBES` files, for which this returns None too.
    """

    def digest_file(path: str) -> None:
        identity, hashed = FileIdentity.of(path), hashlib.blake2b(digest_size=16)
        with identity.open_bytes() as file:
            for index in range(1, _RANGES_PER_FILE + 1):
                file.seek(max(identity.size * index // _RANGES_PER_FILE - _PROBE_BYTES, 0))
                hashed.update(file.read(_PROBE_BYTES))
        digests[path] = hashed.digest()

    try:
        digests = dict.fromkeys(paths, b"")
        if len(digests) <= _FEWEST_PROBES:
            return None
        run_all([partial(digest_file, path) for path in digests], _CONCURRENT_FILES)
    except OSError as error:
        raise_unless_from_file(error)
        return None
    return _hash(digests.values())


def joined(members: Sequence[Evidence]) -> Evidence:
    """The evidence of a dataset that combines others."""
    names = zip(*(member.names for member in members if member.names), strict=True)
    probes = [probe for member in members for probe in member.probes]
    return Evidence(probes, [_hash(map(str.encode, each)) for each in names])


def below_common_folder(paths: Sequence[str]) -> list[bytes]:
    folder = common_folder(paths) if paths else ""
    return [os.fsencode(name_below(folder, path)) for path in paths]


def _hash(pieces: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"\0".join(pieces), digest_size=8).hexdigest()


def _contents(value: Any) -> Iterator[bytes]:
    """Leaves out what another process or library version may give otherwise, such as padding."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = [value[name] for name in value.dtype.names]
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.ravel().tolist()
    elif isinstance(value, dict):
        value = list(value.values())

    if isinstance(value, np.ndarray):
        with np.errstate(all="ignore"):
            value = (value.astype(np.complex128) if value.dtype.char in "gG" else value).tobytes()
    elif isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
        value = f"{value}"

    if isinstance(value, list | tuple):
        for each in value:
            yield from _contents(each)
    elif isinstance(value, str):
        yield value.encode(errors="surrogatepass")
    else:
        yield value if isinstance(value, bytes) else b""
