"""What a run needs of a server, whatever the protocol."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from splitserve.v1.inference_pb2 import Request

from ..load.prompts import Prompt
from ..load.records import RequestFailed, RequestRecord

Clock = Callable[[], float]
Send = Callable[[bytes, RequestRecord, Clock], Awaitable[None]]
"""Makes one encoded request and fills in its record as tokens come. Raises `RequestFailed`."""


class Target(Protocol):
    model: str | None
    context_length: int | None  # None if the server does not say
    needs_text: bool  # rather than token ids
    notes: list[str]  # what the user should know about how it is driven

    def try_settings(self, settings: Iterable[Request]) -> None:
        """Tries a dump's settings before a replay, which then leaves out the refused ones."""
        ...

    def encode(self, prompt: Prompt, max_tokens: int, settings: Request | None) -> bytes:
        """Called for every request before the run's clock starts."""
        ...

    def connect(self) -> AbstractAsyncContextManager[Send]:
        """Opens the connections for one run."""
        ...


def cut_short(record: RequestRecord) -> RequestFailed:
    count = f"{len(record.token_times_s)} of {record.max_tokens} tokens"
    return RequestFailed("cut_short", f"The stream ended after {count}, with no finish reason.")
