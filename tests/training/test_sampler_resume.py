"""A `Sampler`'s state counts the batches that its `DataLoader` has delivered."""

import copy
from itertools import islice

import pytest
import shards
from shards import ids

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from h5fast.torch import Sampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shards.dataset(tmp_path_factory.mktemp("shards"), [30])


def list_remaining_batches(data, state, **ranks):
    """Return the batches that `state` leaves of epoch 0."""
    sampler = Sampler(data, 4, shuffle=True, **ranks)
    sampler.load_state_dict(state)
    sampler.set_epoch(0)
    return list(sampler)


@pytest.mark.parametrize("options", [{}, WORKERS, {**WORKERS, "persistent_workers": True}])
def test_state_after_each_batch_leaves_undelivered_batches(data, options):
    sampler = Sampler(data, 4, shuffle=True)
    loader = DataLoader(data, batch_sampler=sampler, **options)
    batches, states = zip(*((batch, sampler.state_dict()) for batch in loader), strict=True)
    for step, state in enumerate(states, 1):
        assert list_remaining_batches(data, state) == ids(batches[step:])
    assert ids(loader) != ids(batches)


@pytest.mark.parametrize("options", [{}, WORKERS])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (0, 2), (1, 2)])
def test_state_under_accelerate_leaves_undelivered_batches(data, options, rank, world_size):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    ranks, sampler = {"rank": rank, "world_size": world_size}, Sampler(data, 4, shuffle=True)
    loader = DataLoader(data, batch_sampler=sampler, **options)
    loader = prepare(loader, num_processes=world_size, process_index=rank)
    batches, states = zip(*((batch, sampler.state_dict()) for batch in loader), strict=True)
    for step, state in enumerate(states, 1):
        remaining, expected = list_remaining_batches(data, state, **ranks), ids(batches[step:])
        # Once the workers have every batch, only the delivery of the last is known.
        is_exact = not options or not expected or len(expected) > 4
        assert remaining[len(remaining) - len(expected) :] == expected
        assert len(remaining) == len(expected) or not is_exact
    assert ids(loader) != ids(batches)


def test_state_of_unordered_loader_raises_within_epoch(data):
    sampler = Sampler(data, 4)
    batches = iter(DataLoader(data, batch_sampler=sampler, in_order=False, **WORKERS))
    next(batches)
    with pytest.raises(RuntimeError, match="in_order=False"):
        sampler.state_dict()
    list(batches)
    assert sampler.state_dict()["unread"] == []


@pytest.mark.parametrize("options", [{}, WORKERS])
@pytest.mark.parametrize("step", [3, 8, None])
def test_stateful_loader_resumes_its_iterator(data, options, step):
    """With `step` None, the state is saved after the loop has ended."""
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    reference = Sampler(data, 4, shuffle=True)
    epochs = [list(reference) for _ in range(3)]
    loader, resumed = (
        stateful(data, batch_sampler=Sampler(data, 4, shuffle=True), **options) for _ in range(2)
    )
    list(islice(loader, step))
    resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
    expected = epochs[1:] if step is None else [epochs[0][step:], epochs[1]]
    assert [ids(resumed), ids(resumed)] == expected


class Wrapper:
    def __init__(self, sampler, pass_count):
        self.sampler, self.pass_count = sampler, pass_count

    def __iter__(self):
        for _ in range(self.pass_count):
            yield from self.sampler


@pytest.mark.parametrize("prefetch_factor", [1, 6])
@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
def test_wrapped_sampler_has_new_order_in_each_pass(data, prefetch_factor, ranks):
    sampler, reference = (Sampler(data, 2, shuffle=True, **ranks) for _ in range(2))
    options = {"prefetch_factor": prefetch_factor, **WORKERS}
    loader = DataLoader(data, batch_sampler=Wrapper(sampler, 1), **options)
    assert [ids(loader) for _ in range(3)] == [list(reference) for _ in range(3)]


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
def test_state_of_repeated_sampler_omits_no_batch(data, ranks):
    sampler, reference = (Sampler(data, 2, shuffle=True, **ranks) for _ in range(2))
    expected = [batch for _ in range(3) for batch in reference]
    loader = DataLoader(data, batch_sampler=Wrapper(sampler, 3), **WORKERS)
    for step, batch in enumerate(loader, 1):
        assert ids([batch]) == [expected[step - 1]]
        resumed = Sampler(data, 2, shuffle=True, **ranks)
        resumed.load_state_dict(sampler.state_dict())
        assert step - 8 <= expected.index(next(iter(resumed))) <= step


def test_interrupt_does_not_end_pass(data, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    batches = iter(Sampler(data, 4))
    first = next(batches)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("h5fast.training._order.orders.cut", raise_interrupt)
        next(batches)
    assert shards.flat([first, *batches]) == list(range(30))
