"""Files that shaped an array or a table but that no read fetches from, so none sees them change.

They are the members of a join that had no rows, and the files that its links passed through or
did not find.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from h5fast._base.errors import changed
from h5fast._base.pickles import picklable
from h5fast._hdf5.files import reopened
from h5fast._model.description import Description
from h5fast._model.index import Index
from h5fast._storage.identity import FileIdentity
from h5fast._stores.revalidate import revalidate_files

# There may be thousands, so pauses hold the checks to this fraction of the time.
_FRACTION_OF_TIME = 0.01
_LONGEST_PAUSE = 1.0
FILES_A_TURN = 32


@picklable
class Witnesses:
    # The index that can verify these files' metadata, and their numbers in it. A pickle drops both.
    _index: Index | None = None
    _numbers: Sequence[int] = ()

    def __init__(
        self,
        files: Sequence[FileIdentity],
        being_written: Sequence[Description] = (),
        is_unchanged: Callable[[str], bool] | None = None,
    ) -> None:
        """Without an index, `is_unchanged(path)` verifies a file that has a new ctime."""
        self.files = list(files)
        self._is_unchanged = is_unchanged
        self._being_written = being_written
        self._due = 0.0
        self._turn = 0

    @staticmethod
    def of(index: Index) -> Witnesses:
        numbers, being_written = [], []
        for number in np.flatnonzero(np.diff(index.bounds) == 0).tolist():
            if (part := index.part(number)).writable:
                being_written.append(part)
            else:
                numbers += index.parts[["origin", "file"]][number].item()
        files = {index.identity(number): number for number in (*numbers, *index.link_files)}
        witnesses = Witnesses(list(files), being_written)
        witnesses._index, witnesses._numbers = index, list(files.values())
        return witnesses

    def __bool__(self) -> bool:
        return bool(self.files or self._being_written)

    def __reduce__(self) -> tuple[Any, ...]:
        return Witnesses, (self.files, self._being_written, self._is_unchanged)

    def check(self) -> None:
        """Raise `FileChangedError` if one has changed. Of many, each call takes the next few."""
        start = time.monotonic()
        if start < self._due:
            return
        turn = self._turn
        for position, file in enumerate(self.files[turn : turn + FILES_A_TURN], turn):
            file.check()
            if self._is_unchanged and (current := file.get_current()) is not file:
                if not self._is_unchanged(file.path):
                    raise changed(file.path)
                self.files[position] = current
        if self._index:
            numbers = self._numbers[turn : turn + FILES_A_TURN]
            revalidate_files(self._index, numbers)
            for number in numbers:
                self._index.verify_file(number)
        for part in self._being_written:
            with reopened(part):
                pass
        self._turn = turn + FILES_A_TURN if turn + FILES_A_TURN < len(self.files) else 0
        end = time.monotonic()
        self._due = end + min((end - start) / _FRACTION_OF_TIME, _LONGEST_PAUSE)
