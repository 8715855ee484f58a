"""Reads the batches of a dataset of fields ahead, into the next pass where that is safe.

What was read for the next pass is used only if no file has changed when that pass starts. Where
`stat` cannot show a change, or would cost more than reading ahead saves, reading stops at the end
of the pass.
"""

from h5fast._model.description import BEING_WRITTEN
from h5fast._storage import Stamp, local
from h5fast._storage.urls import Url
from h5fast._stores import Store
from h5fast._stores.array_field import ArrayField
from h5fast.training._feed.destination import Destination
from h5fast.training._feed.loads import plan_loads
from h5fast.training._feed.prefetch import Prefetcher
from h5fast.training._feed.tasks import passes_from
from h5fast.training._feed.zero_copy import count_steps
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass
from h5fast.training._samples.field_reader import SampleReader

_MAX_CHECKED_FILES = 1024


class FieldBatches:
    def __init__(
        self,
        schedule: Schedule,
        current: Pass,
        step: int,
        destination: Destination,
        prefetch: int | None,
        threads: int | None,
        *,
        may_cross_passes: bool = True,
    ) -> None:
        # A zero-copy load is large and cannot be cancelled, and its pass is often the only one.
        may_cross_passes &= not count_steps(schedule, current.batch_size, destination, threads)
        paths = _list_paths(schedule.footprint.dataset._reader) if may_cross_passes else None
        self._signatures = {path: _get_stat_signature(path) for path in paths or ()}
        passes = passes_from(schedule, current, step) if paths else [(current, step)]
        loads = plan_loads(schedule, passes, destination, threads)
        self.prefetcher = Prefetcher(loads, prefetch, threads)
        self.batches = self.prefetcher.batches()

    def can_serve_next_pass(self) -> bool:
        return bool(self._signatures) and all(
            _get_stat_signature(path) == signature for path, signature in self._signatures.items()
        )


def _list_paths(reader: SampleReader) -> set[str] | None:
    """Return the files that decide the samples, or None if they cannot be checked."""
    paths = set(reader._table_paths)
    if not paths:
        for field in reader.fields:
            if not (isinstance(field, ArrayField) and (more := _list_store_paths(field.store))):
                return None
            paths.update(more)
    is_local = all(path and not isinstance(path, Url) for path in paths)
    return paths if is_local and len(paths) <= _MAX_CHECKED_FILES else None


def _list_store_paths(store: Store) -> list[str] | None:
    if store.depends_on_other_files() or store.description.writable:
        return None
    if (index := store.joined) is None:
        return [store.description.file.path]
    is_being_written = any(layout.reason == BEING_WRITTEN for layout in index.layouts)
    if is_being_written or len(index.files) > _MAX_CHECKED_FILES:
        return None
    return [index.identity(file).path for file in range(len(index.files))]


def _get_stat_signature(path: str) -> Stamp | None:
    try:
        return local.stamp(path)
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return None
