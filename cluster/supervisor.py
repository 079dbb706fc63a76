"""A socket between a supervisor, such as `up`, and each server that it starts.

The server sends its progress, or why it cannot start, as JSON lines. When the socket closes the
server exits, so nothing outlives `up`, even if that is killed.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

VARIABLE = "SPLITSERVE_SUPERVISOR_FD"


@contextlib.contextmanager
def open_channel(environment: Mapping[str, str]) -> Iterator[tuple[socket.socket, dict[str, Any]]]:
    """Yields the supervisor's end, and the `Popen` options that give a child the other end."""
    ours, theirs = socket.socketpair()
    with theirs:
        options = {
            "stdin": subprocess.DEVNULL,
            "env": {**environment, VARIABLE: str(theirs.fileno())},
            "pass_fds": [theirs.fileno()],
            "start_new_session": True,  # Ctrl-C goes to the supervisor, which decides what stops
        }
        yield ours, options


class SupervisorChannel:
    """The server's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        threading.Thread(target=self._exit_when_closed, daemon=True).start()

    @classmethod
    def inherit(cls) -> Self | None:
        descriptor = os.environ.pop(VARIABLE, None)
        return cls(int(descriptor)) if descriptor else None

    def send(self, **message: object) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _exit_when_closed(self) -> None:
        try:
            self._socket.recv(1)
        finally:
            os._exit(1)


def fail(error: Exception, supervisor: SupervisorChannel | None) -> NoReturn:
    """Raises the error, or sends it to the supervisor, which prints it once for all servers."""
    if supervisor is None:
        raise error
    with contextlib.suppress(OSError):
        supervisor.send(error=str(error))
    sys.exit(1)
