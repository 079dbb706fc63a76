"""Sending spans to a collector, which may be slow or gone."""

import logging
import math
import os
import time

from opentelemetry.sdk.trace.export import SpanExporter

from ..utils.errors import SetupError
from ..utils.network import collector_url

logger = logging.getLogger(__name__)

_HTTP_PORT = 4318
_QUIET_S = 300


def make_exporter(endpoint: str) -> SpanExporter:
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


def quieten_sdk() -> None:
    """It would log every retry, every dropped span, and the text of every malformed header."""
    sdk = logging.getLogger("opentelemetry")
    sdk.handlers, sdk.propagate = [_NowAndThen(logging.WARNING)], False
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)


class _NowAndThen(logging.Handler):
    _last_time = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._last_time >= _QUIET_S:
            self._last_time = time.monotonic()
            problem = " ".join(record.getMessage().split())[:300].rstrip(".")
            logger.warning("Spans may be lost: %s. No more of this for %d s.", problem, _QUIET_S)


def _variable(name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, names)), "").strip().lower()
