"""Reading a repacked file's record of its sources. docs/reference/formats.md has the format."""

import h5py
from h5py import h5f

from h5fast._base.names import as_bytes
from h5fast._hdf5.external import readable

SOURCES_GROUP = "h5fast_sources"
SOURCES_VERSION = 1


def may_have_record(file: h5f.FileID) -> bool:
    """Only the link is looked for, which costs little enough for every opening."""
    return file.links.exists(SOURCES_GROUP.encode())


def recorded_names(file: h5py.File) -> list[bytes]:
    """Those of the files that it was joined from, if it was."""
    return list(readable(file[SOURCES_GROUP]["names"])[()]) if _has_record(file) else []


def recorded_starts(file: h5py.File, name: str) -> list[int] | None:
    """The first row of each source within a dataset; None if that was not joined."""
    ranges = file.get(as_bytes(f"{SOURCES_GROUP}/rows{name}")) if _has_record(file) else None
    return readable(ranges)[:, 0].tolist() if isinstance(ranges, h5py.Dataset) else None


def _has_record(file: h5py.File) -> bool:
    version = file[SOURCES_GROUP].attrs.get("version") if SOURCES_GROUP in file else None
    if version is not None and version != SOURCES_VERSION:
        raise ValueError(
            f"{file.filename!r} was repacked in format {version}; upgrade h5fast to read it"
        )
    return version is not None
