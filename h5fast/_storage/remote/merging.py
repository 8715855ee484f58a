"""Turning wanted ranges of a file into requests. Pure geometry."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Transfer[Tag](NamedTuple):
    start: int
    stop: int
    pieces: list[tuple[int, int, Tag]]


def transfers[Tag](
    wanted: Iterable[tuple[int, int, Tag]], gap: int, largest: int
) -> Iterator[Transfer[Tag]]:
    """Long ranges are cut, and those at most `gap` apart are joined. Each piece keeps its tag."""
    pieces = [
        (at, min(at + largest, stop), tag)
        for start, stop, tag in wanted
        for at in range(start, stop, largest)
    ]
    pieces.sort(key=lambda piece: piece[0])
    first = end = 0
    for number, (start, stop, _) in enumerate(pieces):
        if number > first and (start > end + gap or stop - pieces[first][0] > largest):
            yield Transfer(pieces[first][0], end, pieces[first:number])
            first, end = number, 0
        end = max(end, stop)
    if pieces:
        yield Transfer(pieces[first][0], end, pieces[first:])
