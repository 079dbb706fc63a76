"""`/v1/completions` and `/v1/chat/completions`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from splitserve.v1.inference_pb2 import Request, Result

from ...core.backend import run_list
from ..pipeline import Router
from .bodies import ChatBody, CompletionBody
from .endpoint import Answer, Route
from .parsing import Json
from .replies import Replies
from .translation import chat_request, completion_requests, http_names


class Writer(Protocol):
    """A route's replies. Each result comes with the position of its prompt."""

    def whole(self, results: list[tuple[int, Result]]) -> Json | list[Json]: ...

    def events(self, position: int, result: Result) -> str: ...


async def complete(
    router: Router, request_id: int, requests: list[Request], writer: Writer
) -> Answer:
    async def stream() -> AsyncGenerator[str]:
        async with aclosing(run_list(router, request_id, requests)) as results:
            async for position, result in results:
                if events := writer.events(position, result):
                    yield events

    if requests[0].streaming:
        return stream()
    async with aclosing(run_list(router, request_id, requests)) as results:
        return writer.whole([item async for item in results])


async def _answer(router: Router, request_id: int, body: CompletionBody | ChatBody) -> Answer:
    model = router.members.model
    if isinstance(body, ChatBody):
        requests = [chat_request(body, model)]
    else:
        requests = completion_requests(body, model)
    return await complete(router, request_id, requests, Replies(request_id, requests, body, model))


COMPLETIONS = Route(CompletionBody, _answer, http_names)
CHAT = Route(ChatBody, _answer, http_names)
