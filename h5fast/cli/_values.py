"""Selections, chunk shapes and options as they are typed. They are parsed, never evaluated."""

import contextlib
import json
import re
from argparse import ArgumentTypeError
from typing import Any

_INTEGER = r"\s*[-+]?[0-9]+(?:_[0-9]+)*\s*"
_BOUND = rf"(?:{_INTEGER}|\s*)"
_ENTRY = re.compile(
    rf"(?:(?P<slice>{_BOUND}:{_BOUND}(?::{_BOUND})?)|(?P<integer>{_INTEGER})"
    rf"|\s*\[(?P<list>{_INTEGER}(?:,{_INTEGER})*)\]\s*|\s*\.\.\.\s*)(?:,\s*|\Z)",
    re.ASCII,
)


def selection(text: str) -> tuple[Any, ...]:
    """Integers, slices, `...` and lists of integers, with commas between them."""
    entries: list[Any] = []
    at = 0
    while at < len(text) or not entries:
        if not (found := _ENTRY.match(text, at)):
            raise ArgumentTypeError(
                f"cannot read {text!r} as a selection; write one like '0:64,:' or '[3,1],...,::2'"
            )
        if found["slice"]:
            bounds = found["slice"].split(":")
            entries.append(slice(*(int(each) if each.strip() else None for each in bounds)))
        elif found["list"]:
            entries.append([int(each) for each in found["list"].split(",")])
        else:
            entries.append(int(found["integer"]) if found["integer"] else ...)
        at = found.end()
    return tuple(entries)


def chunk_shape(text: str) -> str | tuple[int, ...]:
    if text in ("sample", "keep"):
        return text
    if not re.fullmatch(rf"{_INTEGER}(?:,{_INTEGER})*", text, re.ASCII):
        raise ArgumentTypeError(f"{text!r} is not 'sample', 'keep' or a shape such as 1,256")
    return tuple(map(int, text.split(",")))


def storage_options(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    # The text is not repeated, since it may hold a secret.
    raise ArgumentTypeError("""it must be a JSON object, such as '{"anon": true}'""")
