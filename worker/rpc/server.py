"""A worker's gRPC server: its services and their keys, its health, and its shutdown."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from splitserve.v1 import fleet_pb2, weights_pb2
from splitserve.v1.worker_pb2 import WORKER_STATE_READY
from splitserve.v1.worker_pb2_grpc import add_WorkerServicer_to_server

from ...core.config.settings import WorkerSettings
from ...core.protocol.admin import ADMIN
from ...core.serving.failed_calls import abort_on_worker_errors
from ...core.serving.inference_service import INFERENCE, InferenceService
from ...core.serving.inflight_limiter import InflightLimiter
from ...core.serving.rpc import RpcServer
from ...core.utils.network import ListenAddress
from ...distributed.rank_group import RankGroup
from ...models.config.checkpoint import Checkpoint
from ..admin.experts import ExpertRecorder
from ..admin.fleet_service import FleetService
from ..admin.live_settings import LiveSettings
from ..admin.pause import PauseAdmin
from ..admin.profiling import WorkerProfiling
from ..admin.service import WorkerAdmin
from ..admin.servicer import make_servicer
from ..admin.weights.checkpoint_check import CheckpointCheck
from ..admin.weights.manager import WeightManager
from ..admin.weights.service import WeightsAdmin
from ..admin.weights.sources import WeightSources
from ..state.access import WorkerAccess
from ..worker import Worker
from .service import WorkerService

logger = logging.getLogger(__name__)

_WEIGHTS = weights_pb2.DESCRIPTOR.services_by_name["Weights"]
_FLEET = fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]
_GRACE_S = 2.0  # for replies that are on their way out


class WorkerServer:
    def __init__(
        self,
        worker: Worker,
        weight_manager: WeightManager,
        checkpoint: Checkpoint,
        endpoint: ListenAddress,
        settings: WorkerSettings,
        access: WorkerAccess,
        rank_group: RankGroup | None = None,
    ) -> None:
        self.worker, tokenizer_files = worker, checkpoint.tokenizer_files()
        worker.info.checkpoint_digest = worker.info.cache_state.weights_digest
        worker.info.tokenizer_digest = _digest_of(tokenizer_files)
        self._rank_group = rank_group
        model, check = weight_manager.model, CheckpointCheck(checkpoint, worker.info.model)
        sources = WeightSources(model, settings, access.channels, endpoint.host, check)
        self._weights = WeightsAdmin(worker, weight_manager, sources)
        self._service = WorkerService(worker, self._weights, tokenizer_files)
        self._admin = admin = WorkerAdmin(worker, settings)
        pauses, live_settings = PauseAdmin(worker, weight_manager), LiveSettings(worker, settings)
        self._fleet = FleetService(worker, pauses, live_settings, admin.request_log)
        experts = ExpertRecorder(worker, model, rank_group)
        profiling = WorkerProfiling(worker, settings.output_dir)
        parts = admin, self._weights, pauses, live_settings, experts, profiling
        self._admin_servicer = make_servicer(worker, *parts)
        self._endpoint = endpoint
        self._silence_s = 2 * settings.freeze_timeout_s
        self._access = access

    async def serve(self, on_listening: Callable[[], None] = lambda: None) -> None:
        """Until it is cancelled, or has been drained and told to exit."""
        worker, server = self.worker, self._build_server()
        await server.start()
        on_listening()
        info, address = worker.info, self._endpoint.address
        logger.info(
            "%s serves %s at %s, on %s kernels, with %d KV blocks.",
            *(info.id, info.model.name, address, info.kernels, worker.load.blocks.total),
        )
        loops = [worker.engine.run(), worker.health.run(), self._report_health(server)]
        if self._rank_group is not None:
            loops.append(self._rank_group.watch(worker.engine.heartbeat))
        tasks = [asyncio.create_task(each) for each in (*loops, self._end_after_drain(server))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except Exception as error:
            if self._rank_group is not None:  # or the other ranks would exit with success
                self._rank_group.fail(str(error))
            raise
        finally:
            await server.stop()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self._rank_group is not None:
                self._rank_group.shut_down()

    async def drain(self) -> None:
        """For SIGTERM. It never returns: `serve` does."""
        self._admin.drain(exits=True)
        await asyncio.Future()

    def _build_server(self) -> RpcServer:
        worker, (host, port, _), access = self.worker, self._endpoint, self._access
        services = ["Inference", "Worker", *(n for p in worker.phases for n in p.service_names)]
        guards = dict.fromkeys(services, access.cluster_key.check)
        guards["Admin"] = access.admin_key.check
        # These can make the worker call any address with the cluster key, so they need that key.
        guards["Weights"] = guards["Fleet"] = (access.cluster_key or access.admin_key).check
        on_refusal = self._admin.request_log.log_refusal
        server = RpcServer(host, port, guards, access.credentials, self._silence_s, on_refusal)
        server.add(INFERENCE, worker.limiter, InferenceService(worker), self._service.watches)
        server.add(ADMIN, InflightLimiter(), *abort_on_worker_errors(self._admin_servicer))
        server.add(_WEIGHTS, InflightLimiter(), self._weights)
        server.add(_FLEET, InflightLimiter(), self._fleet)
        add_WorkerServicer_to_server(self._service, server.grpc)
        for phase in worker.phases:
            phase.add_services(server.grpc)
        return server

    async def _report_health(self, server: RpcServer) -> None:
        tick = asyncio.Event()
        self.worker.health.watchers.add(tick.set)
        while True:
            await tick.wait()
            tick.clear()
            await server.set_serving(self.worker.health.state == WORKER_STATE_READY)

    async def _end_after_drain(self, server: RpcServer) -> None:
        await self._admin.may_exit.wait()
        self._service.end()
        await server.stop(_GRACE_S)


def _digest_of(files: list[Path]) -> bytes:
    parts = [(path.name, hashlib.sha256(path.read_bytes()).digest()) for path in files]
    return hashlib.sha256(repr(parts).encode()).digest()
