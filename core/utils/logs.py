"""Log lines, plain or JSON. A record is one line, and names the request that it is about."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

current_request_id = ContextVar[int | None]("current_request_id", default=None)
"""The id that the client knows. Tasks inherit it, and their log lines include it."""


@contextlib.contextmanager
def request_log_context(request_id: int | None) -> Iterator[None]:
    """Set the request id for log lines, in code that serves many requests in turn."""
    token = current_request_id.set(request_id)
    try:
        yield
    finally:
        current_request_id.reset(token)


class PlainFormatter(logging.Formatter):
    """`extra={"fields": {...}}` follows the message, as NAME=JSON."""

    def format(self, record: logging.LogRecord) -> str:
        parts = [self.formatTime(record, "%H:%M:%S"), record.levelname]
        if request_id := current_request_id.get():
            parts.append(f"[request {request_id}]")
        parts.append(_message(self, record))
        for name, value in getattr(record, "fields", {}).items():
            parts.append(f"{name}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}")
        line = " ".join(parts)
        if line.isprintable():
            return line
        return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


class JsonFormatter(logging.Formatter):
    """`extra={"fields": {...}}` adds keys."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: dict[str, Any] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname,
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": _message(self, record),
        }
        if request_id := current_request_id.get():
            line["request_id"] = str(request_id)
        return json.dumps(line | getattr(record, "fields", {}))


def read_line(line: str) -> tuple[str, str]:
    """The level and the message of a line in either format. Any other line has no level."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        record = json.loads(line)
        return record["level"], record["message"]
    match = re.fullmatch(r"[\d:]{8} ([A-Z]+) (?:\[request \d+\] )?(.*)", line)
    return (match[1], match[2]) if match else ("", line)


def log_stray_line(line: str, **fields: Any) -> None:
    """Log a line that was printed directly. No `log_level` hides it."""
    if line.strip():
        level = logging.ERROR if line.startswith(("Error", "Fatal")) else logging.WARNING
        logging.getLogger("stderr").log(level, "%s", line, extra={"fields": fields})


def set_level(name: str) -> None:
    """Set splitserve's level. Libraries stay at warning, as their debug lines can quote a body."""
    logging.getLogger("splitserve").setLevel(name.upper())


def _message(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    stack = f"\n{formatter.formatException(record.exc_info)}" if record.exc_info else ""
    return record.getMessage().rstrip() + stack
