"""Copies what a pandas store says about one key out of h5py, without interpreting it."""

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5t

from h5fast._base.errors import NotNativeError, overlooking
from h5fast._base.text import listing
from h5fast._hdf5.describe import describe_held
from h5fast._hdf5.files import opened_as
from h5fast._hdf5.types import byte_swaps, fixups_for
from h5fast._model.description import Description
from h5fast._storage.identity import FileIdentity

_NUMBERS = (h5t.INTEGER, h5t.FLOAT, h5t.ENUM)


class CopiedNode(NamedTuple):
    """A group or a dataset."""

    name: str
    attributes: dict[str, Any]
    children: dict[str, CopiedNode]
    # Each member of a table, or "" for an array: "bool", "time" or "" for any other type.
    members: dict[str, str]
    # None for a group or a pickle.
    description: Description | None = None


def copy_key(identity: FileIdentity, key: str | None) -> CopiedNode | None:
    """The node of one key, or None if the file holds nothing at all."""
    path = identity.path
    with opened_as(identity) as file:
        if not len(file) and "pandas_type" not in file.attrs:
            return None
        if key is None:
            keys = _keys(file)
            if len(keys) != 1:
                problem = "needs a `key`" if keys else "is not a pandas store"
                raise ValueError(f"{path!r} {problem}; {_choices(keys)}")
            key = keys[0]
        found = file.get(key or "/")
        if found is None or not (_is_key(found) or _is_table(found)):
            raise KeyError(f"no DataFrame or Series {key!r} in {path!r}; {_choices(_keys(file))}")
        node = _copy(found)
        categories = found.get("meta") if isinstance(found, h5py.Group) else None
        if "table" in node.children and isinstance(categories, h5py.Group):
            for name in categories:
                if (series := categories.get(f"{name}/meta")) is not None:
                    node.children[f"meta/{name}"] = _copy(series)
    return node


def find_pickle(identity: FileIdentity, name: str) -> Description:
    """A VLArray, whose one row is a pickle."""
    with opened_as(identity) as file:
        dataset = file[name]
        if dataset.shape != (1,) or h5py.check_vlen_dtype(dataset.dtype) != np.uint8:
            raise ValueError("it is not one pickle")
        return describe_held(dataset, walk=False)


def _is_table(item: Any) -> bool:
    is_list = isinstance(item, h5py.Dataset) and item.id.rank == 1
    return is_list and item.id.get_type().get_class() == h5t.COMPOUND


def _is_key(item: Any) -> bool:
    is_group = isinstance(item, h5py.Group)
    return is_group and ("pandas_type" in item.attrs or _is_table(item.get("table")))


def _keys(file: h5py.File) -> list[str]:
    """The keys that pandas lists, without those that only hold another's categories."""
    keys = ["/"] if _is_key(file) else []
    file.visititems(lambda _, item: keys.append(item.name) if _is_key(item) else None)
    owners = set(keys)
    nested = (key for key in keys if key.endswith("/meta") and "/meta/" in key)
    categories = {key for key in nested if key.rsplit("/", 3)[0] in owners}
    return [key for key in keys if key not in categories]


def _choices(keys: list[str]) -> str:
    return f"its keys are: {listing(keys)}" if keys else "it has no keys"


def _copy(item: Any) -> CopiedNode:
    node = CopiedNode(item.name, _attributes(item), {}, {})
    if isinstance(item, h5py.Group):
        for name in item:
            if isinstance(child := item.get(name), h5py.Dataset):
                node.children[name] = _copy(child)
        return node
    kind = item.id.get_type()
    if kind.get_class() == h5t.VLEN:
        return node
    node.members[""] = _meaning(kind)
    if kind.get_class() == h5t.COMPOUND:
        for number in sorted(range(kind.get_nmembers()), key=kind.get_member_offset):
            name = kind.get_member_name(number).decode()
            node.members[name] = _meaning(kind.get_member_type(number))
    # h5py has no dtype for HDF5's time, and cannot convert the one-bit booleans of PyTables 3.12.
    as_stored = any(node.members.values())
    dtype = _with_time_as_integers(kind).dtype if as_stored else _with_whole_strings(item)
    return node._replace(description=describe_held(item, dtype, walk=False))


def _with_whole_strings(item: Any) -> np.dtype[Any] | None:
    """The type in which to take the stored bytes, where h5py would end a string at its first NUL.

    PyTables does not, and pandas gives the whole string back.
    """
    with overlooking(NotNativeError):
        if set(fixups_for(item.id.get_type(), item.dtype)) - set(byte_swaps(item.dtype)):
            return item.dtype
    return None


def _attributes(item: Any) -> dict[str, Any]:
    """The numbers and strings among the attributes. Users may have added others."""
    found = {}
    for name in item.attrs:
        if name.startswith("FIELD_") and name.endswith(("_FILL", "_NAME")):
            continue
        attribute = item.attrs.get_id(name)
        kind = attribute.get_type()
        is_text = kind.get_class() == h5t.STRING
        if attribute.shape is None:
            found[name] = ""
        elif attribute.shape == () and kind.get_class() == h5t.BITFIELD:
            stored = np.zeros((), attribute.dtype)
            attribute.read(stored, mtype=kind)
            found[name] = stored.item()
        elif attribute.shape == () and (is_text or kind.get_class() in _NUMBERS):
            value = item.attrs[name]
            value = value.item() if isinstance(value, np.generic) else value
            if isinstance(value, bytes) and kind.get_cset() == h5t.CSET_UTF8:
                value = value.decode(errors="surrogateescape")
            found[name] = value
    return found


def _meaning(kind: Any) -> str:
    if kind.get_class() == h5t.ARRAY:
        return _meaning(kind.get_super())
    return {h5t.BITFIELD: "bool", h5t.TIME: "time"}.get(kind.get_class(), "")


def _with_time_as_integers(kind: Any) -> Any:
    """The same layout in types that h5py has a dtype for."""
    if kind.get_class() == h5t.TIME:
        # Nor does it give that type's byte order, which is the lowest bit of its class flags.
        return h5t.py_create(f"{'>' if kind.encode()[3] & 1 else '<'}i{kind.get_size()}")
    if kind.get_class() == h5t.ARRAY:
        return h5t.array_create(_with_time_as_integers(kind.get_super()), kind.get_array_dims())
    if kind.get_class() != h5t.COMPOUND:
        return kind
    record = h5t.create(h5t.COMPOUND, kind.get_size())
    for number in range(kind.get_nmembers()):
        member = _with_time_as_integers(kind.get_member_type(number))
        record.insert(kind.get_member_name(number), kind.get_member_offset(number), member)
    return record
