"""The store for a virtual dataset: each block of a selection is read from its source."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._engine.work import Work
from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.files import opened
from h5fast._hdf5.virtual import VirtualMap, VirtualMapping, VirtualSources
from h5fast._hdf5.virtual_blocks import comb, may_meet
from h5fast._hdf5.virtual_sources import SourceTrace
from h5fast._model.description import Description
from h5fast._model.selection import (
    Axis,
    Integers,
    by_position,
    overlap,
    placed,
    positions_and_places,
)
from h5fast._storage.paths import real
from h5fast._stores.base import Element, Piece, Store
from h5fast._stores.lazy import direct_store
from h5fast._stores.revalidate import revalidate_description
from h5fast._stores.through_h5py import H5pyStore


class VirtualStore(Store):
    """A read opens only the sources that it meets. Questions about the whole open them all."""

    _successor: VirtualStore | None = None

    # `_stores` is keyed by the source indices of one `_map`, so racing threads must get the same
    # objects. `cached_property` alone would keep the last result.
    @cached_property
    def _map(self) -> VirtualMap:
        return vars(self).setdefault("_map", VirtualMap(self.description))

    @cached_property
    def _stores(self) -> dict[int, Store]:
        return vars(self).setdefault("_stores", {})

    def resolved(self) -> VirtualSources:
        return self._map.whole

    def sources(self) -> list[Store]:
        """Empty if h5py reads any of it."""
        resolved = self.resolved()
        return [] if resolved.reason else list(map(self._store_of, range(len(resolved.sources))))

    def _store_of(self, source: int) -> Store:
        known = self._stores.get(source)
        return known or self._stores.setdefault(source, direct_store(self._map.sources[source]))

    def _met(
        self, wanted: list[_Wanted]
    ) -> tuple[dict[int, tuple[VirtualMapping, list[_Overlap]]], str | None]:
        """By index, each mapping that a selection meets and its overlaps; and why h5py reads it."""
        met = {}
        for number in may_meet(self._map.combs, np.array([each.comb for each in wanted])).tolist():
            overlaps = list(map(_Wanted.within, wanted, self._map.target(number) or ()))
            if all(len(each.places) for each in overlaps):
                met[number] = overlaps
        mappings, reason = self._map.resolve(list(met))
        return dict(zip(met, zip(mappings, met.values(), strict=True), strict=True)), reason

    def _origins(self, axes: Sequence[Axis]) -> Iterator[tuple[VirtualMapping, list[Axis]]]:
        """The mappings that a selection meets, and the positions that it wants of their sources."""
        for mapping, overlaps in self._met(list(map(_Wanted, axes)))[0].values():
            offsets = (each.offsets for each in _long(overlaps, mapping))
            yield mapping, [_at(at, next(offsets)) if len(at) > 1 else at for at in mapping.origin]

    def pieces(self, axes: Sequence[Axis]) -> Iterator[Piece]:
        if self.resolved().reason or not self.resolved().sources:
            yield from super().pieces(axes)
            return
        for mapping, inside in self._origins(axes):
            if isinstance(mapping.source, int):
                yield Piece(self.resolved().sources[mapping.source], inside)

    def _trace_mappings(self, mappings: dict[int, VirtualMapping]) -> SourceTrace:
        """`_map` has opened the direct sources, so only nested and unresolved ones are traced."""
        missing, indirect = [], []
        for index, (_, source, _, reason) in mappings.items():
            if isinstance(source, str):
                missing.append(source)
            elif reason and (source is None or self._map.sources[source].layout.kind == "virtual"):
                indirect.append(index)
        trace = self.trace_sources(indirect) if indirect else SourceTrace([], [], [])
        return trace._replace(missing=list(dict.fromkeys(missing + trace.missing)))

    def _trace_all_mappings(self) -> SourceTrace:
        return self._trace_mappings(dict(enumerate(self.resolved().mappings)))

    def list_missing_sources(self) -> list[str]:
        """At any depth. Raise `OSError` on a cycle."""
        return self._trace_all_mappings().missing

    def describe_sources(self) -> list[Description]:
        """The non-virtual datasets that hold the values, at any depth."""
        sources = [source for source in self.resolved().sources if source.layout.kind != "virtual"]
        for identity, name in self._trace_all_mappings().datasets:
            with opened(identity.path, identity) as file:
                sources.append(describe_in(file, identity, name))
        # A dataset can be reached through several mappings, and its name has several spellings.
        unique = {(real(each.file.path), each.name.lstrip("/")): each for each in sources}
        return list(unique.values())

    def version(self) -> object:
        sources = self.sources() or list(map(direct_store, self.describe_sources()))
        trace = self._trace_all_mappings()
        nested_files = [file.read_version() for file in trace.files]
        return super().version(), [each.version() for each in sources], trace.missing, *nested_files

    def narrowed(
        self, axes: Sequence[Axis], narrow: Callable[[Store, Sequence[Axis]], Store]
    ) -> VirtualStore:
        """A store for this selection alone, with the sources that it needs, each narrowed too."""
        if self.resolved().reason:
            return self
        mappings: list[VirtualMapping] = []
        stores: list[Store] = []
        for mapping, inside in self._origins(axes):
            if isinstance(mapping.source, int):
                stores.append(narrow(self._store_of(mapping.source), inside))
                mapping = mapping._replace(source=len(stores) - 1)
            mappings.append(mapping)
        store = VirtualStore(self.description)
        store._settle(self.resolved()._replace(sources=[], missing=[], mappings=mappings), stores)
        return store

    def _settle(self, known: VirtualSources, stores: list[Store]) -> None:
        known = known._replace(sources=[store.description for store in stores])
        self._map, self._stores = VirtualMap(self.description, known), dict(enumerate(stores))

    def plan(self, work: Work, axes: Sequence[Axis], out: NDArray[Any], element: Element) -> None:
        if not self.description.writable and self.description.file.has_new_ctime():
            # The mappings may have been rewritten, so they are read again.
            if self._successor is None or self._successor.description.file.has_new_ctime():
                # A source that has been removed must not become fill values.
                for known in self._map.sources if "_map" in vars(self) else ():
                    if not known.writable:
                        known.check()
                self._successor = VirtualStore(revalidate_description(self.description))
            return self._successor.plan(work, axes, out, element)
        if "_map" in vars(self) or self.description.link_files:  # making it checks the others
            self.check()
        wanted = list(map(_Wanted, axes))
        met, reason = self._met(wanted)
        found = [(m.source, m, spans) for m, spans in met.values() if isinstance(m.source, int)]
        if reason or len(found) < len(met):
            self.check_sources(work, self._trace_mappings({i: m for i, (m, _) in met.items()}))
        covered = sum(math.prod(len(each.places) for each in overlaps) for *_, overlaps in found)
        has_gaps = covered < math.prod(each.count for each in wanted)
        if reason or (has_gaps and self._map.fill is None):
            sources = (self._map.sources[source] for source, *_ in found)
            for file in {source.file for source in sources if not source.writable}:
                work.then(file.confirm)
            return work.defer(lambda: H5pyStore(self.description).read_into(axes, out, element))
        for source, mapping, overlaps in found:
            _plan_block(work, self._store_of(source), mapping, overlaps, out, element)
        if has_gaps:
            value = np.frombuffer(self._map.fill or bytes(self.dtype.itemsize), self.dtype)
            for step in element.path:
                value = value[step] if isinstance(step, str) else value[:, step]
            # In a joined array, the other places of `out` belong to other parts.
            out[
                np.ix_(*(each.all_places() for each in wanted))
                if any(each.is_placed for each in wanted)
                else ...
            ] = value[0]
        return None

    def reason(self) -> str | None:
        reasons = (store.reason() for store in self.sources())
        return self.resolved().reason or next(filter(None, reasons), None)

    def close(self) -> None:
        for store in list(self._stores.values()):
            store.close()
        if self._successor:
            self._successor.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release resolved all sources at once.
        known, stores, *_ = state.pop("_found", (None, []))
        state.pop("_combs", None)
        super().__setstate__(state)
        if known and not known.reason:
            self._settle(known, stores)


class _Overlap(NamedTuple):
    """What a selection wants of a block, on one axis."""

    offsets: range | Integers  # among the block's positions
    places: range | Integers  # in the output


class _Wanted:
    """One axis of a selection."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._by_period: dict[int, tuple[Integers, Integers]] = {}
        self.is_placed = not isinstance(axis, range) and axis.ndim == 2
        if isinstance(axis, range):
            self.count, self.comb = len(axis), comb(axis if axis.step > 0 else axis[::-1])
        else:
            positions = self._sorted[0]
            self.count, self.comb = len(positions), comb(range(positions[0], positions[-1] + 1))

    @cached_property
    def _sorted(self) -> tuple[Integers, Integers]:
        return by_position(self._axis)

    def all_places(self) -> Integers:
        return self._sorted[1]

    def within(self, block: range | Integers) -> _Overlap:
        if isinstance(self._axis, range) and isinstance(block, range):
            return _overlap_of_ranges(self._axis, block)
        inside = self._inside(block)
        positions, places = self._sorted[0][inside], self._sorted[1][inside]
        if isinstance(block, range):
            return _Overlap((positions - block.start) // block.step, places)
        return _Overlap(block.searchsorted(positions), places)

    def _inside(self, block: range | Integers) -> slice | Integers:
        """Which of the sorted positions lie in the block, found without a look at the others."""
        first, last, period, width = comb(block)
        positions = self._sorted[0]
        start, stop = positions.searchsorted([first, last + 1]).tolist()
        if not period:
            return slice(start, stop)
        if period not in self._by_period:
            order = (positions % period).argsort(kind="stable")
            self._by_period[period] = positions[order] % period, order
        phases, order = self._by_period[period]
        # A tooth may wrap around the end of the period.
        teeth = np.array([[0, width], [-period, width - period]]) + first % period
        near = np.concatenate([order[slice(*ends)] for ends in phases.searchsorted(teeth)])
        return np.sort(near[(near >= start) & (near < stop)])


def _overlap_of_ranges(axis: range, block: range) -> _Overlap:
    places = range(len(axis))[overlap(axis, block[0], block[-1] + 1)]
    common = math.gcd(axis.step, block.step)
    distance, rest = divmod(block.start - axis.start, common)
    # The axis meets the block at every `period`-th place, if at any.
    period = block.step // common
    first = distance * pow(axis.step // common, -1, period)
    places = places[(first - places.start) % period :: period]
    if rest or not places:
        return _Overlap(range(0), range(0))
    start, step = block.index(axis[places[0]]), axis.step // common
    return _Overlap(range(start, start + step * len(places), step), places)


def _long(overlaps: list[_Overlap], mapping: VirtualMapping) -> Iterator[_Overlap]:
    """Axes of length 1 are the only ones in which a block and its source can differ."""
    return (each for each, block in zip(overlaps, mapping.target, strict=True) if len(block) > 1)


def _at(block: range | Integers, offsets: range | Integers) -> range | Integers:
    if isinstance(block, range) and isinstance(offsets, range):
        step = block.step * offsets.step if len(offsets) > 1 else 1
        return range(block[offsets[0]], block[offsets[-1]] + step, step)
    at = positions_and_places(offsets)[0]
    return block.start + block.step * at if isinstance(block, range) else block[at]


def _plan_block(
    work: Work,
    store: Store,
    mapping: VirtualMapping,
    overlaps: list[_Overlap],
    out: NDArray[Any],
    element: Element,
) -> None:
    long_overlaps = _long(overlaps, mapping)
    axes: list[Axis] = []
    view: list[Any] = []
    for block in mapping.origin:
        if len(block) == 1:
            axes.append(range(block[0], block[0] + 1))
            view.append(None)
            continue
        offsets, places = next(long_overlaps)
        at = _at(block, offsets)
        if isinstance(places, range):
            view.append(slice(places.start, places.stop, places.step))
            axes.append(at)
        else:
            assert not isinstance(at, range)
            view.append(slice(None))
            axes.append(placed(at, places))
    # A list may ask for a short axis's one position many times.
    choices: list[Any] = [
        each.places if len(block) == 1 else [slice(None)]
        for each, block in zip(overlaps, mapping.target, strict=True)
    ]
    for choice in itertools.product(*choices):
        store.plan(work, axes, out[(*choice, ...)][tuple(view)], element)
