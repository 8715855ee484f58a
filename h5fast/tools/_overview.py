"""`explain_file`: `explain` for every dataset of a file, as one table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from h5fast._base import text
from h5fast._base.errors import raise_unless_from_file
from h5fast._base.progress import Progress
from h5fast._catalog.lookup import stores_of
from h5fast._hdf5.files import kept_file, opened_as
from h5fast._hdf5.library import HDF5_ERRORS
from h5fast._hdf5.tree import links_in
from h5fast._storage import expand
from h5fast._storage.paths import Paths
from h5fast._storage.urls import StorageOptions
from h5fast._stores import Store
from h5fast.tools._explain import OTHERS_TOO, Explanation, explain_store

_HEADER = ("name", "shape", "type", "chunks", "filters", "ratio", "read by", "sample", "selection")
_LONGEST_TYPE = 16
_NAMES_AN_OPENING = 1000


@dataclass(frozen=True, repr=False)
class Overview:
    """Prints as a table."""

    datasets: list[Explanation]
    errors: dict[str, str]  # by name: why a dataset, or the selection on it, is not explained

    def __repr__(self) -> str:
        report = ["No datasets."]
        if self.datasets:
            report = text.table([_HEADER, *map(_row, self.datasets)])
            report += ["", "sample, selection: bytes decoded for each byte delivered"]
        for each in self.datasets:
            if each.reason and each.nbytes:
                report.append(f"{each.name}: h5py reads it: {each.reason}")
        report += [f"{name}: {error}" for name, error in self.errors.items()]
        mended: dict[str, list[Explanation]] = {}
        for each in self.datasets:
            if each.command:
                mended.setdefault(each.command, []).append(each)
        for command, datasets in mended.items():
            names = text.first_few([each.name for each in datasets], 3)
            report.append(f"To mend {names}: {command}")
            report += [
                f"  It slows {effect.read} of {each.name}: {effect}"
                for each in datasets[:3]
                for effect in each.effects
                if effect.slower
            ]
        if mended:
            report.append(OTHERS_TOO)
        return text.lines(report)


def explain_file(
    path: Paths, sel: Any = ..., *, progress: bool = False, storage_options: StorageOptions = None
) -> Overview:
    """Explain each dataset. `sel` applies to those that it fits, and must fit one."""
    paths = expand(path, storage_options)
    # While it is kept, what is asked about a dataset later does not open the file again.
    kept = kept_file(paths[0])
    with opened_as(kept.identity, kept.writable) as file:
        links = links_in(file)
    overview = Overview([], {link.path: link.target for link in links if link.kind == "damaged"})
    names, fits = [link.path for link in links if link.kind == "dataset"], sel is ...
    with Progress(f"explaining {text.counted(len(names), 'dataset')}", shown=progress) as bar:
        for done, (name, store) in enumerate(_stores(paths, names, overview.errors)):
            bar.show(done / len(names))
            for key in [sel] if sel is ... else [sel, None]:
                try:
                    overview.datasets.append(explain_store(store, path, paths, name, key))
                except (*HDF5_ERRORS, IndexError) as error:
                    raise_unless_from_file(error)
                    overview.errors[name] = str(error)
                else:
                    fits |= overview.datasets[-1].selection is not None
                    break
    if not fits:
        cause = next(iter(overview.errors.values()), "none has values")
        raise ValueError(f"the selection fits no dataset in {paths[0]!r}: {cause}")
    return overview


def _stores(
    paths: list[str], names: list[str], errors: dict[str, str]
) -> Iterator[tuple[str, Store]]:
    """Many for each opening of a file, whose cost grows with its groups. A failure is noted."""
    if 0 < len(names) <= _NAMES_AN_OPENING:
        try:
            stores = stores_of(paths, names, None)
        except HDF5_ERRORS as error:
            raise_unless_from_file(error)
            if len(names) == 1:
                errors[names[0]] = str(error)
                return
        else:
            yield from ((name, stores.pop(name)) for name in names)
            return
    for half in filter(None, (names[: len(names) // 2], names[len(names) // 2 :])):
        yield from _stores(paths, half, errors)


def _row(each: Explanation) -> tuple[str, ...]:
    costs = each.sample, each.selection
    return (
        each.name,
        text.sides(each.shape),
        each.dtype if len(each.dtype) <= _LONGEST_TYPE else f"{each.dtype[: _LONGEST_TYPE - 3]}...",
        text.sides(each.chunks) if each.chunks else each.layout,
        "+".join(each.filters) or "-",
        text.times(each.compression_ratio),
        "h5fast" if each.native else "h5py",
        *(text.times(cost.amplification if cost else None) for cost in costs),
    )
