"""What stands in for the stream between the real router and one simulated worker."""

from dataclasses import dataclass, field

from splitserve.v1.cache_pb2 import CacheCreated
from splitserve.v1.worker_pb2 import (
    WORKER_STATE_READY,
    ExchangeResponse,
    Load,
    WorkerInfo,
)

from ...core.config.roles import PROTO_ROLES
from ...core.config.settings import Role
from ...core.protocol import requests
from ...engine.kv_cache.blocks.entry import Changes
from ...engine.types.kv_connector import KvConnector
from ...engine.types.request import EngineRequest
from ...engine.types.sequence import SequenceOutput
from ...loadtest.load.records import RequestRecord
from ...router.registry.remote_worker import RemoteWorker, Submit
from ...worker.state.cache_events import CacheEvents
from .coasting import SAMPLED
from .hand_off import HandOff
from .traffic import TOKEN_ID, SimulatedState
from .worker import SimulatedWorker


@dataclass
class Flight:
    """What the workers need to know of a request that a real one would carry."""

    prompt: list[int]
    record: RequestRecord
    hand_off: HandOff = field(default_factory=HandOff)


class Link:
    """Only a request's end goes back to the router. Its tokens' times go into its record."""

    def __init__(
        self, remote: RemoteWorker, worker: SimulatedWorker, flights: dict[int, Flight]
    ) -> None:
        self.remote, self.worker, self._flights = remote, worker, flights
        self._events = CacheEvents(CacheCreated(), buffer_size=0)
        self._last_event_id = 0
        cache, longest = worker.scheduler.cache, worker.fleet.kv_tokens
        info = WorkerInfo(id=remote.address, max_prompt_len=longest, max_decode_len=longest)
        info.reserves_output = worker.scheduler.reserves_output
        info.comm_state.ranks.add()  # which generation-first asks for its address
        info.cache_root_hash = cache.prefix_cache.root_hash if cache.prefix_cache.is_on else b""
        info.cache_state.groups.add(tokens_per_block=cache.tokens_per_block)
        remote.set_info(info)
        worker.listener = self
        worker.report()

    def set_role(self, role: Role, is_lent: bool) -> None:
        info = self.remote.info
        info.role, info.is_lent = PROTO_ROLES[role], is_lent
        self.remote.set_info(info)

    async def forward_commands(self) -> None:
        while True:
            for command in await self.remote.outbox.take():
                if isinstance(command, Submit):  # the others end what has ended already
                    self.worker.submit(self._state_of(command))

    def on_report(
        self, ends: list[SequenceOutput], changes: Changes, load: Load, num_seen: int
    ) -> None:
        update = ExchangeResponse(load=load, num_submissions_seen=num_seen)
        update.load.state = WORKER_STATE_READY
        if changes:
            self._events.add_changes(changes)
        if self.remote.cache.is_watched and self._last_event_id != self._events.last_id:
            update.cache_events.extend(self._events.since(self._last_event_id))
            self._last_event_id = self._events.last_id
        for output in ends:
            state = output.state
            assert isinstance(state, SimulatedState)
            result = update.responses.add(request_id=state.attempt_id).result
            result.is_final = result.is_sequence_final = True
            result.finish_reason = output.finish_reason
            result.output_token_ids.append(TOKEN_ID)
            if state.record.cached_tokens is None:
                state.record.cached_tokens = state.stats.num_tokens_in_cached_blocks
            if output.leased_blocks is not None:
                result.context_phase_params.first_gen_tokens.append(TOKEN_ID)
                hand_off = self._flights[state.request.request_id].hand_off
                hand_off.lease(self.worker, output.leased_blocks, len(state.request.prompt))
        self.remote.apply_update(update)

    def _state_of(self, command: Submit) -> SimulatedState:
        request, flight = command.request, self._flights[command.origin.request_id]
        connector = KvConnector(hands_off=requests.is_context_only(request))
        if requests.is_generation_only(request):
            connector.awaits_first_tokens = requests.is_generation_first(request)
            connector.first_tokens = SAMPLED
            connector.source = flight.hand_off.claim(self.worker, len(flight.prompt))
        elif requests.is_generation_first(request):
            connector.on_progress = flight.hand_off.on_progress
        engine_request = EngineRequest(
            flight.prompt,
            request.max_tokens,
            request_id=command.origin.request_id,
            cache_salt=request.cache_salt,
            connector=connector,
        )
        return SimulatedState(engine_request, record=flight.record, attempt_id=command.request_id)
