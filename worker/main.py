"""Starting a worker and serving until cancelled."""

import gc
import logging
import secrets
from collections.abc import Callable

from splitserve.v1.kv_transfer_pb2_grpc import add_KvTransferServicer_to_server
from splitserve.v1.worker_pb2_grpc import add_WorkerServicer_to_server

from ..context_server.transfer_service import KvTransferService
from ..core import machine
from ..core.errors import SetupError
from ..core.inference_service import InferenceService
from ..core.network import Endpoint, is_loopback
from ..core.rpc import RpcServer
from ..core.settings import Role, WorkerSettings
from ..engine.assembly import allocate_kv, build_engine, with_defaults_for
from ..engine.shaping.plugins import load_processors
from ..engine.thread import EngineThread
from ..kernels.cpu import CpuKernels
from ..kernels.memory import return_free_heap
from ..kernels.selection import select_kernels
from ..kvtransfer.nixl_agent import keep_ucx_on_loopback
from ..kvtransfer.state import LocalPool
from ..kvtransfer.transports import Transports
from ..models.checkpoint import Checkpoint
from ..models.loader import load_model
from .grammars import Grammars
from .info import describe_model, describe_worker
from .service import WorkerService
from .worker import Worker

logger = logging.getLogger(__name__)


class LoadedWorker:
    """A worker with its model and pool in memory. Making one blocks until they are."""

    def __init__(
        self,
        role: Role,
        checkpoint: Checkpoint,
        settings: WorkerSettings,
        endpoint: Endpoint,
        report_progress: Callable[[float], None],
    ) -> None:
        num_threads, processors = count_threads(settings), load_processors()
        kernels = select_kernels(
            settings.kernels, num_threads, settings.device, settings.deterministic
        )
        settings = with_defaults_for(kernels, settings)
        model = load_model(
            checkpoint,
            kernels,
            settings.dtype,
            settings.max_seq_len,
            report_progress,
            settings.quantization,
        )
        kv = allocate_kv(model, settings)
        engine = build_engine(model, kv, settings)

        if is_loopback(endpoint.host):
            keep_ucx_on_loopback()
        worker_id, transfer = f"{role}-{secrets.token_hex(4)}", settings.cache_transceiver_config
        pool = LocalPool(worker_id, kv, kernels, model.digest, transfer.max_tokens_in_buffer)
        self._transports = Transports(pool, transfer.backend)

        info = describe_worker(describe_model(checkpoint, model), engine, pool, settings)
        info.model.max_beam_width = settings.max_beam_width
        info.model.logits_post_processor_names.extend(sorted(processors))
        info.kernels = kernels.name
        info.comm_state.CopyFrom(pool.comm_state(endpoint.address))
        timeout_ms = transfer.kv_transfer_timeout_ms
        thread = EngineThread(engine)
        if isinstance(kernels, CpuKernels):
            thread.call(lambda: kernels.pin_threads(settings.pinned_cores))
        grammars = Grammars(checkpoint.folder / "tokenizer.json", info.model)
        self._worker = Worker(info, thread, self._transports, timeout_ms, grammars, processors)
        self._tokenizer_files = checkpoint.tokenizer_files()
        self._endpoint = endpoint
        gc.collect()
        return_free_heap()
        gc.freeze()  # a full collection over torch's objects would stall every stream

    async def serve(self) -> None:
        worker, endpoint = self._worker, self._endpoint
        server = RpcServer(endpoint.host, endpoint.port, ["Inference", "KvTransfer", "Worker"])
        InferenceService(worker).add_to(server)
        add_WorkerServicer_to_server(WorkerService(worker, self._tokenizer_files), server.grpc)
        transfers = KvTransferService(worker.leases, self._transports)
        add_KvTransferServicer_to_server(transfers, server.grpc)
        await server.start()
        info = worker.info
        logger.info(
            "%s serves %s at %s, on %s kernels, with %d KV blocks.",
            *(info.id, info.model.name, endpoint.address, info.kernels, worker.load.blocks.total),
        )
        try:
            await worker.engine.run()
        finally:
            await server.stop()


def count_threads(settings: WorkerSettings) -> int:
    pinned, usable = settings.pinned_cores, machine.usable_cpus()
    if not pinned:
        return settings.num_threads or machine.num_cores()
    if len(set(pinned) & set(usable)) < len(pinned):
        raise SetupError(f"pinned_cores is {list(pinned)}, but must be distinct ones of {usable}.")
    if settings.num_threads not in (None, len(pinned)):
        raise SetupError(
            f"num_threads is {settings.num_threads}, but pinned_cores has {len(pinned)}. "
            "Each thread gets one core."
        )
    return len(pinned)
