"""`/v1/completions` and `/v1/chat/completions`."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from splitserve.v1.inference_pb2 import Request, Result

from ....core.protocol.cost import has_large_results
from ....core.protocol.results import PROMPT_FIELDS, ResultCollector, is_prompt_part, take_fields
from ....core.serving.backend import run_list
from ...frontend.router import Router
from ...registry.served_model import ServedModel
from ..common.bodies import ChatBody, CompletionBody
from ..common.endpoint import Answer, Route, translate
from ..common.stacks import Stacks
from ..common.writing import LargeJson, in_slices, to_json
from .replies import Replies
from .translation import chat_request, completion_requests, fold_aliases, http_names

_SMALL_BYTES = 16 << 10  # of serialized results, whose JSON is written at one go


class Writer(Protocol):
    """Formats a route's replies. `position` is a prompt's index in the list."""

    def whole(self, by_prompt: list[ResultCollector]) -> Any:
        """The non-streaming reply, as JSON that may be lazy."""
        ...

    def events(self, position: int, result: Result) -> str | Iterator[str]:
        """The server-sent events for one result, in pieces if they may be large."""
        ...


async def complete(
    router: Router,
    request_id: int,
    requests: list[Request],
    writer: Writer,
    stacks: Sequence[Stacks] = (),
    is_buffered: bool = False,
) -> Answer:
    """Run the requests. Tensors go to the writer's `stacks`. `estimate_cost` has `is_buffered`."""
    is_large = list(map(has_large_results, requests))

    async def stream() -> AsyncGenerator[str]:
        starts = {position: Result() for position in range(len(requests)) if is_large[position]}
        async with aclosing(run_list(router, request_id, requests, is_buffered)) as results:
            async for position, result in results:
                if is_large[position]:
                    stacks[position].take_from(result)
                    if position in starts:  # its first result may come in parts
                        starts[position].MergeFrom(take_fields(result, PROMPT_FIELDS))
                        if is_prompt_part(result):
                            continue
                        result.MergeFrom(starts.pop(position))
                if not isinstance(events := writer.events(position, result), str):
                    async for text in in_slices(events):
                        yield text
                elif events:
                    yield events

    if requests[0].streaming:
        return stream()
    by_prompt = list(map(ResultCollector, is_large))
    async with aclosing(run_list(router, request_id, requests)) as results:
        async for position, result in results:
            if is_large[position]:
                stacks[position].take_from(result)
            by_prompt[position].add(result)
    if any(is_large) or sum(each.size_bytes for each in by_prompt) > _SMALL_BYTES:
        return LargeJson(writer.whole(by_prompt))
    return to_json(writer.whole(by_prompt)).encode()


def requests_of(body: CompletionBody | ChatBody, model: ServedModel) -> list[Request]:
    fold_aliases(body)
    if isinstance(body, ChatBody):
        return [chat_request(body, model)]
    return completion_requests(body, model)


async def _answer(router: Router, request_id: int, body: CompletionBody | ChatBody) -> Answer:
    model = router.registry.model
    requests = await translate(router, lambda: requests_of(body, model))
    replies = Replies(request_id, requests, body, model)
    return await complete(router, request_id, requests, replies, replies.stacks)


ROUTES = {
    "/v1/completions": Route(CompletionBody, _answer, http_names, generates=True),
    "/v1/chat/completions": Route(ChatBody, _answer, http_names, generates=True),
}
