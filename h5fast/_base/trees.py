"""The one rule for traversing and rebuilding nested containers, such as samples and batches.

The *nodes* of a tree are lists, tuples, mappings and dataclass instances. Any other value is a
*leaf*. Rebuilding a node keeps its type and never modifies the original.
"""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, Literal

import h5py

type NodeKind = Literal["sequence", "mapping", "dataclass"]


def _classify_type(value_type: type) -> NodeKind | None:
    """Return None for the type of a leaf."""
    if issubclass(value_type, list | tuple):
        return "sequence"
    if issubclass(value_type, dict | UserDict):
        return "mapping"
    if issubclass(value_type, Mapping):
        # Traversing a file handle (h5fast.File, NpzFile, xarray.Dataset) would read the file.
        is_file_handle = hasattr(value_type, "close") or issubclass(value_type, h5py.Group)
        return None if is_file_handle else "mapping"
    is_handle = value_type.__module__.partition(".")[0] == "h5fast"  # such as a `Part`
    return "dataclass" if dataclasses.is_dataclass(value_type) and not is_handle else None


get_node_kind: Callable[[type], NodeKind | None] = functools.lru_cache(256)(_classify_type)


def get_children(value: Any) -> Mapping[Any, Any] | None:
    """Return the children of a node by key, field name or index, or None for a leaf."""
    if type(value) is dict:
        return value
    match get_node_kind(type(value)):
        case "sequence":
            return dict(enumerate(value))
        case "mapping":
            return value
        case "dataclass":
            # Attributes that `__post_init__` adds differ among samples too.
            names = [field.name for field in dataclasses.fields(value)]
            names += getattr(value, "__dict__", ())
            # A field with init=False can be unset.
            return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuild_node(node: Any, children: dict[Any, Any]) -> Any:
    """Return a copy of `node` with `children`, whose keys are those of `get_children(node)`."""
    if type(node) is dict:
        return children
    match get_node_kind(type(node)):
        case "sequence":
            return _rebuild_sequence(node, list(children.values()))
        case "mapping":
            return _rebuild_mapping(node, children)
    # Not `dataclasses.replace`: `__post_init__` expects one sample's values, and has already run.
    result = copy.copy(node)
    for name, child in children.items():
        object.__setattr__(result, name, child)
    return result


def map_tree(function: Callable[[Any], Any], tree: Any, leaf_type: type | tuple[type, ...]) -> Any:
    """Return `tree` with `function(leaf)` in place of each instance of `leaf_type`.

    A dict or UserDict is always copied, so that a transform may assign to it. Any other node is
    returned as it is if none of its children is replaced.
    """
    if type(tree) is dict:
        return {key: map_tree(function, child, leaf_type) for key, child in tree.items()}
    if isinstance(tree, leaf_type):
        return function(tree)
    if (kind := get_node_kind(type(tree))) is None:
        return tree
    if kind == "sequence":
        items = [map_tree(function, child, leaf_type) for child in tree]
        return tree if all(map(operator.is_, items, tree)) else _rebuild_sequence(tree, items)
    original = dict((get_children(tree) or {}).items())
    children = {key: map_tree(function, child, leaf_type) for key, child in original.items()}
    is_unchanged = all(map(operator.is_, children.values(), original.values()))
    if is_unchanged and not isinstance(tree, dict | UserDict):
        return tree
    return rebuild_node(tree, children)


def _rebuild_sequence(node: Any, items: list[Any]) -> Any:
    if type(node) is list:
        return items
    if isinstance(node, tuple):
        return node._make(items) if hasattr(node, "_make") else tuple(items)
    result = copy.copy(node)
    result[:] = items
    return result


def _rebuild_mapping(node: Any, children: dict[Any, Any]) -> Any:
    """Follow torch's `default_collate`: copy and assign, else construct, else return a dict."""
    # Assigning to h5py's attributes would write to the file, and a proxy cannot be pickled.
    if isinstance(node, h5py.AttributeManager | MappingProxyType):
        return children
    with contextlib.suppress(TypeError):
        if not isinstance(node, MutableMapping):
            return type(node)(children)
        result = _copy_mapping(node)
        for key, child in children.items():
            result[key] = child
        return result
    return children


def _copy_mapping(node: Any) -> Any:
    """Return a shallow copy that does not share the containers in which `node` stores its items."""
    result = copy.copy(node)
    if isinstance(node, dict | UserDict):
        return result
    state: Any = object.__getstate__(result)  # a pair if the class has slots
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, value in list((attributes or {}).items()):
            if isinstance(value, MutableMapping | list):
                object.__setattr__(result, name, _copy_mapping(value))
    return result
