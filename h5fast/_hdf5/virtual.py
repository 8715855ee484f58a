"""Resolving a virtual dataset to the blocks that it maps, as reads meet them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5s
from h5py._objects import phil

from h5fast._base.errors import (
    FileChangedError,
    NotNativeError,
    overlooking,
    raise_unless_from_file,
)
from h5fast._base.old_pickles import old_names
from h5fast._base.pickles import picklable
from h5fast._hdf5.describer import Describer
from h5fast._hdf5.files import asking, exists, identity_of, may_change, opened, opened_as, reopened
from h5fast._hdf5.library import HDF5_ERRORS
from h5fast._hdf5.links import source_names, source_places, spelled_out
from h5fast._hdf5.virtual_blocks import (
    VirtualBlock,
    any_overlap,
    box_combs,
    comb,
    combs,
    near_pairs,
)
from h5fast._hdf5.virtual_table import MappingTable, mapping_table
from h5fast._model.description import Description, Shape
from h5fast._model.selection import Integers
from h5fast._storage import for_each_file
from h5fast._storage.identity import FileIdentity
from h5fast._storage.urls import Url

__getattr__ = old_names(__name__)


@picklable
class VirtualMapping(NamedTuple):
    """The elements of `target` are those of `origin` in a source, both in C order."""

    target: VirtualBlock
    # Its place among the sources; if it is missing, what it is called; None if only HDF5 knows.
    source: int | str | None
    origin: VirtualBlock
    reason: str | None = None  # why h5py reads it; the blocks are then ()


@picklable
class VirtualSources(NamedTuple):
    """What a virtual dataset is made of."""

    sources: list[Description]
    missing: list[str]
    mappings: list[VirtualMapping]
    fill: bytes
    reason: str | None  # why h5py reads it


@picklable
class VirtualMap:
    """The mappings of one dataset, by number. Each source is opened once, when first asked for."""

    def __init__(self, description: Description, known: VirtualSources | None = None) -> None:
        self._description = description
        self.sources: list[Description] = []
        self._reason = description.layout.reason
        self._table: MappingTable | None = None
        self._names: list[tuple[str, str]] = []  # if there is no table
        self._targets: dict[int, VirtualBlock | None] = {}
        self._mappings: dict[int, VirtualMapping] = {}
        self._found: dict[tuple[str, str], int | str] = {}
        self._files: dict[str, tuple[FileIdentity, bool] | None] = {}  # and whether it is writable
        rank = len(description.shape or ())
        if known:
            self.sources, self._mappings = known.sources, dict(enumerate(known.mappings))
            self._targets = {number: each.target for number, each in self._mappings.items()}
            self.combs = combs([each.target for each in known.mappings], rank)
            vars(self).update(fill=known.fill, _overlaps=False, whole=known)
            return
        if rank and description.nbytes and not description.writable:
            with _noting_reason("its mappings cannot be listed") as reasons:
                self._table = mapping_table(description)
            self._reason = self._reason or next(iter(reasons), None)
        if self._table is None:
            with reopened(description) as dataset:
                self._names = source_names(dataset.id.get_create_plist())
            boxes = np.full((len(self._names), rank, 2), [0, 2**62])
        else:
            boxes = self._table.boxes
        # A comb is that of its box, until its target is decoded.
        self.combs = box_combs(boxes)

    def target(self, number: int) -> VirtualBlock | None:
        """None if it is no block, so that any position in its box may be one of its own."""
        if number not in self._targets:
            block = None
            with _noting_reason():
                block = self._decoded_target(number)
                self.combs[number] = list(map(comb, block))
            self._targets[number] = block
        return self._targets[number]

    def resolve(self, numbers: Sequence[int]) -> tuple[list[VirtualMapping], str | None]:
        """These mappings, and why h5py must do a read that meets them all."""
        if any(number not in self._mappings for number in numbers):
            self._find_remote_files(numbers)
            with phil, contextlib.ExitStack() as stack:
                files = _OpenFile(stack)
                for number in numbers:
                    if number not in self._mappings:
                        self._mappings[number] = self._mapping(number, files)
        mappings = [self._mappings[number] for number in numbers]
        reason = self._reason or next((each.reason for each in mappings if each.reason), None)
        # Where blocks overlap, the last one wins, and threads would race.
        if not reason and len(numbers) > 1 and self._overlaps:
            reason = "its blocks overlap"
        return mappings, reason

    @cached_property
    def whole(self) -> VirtualSources:
        """It opens every source."""
        mappings, reason = self.resolve(range(len(self.combs)))
        missing = [each.source for each in mappings if isinstance(each.source, str)]
        if not reason and self.fill is None:
            reason = "h5py does not report its fill value exactly"
        fill = b"" if reason else self.fill or b""
        return VirtualSources(self.sources, list(dict.fromkeys(missing)), mappings, fill, reason)

    @cached_property
    def fill(self) -> bytes | None:
        """One element; empty if it is zero, and None if only HDF5 knows it."""
        with reopened(self._description) as dataset, _noting_reason():
            properties = dataset.id.get_create_plist()
            if properties.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
                return b""
            if not h5py.check_string_dtype(self._description.dtype):
                value = np.zeros(1, self._description.dtype)
                properties.get_fill_value(value)
                return value.tobytes()
        return None

    @cached_property
    def _overlaps(self) -> bool:
        if next(near_pairs(self.combs), None) is None:
            return False
        return any_overlap(list(filter(None, map(self.target, range(len(self.combs))))))

    def _find_remote_files(self, numbers: Sequence[int]) -> None:
        """Side by side, and before h5py's lock is taken."""
        if not isinstance(holder := self._description.file.path, Url):
            return

        def find(name: str) -> tuple[FileIdentity, bool] | None:
            found = (url := holder.beside(name)) and FileIdentity.of_any(url)
            if not found or found.size < 0:
                return None
            # This brings the metadata of one source. What fails here is met again in its turn.
            with overlooking(*HDF5_ERRORS):
                asking(found, lambda file, _: _described(Describer(file, found), wanted[name]))
            return found, False

        wanted = {
            spelled_out(file): spelled_out(name) for file, name in map(self._source_name, numbers)
        }
        names = list(wanted.keys() - self._files.keys() - {"."})
        with for_each_file(find, names, holder) as found:
            self._files.update(zip(names, found, strict=True))

    def _source_name(self, number: int) -> tuple[str, str]:
        return self._table.source_name(number) if self._table else self._names[number]

    def _decoded_target(self, number: int) -> VirtualBlock:
        if self._table is None:
            raise NotNativeError(self._reason)
        shape = self._description.shape or ()
        return _block(self._table.target(number, shape), shape)

    def _mapping(self, number: int, files: _OpenFile) -> VirtualMapping:
        source = None
        with _noting_reason("its sources cannot be resolved") as reasons:
            source = self._source(number, files)
            target = self.target(number) or self._decoded_target(number)
            if isinstance(source, str):
                return VirtualMapping(target, source, ())
            return VirtualMapping(
                target, source, self._origin(number, self.sources[source], target)
            )
        return VirtualMapping((), source, (), reasons[0])

    def _origin(self, number: int, source: Description, target: VirtualBlock) -> VirtualBlock:
        if source.layout.reason or source.layout.kind == "virtual":
            cause = source.layout.reason or "it is virtual too"
            raise NotNativeError(f"h5py must read its source {source.name!r}: {cause}")
        own = self._description
        if source.dtype != own.dtype or source.layout.fixups != own.layout.fixups:
            raise NotNativeError(f"HDF5 converts the type of its source {source.name!r}")
        assert self._table and source.shape
        origin = _block(self._table.origin(number, source.shape), source.shape)
        if [len(a) for a in origin if len(a) != 1] != [len(a) for a in target if len(a) != 1]:
            raise NotNativeError("it gives a source another shape")
        return origin

    def _source(self, number: int, files: _OpenFile) -> int | str:
        if os.environ.get("HDF5_VDS_PREFIX"):
            raise NotNativeError("HDF5_VDS_PREFIX decides where its sources are")
        key = self._source_name(number)
        if key not in self._found:
            if "%" in "/".join(key).replace("%%", ""):
                raise NotNativeError("its sources are named by a pattern")
            path, name = map(spelled_out, key)
            if path not in self._files:
                self._files[path] = files.find(self._description, path)
            place = self._files[path]
            if source := place and _described(files.open(*place), name):
                self.sources.append(source)
                self._found[key] = len(self.sources) - 1
            else:
                self._found[key] = f"{name!r} in {path!r}"
        return self._found[key]


@contextlib.contextmanager
def _noting_reason(failure: str = "") -> Iterator[list[str]]:
    """What leaves a read to h5py ends the block, and its reason is put into the list."""
    reasons: list[str] = []
    try:
        yield reasons
    except FileChangedError:
        raise
    except NotNativeError as error:
        reasons.append(str(error))
    except HDF5_ERRORS as error:
        raise_unless_from_file(error)
        reasons.append(f"{failure}: {error}")


def _described(describe: Describer, name: str) -> Description | None:
    return describe.if_here(name) or (describe(name) if exists(describe.file, name) else None)


class _OpenFile:
    """The file of the latest source stays open, since the next one is often in it too."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._describer: Describer | None = None

    def find(self, holder: Description, name: str) -> tuple[FileIdentity, bool] | None:
        """The file that the virtual dataset calls so, and whether it is writable."""
        if name == ".":
            return holder.file, holder.writable
        assert not isinstance(holder.file.path, Url)  # its files were found beforehand
        for path in filter(os.path.exists, source_places(holder.file.path, name)):
            file = self._enter(opened(path))
            self._describer = Describer(file, identity_of(file, path))
            return self._describer.identity, may_change(file.id)
        return None

    def open(self, identity: FileIdentity, writable: bool) -> Describer:
        if self._describer is None or self._describer.identity != identity:
            self._describer = Describer(self._enter(opened_as(identity, writable)), identity)
        return self._describer

    def _enter(self, opening: contextlib.AbstractContextManager[h5py.File]) -> h5py.File:
        self._describer = None
        self._stack.close()
        return self._stack.enter_context(opening)


def _block(space: h5s.SpaceID, shape: Shape) -> VirtualBlock:
    if space.get_select_type() == h5s.SEL_ALL:
        return tuple(map(range, shape))
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise NotNativeError("it maps an irregular selection")
    slab = space.get_regular_hyperslab()
    if len(slab[0]) != len(shape):
        raise NotNativeError("it maps a selection of another rank")
    axes: list[range | Integers] = []
    for start, stride, count, block, length in zip(*slab, shape, strict=True):
        if start + (count - 1) * stride + block > length:
            raise NotNativeError("it maps a selection that is unlimited or lies past the end")
        if count == 1 or stride == block:
            axes.append(range(start, start + count * block))
        elif block == 1:
            axes.append(range(start, start + count * stride, stride))
        else:
            axes.append((start + stride * np.arange(count)[:, None] + np.arange(block)).ravel())
    return tuple(axes)
