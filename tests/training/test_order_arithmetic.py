"""The orders and the ranks' shares, without any file."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from h5fast.training._order.mixing import Permutation, derive_key
from h5fast.training._order.orders import ChunkShuffle
from h5fast.training._order.shares import Pass, cut, total, whole
from h5fast.training._samples.footprint import Groups


def positions(spans):
    return [position for start, stop in spans for position in range(start, stop)]


@pytest.mark.parametrize("size", [1, 2, 3, 100, 16384, 16385, 40_000, 40_001, 123_457])
def test_a_permutation_holds_each_sample_once_however_it_is_cut(size):
    permutation = Permutation(size, derive_key(size))
    everything = permutation.take(0, size)
    np.testing.assert_array_equal(np.sort(everything), np.arange(size))
    np.testing.assert_array_equal(permutation.take(size // 3, size), everything[size // 3 :])


def test_a_trillion_samples_need_no_list():
    size = 10**12 + 7
    some = Permutation(size, 5).take(size - 2000, size)
    assert len(set(some.tolist())) == 2000
    assert 0 <= some.min() < size // 100 and size - size // 100 < some.max() < size


def chi_square_is_ordinary(counts):
    expected, freedom = counts.mean(), counts.size - 1
    return ((counts - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("size", [16_000, 160_000])
def test_neither_position_nor_neighbour_predicts_a_sample(size):
    order = Permutation(size, derive_key(0, 0)).take(0, size)
    bins = order * 20 // size
    for predictor in (np.arange(size) * 20 // size, np.arange(size) % 20, np.roll(bins, 1)):
        assert chi_square_is_ordinary(np.bincount(predictor * 20 + bins, minlength=400))
    assert chi_square_is_ordinary(np.bincount(np.diff(order) % 20, minlength=20))


def test_every_order_of_a_few_samples_is_equally_likely():
    orders = [tuple(Permutation(4, derive_key(0, epoch)).take(0, 4)) for epoch in range(4800)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert chi_square_is_ordinary(counts)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 200), st.integers(1, 9)
)
def test_a_chunk_shuffle_keeps_groups_in_one_buffer_except_between_ranks(sizes, buffer, parts):
    bounds = np.cumsum([0, *sizes])
    size = int(bounds[-1])
    cuts = [part * int(bounds[-1]) // parts for part in range(parts + 1)]
    order = ChunkShuffle(Groups(bounds, None, buffer), derive_key(buffer), cuts)
    everything = order.take(0, size)
    np.testing.assert_array_equal(np.sort(everything), np.arange(size))

    edges = [0]
    while edges[-1] < size:
        edges.append(order.boundary(edges[-1] + 1))
    group_of = bounds.searchsorted(everything, "right")
    assert sum(len(set(group_of[a:b])) for a, b in pairwise(edges)) <= len(sizes) + parts - 1
    assert max(np.diff(edges)) <= 1.5 * buffer + max(sizes) + 1


RUNS = st.tuples(st.integers(1, 9), st.integers(1, 12))


def passes(unread, world_size, batch_size, drop_last=False):
    return [
        Pass(0, 0, 1, unread, rank, world_size, batch_size, drop_last) for rank in range(world_size)
    ]


def batches(one):
    return [positions(cut(one.share, one.offset(k), one.offset(k + 1))) for k in range(one.steps)]


def is_possible(samples, world_size, batch_size):
    return any(k * world_size <= samples <= k * world_size * batch_size for k in range(samples + 1))


@settings(max_examples=400)
@given(st.integers(0, 200), RUNS)
def test_ranks_take_equal_steps_and_each_sample_once_whenever_that_is_possible(samples, run):
    ranks = passes(whole(samples), *run)
    if not is_possible(samples, *run):
        with pytest.raises(ValueError, match="drop_last"):
            batches(ranks[0])
        return
    taken = [batches(rank) for rank in ranks]
    assert {len(each) for each in taken} == {-(-samples // (run[0] * run[1]))}
    assert all(1 <= len(batch) <= run[1] for each in taken for batch in each)
    assert all(len(batch) == run[1] for each in taken for batch in each[:-2])
    assert [p for each in taken for batch in each for p in batch] == list(range(samples))
    for rank in ranks:
        assert all(rank.steps_within(rank.offset(k)) == k for k in range(rank.steps + 1))


@given(st.integers(0, 200), RUNS)
def test_drop_last_gives_full_batches_and_drops_less_than_one_step(samples, run):
    taken = [batch for rank in passes(whole(samples), *run, True) for batch in batches(rank)]
    assert all(len(batch) == run[1] for batch in taken)
    assert len({p for batch in taken for p in batch}) == samples - samples % (run[0] * run[1])


@settings(max_examples=400)
@given(st.integers(1, 300), st.lists(st.tuples(RUNS, st.floats(0, 1)), min_size=1, max_size=4))
def test_resuming_again_and_again_loses_and_repeats_nothing(samples, stages):
    unread, seen = whole(samples), []
    for run, fraction in stages:
        assume(is_possible(total(unread), *run))
        ranks = passes(unread, *run)
        step = int(fraction * ranks[0].steps)
        seen += [p for rank in ranks for batch in batches(rank)[:step] for p in batch]
        (unread,) = {rank.unread_after(step) for rank in ranks}
        resumed = passes(unread, *run)
        assert [batches(rank) for rank in resumed] == [batches(rank)[step:] for rank in ranks]
    assert sorted(seen + positions(unread)) == list(range(samples))
