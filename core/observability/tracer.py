"""Exports an `llm_request` span for each request over OTLP. A span holds no user text."""

import functools
import logging
import math
import os
import threading
import time
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from splitserve.v1.metrics_pb2 import Origin

from ..protocol import requests
from ..utils.errors import SetupError
from ..utils.network import collector_url
from .records import Observer, RequestRecord

_LAST_SPANS_S = 2.0  # a dead collector must not hold up an exit
_W3C = TraceContextTextMapPropagator()
logger = logging.getLogger(__name__)

_HTTP_PORT = 4318
_QUIET_S = 300


class Tracer:
    def __init__(self, endpoint: str, role: str) -> None:
        _limit_sdk_logs()
        name = os.environ.get("OTEL_SERVICE_NAME") or f"splitserve-{role}"
        service = {"service.name": name, "service.version": version("splitserve")}
        resource = Resource.create(service | {"splitserve.role": role})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_make_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("splitserve")

    def start_span(
        self, origin: Origin, start_time: float, model_name: str
    ) -> tuple[Origin, Observer]:
        """Returns the trace context for child spans, and the observer that ends this span."""
        parent = Context()
        if origin.traceparent:
            headers = {"traceparent": origin.traceparent, "tracestate": origin.tracestate}
            parent = _W3C.extract(headers)
        span = self._tracer.start_span(
            "llm_request", parent, trace.SpanKind.SERVER, start_time=_ns(start_time)
        )
        own: dict[str, Any] = {}  # `traceparent` and `tracestate`
        _W3C.inject(own, trace.set_span_in_context(span))
        child_origin = Origin(request_id=origin.request_id, prompt_index=origin.prompt_index, **own)
        return child_origin, functools.partial(_end_span, span, model_name)

    def close(self) -> None:
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(_LAST_SPANS_S)


def _end_span(span: trace.Span, model_name: str, record: RequestRecord) -> None:
    if not span.is_recording():
        return
    metrics = record.metrics
    attributes = _describe(record, model_name)
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if record.transfer_s is not None:
        span.add_event("kv_cache_transfer_start", timestamp=_ns(metrics.kv_cache_transfer_start))
        size = {"kv_cache_size": metrics.kv_cache_size}
        span.add_event("kv_cache_transfer_end", size, _ns(metrics.kv_cache_transfer_end))
    if record.error:
        span.set_attribute("error.type", record.error.status.name)
        span.set_status(trace.StatusCode.ERROR)
    span.end(_ns(metrics.last_token_time))


def _describe(record: RequestRecord, model_name: str) -> dict[str, AttributeValue | None]:
    """Token counts appear twice: by vLLM's and TensorRT-LLM's names, and by OpenTelemetry's."""
    request, metrics, sampling = record.request, record.metrics, record.request.sampling_config
    given = (name for name in ("temperature", "top_p", "top_k") if sampling.HasField(name))
    return {
        "gen_ai.operation.name": _operation(record),
        "gen_ai.request.id": str(record.request_id),
        "gen_ai.request.model": model_name,
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.n": requests.num_returned(request),
        **{f"gen_ai.request.{name}": getattr(sampling, name) for name in given},
        "gen_ai.response.finish_reasons": (record.outcome,),
        "gen_ai.usage.prompt_tokens": len(request.input_token_ids),
        "gen_ai.usage.input_tokens": len(request.input_token_ids),
        "gen_ai.usage.completion_tokens": record.num_output_tokens,
        "gen_ai.usage.output_tokens": record.num_output_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.latency.time_in_queue": record.queue_s,
        "gen_ai.latency.time_to_first_token": record.first_token_s,
        "gen_ai.latency.kv_cache_transfer_time": record.transfer_s,
        "gen_ai.latency.e2e": record.duration_s,
        "splitserve.context_server": metrics.context_server or None,
        "splitserve.generation_server": metrics.generation_server or None,
        "splitserve.transport": metrics.transport or None,
        "splitserve.migrations": metrics.migrations or None,
        "splitserve.preemptions": metrics.num_preemptions or None,
    }


def _operation(record: RequestRecord) -> str:
    if record.request.output_config.HasField("pooling"):
        return "embeddings"
    return "chat" if record.request.messages else "text_completion"


def _ns(time_s: float) -> int:
    return int(time_s * 1e9)


def _make_exporter(endpoint: str) -> SpanExporter:
    """Headers, certificates and timeouts come from OpenTelemetry's own variables."""
    url = collector_url(endpoint)
    has_path = bool(url.path.strip("/"))
    looks_like_http = url.scheme != "grpc" and (has_path or url.port == _HTTP_PORT)
    protocol = _variable("PROTOCOL") or ("http/protobuf" if looks_like_http else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        is_plain = url.scheme != "https" and _variable("INSECURE") != "false"
        return OTLPSpanExporter(url.geturl(), insecure=is_plain)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        scheme = "https" if url.scheme == "https" else "http"
        path = url.path if has_path else "/v1/traces"
        return OTLPSpanExporter(url._replace(scheme=scheme, path=path).geturl())
    raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Use grpc or http/protobuf.")


def _limit_sdk_logs() -> None:
    """The SDK would log every retry, every dropped span, and every malformed header's text."""
    sdk = logging.getLogger("opentelemetry")
    sdk.handlers, sdk.propagate = [_RateLimitedHandler(logging.WARNING)], False
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)


class _RateLimitedHandler(logging.Handler):
    _last_time = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._last_time >= _QUIET_S:
            self._last_time = time.monotonic()
            problem = " ".join(record.getMessage().split())[:300].rstrip(".")
            logger.warning("Spans may be lost: %s. No more of this for %d s.", problem, _QUIET_S)


def _variable(name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, names)), "").strip().lower()
