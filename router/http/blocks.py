"""What the Responses and Messages APIs share on their way out: a reply as a run of blocks."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from splitserve.v1.chat_pb2 import ToolCall
from splitserve.v1.inference_pb2 import Request, Result

from ...core.errors import RequestError, as_request_error
from ...core.results import join_results
from ..pipeline import Router
from .completions import complete
from .endpoint import Answer
from .parsing import Json
from .writing import event

Events = Iterator[Json]


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall
    text: str = ""  # of a call, its arguments


class BlockWriter:
    """A `Writer`. A whole reply is a stream of one result, so all its text is before its calls."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.blocks: list[Block] = []
        self.last: Result | None = None
        self.hides_reasoning = False
        self._has_begun = False
        self._open: Block | None = None

    async def answer(self, router: Router, request_id: int) -> Answer:
        answer = await complete(router, request_id, [self.request], self)
        return answer if isinstance(answer, dict | bytes | str) else self._to_the_end(answer)

    def whole(self, by_prompt: list[list[Result]]) -> Json:
        list(self._take_in(join_results(by_prompt[0])))
        return self.reply()

    def events(self, position: int, result: Result) -> str:
        return "".join(map(self.write, self._take_in(result)))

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

    def end(self, last: Result) -> Events:
        raise NotImplementedError

    def fail(self, error: RequestError) -> Events:
        raise NotImplementedError

    def _take_in(self, result: Result) -> Events:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begin()
        shown = "" if self.hides_reasoning else result.reasoning
        pieces = [Block(0, "reasoning", ToolCall(), shown)] * bool(shown)
        pieces += [Block(0, "text", ToolCall(), result.text)] * bool(result.text)
        pieces += (Block(0, "call", call, call.arguments) for call in result.tool_calls)
        for piece in pieces:
            if self._open is None or self._open.kind != piece.kind:
                yield from self._close_open()
                self._open = Block(len(self.blocks), piece.kind, piece.call)
                self.blocks.append(self._open)
                yield from self.open(self._open)
            self._open.text += piece.text
            yield from self.add(self._open, piece.text)
            if piece.kind == "call":  # it comes whole
                yield from self._close_open()
        if result.is_final:
            self.last = result
            yield from self._close_open()
            yield from self.end(result)

    def _close_open(self) -> Events:
        if (block := self._open) is not None:
            self._open = None
            yield from self.close(block)

    async def _to_the_end(self, stream: AsyncGenerator[str]) -> AsyncGenerator[str]:
        async with aclosing(stream):
            try:
                async for events in stream:
                    yield events
            except Exception as error:
                if not self._has_begun:  # so a refusal can still be a status
                    raise
                yield "".join(map(self.write, self.fail(as_request_error(error))))
