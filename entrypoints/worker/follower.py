"""Any rank but the first. It has a shard of the model and of the KV, and runs rank 0's steps."""

import asyncio
import functools
import os
from collections.abc import Callable

import torch

from splitserve.v1.kv_transfer_pb2_grpc import add_KvTransferServicer_to_server
from splitserve.v1.ranks_pb2_grpc import LeaderStub, add_FollowerServicer_to_server

from ...context_server.pool_service import PoolService, ask_leader
from ...core.config.parallel import Shard
from ...core.config.settings import WorkerSettings
from ...core.serving.rpc import RpcServer
from ...core.utils.network import ListenAddress, split_address
from ...distributed import rendezvous
from ...distributed.collectives import Collectives, find_store
from ...distributed.communicators import RankCommunicator
from ...distributed.connection import Message, read_step
from ...distributed.follower import LeaderConnection
from ...distributed.hosts import ranks_on_host
from ...engine import build
from ...engine.runner.model_runner import ModelRunner
from ...generation_server.fetch_service import FetchService
from ...generation_server.peers import Peers
from ...kernels.paged_kv import PagedKv
from ...kvtransfer.transports import Transports
from ...models.config.checkpoint import Checkpoint
from ...models.layers.model import Model
from ...worker.admin.experts import read_loads
from ...worker.state.access import WorkerAccess
from .rank_setup import finish_start_up, init_kernels, load_shard, open_pool, pin_threads


class RankExecutor:
    """A method for each of rank 0's commands."""

    def __init__(
        self,
        model: Model,
        settings: WorkerSettings,
        collectives: Collectives,
        open_server: Callable[..., str],
    ) -> None:
        self._model = model
        self._settings = settings
        self._collectives = collectives
        self._open_server = open_server
        self._kv: list[PagedKv] = []
        self._runners: list[ModelRunner] = []  # the model's, and its draft's
        self._communicators: list[RankCommunicator] = []

    def digests(self) -> tuple[str, dict[str, str]]:
        parameters = self._model.parameters
        digests = {name: digest.hex() for name, digest in parameters.digests.items()}
        return parameters.config_digest.hex(), digests

    def measure_pool(self) -> tuple[int, int]:
        return build.measure_pool(self._model, self._settings)

    def allocate(self, num_blocks: int, num_states: int) -> bool:
        # Free those of a GPU's profiling run.
        self._kv, self._runners, self._communicators = [], [], []
        model, settings, group = self._model, self._settings, self._collectives
        self._kv = kv = build.allocate_pool(model, settings, num_blocks, num_states)
        for each, _ in build.with_their_kv(model, kv):
            self._communicators.append(RankCommunicator(each, settings, group))
        self._runners = build.build_runners(model, kv, settings, group.shard, self._communicators)
        return True

    def serve(self, worker_id: str, leader: str) -> tuple[str, int]:
        address = self._open_server(self._kv, worker_id, leader)
        pin_threads(self._model.kernels, self._settings)
        finish_start_up(self._model)
        return address, os.getpid()

    def step(self, runner_index: int, received: Message) -> None:
        runner, step = self._runners[runner_index], read_step(received)
        (runner.compute if step.chunks else runner.prepare)(step)

    def logits(self, runner_index: int, shape: list[int], dtype: str, slots: list[int]) -> None:
        hidden = torch.empty(shape, dtype=getattr(torch, dtype), device=self._model.kernels.device)
        lm_head = self._runners[runner_index].lm_head
        self._communicators[runner_index].gather_logits(lm_head, hidden, slots)

    def expert_loads(self) -> list[tuple[int, list[int]]]:
        return read_loads(self._model)


class FollowerServer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: WorkerSettings,
        endpoint: ListenAddress,
        access: WorkerAccess,
        rank: int,
        leader: str,
    ) -> None:
        """Returns once it has joined rank 0."""
        self._kernels, self._settings = kernels, settings = init_kernels(settings, rank)
        config = rendezvous.shared_config(settings, kernels.name, checkpoint)
        connection, self._welcome = rendezvous.join(leader, rank, config, access.cluster_key)
        self._leader = LeaderConnection(connection, settings.freeze_timeout_s)
        self._shard = Shard(settings.layout, rank)
        self._leader_host = split_address(leader)[0]
        is_with_leader = 0 in ranks_on_host(settings, rank)
        self._own_ip = self._welcome["leader_ip"] if is_with_leader else connection.own_ip
        self._checkpoint = checkpoint
        self._endpoint = endpoint
        self._access = access
        self._server: RpcServer | None = None

    async def serve(self) -> None:
        """Until rank 0 is gone, or a command fails."""
        loop, settings, shard = asyncio.get_running_loop(), self._settings, self._shard

        def load() -> RankExecutor:
            store = find_store(self._leader_host, self._welcome["store_port"])
            group = shard, store, self._welcome["secret"], self._own_ip
            collectives = Collectives(*group, self._kernels.device, settings.deterministic)
            model = load_shard(self._checkpoint, self._kernels, settings, collectives)

            def open_server(kv: list[PagedKv], worker_id: str, leader: str) -> str:
                host = self._endpoint.host  # `open_pool` waits for the device, so it runs here
                transports = open_pool(worker_id, model, kv, settings, shard, host, self._access)
                asyncio.run_coroutine_threadsafe(self._listen(transports, leader), loop).result()
                return self._endpoint.address

            return RankExecutor(model, settings, collectives, open_server)

        await self._leader.serve(load)

    async def drain(self) -> None:
        """For SIGTERM. Rank 0 needs this rank until it has drained, and then ends it."""
        await asyncio.Future()

    async def _listen(self, transports: Transports, leader: str) -> None:
        settings, shard, access = self._settings, self._shard, self._access
        host, port, _ = self._endpoint
        guards = {"KvTransfer": access.cluster_key.check, "Follower": access.cluster_key.check}
        silence_s = 2 * settings.freeze_timeout_s
        self._server = server = RpcServer(host, port, guards, access.credentials, silence_s)
        guard = functools.partial(
            ask_leader, LeaderStub(access.channels.open(leader)), shard.dp_rank
        )
        add_KvTransferServicer_to_server(PoolService(guard, transports), server.grpc)
        fetches = FetchService(Peers(transports, settings.freeze_timeout_s))
        add_FollowerServicer_to_server(fetches, server.grpc)
        await server.start()
