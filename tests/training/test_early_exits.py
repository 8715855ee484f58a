"""The default seed, and the pass that follows one which was left early."""

import sys
from itertools import islice

import pytest
import shards
from shards import flat, ids

from h5fast import Loader

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from h5fast.torch import Sampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:This DataLoader will create", "ignore:.*use of fork:DeprecationWarning"
)
TWO_RANKS = {"rank": 1, "world_size": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shards.dataset(tmp_path_factory.mktemp("shards"), [60, 40], chunk=4)


def take(loader, count):
    return ids(islice(loader, count))


def read_epoch(data, epoch, **options):
    loader = Loader(data, 4, **{"shuffle": True, **options})
    loader.set_epoch(epoch)
    return ids(loader)


@pytest.fixture(params=["Loader", "Sampler", "Sampler with workers"])
def create_loader(request, data):
    """Return a function that returns an iterable of batches, and the object with its state."""

    def create(**options):
        if request.param == "Loader":
            return (Loader(data, 4, shuffle=True, **options),) * 2
        sampler = Sampler(data, 4, shuffle=True, **options)
        workers = {"num_workers": 1, "prefetch_factor": 4, "multiprocessing_context": "fork"}
        options = workers if "workers" in request.param else {}
        return DataLoader(data, batch_sampler=sampler, **options), sampler

    return create


def test_default_seed_is_torch_seed_at_first_pass(data):
    loader = Loader(data, 4, shuffle=True)
    take(loader, 1)
    torch.manual_seed(2**63 + 5)
    assert ids(loader) == read_epoch(data, 0, seed=2**63 + 5) != read_epoch(data, 0, seed=0)
    torch.manual_seed(6)
    assert ids(loader) == read_epoch(data, 1, seed=2**63 + 5)
    assert loader.state_dict()["seed"] == 2**63 + 5


def test_default_seed_is_zero_with_several_ranks_or_without_torch(data, monkeypatch):
    torch.manual_seed(5)
    loader = Loader(data, 4, shuffle=True)
    take(loader, 1)  # As before a trainer starts its process group.
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "2")
        assert ids(loader) == read_epoch(data, 0, seed=0)
    monkeypatch.delitem(sys.modules, "torch")
    assert read_epoch(data, 0) == read_epoch(data, 0, seed=0)


def test_early_exit_starts_new_order_at_next_pass(data, create_loader):
    loader, owner = create_loader()
    assert take(loader, 3) == read_epoch(data, 0)[:3]
    resumed = Loader(data, 4, shuffle=True)
    resumed.load_state_dict(owner.state_dict())
    assert ids(resumed) == read_epoch(data, 0)[3:]
    assert take(loader, 5) == read_epoch(data, 1)[:5]
    owner.set_epoch(1)
    assert take(loader, 5) == read_epoch(data, 1)[:5]


def test_only_first_of_consecutive_peeks_keeps_order(data, create_loader):
    loader, _ = create_loader()
    assert [take(loader, 2) for _ in range(4)] == [read_epoch(data, n)[:2] for n in (0, 0, 1, 2)]
    assert ids(loader) == read_epoch(data, 3)
    take(loader, 1)
    assert ids(loader) == read_epoch(data, 4)


def test_peek_keeps_resumed_position(data, create_loader):
    saved, (loader, owner) = Loader(data, 4, shuffle=True), create_loader()
    take(saved, 21)
    owner.load_state_dict(saved.state_dict())
    take(loader, 1)
    assert ids(loader) == read_epoch(data, 0)[21:]


def test_several_ranks_ignore_peeks_and_reject_early_exit(data, create_loader):
    loader, owner = create_loader(**TWO_RANKS)
    expected = read_epoch(data, 0, **TWO_RANKS)
    assert [take(loader, count) for count in (1, 2, 3)] == [expected[:n] for n in (1, 2, 3)]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"left after 3 of 13 batches.*set_epoch"):
            take(loader, 1)
    owner.set_epoch(1)
    assert ids(loader) == read_epoch(data, 1, **TWO_RANKS)


def test_several_ranks_allow_early_exit_in_stored_order(data):
    loader = Loader(data, 4, **TWO_RANKS)
    assert flat(take(loader, 5)) == flat(take(loader, 5)) == list(range(50, 70))


def test_several_ranks_warn_once_about_loop_of_peeks(data):
    loader = Loader(data, 4, shuffle=True, **TWO_RANKS)
    with pytest.warns(UserWarning, match="same first batches") as caught:
        for _ in range(25):
            take(loader, 1)
    assert len(caught) == 1


@pytest.mark.parametrize("ranks", [{}, TWO_RANKS])
def test_peeks_inside_loop_omit_no_batch_from_state(data, ranks):
    loader, reference = (Loader(data, 4, shuffle=True, **ranks) for _ in range(2))
    open_iterators = []
    for step, (batch, expected) in enumerate(zip(loader, reference, strict=True), 1):
        assert ids([batch]) == ids([expected])
        if step < 7:
            open_iterators.append(iter(loader))
            take(open_iterators[-1], 1)
            take(loader, 2)
            assert loader.epoch == 0
        assert loader.state_dict() == reference.state_dict()
    assert ids(loader) == ids(reference)


@pytest.mark.parametrize("ranks", [{}, TWO_RANKS])
def test_peek_with_open_iterator_keeps_order(data, create_loader, ranks):
    loader, _ = create_loader(**ranks)
    iterator = iter(loader)
    take(iterator, 1)
    assert [ids(loader), ids(loader)] == [read_epoch(data, n, **ranks) for n in range(2)]


def test_two_iterators_that_start_together_raise_if_shuffled(data):
    loader, unshuffled = Loader(data, 4, shuffle=True), Loader(data, 4)
    with pytest.raises(RuntimeError, match="second loader with another seed"):
        list(zip(loader, loader, strict=True))
    assert len(list(zip(unshuffled, unshuffled, strict=True))) == 25


def test_longer_pass_inside_loop_returns_state_to_loop(data):
    loader = Loader(data, 4, shuffle=True)
    running = iter(loader)
    batches = take(running, 5)
    assert take(loader, 5) == read_epoch(data, 1)[:5]
    batches += take(running, 1)
    assert (loader.epoch, loader.state_dict()["unread"]) == (0, [[24, 100]])
    assert batches + ids(running) == read_epoch(data, 0)


def test_unclosed_iterator_counts_as_early_exit(data):
    loader, distributed = (Loader(data, 4, shuffle=True, **ranks) for ranks in ({}, TWO_RANKS))
    iterators = iter(loader), iter(distributed)
    for iterator in iterators:
        take(iterator, 5)
    assert len({tuple(take(loader, 1)[0]) for _ in range(8)}) >= 6
    with pytest.raises(RuntimeError, match="left after 5 of 13"):
        ids(distributed)
