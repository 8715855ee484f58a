"""The commands' arguments and help."""

import argparse
from typing import NoReturn

import h5fast
from h5fast._base.text import printable
from h5fast.cli import _commands, _values

_EXIT_CODES = (
    "Exit codes: 0 fine, 1 a fault in the data or the disk, 2 wrong use, "
    "3 could not finish, as for lack of memory."
)


class _PrintableParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parser() -> argparse.ArgumentParser:
    purpose = "Speed up programs that use h5py, and time, explain, verify and repack HDF5 files."
    top = _PrintableParser(prog="h5fast", description=purpose, epilog=_EXIT_CODES)
    top.add_argument("--version", action="version", version=f"h5fast {h5fast.__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: _commands.Command, summary: str, more: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        made = commands.add_parser(
            run.__name__, help=summary, description=description, epilog=_EXIT_CODES
        )
        made.set_defaults(run=run)
        made.add_argument("--json", action="store_true", help="print the report as JSON")
        made.add_argument(
            "--storage-options",
            type=_values.storage_options,
            metavar="JSON",
            help="""for URLs, as in fsspec: '{"anon": true}'""",
        )
        if run is not _commands.explain:
            made.add_argument("--threads", type=int, metavar="N", help="default: all cores")
        return made

    program = commands.add_parser(
        "run",
        help="run a Python program with h5py accelerated",
        usage="h5fast run (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a Python program as if it, and each of its worker processes, began with "
        "h5fast.accelerate(). A report on its reads follows on stderr.",
        epilog="The exit code is the program's.",
    )
    program.add_argument("program", metavar="SCRIPT", help="or -m MODULE, as for python")

    bench = command(
        _commands.bench,
        "time h5fast against h5py",
        "It checks that the results are equal. Of a large dataset it reads the first 256 MiB.",
    )
    bench.add_argument("file", nargs="?", metavar="FILE", help="default: a temporary sample")
    bench.add_argument("name", nargs="?", metavar="NAME", help="default: the largest dataset")

    explain = command(
        _commands.explain,
        "say how datasets are stored and what a read costs",
        "The cost is the bytes decoded for each byte delivered. Where it is high, the report "
        "gives the repack command that mends it.",
    )
    explain.add_argument("file", metavar="FILE", help="a file, or a quoted glob")
    explain.add_argument("name", nargs="?", metavar="NAME", help="default: a table of all datasets")
    explain.add_argument(
        "--select",
        type=_values.selection,
        default=...,
        metavar="SELECTION",
        help="a read, such as '0:64,:' or '[3,1],...'; write --select=-5: if it starts with '-'",
    )

    verify = command(
        _commands.verify,
        "decode every chunk and report each bad one",
        "It also lists the datasets that have no checksum, in which damage could pass unseen.",
    )
    verify.add_argument("files", nargs="+", metavar="FILE", help="files, or quoted globs")
    verify.add_argument(
        "--against-h5py", action="store_true", help="also compare with h5py's values"
    )

    index = command(
        _commands.index,
        "build the saved index of many files",
        "Pass it as index= to h5fast.open or h5fast.Dataset, which then need not open every file.",
    )
    index.add_argument("files", nargs="+", metavar="FILE", help="files, or quoted globs")
    index.add_argument("-o", "--output", required=True, metavar="INDEX", help="the file to write")
    index.add_argument(
        "--name",
        action="append",
        dest="names",
        metavar="NAME",
        help="a dataset or a pattern; may be repeated (default: all that the files can join)",
    )

    repack = command(
        _commands.repack,
        "rechunk and recompress a file, or join many into one",
        "It writes a temporary file, checks it against the sources, and renames it. "
        "Sources are never changed.",
    )
    repack.add_argument("sources", nargs="+", metavar="SRC", help="files, or quoted globs")
    repack.add_argument("dst", metavar="DST", help="the file to write")
    repack.add_argument(
        "--chunks",
        type=_values.chunk_shape,
        default="sample",
        metavar="sample|keep|N,M,...",
        help="a chunk for each sample (the default), the source's chunks, or a shape for the "
        "datasets that have so many axes",
    )
    repack.add_argument(
        "--compression",
        choices=("gzip", "zstd", "lz4", "none"),
        default="gzip",
        help="default: gzip. For zstd and lz4, h5py needs hdf5plugin; h5fast does not",
    )
    repack.add_argument("--force", action="store_true", help="replace DST if it exists")
    return top
