"""Runs a request on the fleets: queues it, starts an attempt, and retries after an interruption."""

import asyncio
import functools
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import Result
from splitserve.v1.worker_pb2 import MediaKey

from ...core.config.settings import Role, RouterSettings, Settings
from ...core.protocol import requests
from ..registry.remote_worker import Cause, Interruption, RemoteWorker, responsive
from ..registry.worker_registry import RegistryListener, WorkerRegistry
from .admission import AdmissionQueue, WaitingLists
from .attempts import run_aggregated, run_context_first, run_generation_first, run_single_phase
from .media_supply import supply_media
from .placement import Placement
from .policies.base import Policy, policy_class
from .routed_request import RoutedRequest

_MIGRATION_INTERVAL_S, _POLL_S = 0.01, 0.2

# Workers that fail together are noticed one by one. Waiting keeps each from costing a retry.
_RETRY_DELAY_S = 0.6


class Dispatcher(RegistryListener):
    def __init__(self, registry: WorkerRegistry, settings: Settings) -> None:
        self._registry = registry
        self._settings = settings.router
        self._running: dict[RoutedRequest, None] = {}  # the oldest first
        # Mixed workers compete with a fleet for its requests, under that fleet's policy.
        self._policy_classes = {
            role: policy_class(
                settings.fleets[role if role in registry.listed_roles else "mixed"].router.type
            )
            for role in ("context", "generation")
        }
        self._context_policy = self._new_policy("context")
        encoder_policy = policy_class("load_balancing")(registry.cache_index, settings.router)
        placements = (
            Placement(registry, registry.prefillers, self._context_policy),
            Placement(registry, registry.decoders, self._new_policy("generation")),
            Placement(registry, registry.encoders, encoder_policy),
        )
        max_queued = settings.router.max_queued_requests
        self._queues = [AdmissionQueue(registry, each, max_queued) for each in placements]
        self._prefill_queue, self.decode_queue, self._encoder_queue = self._queues
        self._waiting_lists = WaitingLists(registry)
        registry.listeners.append(self)
        registry.fleet_watchers.append(self._watch_caches)
        self._watch_caches()

    @property
    def num_queued(self) -> int:
        return sum(queue.num_waiting for queue in self._queues)

    def configure(self, settings: RouterSettings) -> None:
        """Apply new live settings. They refuse no request that has been accepted."""
        was_conditional, self._settings = bool(self._max_local_length), settings
        for queue in self._queues:
            queue.max_queued = settings.max_queued_requests
        if bool(self._max_local_length) != was_conditional:  # which changes what a hit is worth
            self.decode_queue.placement.policy = self._new_policy("generation")
            self._watch_caches()

    async def run(self, routed: RoutedRequest) -> AsyncGenerator[Result]:
        """Stream its results, with no token lost or repeated. Closing frees it everywhere."""
        queue, start = self.decode_queue, self._start_attempt
        if requests.is_context_only(routed.request):
            queue, start = self._prefill_queue, run_single_phase
        elif requests.is_encoder_only(routed.request):
            queue, start = self._encoder_queue, run_single_phase
        self._running[routed] = None
        try:
            while (worker := await self._wait_for_worker(routed, queue)) is not None:
                try:
                    async with aclosing(start(routed, worker)) as results:
                        async for result in results:
                            routed.add(result, worker)
                            yield result
                    return
                except Interruption as interruption:
                    cause = interruption.cause
                finally:
                    worker.release(routed.attempt_id, abort=True)
                routed.start_next_attempt(cause, self._settings.max_retries)
                if cause is Cause.LOST and routed.num_losses > 1:
                    await asyncio.sleep(_RETRY_DELAY_S)
            for result in routed.last_results():
                yield result
        finally:
            del self._running[routed]
            queue.leave(routed)
            routed.close()

    async def migrate_from_draining_workers(self) -> None:
        """Runs until cancelled. A request that has no room elsewhere finishes where it is."""
        while True:
            running = self._running if self._registry.draining() else ()
            routed = next(filter(self._should_move, running), None)
            if routed is not None and routed.worker is not None:
                routed.worker.interrupt(routed.attempt_id, Cause.MOVED)
            await asyncio.sleep(_POLL_S if routed is None else _MIGRATION_INTERVAL_S)

    def on_media_wanted(self, worker: RemoteWorker, key: MediaKey) -> None:
        if routed := next((r for r in self._running if r.attempt_id == key.request_id), None):
            supply = supply_media(routed, key, worker, self._registry, self.run)
            routed.tasks.append(asyncio.create_task(supply))

    def _watch_caches(self) -> None:
        """Ask for cache events from each worker whose cache can affect a choice."""
        for role, duties in (("context", ("context",)), ("generation", ("generation", "mixed"))):
            workers = [worker for worker in self._registry.workers if worker.duty in duties]
            is_ranked = len(workers) > 1 and self._policy_classes[role].uses_cache_index
            for worker in workers:
                if is_ranked or (self._max_local_length and worker.duty == "generation"):
                    worker.watch_cache()

    @property
    def _max_local_length(self) -> int:
        return self._settings.conditional_disagg_config.max_local_prefill_length

    def _new_policy(self, role: Role) -> Policy:
        return self._policy_classes[role](self._registry.cache_index, self._settings)

    def _should_move(self, routed: RoutedRequest) -> bool:
        worker = routed.worker
        if worker is None or worker.state != "draining" or not worker.has(routed.attempt_id):
            return False
        return not routed.is_all_or_nothing and self.decode_queue.could_start(routed)

    async def _wait_for_worker(
        self, routed: RoutedRequest, queue: AdmissionQueue
    ) -> RemoteWorker | None:
        """Returns None if the request is cancelled or times out first."""
        if routed.is_over:
            return None
        withdraw = functools.partial(queue.withdraw, routed.attempt_id)
        routed.request_context.on_cancel(withdraw)
        loop, time_left_ms = asyncio.get_running_loop(), routed.time_left_ms
        timer = None if time_left_ms is None else loop.call_later(time_left_ms / 1000, withdraw)
        try:
            with self._waiting_lists.watching(routed, withdraw):
                worker = await queue.reserve(routed)
            if worker is None and routed.is_urgent and not routed.is_over:
                return queue.placement.choose(routed) or await queue.reserve(routed)
            return worker
        finally:
            if timer is not None:
                timer.cancel()

    def _start_attempt(self, routed: RoutedRequest, worker: RemoteWorker) -> AsyncGenerator[Result]:
        if (context := self._choose_context(routed, worker)) is None:
            return run_aggregated(routed, worker)
        if self._settings.schedule_style == "generation_first" and routed.request.max_tokens > 1:
            return run_generation_first(routed, worker, context)
        return run_context_first(routed, worker, context)

    def _choose_context(self, routed: RoutedRequest, decoder: RemoteWorker) -> RemoteWorker | None:
        """Returns None if the decoder should take the request as it is."""
        request, prompt = routed.request, routed.prompt
        contexts = self._registry.ready("context") if decoder.duty == "generation" else []
        contexts = [c for c in contexts if c.weights_digest == decoder.weights_digest]
        if not contexts or request.resume or requests.is_generation_only(request):
            return None
        limit = 0 if routed.origin.is_probe else self._max_local_length
        if limit and prompt.length - decoder.cache.count_stored(prompt) <= limit:
            return None
        contexts = _avoid_decoding_workers(contexts, self.num_queued)
        context = self._context_policy.choose(responsive(contexts), prompt)
        if context is decoder:  # it is lent out, and its own fleet has no other worker
            return None
        self._context_policy.on_assigned(context, routed.attempt_id, prompt)
        return context


def _avoid_decoding_workers(contexts: list[RemoteWorker], num_queued: int) -> list[RemoteWorker]:
    """Let a worker that came from the generation fleet finish its streams undisturbed.

    It gets prompts all the same if it has no more streams than there are requests waiting.
    """
    free = [worker for worker in contexts if not worker.num_streams]
    if len(free) in (0, len(contexts)):
        return contexts
    num_waiting = num_queued + sum(max(0, worker.num_requests - 1) for worker in free)
    return [worker for worker in contexts if worker.num_streams <= num_waiting]
