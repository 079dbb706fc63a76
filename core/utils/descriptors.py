"""Dividing a process's file descriptors, so that no port's connections can take them all."""

import contextlib
import resource

_MOST_DESCRIPTORS = 1 << 16  # which bounds the memory of connections, where the limit is vast

HTTP_FRACTION, GRPC_FRACTION = 5 / 8, 1 / 4
"""The rest is for the process's own files, and the connections that it opens."""


def allow_many_connections() -> None:
    """Raise the soft limit, which is often 1,024. Child processes inherit that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def count_descriptors(fraction: float) -> int:
    """Of all that the process may have, once it has raised its limit."""
    allow_many_connections()
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_vast = soft == resource.RLIM_INFINITY or soft > _MOST_DESCRIPTORS
    return int(fraction * (_MOST_DESCRIPTORS if is_vast else soft))
