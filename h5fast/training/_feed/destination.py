"""The stage that places batches: as numpy arrays, CPU tensors or tensors on an accelerator."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import require, warn
from h5fast._base.trees import map_tree
from h5fast.training._feed.shared_memory import Pin
from h5fast.training._samples.collate import is_tensor
from h5fast.training._samples.memory import Allocate

_PINNED_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def _torch_holds(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"


def _map_arrays(convert: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `convert` to each tensor in `batch`, and to each array whose dtype torch supports."""
    torch = sys.modules["torch"]
    packed_type = torch.nn.utils.rnn.PackedSequence

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return convert(leaf) if _torch_holds(leaf.dtype) else leaf
        if isinstance(leaf, packed_type):  # Its `batch_sizes` must stay on the CPU.
            return type(leaf)(
                *(x if x is leaf.batch_sizes else _map_arrays(convert, x) for x in leaf)
            )
        return convert(leaf)

    return map_tree(convert_leaf, batch, (np.ndarray, torch.Tensor, packed_type))


class Transfer:
    """A batch on its way to its destination."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def receive(self) -> Any:
        batch, self._batch = self._batch, None
        return batch


class Destination:
    """Delivers numpy arrays. Its subclasses deliver tensors.

    Columns as they were read are placed in four steps, so that most is done ahead of the loop.
    What the user's code made is placed by `send`.
    """

    # What must be done to shared memory before batches can be sent from it.
    pin: Pin | None = None

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Memory to decode into."""
        return np.empty(shape, dtype)

    def stage(self, columns: list[Any]) -> list[Any]:
        """What can be done for many batches at once, on the prefetching thread."""
        return columns

    def wrap(self, columns: list[Any]) -> list[Any]:
        """What is done to one batch of staged columns, on any thread."""
        return columns

    def hand_out(self, columns: list[Any]) -> list[Any]:
        """What must wait for the loop's own thread."""
        return columns

    def send(self, batch: Any) -> Transfer:
        """Start a batch on the whole way, from the loop's thread."""
        return Transfer(batch)


class SharedDestination(Destination):
    """Reads into memory that workers can see."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return self._allocate(shape, dtype)


class TorchDestination(Destination):
    def __init__(self, device: Any) -> None:
        self.device = device
        self._is_cpu = device.type == "cpu"
        self._torch = require("torch", "torch")

    def wrap(self, columns: list[Any]) -> list[Any]:
        return _map_arrays(self._torch.from_numpy, columns) if self._is_cpu else columns

    def hand_out(self, columns: list[Any]) -> list[Any]:
        return columns if self._is_cpu else self.send(columns).receive()

    def send(self, batch: Any) -> Transfer:
        return Transfer(_map_arrays(lambda value: self._tensor(value).to(self.device), batch))

    def _tensor(self, value: Any) -> Any:
        if is_tensor(value):
            return value
        # torch refuses negative strides and foreign byte order, and warns of read-only memory.
        if not (value.flags.carray and value.dtype.isnative):
            value = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
        return self._torch.from_numpy(value)


class _CudaTransfer(Transfer):
    """It keeps the host's memory from being used again until the copy has finished."""

    def __init__(
        self,
        batch: Any,
        sources: list[Any],
        copies: list[Any],
        copied: Any,
        stream: Callable[[], Any],
    ) -> None:
        super().__init__(batch)
        self._sources, self._copied, self._stream = sources, copied, stream
        self._unclaimed = copies
        self._pid = os.getpid()

    def receive(self) -> Any:
        stream = self._stream()
        stream.wait_event(self._copied)
        while self._unclaimed:
            # Keeps a later copy from reusing this memory while the loop's kernels still read it.
            self._unclaimed.pop().record_stream(stream)
        return super().receive()

    def __del__(self) -> None:
        if self._pid == os.getpid():
            self._copied.synchronize()


class CudaDestination(TorchDestination):
    """Decodes into pinned memory, and copies on a stream of its own while the loop computes."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.pin = self._pin
        self._has_warned = False

    @functools.cached_property
    def _stream(self) -> Any:
        # Racing threads get the first result: a copy and its synchronization need the same stream.
        return vars(self).setdefault("_stream", self._torch.cuda.Stream(self.device))

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        if not (_torch_holds(dtype) and dtype.isnative):
            return np.empty(shape, dtype)
        kind = self._torch.from_numpy(np.empty(0, dtype)).dtype
        # Otherwise pinning from a new thread would open a context on GPU 0.
        with self._torch.cuda.device(self.device):
            return self._torch.empty(shape, dtype=kind, device="cpu", pin_memory=True).numpy()

    def stage(self, columns: list[Any]) -> list[Any]:
        def copy(array: NDArray[Any]) -> Any:
            return self._torch.from_numpy(array).to(self.device, non_blocking=True)

        with self._torch.cuda.device(self.device), self._torch.cuda.stream(self._stream):
            staged = _map_arrays(copy, columns)
            # torch cannot trace these views to their pinned block, and would reuse it too early.
            self._stream.synchronize()
        return staged

    def hand_out(self, columns: list[Any]) -> list[Any]:
        stream = self._torch.cuda.current_stream(self.device)

        def claim(tensor: Any) -> Any:
            # Keeps a later copy from reusing this memory while the loop's kernels still read it.
            tensor.record_stream(stream)
            # As views, batches would count as one for autograd's check of changes in place.
            return tensor.data

        return _map_arrays(claim, columns)

    def send(self, batch: Any) -> Transfer:
        cuda, sources, copies = self._torch.cuda, [], []

        def copy(value: Any) -> Any:
            tensor = self._tensor(value)
            if not tensor.is_cpu or tensor.is_nested or tensor.layout != self._torch.strided:
                # The user's own kernels may still be writing the first kind, and torch cannot
                # pass the others from one stream to another.
                return tensor.to(self.device)
            # torch refuses to pin an expanded tensor. Memory that is pinned already is not copied.
            sources.append((tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory())
            with cuda.stream(self._stream):
                copies.append(sources[-1].to(self.device, non_blocking=True))
            return copies[-1]

        with cuda.device(self.device):
            batch = _map_arrays(copy, batch)
            copied = self._stream.record_event()
        return _CudaTransfer(
            batch, sources, copies, copied, lambda: cuda.current_stream(self.device)
        )

    def _pin(self, address: int, size: int) -> Callable[[], object]:
        cuda = self._torch.cuda

        def call(function: Any, *arguments: int) -> None:
            with cuda.device(self.device):
                cuda.check_error(function(*arguments))

        try:
            call(cuda.cudart().cudaHostRegister, address, size, _PINNED_FOR_ALL_DEVICES)
        except RuntimeError as error:
            # Some containers forbid it. `send` then copies the batch to torch's pinned memory.
            if not self._has_warned:
                self._has_warned = True
                warn(f"the workers' memory cannot be pinned, so each batch costs a copy: {error}")
            return lambda: None
        return functools.partial(call, cuda.cudart().cudaHostUnregister, address)


NUMPY = Destination()
# One for each device, because torch keeps a GPU's free memory by stream.
_torch_destination = functools.cache(TorchDestination)
_cuda_destination = functools.cache(CudaDestination)


def parse_device(device: Any) -> Any:
    if device is None:
        return None
    torch = require("torch", "torch")
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None
    if parsed.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} cannot be used: torch finds no CUDA device")
    return parsed


def destination_for(device: Any) -> Destination:
    """Call this on the loop's thread when a pass begins: "cuda" means that thread's GPU."""
    if device is None or device.type != "cuda":
        return NUMPY if device is None else _torch_destination(device)
    if device.index is None:
        torch = require("torch", "torch")
        device = torch.device("cuda", torch.cuda.current_device())
    return _cuda_destination(device)
