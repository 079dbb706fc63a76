"""A pull between two processes with no model, through the code that real pulls use."""

import asyncio
import logging
import multiprocessing
import os
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

import torch

from splitserve.v1.kv_transfer_pb2 import DataTransceiverState, Obstacle
from splitserve.v1.kv_transfer_pb2_grpc import add_KvTransferServicer_to_server

from ...context_server.leases import Lease, Leases
from ...context_server.transfer_service import KvTransferService
from ...core.config.engine import CacheTransceiverConfig, TransferBackend
from ...core.serving.channels import ChannelFactory
from ...core.serving.rpc import RpcServer
from ...core.utils.errors import SetupError, first_line
from ...core.utils.network import join_address
from ...generation_server.peers import Peers
from ...generation_server.pull import Pull
from ...kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from ...kernels.selection import select_kernels
from ...kvtransfer.backends.nixl_agent import keep_ucx_on_loopback
from ...kvtransfer.layout.state import LocalPool
from ...kvtransfer.transports import Transports

_GROUP = CacheGroup(CacheSpec(3, 64, 32, torch.bfloat16), range(30))  # the default model's
_BLOCKS = list(range(128))
_BACKENDS: tuple[TransferBackend, ...] = ("NIXL", "UCXX", "GRPC")
_NUM_LEASES = len(_BACKENDS) + 1
_HOST = "127.0.0.1"
_TIMEOUT_S = 30


@dataclass(frozen=True)
class Trial:
    backend: TransferBackend
    problem: str = ""
    size_bytes: int = 0
    duration_s: float = 0.0
    host_staging: Obstacle | None = None
    """If NIXL has failed between GPUs: what workers on the default backend would report."""


def run_trial_pulls() -> list[Trial]:
    keep_ucx_on_loopback()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    source = context.Process(target=_serve_leases, args=(theirs,), daemon=True)
    source.start()
    theirs.close()
    try:
        states = [DataTransceiverState.FromString(ours.recv_bytes()) for _ in range(_NUM_LEASES)]
        return asyncio.run(_pull_each(states))
    finally:
        source.kill()
        source.join()


def _pool(name: str, content: torch.Tensor) -> LocalPool:
    """On the device that a worker would take."""
    kernels = select_kernels("auto", 1, "auto")
    group = replace(_GROUP, spec=replace(_GROUP.spec, layout=kernels.kv_layout))
    kv = PagedKv.allocate(group, len(_BLOCKS), kernels.device)
    kv.blocks.copy_(content)  # a blocking copy, so it has ended before anyone reads
    return LocalPool(name, [kv], kernels, b"trial", CacheTransceiverConfig().max_tokens_in_buffer)


def _content() -> torch.Tensor:
    shape = (len(_BLOCKS), _GROUP.block_size_bytes)
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _serve_leases(connection: Connection) -> None:
    async def serve(pool: LocalPool) -> None:
        leases = Leases(2000 * _TIMEOUT_S, release=lambda *blocks: None)
        server = RpcServer(_HOST, 0, {})
        service = KvTransferService(leases, Transports(pool, "DEFAULT", ChannelFactory()))
        add_KvTransferServicer_to_server(service, server.grpc)
        await server.start()
        comm_state = pool.comm_state(join_address(_HOST, server.port))
        for request_id in range(_NUM_LEASES):
            lease = Lease(request_id, b"", len(_BLOCKS) * _GROUP.tokens_per_block, [_BLOCKS])
            leases.grant(lease)
            state = DataTransceiverState(comm_state=comm_state, lease_id=lease.id)
            connection.send_bytes(state.SerializeToString())
        await asyncio.to_thread(connection.poll, None)  # until the destination is gone
        os._exit(0)

    logging.disable()  # the destination reports what is missing
    asyncio.run(serve(_pool("trial-source", _content())))


async def _pull_each(states: list[DataTransceiverState]) -> list[Trial]:
    trials = []
    for backend in _BACKENDS:
        pool = await asyncio.to_thread(_pool, "trial-destination", torch.zeros_like(_content()))
        trial, _ = await _pull(pool, backend, states.pop())
        if backend == "NIXL" and trial.problem and not pool.is_on_host:
            _, why = await _pull(pool, "DEFAULT", states.pop())
            trial = replace(trial, host_staging=why)
        trials.append(trial)
    return trials


async def _pull(
    pool: LocalPool, backend: TransferBackend, state: DataTransceiverState
) -> tuple[Trial, Obstacle | None]:
    try:
        transports = Transports(pool, backend, ChannelFactory())
    except SetupError as error:
        cause = str(error).partition(", but ")[2].partition(". ")[0]
        return Trial(backend, cause.removesuffix(".")), None
    errors: list[Exception] = []
    pull = Pull(state, pool, wake=lambda: None)
    pull.start([_BLOCKS])
    await pull.run(Peers(transports, _TIMEOUT_S), _TIMEOUT_S, errors.append)
    if errors:
        return Trial(backend, first_line(errors[0])), None
    if not torch.equal(await asyncio.to_thread(pool.regions[0].cpu), _content()):
        return Trial(backend, "the bytes that arrived are not those that were offered"), None
    return Trial(backend, "", pull.size_bytes, pull.end_time - pull.start_time), pull.host_staging
