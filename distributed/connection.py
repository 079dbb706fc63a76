"""The connection between rank 0 and another rank: MessagePack over TCP, each after its length."""

import hmac
import socket
import threading
from typing import Any

import msgspec
import numpy as np

from ..engine.types.scheduler_output import SchedulerOutput

Message = dict[str, Any]
HEARTBEAT_S = 0.25
SHUTDOWN: Message = {"shutdown": True}
_LENGTH_BYTES = 8


class RankConnection:
    """Any thread may send, and one may receive. Both raise `OSError` once it is broken."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._stream = connection.makefile("rb")
        self._sending = threading.Lock()

    @property
    def own_ip(self) -> str:
        return self.socket.getsockname()[0].removeprefix("::ffff:")  # IPv4, on a socket of both

    def send(self, **message: Any) -> None:
        self.send_encoded(encode(**message))

    def send_encoded(self, data: bytes | bytearray) -> None:
        with self._sending:
            self.socket.sendall(data)

    def receive(self, max_bytes: int = 1 << 40) -> Message:
        length = int.from_bytes(self._stream.read(_LENGTH_BYTES), "little")
        try:
            data = self._stream.read(length) if length <= max_bytes else b""
            return msgspec.msgpack.decode(data, type=Message)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise ConnectionError("the connection has ended") from None

    def close(self) -> None:
        self._stream.close()
        self.socket.close()


_ENCODER = msgspec.msgpack.Encoder(enc_hook=lambda a: (a.dtype.str, a.shape, a.tobytes()))


def encode(**message: Any) -> bytearray:
    """Its values may hold dataclasses and numpy's arrays."""
    _ENCODER.encode_into(message, data := bytearray(_LENGTH_BYTES), _LENGTH_BYTES)
    data[:_LENGTH_BYTES] = (len(data) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES, "little")
    return data


def read_step(received: Message) -> SchedulerOutput:
    def read_array(_: type, parts: tuple[str, list[int], bytes]) -> np.ndarray:
        return np.frombuffer(parts[2], parts[0]).reshape(parts[1])

    return msgspec.convert(received, SchedulerOutput, dec_hook=read_array)


def prove(key: str, nonce: str) -> str:
    """Shows that a rank has the cluster key, without showing the key."""
    return hmac.new(key.encode(), f"splitserve rank {nonce}".encode(), "sha256").hexdigest()
