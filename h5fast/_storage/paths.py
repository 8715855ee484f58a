"""Paths as text: what users write, and how files sort."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import IO

from h5fast._storage.urls import Url, folder_of, is_url, plain_name, root_of

type PathLike = str | bytes | os.PathLike[str]
type Source = PathLike | IO[bytes]  # a path, a glob, a URL or a file object
type Paths = Source | Iterable[Source]

_DIGITS = re.compile(r"([0-9]+)")


def natural_key(text: str) -> list[object]:
    """Sorts `part-2` before `part-10`."""
    pieces: list[object] = _DIGITS.split(text)
    pieces[1::2] = map(int, pieces[1::2])  # type: ignore[arg-type]
    return pieces


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def absolute(path: PathLike) -> str:
    """The same file after a change of working directory."""
    text = os.fsdecode(path)
    if text.startswith("~") and not os.path.exists(text):
        text = os.path.expanduser(text)
    # Dropping `link/..` would name another folder.
    return str(Path(text).absolute()) if ".." in text else os.path.abspath(text)


def real(path: str) -> str:
    """The same for all the names of a local file."""
    return path if isinstance(path, Url) else os.path.realpath(path)


def common_folder(paths: Sequence[str]) -> str:
    if not isinstance(paths[0], Url):
        return os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))])
    levels = zip(min(paths).split("/")[:-1], max(paths).split("/")[:-1], strict=False)
    name = "/".join(level for level, _ in takewhile(lambda pair: pair[0] == pair[1], levels))
    return folder_of(name if name.startswith(root_of(paths[0])) else "", paths)  # type: ignore[arg-type]


def below(folder: str, path: str) -> str:
    """What `within` turns back into `path`. csrc/storage/listed.h has the same rule."""
    name = path.removeprefix(os.path.join(folder, ""))
    return path if name.startswith("/") or is_url(name) else name


def name_below(folder: str, path: str) -> str:
    """Of a file in that folder, as a copy on a disk would be called."""
    return plain_name(folder, path[len(folder) :].lstrip("/"))


def within(folder: str, name: str) -> str:
    if isinstance(folder, Url):
        return folder.at(name if is_url(name) else os.path.join(folder, name))
    return os.path.join(folder, name)
