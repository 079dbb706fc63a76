"""The record of a finished request, for metrics, traces, logs and dumps."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2 import PerfMetrics, Request

from ..utils.errors import RequestError

OUTCOMES: tuple[str, ...] = ("stop", "length", "timeout", "cancelled", "handed_off", "error")

_BY_PRECEDENCE = (
    (pb.CANCELLED, "cancelled"),
    (pb.TIMED_OUT, "timeout"),
    (pb.NOT_FINISHED, "handed_off"),
    (pb.LENGTH, "length"),
)


@dataclass(slots=True)
class RequestRecord:
    request_id: int
    """The id that the client knows, even on a worker."""
    request: Request
    """Tokenized, with its defaults filled in. No observer may change it."""
    metrics: PerfMetrics
    """It always has `arrival_time` and `last_token_time`."""
    num_output_tokens: int
    cached_tokens: int
    outcome: str
    """`stop`, `length`, `timeout`, `cancelled`, `handed_off` or `error`."""
    prompt_index: int = 0
    """Its index in a list of prompts, which share one `request_id`."""
    error: RequestError | None = None
    """Its message may quote the request."""

    @property
    def duration_s(self) -> float:
        return self._between("arrival_time", "last_token_time") or 0.0

    @property
    def queue_s(self) -> float | None:
        return self._between("arrival_time", "first_scheduled_time")

    @property
    def first_token_s(self) -> float | None:
        return self._between("arrival_time", "first_token_time")

    @property
    def transfer_s(self) -> float | None:
        return self._between("kv_cache_transfer_start", "kv_cache_transfer_end")

    def _between(self, start: str, end: str) -> float | None:
        """None if `end` was never reached. The two times may come from different hosts' clocks."""
        end_time = getattr(self.metrics, end)
        return max(0.0, end_time - getattr(self.metrics, start)) if end_time else None


Observer = Callable[[RequestRecord], None]
"""Called on the event loop, so it must be quick."""


def outcome_of(reasons: Container[pb.FinishReason]) -> str:
    """The outcome of a request whose sequences finished for these reasons."""
    return next((name for reason, name in _BY_PRECEDENCE if reason in reasons), "stop")
