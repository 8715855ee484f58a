"""What stored values mean: from a field of raw values to a pandas array, for both formats.

A `PandasBlock` gives plain numpy values: numbers, times in UTC, Python strings, or the codes of a
categorical. Those are what joins across files. `to_pandas` then gives them their pandas type.
"""

import datetime
import re
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from h5fast._base.pickles import picklable
from h5fast._engine.field import Field
from h5fast.tables._errors import blaming, check_float_range
from h5fast.tables._fields import ConvertedField, HeldField, read_whole
from h5fast.tables._hdfstore.nodes import Node

_TIME = re.compile(r"(datetime64|timedelta64)(?:\[(s|ms|us|ns)(?:, .+)?\])?")


@picklable
class PandasBlock:
    """One column, or several of one type side by side."""

    def __init__(self, field: Any, dtype: Any = None) -> None:
        self.field = field
        self.dtype = field.dtype if dtype is None else dtype

    @property
    def width(self) -> int:
        if len(self.field.shape) not in (1, 2):
            raise ValueError(f"a block of values has the shape {self.field.shape}")
        return self.field.shape[1] if len(self.field.shape) == 2 else 1

    def column(self, place: int) -> PandasBlock:
        is_one_column = len(self.field.shape) == 1
        return self if is_one_column else PandasBlock(self.field.column(place), self.dtype)

    def as_samples(self, label: Any) -> Field:
        """One column for a `Dataset`, which has categories and periods and not their numbers."""
        if isinstance(self.dtype, pd.PeriodDtype):
            return ConvertedField(self.field, object, partial(decode_periods, self.dtype))
        if not isinstance(self.dtype, pd.CategoricalDtype):
            return self.field
        categories = self.dtype.categories
        # Labels stay integers unless one is missing, which only the codes can tell.
        if categories.dtype.kind in "iub" and (read_whole(self.field) >= 0).all():
            return _looked_up(self.field, np.append(categories, np.zeros(1, categories.dtype)))
        if categories.dtype.kind in "iu":
            check_float_range(categories, f"categorical column {label!r}")
        values = pd.Categorical.from_codes([*range(len(categories)), -1], categories)
        return _looked_up(self.field, np.asarray(values))


class ObjectBlock(PandasBlock):
    """Pickled objects, whose pandas type shows only once they are loaded."""

    def __init__(self, field: HeldField) -> None:
        self.field = field

    def column(self, place: int) -> PandasBlock:
        return self if len(self.field.shape) == 1 else ObjectBlock(self.field.column(place))

    @cached_property
    def dtype(self) -> Any:
        values = self.field.values()
        if pd.api.types.infer_dtype(values) == "string":
            return string_dtype()
        return pd.Series(values, copy=False).dtype


@picklable
class Level(NamedTuple):
    """An index, or one level of it. A `coded` level is a categorical only in how it is stored.

    pandas checks a table's frequency against the times in UTC; a `local_freq` may hold in the zone.
    """

    block: PandasBlock
    name: Any
    freq: Any = None
    coded: bool = False
    local_freq: bool = False


@picklable
class StoredFrame(NamedTuple):
    """One key of one file. Each column is a block and a place in it."""

    node: Node
    length: int
    labels: pd.Index
    columns: list[tuple[PandasBlock, int]]
    levels: list[Level]
    # Holds the name, if this is a Series.
    series: tuple[Any] | None = None
    transposed: bool = False

    def columns_in_order(self, labels: pd.Index) -> list[tuple[PandasBlock, int]]:
        """`labels` are its own, which may be in another order if none is repeated."""
        if self.labels.equals(labels):
            return self.columns
        return [self.columns[position] for position in self.labels.get_indexer(labels)]


def string_dtype() -> Any:
    """The type that this pandas gives to strings."""
    return pd.Index(["text"]).dtype


def plain_block(stored: Field, meaning: str) -> PandasBlock:
    """Values that pandas' metadata says nothing about. `meaning` is from `Node.members`."""
    if meaning == "bool":
        return PandasBlock(ConvertedField(stored, bool, partial(np.not_equal, 0)))
    if meaning == "time" and stored.dtype.itemsize == 8:
        return PandasBlock(ConvertedField(stored, np.float64, decode_seconds))
    if stored.dtype.kind not in "biufc":
        raise ValueError(f"values of the type {stored.dtype} cannot be a column")
    return PandasBlock(stored)


def typed_block(stored: Field, type_name: str, zone: Any) -> PandasBlock | None:
    """Times, periods and dates, all of which are stored as integers. None for other types."""
    time = _TIME.fullmatch(type_name)
    if time is None and type_name != "date" and not type_name.startswith(("period", "datetime")):
        return None
    if stored.dtype.kind != "i" or stored.dtype.itemsize != (4 if type_name == "date" else 8):
        raise ValueError(f"values of the type {type_name!r:.60} are stored as {stored.dtype}")
    if type_name == "date":
        return PandasBlock(ConvertedField(stored, object, decode_dates))
    if time is None:
        return period_block(stored, type_name)
    unit = time[2] or "ns"
    zoned = zone is not None and time[1] == "datetime64"
    dtype = pd.DatetimeTZDtype(unit, zone) if zoned else None
    return PandasBlock(ConvertedField(stored, f"{time[1]}[{unit}]"), dtype)


def period_block(stored: Field, freq: Any) -> PandasBlock:
    if stored.dtype != np.int64:
        raise ValueError(f"periods are stored as {stored.dtype}")
    return PandasBlock(stored, pd.PeriodDtype(freq))


def string_block(stored: Field, group: Node, missing: str | None, dtype: Any = None) -> PandasBlock:
    """Fixed-width bytes in the group's encoding, where the word `missing` stands for NaN."""
    if stored.dtype.kind != "S" and stored.shape[0]:
        raise ValueError(f"strings are stored as {stored.dtype}")
    if not isinstance(missing, str | None):
        raise ValueError(f"the mark of a missing string is {missing!r:.60}")
    encoding, errors = group.get("encoding", None) or "UTF-8", group.get("errors", "strict")
    "text".encode(encoding, errors)  # An unknown encoding fails now, not at the first read.
    dtype = string_dtype() if dtype is None else dtype
    if errors in ("surrogatepass", "surrogateescape") and isinstance(dtype, pd.StringDtype):
        dtype = pd.StringDtype("python", dtype.na_value)  # Arrow cannot hold surrogates.
    decode = partial(decode_strings, group.where, encoding, errors, missing)
    return PandasBlock(ConvertedField(stored, object, decode), dtype)


def category_block(node: Node, codes: Field, categories: pd.Index, ordered: bool) -> PandasBlock:
    if codes.dtype.kind != "i":
        raise ValueError(f"the codes of a categorical are stored as {codes.dtype}")
    # An older table cannot tell the category "nan" from a missing value.
    dtype = pd.CategoricalDtype(categories.dropna(), ordered)
    check = partial(checked_codes, node.where, len(categories))
    checked = ConvertedField(codes, codes.dtype, check)
    return PandasBlock(recoded(checked, categories, dtype.categories), dtype)


def recoded(codes: Field, old: pd.Index, new: pd.Index) -> Field:
    """Codes into `old` as codes into `new`."""
    return _looked_up(codes, np.append(new.get_indexer(old), -1))


def _looked_up(codes: Field, table: NDArray[Any]) -> Field:
    """The entries of `table` that the codes choose. The last one is for -1."""
    return ConvertedField(codes, table.dtype, partial(np.take, table))


def to_pandas(values: NDArray[Any], dtype: Any) -> Any:
    """The plain values of one column, as an array of their pandas type."""
    if isinstance(dtype, np.dtype):
        return values if dtype == values.dtype else pd.array(values, dtype).to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical.from_codes(values, dtype=dtype, validate=False)
    if values.dtype.kind == "M":
        return pd.DatetimeIndex(values.view(np.int64), dtype=dtype, copy=False).array
    if isinstance(dtype, pd.PeriodDtype):
        return pd.arrays.PeriodArray(values, dtype)
    return pd.array(values, dtype, copy=False)


@picklable
def checked_codes(where: str, count: int, codes: NDArray[Any]) -> NDArray[Any]:
    if codes.size and (int(codes.min()) < -1 or int(codes.max()) >= count):
        raise ValueError(f"{where} is damaged: a code is outside its {count} categories")
    return codes


@picklable
def decode_strings(
    where: str, encoding: str, errors: str, missing: str | None, stored: NDArray[Any]
) -> NDArray[Any]:
    with blaming(f"{where}: a string is not in the encoding {encoding}", (ValueError, LookupError)):
        words = [word.decode(encoding, errors) for word in stored.ravel().tolist()]
    values = np.fromiter(words, object, len(words))
    if missing is not None:
        values[values == missing] = np.nan
    return values.reshape(stored.shape)


@picklable
def decode_dates(ordinals: NDArray[Any]) -> NDArray[Any]:
    # The oldest stores hold POSIX times instead, which are far beyond the last ordinal.
    last = datetime.date.max.toordinal()
    dates = [
        datetime.date.fromordinal(day) if 0 < day <= last else datetime.date.fromtimestamp(day)
        for day in ordinals.ravel().tolist()
    ]
    return np.array(dates, object).reshape(ordinals.shape)


@picklable
def decode_seconds(stored: NDArray[Any]) -> NDArray[Any]:
    """PyTables packs seconds and microseconds into the halves of a 64-bit time."""
    return (stored >> 32) + 1e-6 * stored.astype(np.int32)


@picklable
def decode_periods(dtype: pd.PeriodDtype, ordinals: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(to_pandas(ordinals, dtype))
