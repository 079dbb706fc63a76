"""Joining each sequence's outputs into one for each round, while an overloaded router asks for it.

Doing so here, and not in the router, spares both of them a message for each token.
"""

import asyncio
from collections.abc import Callable

from ...engine.types.request import Job
from ...engine.types.sequence import Output

Receive = Callable[[Output], None]


class OutputCoalescer:
    def __init__(self) -> None:
        self.round_ms = 0  # 0 passes everything on at once
        self._held: dict[tuple[Job, int], tuple[Receive, Output]] = {}
        self._is_open = False

    def pass_on(self, receive: Receive, output: Output) -> None:
        """A sequence's first output never waits, and nor does its last."""
        may_wait = self.round_ms and output.offset and not output.is_last
        key = (output.job, output.sequence_index)
        if key in self._held:
            output.prepend(self._held.pop(key)[1])
        if not may_wait:
            receive(output)
            return
        self._held[key] = (receive, output)
        if not self._is_open:
            self._is_open = True
            asyncio.get_running_loop().call_later(self.round_ms / 1000, self.end_round)

    def end_round(self) -> None:
        held, self._held, self._is_open = self._held, {}, False
        for receive, output in held.values():
            receive(output)
