"""Dividing one progress bar among the steps of a long task."""

from collections.abc import Callable, Iterator, Sequence

# It is told what share of a step is done. It also raises an interrupt that Python swallowed.
type Show = Callable[[float], None]


def unshown(_: float) -> None:
    """For a step that has no share of the bar."""


def counted_off[Item](items: Sequence[Item], show: Show) -> Iterator[Item]:
    """Each item counts as done once the next is asked for."""
    for done, item in enumerate(items, 1):
        yield item
        show(done / len(items))


def shares(weights: Sequence[int], show: Show) -> Iterator[Show]:
    """For each step in turn, a function to which it reports its own progress."""
    done, total = 0, sum(weights)

    def advance(share: float) -> None:
        show((done + share * weight) / total)

    for weight in weights:
        yield advance
        done += weight
