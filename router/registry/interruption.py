"""Why an attempt ended early. The request continues on another worker, or later."""

import enum


class Cause(enum.Enum):
    LOST = enum.auto()
    """The worker died or froze while it had the request, which may be to blame."""
    MOVED = enum.auto()
    """The worker is draining or paused, or was gone before the request reached it."""
    SUSPENDED = enum.auto()
    """The client has fallen behind, or the worker has not ended a request that is over."""


class Interruption(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause
