"""Context-only requests."""

import asyncio
import functools
from collections import defaultdict
from dataclasses import dataclass, field

from splitserve.v1.inference_pb2 import CANCELLED, TIMED_OUT, ContextPhaseParams, Request, Result
from splitserve.v1.kv_transfer_pb2 import CacheState, CommState, DataTransceiverState

from ..core.protocol import requests
from ..core.protocol.cache_state import on_dp_rank
from ..core.tenancy.shares import Shares
from ..core.tenancy.tenants import Tenant, tenant_of
from ..core.utils.errors import overloaded
from ..core.utils.messages import fields_of
from ..engine.types.kv_connector import NO_BLOCK, BlockTables
from ..engine.types.request import Job
from ..engine.types.sequence import Output
from ..worker.requests.first_tokens import write_first_tokens
from .early_leases import EarlyLeases
from .leases import Lease, Leases

_FEW_TOKENS = 2048  # while its tenant holds fewer, a prompt may have all of the pool
_MAX_UNCLAIMED_SHARE = 0.75


def may_lease(request: Request) -> bool:
    """A generation-first request does even if its first token ends it, to pass that token on."""
    return request.max_tokens > 1 or requests.is_generation_first(request)


@dataclass(frozen=True)
class ContextServer:
    leases: Leases
    early_leases: EarlyLeases
    comm_state: CommState
    cache_state: CacheState
    max_unclaimed_leases: int
    num_blocks: int
    max_window_blocks: int
    running: set[Job] = field(default_factory=set)  # that may end with a lease

    def check_room(self, request: Request) -> None:
        """Refuse a client that takes leases and does not use them, before it starves the rest."""
        if not may_lease(request):
            return
        tenant, mend = tenant_of(request), "Use their params, or abort them."
        size = self.cache_state.groups[0].tokens_per_block
        longest = size * (self.max_window_blocks or self.num_blocks)  # that one prompt holds
        leases, tokens, blocks = Shares(), Shares(), defaultdict[Tenant, set[object]](set)
        for lease in self.leases.unclaimed():
            leases.add(lease.tenant)
            blocks[lease.tenant].update(
                (lease.dp_rank, b) for b in lease.blocks[0] if b != NO_BLOCK
            )
        for holder, held in blocks.items():
            tokens.add(holder, size * len(held))
        for job in self.running:
            leases.add(job.tenant)
            tokens.add(job.tenant, min(len(job.prompt), longest))
        if not leases.has_room(tenant, self.max_unclaimed_leases):
            limit = f"max_unclaimed_leases ({self.max_unclaimed_leases})"
            raise overloaded(f"The context server is at {limit}. {mend}")
        num_tokens = min(len(request.input_token_ids), longest)
        most = _MAX_UNCLAIMED_SHARE * size * self.num_blocks
        if tokens[tenant] >= _FEW_TOKENS and not tokens.has_room(tenant, most, num_tokens):
            limit = f"over {_MAX_UNCLAIMED_SHARE:.0%} of the context server's pool"
            raise overloaded(f"Unclaimed leases would hold {limit}. {mend}")

    def lease_of(self, params: ContextPhaseParams) -> Lease | None:
        """If these params are this worker's own, and still good."""
        state = requests.transceiver_state(params)
        lease = self.leases.find(state.lease_id)
        if lease is None or lease.is_claimed or lease.num_unready:
            return None
        own_state = on_dp_rank(self.cache_state, lease.dp_rank)
        is_own = lease.prompt_hash == state.prompt_hash and state.cache_state == own_state
        return lease if is_own else None

    def begin(self, request_id: int, request: Request, job: Job) -> "ContextPhase":
        length = len(job.prompt)
        lease = Lease(request_id, requests.prompt_hash_of(request), length, [], num_unready=length)
        lease.tenant = job.tenant
        if requests.is_generation_first(request):
            lease.id = requests.early_lease_id(request)
            self.early_leases.open(lease)
            loop = asyncio.get_running_loop()

            def advance(blocks: BlockTables, num_ready: int, attempt: int) -> None:
                lease.dp_rank = job.dp_rank
                self.early_leases.advance(lease, blocks, num_ready, attempt)

            job.on_progress = functools.partial(loop.call_soon_threadsafe, advance)
        job.hands_off = True
        if may_lease(request):
            self.running.add(job)
        return ContextPhase(self, lease, job, request)

    def take_back(self, params: ContextPhaseParams, job: Job) -> None:
        """If they are this worker's own, the job goes on with their lease's blocks."""
        if lease := self.lease_of(params):
            job.inherited_blocks, job.dp_rank = self.leases.take(lease), lease.dp_rank


@dataclass(frozen=True)
class ContextPhase:
    server: ContextServer
    lease: Lease
    job: Job
    request: Request

    def annotate(self, output: Output, result: Result) -> None:
        """Put the prompt's blocks on the lease, and say how to claim it.

        If the first tokens ended the request there is no lease, but the params still work.
        """
        server, lease, job = self.server, self.lease, self.job
        is_cut_short = output.finish_reason in (TIMED_OUT, CANCELLED)
        if not output.is_final or is_cut_short or job.first_tokens is None:
            return
        is_wanted = job.on_progress is None or server.early_leases.is_live(lease)
        blocks = output.leased_blocks if is_wanted else None
        state = DataTransceiverState(
            comm_state=server.comm_state,
            cache_state=on_dp_rank(server.cache_state, job.dp_rank),
            lease_id=None if blocks is None else lease.id,
            prompt_hash=lease.prompt_hash,
            seed=job.sampling.seed,
            cached_tokens=job.stats.num_tokens_in_cached_blocks,
        )
        params = result.context_phase_params
        params.req_id, params.opaque_state = lease.request_id, state.SerializeToString()
        lease.dp_rank = job.dp_rank
        if server.cache_state.attention_dp_size > 1:
            params.ctx_dp_rank = job.dp_rank
        if requests.has_media(self.request):
            media = fields_of(self.request, ("multimodal_input", "mrope_config"))
            params.MergeFrom(ContextPhaseParams(**media))
        write_first_tokens(job.first_tokens, params)
        if job.expected[:1] == job.first_tokens.token_ids:
            params.draft_tokens.extend(job.expected[1:])
        if blocks is None:
            return
        output.leased_blocks = None  # they are the lease's to give back now
        if job.on_progress is None:
            lease.blocks, lease.num_unready = blocks, 0
            server.leases.grant(lease)
        else:
            lease.params = ContextPhaseParams.FromString(params.SerializeToString())
            server.early_leases.advance(lease, blocks, lease.num_tokens, job.stats.num_admissions)

    def close(self) -> None:
        """A lease that is ready outlives the request."""
        self.server.running.discard(self.job)
        if self.job.on_progress is not None:
            self.server.early_leases.close(self.lease)
