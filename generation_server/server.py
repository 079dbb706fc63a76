"""Generation-only requests."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from grpc import StatusCode
from grpc.aio import AioRpcError

from splitserve.v1.inference_pb2 import ContextPhaseParams, Request, Result
from splitserve.v1.kv_transfer_pb2 import DataTransceiverState
from splitserve.v1.worker_pb2 import WorkerInfo

from ..core.config.limits import Limits
from ..core.config.settings import WorkerSettings
from ..core.protocol import requests
from ..core.protocol.cache_state import find_mismatch, is_either_updated
from ..core.protocol.requests import PARAMS
from ..core.utils.errors import RequestError, invalid
from ..core.validation.hand_off import check_first_tokens
from ..engine.types.request import Job
from ..engine.types.sequence import Output
from ..kvtransfer.transports import Transports
from ..worker.requests.first_tokens import read_first_tokens
from .peers import Peers
from .pull import Pull, explain
from .reader import Followers

logger = logging.getLogger(__name__)


class GenerationServer:
    def __init__(
        self,
        transports: Transports,
        settings: WorkerSettings,
        wake: Callable[[], None],
        followers: Followers = (),
    ) -> None:
        self._pool = transports.pool
        self._paths = transports.paths
        self._peers = Peers(transports, settings.freeze_timeout_s, followers)
        self._timeout_ms = settings.cache_transceiver_config.kv_transfer_timeout_ms
        self._wake = wake
        self._pulls: dict[asyncio.Task[None], Pull] = {}
        self.num_recomputes = 0

    def begin(
        self, request: Request, limits: Limits, job: Job, fail: Callable[[RequestError], None]
    ) -> "GenerationPhase":
        """Start the pull. If it fails the engine computes the prompt, for the same answer."""
        params, state = request.context_phase_params, _state_of(request)
        states = (state.cache_state, self._pool.cache_state)
        # Across an update the claim is refused, or the lease is gone, and the prompt is computed.
        if params.opaque_state and (mismatch := find_mismatch(*states, is_either_updated(*states))):
            raise invalid(PARAMS, f"cannot be used here: the two workers have {mismatch}")

        def take_params(late: ContextPhaseParams) -> None:
            check_first_tokens(request, late, limits)
            state.cached_tokens = requests.transceiver_state(late).cached_tokens
            _take_first_tokens(job, late)

        job.awaits_first_tokens = requests.is_generation_first(request)
        if not job.awaits_first_tokens:
            _take_first_tokens(job, params)
        late = take_params if job.awaits_first_tokens else None
        pull = Pull(state, self._pool, self._wake, late, lambda: job.dp_rank)
        if job.inherited_blocks is not None:  # this worker ran the context phase too
            pull.transport = "local"
            return GenerationPhase(pull, self._pool.worker_id)
        job.source = pull

        def on_failure(error: Exception) -> None:
            if isinstance(error, RequestError):
                fail(error)
            elif isinstance(error, AioRpcError) and error.code() == StatusCode.INVALID_ARGUMENT:
                fail(invalid(PARAMS, "was made for another prompt"))
            elif not pull.abandoned.is_set() and not job.is_ended_by_first_tokens():
                self.num_recomputes += 1
                cause = self._explain(error)
                self._paths.record_failure(requests.source_agent(state), cause)
                logger.warning("Recomputing the prompt: %s.", cause)

        self._start(pull, on_failure)
        return GenerationPhase(pull, self._pool.worker_id)

    def let_go(self, params: ContextPhaseParams) -> None:
        """End the lease of a request that was refused here."""
        pull = Pull(requests.transceiver_state(params), self._pool, self._wake)
        pull.abandon()
        self._start(pull, lambda error: None)

    def abandon_pulls(self) -> None:
        """Reads that have begun still end. The other requests compute their prompts."""
        for pull in self._pulls.values():
            pull.abandon()

    async def close_links(self) -> None:
        """After `abandon_pulls`."""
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

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no KV within kv_transfer_timeout_ms ({self._timeout_ms})"
        return explain(error)


def _take_first_tokens(job: Job, params: ContextPhaseParams) -> None:
    job.first_tokens = read_first_tokens(params, job.wanted)
    if params.draft_tokens:
        job.expected = [params.first_gen_tokens[0], *params.draft_tokens]


def _state_of(request: Request) -> DataTransceiverState:
    params = request.context_phase_params
    if params.opaque_state:
        return requests.transceiver_state(params)
    owner = WorkerInfo()  # a client's own generation-first request says only where it is
    owner.comm_state.ranks.add().agent_state.connection_info = params.disagg_info_endpoint
    return requests.early_state(request, owner)


@dataclass(frozen=True)
class GenerationPhase:
    pull: Pull
    worker_id: str

    def annotate(self, output: Output, result: Result) -> None:
        job, pull = output.job, self.pull
        result.cached_tokens = job.num_spared_tokens(pull.state.cached_tokens)
        if not result.HasField("perf_metrics"):
            return
        metrics = result.perf_metrics
        metrics.context_server = requests.source_agent(pull.state).name
        if job.stats.first_scheduled_time is not None:  # or else the first token ended it
            metrics.generation_server = self.worker_id
            metrics.transport = pull.transport or "recompute"
        if pull.end_time:
            metrics.kv_cache_size = pull.size_bytes
            metrics.kv_cache_transfer_start = pull.start_time
            metrics.kv_cache_transfer_end = pull.end_time

    def close(self) -> None:
        self.pull.abandon()
