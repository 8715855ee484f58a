"""Finds Parquet files, without pyarrow."""

import os
from typing import BinaryIO

from h5fast._storage import expand, storage_of
from h5fast._storage.paths import Paths, name_below, natural_key
from h5fast._storage.urls import StorageOptions, Url

# The second marks an encrypted footer, which pyarrow then explains.
_MAGIC = (b"PAR1", b"PARE")
# Writers keep their markers, checksums and unfinished output under such names.
_NOT_DATA = ("_", ".")


def is_parquet(paths: Paths, options: StorageOptions = None) -> bool:
    """Whether the first file, or any file of a folder, holds Parquet."""
    return starts_as_parquet(expand(paths, options)[0])


def starts_as_parquet(path: str) -> bool:
    return any(has_magic(storage_of(shard).open_bytes(shard)) for shard in shards_of(path))


def has_magic(file: BinaryIO) -> bool:
    with file:
        return file.read(4) in _MAGIC


def shards_of(path: str) -> list[str]:
    """The file itself, or the data files anywhere below a folder, in natural order."""
    if isinstance(path, Url):
        return _remote_shards(path)
    if not os.path.isdir(path):
        return [path]
    names = [name for name in os.listdir(path) if not name.startswith(_NOT_DATA)]
    below = [os.path.join(path, name) for name in sorted(names, key=natural_key)]
    return [shard for each in below for shard in shards_of(each)]


def _remote_shards(folder: Url) -> list[str]:
    from h5fast._storage.remote import files_below

    if (files := files_below(folder)) is None:
        return [folder]
    levels = {file: name_below(folder, file).split("/") for file in files}
    # Some writers mark a folder with an empty object of its name.
    data = (
        file
        for file in files
        if not file.endswith("/") and not any(name.startswith(_NOT_DATA) for name in levels[file])
    )
    return sorted(data, key=lambda file: list(map(natural_key, levels[file])))
