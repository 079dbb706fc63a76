"""Reports each finished request to metrics, traces, logs and `/perf_metrics`."""

import asyncio
import contextlib
import heapq
import itertools
import json
import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from splitserve.v1.inference_pb2 import PerfMetrics
from splitserve.v1.metrics_pb2 import Origin

from ..config.settings import ServerSettings
from ..tenancy.shares import Shares
from ..tenancy.tenants import Tenant, is_visible, tenant_of
from ..utils.errors import RequestError, invalid
from ..utils.messages import to_dict
from .meters import Meters, TokenTimer
from .records import Observer, RequestRecord

if TYPE_CHECKING:
    from .tracer import Tracer

logger = logging.getLogger(__name__)
_BATCH_SIZE = 50  # about 1 ms of serializing
_MAX_ERROR_LENGTH = 500  # characters


class Monitor:
    def __init__(self, settings: ServerSettings, tracer: "Tracer | None" = None) -> None:
        self.tracer = tracer
        self.recent = RecentRequests(settings.perf_metrics_max_requests)
        self.meters = Meters() if settings.enable_metrics else None
        self.observers: list[Observer] = []
        if settings.perf_metrics_max_requests:
            self.observers.append(self.recent.add)
        if self.meters:
            self.observers.append(self.meters.add)

    def track(self, origin: Origin, arrival_time: float, model_name: str) -> "RequestTracker":
        if origin.is_probe:
            return RequestTracker(origin, None, ())
        observers = self.observers
        if self.tracer:
            origin, end_span = self.tracer.start_span(origin, arrival_time, model_name)
            observers = [*observers, end_span]
        clock = self.meters and TokenTimer(self.meters, arrival_time)
        return RequestTracker(origin, clock, observers)

    def count_refusal(self, error: RequestError) -> None:
        if self.meters:
            self.meters.count_refusal(error)

    @contextlib.contextmanager
    def counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self.count_refusal(error)
            raise

    def close(self) -> None:
        """Blocks briefly while the last spans are exported."""
        if self.tracer:
            self.tracer.close()


@dataclass(slots=True)
class RequestTracker:
    """Observes one request, from its arrival to its `RequestRecord`."""

    origin: Origin
    """The trace context to send on to workers."""
    clock: TokenTimer | None
    observers: Sequence[Observer]

    def end(self, record: RequestRecord) -> None:
        for observe in self.observers:
            try:
                observe(record)
            except Exception as error:  # its text may quote a prompt
                logger.error("%r failed with %s.", observe, type(error).__name__)


class RecentRequests:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._entries = defaultdict[Tenant, deque[_Entry]](deque)
        self._shares = Shares()
        self._numbers = itertools.count()

    def add(self, record: RequestRecord) -> None:
        """When full, this evicts the oldest record of the tenant that has the most."""
        tenant = tenant_of(record.request)
        self._entries[tenant].append(_Entry(next(self._numbers), record))
        self._shares.add(tenant)
        if self._shares.total > self._max_requests:
            self._entries[heaviest := self._shares.heaviest()].popleft()
            self._shares.remove(heaviest)

    async def to_json(self, limit: str | None) -> bytes:
        """The last `limit` records visible to the caller, oldest first. It yields to streams."""
        if limit is not None and not (limit.isascii() and limit.isdecimal() and len(limit) <= 18):
            raise invalid("limit", f"must be a whole number from 0, not {limit[:64]!r}")
        count = None if limit is None else int(limit)
        visible = [reversed(own) for t, own in self._entries.items() if is_visible(t.name)]
        latest = heapq.merge(*visible, key=lambda entry: entry.number, reverse=True)
        entries, texts = list(itertools.islice(latest, count)), []
        for index, entry in enumerate(reversed(entries), 1):
            texts.append(entry.to_json())
            if index % _BATCH_SIZE == 0:
                await asyncio.sleep(0)
        return b"[%b]" % b",".join(texts)


class _Entry:
    """A record that becomes JSON only when it is first read, since most are never read."""

    __slots__ = ("_data", "_fields", "number")

    def __init__(self, number: int, record: RequestRecord) -> None:
        self.number = number
        self._data = record.metrics.SerializeToString()  # replaced by the JSON once read
        self._fields: dict[str, Any] | None = {
            "request_id": str(record.request_id),
            "prompt_index": record.prompt_index,
            "tenant": record.request.tenant.name or None,
            "outcome": record.outcome,
            "error": record.error and record.error.message[:_MAX_ERROR_LENGTH],
            "prompt_tokens": len(record.request.input_token_ids),
            "output_tokens": record.num_output_tokens,
            "cached_tokens": record.cached_tokens,
        }

    def to_json(self) -> bytes:
        if self._fields is not None:
            fields = self._fields | to_dict(PerfMetrics.FromString(self._data))
            self._data, self._fields = json.dumps(fields, separators=(",", ":")).encode(), None
        return self._data
