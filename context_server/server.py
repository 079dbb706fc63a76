"""The context server: it runs context-only requests, and leases their KV."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from splitserve.v1.inference_pb2 import CANCELLED, TIMED_OUT, ContextPhaseParams, Request, Result
from splitserve.v1.kv_transfer_pb2 import DataTransceiverState
from splitserve.v1.kv_transfer_pb2_grpc import add_KvTransferServicer_to_server
from splitserve.v1.ranks_pb2_grpc import add_LeaderServicer_to_server
from splitserve.v1.worker_pb2 import WorkerInfo

from ..core.config.settings import WorkerSettings
from ..core.protocol import requests
from ..core.protocol.cache_state import on_dp_rank
from ..core.tenancy.shares import Shares
from ..core.tenancy.tenants import Tenant, tenant_of
from ..core.utils.async_utils import until
from ..core.utils.errors import overloaded
from ..core.utils.messages import fields_of
from ..engine.thread import EngineThread
from ..engine.types.kv_connector import NO_BLOCK, BlockTables, KvConnector
from ..engine.types.request import EngineRequest
from ..engine.types.sequence import SequenceOutput
from ..kvtransfer.transports import Transports
from ..worker.phase import Caller, Phase, PhaseHandler
from ..worker.requests.first_tokens import write_first_tokens
from .early_leases import EarlyLeases
from .leases import GRACE_S, Lease, Leases
from .pool_service import LeaderService
from .transfer_service import KvTransferService

_FEW_TOKENS = 2048  # while its tenant holds fewer, a prompt may have all of the pool
_MAX_UNCLAIMED_SHARE = 0.75
_PAUSE_GRACE_S = 1.0  # for hand-offs that are under way


def may_lease(request: Request) -> bool:
    """A generation-first request does even if its first token ends it, to pass that token on."""
    return request.max_tokens > 1 or requests.is_generation_first(request)


class ContextServer(PhaseHandler):
    service_names = ("KvTransfer", "Leader")

    def __init__(
        self,
        info: WorkerInfo,
        engine: EngineThread,
        transports: Transports,
        settings: WorkerSettings,
    ) -> None:
        config = settings.cache_transceiver_config
        self.info = info
        self.leases = Leases(config.kv_transfer_timeout_ms, engine.end_lease)
        self.early_leases = EarlyLeases(self.leases)
        self.pending: set[Lease] = set()  # of the running requests that may end with a lease
        self._engine = engine
        self._transports = transports
        self._max_unclaimed = config.max_unclaimed_leases
        self._retry: asyncio.TimerHandle | None = None
        engine.watchers.add(self._evict_leases)

    def serves(self, request: Request) -> bool:
        return requests.is_context_only(request)

    def begin(self, request: Request, engine_request: EngineRequest, caller: Caller) -> Phase:
        length, prompt_hash = len(engine_request.prompt), requests.prompt_hash_of(request)
        lease = Lease(caller.request_id, prompt_hash, length, [], num_unready=length)
        lease.tenant, lease.router = engine_request.tenant, caller.router
        connector = KvConnector(hands_off=True)
        if requests.is_generation_first(request):
            lease.id = requests.early_lease_id(request)
            self.early_leases.open(lease)
            loop = asyncio.get_running_loop()
            advance = functools.partial(self.early_leases.advance, lease)
            connector.on_progress = functools.partial(loop.call_soon_threadsafe, advance)
        if may_lease(request):
            self.pending.add(lease)
        return ContextPhase(connector, self, lease, request)

    def check_room(self, request: Request) -> None:
        """Refuse a client that takes leases and does not use them, before it starves the rest."""
        if not may_lease(request):
            return
        tenant, hint = tenant_of(request), "Use their params, or abort them."
        size = self.info.cache_state.groups[0].tokens_per_block
        num_blocks = self._engine.load.blocks.total
        longest = size * (self.info.max_window_blocks or num_blocks)  # that one prompt holds
        leases, tokens, blocks = Shares(), Shares(), defaultdict[Tenant, set[object]](set)
        for lease in self.leases.unclaimed():
            leases.add(lease.tenant)
            blocks[lease.tenant] |= {(lease.dp_rank, b) for b in lease.blocks[0] if b != NO_BLOCK}
        for holder, held in blocks.items():
            tokens.add(holder, size * len(held))
        for lease in self.pending:
            leases.add(lease.tenant)
            tokens.add(lease.tenant, min(lease.num_tokens, longest))
        if not leases.has_room(tenant, self._max_unclaimed):
            limit = f"max_unclaimed_leases ({self._max_unclaimed})"
            raise overloaded(f"The context server is at {limit}. {hint}")
        num_tokens = min(len(request.input_token_ids), longest)
        max_tokens = _MAX_UNCLAIMED_SHARE * size * num_blocks
        if tokens[tenant] >= _FEW_TOKENS and not tokens.has_room(tenant, max_tokens, num_tokens):
            limit = f"over {_MAX_UNCLAIMED_SHARE:.0%} of the context server's pool"
            raise overloaded(f"Unclaimed leases would hold {limit}. {hint}")

    def find_lease(self, params: ContextPhaseParams) -> Lease | None:
        """The lease of these params, if this worker made it and it is ready and unclaimed."""
        state = requests.transceiver_state(params)
        lease = self.leases.find(state.lease_id)
        if lease is None or lease.is_claimed or lease.num_unready:
            return None
        own_state = on_dp_rank(self.info.cache_state, lease.dp_rank)
        is_own = lease.prompt_hash == state.prompt_hash and state.cache_state == own_state
        return lease if is_own else None

    def take_lease(self, params: ContextPhaseParams) -> tuple[BlockTables, int] | None:
        """For a request that this worker also decodes: the lease's blocks, and their DP rank."""
        lease = self.find_lease(params)
        return lease and (self.leases.take(lease), lease.dp_rank)

    def abort(self, request_id: int, tenant: str | None = None) -> None:
        self.leases.end_for_request(request_id, tenant)

    def disconnect(self, router: object) -> None:
        for lease in self.leases.unclaimed():
            if lease.router is router:
                self.leases.end(lease)

    @property
    def is_idle(self) -> bool:
        return not self.leases

    async def finish_hand_offs(self, timeout_s: float) -> None:
        await until(lambda: not self.leases.unclaimed(), timeout_s)

    async def release_blocks(self, is_cancelled: Callable[[], bool]) -> None:
        await until(lambda: self.is_idle or is_cancelled(), _PAUSE_GRACE_S)
        if not is_cancelled():
            self.leases.end_all()

    def add_services(self, server: grpc.aio.Server) -> None:
        ranks = self.info.comm_state if len(self.info.comm_state.ranks) > 1 else None
        service = KvTransferService(self.leases, self._transports, self.early_leases, ranks)
        add_KvTransferServicer_to_server(service, server)
        if ranks is not None:
            add_LeaderServicer_to_server(LeaderService(self.leases), server)

    def _evict_leases(self) -> None:
        """An engine that lacks blocks sleeps, and reports how many again whenever it is woken."""
        if num_missing := self._engine.num_missing_blocks:
            if self._retry is not None:
                self._retry.cancel()
            if self.leases.evict(num_missing):
                self._retry = asyncio.get_running_loop().call_later(GRACE_S, self._engine.wake)


@dataclass(frozen=True)
class ContextPhase(Phase):
    connector: KvConnector
    server: ContextServer
    lease: Lease
    request: Request

    def annotate(self, output: SequenceOutput, result: Result) -> None:
        """Put the prompt's blocks on the lease, and say how to claim it.

        If the first tokens ended the request there is no lease, but the params still work.
        """
        server, lease, state = self.server, self.lease, output.state
        is_cut_short = output.finish_reason in (TIMED_OUT, CANCELLED)
        if not output.is_final or is_cut_short or state.first_tokens is None:
            return
        is_early = self.connector.on_progress is not None
        has_ended = is_early and not server.early_leases.is_live(lease)
        blocks = None if has_ended else output.leased_blocks
        opaque = DataTransceiverState(
            comm_state=server.info.comm_state,
            cache_state=on_dp_rank(server.info.cache_state, state.dp_rank),
            lease_id=None if blocks is None else lease.id,
            prompt_hash=lease.prompt_hash,
            seed=state.request.sampling.seed,
            cached_tokens=state.stats.num_tokens_in_cached_blocks,
        )
        params = result.context_phase_params
        params.req_id, params.opaque_state = lease.request_id, opaque.SerializeToString()
        lease.dp_rank = state.dp_rank
        if server.info.cache_state.attention_dp_size > 1:
            params.ctx_dp_rank = state.dp_rank
        if requests.has_media(self.request):
            media = fields_of(self.request, ("multimodal_input", "mrope_config"))
            params.MergeFrom(ContextPhaseParams(**media))
        write_first_tokens(state.first_tokens, params)
        if list(state.draft_token_ids[:1]) == state.first_tokens.token_ids:
            params.draft_tokens.extend(state.draft_token_ids[1:])
        if blocks is None:
            return
        output.leased_blocks = None  # they are the lease's to free now
        if not is_early:
            lease.blocks, lease.num_unready = blocks, 0
            server.leases.grant(lease)
        else:
            lease.params = ContextPhaseParams.FromString(params.SerializeToString())
            attempt = state.stats.num_admissions
            server.early_leases.advance(lease, blocks, lease.num_tokens, attempt, state.dp_rank)

    def close(self) -> None:
        """A lease that is ready outlives the request."""
        self.server.pending.discard(self.lease)
        if self.connector.on_progress is not None:
            self.server.early_leases.close(self.lease)
