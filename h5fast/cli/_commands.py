"""Each command: a call to a public function, and its report."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import h5fast
from h5fast import tools
from h5fast._base import text
from h5fast._base.interrupts import stopping_on_signals
from h5fast._base.progress import on_terminal
from h5fast._storage.urls import shown

FINE, FAULT, WRONG_USE, UNFINISHED = range(4)


class CommandResult(NamedTuple):
    text: str
    data: Any  # for `--json`
    code: int = FINE


type Command = Callable[[Namespace], CommandResult]


def _storage(options: Namespace) -> dict[str, Any]:
    return {"storage_options": options.storage_options}


def _pace(options: Namespace) -> dict[str, Any]:
    return {"threads": options.threads, "progress": on_terminal(), **_storage(options)}


def bench(options: Namespace) -> CommandResult:
    report = tools.compare_speed(options.file, options.name, **_pace(options))
    return CommandResult(str(report), asdict(report), FINE if report.equal else FAULT)


def explain(options: Namespace) -> CommandResult:
    if options.name is None:
        overview = tools.explain_file(
            options.file, options.select, progress=on_terminal(), **_storage(options)
        )
        return CommandResult(str(overview), asdict(overview))
    report = h5fast.explain(options.file, options.name, options.select, **_storage(options))
    return CommandResult(str(report), asdict(report))


def verify(options: Namespace) -> CommandResult:
    report = h5fast.verify(options.files, against_h5py=options.against_h5py, **_pace(options))
    return CommandResult(
        str(report), {"ok": report.ok, **asdict(report)}, FINE if report else FAULT
    )


def index(options: Namespace) -> CommandResult:
    shapes = h5fast.build_index(options.files, options.output, options.names, **_pace(options))
    rows = [("", name, text.sides(shape)) for name, shape in shapes.items()]
    output = shown(options.output)
    report = text.lines([f"Wrote {output}, the index of:", *text.table(rows)])
    return CommandResult(report, {"index": output, "shapes": shapes})


def repack(options: Namespace) -> CommandResult:
    choices = options.chunks, options.compression, options.force
    # A scheduler's SIGTERM then removes the temporary file too.
    with stopping_on_signals():
        report = h5fast.repack(options.sources, options.dst, *choices, **_pace(options))
    return CommandResult(str(report), asdict(report))
