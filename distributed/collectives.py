"""The tensors that ranks exchange, over torch.distributed: NCCL on GPUs, and otherwise gloo."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, TCPStore  # pyright: ignore[reportPrivateImportUsage]

from ..core.config.parallel import Shard, Split
from ..core.utils.errors import SetupError, first_line
from ..kvtransfer.backends.interfaces import interface_with
from ..kvtransfer.layout.transport import TransferError

_TIMEOUT = timedelta(minutes=10)  # ranks that are lost are noticed long before


def host_store(listener: socket.socket) -> TCPStore:
    """On a socket of our own, since torch would listen on every interface."""
    host, port = listener.getsockname()[:2]
    descriptor = listener.detach()
    return TCPStore(
        host, port, None, True, _TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor
    )


def find_store(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, None, False, _TIMEOUT)


class Collectives:
    """Every method but `send` and `receive` is for all ranks of a stage to call together."""

    def __init__(
        self,
        shard: Shard,
        store: TCPStore,
        secret: str,
        own_ip: str,
        device: torch.device,
        is_deterministic: bool,
    ) -> None:
        """All ranks call it together. NCCL connects only when it is first used."""
        layout, is_gpu = shard.layout, device.type == "cuda"
        self.shard = shard
        self._size = size = layout.tensor_size
        self._adds_in_order = is_deterministic or not is_gpu
        self._sending: tuple[Any, Tensor] | None = None
        try:
            variable = "NCCL_SOCKET_IFNAME" if is_gpu else "GLOO_SOCKET_IFNAME"
            if variable not in os.environ:
                os.environ[variable] = "=" * is_gpu + interface_with(own_ip)  # or it is a prefix
            dist.init_process_group(
                "nccl" if is_gpu else "gloo",
                timeout=_TIMEOUT,
                world_size=layout.num_ranks,
                rank=shard.rank,
                store=PrefixStore(secret, store),
            )
            self._stage: Any = None  # which stands for all ranks
            if 1 < size < layout.num_ranks:
                self._stage = dist.new_subgroups(size, timeout=_TIMEOUT)[0]
        except (RuntimeError, TransferError) as error:
            raise SetupError(f"The ranks cannot connect: {first_line(error)}") from None

    def sum(self, x: Tensor) -> Tensor:
        """A library's own sum adds in an order that depends on the size, and so on the batch."""
        if self._size == 1 or not x.numel():
            return x
        if not self._adds_in_order:
            dist.all_reduce(x, group=self._stage)
            return x
        parts = x.new_empty(self._size, *x.shape)
        dist.all_gather(list(parts), x, group=self._stage)
        total = parts[0].float()
        for part in parts[1:]:
            total += part
        return x.copy_(total)

    def share(self, x: Tensor) -> None:
        """Give each rank of the last stage what rank 0 has in `x`."""
        dist.broadcast(x, 0, group=self._stage)

    def join_columns(self, x: Tensor, width: int) -> Tensor | None:
        """On rank 0, the last stage's parts of `width` columns, side by side."""
        widths = [len(Split(part, self._size).of(width)) for part in range(self._size)]
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))
        if self.shard.rank:
            dist.gather(padded, None, 0, group=self._stage)
            return None
        parts = list(padded.new_empty(self._size, *padded.shape))
        dist.gather(padded, parts, 0, group=self._stage)
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

    def send(self, residual: Tensor) -> None:
        """To the next stage. It returns at once, so that this one can start on its next batch."""
        if self._sending is not None:
            self._sending[0].wait()
        copy = residual.clone()
        self._sending = dist.isend(copy, self.shard.rank - self._size), copy

    def receive(self, residual: Tensor) -> None:
        dist.recv(residual, self.shard.rank + self._size)
