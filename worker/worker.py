"""An engine with both roles. Which of them it plays is up to the requests that it is sent."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncGenerator, Mapping

from grpc import StatusCode

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.inference_pb2 import (
    CANCELLED,
    TIMED_OUT,
    AbortRequest,
    ModelInfo,
    OpenSessionRequest,
    Request,
    Response,
    Result,
)
from splitserve.v1.metrics_pb2 import Origin
from splitserve.v1.worker_pb2 import WORKER_STATE_STALLED, Load, WorkerInfo

from ..context_server.early_leases import EarlyLeases
from ..context_server.leases import GRACE_S, Leases
from ..context_server.server import ContextServer
from ..core.config.limits import Limits, limits_of
from ..core.config.settings import ROLES, WorkerSettings
from ..core.multimodal.processor import MediaProcessor, refuse_media
from ..core.observability.monitor import Monitor
from ..core.protocol import requests
from ..core.protocol.results import never_started
from ..core.serving.inflight_limiter import InflightLimiter
from ..core.serving.output_queue import OutputQueue
from ..core.serving.request_context import RequestContext, RequestContexts
from ..core.tenancy.tenants import tenant_asked_for
from ..core.utils.errors import RequestError, invalid, overloaded, unavailable
from ..core.validation.preprocess import preprocess_request
from ..engine.sampling.logits_processors.plugins import Processor
from ..engine.thread import EngineThread
from ..generation_server.reader import Followers
from ..generation_server.server import GenerationServer
from ..kvtransfer.transports import Transports
from .requests.adapters import AskRouter, WorkerAdapters
from .requests.coalescer import OutputCoalescer
from .requests.encoder_handler import EncoderHandler
from .requests.encoding import Encoding, Supply, own_supply
from .requests.engine_request import make_job
from .requests.grammars import Grammars
from .requests.handler import BothPhases, Phase, Reply, RequestHandler
from .requests.media import WorkerMedia
from .state.cache_events import CacheEvents
from .state.health import Health
from .state.pauses import Pauses


class Worker:
    """A `Backend`."""

    def __init__(
        self,
        info: WorkerInfo,
        engine: EngineThread,
        cache_events: CacheEvents,
        transports: Transports,
        settings: WorkerSettings,
        grammars: Grammars,
        processors: Mapping[str, Processor],
        adapters: WorkerAdapters,
        followers: Followers = (),
        encoding: Encoding | None = None,
    ) -> None:
        self.info = info
        self.address = requests.agent_of(info.comm_state).connection_info
        self.engine = engine
        self.adapters = adapters
        adapters.on_change = self.announce_info
        self.cache_events = cache_events
        transfer = settings.cache_transceiver_config
        self.leases = Leases(transfer.kv_transfer_timeout_ms, engine.end_lease)
        self.early_leases = EarlyLeases(self.leases)
        self._next_look: asyncio.TimerHandle | None = None
        engine.watchers.add(self._free_leased_blocks)
        self.health = Health(engine.pulse, settings.freeze_timeout_s)
        self.limiter = InflightLimiter(
            settings.max_open_request_bytes, settings.max_open_reply_bytes
        )
        self.request_contexts = RequestContexts()
        self.monitor = Monitor(settings)
        self._context = ContextServer(
            self.leases,
            self.early_leases,
            info.comm_state,
            info.cache_state,
            transfer.max_unclaimed_leases,
            engine.load.blocks.total,
            info.max_window_blocks,
        )
        self.generation = GenerationServer(transports, settings, engine.wake, followers)
        self.transports = transports
        self.pauses = Pauses(
            engine,
            self.health,
            self.leases,
            self.generation,
            self._abort_all,
            settings.drain_timeout_s,
        )
        self.media = encoding and WorkerMedia(
            encoding, engine.wake, lambda: self.pauses.is_engine_paused
        )
        self.num_info_changes = 0
        self._intake = MediaProcessor(settings.media_config)
        self._calls = weakref.WeakSet[RequestHandler | EncoderHandler]()
        self.max_queued = settings.max_open_requests
        self._grammars = grammars
        self._processors = processors
        self._limits = {phases: limits_of((info, phases)) for phases in ROLES}

    @property
    def load(self) -> Load:
        load = Load(num_recomputes=self.generation.num_recomputes, state=self.health.state)
        load.MergeFrom(self.engine.load)
        if self.media is not None:
            load.num_waiting += self._num_encoder_calls
            load.num_encoded = self.media.encoding.num_encoded
        load.kv_paths.extend(self.transports.reports())
        return load

    @property
    def is_empty(self) -> bool:
        num_calls = self.engine.num_jobs + self._num_encoder_calls
        return not (num_calls or self.limiter.num_inflight or len(self.leases))

    @property
    def _num_encoder_calls(self) -> int:
        return len(self.media.encoder_calls) if self.media else 0

    def announce_info(self) -> None:
        """After `info` has been changed, in place."""
        self.num_info_changes += 1
        self.engine.wake()

    def fail(self, error: Exception) -> None:
        """End the worker, as a failure of its engine would."""

        def throw() -> None:
            raise error

        self.engine.call(throw)

    def check(self, request: Request, is_accepted: bool = False) -> None:
        """`prepare`, which on a worker never waits. See `Submission.is_accepted`."""
        phases = requests.phases_of(request)
        is_carried_on = is_accepted or bool(request.resume)
        limits = self._limits["generation" if is_carried_on and phases == "mixed" else phases]
        try:
            requests.refuse_router_fields(request)
            if request.HasField("lora_config") and not requests.adapter_of(request):
                raise invalid("lora_config.entry", "is required of a router")
            requests.drop_padding(request, limits)
            preprocess_request(request, limits)
        except RequestError:
            self._let_go(request)
            raise
        if not is_accepted:
            self._check_room(request)

    def start(
        self,
        request_id: int,
        request: Request,
        reply: Reply,
        origin: Origin,
        rounds: OutputCoalescer | None = None,
        ask_router: AskRouter | None = None,
        supply: Supply | None = None,
    ) -> RequestHandler | EncoderHandler:
        """Of a checked request. Raises `RequestError` if its params do not fit this worker."""
        job = make_job(request, self.info.model, self._processors)
        job.request_id = origin.request_id
        watch = self.monitor.track(origin, time.time(), self.info.model.name)
        if self.media and job.media and requests.is_encoder_only(request):
            self._calls.add(own := EncoderHandler(request_id, request, reply, watch, self.info.id))
            self.media.only_encode(own, job.media, request, supply or own_supply(request))
            return own
        call = RequestHandler(request_id, request, job, reply, self.engine, self.info, watch)
        phase = self._begin(request_id, request, call)
        if self.media and job.media:
            self.media.serve(call, job.media, request, supply or own_supply(request))
        if kind := requests.grammar_kind(request):
            call.wait_for(lambda: self._grammars.add_to(job, kind, request.guided_decoding_params))
        entry, adapters = request.lora_config.entry, self.adapters
        if job.adapter_digest and not adapters.give_to(job, entry, None):

            async def fetch() -> None:
                adapters.give_to(job, entry, await adapters.find(entry.digest, ask_router))

            call.wait_for(fetch)
        call.start(phase, rounds)
        self._calls.add(call)
        return call

    async def prepare(self, request: Request) -> None:
        if not self._continues_own_lease(request):
            self._check_service()
        if request.HasField("lora_config"):
            await self.adapters.store.resolve(request, self.limits())
        if self.media is None:
            refuse_media(request)
        else:
            requests.refuse_router_fields(request)
            requests.drop_padding(request, self.limits())
            await self._intake.prepare(request, self.limits(), self.media.encoding.tokenize)
        self.check(request)

    async def run(
        self, request_context: RequestContext, request: Request
    ) -> AsyncGenerator[Result]:
        if self.pauses.reasons and not await self.pauses.hold(request_context, request):
            self._let_go(request)
            self._check_service()
            for result in never_started(
                request, CANCELLED if request_context.is_cancelled else TIMED_OUT
            ):
                yield result
            return
        output_queue = OutputQueue(request_context.backlog)

        def reply(response: Response) -> None:
            output_queue.put(response)
            if output_queue.is_full:
                call.close()
                behind_mib = request_context.backlog.reply.backlog_bytes >> 20
                behind = f"The client fell over {behind_mib} MiB behind."
                mend = "Send the request again with `resume`."
                output_queue.fail(RequestError(StatusCode.RESOURCE_EXHAUSTED, f"{behind} {mend}"))

        call = self.start(request_context.request_id, request, reply, request_context.origin)
        try:
            request_context.on_cancel(lambda: call.cut_short(CANCELLED))
            async for result in output_queue.results():
                yield result
        finally:
            call.close()

    def abort(self, request: AbortRequest) -> int:
        self.leases.end_for_request(request.request_id)
        return self.request_contexts.cancel(request)

    def limits(self) -> Limits:
        return self._limits["mixed"]

    def model_info(self) -> ModelInfo:
        info = ModelInfo(adapter_names=self.adapters.store.catalog.names())
        info.MergeFrom(self.info.model)
        return info

    async def tokenize(self, request: Request) -> None:
        raise _needs_router()

    def detokenize(self, token_ids: list[int]) -> str:
        raise _needs_router()

    def open_session(self, request: OpenSessionRequest) -> str:
        raise _needs_router("Sessions are")

    def close_session(self, session_id: str) -> None:
        raise _needs_router("Sessions are")

    async def watch_cache(self, request: WatchCacheRequest) -> AsyncGenerator[WatchCacheResponse]:
        if request.HasField("worker"):
            self.check_name(request.worker)
        own_id = self.info.id
        after, tenant = request.after_event_ids.get(own_id, 0), tenant_asked_for(request)
        batches = self.cache_events.watch(after, request.once, tenant)
        async with contextlib.aclosing(batches):
            async for events in batches:
                yield WatchCacheResponse(worker_id=own_id, events=events)

    def check_name(self, name: str) -> None:
        """Refuse a call that is meant for another worker."""
        if name not in (self.info.id, self.address):
            message = f"worker is {name[:100]!r}, but this is {self.info.id}"
            raise RequestError(StatusCode.NOT_FOUND, message, "worker")

    def _check_service(self) -> None:
        """A pause refuses nothing. It holds the request."""
        if (is_stalled := self.health.state == WORKER_STATE_STALLED) or self.health.is_draining:
            raise unavailable(
                f"This worker is {'stalled' if is_stalled else 'draining'}. Use another."
            )

    def _free_leased_blocks(self) -> None:
        """An engine that lacks blocks sleeps, and says so again whenever it is woken."""
        if num_missing := self.engine.totals.num_missing_blocks:
            self.engine.totals.num_missing_blocks = 0
            if self._next_look is not None:
                self._next_look.cancel()
            if self.leases.give_way(num_missing):
                self._next_look = asyncio.get_running_loop().call_later(GRACE_S, self.engine.wake)

    def _abort_all(self) -> None:
        self.request_contexts.cancel_all()
        for call in list(self._calls):
            call.cut_short(CANCELLED)

    def _continues_own_lease(self, request: Request) -> bool:
        if not requests.is_generation_only(request) or requests.is_generation_first(request):
            return False
        try:
            return bool(self._context.lease_of(request.context_phase_params))
        except RequestError:  # `check` says more exactly what is wrong with its params
            return False

    def _check_room(self, request: Request) -> None:
        num_calls = self.engine.num_jobs + self._num_encoder_calls
        if num_calls + len(self.pauses.held) >= self.max_queued:
            raise overloaded(f"The worker is at max_open_requests ({self.max_queued}).")
        if requests.is_context_only(request):
            self._context.check_room(request)

    def _let_go(self, request: Request) -> None:
        """Nobody will pull a refused request's KV. Params of another prompt are left alone."""
        with contextlib.suppress(RequestError):
            if requests.is_generation_only(request) and requests.is_for_prompt(request):
                self.generation.let_go(request.context_phase_params)

    def _begin(self, request_id: int, request: Request, call: RequestHandler) -> Phase:
        if requests.is_context_only(request):
            return self._context.begin(request_id, request, call.job)
        if requests.is_generation_only(request):
            if self._continues_own_lease(request):
                self._context.take_back(request.context_phase_params, call.job)
            return self.generation.begin(request, self._limits["generation"], call.job, call.fail)
        return BothPhases()


def _needs_router(subject: str = "Text is") -> RequestError:
    return RequestError(StatusCode.UNIMPLEMENTED, f"{subject} the router's work: ask there.")
