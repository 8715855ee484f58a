"""Reading the new file back, and comparing all of it with the sources."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from h5fast._base.names import as_text
from h5fast._hdf5 import raw
from h5fast._hdf5.files import reopened
from h5fast._hdf5.links import is_same_file, linked_file
from h5fast._hdf5.tree import Link
from h5fast.tools._checksums import CHECKING_FILTERS
from h5fast.tools._progress import Show, counted_off, unshown
from h5fast.tools._repack import gaps, record
from h5fast.tools._repack.plan import PlannedDataset, RepackPlan, Traits
from h5fast.tools._repack.reader import StoredBytesReader, boxes_to_copy, pointer_boxes
from h5fast.tools._repack.survey import survey
from h5fast.tools._same_values import same_values


def check(plan: RepackPlan, path: str, threads: int, show: Show) -> None:
    made = survey([path], unshown)
    difference = next(_differences(plan, made, threads, show), None)
    for source in plan.sources:
        if not source.writable:
            source.identity.check()
    if difference:
        name, what = difference
        raise OSError(
            f"the copy of {name!r} differs from its source in its {what}, so none was kept"
        )


def _differences(
    plan: RepackPlan, made: RepackPlan, threads: int, show: Show
) -> Iterator[tuple[str, str]]:
    """Paths, each with what differs. Each step relies on the earlier ones having found nothing."""
    # Links are listed in the order of their making, where a group records that.
    for old, new in itertools.zip_longest(plan.links, made.links):
        if not (old and new and _same_link(old, new, plan, made)):
            yield (old or new).path, "link"
    for place in plan.attributes_and_scalars | made.attributes_and_scalars:
        what = "value" if place.attribute is None else f"attribute {as_text(place.attribute)!r}"
        before, after = (each.attributes_and_scalars.get(place) for each in (plan, made))
        if not (before and after and before.fingerprint == after.fingerprint):
            yield place.path, what
        elif key := next(_unlike(before.traits, after.traits), None):
            yield place.path, f"{what} ({key})"
    for path, traits in plan.traits.items():
        yield from ((path, key) for key in _unlike(traits, made.traits[path]))
    names = record.source_names(plan) if plan.is_joined else []
    if made.sources[0].names != names:
        yield record.RECORD, "names"
    for name, planned in plan.datasets.items():
        for what in _unlike_storage(planned, made.datasets[name], len(names)):
            yield name, what
    for planned, advance in plan.written_datasets(show):
        name = planned.description.name
        if raw.has_pointers(planned.datatype):
            is_same = _same_pointers(planned, plan, made, advance)
        else:
            is_same = _same_bytes(planned, made.datasets[name], threads, advance)
        if not is_same:
            yield name, "values"


def _same_link(old: Link, new: Link, plan: RepackPlan, made: RepackPlan) -> bool:
    if (old[:3], old.encoding) != (new[:3], new.encoding):
        return False
    if old.file and (target := linked_file(plan.sources[0].identity.path, old.file)):
        return is_same_file(target, linked_file(made.sources[0].identity.path, new.file))
    return old.file == new.file


def _unlike(old: Traits, new: Traits) -> Iterator[str]:
    return (key for key in old if old[key] != new.get(key))


def _unlike_storage(old: PlannedDataset, new: PlannedDataset, sources: int) -> Iterator[str]:
    if (old.shape, old.limits) != (new.shape, new.limits):
        yield "shape"
    if len(old.starts) == sources and old.starts != new.starts:
        yield "rows of each source"
    had, has = (each.old_filters.intersection(CHECKING_FILTERS) for each in (old, new))
    if had and not has:
        yield "checksum"
    sides = new.description.layout.chunks
    if old.needs_its_chunks and old.description.layout.chunks not in (None, sides):
        yield "chunk shape"
    is_known = not sides or new.description.chunk_table is not None
    if is_known and new.is_written and gaps.has_gaps(old):
        ours, theirs = (gaps.written_cells(each, sides or new.shape) for each in (new, old))
        if not np.isin(ours, theirs).all():
            yield "unwritten regions"


def _same_bytes(old: PlannedDataset, new: PlannedDataset, threads: int, show: Show) -> bool:
    boxes = boxes_to_copy(old, new.description.layout.chunks)
    source, copy = StoredBytesReader(old, threads), StoredBytesReader(new, threads)
    with contextlib.closing(source), contextlib.closing(copy):
        return all(same_values(copy.read(at), source.read(at)) for at in counted_off(boxes, show))


def _same_pointers(old: PlannedDataset, plan: RepackPlan, made: RepackPlan, show: Show) -> bool:
    with (
        reopened(made.datasets[old.description.name].description) as copy,
        contextlib.closing(pointer_boxes(old, show)) as boxes,
    ):
        for number, source, kind, values, box in boxes:
            expected = raw.fingerprint(kind, values, source, plan.sources[number].paths)
            with raw.stored_values(copy.id, kind, box) as copied:
                if raw.fingerprint(kind, copied, copy.id, made.sources[0].paths) != expected:
                    return False
    return True
