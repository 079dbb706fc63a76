"""Rank 0's view of the other ranks. If it loses one, the whole worker ends."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..core.utils.errors import SetupError, first_line
from ..engine.types.heartbeat import Heartbeat
from .connection import HEARTBEAT_S, SHUTDOWN, Message, RankConnection, encode

_CAUSE_S = 1.0  # to learn of a rank's death, which may fail a step first
_START_UP_TIMEOUT_FACTOR = 6  # loading and compiling can hold the GIL for long
_NOTICE_S = 3.0  # for the thread that is starting up to notice by itself


class _Rank:
    def __init__(self, rank: int, connection: RankConnection) -> None:
        self.rank = rank
        self.connection = connection
        self.replies = queue.SimpleQueue[Any]()
        self.cpu_s = 0.0
        self.silence_s = 0.0


class RankGroup:
    """Its methods raise `SetupError` once a rank is lost."""

    def __init__(
        self,
        connections: list[RankConnection],
        freeze_timeout_s: float,
        abandon: Callable[[str], None],
    ) -> None:
        """Until `watch` runs, this thread may get stuck behind a lost rank. `abandon` ends it."""
        self._followers = {rank: _Rank(rank, each) for rank, each in enumerate(connections, 1)}
        self._freeze_timeout_s = freeze_timeout_s
        self._message = ""  # about the first failure
        self._has_failed = threading.Event()
        self._is_serving = threading.Event()
        self._asking = threading.Lock()
        for follower in self._followers.values():
            threading.Thread(target=self._listen, args=(follower,), daemon=True).start()
        threading.Thread(target=self._watch_start_up, args=(abandon,), daemon=True).start()

    def send(self, command: bytes | bytearray, ranks: Iterable[int] | None = None) -> None:
        with self.in_step():
            for rank in self._followers if ranks is None else ranks:
                self._followers[rank].connection.send_encoded(command)

    def ask(self, **command: Any) -> list[Any]:
        """Each rank's reply, in order. It runs after the steps that were sent before it."""
        with self._asking:
            self.send(encode(**command))
            return [self._await_reply(follower) for follower in self._followers.values()]

    def shut_down(self) -> None:
        """The worker ends as it was asked to, so the other ranks exit with no error."""
        if not self._has_failed.is_set():
            for follower in self._followers.values():
                with contextlib.suppress(OSError):
                    follower.connection.send(**SHUTDOWN)

    def fail(self, cause: str) -> None:
        self._message = self._message or f"{cause} The whole worker ends."
        self._has_failed.set()

    def check(self) -> None:
        if self._has_failed.is_set():
            raise SetupError(self._message)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            self._has_failed.wait(_CAUSE_S)
            self.fail(f"Rank 0 failed: {first_line(error).rstrip('.')}.")
            self.check()

    async def watch(self, heartbeat: Heartbeat) -> None:
        """Check the ranks' heartbeats, until one is lost."""
        self._is_serving.set()
        for follower in self._followers.values():
            follower.silence_s = 0.0
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            heartbeat.followers_cpu_s = sum(follower.cpu_s for follower in self._followers.values())
            self._count_silence(self._freeze_timeout_s)
            self.check()

    def _watch_start_up(self, abandon: Callable[[str], None]) -> None:
        while not self._is_serving.wait(HEARTBEAT_S):
            self._count_silence(_START_UP_TIMEOUT_FACTOR * self._freeze_timeout_s)
            if self._has_failed.is_set() and not self._is_serving.wait(_NOTICE_S):
                abandon(self._message)

    def _count_silence(self, timeout_s: float) -> None:
        """In heartbeats, so that no rank is blamed for the time that this one was suspended."""
        for follower in self._followers.values():
            follower.silence_s += HEARTBEAT_S
            if follower.silence_s > timeout_s:
                limit = f"{timeout_s:g} s (see freeze_timeout_s)"
                self.fail(f"Rank {follower.rank} has been silent for {limit}.")

    def _await_reply(self, follower: _Rank) -> Any:
        while True:
            self.check()
            with contextlib.suppress(queue.Empty):
                return follower.replies.get(timeout=HEARTBEAT_S)

    def _listen(self, follower: _Rank) -> None:
        message: Message = {}
        with contextlib.suppress(OSError):
            while "problem" not in (message := follower.connection.receive()):
                follower.silence_s, follower.cpu_s = 0.0, message.get("cpu_s", follower.cpu_s)
                if "reply" in message:
                    follower.replies.put(message["reply"])
        problem = message.get("problem")
        self.fail(f"Rank {follower.rank} {f'failed: {problem}' if problem else 'has died.'}")
