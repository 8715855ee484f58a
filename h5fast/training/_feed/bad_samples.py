"""What errors="skip" does about the samples that a batch has left out."""

from collections.abc import Sequence

from h5fast._base.errors import warn
from h5fast.training._feed.feeds import Feed
from h5fast.training._feed.tasks import Outcome, Task
from h5fast.training._order.mixing import Permutation, derive_key
from h5fast.training._order.schedule import Schedule
from h5fast.training._order.shares import Pass
from h5fast.training._samples.calls import Failure

_MOST_WARNINGS = 5  # In one pass.
_MOST_TRIES = 1000


def warn_of(skipped: Sequence[Failure], earlier: int, schedule: Schedule, current: Pass) -> None:
    for count, (place, error) in enumerate(
        skipped[: max(_MOST_WARNINGS - earlier, 0)], earlier + 1
    ):
        (index,) = schedule.order(current).take(place, place + 1)
        last = ". Others of this pass are only counted, in loader.stats" * (count == _MOST_WARNINGS)
        warn(f"skipped sample {index}: {type(error).__name__}: {error}{last}")


def stand_in(feed: Feed, failure: Failure, schedule: Schedule, current: Pass) -> Outcome:
    """A batch of one healthy sample, so that this rank takes the step that the others do.

    It is sought all over the epoch, since bad samples tend to lie together.
    """
    order, length = schedule.order(current), schedule._sample_order.length
    key = derive_key(current.seed, current.epoch, failure.place)
    places = Permutation(length, key).take(0, min(length, _MOST_TRIES))
    for place in map(int, places):
        span = (place, place + 1)
        outcome = feed.make(Task(current.seed, current.epoch, (span,), order.take(*span)))
        if not outcome.skipped:
            return outcome
    failure.error.add_note(
        f'errors="skip" found no healthy sample among {len(places)} from all over the epoch'
    )
    return Outcome(error=failure.error)
