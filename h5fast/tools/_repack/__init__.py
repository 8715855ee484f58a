"""`repack`: survey the sources, write a temporary file, check it against them, and rename it."""

import errno
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from h5fast._base import text
from h5fast._base.interrupts import interruptible
from h5fast._base.progress import Progress
from h5fast._base.threads import resolve_threads
from h5fast._hdf5.library import on_file_error
from h5fast._hdf5.links import is_same_file
from h5fast._hdf5.needed_files import files_reached
from h5fast._storage import expand, located
from h5fast._storage.paths import PathLike, Paths, absolute
from h5fast._storage.urls import StorageOptions, Url
from h5fast.tools._repack.check import check
from h5fast.tools._repack.layout import COMPRESSORS, RepackOptions
from h5fast.tools._repack.output import published
from h5fast.tools._repack.plan import RepackPlan, ValuePath
from h5fast.tools._repack.survey import survey
from h5fast.tools._repack.writer import write


@dataclass(frozen=True, repr=False)
class Repacked:
    """Prints as a report."""

    path: str
    sources: int
    datasets: int
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        return text.printable(
            f"Wrote {self.path} and checked it: {text.counted(self.datasets, 'dataset')} "
            f"in {text.size(self.bytes_after)}, "
            f"from {text.counted(self.sources, 'file')} of {text.size(self.bytes_before)}."
        )


@interruptible()
def repack(
    sources: Paths,
    dst: PathLike,
    chunks: str | Sequence[int] = "sample",
    compression: str | None = "gzip",
    force: bool = False,
    *,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Repacked:
    """Rechunk and recompress a file, or join several on axis 0, in bounded memory.

    `chunks` is "sample", "keep", or a shape for the datasets that have so many axes.
    `compression` is "gzip", "zstd", "lz4" or "none". `dst` appears only once it is whole and
    checked, and replaces an existing file only with `force`.
    """
    chunks, compression = _chunks(chunks), "none" if compression is None else compression
    if compression not in COMPRESSORS:
        known = ", ".join(COMPRESSORS)
        raise ValueError(f"compression must be one of {known}, not {compression!r}")
    options = RepackOptions(chunks, compression, resolve_threads(threads))
    if isinstance(place := located(dst, None), Url):
        raise ValueError(f"repack writes a local file, not {place!r}; upload it afterwards")
    paths, target = expand(sources, storage_options), absolute(place)
    _check_target(target, paths, force)
    for path in paths if os.path.exists(target) and not isinstance(paths[0], Url) else ():
        _require_unneeded(target, path)
    with Progress("surveying", shown=progress and len(paths) > 1) as bar:
        plan = survey(paths, bar.show)
    _check_rank(plan, options.chunks)
    plan.warnings += _pytables_warnings(plan, options)
    with published(target, force) as temporary:
        with Progress("writing", shown=progress) as bar:
            write(plan, temporary, options, bar.show)
        with Progress("checking", shown=progress) as bar:
            check(plan, temporary, options.threads, bar.show)
        for warning in dict.fromkeys(plan.warnings):
            warnings.warn(warning, stacklevel=3)
    before = sum(source.identity.size for source in plan.sources)
    datasets = sum(link.kind == "dataset" for link in plan.links)
    return Repacked(target, len(paths), datasets, before, os.path.getsize(target))


def _chunks(chunks: str | Sequence[int]) -> str | tuple[int, ...]:
    if isinstance(chunks, str) and chunks in ("sample", "keep"):
        return chunks
    if isinstance(chunks, tuple | list) and min(map(operator.index, chunks), default=0) > 0:
        return tuple(map(int, chunks))
    raise ValueError(
        f"chunks must be 'sample', 'keep' or a shape of positive sides, not {chunks!r}"
    )


def _check_target(target: str, sources: Sequence[str], force: bool) -> None:
    if os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "Name the file to write, not a folder", target)
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise FileNotFoundError(errno.ENOENT, "No such folder", folder)
    if not os.path.exists(target):
        return
    if any(is_same_file(path, target) for path in sources):
        raise ValueError(f"{target!r} is a source; write to another file")
    if not force:
        raise FileExistsError(f"{target!r} exists; to replace it, pass --force (force=True)")
    if not os.path.isfile(target):
        raise ValueError(f"{target!r} is not a regular file")


def _require_unneeded(target: str, source: str) -> None:
    def cannot_tell(error: Exception) -> NoReturn:
        message = f"cannot tell whether {source!r} needs {target!r}, so it stays: {error}"
        raise ValueError(message) from error

    with on_file_error(cannot_tell):
        reached = files_reached(source)
    if any(is_same_file(path, target) for path in reached):
        raise ValueError(
            f"{target!r} cannot be replaced, since a source needs it: {source!r} reads from it"
        )


def _check_rank(plan: RepackPlan, chunks: str | tuple[int, ...]) -> None:
    ranks = sorted({len(planned.shape) for planned in plan.datasets.values()})
    if not isinstance(chunks, str) and len(chunks) not in ranks:
        raise ValueError(
            f"the chunk shape {chunks} has {len(chunks)} axes, but the datasets have {ranks or 0}"
        )


def _pytables_warnings(plan: RepackPlan, options: RepackOptions) -> Iterator[str]:
    kept = [name for name, planned in plan.datasets.items() if planned.needs_its_chunks]
    if kept and options.chunks != "keep":
        yield (
            f"indexed PyTables tables, such as {kept[0]!r}, keep their chunk shapes, because "
            "queries depend on them; `ptrepack --chunkshape` changes them and can index anew"
        )
    is_pytables = ValuePath("/", b"PYTABLES_FORMAT_VERSION") in plan.attributes_and_scalars
    if is_pytables and options.compression in ("zstd", "lz4"):
        yield f"pandas and PyTables need an HDF5 plugin to read {options.compression}; use gzip"
