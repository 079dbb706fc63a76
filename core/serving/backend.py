"""The interface of a router or worker to its front ends, and running requests through it."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Protocol

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.inference_pb2 import (
    AbortRequest,
    ModelInfo,
    OpenSessionRequest,
    Request,
    Response,
    Result,
)

from ..config.limits import MAX_PROMPTS, Limits
from ..observability.monitor import Monitor
from ..protocol.cost import ReplyCost, estimate_cost
from ..protocol.requests import num_running, reads_prompt
from ..protocol.results import is_unstarted
from ..utils.errors import invalid
from .inflight_limiter import InflightLimiter
from .merged_streams import MergedStreams
from .output_queue import OutputBacklog
from .reply_budget import OpenReply, current_reply
from .request_context import RequestContext, RequestContexts

FEW_PROMPTS = 32
"""Of a list. They are a few milliseconds of work for the event loop."""


class Backend(Protocol):
    request_contexts: RequestContexts
    monitor: Monitor
    limiter: InflightLimiter
    max_started_at_once: int
    """Of a list's requests. Fewer than all only if the rest are sure to get the same weights."""

    @property
    def max_queued(self) -> int:
        """How many requests may wait."""
        ...

    async def prepare(self, request: Request) -> None:
        """Tokenize and validate it, and fill in its defaults, in place."""
        ...

    def run(self, context: RequestContext, request: Request, /) -> AsyncGenerator[Result]:
        """Stream the results of a prepared request. Closing the stream frees the request."""
        ...

    def abort(self, request: AbortRequest) -> int: ...

    def limits(self) -> Limits: ...

    def model_info(self) -> ModelInfo: ...

    async def tokenize(self, request: Request) -> None:
        """Fill in `input_token_ids` from its text, even if the model could not take so many."""
        ...

    def detokenize(self, token_ids: list[int]) -> str: ...

    def open_session(self, request: OpenSessionRequest) -> str:
        """Returns the session's id."""
        ...

    def close_session(self, session_id: str) -> None: ...

    def watch_cache(self, request: WatchCacheRequest) -> AsyncGenerator[WatchCacheResponse]:
        """Without `once` the stream never ends, so a drain does not wait for it."""
        ...


async def run_list(
    backend: Backend, first_id: int, requests: Sequence[Request], is_buffered: bool = False
) -> AsyncGenerator[tuple[int, Result]]:
    """Yield each result with its request's index. No request starts unless all are valid.

    The first failure ends them all, and so does closing the stream. See also `start`.
    """
    if len(requests) > 1 and (count := sum(map(num_running, requests))) > MAX_PROMPTS:
        raise invalid("prompt", f"asks for {count} sequences, and the limit is {MAX_PROMPTS}")
    async with contextlib.AsyncExitStack() as stack:
        with backend.limiter.preparing(len(requests), backend.max_queued):
            register = backend.request_contexts.register
            contexts = [
                stack.enter_context(register(first_id, r, i)) for i, r in enumerate(requests)
            ]
            if len(requests) == 1:  # which `preparing` does not count, so it may stream in here
                await backend.prepare(requests[0])
                (results,) = start(backend, contexts, requests, is_buffered)
                async for result in await stack.enter_async_context(contextlib.aclosing(results)):
                    yield 0, result
                return
            for request in requests:
                await asyncio.sleep(0)  # a long list must not hold up the streams
                await backend.prepare(request)
            estimate = functools.partial(estimate_cost, requests, backend.limits(), is_buffered)
            cost = await asyncio.to_thread(estimate) if len(requests) > FEW_PROMPTS else estimate()
            merged = MergedStreams[Result](len(requests), backend.max_started_at_once)
            stack.push_async_callback(merged.close)
            await merged.start(_admit(backend, contexts, requests, cost))
        while item := await merged.take():
            yield item


def start(
    backend: Backend,
    contexts: Sequence[RequestContext],
    requests: Sequence[Request],
    is_buffered: bool = False,
) -> list[AsyncGenerator[Result]]:
    """Admit prepared requests together against the reply budget, and return their streams.

    Large prompt outputs come in parts before the first result: see `is_prompt_part`.
    """
    cost = estimate_cost(requests, backend.limits(), is_buffered)
    return list(_admit(backend, contexts, requests, cost))


def _admit(
    backend: Backend,
    contexts: Sequence[RequestContext],
    requests: Sequence[Request],
    cost: ReplyCost,
) -> Iterator[AsyncGenerator[Result]]:
    reply = current_reply.get() or OpenReply()
    reply.admit(cost, is_streamed=requests[0].streaming)
    sizes = cost.prompt_bytes, cost.token_bytes
    for context, request, prompt_bytes, token_bytes in zip(contexts, requests, *sizes, strict=True):
        context.backlog = backlog = OutputBacklog(reply, token_bytes)
        results = backend.run(context, request)
        if prompt_bytes or reads_prompt(request.output_config):
            backlog.prompt_parts = deque()
            results = _with_prompt_parts(results, request, backlog, prompt_bytes)
        yield results


async def _with_prompt_parts(
    results: AsyncGenerator[Result], request: Request, backlog: OutputBacklog, reserved_bytes: int
) -> AsyncGenerator[Result]:
    try:
        first = await anext(results)
        if is_unstarted(first):
            backlog.drop_prompt_parts()
        held_bytes = sum(map(len, backlog.prompt_parts or ()))
        while backlog.prompt_parts:
            part = Response.FromString(backlog.prompt_parts.popleft()).result
            part.sequence_index = first.sequence_index
            yield part
            await asyncio.sleep(0)
        yield first
        del first
        if not backlog.reply.is_buffered:
            backlog.reply.reserve(-reserved_bytes)
            # Over HTTP, a sequence's last event may have the prompt's log-probs.
            if not request.output_config.HasField("prompt_top_log_probs"):
                backlog.reply.hold(-held_bytes)
        async for result in results:
            yield result
    finally:
        backlog.drop_prompt_parts()  # its context may live on
        await results.aclose()
