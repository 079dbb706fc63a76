"""The queue of one request's responses, whose reader may be slow."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator

from splitserve.v1.inference_pb2 import Response, Result

from ..protocol.results import is_prompt_part, is_unstarted, join_results
from ..utils.async_utils import Mailbox
from ..utils.errors import RequestError
from .reply_budget import OpenReply

_MESSAGE_BYTES = 1024  # about what one takes once it is parsed, besides its content
_JOINED_BYTES = 64 << 10  # that are parsed at once, for a reader that has fallen behind
_RESULTS_AT_ONCE = 32  # that such a reader gets before other tasks have a turn


class OutputBacklog:
    """The output of one request that its client has not read. A list's share one `reply`."""

    def __init__(self, reply: OpenReply | None = None, token_bytes: int = 0) -> None:
        self.reply = reply or OpenReply()
        self.token_bytes = token_bytes
        """What each token adds to a buffered reply."""
        self.prompt_parts: deque[bytes] | None = None
        """If set, responses with only prompt outputs wait here for the front end.

        They may be huge, and nothing in between needs them.
        """

    def drop_prompt_parts(self) -> None:
        while self.prompt_parts:
            self.reply.hold(-len(self.prompt_parts.pop()))


class OutputQueue:
    """`put` never blocks. Instead, the producer stops the request once the queue `is_full`."""

    def __init__(self, backlog: OutputBacklog) -> None:
        self._mailbox = Mailbox[Response | bytes]()
        self._backlog = backlog
        self._reply = backlog.reply
        self._own_bytes = self._held_bytes = 0  # of the reply's backlog, and of what it holds
        self._is_closed = False
        self._is_awaited = False
        self._has_parts = False
        self._has_ended = False
        self._failure: Exception | None = None

    @property
    def is_full(self) -> bool:
        return self._own_bytes > 0 and not self._has_ended and self._reply.is_behind

    @property
    def must_wait(self) -> bool:
        """Whether a router should suspend the request. See `OpenReply.must_wait`."""
        return not self._has_ended and self._reply.must_wait

    def put(self, response: Response) -> None:
        if self._is_closed:
            return
        reply, parts = self._reply, self._backlog.prompt_parts
        if token_bytes := self._backlog.token_bytes:
            reply.grow(token_bytes * len(response.result.output_token_ids))
        if self._is_awaited and reply.is_small and not reply.is_buffered and parts is None:
            self._mailbox.put(response)
            return
        # Parsed, it is several times as large, and keeps the whole message that it came in.
        data, has_failed = response.SerializeToString(), response.HasField("error")
        if parts is not None and not has_failed and is_prompt_part(response.result):
            if not self._has_parts:  # those of an earlier attempt
                self._has_parts = True
                self._backlog.drop_prompt_parts()
            reply.hold(len(data))
            parts.append(data)
        else:
            self._hold(len(data))
            if not self._is_awaited:
                self._count(len(data) + _MESSAGE_BYTES)
            self._has_ended = response.result.is_final or has_failed
            self._mailbox.put(data)

    def fail(self, failure: Exception) -> None:
        """Make the reader raise this after the queued results, unless the final one is queued."""
        self._failure = self._failure or failure
        self._mailbox.wake()

    def close(self) -> None:
        """Release the unread bytes. `results` does so too when it ends, if it was started."""
        self._is_closed = True
        self._count(-self._own_bytes)
        self._hold(-self._held_bytes)
        self._mailbox = Mailbox()

    async def results(self) -> AsyncGenerator[Result]:
        """Each result has tokens or ends a sequence. Prompt-only parts are joined to the next."""
        parts = []
        try:
            while True:
                self._is_awaited = True
                arrivals = await self._mailbox.take()
                self._is_awaited, failure = False, self._failure
                num_yielded = 0
                is_counted = self._own_bytes > 0  # they came while the reader was away
                for responses, size_bytes in _in_batches(arrivals):
                    if is_counted:
                        self._count(-size_bytes - len(responses) * _MESSAGE_BYTES)
                    if responses[-1].HasField("error"):
                        failure = RequestError.from_proto(responses.pop().error)
                    joined = [responses[0].result] if len(responses) == 1 else _join(responses)
                    for result in joined:
                        if is_prompt_part(result):
                            parts.append(result)
                            continue
                        if parts:
                            result, parts = _after(parts, result), []
                        is_final = result.is_final
                        yield result
                        if is_final:
                            return
                        if (num_yielded := num_yielded + 1) % _RESULTS_AT_ONCE == 0:
                            await asyncio.sleep(0)
                    if size_bytes:
                        self._hold(-size_bytes)
                if failure is not None:
                    raise failure
        finally:
            self.close()

    def _hold(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        self._reply.hold(size_bytes)

    def _count(self, size_bytes: int) -> None:
        self._own_bytes += size_bytes
        self._reply.backlog_bytes += size_bytes


def _in_batches(arrivals: list[Response | bytes]) -> Iterable[tuple[list[Response], int]]:
    """Yields parsed batches with their serialized sizes, and empties the list as it goes."""
    if len(arrivals) == 1 and not isinstance(arrivals[0], bytes):
        return [([arrivals[0]], 0)]
    arrivals.reverse()
    return iter(lambda: _next_batch(arrivals), ([], 0))


def _next_batch(stack: list[Response | bytes]) -> tuple[list[Response], int]:
    responses, size_bytes = [], 0
    while stack and size_bytes < _JOINED_BYTES:
        if isinstance(each := stack.pop(), bytes):
            size_bytes += len(each)
            each = Response.FromString(each)
        responses.append(each)
    return responses, size_bytes


def _join(responses: list[Response]) -> Iterator[Result]:
    """Join each sequence's results. Prompt parts stay apart, since they may yet be dropped."""
    results = (response.result for response in responses)
    for _, run in itertools.groupby(results, lambda r: (r.sequence_index, is_prompt_part(r))):
        yield join_results(list(run))


def _after(parts: list[Result], result: Result) -> Result:
    if is_unstarted(result):
        return result
    joined = join_results([*parts, result])
    joined.sequence_index = result.sequence_index
    return joined
