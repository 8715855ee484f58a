"""What `verify` found."""

from dataclasses import dataclass, field

from h5fast._base import text

_MOST_LISTED = 20


@dataclass(frozen=True)
class Finding:
    path: str
    dataset: str | None  # None if it concerns the whole file
    cause: str = ""
    rows: tuple[int, int] | None = None  # start and stop
    chunk: tuple[int, ...] | None = None  # the coordinates of its first element

    def __str__(self) -> str:
        place = [self.path, self.dataset]
        place += [f"rows {self.rows[0]}:{self.rows[1]}"] if self.rows else []
        place += [f"chunk at {self.chunk}"] if self.chunk else []
        where = ", ".join(filter(None, place))
        return text.printable(f"{where}: {self.cause}" if self.cause else where)


@dataclass(repr=False)
class Verification:
    """True if there are no faults. Prints as a report."""

    files: int = 0
    datasets: int = 0
    chunks: int = 0
    faults: list[Finding] = field(default_factory=list)
    without_checksum: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)  # on what was not verified

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        report = []
        for title, findings, most in (
            ("No checksum, so damage could pass unseen:", self.without_checksum, _MOST_LISTED),
            ("Not verified:", self.notes, _MOST_LISTED),
            ("Faults:", self.faults, len(self.faults)),
        ):
            if findings:
                more = [f"  and {len(findings) - most:,} more"] * (len(findings) > most)
                report += [title, *(f"  {each}" for each in findings[:most]), *more, ""]
        counts = (self.files, "file"), (self.datasets, "dataset"), (self.chunks, "chunk")
        verdict = text.counted(len(self.faults), "fault") if self.faults else "No faults"
        report.append(f"{verdict} in {', '.join(text.counted(*each) for each in counts)}.")
        return text.lines(report)
