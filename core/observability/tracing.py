"""Trace propagation, which needs no extra. Exporting spans is in tracer.py, which does."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from splitserve.v1.metrics_pb2 import Origin

from ..config.server import OtlpConfig
from ..utils.errors import SetupError

if TYPE_CHECKING:
    from .tracer import Tracer

_NAMES = {key: name for name in ("traceparent", "tracestate") for key in (name, name.encode())}
_MAX_LENGTH = 1024  # characters

_caller_headers = ContextVar[dict[str, Any]]("caller_headers")


def make_tracer(config: OtlpConfig, role: str) -> "Tracer | None":
    if config.otlp_traces_endpoint is None:
        return None
    try:
        from .tracer import Tracer

        return Tracer(config.otlp_traces_endpoint, role)
    except ImportError as error:
        raise SetupError(
            f"otlp_config.otlp_traces_endpoint needs {error.name or 'OpenTelemetry'}. Install it "
            "with `pip install 'splitserve[otlp]'`."
        ) from None


def set_trace_context(headers: Iterable[tuple[str | bytes, str | bytes]]) -> None:
    """Make the requests of this task and its children continue the caller's trace."""
    found: dict[str, str] = {}
    for key, value in headers:
        if name := _NAMES.get(key):
            text = value if isinstance(value, str) else value.decode("latin-1")
            found[name] = f"{found[name]},{text}" if name in found else text
    _caller_headers.set({name: text for name, text in found.items() if len(text) <= _MAX_LENGTH})


def origin_of(request_id: int, prompt_index: int) -> Origin:
    return Origin(request_id=request_id, prompt_index=prompt_index, **_caller_headers.get({}))
