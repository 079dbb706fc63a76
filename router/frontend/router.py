"""The one path behind every front end: tokenize, validate, dispatch, detokenize."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.inference_pb2 import (
    AbortRequest,
    ModelInfo,
    OpenSessionRequest,
    Request,
    Result,
)

from ...core.config.limits import MAX_DETOKENIZED, Limits
from ...core.config.settings import RouterSettings, Settings
from ...core.multimodal.processor import MediaProcessor
from ...core.observability.monitor import Monitor
from ...core.observability.request_log import RequestLog
from ...core.observability.tracing import make_tracer
from ...core.protocol import requests
from ...core.protocol.checks import check_count, check_token_ids
from ...core.protocol.cost import has_large_results
from ...core.serving.backend import FEW_PROMPTS
from ...core.serving.inflight_limiter import InflightLimiter
from ...core.serving.request_context import RequestContext, RequestContexts
from ...core.tenancy.tenants import EVERYONE, current_tenant, tenant_of
from ...core.utils.errors import RequestError, as_request_error, invalid, unavailable
from ...core.validation.preprocess import preprocess_request
from ..admin.balancing.loop import Balancing
from ..admin.control import FleetControl
from ..admin.fan_out import FanOut
from ..admin.service import FleetAdmin
from ..admin.tuning import FleetTuning
from ..admin.watches import CacheWatches, StepWatches
from ..dispatch.derive import samples_extra, worker_request
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.params import check_params, has_stale_params, release_lease
from ..dispatch.routed_request import RoutedRequest
from ..registry.overload import ROUND_MS
from ..registry.worker_registry import WorkerRegistry
from ..text import tools
from ..text.image_parts import take_images
from ..text.prompts import TextThreads, add_bad_words, resolve_truncation, tokenize_prompt
from ..text.reply_start import lead_in
from .access import RouterAccess
from .output import OutputBuilder, keep_best
from .sessions import Sessions
from .tenant_meters import TenantMeters


class Router:
    """A `Backend`."""

    max_started_at_once = FEW_PROMPTS  # a list's `VersionPin` keeps it on one version

    def __init__(self, settings: Settings, start_up_s: float | None) -> None:
        """See `WorkerRegistry` for `start_up_s`."""
        self.settings = own = settings.router
        self.access = RouterAccess(own)
        self.registry = WorkerRegistry(settings, start_up_s)
        self.request_contexts = RequestContexts()
        self.monitor = Monitor(own, make_tracer(own.otlp_config, "router"))
        self.request_log = RequestLog(own, "router")
        self.tenant_meters = TenantMeters()
        self.monitor.observers += self.request_log.observe, self.tenant_meters.add
        self.routed_requests: set[RoutedRequest] = set()  # of clients' requests that have not ended
        fan_out = FanOut(self.registry, self.access.admin_key)
        requests_in_flight = self.request_contexts, self.routed_requests
        control = FleetControl(fan_out, *requests_in_flight, own.drain_timeout_s)
        tuning = FleetTuning(fan_out, self.request_log, own, self._configure)
        self.admin = FleetAdmin(fan_out, control, tuning, own.max_weights_upload_bytes)
        self.limiter = InflightLimiter(own.max_open_request_bytes, own.max_open_reply_bytes)
        self.media = MediaProcessor(own.media_config)
        self.is_draining = False
        self.text_threads = TextThreads(own.max_queued_requests)
        self._dispatcher = Dispatcher(self.registry, settings)
        self.balancing = Balancing(fan_out, own, lambda: self.num_queued)
        self._sessions = Sessions(own)
        self._cache_watches = CacheWatches(self.registry)
        self.step_watches = StepWatches(self.registry)

    async def run_background_tasks(self) -> None:
        """Keep the connections to the workers, migrate and balance, until cancelled."""
        mover = asyncio.create_task(self._dispatcher.migrate_from_draining_workers())
        balancer = asyncio.create_task(self.balancing.run())
        try:
            await self.registry.run()
        finally:
            mover.cancel()
            balancer.cancel()
            for watches in (self._cache_watches, self.step_watches):
                watches.end_all(unavailable("The router has stopped."))

    async def drain(self) -> None:
        """Take no more requests, and return once those that were taken have been answered."""
        self.is_draining = True
        for watcher in self.registry.watchers:
            watcher()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout_s):
                await self.limiter.wait_until_empty()

    @property
    def is_ready(self) -> bool:
        return not self.is_draining and self.registry.is_ready

    @property
    def is_holding_requests(self) -> bool:
        """Whether requests are accepted, but wait for a pause to end."""
        return not self.is_draining and not self.registry.is_ready and self.registry.is_paused

    @property
    def num_queued(self) -> int:
        """Requests that wait here for room on a worker."""
        return self._dispatcher.num_queued

    @property
    def max_queued(self) -> int:
        return self.settings.max_queued_requests

    def why_not_ready(self) -> str:
        return "The router is shutting down." if self.is_draining else self.registry.why_not_ready()

    def check_room(self) -> None:
        """Refuse a request to generate before it is even parsed, if the queue is full."""
        self._dispatcher.decode_queue.check_room()

    async def prepare(self, request: Request) -> None:
        self._refuse_if_draining()
        _set_tenant(request)
        tokenizer, limits = self.registry.model.tokenizer, self.registry.limits()
        if request.HasField("lora_config"):
            await self.registry.adapters.resolve(request, limits)
        has_session = request.HasField("session_params")
        take_images(request, self.registry.model.first_worker.model)
        resolve_truncation(request, limits)
        with self._sessions.preparing(request) if has_session else contextlib.nullcontext():
            await tokenize_prompt(request, tokenizer, limits, self.text_threads, limits.media)
        await add_bad_words(request, tokenizer, self.text_threads)
        await tools.enforce_choice_async(request, tokenizer)
        requests.drop_padding(request, limits)
        if has_session:
            self._sessions.complete_prompt(request, tokenizer)
        await self._place_media(request)
        try:
            preprocess_request(request, limits)
            if requests.grammar_kind(request):
                guided = request.guided_decoding_params
                guided.lead_in = guided.lead_in or lead_in(request, tokenizer)
        except RequestError as error:
            release_lease(request, self.registry)
            raise tools.as_tools_error(error, request) from None
        if request.HasField(requests.PARAMS):
            check_params(request, self.registry)
        if self.settings.request_timeout_s is not None:
            requests.limit_time(request, self.settings.request_timeout_s)

    def run(self, request_context: RequestContext, request: Request) -> AsyncGenerator[Result]:
        """Stream the results of a prepared request, which is frozen from here on."""
        routed = RoutedRequest(request_context, worker_request(request), request.media)
        routed.round_ms = ROUND_MS if _tokens_may_wait(request) else 0
        results = self._run(routed, request)
        if samples_extra(request) and not requests.is_context_only(request):
            results = keep_best(results, request)
        if request.HasField("session_params"):
            return self._sessions.record(request_context, request, self.limits(), results)
        return results

    def abort(self, request: AbortRequest) -> int:
        count = self.request_contexts.cancel(request)
        if request.request_id and not count:  # it may be a context-only request's, with a lease
            for worker in self.registry.workers:
                worker.end_lease(request.request_id, current_tenant.get())
        return count

    def limits(self) -> Limits:
        return self.registry.limits()

    def model_info(self) -> ModelInfo:
        model, limits = self.registry.model, self.registry.limits()
        info = copy.deepcopy(model.first_worker.model)
        info.name, info.max_seq_len = model.name, limits.max_seq_len
        info.max_beam_width = limits.max_beam_width
        info.logits_post_processor_names[:] = sorted(limits.processor_names)
        info.adapter_limits.max_lora_rank = limits.max_lora_rank
        info.adapter_names.extend(model.adapters.names())
        return info

    async def tokenize(self, request: Request) -> None:
        if not request.messages and not request.HasField("prompt"):
            raise invalid("prompt", "is required, or else messages")
        _set_tenant(request)
        tokenizer = self.registry.model.tokenizer
        take_images(request, self.registry.model.first_worker.model)
        if request.HasField("truncate_prompt_tokens"):
            resolve_truncation(request, self.limits())
        media = self.registry.model.first_worker.model.media
        await tokenize_prompt(request, tokenizer, None, self.text_threads, media)
        if request.media:
            await self._place_media(request)

    def detokenize(self, token_ids: list[int]) -> str:
        tokenizer = self.registry.model.tokenizer
        if tokenizer.backend is None:
            raise invalid("token_ids", "have no text, because the model has no tokenizer")
        check_count("token_ids", token_ids, MAX_DETOKENIZED)
        check_token_ids("token_ids", token_ids, self.registry.limits())
        return tokenizer.decode(token_ids)

    def open_session(self, request: OpenSessionRequest) -> str:
        self._refuse_if_draining()
        return self._sessions.open(request)

    def close_session(self, session_id: str) -> None:
        self._sessions.close(session_id)

    def watch_cache(self, request: WatchCacheRequest) -> AsyncGenerator[WatchCacheResponse]:
        self._refuse_if_draining()
        return self._cache_watches.watch(request)

    async def _place_media(self, request: Request) -> None:
        tokenizer = self.registry.model.tokenizer
        await self.media.prepare(request, self.limits(), lambda text: tokenizer.encode(text, False))

    def _configure(self, settings: RouterSettings) -> None:
        self.settings = settings
        self._dispatcher.configure(settings)

    def _refuse_if_draining(self) -> None:
        if self.is_draining:
            raise unavailable(self.why_not_ready())

    async def _run(self, routed: RoutedRequest, request: Request) -> AsyncGenerator[Result]:
        model, request_context = self.registry.model, routed.request_context
        watch = self.monitor.track(request_context.origin, request_context.arrival_time, model.name)
        routed.origin = watch.origin
        if has_stale_params(routed, self.registry):
            routed.pin.since = 0.0
        routed.adapter = self.registry.adapters.get(requests.adapter_of(request))
        output = OutputBuilder(request, model.tokenizer, routed, watch.clock)
        last = failure = None
        if not request_context.origin.is_probe:
            self.routed_requests.add(routed)
        try:
            if request.resume:
                await self.text_threads.run(request.ByteSize(), output.resume)
            async with contextlib.aclosing(self._dispatcher.run(routed)) as results:
                async for result in results:
                    if not output.complete(result):
                        continue
                    if result.is_final:
                        last = result
                        break
                    yield result
        except Exception as error:
            failure = tools.as_tools_error(as_request_error(error), request)
            raise failure from None
        finally:
            self.routed_requests.discard(routed)
            routed.adapter, routed.media = None, ()  # do not wait for the garbage collector
            watch.end(output.record(failure))
        assert last is not None
        self.registry.is_in_service = True
        yield last  # only now, so that workers are released however slow the client is


def _tokens_may_wait(request: Request) -> bool:
    """Whether nobody reads them before the end, and the worker finds that end by itself."""
    may_end_here = request.stop or tools.may_call(request)
    return not (request.streaming or may_end_here or has_large_results(request))


def _set_tenant(request: Request) -> None:
    tenant = current_tenant.get()
    if request.HasField("tenant") and tenant_of(request) != tenant:
        raise invalid("tenant", "is for the router to set, from the API key")
    if tenant != EVERYONE:
        request.tenant.name, request.tenant.weight = tenant
