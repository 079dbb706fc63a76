"""Where a router or a worker tells of its requests."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from splitserve.v1.metrics_pb2 import Origin

from ..config.settings import ServerSettings
from ..utils.errors import RequestError
from .meters import Meters, TokenTimer
from .recent import RecentRequests
from .records import Observer, RequestRecord

if TYPE_CHECKING:
    from .tracer import Tracer

logger = logging.getLogger(__name__)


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
        return RequestTracker(
            origin, self.meters and TokenTimer(self.meters, arrival_time), observers
        )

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
        """Blocks for a moment, while the last spans are sent."""
        if self.tracer:
            self.tracer.close()


@dataclass(slots=True)
class RequestTracker:
    """One request, from its start to its `RequestRecord`."""

    origin: Origin
    """For the servers that it goes to next."""
    clock: TokenTimer | None
    observers: Sequence[Observer]

    def end(self, record: RequestRecord) -> None:
        for observe in self.observers:
            try:
                observe(record)
            except Exception as error:  # its text may quote a prompt
                logger.error("%r failed with %s.", observe, type(error).__name__)
