"""Pickles that name no private module, so that code can move while checkpoints stay good.

Each object is pickled as the format's version, its kind and its attributes. A kind is a name in
`_HOMES`, and pickle finds the way back through the public `File`. Moving a class changes only that
table. Renaming it, or changing what it holds, needs a new `VERSION` and an entry in `old_pickles`.
"""

import copyreg
import functools
import importlib
import pickle
from typing import Any

VERSION = 3

_HOMES = {
    "_storage.identity": "FileIdentity",
    "_storage.urls": "Secret Url",
    "_storage.remote.file_objects": "FileObject",
    "_model.description": "Description Layout",
    "_model.index": "index_from_tables",
    "_model.selection": "Selection",
    "_engine.field": "Chunking",
    "_hdf5.attributes": "Attributes",
    "_hdf5.netcdf": "open_netcdf",
    "_hdf5.virtual": "VirtualMap VirtualMapping VirtualSources",
    "_hdf5.virtual_table": "MappingTable",
    "_stores.array_field": "ArrayField",
    "_stores.base": "Element",
    "_stores.joined": "JoinedStore",
    "_stores.lazy": "LazyStore",
    "_stores.narrowing": "_Stack",
    "_stores.native": "native_store_from",
    "_stores.through_h5py": "H5pyStore",
    "_stores.virtual": "VirtualStore",
    "_stores.witnesses": "Witnesses",
    "_catalog.saved": "mapped_index",
    "_handles.parts": "Part Parts",
    "_handles.views": "FieldsView StringView TypeView",
    "tables._fields": "ConvertedField HeldField JoinedField",
    "tables._frame": "is_empty_table",
    "tables._watched": "WatchedField",
    "tables._hdfstore.columns": "Level ObjectBlock PandasBlock StoredFrame "
    "checked_codes decode_dates decode_periods decode_seconds decode_strings",
    "tables._hdfstore.fixed": "PickledArray",
    "tables._hdfstore.joining": "JoinedObjects",
    "tables._hdfstore.nodes": "Node",
    "tables._hdfstore.reader": "HdfReader TransposedReader PlacedBlock",
    "tables._hdfstore.verifier": "StoreVerifier",
    "tables._parquet.field": "ParquetField",
    "tables._parquet.footers": "Shard",
    "tables._parquet.partial_labels": "PartialIndex",
    "tables._parquet.reader": "ParquetReader",
    "tables._parquet.row_groups": "RowGroups",
    "training._order.schedule": "Schedule",
    "training._order.shares": "Pass",
    "training._order.state": "EpochProgress",
    "training._order.weights": "Weights",
    "training._samples.closures": "load_closure",
    "training._samples.evidence": "Evidence",
    "training._samples.field_reader": "SampleReader",
    "training._samples.footprint": "FieldSizes Footprint Groups",
    "training._samples.function_reader": "FunctionReader",
    "training._samples.sampling": "FileSamples ListedWindows RowSamples Windows",
    "dask": "DaskBlock",
    "xarray": "_NetcdfReader _NoValues _Values",
}
KINDS = {kind: f"h5fast.{home}" for home, kinds in _HOMES.items() for kind in kinds.split()}


def picklable[Picklable](definition: Picklable) -> Picklable:
    """Marks a class, with its subclasses, or a function that a handle can hold."""
    if isinstance(definition, type):
        definition.__reduce_ex__ = _reduced  # type: ignore[assignment, method-assign]
        return definition
    return functools.update_wrapper(_Function(definition), definition)  # type: ignore[arg-type, return-value]


def publish(package: dict[str, Any]) -> None:
    """Has pickles, and help, name each thing in a package's `__all__` by that package."""
    for name in package["__all__"]:
        package[name].__module__ = package["__name__"]


class _Function(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _way_back(), (VERSION, self.func.__name__, "itself")


def _reduced(self: object, _: int) -> Any:
    reduced: Any = object.__reduce_ex__(self, pickle.DEFAULT_PROTOCOL)
    if isinstance(reduced, str):
        return reduced
    make, arguments, *state = reduced
    how = "new" if make is copyreg.__newobj__ else "call"  # type: ignore[attr-defined]
    if how == "new":
        make, *arguments = arguments
    name = getattr(make, "__name__", "")
    kind = name if name in KINDS and KINDS[name] == make.__module__ else make
    return _way_back(), (VERSION, kind, how, *arguments), *state


@functools.cache
def _way_back() -> Any:
    return importlib.import_module("h5fast").File._unpickled


def definition_of(kind: str) -> Any:
    return getattr(importlib.import_module(KINDS[kind]), kind)


def unpickled(version: int, kind: Any, how: str, *arguments: Any) -> Any:
    """`kind` is a name, or else a class that is public or the user's own."""
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"this was pickled in format {version}, which this h5fast does not know; upgrade h5fast"
        )
    make = definition_of(kind) if isinstance(kind, str) else kind
    if how == "itself":
        return make
    if how != "new":
        return make(*arguments)
    instance = make.__new__(make, *arguments)
    if version == 2 and hasattr(make, "_set_version_2_state"):
        # pickle looks up `__setstate__` on the instance, so this precedes a subclass's own too.
        vars(instance)["__setstate__"] = functools.partial(_migrate_state, instance)
    return instance


def _migrate_state(instance: Any, state: Any) -> None:
    del vars(instance)["__setstate__"]
    instance._set_version_2_state(state)
