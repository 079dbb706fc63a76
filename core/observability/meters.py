"""The request metrics that routers and workers share. No label comes from a client."""

import time
from collections import Counter
from dataclasses import dataclass, field

from grpc import StatusCode

from splitserve.v1.metrics_pb2 import Metric

from ..tenancy.tenants import current_tenant
from ..utils.errors import RequestError
from .metrics import Histogram, counter, decades
from .records import OUTCOMES, RequestRecord

_FINE, _COARSE = (1, 1.5, 2, 3, 5, 7), (1, 2, 5)
_TRANSPORTS: tuple[str, ...] = ("nixl", "ucxx", "grpc", "local", "recompute")
_REFUSALS = {
    StatusCode.INVALID_ARGUMENT: "invalid",
    StatusCode.FAILED_PRECONDITION: "invalid",
    StatusCode.NOT_FOUND: "invalid",
    StatusCode.OUT_OF_RANGE: "invalid",
    StatusCode.UNAUTHENTICATED: "unauthorized",
    StatusCode.PERMISSION_DENIED: "unauthorized",
    StatusCode.RESOURCE_EXHAUSTED: "overloaded",
    StatusCode.UNAVAILABLE: "unavailable",
}


class Meters:
    def __init__(self) -> None:
        self.first_token_s = Histogram(decades(_FINE, 0.005, 100))
        self.token_gap_s = Histogram(decades(_FINE, 0.001, 10))
        self.num_output_tokens = 0
        self.num_migrations = 0
        self.refusals_by_tenant = Counter[tuple[str, str]]()  # by its name, and the reason
        self._queue_s = Histogram(decades(_COARSE, 0.001, 100))
        self._duration_s = Histogram(decades(_COARSE, 0.01, 2000))
        self._transfer_s = Histogram(decades(_COARSE, 0.0005, 50))
        self._transfer_bytes = self._num_prompt_tokens = self._num_cached_tokens = 0
        self._blocks = {"hit": 0, "miss": 0}
        self._num_drafted = self._num_accepted = 0
        self._outcomes = dict.fromkeys(OUTCOMES, 0)
        self._transports = dict.fromkeys(_TRANSPORTS, 0)
        self._refusals = dict.fromkeys(_REFUSALS.values(), 0)

    def count_refusal(self, error: RequestError) -> None:
        if reason := _REFUSALS.get(error.status):
            self._refusals[reason] += 1
            self.refusals_by_tenant[current_tenant.get().name, reason] += 1

    def add(self, record: RequestRecord) -> None:
        metrics = record.metrics
        self._outcomes[record.outcome] += 1
        self._duration_s.observe(record.duration_s)
        self.num_migrations += metrics.migrations
        self._num_drafted += metrics.total_draft_tokens
        self._num_accepted += metrics.total_accepted_draft_tokens
        if metrics.transport in self._transports:
            self._transports[metrics.transport] += 1
        if (transfer_s := record.transfer_s) is not None:
            self._transfer_s.observe(transfer_s)
            self._transfer_bytes += metrics.kv_cache_size
        if (queue_s := record.queue_s) is not None:
            self._queue_s.observe(queue_s)
            self._num_prompt_tokens += len(record.request.input_token_ids)
            self._num_cached_tokens += record.cached_tokens
            self._blocks["hit"] += metrics.num_reused_blocks
            self._blocks["miss"] += metrics.num_missed_blocks

    def collect(self, prefix: str) -> list[Metric]:
        metrics = [
            self.first_token_s.metric("time_to_first_token_seconds", "Arrival to first token."),
            self.token_gap_s.metric("inter_token_latency_seconds", "Gaps in a sequence's tokens."),
            self._queue_s.metric("queue_seconds", "Arrival to first step."),
            self._duration_s.metric("request_duration_seconds", "Arrival to end."),
            self._transfer_s.metric("kv_transfer_seconds", "The length of each pull of KV."),
            counter("kv_transfer_bytes_total", "KV that was pulled.", self._transfer_bytes),
            counter("requests_total", "Requests that have ended.", ("outcome", self._outcomes)),
            counter("refusals_total", "Calls that were turned away.", ("reason", self._refusals)),
            counter("decodes_total", "How decoders got their KV.", ("transport", self._transports)),
            counter("output_tokens_total", "Tokens that were sent.", self.num_output_tokens),
            counter("prompt_tokens_total", "Tokens in prompts.", self._num_prompt_tokens),
            counter("cached_tokens_total", "Those that nobody computed.", self._num_cached_tokens),
            counter("cache_lookups_total", "Prompt blocks looked for.", ("result", self._blocks)),
            counter("draft_tokens_total", "Draft tokens that were checked.", self._num_drafted),
            counter("accepted_draft_tokens_total", "Those that were kept.", self._num_accepted),
        ]
        for metric in metrics:
            metric.name = f"{prefix}_{metric.name}"
        return metrics


@dataclass(slots=True)
class TokenTimer:
    """Times one request's tokens as they are sent, so a long stream is measured before it ends."""

    _meters: Meters
    _arrival_time: float
    _last_times: dict[int, float] = field(default_factory=dict)

    def tick(self, sequence_index: int, num_tokens: int) -> None:
        """Tokens that arrive together divide the time since the sequence's previous token."""
        meters, last_times, now = self._meters, self._last_times, time.monotonic()
        meters.num_output_tokens += num_tokens
        if sequence_index in last_times:
            meters.token_gap_s.observe(now - last_times[sequence_index], num_tokens)
        elif not last_times:
            meters.first_token_s.observe(max(0.0, time.time() - self._arrival_time))
        last_times[sequence_index] = now
