import multiprocessing
import os
import socket
from itertools import islice, product

import pytest
import shards
from shards import flat, ids

import h5fast

accelerate = pytest.importorskip("accelerate")
import torch  # noqa: E402
from accelerate.data_loader import prepare_data_loader, skip_first_batches  # noqa: E402
from torch.utils.data import DataLoader, Subset  # noqa: E402

from h5fast.torch import Sampler  # noqa: E402


@pytest.fixture
def data(tmp_path):
    return shards.dataset(tmp_path, [30, 19])


def prepared(sampler, rank, world_size, **options):
    stock = DataLoader(sampler.dataset, batch_sampler=sampler)
    return prepare_data_loader(stock, num_processes=world_size, process_index=rank, **options)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("size", [5, 24, 25, 26, 47])
def test_each_rank_gets_the_batches_of_a_loader(data, size, world_size, drop_last):
    data = Subset(data, range(size))
    options = {"shuffle": True, "drop_last": drop_last}
    for rank in range(world_size):
        loader = prepared(Sampler(data, 4, **options), rank, world_size)
        ours = h5fast.Loader(data, 4, rank=rank, world_size=world_size, **options)
        assert len(loader) == len(ours)
        assert [ids(loader), ids(loader)] == [ids(ours), ids(ours)]


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_epoch_can_be_set_and_resumed_by_either_object(data, world_size):
    sampler = Sampler(data, 4, shuffle=True)
    loader = prepared(sampler, 0, world_size)
    ours = h5fast.Loader(data, 4, shuffle=True, rank=0, world_size=world_size)
    for epoch, owner in ((5, sampler), (3, loader)):
        owner.set_epoch(epoch)
        ours.set_epoch(epoch)
        assert ids(loader) == ids(ours)
    assert ids(skip_first_batches(loader, 2)) == ids(ours)[2:]
    running = iter(ours)
    ids(islice(running, 2))
    sampler.load_state_dict(ours.state_dict())
    assert ids(loader) == ids(running)
    assert ids(islice(loader, 4)) == ids(islice(ours, 4))
    if world_size == 1:
        assert ids(loader) == ids(ours)


@pytest.mark.filterwarnings("error")
def test_the_epoch_can_be_set_after_batches_are_skipped(data):
    loader = prepared(Sampler(data, 4, shuffle=True), 0, 2)
    ids(islice(loader, 2))  # a peek, although accelerate has asked for three
    resumed = skip_first_batches(prepared(Sampler(data, 4, shuffle=True), 0, 2), 3)
    ours = h5fast.Loader(data, 4, shuffle=True, rank=0, world_size=2)
    assert ids(loader) == ids(ours)
    resumed.set_epoch(5)
    ours.set_epoch(5)
    assert ids(resumed) == ids(ours)[3:]


def one_of_two_ranks(folder, rank, port):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE="2",
        LOCAL_WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        OMP_NUM_THREADS="1",
    )
    accelerator = accelerate.Accelerator(cpu=True)
    data = h5fast.Dataset(folder / "*.h5", ["id", "x"])

    def stock(source, **options):
        return DataLoader(source, batch_sampler=Sampler(source, 4, shuffle=True, **options))

    even = Subset(data, range(48))
    loaders = [
        *accelerator.prepare(h5fast.Loader(data, 4, shuffle=True), stock(data)),
        accelerator.prepare(stock(even, world_size=1)),
        prepare_data_loader(stock(even), split_batches=True),
        prepare_data_loader(stock(even), "cpu", put_on_device=True, dispatch_batches=True),
    ]
    seen = [(len(loader), ids(loader), ids(loader)) for loader in loaders]
    # The ranks' last batches differ in size, and with 41 samples so do the ones before.
    for size, options in product(
        (41, 43), ({}, {"drop_last": True}, {"epoch_size": 23}, {"world_size": 1})
    ):
        loader = accelerator.prepare(stock(Subset(data, range(size)), **options))
        gathered = flat(ids(map(accelerator.gather_for_metrics, loader)))
        expected_count = 40 if "drop_last" in options else options.get("epoch_size", size)
        assert len(gathered) == len(set(gathered)) == expected_count, (size, options)
    torch.distributed.destroy_process_group()
    return seen


@pytest.mark.usefixtures("data")
def test_two_real_ranks_see_each_sample_once_in_a_new_order_each_epoch(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = [(tmp_path, rank, free.getsockname()[1]) for rank in range(2)]
    # Not a fork: accelerate keeps one state for a process, which other tests have set.
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        ranks = pool.starmap_async(one_of_two_ranks, arguments, chunksize=1).get(timeout=180)
    for size, (steps, *epochs), (_, *others) in zip([49, 49, 48, 48, 48], *ranks, strict=True):
        assert epochs[0] != epochs[1]
        for ours, theirs in zip(epochs, others, strict=True):
            assert len(ours) == len(theirs) == steps
            assert sorted(flat(ours + theirs)) == list(range(size))
