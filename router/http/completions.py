"""`/v1/completions` and `/v1/chat/completions`: one exchange with a client, start to end."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import fastapi
from fastapi.responses import JSONResponse, StreamingResponse
from grpc import StatusCode
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from splitserve.v1.inference_pb2 import Result

from ...core.errors import RequestError
from ...core.results import join_results
from ..pipeline import Router
from .bodies import ChatBody, CompletionBody, parse_body
from .errors import describe_error, rename_param
from .replies import Replies, event
from .translation import chat_request, completion_request, http_names

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20


class CompletionRoute:
    """An ASGI endpoint, so that it sees the client hang up at any point and frees the request."""

    def __init__(self, router: Router, kind: type[CompletionBody | ChatBody]) -> None:
        self._router = router
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = parse_body(self._kind, await _read_body(fastapi.Request(scope, receive)))
        except ClientDisconnect:
            return
        answer = asyncio.create_task(self._answer(body, scope, receive, send))
        hang_up = asyncio.ensure_future(receive())  # all that can follow the body
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except RequestError as error:
            raise rename_param(error, http_names(body)) from None
        finally:
            answer.cancel()
            hang_up.cancel()

    async def _answer(
        self, body: CompletionBody | ChatBody, scope: Scope, receive: Receive, send: Send
    ) -> None:
        model, request_id = self._router.members.model, scope["request_id"]
        if isinstance(body, ChatBody):
            request = chat_request(body, model)
        else:
            request = completion_request(body, model)
        replies = Replies(request_id, request, body, model.name)
        async with aclosing(self._router.generate(request_id, request)) as results:
            if not body.stream:
                whole = replies.whole(join_results([result async for result in results]))
                await JSONResponse(whole)(scope, receive, send)
                return
            first = await anext(results)  # until then, a refusal can still be a status
            response = StreamingResponse(
                _events(replies, first, results),
                media_type="text/event-stream",
                headers={"cache-control": "no-cache", "x-accel-buffering": "no"},
            )
            await response.stream_response(send)


async def _events(
    replies: Replies, first: Result, rest: AsyncIterator[Result]
) -> AsyncGenerator[str]:
    yield replies.opening_events() + replies.events(first)
    try:
        async for result in rest:
            if events := replies.events(result):
                yield events
    except RequestError as error:
        yield event(describe_error(error))
    except Exception:
        logger.exception("A stream failed.")
        yield event(describe_error(RequestError(StatusCode.INTERNAL, "The router failed.")))
    yield "data: [DONE]\n\n"


async def _read_body(request: fastapi.Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            message = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
            raise RequestError(StatusCode.OUT_OF_RANGE, message)
    return bytes(body)
