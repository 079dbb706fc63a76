"""One request's responses, on their way to a reader that may be slow."""

import itertools
from collections.abc import AsyncGenerator

from splitserve.v1.inference_pb2 import Response, Result

from .errors import RequestError
from .mailbox import Mailbox
from .results import join_results

MAX_BACKLOG_BYTES = 4 << 20
_MOST_SHARES = 8
_MESSAGE_BYTES = 1024  # about what one takes once it is parsed, besides its content


class Backlog:
    """What one client has yet to read, of a request or of a whole list."""

    def __init__(self, num_requests: int = 1) -> None:
        self.size_bytes = 0
        self.max_bytes = MAX_BACKLOG_BYTES * min(num_requests, _MOST_SHARES)


class Inbox:
    """Whoever fills it never waits. They stop the request at its source once it `is_full`."""

    def __init__(self, backlog: Backlog) -> None:
        self._mailbox = Mailbox[Response | bytes]()
        self._backlog = backlog
        self._own_bytes = 0
        self._is_awaited = False
        self._has_ended = False
        self._failure: Exception | None = None

    @property
    def is_full(self) -> bool:
        is_behind = self._own_bytes > 0 and not self._has_ended
        return is_behind and self._backlog.size_bytes > self._backlog.max_bytes

    def put(self, response: Response) -> None:
        if self._is_awaited:
            self._mailbox.put(response)
            return
        # Parsed, it is several times as large, and keeps the whole message that it came in.
        data = response.SerializeToString()
        self._count(len(data) + _MESSAGE_BYTES)
        self._has_ended = response.result.is_final or response.HasField("error")
        self._mailbox.put(data)

    def fail(self, failure: Exception) -> None:
        """Have the reader raise this after the results so far, unless they are all of them."""
        self._failure = self._failure or failure
        self._mailbox.ring()

    async def results(self) -> AsyncGenerator[Result]:
        """Each has tokens or ends a sequence: parts that only tell of the prompt join the next."""
        parts = []
        while True:
            self._is_awaited = True
            responses = [
                Response.FromString(each) if isinstance(each, bytes) else each
                for each in await self._mailbox.take()
            ]
            self._is_awaited, failure = False, self._failure
            if self._own_bytes:
                self._count(-self._own_bytes)
            if responses and responses[-1].HasField("error"):
                failure = RequestError.from_proto(responses.pop().error)
            for result in [responses[0].result] if len(responses) == 1 else _join(responses):
                parts.append(result)
                if result.output_token_ids or result.is_sequence_final:
                    result, parts = join_results(parts), []
                    is_final = result.is_final
                    yield result
                    if is_final:
                        return
            if failure is not None:
                raise failure

    def _count(self, size_bytes: int) -> None:
        self._own_bytes += size_bytes
        self._backlog.size_bytes += size_bytes


def _join(responses: list[Response]) -> list[Result]:
    runs = itertools.groupby((r.result for r in responses), lambda result: result.sequence_index)
    return [join_results(list(run)) for _, run in runs]
