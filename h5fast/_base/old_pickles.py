"""Loads the pickles that have no version. They name private modules, which have moved since."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from h5fast._base.pickles import KINDS, definition_of

type _State = dict[str, Any]

# The modules that they name. Each has those of its names whose kind in `pickles` is another.
MOVED: dict[str, dict[str, str]] = {
    "_array_field": {},
    "_attributes": {},
    "_catalog": {},
    "_description": {},
    "_field": {},
    "_file": {},
    "_hdf5.virtual": {"Mapping": "VirtualMapping", "Resolved": "VirtualSources"},
    "_identity": {},
    "_index": {"_rebuild": "index_from_tables"},
    "_read": {},
    "_saved_index": {"_mapped_again": "mapped_index"},
    "_stores.chunked": {"_unpickled": "native_store_from"},
    "_threads": {},
    "dask": {"_Block": "DaskBlock"},
    "tables._columns": {
        "Block": "PandasBlock",
        "Part": "StoredFrame",
        "_checked_codes": "checked_codes",
        "_dates": "decode_dates",
        "_seconds": "decode_seconds",
        "_strings": "decode_strings",
    },
    "tables._fields": {"Converted": "ConvertedField", "Held": "HeldField", "Joined": "JoinedField"},
    "tables._fixed": {"_Pickled": "PickledArray"},
    "tables._footers": {},
    "tables._joining": {"_JoinedObjects": "JoinedObjects"},
    "tables._nodes": {},
    "tables._parquet": {"Parquet": "ParquetReader"},
    "tables._parquet_field": {},
    "tables._row_groups": {},
    "tables._store": {
        "Store": "HdfReader",
        "Transposed": "TransposedReader",
        "_Piece": "PlacedBlock",
        "_periods": "decode_periods",
    },
    "training._dataset": {"Reader": "SampleReader"},
    "training._layout": {"Layout": "Footprint", "_Extent": "FieldSizes"},
    "training._order": {},
    "training._sampling": {"Files": "FileSamples", "Rows": "RowSamples"},
    "training._schedule": {},
    "training._shares": {},
    "training._state": {"Progress": "EpochProgress"},
    "xarray": {"_Store": "_NetcdfReader"},
}
STORE_ATTRIBUTES = {"about": "description"}
SCHEDULE_ATTRIBUTES = {"layout": "footprint"}


def renamed(state: _State, names: dict[str, str] = STORE_ATTRIBUTES) -> _State:
    """A state that has the new name already is not old: a subclass chose the other name."""
    names = {old: new for old, new in names.items() if new not in state}
    return {names.get(name, name): value for name, value in state.items()}


def old_name(module: str, name: str) -> Any:
    """The `__getattr__` of a module in `MOVED`, once it is given that module's name."""
    kind = MOVED[module.removeprefix("h5fast.")].get(name, name)
    if kind in getattr(sys.modules["h5fast"], "__all__", ()):
        return getattr(sys.modules["h5fast"], kind)
    if kind not in KINDS:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return definition_of(kind)


def old_names(module: str) -> Callable[[str], Any]:
    return functools.partial(old_name, module)


class _GoneModules:
    """The last of Python's finders, so that it is asked only for what no longer exists."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_gone = name.startswith("h5fast.") and name.removeprefix("h5fast.") in MOVED
        return importlib.machinery.ModuleSpec(name, self) if is_gone else None  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_names(module.__name__)


sys.meta_path.append(_GoneModules())
