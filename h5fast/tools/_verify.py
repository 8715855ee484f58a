"""`verify`: decoding every chunk of every dataset, and keeping all the faults."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import numpy as np

from h5fast import _core
from h5fast._accelerate.reads import h5py_alone
from h5fast._base.errors import NotNativeError, overlooking, raise_unless_from_file
from h5fast._base.progress import Progress
from h5fast._base.threads import resolve_threads
from h5fast._hdf5 import chunks
from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.files import asking, exists, reopened
from h5fast._hdf5.filters import load_plugins
from h5fast._hdf5.library import HDF5_ERRORS, on_file_error
from h5fast._hdf5.tree import links_in
from h5fast._hdf5.types import holds_booleans
from h5fast._model.description import Description, Shape
from h5fast._model.grid import BOX_BYTES, Box, box_at, chunk_corners, written_boxes
from h5fast._model.index import Index
from h5fast._storage import expand, for_each_file
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import Paths, real
from h5fast._storage.urls import StorageOptions
from h5fast._stores import Store, store_for
from h5fast._stores.result import read_one
from h5fast._stores.through_h5py import H5pyStore
from h5fast._stores.virtual import VirtualStore
from h5fast._stores.vlen_sizes import bytes_in_memory
from h5fast.tools._checksums import has_checksums
from h5fast.tools._progress import Show, counted_off, shares, unshown
from h5fast.tools._same_values import same_values
from h5fast.tools._verification import Finding, Verification

# h5py takes about this many times as long as the native core.
_H5PY_EFFORT = 4


def verify(
    paths: Paths,
    *,
    against_h5py: bool = False,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Verification:
    """Decode all that these files store, in bounded memory. Faults are reported, not raised.

    `against_h5py` also compares each value that h5fast decodes with h5py's.
    """
    files = list(dict.fromkeys(expand(paths, storage_options)))
    for path in filter(os.path.isdir, files):
        raise IsADirectoryError(f"{path!r} is a folder; name its files, as in '{path}/*.h5'")
    with (
        h5py_alone(),
        Progress("verifying", shown=progress) as bar,
        for_each_file(_survey, files, files[0]) as surveys,
    ):
        verifier = _Verifier(against_h5py, resolve_threads(threads))
        for path, show in zip(files, shares([1] * len(files), bar.show), strict=True):
            verifier.file(path, *next(surveys), show)
    return verifier.report


def _survey(source: str) -> tuple[list[Description], Verification]:
    """A file's datasets, and what is amiss with the rest of it."""
    faults: list[Finding] = []
    with on_file_error(lambda error: faults.append(Finding(str(source), None, str(error)))):
        return asking(source, _datasets_in)
    return [], Verification(faults=faults)


def _datasets_in(file: Any, identity: FileIdentity) -> tuple[list[Description], Verification]:
    datasets, report, path = [], Verification(), str(identity.path)

    def note_unreadable(error: Exception) -> None:
        report.datasets += 1
        report.faults.append(Finding(path, link.path, f"cannot be read: {error}"))

    for link in links_in(file):
        if link.kind == "damaged":
            report.faults.append(Finding(path, link.path, link.target))
        elif link.kind in ("soft", "external") and not exists(file, link.path):
            where = f"{link.target!r} in {link.file!r}" if link.file else repr(link.target)
            report.notes.append(Finding(path, link.path, f"a broken link to {where}"))
        elif link.kind == "external":
            note = f"a link into {link.file!r}, which was not followed"
            report.notes.append(Finding(path, link.path, note))
        elif link.kind == "dataset":
            with on_file_error(note_unreadable):
                datasets.append(describe_in(file, identity, link.path))
    return datasets, report


class _Verifier:
    def __init__(self, against_h5py: bool, threads: int) -> None:
        self.report = Verification()
        self._against_h5py = against_h5py
        self._threads = threads
        self._noted: set[Finding] = set()
        self._seen: set[tuple[str, str]] = set()

    def file(self, path: str, datasets: list[Description], found: Verification, show: Show) -> None:
        self.report.files += 1
        self.report.datasets += found.datasets
        self.report.faults += found.faults
        self.report.notes += found.notes
        weights = [description.nbytes + 1 for description in datasets]
        for description, advance in zip(datasets, shares(weights, show), strict=True):
            try:
                self._dataset(description, advance)
            except MemoryError as error:
                message = f"there is too little memory to verify {description.name!r} in {path!r}"
                raise MemoryError(message) from error

    def _dataset(self, description: Description, show: Show) -> None:
        key = real(description.origin.path), description.name.lstrip("/")
        if key in self._seen:
            return
        self._seen.add(key)
        self.report.datasets += 1
        if not description.nbytes and description.layout.kind != "virtual":
            return
        with (
            contextlib.closing(store_for(description)) as store,
            on_file_error(lambda error: self._fault(description, f"cannot be read: {error}")),
        ):
            if isinstance(store, VirtualStore):
                self._virtual(store, show)
            elif index := store.index():
                self._native(store, index, show)
            else:
                self._through_h5py(description, show)

    def _native(self, store: Store, index: Index, show: Show) -> None:
        description, steps = index.part(0), shares([1, _H5PY_EFFORT * self._against_h5py], show)
        job = _core.check(index.core, self._threads)
        job.wait(next(steps))
        errors = sorted(job.faults(), key=lambda each: getattr(each, "chunk", ()))
        self._count(description)
        for_h5py, faults = None, len(self.report.faults)
        for error in errors:
            raise_unless_from_file(error)
            if isinstance(error, NotNativeError):
                for_h5py = description.left_to_h5py(str(error))
            else:
                self._bad_chunk(description, getattr(error, "chunk", ()), error)
        if for_h5py:
            self._read_all(H5pyStore(for_h5py), for_h5py, unshown)
        elif description.layout.heap:
            self._read_all(store, description, unshown)
        if self._against_h5py and len(self.report.faults) == faults and not for_h5py:
            self._compare(store, description, next(steps))

    def _virtual(self, store: VirtualStore, show: Show) -> None:
        description, faults = store.description, len(self.report.faults)
        for missing in store.list_missing_sources():
            self._fault(description, f"its source {missing} is missing or cannot be opened")
        for source in counted_off(store.describe_sources(), show):
            self._dataset(source, unshown)
        if len(self.report.faults) > faults or not description.nbytes:
            return
        if store.resolved().reason:
            self._read_all(store, description, show)
        elif self._against_h5py:
            self._compare(store, description, show)

    def _through_h5py(self, description: Description, show: Show) -> None:
        with reopened(description) as dataset:
            is_written = description.layout.kind == "external" or dataset.id.get_storage_size()
            if description.layout.chunks:
                description = chunks.walked(dataset, description)
            if holds_booleans(dataset.id.get_type()) and not description.dtype.hasobject:
                description = description.replace(as_stored=True)
        if is_written and description.shape:
            self._read_all(H5pyStore(description), description, show)
        else:
            self._read(H5pyStore(description), (0,) * len(description.shape or ()))
        self._count(description)

    def _read_all(self, store: Store, description: Description, show: Show) -> None:
        """An error of h5py, or in the heap, names no chunk, so a bad box is read chunk by chunk."""
        sides = description.layout.chunks
        for box in counted_off(_boxes(store, description), show):
            with overlooking(*(HDF5_ERRORS if sides else ())):
                self._read(store, box)
                continue
            assert sides and store.shape
            for corner in chunk_corners(box, sides):
                with on_file_error(functools.partial(self._bad_chunk, description, corner)):
                    self._read(store, box_at(corner, sides, store.shape))

    def _compare(self, store: Store, description: Description, show: Show) -> None:
        if advice := load_plugins(description.layout.filters):
            self.report.notes.append(_finding(description, f"not compared with h5py: {advice}"))
            return
        for box in counted_off(_boxes(store, description), show):
            if not same_values(self._read(store, box), store.read_with_h5py(box)):
                rows = box[0].start, box[0].stop
                self.report.faults.append(_finding(description, "h5py reads other values", rows))

    def _read(self, store: Store, key: object) -> object:
        return read_one(store, key, None, self._threads, False)

    def _count(self, description: Description) -> None:
        table = description.chunk_table if description.layout.chunks else None
        self.report.chunks += description.chunk_count if table is None else len(table)
        if not has_checksums(description):
            self.report.without_checksum.append(_finding(description, ""))

    def _bad_chunk(self, description: Description, corner: Shape, error: Exception) -> None:
        """An error that names its file and dataset also has its cause alone."""
        self._fault(description, getattr(error, "cause", str(error)), corner)

    def _fault(self, description: Description, cause: str, corner: Shape = ()) -> None:
        finding = _finding(description, cause)
        if corner and description.layout.chunks and description.shape:
            rows = box_at(corner, description.layout.chunks, description.shape)[0]
            finding = _finding(description, cause, (rows.start, rows.stop), corner)
        if finding not in self._noted:
            self._noted.add(finding)
            self.report.faults.append(finding)


def _boxes(store: Store, description: Description) -> list[Box]:
    """Variable-length values count by their content, so that a box of them fits in memory too."""
    as_large = np.dtype(f"V{min(bytes_in_memory(store), BOX_BYTES)}")
    return written_boxes(dataclasses.replace(description, dtype=as_large))


def _finding(description: Description, cause: str, *rows_and_chunk: Any) -> Finding:
    return Finding(str(description.origin.path), description.name, cause, *rows_and_chunk)
