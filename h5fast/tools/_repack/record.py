"""Writing the group in which a joined file records its sources."""

import os

import h5py
import numpy as np

from h5fast._base.errors import overlooking
from h5fast._base.names import as_bytes
from h5fast._hdf5.repack_record import SOURCES_GROUP, SOURCES_VERSION
from h5fast._hdf5.tree import address_of
from h5fast._storage.paths import below, common_folder
from h5fast._storage.urls import plain_name
from h5fast.tools._repack.output import DiskReserve
from h5fast.tools._repack.plan import RepackPlan

RECORD = f"/{SOURCES_GROUP}"
OWN = f"{RECORD}/own"


def is_within(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group}/")


def own_path(number: int, path: str) -> str:
    """Where a source's value goes if it differs from the first source's."""
    return f"{OWN}/{number}{path}".rstrip("/")


def source_names(plan: RepackPlan) -> list[bytes]:
    paths = [source.identity.path for source in plan.sources]
    folder = common_folder(paths)
    return [
        name
        for source, path in zip(plan.sources, paths, strict=True)
        for name in source.names or [os.fsencode(plain_name(folder, below(folder, path)))]
    ]


def write_record(file: h5py.File, plan: RepackPlan, disk: DiskReserve) -> None:
    names = source_names(plan)
    record = file.create_group(RECORD)
    record.attrs["version"] = SOURCES_VERSION
    with disk.taken(len(names), sum(map(len, names))):
        record.create_dataset("names", data=names, dtype=h5py.string_dtype())
    rows = record.create_group("rows")
    for path, planned in plan.datasets.items():
        if len(planned.starts) == len(names):
            stops = [*planned.starts[1:], planned.rows]
            rows[as_bytes(path[1:])] = np.array([planned.starts, stops], np.int64).T
    # A dataset's ranges must be found under each of its names.
    paths_at = {address_of(file, link.path): link.path for link in plan.links if link.is_object}
    for link in plan.links:
        if link.kind in ("alias", "soft"):
            with overlooking(KeyError, RuntimeError):
                target = paths_at[h5py.h5o.get_info(file.id, as_bytes(link.path)).addr]
                rows[as_bytes(link.path[1:])] = file[as_bytes(f"{RECORD}/rows{target}")]
