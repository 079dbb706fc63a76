"""A worker's membership of a trainer's torch.distributed group. Everything here blocks."""

import functools
import math
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from grpc import StatusCode
from torch import Tensor
from torch.distributed import PrefixStore, TCPStore  # pyright: ignore[reportPrivateImportUsage]

from splitserve.v1.admin_pb2 import InitWeightsUpdateGroupRequest, TensorHeader

from ....core.protocol.admin import DEFAULT_GROUP_TIMEOUT_S
from ....core.utils.errors import RequestError, first_line, invalid
from ....core.utils.network import is_loopback, join_address
from ....kernels.streams import SideStream
from ....models.loader.load import DTYPES


class TrainerGroup:
    """It stays out of torch's table of groups, so a worker can join and leave any number."""

    def __init__(
        self, request: InitWeightsUpdateGroupRequest, device: torch.device, host: str
    ) -> None:
        """Joins the group. The request is valid, and has its rank and world size."""
        backend = request.backend or ("nccl" if device.type == "cuda" else "gloo")
        if backend == "nccl" and device.type != "cuda":
            raise invalid("backend", "is nccl, but this worker has no GPU. Use gloo")
        if is_loopback(host):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
        # Or NCCL would end the worker when a trainer keeps it waiting.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        self._device = device if backend == "nccl" else torch.device("cpu")
        timeout = timedelta(seconds=request.timeout_s or DEFAULT_GROUP_TIMEOUT_S)
        rank, size, name = request.rank_offset, request.world_size, request.group_name
        try:
            _wait_for_store(request.master_address, request.master_port, timeout)
            store = TCPStore(request.master_address, request.master_port, size, False, timeout)
            # The keys that torch gives to the first group of a process, or to one with a name.
            for prefix in (name or "default_pg", f"{name or 0}/", f"{self._device.type}/"):
                store = PrefixStore(prefix, store)
            kind: Any = getattr(
                dist, "ProcessGroupNCCL" if backend == "nccl" else "ProcessGroupGloo"
            )
            self._group = kind(store, rank, size, timeout)
        except (OSError, RuntimeError) as error:
            address = join_address(request.master_address, request.master_port)
            raise _lost(f"It could not join {address} as rank {rank} of {size}", error) from None

    def receive(self, headers: Sequence[TensorHeader]) -> list[Tensor]:
        """After a failure, the group is of no more use."""
        tensors = []
        try:
            for header in headers:
                with _stream_on(self._device).synchronized():
                    shape, dtype = header.shape[:], DTYPES[header.dtype]
                    tensor = torch.empty(shape, dtype=dtype, device=self._device)
                    self._group.broadcast([tensor], dist.BroadcastOptions()).wait()  # from rank 0
                    tensors.append(tensor.cpu())
                    del tensor  # so that the next can have its memory
        except RuntimeError as error:
            raise _lost(f"The broadcast of {headers[len(tensors)].name} failed", error) from None
        return tensors


@functools.cache
def _stream_on(device: torch.device) -> SideStream:
    """On the engine's stream, every step would wait for a trainer that is late."""
    return SideStream(device, is_for_copies=True)


def check_headers(headers: Sequence[TensorHeader], max_elements: int) -> None:
    """Only what receiving needs. The rest is checked later, so that no trainer is left waiting."""
    for header in headers:
        if header.dtype not in DTYPES:
            raise invalid("dtypes", f"has {header.dtype[:50]!r}, not one of {', '.join(DTYPES)}")
        if min(header.shape, default=1) < 1:
            raise invalid("shapes", f"has {header.shape[:8]}, with an axis that is not positive")
    if (count := sum(math.prod(header.shape) for header in headers)) > max_elements:
        raise invalid("shapes", f"come to {count} elements, far more than the model has")


def _wait_for_store(host: str, port: int, timeout: timedelta) -> None:
    """torch would wait too, but for twice as long, and fill the log with C++ stacks."""
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        try:
            return socket.create_connection((host, port), timeout.total_seconds()).close()
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _lost(what: str, error: Exception) -> RequestError:
    return RequestError(StatusCode.ABORTED, f"{what}: {first_line(error)}")
