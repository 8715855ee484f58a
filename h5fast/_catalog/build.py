"""Indexing many datasets. h5py has one lock a process, so many files take several processes."""

import contextlib
import dataclasses
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import overlooking
from h5fast._base.pool import map_ahead
from h5fast._base.progress import Progress
from h5fast._hdf5.describer import Describer
from h5fast._hdf5.files import exists, identify
from h5fast._hdf5.name_patterns import matching_datasets
from h5fast._hdf5.tracing import ExtentsByFile, query_traced
from h5fast._model.description import Description
from h5fast._model.index import EXTENT, EXTENT_RANGE, Index, concatenate, index_of
from h5fast._storage import for_each_file
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import common_folder, is_pattern
from h5fast._storage.urls import Url

_MOST_FILES_A_BATCH = 250
# Starting a process takes as long as indexing this many small files, or bytes of large ones.
_FILES_WORTH_A_PROCESS = 750
_BYTES_WORTH_A_PROCESS = 50 * 2**30
_MOST_PROCESSES = 32


class FileBatch(NamedTuple):
    paths: Sequence[str]
    names: Sequence[str]
    folder: str
    lenient: bool  # a name that cannot be joined is left out, and is no error


class BatchResult(NamedTuple):
    indexes: dict[str, Index]
    # For each name, the rows of `extents` for each file of its index; -1 where there are none.
    extent_ranges: dict[str, NDArray[np.int64]]
    extents: NDArray[Any]


def build_indexes(
    paths: Sequence[str], names: Sequence[str], threads: int, progress: bool, lenient: bool = False
) -> dict[str, Index]:
    """An index for each name or pattern, opening each file once."""
    folder = common_folder(paths)
    worth = len(paths) // _FILES_WORTH_A_PROCESS
    if isinstance(folder, Url):
        worth = 1  # their time goes on waiting
    elif len(paths) > 1:
        worth = max(worth, len(paths) * os.path.getsize(paths[0]) // _BYTES_WORTH_A_PROCESS)
    processes = min(threads, worth, len(paths), _MOST_PROCESSES) if sys.executable else 1
    step = max(min(_MOST_FILES_A_BATCH, len(paths) // 50), 1)
    step = _MOST_FILES_A_BATCH if isinstance(folder, Url) else step
    batches = [
        FileBatch(paths[at : at + step], names, folder, lenient)
        for at in range(0, len(paths), step)
    ]
    per_batch: dict[str, list[Index]] = {name: [] for name in names}
    ranges: dict[str, list[NDArray[np.int64]]] = {name: [] for name in names}
    extent_tables, extent_count = [], 0
    with (
        Progress(f"indexing {len(paths):,} files", shown=progress) as bar,
        _results(batches, processes) as results,
    ):
        for done, found in enumerate(results, 1):
            for name, index in found.indexes.items():
                per_batch[name].append(index)
                rows = found.extent_ranges[name]
                ranges[name].append(np.where(rows < 0, rows, rows + extent_count))
            extent_tables.append(found.extents)
            extent_count += len(found.extents)
            bar.show(done / len(batches))
    indexes, extents = {}, np.concatenate(extent_tables)
    for name, of_name in per_batch.items():
        if len(of_name) == len(batches):
            with _skipping(lenient):
                indexes[name] = concatenate(of_name)
                table = np.concatenate(ranges[name]).ravel().view(EXTENT_RANGE)
                if (table["end"] >= 0).any():
                    indexes[name] = dataclasses.replace(
                        indexes[name], extent_ranges=table, extents=extents
                    )
    return indexes


def _skipping(lenient: bool) -> contextlib.AbstractContextManager[None]:
    return overlooking(*((KeyError, TypeError, ValueError) if lenient else ()))


def _index_batch(batch: FileBatch) -> BatchResult:
    parts: dict[str, list[Description]] = {name: [] for name in batch.names}

    def parts_by_name(file: h5py.File, identity: FileIdentity) -> dict[str, list[Description]]:
        describe, own = Describer(file, identity, to_join=True), {}
        for name in list(parts):
            with _skipping(batch.lenient):
                own[name] = _parts_in(describe, name)
        # What was indexed must belong to the identity that goes with it.
        identity.check(identify(file.id, identity.path))
        return own

    def is_self_contained(own: dict[str, list[Description]]) -> bool:
        return own.keys() >= parts.keys() and all(
            part.file == part.origin and not part.link_files and part.layout.kind != "virtual"
            for descriptions in own.values()
            for part in descriptions
        )

    extents: ExtentsByFile = {}
    is_traced = True
    with for_each_file(
        lambda path: query_traced(path, parts_by_name, is_self_contained),
        batch.paths,
        batch.paths[0],
    ) as each:
        for own, traced in each:
            is_traced = is_traced and traced is not None
            for key, records in (traced or {}).items():
                extents.setdefault(key, {}).update(records)
            for name in list(parts):
                if name in own:
                    parts[name] += own[name]
                else:
                    del parts[name]
    indexes = {}
    for name, found in parts.items():
        with _skipping(batch.lenient):
            indexes[name] = index_of(found, batch.folder)
    return _add_extents(indexes, extents if is_traced else None)


def _add_extents(indexes: dict[str, Index], extents: ExtentsByFile | None) -> BatchResult:
    records: list[bytes] = []
    rows_by_file = {}
    for key, file_records in (extents or {}).items():
        rows_by_file[key] = len(records), len(records) + len(file_records)
        records += file_records
    default = (-1, -1) if extents is None else (0, 0)
    ranges = {}
    for name, index in indexes.items():
        inodes, mtimes = index.seen["inode"], index.files["mtime_ns"] // 10**9
        keys = zip(inodes.tolist(), mtimes.tolist(), strict=True)
        ranges[name] = np.array([rows_by_file.get(key, default) for key in keys], np.int64)
    return BatchResult(indexes, ranges, np.frombuffer(b"".join(records), EXTENT))


def _parts_in(describe: Describer, name: str) -> list[Description]:
    file = describe.file
    if not is_pattern(name) or exists(file, name):
        return [describe(name)]
    own: dict[str, Description | None] = {}
    matches = matching_datasets(file, name, lambda at: own.setdefault(at, describe.if_here(at)))
    if not matches.names:
        raise KeyError(f"no dataset in {describe.identity.path!r} matches {name!r}")
    parts = [own[match] or describe(match) for match in matches.names]
    if matches.passed_over:
        link_files = (*parts[0].link_files, *matches.passed_over)
        parts[0] = dataclasses.replace(parts[0], link_files=link_files)
    return parts


@contextlib.contextmanager
def _results(batches: list[FileBatch], processes: int) -> Iterator[Iterator[BatchResult]]:
    """Each batch's indexes, in order."""
    if processes < 2:
        yield map(_index_batch, batches)
        return
    # A `multiprocessing` pool would run the user's script again, or fork a process that has
    # threads; and a DataLoader's worker may not start one at all.
    start = (
        "import sys; sys.path[:] = sys.argv[2:]; from h5fast._catalog.build import serve; serve()"
    )
    idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()

    def ask(batch: FileBatch) -> BatchResult:
        worker = idle.get()
        try:
            worker.send(batch)
            answer = worker.recv()
        except EOFError, OSError:
            raise OSError(
                f"a process died while indexing the files from {batch.paths[0]!r} on"
            ) from None
        finally:
            idle.put(worker)
        # Here the error is raised with its traceback; or a file that we hold open can be read.
        return answer if answer is not None else _index_batch(batch)

    with contextlib.ExitStack() as stack:
        ends = [[stack.enter_context(end) for end in Pipe()] for _ in range(processes)]
        answers = stack.enter_context(contextlib.closing(map_ahead(ask, batches, 2 * processes)))
        for ours, theirs in ends:
            command = [sys.executable, "-c", start, str(theirs.fileno()), *map(str, sys.path)]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            stack.callback(stack.enter_context(process).kill)
            theirs.close()
            idle.put(ours)
        yield answers


def serve() -> None:
    """The life of an indexing process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError, OSError):
        while True:
            batch, answer = parent.recv(), None
            with contextlib.suppress(Exception):
                answer = _index_batch(batch)
            parent.send(answer)
