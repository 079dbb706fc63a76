"""Serving one POST route: reading its body, and replying with JSON or server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic

from fastapi.responses import Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ....core.observability.tracing import set_trace_context
from ....core.utils.errors import RequestError, as_request_error, rename_param
from ...frontend.router import Router
from .errors import describe_error
from .parsing import AnyBody, Json, T, num_body_strings, parse_body
from .reading import CountBytes, Upload
from .writing import event, to_json

Answer = Json | bytes | Response | AsyncGenerator[str]
"""An object, serialized JSON, a ready response, or a stream of server-sent events."""
BodyReader = Callable[[Router, Scope, Upload, CountBytes], Awaitable[AnyBody]]

_MAX_INLINE_STRINGS = 4096  # in a body, which are a few milliseconds of work


async def translate(router: Router, work: Callable[[], T]) -> T:
    """Turn the current call's body into requests: on a thread, if it has many parts."""
    if (count := num_body_strings.get()) <= _MAX_INLINE_STRINGS:
        return work()
    return await router.text_threads.run(count, work)


@dataclass(frozen=True)
class Route(Generic[AnyBody]):
    kind: type[AnyBody]
    answer: Callable[[Router, int, AnyBody], Awaitable[Answer]]
    """The handler, which takes the router, the request's id and the body."""
    names: Callable[[AnyBody], dict[str, str]] = lambda body: {}
    """Maps `Request` fields to this body's names for them, for error messages."""
    generates: bool = False
    default_body: bytes = b""
    last_event: str = "data: [DONE]\n\n"
    read: BodyReader[AnyBody] | None = None
    """Reads a body that is not JSON, and has limits of its own."""


@dataclass(frozen=True)
class AsgiEndpoint:
    """Plain ASGI, so that it sees the client disconnect at any point and frees the request."""

    router: Router
    route: Route[Any]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = Upload(scope, receive)
        set_trace_context(scope["headers"])
        with self.router.limiter.enter() as count_bytes:
            try:
                if self.route.generates:
                    self.router.check_room()
                if self.route.read is None:
                    data = await upload.read(count_bytes)
                    body = parse_body(self.route.kind, data or self.route.default_body)
                else:
                    body = await self.route.read(self.router, scope, upload, count_bytes)
                await self._serve(body, scope, receive, send)
            except ClientDisconnect:
                return
            except Exception as error:
                refusal = as_request_error(error)
                self.router.monitor.count_refusal(refusal)
                await upload.refuse(refusal, send)

    async def _serve(self, body: Any, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(body, scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # only a disconnect can follow the body
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except RequestError as error:
            raise rename_param(error, self.route.names(body)) from None
        finally:
            answer.cancel()
            disconnect.cancel()

    async def _answer(self, body: Any, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self.route.answer(self.router, scope["request_id"], body)
        if isinstance(answer, dict | bytes):
            data = answer if isinstance(answer, bytes) else to_json(answer).encode()
            answer = Response(data, media_type="application/json")
        if isinstance(answer, Response):
            await answer(scope, receive, send)
            return
        async with aclosing(answer) as events:
            first = await anext(events)  # until then, a refusal can still be a status
            response = StreamingResponse(
                self._with_error_event(first, events, body),
                media_type="text/event-stream",
                headers={"cache-control": "no-cache", "x-accel-buffering": "no"},
            )
            await response.stream_response(send)

    async def _with_error_event(
        self, first: str, rest: AsyncIterator[str], body: Any
    ) -> AsyncGenerator[str]:
        yield first
        try:
            async for events in rest:
                yield events
        except Exception as error:
            failure = rename_param(as_request_error(error), self.route.names(body))
            yield event(describe_error(failure))
        yield self.route.last_event
