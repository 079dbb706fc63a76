"""Where this process's log lines go, and in which format."""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, TextIO

from ...core.utils import logs

if TYPE_CHECKING:
    from ...core.config.settings import ServerSettings

logger = logging.getLogger(__name__)

_LONGEST_STRAY_LINE = 1 << 16


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, so that lines go above a live progress bar."""

    held: list[logging.LogRecord] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is not None:
            self.held.append(record)
            return
        try:
            write_line(self.format(record))
        except Exception:  # a closed or full stderr must not fail the request that was logged
            self.handleError(record)


class _StrayLines(io.TextIOBase):
    """Stands in for stderr, so that what Python and its libraries print there is JSON too."""

    def __init__(self, stderr: TextIO) -> None:
        self.stderr = stderr
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._unfinished = self._unfinished[-_LONGEST_STRAY_LINE:]
        for line in lines:
            logs.log_stray_line(line)
        return len(text)

    def fileno(self) -> int:
        return self.stderr.fileno()


_handler = _StderrHandler()


def start_plain_logs() -> None:
    _handler.setFormatter(logs.PlainFormatter())
    logging.basicConfig(handlers=[_handler])
    logs.set_level("info")


@contextlib.contextmanager
def holding_lines() -> Iterator[None]:
    """Holds log records back until the settings, which may warn, have given the log format."""
    held = _handler.held = []
    try:
        yield
    finally:
        _handler.held = None
        for record in held:
            _handler.handle(record)


def follow_settings(settings: "ServerSettings", role: str) -> None:
    logs.set_level(settings.log_level)
    if settings.log_format == "json":
        _handler.setFormatter(logs.JsonFormatter(role))
        logging.getLogger("huggingface_hub").handlers.clear()  # it holds the real stderr
        logging.raiseExceptions = False  # the report of a failed write would be logged in turn
        logging.captureWarnings(True)
        sys.stderr, sys.excepthook = _StrayLines(sys.stderr), _log_crash


def relay_line(line: str, role: str, pid: int) -> None:
    """Relays a worker's line through our stderr, so that it goes above any progress bar."""
    is_record = line.startswith("{") and logs.read_line(line)[0]
    if isinstance(sys.stderr, _StrayLines) and not is_record:  # as from a native library
        logs.log_stray_line(line, role=role, pid=pid)
    else:
        write_line(line)


def write_line(line: str) -> None:
    stderr = sys.stderr.stderr if isinstance(sys.stderr, _StrayLines) else sys.stderr
    stderr.write(line + "\n")


def _log_crash(
    kind: type[BaseException], error: BaseException, stack: TracebackType | None
) -> None:
    logger.critical("The process failed.", exc_info=(kind, error, stack))
