"""Opening each source once, to learn what it holds and whether it can join the first."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
from h5py import h5a, h5d, h5o, h5t

from h5fast._base import text
from h5fast._base.errors import raise_unless_from_file
from h5fast._base.interrupts import raise_if_interrupted
from h5fast._base.names import as_bytes, as_text
from h5fast._hdf5 import meaning, raw, stored
from h5fast._hdf5.fallback import naming_errors
from h5fast._hdf5.files import identity_of, may_change, opened
from h5fast._hdf5.library import is_virtual
from h5fast._hdf5.links import is_same_file, linked_file
from h5fast._hdf5.repack_record import recorded_names, recorded_starts
from h5fast._hdf5.tree import Link, links_in
from h5fast._hdf5.types import byte_swaps
from h5fast._hdf5.virtual_sources import format_missing_sources, merge_traces, trace_sources
from h5fast._model.description import Description
from h5fast._model.grid import covering_boxes
from h5fast._model.index import same_type, type_name
from h5fast._storage.urls import Url
from h5fast._stores.virtual import VirtualStore
from h5fast.tools import _pytables
from h5fast.tools._progress import Show, counted_off
from h5fast.tools._repack import gaps, record
from h5fast.tools._repack.plan import (
    AttributeOrScalar,
    PlannedDataset,
    RepackPlan,
    SourceFile,
    SourceRows,
    ValuePath,
)
from h5fast.tools._repack.traits import fill_of, traits_of

# A joined dataset takes these traits from the first source that has rows.
_OF_THE_ROWS = ("type", "named type", "fill value")
_IS_PANDAS = "it is a pandas table; h5fast.Frame reads many of those as one"


def survey(paths: Sequence[str], show: Show) -> RepackPlan:
    surveyor = _Surveyor(is_joining=len(paths) > 1)
    for path in counted_off(paths, show):
        with opened(path) as file:
            surveyor.add(file, path)
    return surveyor.finished()


class _Surveyor:
    def __init__(self, is_joining: bool) -> None:
        self._plan = RepackPlan()
        self._is_joining = is_joining
        self._shared: dict[str, object] = {}  # fingerprints of what is kept once
        self._differing: dict[ValuePath, None] = {}
        self._unlike: dict[str, None] = {}  # what only the first source's is kept of
        self._decoding_attributes: dict[str, meaning.DecodingAttributes] = {}  # the first source's
        self._names = 0  # of the sources so far, counting those within joined files

    def add(self, file: h5py.File, path: str) -> None:
        plan, links = self._plan, links_in(file)
        for link in links:
            if link.kind == "damaged":
                raise OSError(f"{path!r}, {link.path!r} is damaged: {link.target}")
        paths = {link.address: link.path for link in links if link.is_object}
        source = SourceFile(
            identity_of(file, path), may_change(file.id), paths, recorded_names(file)
        )
        own = [link for link in links if source.names and record.is_within(link.path, record.OWN)]
        if source.names:
            links = [link for link in links if not record.is_within(link.path, record.RECORD)]
        plan.sources.append(source)
        if len(plan.sources) == 1:
            plan.links = links
            if self._is_joining:
                self._prepare_join(file, links)
        else:
            self._require_same_tree(links)
        for link in links:
            raise_if_interrupted()
            with self._naming(link.path):
                self._link(file, link)
        with source.identity.open_bytes() as stored_file:
            user_block = hashlib.blake2b(stored_file.read(file.userblock_size)).digest()
        if plan.traits["/"].setdefault("user block", user_block) != user_block:
            self._unlike["the user block"] = None
        for link in own:
            self._own(file, link)
        self._names += len(source.names) or 1

    def finished(self) -> RepackPlan:
        if differing := text.first_few(list(map(_spelled, self._differing)), 5):
            self._plan.warnings.append(
                f"the sources differ in {differing}. The first one's values stand in place, "
                f"and the others' are under {record.OWN}/<number of the source>"
            )
        if unlike := text.first_few(list(self._unlike), 5):
            warning = f"the sources differ in {unlike}. Only the first one's are kept"
            self._plan.warnings.append(warning)
        return self._plan

    @property
    def _source(self) -> SourceFile:
        return self._plan.sources[-1]

    @property
    def _first_path(self) -> str:
        return self._plan.sources[0].identity.path

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError) as error:
            raise_unless_from_file(error)
            verb = "join" if self._is_joining else "repack"
            message = f"cannot {verb} {name!r} in {self._source.identity.path!r}: {error}"
            raise (OSError if isinstance(error, OSError) else ValueError)(message) from error

    def _unlike_first(self, what: str, first: object) -> ValueError:
        return ValueError(f"it has {what}, but {self._first_path!r} has {first}")

    def _prepare_join(self, file: h5py.File, links: list[Link]) -> None:
        """Scales of the other axes, and what runs along them, are the same in every source."""
        scales = {}
        for link in links:
            found = file[as_bytes(link.path)] if link.is_object else None
            with self._naming(link.path):
                if link.path == record.RECORD:
                    raise ValueError("a joined file needs that name for its list of sources")
                if found is not None and "pandas_type" in found.attrs:
                    raise ValueError(_IS_PANDAS)
                if _pytables.is_index(link.path):
                    raise ValueError("it is a PyTables index, which fits only its own file's rows")
            if link.kind == "dataset":
                scales[link] = stored.scale_addresses(found) or [set()]
        across = {address for axes in scales.values() for axis in axes[1:] for address in axis}
        self._shared = {
            link.path: None for link, axes in scales.items() if across & {link.address, *axes[0]}
        }

    def _require_same_tree(self, links: list[Link]) -> None:
        ours = {link.path: link[1:4] for link in links}
        first = {link.path: link[1:4] for link in self._plan.links}
        for path in first | ours:
            if ours.get(path) != first.get(path):
                with self._naming(path):
                    raise self._unlike_first(_what(ours.get(path)), _what(first.get(path)))

    def _link(self, file: h5py.File, link: Link) -> None:
        if link.kind == "external" and len(self._plan.sources) > 1:
            self._require_same_link_target(link)
        if not link.is_object:
            return
        holder = h5o.open(file.id, as_bytes(link.path))
        comment = file.id.get_comment(as_bytes(link.path))
        if len(self._plan.sources) == 1:
            traits = traits_of(holder, self._source.paths)
            self._plan.traits[link.path] = {"comment": comment, **traits}
        elif comment != self._plan.traits[link.path]["comment"]:
            self._unlike[f"the comment of {link.path!r}"] = None
        if link.kind == "dataset":
            self._warn_of_nameless_type(holder, link.path)
        if link.kind == "dataset" and holder.shape:
            if ValuePath(link.path, None) in self._plan.attributes_and_scalars:
                raise self._unlike_first(f"shape {holder.shape}", "no axes")
            self._dataset(file, h5py.Dataset(holder, readonly=True), link.path)
        elif planned := self._plan.datasets.get(link.path):
            raise self._unlike_first("no axes", f"shape {planned.description.shape}")
        if link.path in self._plan.datasets and self._is_joining:
            self._require_same_decoding(link.path, holder)
        for value in self._values_of(file, holder, link):
            self._place(value)

    def _require_same_link_target(self, link: Link) -> None:
        """The joined file has one link, which would omit the rows behind the other sources'."""
        target, first_target = (
            path.beside(link.file) if isinstance(path, Url) else linked_file(path, link.file)
            for path in (self._source.identity.path, self._first_path)
        )
        if target != first_target and not is_same_file(target, first_target):
            raise ValueError(
                f"it is an external link to {target or 'a missing file'}, but to "
                f"{first_target or 'a missing file'} in {self._first_path!r}. Join the linked "
                "files instead, or read the sources as one with h5fast.open"
            )

    def _warn_of_nameless_type(self, dataset: Any, path: str) -> None:
        kind, name = dataset.get_type(), f"{path!r} in {self._source.identity.path!r}"
        if kind.committed() and stored.committed_address(kind) not in self._source.paths:
            warning = f"{name} shares a type that has no name. Its copy of it has no attributes"
            self._plan.warnings.append(warning)

    def _require_same_decoding(self, path: str, dataset: h5d.DatasetID) -> None:
        attributes = meaning.meaning_of(dataset)
        first = self._decoding_attributes.setdefault(path, attributes)
        if difference := meaning.find_difference(attributes, first):
            name, value, first_value = difference
            raise ValueError(
                f"its attribute {name!r} is {value}, but {first_value} in {self._first_path!r}, so "
                "the rows would be misread. Join only files that agree, or convert the values first"
            )

    def _values_of(self, file: h5py.File, holder: Any, link: Link) -> Iterator[AttributeOrScalar]:
        number, is_scalar = len(self._plan.sources) - 1, link.kind == "dataset" and not holder.shape
        if is_scalar and is_virtual(holder):
            _reject_missing_sources(merge_traces(trace_sources(holder)).missing)
        for name in [None] * is_scalar + stored.attribute_names(holder):
            value = holder if name is None else h5a.open(holder, name)
            fingerprint = self._fingerprint(file, value)
            traits = {} if name is None else traits_of(value, self._source.paths)
            yield AttributeOrScalar(number, ValuePath(link.path, name), fingerprint, traits)

    def _fingerprint(self, file: h5py.File, holder: Any, box: Any = None) -> bytes:
        kind = holder.get_type()
        with raw.stored_values(holder, kind, box) as values:
            return raw.fingerprint(kind, values, file.id, self._source.paths)

    def _place(self, value: AttributeOrScalar) -> None:
        values, (path, attribute) = self._plan.attributes_and_scalars, value.place
        first = values.get(value.place) if value.source else values.setdefault(value.place, value)
        if first and first.fingerprint == value.fingerprint:
            return
        self._differing[value.place] = None
        for number in range(self._names, self._names + (len(self._source.names) or 1)):
            values[ValuePath(record.own_path(number, path), attribute)] = value

    def _own(self, file: h5py.File, link: Link) -> None:
        """Carry over what an earlier join set aside."""
        number, slash, rest = link.path.removeprefix(f"{record.OWN}/").partition("/")
        if link.is_object and number.isdecimal():
            path = record.own_path(self._names + int(number), slash + rest)
            for value in self._values_of(file, h5o.open(file.id, as_bytes(link.path)), link):
                self._plan.attributes_and_scalars[ValuePath(path, value.place.attribute)] = value

    def _dataset(self, file: h5py.File, dataset: h5py.Dataset, path: str) -> None:
        plan, source = self._plan, self._source
        description = stored.describe_stored(dataset, source.identity, path)
        if dataset.is_virtual:
            description = self._virtual(description)
        rows, number, traits = len(dataset), len(plan.sources) - 1, plan.traits[path]
        if path in self._shared:
            self._require_same_values(file, dataset, description)
            if number:
                return
        planned = plan.datasets.get(path)
        if planned is None or (rows and not planned.rows):
            kind, settings = dataset.id.get_type(), dataset.id.get_create_plist()
            committed = source.paths.get(stored.committed_address(kind))
            if planned:
                settings.set_attr_creation_order(planned.properties.get_attr_creation_order())
            fresh = PlannedDataset(description, kind.copy(), committed, settings, dataset.maxshape)
            fresh.starts = planned.starts if planned else []
            fresh.needs_its_chunks = _pytables.needs_its_chunks(file, path)
            planned = plan.datasets[path] = fresh
            if number:
                own = traits_of(dataset.id, source.paths)
                traits |= {key: own[key] for key in _OF_THE_ROWS}
        elif rows:
            description = self._made_to_fit(dataset, description, planned)
        starts = recorded_starts(file, path) if source.names else None
        if starts is None and self._is_joining and path not in self._shared:
            starts = [0] + [rows] * (len(source.names) - 1)
        planned.starts += [planned.rows + min(start, rows) for start in starts or ()]
        if 0 not in dataset.shape:
            written = gaps.written_regions(dataset, description)
            if fill_of(dataset.id, planned.datatype, source.paths) != traits["fill value"]:
                # Its gaps read as something else than the copy's would, so they are copied too.
                self._unlike[f"the fill value of {path!r}"] = None
                written = gaps.whole(dataset.shape)
            planned.parts.append(SourceRows(number, description, planned.rows, written))
        planned.rows += rows

    def _made_to_fit(
        self, dataset: h5py.Dataset, description: Description, planned: PlannedDataset
    ) -> Description:
        first = planned.description.origin.path
        if dataset.shape[1:] != planned.shape[1:]:
            shapes = dataset.shape[1:], planned.shape[1:]
            raise ValueError(f"it has rows of shape {shapes[0]}, but {first!r} has {shapes[1]}")
        kinds = dataset.id.get_type(), planned.datatype
        if kinds[0].equal(kinds[1]):
            return description
        ours, theirs = (kind.dtype for kind in kinds)
        if not same_type(ours, theirs):
            names = type_name(ours), type_name(theirs)
            raise ValueError(f"it has type {names[0]}, but {first!r} has {names[1]}")
        if ours.hasobject or not all(k.equal(h5t.py_create(k.dtype, logical=True)) for k in kinds):
            raise ValueError(f"it stores its type {ours} in another way than {first!r} does")
        return description.left_to_h5py("its byte order differs")

    def _require_same_values(
        self, file: h5py.File, dataset: h5py.Dataset, description: Description
    ) -> None:
        with naming_errors(description):
            found = [self._fingerprint(file, dataset.id, at) for at in covering_boxes(description)]
        if len(self._plan.sources) == 1:
            self._shared[description.name] = found
        elif found != self._shared[description.name]:
            raise ValueError(
                f"it differs from that in {self._first_path!r}, "
                "and does not run along the axis on which files are joined"
            )

    def _virtual(self, description: Description) -> Description:
        """It is left to HDF5 unless the native core gives exactly the stored bytes."""
        store = VirtualStore(description)
        _reject_missing_sources(store.list_missing_sources())
        if store.reason() or [*description.layout.fixups] != byte_swaps(store.dtype):
            return description.left_to_h5py("the core would not give its stored bytes")
        return description


def _reject_missing_sources(missing: list[str]) -> None:
    """The copy would store their fill values as data."""
    if missing:
        raise OSError(format_missing_sources(missing))


def _spelled(place: ValuePath) -> str:
    name = place.attribute
    return repr(place.path) if name is None else f"attribute {as_text(name)!r} of {place.path!r}"


def _what(entry: tuple[Any, ...] | None) -> str:
    if entry is None:
        return "no such object"
    kind, target, file = entry
    return f"a link to {file + ':' * bool(file) + target!r}" if target else f"a {kind}"
