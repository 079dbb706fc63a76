"""Rank 0's part in starting a worker that has several ranks."""

import secrets

from splitserve.v1.worker_pb2 import WorkerInfo

from ...core.config.parallel import Shard
from ...core.config.settings import WorkerSettings
from ...core.utils.errors import SetupError
from ...core.utils.network import listen
from ...distributed.collectives import Collectives, host_store
from ...distributed.communicators import LeaderCommunicator
from ...distributed.connection import encode
from ...distributed.rank_group import RankGroup
from ...distributed.rendezvous import Rendezvous, gather, shared_config
from ...engine.build import size_of_pool, with_their_kv
from ...engine.runner.communicator import Communicator
from ...engine.runner.pool_size import PoolSize
from ...generation_server.multi_rank_route import Follower
from ...kernels.interface import Kernels
from ...kernels.paged_kv import PagedKv
from ...models.config.checkpoint import Checkpoint
from ...models.layers.model import Model
from ...worker.state.access import WorkerAccess


class Leader:
    """It is the `Followers` that the engine is built with."""

    _model: Model

    def __init__(
        self,
        rendezvous: Rendezvous,
        checkpoint: Checkpoint,
        settings: WorkerSettings,
        kernels: Kernels,
        access: WorkerAccess,
    ) -> None:
        """Returns once all ranks have joined."""
        config = shared_config(settings, kernels.name, checkpoint)
        with rendezvous.listener as listener:
            num_ranks, key = settings.layout.num_ranks, access.cluster_key
            connections = gather(listener, num_ranks, config, key, rendezvous.check)
            store = host_store(listen(listener.getsockname()[0], 0, "--leader"))
        self.rank_group = RankGroup(connections, settings.freeze_timeout_s, rendezvous.abandon)
        # On this host its own name may mean loopback, so the address is the one that others reach.
        secret, own_ip = secrets.token_hex(16), connections[-1].own_ip
        self.rank_group.send(encode(store_port=store.port, secret=secret, leader_ip=own_ip))
        group = Shard(settings.layout), store, secret, own_ip
        self.collectives = Collectives(*group, kernels.device, settings.deterministic)
        self._settings = settings
        self._access = access

    def complete(self, model: Model) -> None:
        """Wait until the others have loaded their shards, and add their weights to its digest."""
        self._model, parameters = model, model.parameters
        for rank, (config_digest, digests) in enumerate(self.rank_group.ask(digests=()), start=1):
            if config_digest != parameters.config_digest.hex():
                raise SetupError(f"Rank {rank} has loaded another model than rank 0.")
            parameters.digests |= {name: bytes.fromhex(each) for name, each in digests.items()}

    def measure_pools(self) -> list[PoolSize]:
        return [PoolSize(*size) for size in self.rank_group.ask(measure_pool=())]

    def lead(self, kv: list[PagedKv]) -> list[Communicator]:
        self.rank_group.ask(allocate=size_of_pool(self._model, kv))
        rest = self._settings, self.collectives, self.rank_group
        pairs = enumerate(with_their_kv(self._model, kv))
        return [LeaderCommunicator(model, *rest, index) for index, (model, _) in pairs]

    def open_pools(self, info: WorkerInfo, address: str) -> list[Follower]:
        """Have the others serve their shards of the KV, and add them to `info`."""
        addresses, pids = zip(*self.rank_group.ask(serve=(info.id, address)), strict=True)
        info.rank_pids.extend(pids)
        return [
            Follower(shard, each, self._access.channels, self.rank_group.fail)
            for shard, each in zip(self._settings.layout.shards()[1:], addresses, strict=True)
        ]
