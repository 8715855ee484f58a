"""What a survey of the sources yields: all that the new file will hold, but for the values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._hdf5.tree import Link
from h5fast._model.description import Description, Layout, Shape
from h5fast._storage.identity import FileIdentity
from h5fast.tools._progress import Show, shares

type Regions = NDArray[np.int64]  # for each region, its starts and its stops on all axes
type Traits = dict[str, Any]  # by what a message calls them


class SourceFile(NamedTuple):
    identity: FileIdentity
    writable: bool
    paths: dict[int, str]  # of its objects, by address
    names: list[bytes]  # of the files that it was joined from; empty if it was not


class ValuePath(NamedTuple):
    """Where an attribute is, or a dataset without axes."""

    path: str
    attribute: bytes | None


class AttributeOrScalar(NamedTuple):
    """A value that is copied in one piece, and never joined with another."""

    source: int
    place: ValuePath  # in that source
    fingerprint: bytes
    traits: Traits  # of an attribute


class SourceRows(NamedTuple):
    """The rows that one source gives to a planned dataset."""

    source: int
    description: Description
    top: int  # where its first row goes
    written: Regions  # all else reads as the planned dataset's fill value


@dataclass
class PlannedDataset:
    """A dataset with axes, made of the rows of each source or of the first one's alone."""

    # These are of the first part with rows.
    description: Description
    datatype: Any  # h5t.TypeID
    committed: str | None  # the path of its type, if that is an object
    properties: Any  # h5p.PropDCID
    maxshape: tuple[int | None, ...]

    parts: list[SourceRows] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the first row of each named source
    rows: int = 0
    needs_its_chunks: bool = False
    new_layout: Layout = field(init=False)  # chosen once all the parts are known

    @property
    def is_written(self) -> bool:
        return any(len(part.written) for part in self.parts)

    @property
    def shape(self) -> Shape:
        return (self.rows, *(self.description.shape or ())[1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.datatype.get_size()

    @property
    def limits(self) -> tuple[int | None, ...]:
        """The shape to which the new dataset may grow."""
        rows, *others = self.maxshape
        return (rows if rows is None else max(rows, self.rows), *others)

    @property
    def old_filters(self) -> set[int]:
        parts = [part.description for part in self.parts] or [self.description]
        return {number for description in parts for number, _ in description.layout.filters}


@dataclass
class RepackPlan:
    links: list[Link] = field(default_factory=list)  # of the first source
    sources: list[SourceFile] = field(default_factory=list)
    datasets: dict[str, PlannedDataset] = field(default_factory=dict)
    # By their place in the new file.
    attributes_and_scalars: dict[ValuePath, AttributeOrScalar] = field(default_factory=dict)
    traits: dict[str, Traits] = field(default_factory=dict)  # of the objects, by path
    warnings: list[str] = field(default_factory=list)

    @property
    def is_joined(self) -> bool:
        return len(self.sources) > 1 or bool(self.sources[0].names)

    def written_datasets(self, show: Show) -> Iterator[tuple[PlannedDataset, Show]]:
        """Each with its share of the progress."""
        written = [planned for planned in self.datasets.values() if planned.is_written]
        return zip(written, shares([planned.nbytes for planned in written], show), strict=True)
