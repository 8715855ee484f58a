"""A field of a table that has files without rows."""

from typing import Any

from numpy.typing import NDArray

from h5fast._engine.field import Field
from h5fast._engine.work import Work
from h5fast._model.selection import Integers
from h5fast._stores.witnesses import Witnesses
from h5fast.tables._fields import ConvertedField


class WatchedField(ConvertedField):
    """Another field's values, for as long as the empty files stay empty."""

    def __init__(self, base: Field, empty_files: Witnesses) -> None:
        super().__init__(base, base.dtype)
        self._empty_files = empty_files

    @property
    def supports_replace(self) -> bool:
        return getattr(self._base, "supports_replace", False)

    @property
    def allocate(self) -> Any:
        return self._base.allocate  # type: ignore[attr-defined]

    def gather(
        self, work: Work, starts: Integers, counts: Integers, out: NDArray[Any], **options: Any
    ) -> None:
        self._empty_files.check()
        self._base.gather(work, starts, counts, out, **options)
