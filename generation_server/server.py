"""The generation server: it runs generation-only requests, on KV that it pulls."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from grpc import StatusCode
from grpc.aio import AioRpcError

from splitserve.v1.inference_pb2 import ContextPhaseParams, Request, Result
from splitserve.v1.kv_transfer_pb2 import DataTransceiverState
from splitserve.v1.worker_pb2 import Load, WorkerInfo

from ..core.config.limits import limits_of
from ..core.config.settings import WorkerSettings
from ..core.protocol import requests
from ..core.protocol.cache_state import find_mismatch, is_either_updated
from ..core.protocol.requests import PARAMS
from ..core.utils.errors import RequestError, invalid
from ..core.validation.hand_off import check_first_tokens
from ..engine.thread import EngineThread
from ..engine.types.kv_connector import BlockTables, KvConnector
from ..engine.types.request import EngineRequest
from ..engine.types.sequence import SequenceOutput
from ..kvtransfer.transports import Transports
from ..worker.phase import Caller, Phase, PhaseHandler
from ..worker.requests.first_tokens import read_first_tokens
from .multi_rank_route import Followers
from .peers import Peers
from .pull import Pull, explain

logger = logging.getLogger(__name__)

_MOST_PATIENCE_S = 0.05  # for which a step waits for a pull, if half a step is longer


class LocalLeases(Protocol):
    """The leases of this worker's own context server."""

    def find_lease(self, params: ContextPhaseParams) -> object: ...

    def take_lease(self, params: ContextPhaseParams) -> tuple[BlockTables, int] | None: ...


class GenerationServer(PhaseHandler):
    def __init__(
        self,
        info: WorkerInfo,
        engine: EngineThread,
        transports: Transports,
        settings: WorkerSettings,
        local_leases: LocalLeases,
        followers: Followers = (),
    ) -> None:
        self._limits = limits_of((info, "generation"))
        self._wake, self._totals = engine.wake, engine.totals
        self._pool = transports.pool
        # A CPU's steps are long beside a pull, which on one machine needs the same cores anyway.
        is_worth_waiting = self._pool.is_on_host and settings.layout.num_ranks == 1
        self._most_patience_s = _MOST_PATIENCE_S if is_worth_waiting else 0.0
        self._paths = transports.paths
        self._peers = Peers(transports, settings.freeze_timeout_s, followers)
        self._timeout_ms = settings.cache_transceiver_config.kv_transfer_timeout_ms
        self._local_leases = local_leases
        self._pulls: dict[asyncio.Task[None], Pull] = {}
        self._num_recomputes = 0

    def serves(self, request: Request) -> bool:
        return requests.is_generation_only(request)

    def has_begun(self, request: Request) -> bool:
        with contextlib.suppress(RequestError):  # validation says what is wrong with its params
            if not requests.is_generation_first(request):
                return bool(self._local_leases.find_lease(request.context_phase_params))
        return False

    def begin(self, request: Request, engine_request: EngineRequest, caller: Caller) -> Phase:
        """Start the pull. If it fails the engine computes the prompt, for the same answer."""
        params, state = request.context_phase_params, _state_of(request)
        states = (state.cache_state, self._pool.cache_state)
        # Across an update the claim is refused, or the lease is gone, and the prompt is computed.
        if params.opaque_state and (mismatch := find_mismatch(*states, is_either_updated(*states))):
            raise invalid(PARAMS, f"cannot be used here: the two workers have {mismatch}")
        is_early = requests.is_generation_first(request)
        connector = KvConnector(awaits_first_tokens=is_early)
        options = engine_request.token_outputs  # so that no cycle keeps its adapter and media alive

        def take_params(given: ContextPhaseParams) -> None:
            connector.first_tokens = read_first_tokens(given, options)
            if given.draft_tokens:
                connector.draft_token_ids = [given.first_gen_tokens[0], *given.draft_tokens]

        def take_late_params(late: ContextPhaseParams) -> None:
            check_first_tokens(request, late, self._limits)
            state.cached_tokens = requests.transceiver_state(late).cached_tokens
            take_params(late)

        def on_failure(error: Exception) -> None:
            if isinstance(error, RequestError):
                caller.fail(error)
            elif isinstance(error, AioRpcError) and error.code() == StatusCode.INVALID_ARGUMENT:
                caller.fail(invalid(PARAMS, "was made for another prompt"))
            elif not (
                pull.abandoned.is_set() or engine_request.is_ended_by(connector.first_tokens)
            ):
                self._report_recompute(state, error)

        patience_s = 0.0
        if not is_early:
            take_params(params)
            patience_s = min(self._totals.last_decode_s / 2, self._most_patience_s)
        late = take_late_params if is_early else None
        pull = Pull(state, self._pool, self._wake, late, patience_s)
        if self.has_begun(request) and (local := self._local_leases.take_lease(params)):
            (connector.local_blocks, connector.dp_rank), pull.transport = local, "local"
        else:
            connector.source, connector.is_due = pull, pull.is_due if patience_s else None
            self._start(pull, on_failure)
        return GenerationPhase(connector, pull, self._pool.worker_id)

    def discard(self, request: Request) -> None:
        """End its lease, since nobody will pull it. Params of another prompt are left alone."""
        with contextlib.suppress(RequestError):
            if requests.is_for_prompt(request):
                state = requests.transceiver_state(request.context_phase_params)
                (pull := Pull(state, self._pool, self._wake)).abandon()
                self._start(pull, lambda error: None)

    def add_load(self, load: Load) -> None:
        load.num_recomputes = self._num_recomputes

    def interrupt(self) -> None:
        """Reads that have begun still end. The other requests compute their prompts."""
        for pull in self._pulls.values():
            pull.abandon()

    async def close_connections(self) -> None:
        if self._pulls:
            await asyncio.wait(self._pulls)
        await self._peers.close_all()

    def _start(self, pull: Pull, on_failure: Callable[[Exception], None]) -> None:
        task = asyncio.create_task(pull.run(self._peers, self._timeout_ms / 1000, on_failure))
        self._pulls[task] = pull
        task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[None]) -> None:
        if (why := self._pulls.pop(task).host_staging) is not None:
            self._paths.count_staged_pull(why)

    def _report_recompute(self, state: DataTransceiverState, error: Exception) -> None:
        timeout = f"no KV within kv_transfer_timeout_ms ({self._timeout_ms})"
        cause = timeout if isinstance(error, TimeoutError) else explain(error)
        self._num_recomputes += 1
        self._paths.record_failure(requests.source_agent(state), cause)
        logger.warning("Recomputing the prompt: %s.", cause)


def _state_of(request: Request) -> DataTransceiverState:
    params = request.context_phase_params
    if params.opaque_state:
        return requests.transceiver_state(params)
    source = WorkerInfo()  # a client's own generation-first request says only where it is
    source.comm_state.ranks.add().agent_state.connection_info = params.disagg_info_endpoint
    return requests.early_state(request, source)


@dataclass(frozen=True)
class GenerationPhase(Phase):
    connector: KvConnector
    pull: Pull
    worker_id: str

    def annotate(self, output: SequenceOutput, result: Result) -> None:
        state, pull = output.state, self.pull
        result.cached_tokens = state.num_spared_tokens(pull.state.cached_tokens)
        if not result.HasField("perf_metrics"):
            return
        metrics = result.perf_metrics
        metrics.context_server = requests.source_agent(pull.state).name
        if state.stats.first_scheduled_time is not None:  # or else the first token ended it
            metrics.generation_server = self.worker_id
            metrics.transport = pull.transport or "recompute"
        if pull.end_time:
            metrics.kv_cache_size = pull.size_bytes
            metrics.kv_cache_transfer_start = pull.start_time
            metrics.kv_cache_transfer_end = pull.end_time

    def close(self) -> None:
        self.pull.abandon()
