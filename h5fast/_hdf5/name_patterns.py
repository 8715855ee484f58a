"""Names such as `*/ecg`, which match level by level, as files match a glob."""

import fnmatch
from collections.abc import Callable
from typing import NamedTuple

import h5py
from h5py import h5d, h5g

from h5fast._base.names import as_bytes, as_text
from h5fast._hdf5.files import find, found_or_none
from h5fast._hdf5.groups import member_names
from h5fast._hdf5.kept import found_here
from h5fast._hdf5.links import files_behind
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import is_pattern, natural_key


class PatternMatches(NamedTuple):
    names: list[str]  # of datasets, in natural order
    # Behind the links that gave no match. A change to one of these files may add some.
    passed_over: list[FileIdentity]


def matching_datasets(
    file: h5py.File, pattern: str, describe: Callable[[str], object] | None = None
) -> PatternMatches:
    """`describe` is tried on each name that may match, and is true of the file's own datasets.

    A dangling link raises `KeyError`. Without `describe` it matches, as for h5py's `in`.
    """
    names, elsewhere = [""], []
    *group_levels, last = filter(None, pattern.split("/"))
    for level, wanted in [*((each, h5g.GroupID) for each in group_levels), (last, h5d.DatasetID)]:
        matches = []
        for name in (name for parent in names for name in _members(file, parent, level)):
            if describe and wanted is h5d.DatasetID and describe(name):
                matches.append(name)
                continue
            if (found := found_here(file.id, name, False)[0]) is None:
                elsewhere.append(name)
                if (found := getattr(found_or_none(file, name), "id", None)) is None:
                    if describe is None:
                        return PatternMatches([name], [])
                    raise KeyError(_format_dangling_link(file, pattern, name))
            if isinstance(found, wanted):
                matches.append(name)
        names = matches
    # A link was fruitful if a match lies at it or below it.
    levels = (name.split("/") for name in names if elsewhere)
    fruitful = {"/".join(each[: k + 1]) for each in levels for k in range(len(each))}
    barren = (name for name in elsewhere if name not in fruitful)
    return PatternMatches(names, [each for name in barren for each in files_behind(file, name)])


def _format_dangling_link(file: h5py.File, pattern: str, name: str) -> str:
    target = file.id.links.get_val(as_bytes(name))
    names = target[::-1] if isinstance(target, tuple) else [target]
    return (
        f"pattern {pattern!r} matches {name!r} in {file.filename!r}, a link to "
        f"{' in '.join(repr(as_text(each)) for each in names)}, which is missing or cannot be "
        "opened. Restore the target, delete the link, or use a pattern that excludes it"
    )


def _members(file: h5py.File, parent: str, level: str) -> list[str]:
    """The full names of those that match. A member's own name wins over a pattern's meaning."""
    if file.id.links.exists(as_bytes(f"{parent}/{level}")):
        return [f"{parent}/{level}"]
    members = member_names(find(file, parent or "/")) if is_pattern(level) else []
    return [f"{parent}/{each}" for each in sorted(fnmatch.filter(members, level), key=natural_key)]
