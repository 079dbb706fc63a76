"""Moving data between the host and a device without making either wait for the other.

On the CPU there is nothing to wait for, so one engine serves both.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def to_device(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """Queue a copy behind the work so far, without blocking the host."""
    return for_device(values, dtype, device).to(device, non_blocking=True)


class InputBuffer:
    """Integers on the device, at an address that never changes, as a replayed graph needs."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._tensor = torch.zeros(size, dtype=torch.int32, device=device)
        self._array = self._tensor.numpy() if device.type == "cpu" else None
        self._head = self._tensor[:0]
        self._length = 0

    def fill(self, values: list[int]) -> Tensor:
        """Steps that are already queued still see the old values.

        On the CPU, a step like the last makes no call to torch, each of which gives up the GIL.
        """
        if len(values) != self._length:
            self._head, self._length = self._tensor[: len(values)], len(values)
        if self._array is None:
            self._head.copy_(for_device(values, np.int32, self._tensor.device), non_blocking=True)
        else:
            self._array[: len(values)] = values
        return self._head


def for_device(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """A host tensor that the device can copy from asynchronously."""
    tensor = torch.from_numpy(np.array(values, dtype))
    # torch lends out pinned memory again only once the copy that reads it has run.
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_host(tensors: Sequence[Tensor]) -> Callable[[], list[list]]:
    """Queue copies to the host. The returned function waits for them, but for no later work."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [torch.empty_like(tensor, device="cpu", pin_memory=True) for tensor in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor, non_blocking=True)
    have_arrived = torch.cuda.current_stream().record_event()

    def wait() -> list[list]:
        have_arrived.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


def wait_for_stream(device: torch.device) -> None:
    """Wait for this thread's queued work. Other streams may then touch what it wrote."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


class SideStream:
    """A stream beside the engine's. Each user has its own, so that none waits for another.

    torch hands out 32 streams of each priority in turn, so make only a few, and keep them.
    """

    def __init__(self, device: torch.device, *, is_for_copies: bool) -> None:
        """Copies are short, so they go ahead of the engine's work as multiprocessors come free."""
        priority = -1 if is_for_copies else 0
        self._stream = torch.cuda.Stream(priority=priority) if device.type == "cuda" else None

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """The block's work has ended when the block does, so this is not for the event loop."""
        if self._stream is None:
            yield
            return
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()
