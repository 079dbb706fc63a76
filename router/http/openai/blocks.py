"""Replies as a series of content blocks, which the Responses and Messages APIs share."""

import itertools
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from splitserve.v1.chat_pb2 import ToolCallDelta
from splitserve.v1.inference_pb2 import Request, Result

from ....core.protocol.results import ResultCollector, as_delta, join_results
from ....core.utils.errors import RequestError, as_request_error
from ...frontend.router import Router
from ..common.endpoint import Answer
from ..common.errors import fail_if_dropped
from ..common.parsing import Json
from ..common.stacks import Stacks
from ..common.writing import event
from .completions import complete

Events = Iterator[Json]


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCallDelta
    """For a tool call, its first delta."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a tool call, its arguments."""
        return "".join(self.pieces)


class BlockWriter:
    """A `Writer`. A whole reply is a stream of one result, so its text precedes its calls."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.blocks: list[Block] = []
        self.last: Result | None = None
        self.hides_reasoning = False
        self._has_begun = False
        self._indices = itertools.count()
        self._open: Block | None = None

    async def answer(self, router: Router, request_id: int) -> Answer:
        answer = await complete(router, request_id, [self.request], self, [Stacks()])
        return self._with_error_event(answer) if isinstance(answer, AsyncGenerator) else answer

    def whole(self, by_prompt: list[ResultCollector]) -> Json:
        (collector,) = by_prompt
        list(self._consume(join_results([collector.whole(0), collector.summary])))
        return self.reply()

    def events(self, position: int, result: Result) -> str:
        return "".join(map(self.write, self._consume(result)))

    def write(self, data: Json) -> str:
        return f"event: {data['type']}\n{event(data)}"

    def reply(self) -> Json:
        raise NotImplementedError

    def begin(self) -> Events:
        raise NotImplementedError

    def open(self, block: Block) -> Events:
        raise NotImplementedError

    def add(self, block: Block, text: str) -> Events:
        raise NotImplementedError

    def close(self, block: Block) -> Events:
        raise NotImplementedError

    def drop(self, block: Block, ending: str) -> Events:
        """A call cut off by `max_tokens` is never closed. `ending` stops clients repairing it."""
        yield from self.add(block, ending)

    def end(self) -> Events:
        raise NotImplementedError

    def fail(self, error: RequestError) -> Events:
        raise NotImplementedError

    def _consume(self, result: Result) -> Events:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()
        fail_if_dropped(result)
        deltas = result.tool_call_deltas[:] or list(map(as_delta, result.tool_calls))
        while deltas and not deltas[0].name:  # the open call's deltas come before any text
            yield from self._add_to_call(deltas.pop(0))
        if result.reasoning and not self.hides_reasoning:
            yield from self._add_text("reasoning", result.reasoning)
        if result.text:
            yield from self._add_text("text", result.text)
        for delta in deltas:
            yield from self._add_to_call(delta)
        if result.is_final:
            self.last = result
            yield from self._close_open()
            yield from self.end()

    def _add_text(self, kind: Literal["reasoning", "text"], text: str) -> Events:
        if self._open is None or self._open.kind != kind:
            yield from self._open_next(Block(next(self._indices), kind, ToolCallDelta()))
        yield from self._add_to_open(text)

    def _add_to_call(self, delta: ToolCallDelta) -> Events:
        if delta.name:
            yield from self._open_next(Block(next(self._indices), "call", delta))
        if delta.is_dropped:
            self._open = None
            yield from self.drop(self.blocks.pop(), delta.arguments)
            return
        yield from self._add_to_open(delta.arguments)
        if delta.is_complete:
            yield from self._close_open()

    def _open_next(self, block: Block) -> Events:
        yield from self._close_open()
        self._open = block
        self.blocks.append(block)
        yield from self.open(block)

    def _add_to_open(self, text: str) -> Events:
        assert self._open is not None
        self._open.pieces.append(text)
        yield from self.add(self._open, text)

    def _close_open(self) -> Events:
        if (block := self._open) is not None:
            self._open = None
            yield from self.close(block)

    async def _with_error_event(self, stream: AsyncGenerator[str]) -> AsyncGenerator[str]:
        async with aclosing(stream):
            try:
                async for events in stream:
                    yield events
            except Exception as error:
                if not self._has_begun:  # so a refusal can still be a status
                    raise
                if self._open is not None and self._open.kind == "call":
                    self.blocks.pop()  # only a whole call is ever in a reply
                yield "".join(map(self.write, self.fail(as_request_error(error))))
