"""The connection between rank 0 and another rank: JSON lines, over TCP."""

import hmac
import json
import socket
import threading
from typing import Any

Message = dict[str, Any]

BEAT_S = 0.25
DISMISSAL: Message = {"dismissed": True}
_LONGEST_LINE_BYTES = 256 << 20


class RankConnection:
    """Any thread may send, and one may receive. Both raise `OSError` once it is broken."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    @property
    def own_ip(self) -> str:
        return self.socket.getsockname()[0].removeprefix("::ffff:")  # IPv4, on a socket of both

    def send(self, **message: Any) -> None:
        self.send_line(encode(**message))

    def send_line(self, line: bytes) -> None:
        with self._sending:
            self.socket.sendall(line)

    def receive(self, most_bytes: int = _LONGEST_LINE_BYTES) -> Message:
        try:
            message = json.loads(self._lines.readline(most_bytes))
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ConnectionError("the connection has ended")
        return message

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


def encode(**message: Any) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def prove(key: str, nonce: str) -> str:
    """Shows that a rank has the cluster key, without showing the key."""
    return hmac.new(key.encode(), f"splitserve rank {nonce}".encode(), "sha256").hexdigest()
