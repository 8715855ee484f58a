"""`explain`: how a dataset is stored, who reads it, and what a read costs."""

import dataclasses
import math
import os
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from h5fast._base import text
from h5fast._catalog.lookup import full_name, stores_of
from h5fast._hdf5.files import reopened
from h5fast._hdf5.filters import filter_name
from h5fast._model.description import Description, Filter, Shape
from h5fast._model.grid import chunks_for, sample_chunks
from h5fast._model.selection import Axis, select
from h5fast._storage import expand
from h5fast._storage.paths import Paths
from h5fast._storage.urls import StorageOptions, shown
from h5fast._stores import Store
from h5fast._stores.virtual import VirtualStore
from h5fast._stores.vlen_sizes import Sizes, pointers_in, sizes_of, stored_item_size
from h5fast.tools._checksums import DEFLATE
from h5fast.tools._cost import chunks_and_elements, chunks_touched
from h5fast.tools._pytables import needs_its_chunks

# A repack is proposed where it would cut the bytes decoded by this factor.
_WORTH_A_REPACK = 4
# Rough costs, in bytes decoded: of starting a chunk, and of one byte of gzip, which `repack`
# writes, against one of the other native filters.
_CHUNK_EFFORT = 4096
_GZIP_EFFORT = 4
# Within this factor, two reads take the same time.
_ALIKE = 1.1

_SELECTION, _SAMPLE, _WHOLE, _COLUMN = "the selection", "one sample", "a whole read", "one column"
OTHERS_TOO = "A repack also rechunks the file's other datasets."


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one read with an empty cache, if every chunk was written."""

    chunks: int
    decoded_bytes: int
    delivered_bytes: int
    amplification: float | None  # bytes decoded for each byte delivered

    def __str__(self) -> str:
        chunks = f" in {text.counted(self.chunks, 'chunk')}" if self.chunks else ""
        return (
            f"{text.times(self.amplification)}: decodes {text.size(self.decoded_bytes)}{chunks} "
            f"to deliver {text.size(self.delivered_bytes)}"
        )


@dataclasses.dataclass(frozen=True)
class Effect:
    """What the proposed repack does to one kind of read."""

    read: str
    before: Cost
    after: Cost
    slower: bool

    def __str__(self) -> str:
        before, after = (
            f"{text.size(cost.decoded_bytes)} in {text.counted(cost.chunks, 'chunk')}"
            for cost in (self.before, self.after)
        )
        return f"from {before} to {after}"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a report. Of joined files, the layout is the first one's.

    Of a virtual dataset, `filters` are the first source's and `stored_bytes` covers all sources.
    """

    path: str
    files: int
    name: str
    shape: Shape | None
    dtype: str
    layout: str
    chunks: Shape | None
    filters: tuple[str, ...]
    nbytes: int
    stored_bytes: int
    compression_ratio: float | None
    native: bool
    reason: str | None  # why h5py reads it
    sample: Cost | None  # of one position on axis 0
    selection: Cost | None
    better_chunks: Shape | str | None  # a value for `repack`'s `chunks`, where reads are wasteful
    command: str | None  # the same, for a shell
    effects: tuple[Effect, ...] = ()  # of that repack
    # How `nbytes` and the other sizes count variable-length values: "sampled" or "unreadable".
    lengths: str | None = None

    def __repr__(self) -> str:
        more = f" and {self.files - 1:,} more" if self.files > 1 else ""
        layout = f"chunks of {text.sides(self.chunks)}" if self.chunks else self.layout
        ratio = f", ratio {text.times(self.compression_ratio)}" if self.compression_ratio else ""
        stored = "from sources stored" if self.layout == "virtual" else "stored"
        size = f"{text.size(self.nbytes)}, {stored} in {text.size(self.stored_bytes)}{ratio}"
        if self.lengths == "sampled":
            size = f"about {size}, judging by a sample of its variable-length values"
        elif self.lengths:
            size = "unknown, because its variable-length values cannot be read"
        rows = [
            ("shape", f"{text.sides(self.shape)}, {self.dtype}"),
            ("layout", layout),
            ("filters", ", ".join(self.filters) or "none"),
            ("size", size),
            ("read by", "h5fast's native threads" if self.native else f"h5py: {self.reason}"),
            ("one sample", self.sample),
            ("selection", self.selection),
            ("to mend", self.command),
        ]
        body = text.table([("", label, str(value)) for label, value in rows if value])
        if self.effects:
            changes = [
                ("", "", each.read, str(each), "slower" * each.slower) for each in self.effects
            ]
            body += ["  What that changes:", *text.table(changes), f"  {OTHERS_TOO}"]
        return text.lines([f"{self.name} in {self.path}{more}", *body])


def explain(
    path: Paths, name: str, sel: Any = ..., *, storage_options: StorageOptions = None
) -> Explanation:
    """Say whether `read(path, name, sel)` is native and what it costs, without reading it.

    The advice never slows `sel`. With the default, `...`, it is advice for reading samples.
    """
    if sel is None:
        raise TypeError("indexing with None (or np.newaxis) is not supported")
    paths, name = expand(path, storage_options), full_name(name)
    return explain_store(stores_of(paths, [name], None)[name], path, paths, name, sel)


def explain_store(store: Store, given: Paths, paths: list[str], name: str, sel: Any) -> Explanation:
    """`paths` are the files that `given` names. A `sel` of None leaves the selection out."""
    description, shape, reason = store.description, store.shape, store.reason()
    count, sizes = 0 if shape is None else math.prod(shape), sizes_of(store)
    nbytes = round(count * sizes.delivered)
    datasets = list(_describe_stored_datasets(store))
    stored = sum(map(_part_bytes, datasets)) + round(count * sizes.in_heap)
    # A virtual dataset can map a fraction of a source, so the ratio is that of the sources.
    decoded = sum(dataset.nbytes for dataset in datasets)
    is_virtual = description.layout.kind == "virtual"
    filters = (datasets[0] if is_virtual and datasets else description).layout.filters
    reads = _reads(store, sizes, sel) if shape and count else {}
    better, effects = _advice(store, reads, filters) if reads else (None, ())
    if better and description.dtype.names and _is_indexed_table(description):
        better, effects = None, ()
    costs = {label: read.cost for label, read in reads.items()}
    lengths = "sampled" if sizes.is_known else "unreadable"
    return Explanation(
        str(paths[0]),
        len(paths),
        name,
        shape,
        str(store.dtype),
        description.layout.kind,
        description.layout.chunks,
        tuple(filter_name(number) for number, _ in filters),
        nbytes,
        stored,
        decoded / stored if stored and not store.dtype.hasobject else None,
        reason is None,
        reason,
        costs.get(_SAMPLE),
        None if sel is None else costs.get(_SELECTION, costs.get(_WHOLE)),
        better,
        _command(given, paths, better) if better else None,
        effects,
        lengths if count and pointers_in(store.dtype) else None,
    )


def _describe_stored_datasets(store: Store) -> Iterator[Description]:
    """Yield the parts of `store`, with each virtual one replaced by its sources."""
    for part in store.parts():
        if part.layout.kind != "virtual":
            yield part
            continue
        virtual = store if isinstance(store, VirtualStore) else VirtualStore(part)
        yield from virtual.describe_sources()


def _is_indexed_table(description: Description) -> bool:
    with reopened(description) as dataset:
        return needs_its_chunks(dataset.file, dataset.name)


class _CostedRead(NamedTuple):
    axes: list[Axis]
    heap_bytes: int  # which it fetches whatever the chunks are
    cost: Cost


def _reads(store: Store, sizes: Sizes, sel: Any) -> dict[str, _CostedRead]:
    """The selection, if one is given, and the usual kinds of read."""
    assert store.shape
    keys = {} if sel is None or sel is ... else {_SELECTION: sel}
    keys |= {_SAMPLE: 0, _WHOLE: ...}
    if len(store.shape) > 1:
        keys[_COLUMN] = (slice(None), *[0] * (len(store.shape) - 1))
    reads = {}
    for label, key in keys.items():
        wanted = select(key, store.shape, store.dtype)
        each = sizes_of(store, wanted.members) if wanted.members else sizes
        count = math.prod(wanted.shape)
        heap, delivered = round(count * each.in_heap), round(count * each.delivered)
        cost = _cost(store, *chunks_and_elements(store, wanted.axes), heap, delivered)
        reads[label] = _CostedRead(wanted.axes, heap, cost)
    return reads


def _cost(store: Store, chunks: int, elements: int, heap_bytes: int, delivered: int) -> Cost:
    decoded = elements * stored_item_size(store.dtype) + heap_bytes
    return Cost(chunks, decoded, delivered, decoded / delivered if delivered else None)


def _advice(
    store: Store, reads: dict[str, _CostedRead], filters: tuple[Filter, ...]
) -> tuple[Shape | str | None, tuple[Effect, ...]]:
    """Chunks that mend the selection; or else samples, if the selection does not pay for that."""
    assert store.shape
    item_size = store.dtype.itemsize
    by_sample = _effects(store, reads, filters, sample_chunks(store.shape, item_size))
    if asked := reads.get(_SELECTION):
        if _is_mended(by_sample[0]):
            return "sample", by_sample
        sides = chunks_for(list(map(_run_length, asked.axes)), store.shape, item_size)
        if _is_mended((effects := _effects(store, reads, filters, sides))[0]):
            return sides, effects
        if by_sample[0].slower:
            return None, ()
    is_worth_it = any(_is_mended(effect) for effect in by_sample if effect.read == _SAMPLE)
    return ("sample", by_sample) if is_worth_it else (None, ())


def _run_length(axis: Axis) -> int:
    return len(axis) if isinstance(axis, range) and abs(axis.step) == 1 else 1


def _effects(
    store: Store, reads: dict[str, _CostedRead], filters: tuple[Filter, ...], sides: Shape
) -> tuple[Effect, ...]:
    is_native = not store.description.layout.reason
    gains_gzip = bool(filters) and DEFLATE not in dict(filters) and is_native
    effects = []
    for label, (axes, heap_bytes, before) in reads.items():
        chunks = chunks_touched(axes, sides)
        after = _cost(store, chunks, chunks * math.prod(sides), heap_bytes, before.delivered_bytes)
        effort = after.decoded_bytes * (_GZIP_EFFORT if gains_gzip else 1) + chunks * _CHUNK_EFFORT
        is_slower = effort > _ALIKE * (before.decoded_bytes + before.chunks * _CHUNK_EFFORT)
        effects.append(Effect(label, before, after, is_slower))
    return tuple(effects)


def _is_mended(effect: Effect) -> bool:
    is_cut = 0 < effect.after.decoded_bytes * _WORTH_A_REPACK <= effect.before.decoded_bytes
    return is_cut and not effect.slower


def _command(given: Paths, paths: list[str], chunks: Shape | str) -> str:
    is_one = isinstance(given, str | bytes | os.PathLike)
    sources = [shown(os.fsdecode(given))] if is_one else paths  # type: ignore[arg-type]
    stem, extension = os.path.splitext(os.path.basename(paths[0]))
    target = f"{stem}.repacked{extension}" if len(paths) == 1 else f"joined{extension}"
    files = [f"./{file}" if file.startswith("-") else file for file in (*sources, target)]
    wanted = chunks if isinstance(chunks, str) else ",".join(map(str, chunks))
    return shlex.join(["h5fast", "repack", *files, "--chunks", wanted])


def _part_bytes(description: Description) -> int:
    if description.layout.reason is None and description.layout.kind == "contiguous":
        size = description.layout.stored_size(description.dtype)
        return size * math.prod(description.shape or ()) if description.offset >= 0 else 0
    if description.layout.reason is None and description.chunk_table is not None:
        return int(description.chunk_table["size"].sum(dtype=np.int64))
    with reopened(description) as dataset:
        return dataset.id.get_storage_size()
