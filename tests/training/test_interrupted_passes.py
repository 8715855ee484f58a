"""An interrupt at any point of `next()` loses no batch, and does not block the next pass."""

import itertools
import os
import signal
import sys

import pytest
import shards
from shards import flat

from h5fast import Dataset, Loader


def get_next_with_interrupt(iterator, event_index):
    """Raise `KeyboardInterrupt` at one of the points where CPython runs signal handlers.

    Return the batch in a list, which is empty if it was interrupted, and the number of points.
    """
    counter, pid = itertools.count(), os.getpid()

    def raise_at_event(frame, event, argument):
        is_handler_point = event in ("call", "c_return") and frame.f_globals is not globals()
        if is_handler_point and os.getpid() == pid and next(counter) == event_index:
            raise KeyboardInterrupt

    batches = []
    sys.setprofile(raise_at_event)
    try:
        batches.append(iterator.__next__())
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return batches, next(counter)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", [0, 1, 3])
@pytest.mark.parametrize("kind", ["fields", "function", "workers"])
def test_interrupt_loses_no_batch(tmp_path, kind, step):
    dataset = Dataset(shards.write(tmp_path, [8], chunk=4), "id")
    if kind != "fields":
        dataset = Dataset.from_function(int, 8)
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())

    def run_pass(event_index):
        loader = Loader(dataset, 2, workers=int(kind == "workers"))
        iterator = iter(loader)
        batches = list(itertools.islice(iterator, step))
        more_batches, event_count = get_next_with_interrupt(iterator, event_index)
        batches += more_batches
        if not more_batches:
            assert loader.state_dict()["unread"] == [[2 * step, 8]]
        assert flat([*batches, *iterator]) == list(range(8))
        assert loader.epoch == 1
        assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == signal_mask
        return event_count

    event_count = run_pass(-1)
    max_runs = 4 if kind == "workers" else 25
    for event_index in range(0, event_count, -(-event_count // max_runs)):
        run_pass(event_index)
