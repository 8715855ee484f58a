"""One schema for all Parquet shards, with the pandas metadata that goes with it."""

import functools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from h5fast._base.errors import overlooking
from h5fast.tables._errors import cannot_join
from h5fast.tables._parquet.arrow_types import common_type, is_number
from h5fast.tables._parquet.footers import Shard

_ARROW_BACKED = "[pyarrow]"

# A shard, and the type that one column has there.
type _Typed = tuple[Shard, pa.DataType]


class JoinedSchema:
    """Every column of any shard, in a type that holds it. An unreadable one has the null type."""

    def __init__(self, shards: list[Shard]) -> None:
        each = [shard.fields() for shard in shards]
        # `numbered` has the own index of each shard that lacks the stored one, by its place.
        lead, self.numbered = _index_holder(shards, each)
        self.stored_index = _stored_index(lead)
        # Why each such column cannot be read.
        self.unreadable: dict[str, str] = {}
        # The columns whose type in some shard is not the common one, and what pandas is told.
        self.widened: dict[str, str] = {}
        # Arrow-backed columns whose types pandas writes but cannot parse.
        self.arrow_backed: set[str] = set()
        in_pandas = list(map(_dtype_names, shards))
        indexed = [i for i in range(len(shards)) if i not in self.numbered]
        duplicates = _find_duplicate_names(shards)
        fields = {}
        for name in dict.fromkeys(name for own in each for name in own):
            places = indexed if name in self.stored_index else range(len(shards))
            kinds = [(shards[i], each[i][name].type) for i in places if name in each[i]]
            if name in duplicates:
                common = duplicates[name]
            elif len(kinds) < len(places):
                first = places[0]
                other = next(i for i in places if (name in each[i]) != (name in each[first]))
                difference = f"only one of them has the columns {[name]}"
                common = cannot_join(shards[first].identity, shards[other].identity, difference)
            else:
                common = _common_type(name, kinds)
            if isinstance(common, str):
                self.unreadable[name], common, self.widened[name] = common, pa.null(), "object"
            else:
                names = [in_pandas[i].get(name) for i in places]
                # One shard's integers may be of a pandas type that holds nulls, and another's not.
                may_mix = len(set(names)) > 1 and pa.types.is_integer(common)
                if may_mix or any(kind != common for _, kind in kinds):
                    self.widened[name] = _dtype_name(name, kinds, names, common)
            field = next(own[name] for own in each if name in own)
            fields[name] = field.with_type(common).with_nullable(True)
        with lead.reading_metadata():
            self.schema = pa.schema(fields.values(), self._metadata(lead, fields))

    def _metadata(self, lead: Shard, fields: dict[str, pa.Field]) -> dict[bytes, Any] | None:
        """That of one shard, with pandas types that suit all shards.

        pyarrow parses the type of every column, wanted or not, and stops at one that it cannot.
        """
        if (described := lead.schema.pandas_metadata) is None:
            return lead.schema.metadata
        is_known = functools.cache(_is_known_to_pandas)
        for name, entry in _entries(described):
            entry["numpy_type"] = dtype_name = self.widened.get(name, entry["numpy_type"])
            if is_known(dtype_name):
                continue
            entry["numpy_type"] = "object"
            if dtype_name.endswith(_ARROW_BACKED):
                self.arrow_backed.add(name)
            elif not (name in fields and isinstance(fields[name].type, pa.BaseExtensionType)):
                self.unreadable[name] = (
                    f"{lead.identity.path!r}: the column {name!r} has the type "
                    f"{dtype_name!r:.60}, which pandas does not know"
                )
        return {**lead.schema.metadata, b"pandas": json.dumps(described)}


def misfit(shards: list[Shard], shard: Shard, name: str, cause: Exception) -> ValueError:
    """The error for values of one shard that the common type cannot hold."""
    kinds = [(each, each.fields()[name].type) for each in shards if name in each.fields()]
    own = next(pair for pair in kinds if pair[0] is shard)
    other = next(pair for pair in kinds if pair[1] != own[1] and not pa.types.is_null(pair[1]))
    first, second = (pair for pair in kinds if pair is own or pair is other)
    return ValueError(f"{_other_types(name, first, second)}, and no type holds both: {cause}")


def range_index(shard: Shard, length: int) -> pd.RangeIndex:
    """The index that a shard's metadata describes, if that fits the number of rows."""
    with shard.reading_metadata():
        for entry in (shard.schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(entry, dict):
                span = range(entry["start"], entry["stop"], entry["step"])
                if len(span) == length:
                    return pd.RangeIndex.from_range(span, name=entry["name"])
    return pd.RangeIndex(length)


def _find_duplicate_names(shards: list[Shard]) -> dict[str, str]:
    """Return an error message for each name that several columns of one shard have."""
    return {
        name: f"{shard.identity.path!r} has {count} columns named {name!r}; select other columns"
        for shard in shards
        if len(shard.leaves) < len(shard.schema)
        for name, count in Counter(shard.schema.names).items()
        if count > 1
    }


def _stored_index(shard: Shard) -> list[str]:
    with shard.reading_metadata():
        described = (shard.schema.pandas_metadata or {}).get("index_columns", [])
        names = shard.fields()
        return [name for name in described if isinstance(name, str) and name in names]


def _index_holder(
    shards: list[Shard], each: list[dict[str, pa.Field]]
) -> tuple[Shard, dict[int, pd.RangeIndex]]:
    """The shard whose metadata describes all, and the indexes of those that store none."""
    if all(own.keys() == each[0].keys() for own in each):
        return shards[0], {}
    indexes = [_stored_index(shard) for shard in shards]
    lead = next((i for i, names in enumerate(indexes) if names), 0)
    numbered = {
        i: range_index(shard, sum(shard.group_rows()))
        for i, shard in enumerate(shards)
        if indexes[lead] and not indexes[i] and each[i].keys().isdisjoint(indexes[lead])
    }
    return shards[lead if numbered else 0], numbered


def _common_type(name: str, kinds: list[_Typed]) -> pa.DataType | str:
    """The type that holds the column of every shard, or why there is none."""
    witness = kinds[0]
    known = witness[1]
    for other in kinds[1:]:
        common = common_type(known, other[1])
        if common is None:
            # pandas stores a column of NaN as floats, whatever the other shards hold.
            with_values = [pair for pair in kinds if not pair[0].holds_only_nulls(name)]
            if len(with_values) == len(kinds):
                return _other_types(name, witness, other)
            return _common_type(name, with_values or kinds[:1])
        if common != known:
            known, witness = common, other
    if known == pa.uint64() and any(least < 0 for least, _ in _extremes(name, kinds)):
        return pa.int64()
    return known


def _extremes(name: str, kinds: list[_Typed]) -> Iterator[list[int]]:
    """The least and the greatest integer of each row group, where the footers have them."""
    for shard, kind in kinds:
        for number in range(shard.footer.num_row_groups if pa.types.is_integer(kind) else 0):
            if (ends := shard.extremes(number, name)) is not None:
                yield ends.to_pylist()


def _dtype_names(shard: Shard) -> dict[str, str]:
    with shard.reading_metadata():
        entries = _entries(shard.schema.pandas_metadata or {})
        return {name: str(entry["numpy_type"]) for name, entry in entries}


def _dtype_name(
    name: str, kinds: list[_Typed], names: list[str | None], common: pa.DataType
) -> str:
    """What to tell pandas of a column whose types differ: one shard's name could narrow it."""
    pairs = zip(kinds, names, strict=True)
    found = [(kind, own) for (_, kind), own in pairs if own and not pa.types.is_null(kind)]
    if any(own.endswith(_ARROW_BACKED) for _, own in found):
        return f"{common}{_ARROW_BACKED}"
    if is_number(common):
        # Beside a shard of nulls, pandas would make floats of integers, and round the large ones.
        would_round = any(not is_number(kind) for _, kind in kinds) and any(
            max(map(abs, ends)) > 2**53 for ends in _extremes(name, kinds)
        )
        is_nullable = any(own.startswith(("Int", "UInt", "Float")) for _, own in found)
        if not (would_round or is_nullable):
            return "object"  # pyarrow then goes by the values.
        return common.to_pandas_dtype().__name__.capitalize().replace("Ui", "UI")
    is_text = common == pa.large_string()
    fitting = (own for kind, own in found if kind == common or (is_text and kind == pa.string()))
    return next(fitting, "object")


def _entries(described: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    columns = described.get("columns", [])
    return [(entry.get("field_name") or entry["name"], entry) for entry in columns]


def _is_known_to_pandas(dtype_name: str) -> bool:
    with overlooking(TypeError, ValueError, NotImplementedError):
        pd.api.types.pandas_dtype(dtype_name)
        return True
    return False


def _other_types(name: str, first: _Typed, other: _Typed) -> str:
    shown = str if str(first[1]) != str(other[1]) else _with_parameters
    types = f"is {shown(first[1])} in the first and {shown(other[1])} in the second"
    return cannot_join(first[0].identity, other[0].identity, f"the column {name!r} {types}")


def _with_parameters(kind: pa.DataType) -> str:
    is_extension = isinstance(kind, pa.ExtensionType)
    return str(kind.to_pandas_dtype()) if is_extension else repr(kind)
