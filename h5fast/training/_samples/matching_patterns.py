"""Lines up the datasets of fields that are patterns, by what each pattern matched."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from h5fast._catalog.lookup import full_name
from h5fast._engine.field import Field
from h5fast._model.index import Index
from h5fast._model.selection import Integers
from h5fast._storage.paths import is_pattern
from h5fast._stores.array_field import ArrayField, paths_of_parts
from h5fast._stores.joined import JoinedStore

_WILDCARD = r"[*?]|\[!?+\]?+[^\]]*\]"

type Match = tuple[str, ...]
type Key = tuple[bytes, Match]  # A file's path comes first.


class _Pattern:
    """A field's pattern, and the datasets that it found."""

    def __init__(self, pattern: str, index: Index) -> None:
        self.pattern = pattern
        self.index = index
        self.files = paths_of_parts(index)
        text = index.names.tobytes()
        spans = zip(*(index.parts[end].tolist() for end in ("name_begin", "name_end")), strict=True)
        self._names = [text[begin:end].decode(errors="surrogateescape") for begin, end in spans]
        self._levels = full_name(pattern).split("/")[1:]

    @cached_property
    def levels(self) -> list[Match]:
        """For each dataset, the whole levels of its name that hold a wildcard: `demo_3`."""
        return self._captured(["([^/]*)"] * len(self._levels))

    @cached_property
    def wildcards(self) -> list[Match]:
        """For each dataset, the text that the wildcards stand for: `3`."""
        # One writer pads its numbers, and another does not.
        found, bare = (
            self._captured([_capturing(level, padding) for level in self._levels])
            for padding in ("", r"(?:0+(?=\d))?")
        )
        return bare if len(set(bare)) == len(set(found)) else found

    def amounts(self, depth: int, whole_files: bool) -> Counter[Key]:
        """The samples' datasets, or their rows, under each match of the first levels."""
        amounts: Counter[Key] = Counter()
        rows = np.diff(self.index.bounds).tolist()
        for file, match, count in zip(self.files, self.levels, rows, strict=True):
            amounts[file, match[:depth]] += 1 if whole_files else count
        return amounts

    def _captured(self, expressions: list[str]) -> list[Match]:
        # A level that some object has as its very name, such as `speed[m]`, is no pattern.
        first = self._names[0].split("/")[-len(self._levels) :]
        levels = (
            "[^/]*" if level == name else expression
            for level, name, expression in zip(self._levels, first, expressions, strict=True)
        )
        groups = "/[^/]*" * (self._names[0].count("/") - len(self._levels))
        match = re.compile(f"{groups}/{'/'.join(levels)}").fullmatch
        return [found.groups() if (found := match(name)) else (name,) for name in self._names]


def _capturing(level: str, padding: str) -> str:
    """A regular expression with a group for each run of wildcards."""
    pieces = re.split(f"((?:{_WILDCARD})+)", level)
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = (
        f"{padding}({re.sub(_WILDCARD, lambda sign: '[^/]*' if sign[0] == '*' else '[^/]', run)})"
        for run in pieces[1::2]
    )
    return "".join(pieces)


def paired(names: Sequence[str], fields: Sequence[Field], whole_files: bool) -> list[Field]:
    """Each pattern's datasets take the order of the first pattern that it shares a match with."""
    result = list(fields)
    joined = {
        number: field.store.joined
        for number, (name, field) in enumerate(zip(names, fields, strict=True))
        if isinstance(field, ArrayField) and field.store.joined and is_pattern(full_name(name))
    }
    if len(joined) < 2:
        return result
    leaders = {number: _Pattern(names[number], index) for number, index in joined.items()}
    for first, second in combinations(joined, 2):
        if first not in leaders or second not in leaders:
            continue
        lead, other = leaders[first], leaders[second]
        if shared := _shared(lead, other):
            del leaders[second]
            if (order := _order(lead, other, *shared, whole_files)) is not None:
                result[second] = ArrayField.of(JoinedStore(_reordered(other.index, order)))
        else:
            _check_shared_groups(lead, other, whole_files)
    return result


def _shared(lead: _Pattern, other: _Pattern) -> tuple[list[Match], list[Match]] | None:
    """What both matched, in terms in which they have a match in common."""
    if not lead.levels[0] or not other.levels[0]:
        return None
    if not set(lead.levels).isdisjoint(other.levels):
        return lead.levels, other.levels
    if not set(lead.wildcards).isdisjoint(other.wildcards):
        return lead.wildcards, other.wildcards
    return None


def _check_shared_groups(lead: _Pattern, other: _Pattern, whole_files: bool) -> None:
    """Patterns such as `*/obs/*` and `*/act` share only groups, so each group must line up."""
    for depth in range(min(len(lead.levels[0]), len(other.levels[0])), 0, -1):
        ours, theirs = (each.amounts(depth, whole_files) for each in (lead, other))
        if ours.keys().isdisjoint(theirs):
            continue
        for file, match in (key for key in ours | theirs if ours[key] != theirs[key]):
            raise ValueError(
                f"fields that are patterns pair by what they match, but for {'/'.join(match)!r} "
                f"in {os.path.join(lead.index.folder, os.fsdecode(file))!r}, {lead.pattern!r} has "
                f"{ours[file, match]} {'datasets' if whole_files else 'rows'} and "
                f"{other.pattern!r} has {theirs[file, match]}"
            )
        return


def _order(
    lead: _Pattern, other: _Pattern, ours: list[Match], theirs: list[Match], whole_files: bool
) -> Integers | None:
    """The parts of `other` in the order of `lead`; None if they are in it already."""
    partners = np.arange(len(ours))
    if ours != theirs or lead.files != other.files:
        our_keys = list(zip(lead.files, ours, strict=True))
        their_keys = list(zip(other.files, theirs, strict=True))
        partners = _partners(lead, other, our_keys, their_keys, whole_files)
        _partners(other, lead, their_keys, our_keys, whole_files)
    rows, their_rows = np.diff(lead.index.bounds), np.diff(other.index.bounds)
    if not whole_files:
        for part in np.flatnonzero((partners >= 0) & (rows != their_rows[partners])).tolist():
            one, partner = lead.index.part(part), other.index.part(int(partners[part]))
            raise ValueError(
                f"fields must have the same length, but in {one.origin.path!r} {one.name!r} has "
                f"{rows[part]} rows and {partner.name!r} has {their_rows[partners[part]]}. "
                f'For one sample a dataset, pass window="file"'
            )
    order = partners[partners >= 0]
    return None if (np.diff(order) > 0).all() else order


def _partners(
    one: _Pattern, other: _Pattern, keys: list[Key], others: list[Key], whole_files: bool
) -> Integers:
    """The part of `other` for each of `one`. A dataset that gives no sample may have none: -1."""
    places = {key: part for part, key in enumerate(others)}
    partners = np.array([places.get(key, -1) for key in keys])
    alone = np.flatnonzero((partners < 0) & (whole_files | (np.diff(one.index.bounds) > 0)))
    if alone.size:
        part = one.index.part(int(alone[0]))
        more = f", nor for {alone.size - 1:,} more" if alone.size > 1 else ""
        raise ValueError(
            f"{other.pattern!r} matches no partner for {part.name!r} in {part.origin.path!r}"
            f"{more}. Fields that are patterns pair by what they match, here "
            f"{', '.join(map(repr, keys[alone[0]][1]))}"
        )
    return partners


def _reordered(index: Index, order: Integers) -> Index:
    parts = index.parts[order]
    parts["end_row"] = np.diff(index.bounds)[order].cumsum()
    shifts = np.zeros(len(index.parts), np.int64)
    shifts[order] = parts["end_row"] - index.parts["end_row"][order]
    breaks = index.breaks + shifts[index.bounds[:-1].searchsorted(index.breaks, "right") - 1]
    # Not `replace`: a saved index pickles as its path, and would come back in the saved order.
    values = {field.name: getattr(index, field.name) for field in dataclasses.fields(Index)}
    values.update(parts=parts, breaks=np.sort(breaks))
    return Index(**values)
