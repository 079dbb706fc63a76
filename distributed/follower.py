"""Another rank's view of its rank 0: commands come in, and heartbeats and replies go out."""

import asyncio
import contextlib
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from ..core.utils.errors import SetupError, first_line
from ..engine.types.heartbeat import Heartbeat
from .connection import HEARTBEAT_S, SHUTDOWN, Message, RankConnection

_CAUSE_S = 0.3  # if another rank's death made this one fail, rank 0 should learn of that first


class LeaderConnection:
    def __init__(self, connection: RankConnection, freeze_timeout_s: float) -> None:
        self._connection = connection
        self._heartbeat = Heartbeat()
        self._commands = queue.SimpleQueue[Message]()
        self._end = Future[None]()
        if sys.platform == "linux":  # a host that is cut off acknowledges no heartbeat
            timeout_ms = int(2000 * freeze_timeout_s)
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        for work in (self._listen, self._send_heartbeats):
            threading.Thread(target=work, daemon=True).start()

    async def serve(self, prepare: Callable[[], object]) -> None:
        """Raises `SetupError`, unless rank 0 shuts down cleanly.

        What `prepare` returns has a method for each command. A result other than None is the reply.
        All of that runs on a thread of its own.
        """
        threading.Thread(target=self._work, args=(prepare,), daemon=True).start()
        await asyncio.wrap_future(self._end)

    def _listen(self) -> None:
        with contextlib.suppress(OSError, InvalidStateError):
            while (command := self._connection.receive()) != SHUTDOWN:
                self._commands.put(command)
            self._end.set_result(None)
        self._stop("Rank 0 has ended, and so does this rank.")

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._connection.send(cpu_s=self._heartbeat.cpu_clock())
                time.sleep(HEARTBEAT_S)

    def _work(self, prepare: Callable[[], object]) -> None:
        self._heartbeat.attach()
        try:
            executor = prepare()
            while True:
                ((name, arguments),) = self._commands.get().items()
                if (reply := getattr(executor, name)(*arguments)) is not None:
                    self._connection.send(reply=reply)
        except Exception as error:
            problem = f"{first_line(error).rstrip('.')}."
        time.sleep(_CAUSE_S)
        with contextlib.suppress(OSError):
            self._connection.send(problem=problem)
        self._stop(problem)

    def _stop(self, cause: str) -> None:
        with contextlib.suppress(InvalidStateError):
            self._end.set_exception(SetupError(cause))
