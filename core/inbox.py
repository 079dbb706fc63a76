"""One request's responses, on their way to a reader that may be slow."""

import itertools
from collections.abc import AsyncGenerator

from splitserve.v1.inference_pb2 import Response, Result

from .errors import RequestError
from .mailbox import Mailbox
from .results import join_results

MAX_BACKLOG_BYTES = 4 << 20
_MESSAGE_BYTES = 1024  # about what one takes in memory, besides its content


class Inbox:
    """Whoever fills it never waits. They stop the request at its source once it `is_full`."""

    def __init__(self) -> None:
        self._mailbox = Mailbox[Response]()
        self._backlog_bytes = 0
        self._is_awaited = False
        self._has_ended = False
        self._failure: Exception | None = None

    @property
    def is_full(self) -> bool:
        return self._backlog_bytes > MAX_BACKLOG_BYTES and not self._has_ended

    def put(self, response: Response) -> None:
        if not self._is_awaited:  # a copy, or it would keep the whole message that it came in
            data = response.SerializeToString()
            self._backlog_bytes += len(data) + _MESSAGE_BYTES
            self._has_ended = response.result.is_final or response.HasField("error")
            response = Response.FromString(data)
        self._mailbox.put(response)

    def fail(self, failure: Exception) -> None:
        """Have the reader raise this after the results so far, unless they are all of them."""
        self._failure = self._failure or failure
        self._mailbox.ring()

    async def results(self) -> AsyncGenerator[Result]:
        """Each has tokens or ends a sequence: parts that only tell of the prompt join the next."""
        parts = []
        while True:
            self._is_awaited = True
            responses = await self._mailbox.take()
            self._is_awaited, self._backlog_bytes, failure = False, 0, self._failure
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


def _join(responses: list[Response]) -> list[Result]:
    runs = itertools.groupby((r.result for r in responses), lambda result: result.sequence_index)
    return [join_results(list(run)) for _, run in runs]
