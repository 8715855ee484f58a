"""What `Dataset` and `Loader` need from a source of rows."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast._engine.work import Work
from h5fast._model.selection import Integers


@picklable
class Chunking(NamedTuple):
    """Which rows are decoded together.

    Stretch `i` covers rows `bounds[i]` to `bounds[i + 1]`, in chunks of `chunk_rows[i]` rows that
    start at its first row. Where a row can be fetched alone, `chunk_rows` is 1.
    """

    bounds: Integers
    chunk_rows: Integers


class Field(Protocol):
    """Rows of one shape and type. A field pickles, survives a fork and is shared by threads."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, then the shape of one."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of every row, in native byte order."""

    def segments(self) -> Integers:
        """The first row of each file, then the number of rows. No window crosses one."""

    def chunking(self) -> Chunking: ...

    def fingerprint(self) -> str:
        """Tells this data from other data, and stays the same when the files are copied."""

    def gather(self, work: Work, starts: Integers, counts: Integers, out: NDArray[Any]) -> None:
        """Arrange that `work` puts `counts[i]` rows from each `starts[i]` into `out`, in order.

        `out` is C-contiguous, with `counts.sum()` rows. Runs may overlap and come in any order.
        All the gathers of one `Work` together decode each chunk at most once.
        """
