"""`Frame` and `read_frame`, over a reader of either format."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from h5fast._base.errors import raise_unless_from_file, require
from h5fast._base.pickles import picklable
from h5fast._base.text import listing
from h5fast._base.threads import resolve_threads
from h5fast._engine.field import Field
from h5fast._model.rows import Rows, select_rows
from h5fast._storage import expand
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import Paths
from h5fast._storage.urls import StorageOptions
from h5fast._stores.witnesses import Witnesses
from h5fast.tables._shards import starts_as_parquet
from h5fast.tables._watched import WatchedField

if TYPE_CHECKING:
    import pandas as pd


class TableReader(Protocol):
    """The chosen columns of some files. A column is known by its position in `labels`."""

    length: int
    labels: pd.Index
    index_names: list[Hashable]
    empty_files: Sequence[FileIdentity]

    def check(self) -> None:
        """Raise unless the files can join in the chosen columns and the index."""
        return None

    def narrow(self, positions: list[int]) -> None:
        """Keep only these columns. Called at most once, before any read."""

    def dtypes(self) -> list[Any]: ...

    def read(self, rows: Rows, threads: int) -> pd.DataFrame | pd.Series: ...

    def field(self, position: int) -> Field: ...


@picklable
class Frame:
    """A pandas store's key, or Parquet data, from which any rows can be read as a DataFrame.

    Several files join, one below the other. A Frame keeps no file open, and is safe to share
    between threads, to fork and to pickle.
    """

    _empty_files: Witnesses | None = None

    def __init__(
        self,
        paths: Paths,
        key: str | None = None,
        *,
        columns: Iterable[Hashable] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._attach(paths, key, storage_options)
        if columns is not None:
            one_label = isinstance(columns, str) or not isinstance(columns, Iterable)
            labels: Iterable[Any] = [columns] if one_label else columns
            labels = [label for label in labels if not self._names_index(label)]
            positions = [position for label in labels for position in self._locate(label)]
            self._source.narrow(list(dict.fromkeys(positions)))
        self._source.check()

    def _attach(self, paths: Paths, key: str | None, options: StorageOptions) -> None:
        self._paths = expand(paths, options)
        self._source = _open(self._paths, key)
        if self._source.empty_files:
            self._empty_files = Witnesses(
                self._source.empty_files, (), partial(is_empty_table, key)
            )

    def __len__(self) -> int:
        return self._source.length

    @property
    def columns(self) -> pd.Index:
        return self._source.labels.view()

    @property
    def dtypes(self) -> pd.Series:
        """The type of each column, whichever rows are read."""
        return require("pandas", "pandas").Series(self._source.dtypes(), self.columns, object)

    def __getitem__(self, rows: Any) -> pd.DataFrame | pd.Series:
        return self.read(rows)

    def read(self, rows: Any = ..., *, threads: int | None = None) -> pd.DataFrame | pd.Series:
        """The rows of a slice, a list in any order, or a mask. A stored Series gives a Series."""
        if self._empty_files:
            self._empty_files.check()
        return self._source.read(select_rows(rows, len(self)), resolve_threads(threads))

    def field(self, column: Hashable) -> Field:
        """One column as numpy rows, for `Dataset` and `Loader`."""
        if self._names_index(column):
            raise KeyError(
                f"{column!r} is the index of {self._name()}, and a sample holds only columns; "
                "save the frame after reset_index()"
            )
        positions = self._locate(column)
        if len(positions) > 1:
            raise KeyError(f"{column!r} names {len(positions)} columns of {self._name()}")
        field = self._source.field(positions[0])
        return WatchedField(field, self._empty_files) if self._empty_files else field

    def __repr__(self) -> str:
        return f"<h5fast.Frame {self._name()}: {len(self)} rows, {len(self.columns)} columns>"

    def _name(self) -> str:
        others = len(self._paths) - 1
        return repr(self._paths[0]) + (f" and {others} more" if others else "")

    def _names_index(self, label: Hashable) -> bool:
        source = self._source
        named = label is not None and isinstance(label, Hashable) and label in source.index_names
        return named and label not in source.labels

    def _locate(self, label: Hashable) -> list[int]:
        labels = self._source.labels
        if not isinstance(label, Hashable):
            raise TypeError(f"{label!r} cannot be the label of a column")
        if label not in labels:
            raise KeyError(f"no column {label!r} in {self._name()}; there are: {listing(labels)}")
        found = labels.get_loc(label)
        return [found] if isinstance(found, int) else np.arange(len(labels))[found].ravel().tolist()


def read_frame(
    paths: Paths,
    key: str | None = None,
    *,
    rows: Any = ...,
    columns: Iterable[Hashable] | None = None,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> pd.DataFrame | pd.Series:
    """Read what `pandas.read_hdf` or `pandas.read_parquet` would, or some rows and columns of it.

    `key` names the object in a store, and may be left out when there is only one. `rows` is a
    slice, a list of positions in any order, or a mask.
    """
    frame = Frame(paths, key, columns=columns, storage_options=storage_options)
    return frame.read(rows, threads=threads)


def frame_for_fields(paths: Paths, options: StorageOptions = None) -> Frame:
    """Only for `Frame.field`: the shards need agree only in the columns that it is asked for."""
    frame = Frame.__new__(Frame)
    frame._attach(paths, None, options)
    return frame


@picklable
def is_empty_table(key: str | None, path: str) -> bool:
    try:
        if starts_as_parquet(path):
            return not _open([path], key).length
        from h5fast.tables._hdfstore.reader import is_empty_store

        return is_empty_store(path, key)
    except (KeyError, ValueError) as error:
        raise_unless_from_file(error)
        return False


def _open(paths: list[str], key: str | None) -> TableReader:
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a str, not {key!r}; columns are chosen with `columns=`")
    if starts_as_parquet(paths[0]):
        if key is not None:
            raise ValueError(
                f"{paths[0]!r} is Parquet, which has no keys such as {key!r}; "
                "columns are chosen with `columns=`"
            )
        require("pyarrow", "parquet")
        require("pandas", "parquet")
        from h5fast.tables._parquet.reader import ParquetReader

        return ParquetReader(paths)
    require("pandas", "pandas")
    from h5fast.tables._hdfstore.reader import open_store

    return open_store(paths, key)
