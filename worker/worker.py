"""An engine behind the `Backend` interface. The requests that it is sent decide its phase."""

import contextlib
import functools
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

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
from splitserve.v1.media_pb2 import Media
from splitserve.v1.metrics_pb2 import Origin
from splitserve.v1.worker_pb2 import WORKER_STATE_STALLED, FleetState, Load, WorkerInfo

from ..core.config.limits import MAX_PROMPTS, Limits, limits_of
from ..core.config.settings import ROLES, WorkerSettings
from ..core.multimodal.processor import MediaProcessor, refuse_media
from ..core.observability.monitor import Monitor
from ..core.protocol import requests
from ..core.protocol.fleet_state import STOPS, make_changes, merge, values_under
from ..core.protocol.results import never_started
from ..core.serving.inflight_limiter import InflightLimiter
from ..core.serving.output_queue import OutputQueue
from ..core.serving.request_context import RequestContext, RequestContexts
from ..core.tenancy.tenants import tenant_asked_for
from ..core.utils.errors import RequestError, invalid, overloaded, unavailable
from ..core.validation.preprocess import preprocess_request
from ..engine.sampling.logits_processors.plugins import Processor
from ..engine.thread import EngineThread
from ..kvtransfer.transports import Transports
from .phase import Caller, PhaseHandler
from .requests.adapters import AskRouter, WorkerAdapters
from .requests.coalescer import OutputCoalescer
from .requests.encoding import Encoding
from .requests.engine_request import make_engine_request
from .requests.grammars import Grammars
from .requests.handler import EncoderHandler, EngineHandler, Preparation, Reply, RequestHandler
from .state.cache_events import CacheEvents
from .state.health import Health
from .state.pauses import Pauses


class RouterStream(NamedTuple):
    """What the requests that come on one router's stream have in common."""

    coalescer: OutputCoalescer
    ask_for_adapter: AskRouter
    ask_for_media: Callable[[int, int], Awaitable[Media]]  # by a request's id, and an index


class Worker:
    """The `Backend` of a worker's gRPC port."""

    max_started_at_once = MAX_PROMPTS  # or a weight update could come between a list's requests

    def __init__(
        self,
        info: WorkerInfo,
        engine: EngineThread,
        phases: Sequence[PhaseHandler],
        cache_events: CacheEvents,
        transports: Transports,
        settings: WorkerSettings,
        grammars: Grammars,
        processors: Mapping[str, Processor],
        adapters: WorkerAdapters,
        encoding: Encoding | None = None,
    ) -> None:
        self.info = info
        self.address = requests.agent_of(info.comm_state).connection_info
        self.engine = engine
        self.adapters = adapters
        adapters.on_change = self.announce_info
        self.cache_events = cache_events
        self.phases = phases
        self.health = Health(engine.heartbeat, settings.freeze_timeout_s)
        self.limiter = InflightLimiter(
            settings.max_open_request_bytes, settings.max_open_reply_bytes
        )
        self.request_contexts = RequestContexts()
        self.monitor = Monitor(settings)
        self.transports = transports
        self.pauses = Pauses(engine, self.health, phases, self._abort_all, settings.drain_timeout_s)
        self.encoding = encoding
        self.num_info_changes = 0
        self._media_processor = MediaProcessor(settings.media_config)
        self._handlers = weakref.WeakSet[RequestHandler]()
        self._encoder_handlers: set[EncoderHandler] = set()  # those that are running
        self.max_queued = settings.max_open_requests
        self._grammars = grammars
        self._processors = processors
        self._limits = {phases: limits_of((info, phases)) for phases in ROLES}

    @property
    def load(self) -> Load:
        load = Load(state=self.health.state)
        load.MergeFrom(self.engine.load)
        for phase in self.phases:
            phase.add_load(load)
        if self.encoding is not None:
            load.num_waiting += len(self._encoder_handlers)
            load.num_encoded = self.encoding.num_encoded
        load.kv_paths.extend(self.transports.reports())
        return load

    @property
    def is_empty(self) -> bool:
        is_busy = self.engine.num_requests or self._encoder_handlers or self.limiter.num_inflight
        return not is_busy and all(phase.is_idle for phase in self.phases)

    def announce_info(self) -> None:
        """Send `info` to the routers, after it has been changed in place."""
        self.num_info_changes += 1
        self.engine.wake()

    def merge_fleet_state(self, state: FleetState) -> None:
        """Update its copy of the fleet's state, from which other routers learn of changes."""
        if merge(self.info.fleet_state, state).ListFields():
            self.announce_info()

    def clear_fleet_stops(self, names: Iterable[str]) -> None:
        """After it was resumed alone: these stops are no longer fleet-wide. The rest stay stopped.

        The stamp is only one higher, so that any router's next call wins.
        """
        state = self.info.fleet_state
        for name in filter(values_under(STOPS, state).get, names):
            stamp = state.changes[STOPS + name].stamp + 1
            self.merge_fleet_state(make_changes(STOPS, {name: None}, stamp))

    def fail(self, error: Exception) -> None:
        """End the worker, as a failure of its engine would."""

        def throw() -> None:
            raise error

        self.engine.call(throw)

    def check(self, request: Request, is_accepted: bool = False) -> None:
        """Validate a request, and fill in its defaults. See `Submission.is_accepted`."""
        phases = requests.phases_of(request)
        is_continued = is_accepted or bool(request.resume)
        limits = self._limits["generation" if is_continued and phases == "mixed" else phases]
        try:
            requests.refuse_router_fields(request)
            if request.HasField("lora_config") and not requests.adapter_of(request):
                raise invalid("lora_config.entry", "is required of a router")
            requests.drop_padding(request, limits)
            preprocess_request(request, limits)
        except RequestError:
            self._phase_for(request).discard(request)
            raise
        if is_accepted:
            return
        num_open = self.engine.num_requests + len(self._encoder_handlers) + len(self.pauses.held)
        if num_open >= self.max_queued:
            raise overloaded(f"The worker is at max_open_requests ({self.max_queued}).")
        self._phase_for(request).check_room(request)

    def start(
        self,
        request_id: int,
        request: Request,
        reply: Reply,
        origin: Origin,
        router: RouterStream | None = None,
        round_ms: int = 0,
    ) -> RequestHandler:
        """Start a checked request. Raises `RequestError` if its params do not fit this worker."""
        model = self.info.model
        engine_request = make_engine_request(request, origin.request_id, model, self._processors)
        tracker = self.monitor.track(origin, time.time(), model.name)
        arguments = request_id, request, reply, self.engine, self.info, tracker
        handler = EngineHandler(*arguments)
        if self.encoding and (media := engine_request.media):
            fetch = router and functools.partial(router.ask_for_media, request_id)
            encode = functools.partial(self.encoding.fill, media, request=request, fetch=fetch)
            if requests.is_encoder_only(request):
                self._handlers.add(encoder_handler := EncoderHandler(*arguments))
                encoder_handler.start(media, encode, self._encoder_handlers)
                return encoder_handler
            handler.encode_on_demand(media, encode, lambda: self.pauses.is_engine_paused)

        preparations: list[Preparation] = []
        if kind := requests.grammar_kind(request):
            params = request.guided_decoding_params
            preparations.append(functools.partial(self._grammars.add_to, kind, params))
        if engine_request.adapter.digest:
            entry, ask = request.lora_config.entry, router and router.ask_for_adapter
            if cached := self.adapters.add_if_cached(entry, engine_request):
                engine_request = cached
            else:
                preparations.append(functools.partial(self.adapters.add_to, entry, ask))

        caller = Caller(request_id, router, handler.fail)
        phase = self._phase_for(request).begin(request, engine_request, caller)
        handler.start(engine_request, phase, preparations, router and router.coalescer, round_ms)
        self._handlers.add(handler)
        return handler

    async def prepare(self, request: Request) -> None:
        if not self._phase_for(request).has_begun(request):
            self._check_available()
        if request.HasField("lora_config"):
            await self.adapters.store.resolve(request, self.limits())
        if self.encoding is None:
            refuse_media(request, self.limits().why_no_images)
        else:
            requests.refuse_router_fields(request)
            requests.drop_padding(request, self.limits())
            await self._media_processor.prepare(request, self.limits(), self.encoding.tokenize)
        self.check(request)

    async def run(self, context: RequestContext, request: Request) -> AsyncGenerator[Result]:
        if self.pauses.reasons and not await self.pauses.hold(context, request):
            self._phase_for(request).discard(request)
            self._check_available()
            for result in never_started(request, CANCELLED if context.is_cancelled else TIMED_OUT):
                yield result
            return
        output_queue = OutputQueue(context.backlog)

        def reply(response: Response) -> None:
            output_queue.put(response)
            if output_queue.is_full:
                handler.close()
                behind_mib = context.backlog.reply.backlog_bytes >> 20
                behind = f"The client fell over {behind_mib} MiB behind."
                hint = "Send the request again with `resume`."
                output_queue.fail(RequestError(StatusCode.RESOURCE_EXHAUSTED, f"{behind} {hint}"))

        handler = self.start(context.request_id, request, reply, context.origin)
        try:
            context.on_cancel(lambda: handler.cut_short(CANCELLED))
            async for result in output_queue.results():
                yield result
        finally:
            handler.close()

    def abort(self, request: AbortRequest) -> int:
        for phase in self.phases:
            phase.abort(request.request_id)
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

    def _check_available(self) -> None:
        """A paused worker does not refuse a request, but holds it."""
        if self.health.state == WORKER_STATE_STALLED:
            raise unavailable("This worker is stalled. Use another.")
        if self.health.is_draining:
            raise unavailable("This worker is draining. Use another.")

    def _abort_all(self) -> None:
        self.request_contexts.cancel_all()
        for handler in list(self._handlers):
            handler.cut_short(CANCELLED)

    def _phase_for(self, request: Request) -> PhaseHandler:
        return next((phase for phase in self.phases if phase.serves(request)), PhaseHandler())


def _needs_router(subject: str = "Text is") -> RequestError:
    return RequestError(StatusCode.UNIMPLEMENTED, f"{subject} the router's work: ask there.")
