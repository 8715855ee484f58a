"""The Arrow type that holds the values of two others, and the way there."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

_UNITS = ("s", "ms", "us", "ns")
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def is_number(kind: pa.DataType) -> bool:
    return types.is_integer(kind) or types.is_floating(kind)


def common_type(first: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """None if there is none. See `may_not_fit` for the few values that it cannot hold."""
    if first == other or types.is_null(other):
        return first
    if types.is_null(first):
        return other
    both = (first, other)
    if any(map(types.is_dictionary, both)):
        return _common_categories(first, other)
    if all(map(is_number, both)):
        return _common_number(first, other)
    if all(map(types.is_decimal, both)):
        scale = max(kind.scale for kind in both)
        digits = scale + max(kind.precision - kind.scale for kind in both)
        make = pa.decimal128 if digits <= 38 else pa.decimal256
        return make(digits, scale) if digits <= 76 else None
    for is_kind in (types.is_timestamp, types.is_duration, types.is_time):
        if all(map(is_kind, both)) and getattr(first, "tz", None) == getattr(other, "tz", None):
            return max(both, key=lambda kind: _UNITS.index(kind.unit))
    if all(kind in _TEXT for kind in both):
        return pa.large_string()
    if all(kind in _BYTES or types.is_fixed_size_binary(kind) for kind in both):
        return pa.large_binary()
    return _common_container(first, other)


def may_not_fit(kind: pa.DataType, common: pa.DataType) -> bool:
    """Whether some values have no exact form in the common type, such as 2**53 + 1 as a float."""
    if kind == common or types.is_null(kind):
        return False
    if types.is_integer(kind) and is_number(common):
        unsigned = types.is_signed_integer(kind) and types.is_unsigned_integer(common)
        return kind.bit_width == 64 or unsigned
    if types.is_struct(kind):
        return any(may_not_fit(member.type, common.field(member.name).type) for member in kind)
    if _is_list(kind):
        return may_not_fit(kind.value_type, common.value_type)
    return types.is_timestamp(kind) or types.is_duration(kind) or types.is_map(kind)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values in a common type, or ArrowInvalid. Arrow's own cast cannot reorder members."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if types.is_dictionary(array.type):
        if not types.is_dictionary(kind):
            return cast(array.dictionary_decode(), kind)
    elif types.is_dictionary(kind):
        return cast(array, kind.value_type).dictionary_encode().cast(kind)
    if types.is_struct(kind):
        own = dict(zip((member.name for member in array.type), array.flatten(), strict=True))
        members = [cast(own.get(each.name, pa.nulls(len(array))), each.type) for each in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=array.is_null())
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        values = cast(array.values.slice(array.offset * size, len(array) * size), kind.value_type)
        return pa.FixedSizeListArray.from_arrays(values, type=kind, mask=array.is_null())
    if types.is_large_list(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        values = cast(array.flatten(), kind.value_type)
        return pa.LargeListArray.from_arrays(offsets, values, kind, mask=array.is_null())
    return array.cast(kind)


def list_wide_integers(column: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
    """Yield the values of each 64-bit integer leaf of `column`, as pandas converts them."""
    kind, chunks = column.type, column.chunks
    if types.is_integer(kind):
        if kind.bit_width == 64:
            yield column
    elif isinstance(kind, pa.BaseExtensionType):
        yield from list_wide_integers(
            pa.chunked_array([c.storage for c in chunks], kind.storage_type)
        )
    else:
        for index in range(kind.num_fields):
            children = [_get_child(chunk, index) for chunk in chunks]
            yield from list_wide_integers(pa.chunked_array(children, kind.field(index).type))


def _get_child(array: pa.Array, index: int) -> pa.Array:
    if types.is_struct(array.type):
        return array.field(index)
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return array.values.slice(array.offset * size, len(array) * size)
    if types.is_map(array.type) and len(array):
        return array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]
    return array.values[:0] if types.is_map(array.type) else array.flatten()


def _is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _common_number(first: pa.DataType, other: pa.DataType) -> pa.DataType:
    common = np.promote_types(first.to_pandas_dtype(), other.to_pandas_dtype())
    if common.kind != "f":
        return pa.from_numpy_dtype(common)
    # Writers choose uint64 for the shards that need it, as those of hashes do.
    if types.is_integer(first) and types.is_integer(other):
        return pa.uint64()
    return pa.float64() if common.itemsize > 4 else pa.float32()


def _common_categories(first: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """As in pandas, the first decides whether the column is a categorical."""
    both = (first, other)
    orders = {getattr(kind, "ordered", False) for kind in both}
    values = common_type(*(kind.value_type if types.is_dictionary(kind) else kind for kind in both))
    if values is None or len(orders) > 1:
        return None
    return pa.dictionary(pa.int32(), values, *orders) if types.is_dictionary(first) else values


def _common_container(first: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    both = (first, other)
    if all(map(_is_list, both)):
        values = common_type(first.value_type, other.value_type)
        size, other_size = (getattr(kind, "list_size", None) for kind in both)
        if values is None:
            return None
        return pa.list_(values, size) if size and size == other_size else pa.large_list(values)
    if all(map(types.is_map, both)):
        keys = common_type(first.key_type, other.key_type)
        items = common_type(first.item_type, other.item_type)
        return None if keys is None or items is None else pa.map_(keys, items)
    if not all(types.is_struct(k) and len({m.name for m in k}) == k.num_fields for k in both):
        return None
    members: dict[str, pa.DataType] = {}
    for member in (*first, *other):
        members[member.name] = common_type(members.get(member.name, pa.null()), member.type)
        if members[member.name] is None:
            return None
    return pa.struct(members)
