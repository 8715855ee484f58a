"""Which files a name leads through, and where HDF5 looks for a file that another one names."""

import ctypes
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import h5py
from h5py import h5o, h5p

from h5fast._base.errors import overlooking
from h5fast._base.names import as_bytes, as_text
from h5fast._hdf5.library import HDF5_ERRORS, call
from h5fast._hdf5.opening import opening_of
from h5fast._storage.identity import FileIdentity
from h5fast._storage.paths import absolute
from h5fast._storage.urls import Url

_LINK_PREFIX = "HDF5_EXT_PREFIX"
# `H5L_elink_traverse_t`. Its texts are a link's own file and group, and its target's file and name.
_Crossing = ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_char_p] * 4, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
)


def short_name(name: str) -> str:
    """What HDF5 looks for in each folder."""
    return os.path.basename(name) if os.path.isabs(name) else name


def search_places(holder: str, wanted: str, variable: str) -> list[str]:
    """Where HDF5 looks for a file that the one at `holder` names, in its order.

    `variable` is the environment variable that lists further folders.
    """
    folders = (
        *filter(None, os.environ.get(variable, "").split(os.pathsep)),
        os.path.dirname(holder),
        os.getcwd(),
        os.path.dirname(os.path.realpath(holder)),
    )
    places = [os.path.join(os.getcwd(), folder, short_name(wanted)) for folder in folders]
    return list(dict.fromkeys([wanted] * os.path.isabs(wanted) + places))


def linked_file(holder: str, wanted: str) -> str | None:
    """The file that an external link in the file `holder` leads to."""
    return next(filter(os.path.isfile, search_places(holder, wanted, _LINK_PREFIX)), None)


def source_places(holder: str, file: str, prefix: str = "") -> list[str]:
    """HDF5 does not tell which file it took. `prefix` has `${ORIGIN}` filled in."""
    if file == ".":
        return [holder]
    places = search_places(holder, file, "HDF5_VDS_PREFIX")
    if prefix:
        places.insert(os.path.isabs(file), absolute(os.path.join(prefix, short_name(file))))
    return places


def source_names(properties: Any) -> list[tuple[str, str]]:
    """The file and the dataset of each mapping, as they are stored."""
    return [
        (properties.get_virtual_filename(i), as_text(properties.get_virtual_dsetname(i)))
        for i in range(properties.get_virtual_count())
    ]


def spelled_out(name: str, block: int = 0) -> str:
    """In a source's name, `%b` stands for the number of a block, and `%%` for `%`."""
    if "%" not in name:
        return name
    return re.sub("%[%b]", lambda found: str(block) if found[0] == "%b" else "%", name)


def sources_by_block(file: str, name: str) -> Iterator[tuple[str, str]]:
    """What a mapping's names stand for. A pattern has no end: stop at the first that is missing."""
    is_pattern = spelled_out(f"{file} {name}", 0) != spelled_out(f"{file} {name}", 1)
    for block in itertools.count() if is_pattern else [0]:
        yield spelled_out(file, block), spelled_out(name, block)


def is_same_file(one: str | None, other: str | None) -> bool:
    """False unless both exist."""
    if isinstance(one, Url) or isinstance(other, Url):
        return one == other
    if not (one and other and os.path.exists(one) and os.path.exists(other)):
        return False
    return os.path.samefile(one, other)


def follow(group: Any, name: bytes) -> tuple[Any, list[tuple[str, str]]]:
    """The object that a name leads to, or None; and the external links on the way.

    Each link is given as the file that holds it and the file that it names.
    """
    crossed: list[tuple[str, str]] = []

    def cross(holder: bytes, _group: bytes, wanted: bytes, *_: object) -> int:
        crossed.append((absolute(holder), os.fsdecode(wanted)))
        return 0

    access, callback = h5p.create(h5p.LINK_ACCESS), _Crossing(cross)
    call("H5Pset_elink_cb", "watch external links", access, callback, None)
    with overlooking(*HDF5_ERRORS):
        return h5o.open(group, name, access), crossed
    return None, crossed


def files_behind(file: h5py.File, name: str, end: str | None = None) -> list[FileIdentity]:
    """Each file but `end` that an external link on the way to `name` leads into.

    For a link that finds no file, it gives the places where one could appear, as absent files.
    """
    files: list[FileIdentity] = []
    crossed = follow(file.id, as_bytes(name))[1]
    if opening := opening_of(file.id):
        # With those that earlier names led to, which does no harm.
        return [each for each in opening.reached.values() if crossed and each.path != end]
    for holder, wanted in crossed:
        if (found := linked_file(holder, wanted)) is None:
            files += map(FileIdentity.absent, search_places(holder, wanted, _LINK_PREFIX))
        elif not is_same_file(found, end):
            with overlooking(OSError):
                files.append(FileIdentity.of(found))
    return files
