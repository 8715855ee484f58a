"""Batches on a GPU: against a strict mock everywhere, and against CUDA where there is one."""

import gc
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import shards
from shards import eventually, ids

import h5fast
from h5fast import Loader
from h5fast.training._feed.destination import CudaDestination, _cuda_destination

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class FakeGpu:
    """A copy needs pinned memory, and happens only once something waits for it."""

    def __init__(self, monkeypatch):
        self.allocated, self.queued, self.claimed, self.threads = [], [], set(), set()
        self.registered, self.registrations, self.copies_to_pin = {}, 0, 0
        self._empty = torch.empty
        event = SimpleNamespace(synchronize=self.synchronize)
        side = SimpleNamespace(synchronize=self.synchronize, record_event=lambda: event)
        self.compute = type("Stream", (), {"wait_event": lambda _, event: event.synchronize()})()
        fakes = {
            "is_available": lambda: True,
            "current_device": lambda: 1,
            "device": lambda device: nullcontext(),
            "Stream": lambda device: side,
            "stream": self.stream,
            "current_stream": lambda device: self.compute,
            "cudart": lambda: self,
            "check_error": lambda code: None,
        }
        self.on_side_stream = False
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        _cuda_destination.cache_clear()
        monkeypatch.setattr(torch, "empty", self.empty)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pin(tensor))
        monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: self.copy(*a, **k))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *a: self.claim(*a))

    def cudaHostRegister(self, address, size, flags):
        assert address not in self.registered
        self.registered[address] = size
        self.registrations += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.registered[address]
        return 0

    def is_pinned(self, tensor):
        spans = [*self.registered.items(), *((t.data_ptr(), t.nbytes) for t in self.allocated)]
        return any(0 <= tensor.data_ptr() - start <= size - tensor.nbytes for start, size in spans)

    def pin(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        self.copies_to_pin += 1
        # As in torch, the copy has the same strides.
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        self.allocated.append(twin.copy_(tensor))
        return self.allocated[-1]

    def empty(self, shape, dtype, device, pin_memory):
        tensor = self._empty(shape, dtype=dtype)
        self.allocated += [tensor] * pin_memory
        return tensor

    @contextmanager
    def stream(self, stream):
        self.on_side_stream = True
        yield
        self.on_side_stream = False

    def copy(self, tensor, device, non_blocking=False):
        if tensor.layout != torch.strided and not self.on_side_stream:
            return tensor.clone()
        assert device == torch.device("cuda:1") and non_blocking and self.on_side_stream
        assert self.is_pinned(tensor)
        self.threads.add(threading.current_thread())
        # As a real copy, it does not keep its source alive.
        source = np.asarray(SimpleNamespace(__array_interface__=tensor.numpy().__array_interface__))
        self.queued.append((source, target := torch.full_like(tensor, -1)))
        return target

    def synchronize(self):
        while self.queued:
            source, target = self.queued.pop()
            target.numpy()[...] = source

    def claim(self, tensor, stream):
        assert tensor.layout == torch.strided
        self.claimed.add((tensor.data_ptr(), stream))


@pytest.fixture
def gpu(monkeypatch):
    yield FakeGpu(monkeypatch)
    gc.collect()
    _cuda_destination.cache_clear()


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return shards.write(tmp_path_factory.mktemp("rows"), [300, 200], chunk=5, width=2048)


def dataset(paths, kind):
    if kind == "function":
        f = h5fast.open(paths)
        return h5fast.Dataset.from_function(lambda i: {"id": i, "x": f["x"].lazy[i]}, 500)
    if kind == "foreign":
        return [{"id": i, "x": torch.from_numpy(shards.rows_of(i, 2048))} for i in range(500)]
    return h5fast.Dataset(paths, ["id", "x"], transform=dict if kind == "transform" else None)


KINDS = ["fields", "transform", "function", "foreign"]


def test_concurrent_first_copies_use_one_stream(gpu, monkeypatch):
    destination, streams = CudaDestination(torch.device("cuda:1")), []

    def create_stream_after_other_thread(device):
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
        streams.append(destination._stream)
        return object()

    monkeypatch.setattr(torch.cuda, "Stream", create_stream_after_other_thread)
    assert destination._stream is streams[0]


def test_changing_one_batch_in_place_does_not_count_as_changing_the_next(paths, gpu):
    first, second, *_ = Loader(dataset(paths, "fields"), 7, device="cuda", prefetch=0)
    before = second["id"]._version
    first["id"] += 1
    assert second["id"]._version == before


def test_fields_are_copied_off_the_loops_thread(paths, gpu):
    assert len(list(Loader(dataset(paths, "fields"), 50, device="cuda", prefetch=0))) == 10
    assert gpu.threads and threading.current_thread() not in gpu.threads
    assert CudaDestination(torch.device("cuda:1")).allocate((2,), np.dtype(object)).dtype == object


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_copied_from_pinned_memory_on_a_stream_of_their_own(paths, gpu, kind, workers):
    data = dataset(paths, kind)
    batches = list(Loader(data, 25, shuffle=True, device="cuda", prefetch=0, workers=workers))
    assert ids(batches) == ids(Loader(data, 25, shuffle=True))
    assert gpu.claimed == {(t.data_ptr(), gpu.compute) for batch in batches for t in batch.values()}
    # On the loop's thread, only plain numbers are first stacked elsewhere.
    assert gpu.copies_to_pin <= (0 if workers else len(batches))


def test_the_workers_memory_is_pinned_once_and_unpinned_at_the_end(paths, gpu):
    loader = Loader(dataset(paths, "transform"), 5, device="cuda", workers=2)
    loader.persistent_workers = True
    assert sum(len(ids(loader)) for _ in range(3)) == 300
    assert 0 < gpu.registrations < 30
    del loader
    assert eventually(lambda: not gpu.registered)


def test_memory_that_cannot_be_pinned_is_copied(paths, gpu):
    def refuse(*_):
        raise RuntimeError("operation not supported")

    gpu.cudaHostRegister = refuse
    data = dataset(paths, "transform")
    with pytest.warns(UserWarning, match="cannot be pinned") as warned:
        assert ids(Loader(data, 50, device="cuda", workers=2)) == ids(Loader(data, 50))
    assert len(warned) == 1 and gpu.copies_to_pin


def unusual_tensors(device):
    def collate(samples):
        rows = torch.tensor(samples, dtype=torch.float32)
        packed = torch.nn.utils.rnn.PackedSequence(rows[[0, 0, 1]], torch.tensor([2, 1]))
        return rows.diag().to_sparse(), rows.expand(3, -1), packed

    ((sparse, expanded, packed),) = Loader([1, 2], 2, collate=collate, device=device)
    assert sparse.to_dense().tolist() == [[1, 0], [0, 2]]
    assert expanded.tolist() == [[1, 2]] * 3
    assert (packed.data.tolist(), packed.batch_sizes.tolist()) == ([1, 1, 2], [2, 1])
    return sparse, expanded, packed.data


def test_sparse_expanded_and_packed_tensors_arrive(gpu):
    _, *dense = unusual_tensors("cuda")
    assert gpu.claimed == {(tensor.data_ptr(), gpu.compute) for tensor in dense}


@needs_cuda
def test_real_sparse_expanded_and_packed_tensors_arrive():
    assert all(tensor.is_cuda for tensor in unusual_tensors("cuda"))


def on_cpu(batches):
    assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
    return [{key: tensor.cpu() for key, tensor in batch.items()} for batch in batches]


@needs_cuda
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_real_batches_equal_those_on_the_cpu(paths, kind, workers):
    data, matrix = dataset(paths, kind), torch.ones(2048, 2048, device="cuda")
    loader = Loader(data, 7, shuffle=True, device="cuda", workers=workers)
    twin = Loader(data, 7, shuffle=True)
    assert ids(on_cpu(list(loader))) == ids(twin)
    # The GPU is now far behind the loop, which drops each batch before it has been used.
    copies = []
    for batch in loader:
        for _ in range(4):
            matrix @ matrix
        copies.append({key: tensor.clone() for key, tensor in batch.items()})
    assert ids(on_cpu(copies)) == ids(twin)


@needs_cuda
def test_real_workers_leave_their_parents_garbage_on_the_gpu_alone(paths):
    def collecting(sample):
        gc.collect()
        return sample

    garbage = [torch.ones(9, device="cuda")]
    garbage[0].record_stream(torch.cuda.Stream())
    garbage.append(garbage)
    data = h5fast.Dataset(paths, ["id", "x"], transform=collecting)
    first, second = (Loader(data, 50, device="cuda", workers=2) for _ in range(2))
    del garbage
    assert ids(on_cpu(list(first))) == ids(on_cpu(list(second))) == list(Loader(data, 50).sampler)


@needs_cuda
def test_real_memory_is_pinned_once(paths, monkeypatch):
    pins, pin, pin_memory = [], CudaDestination._pin, torch.Tensor.pin_memory

    def already_pinned(tensor):
        assert tensor.is_pinned()
        return pin_memory(tensor)

    monkeypatch.setattr(CudaDestination, "_pin", lambda *a: pins.append(a[1]) or pin(*a))
    monkeypatch.setattr(torch.Tensor, "pin_memory", already_pinned)
    _cuda_destination.cache_clear()
    loader = Loader(dataset(paths, "transform"), 5, device="cuda", workers=2)
    loader.persistent_workers = True
    assert sum(len(ids(on_cpu(list(loader)))) for _ in range(3)) == 300
    assert 0 < len(set(pins)) == len(pins) < 30
    _cuda_destination.cache_clear()
