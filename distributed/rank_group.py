"""Rank 0's view of the other ranks. If it loses one, the whole worker ends."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..core.utils.errors import SetupError, first_line
from ..engine.types.heartbeat import Heartbeat
from .connection import BEAT_S, DISMISSAL, Message, RankConnection, encode

_CAUSE_S = 1.0  # for the news of a death, which its effects on a step may outrun
_START_UP_PATIENCE = 6  # timeouts, since loading and compiling can hold the interpreter
_LAST_WORDS_S = 3.0  # for the thread that is starting up to notice by itself


class _Member:
    def __init__(self, rank: int, wire: RankConnection) -> None:
        self.rank = rank
        self.wire = wire
        self.replies = queue.SimpleQueue[Any]()
        self.cpu_s = 0.0
        self.silence_s = 0.0


class RankGroup:
    """Its methods raise `SetupError` once a rank is lost."""

    def __init__(
        self, wires: list[RankConnection], freeze_timeout_s: float, abandon: Callable[[str], None]
    ) -> None:
        """Until `watch` runs, this thread may get stuck behind a lost rank. `abandon` ends it."""
        self._members = {rank: _Member(rank, wire) for rank, wire in enumerate(wires, start=1)}
        self._freeze_timeout_s = freeze_timeout_s
        self._cause = ""
        self._has_failed = threading.Event()
        self._is_serving = threading.Event()
        self._asking = threading.Lock()
        for member in self._members.values():
            threading.Thread(target=self._listen, args=(member,), daemon=True).start()
        threading.Thread(target=self._watch_start_up, args=(abandon,), daemon=True).start()

    def tell(self, order: bytes, ranks: Iterable[int] | None = None) -> None:
        with self.in_step():
            for rank in self._members if ranks is None else ranks:
                self._members[rank].wire.send_line(order)

    def ask(self, **order: Any) -> list[Any]:
        """Each rank's reply, in order. They take it up after the steps that they have been told."""
        with self._asking:
            self.tell(encode(**order))
            return [self._await_reply(member) for member in self._members.values()]

    def dismiss(self) -> None:
        """The worker ends as it was asked to, so the other ranks exit with no complaint."""
        if not self._has_failed.is_set():
            for member in self._members.values():
                with contextlib.suppress(OSError):
                    member.wire.send(**DISMISSAL)

    def give_up(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._has_failed.set()

    def check(self) -> None:
        if self._has_failed.is_set():
            raise SetupError(self._verdict)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            self._has_failed.wait(_CAUSE_S)
            self.give_up(f"Rank 0 failed: {first_line(error).rstrip('.')}.")
            self.check()

    async def watch(self, pulse: Heartbeat) -> None:
        """Until a rank is lost."""
        self._is_serving.set()
        for member in self._members.values():
            member.silence_s = 0.0
        while True:
            await asyncio.sleep(BEAT_S)
            pulse.followers_cpu_s = sum(member.cpu_s for member in self._members.values())
            self._count_silence(self._freeze_timeout_s)
            self.check()

    def _watch_start_up(self, abandon: Callable[[str], None]) -> None:
        while not self._is_serving.wait(BEAT_S):
            self._count_silence(_START_UP_PATIENCE * self._freeze_timeout_s)
            if self._has_failed.is_set() and not self._is_serving.wait(_LAST_WORDS_S):
                abandon(self._verdict)

    def _count_silence(self, timeout_s: float) -> None:
        """In beats, so that no rank is blamed for the time that this one was suspended."""
        for member in self._members.values():
            member.silence_s += BEAT_S
            if member.silence_s > timeout_s:
                limit = f"{timeout_s:g} s (see freeze_timeout_s)"
                self.give_up(f"Rank {member.rank} has been silent for {limit}.")

    @property
    def _verdict(self) -> str:
        return f"{self._cause} The whole worker ends."

    def _await_reply(self, member: _Member) -> Any:
        while True:
            self.check()
            with contextlib.suppress(queue.Empty):
                return member.replies.get(timeout=BEAT_S)

    def _listen(self, member: _Member) -> None:
        message: Message = {}
        with contextlib.suppress(OSError):
            while "problem" not in (message := member.wire.receive()):
                member.silence_s, member.cpu_s = 0.0, message.get("cpu_s", member.cpu_s)
                if "reply" in message:
                    member.replies.put(message["reply"])
        problem = message.get("problem")
        self.give_up(f"Rank {member.rank} {f'failed: {problem}' if problem else 'has died.'}")
