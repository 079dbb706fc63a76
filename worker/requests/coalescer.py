"""Joining a sequence's outputs into one for each interval, while the router asks for it.

It does when it is overloaded, and for a reply that is not streamed. Doing so here, and not in the
router, spares both of them a message for each token.
"""

import asyncio
from collections.abc import Callable

from ...engine.types.sequence import RequestState, SequenceOutput

Receive = Callable[[SequenceOutput], None]


class OutputCoalescer:
    def __init__(self) -> None:
        self.interval_ms = 0  # 0 passes everything on at once
        self._held: dict[tuple[RequestState, int], tuple[Receive, SequenceOutput]] = {}
        self._is_flush_scheduled = False

    def add(self, receive: Receive, output: SequenceOutput, own_interval_ms: int = 0) -> None:
        """A sequence's first output never waits, and nor does its last."""
        interval_ms = max(self.interval_ms, own_interval_ms)
        may_wait = interval_ms and output.offset and not output.is_last
        key = (output.state, output.sequence_index)
        if key in self._held:
            output.prepend(self._held.pop(key)[1])
        if not may_wait:
            receive(output)
            return
        self._held[key] = (receive, output)
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_later(interval_ms / 1000, self.flush)

    def flush(self) -> None:
        held, self._held, self._is_flush_scheduled = self._held, {}, False
        for receive, output in held.values():
            receive(output)
