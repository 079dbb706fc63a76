"""A reply in OpenAI's Responses API, whole or as its typed events."""

import itertools
import time
from collections.abc import Iterable, Iterator

from splitserve.v1.inference_pb2 import END_ID, LENGTH, STOP_WORDS, Request

from ....core.utils.errors import RequestError
from ..common.errors import http_status
from ..common.parsing import Json
from .blocks import Block, BlockWriter, Events
from .custom_tools import InputStream, input_of

_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call"}
_ID_STARTS = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_DEFAULTS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
_UNSET = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")
_NULLS = ("access_programs", "error", "incomplete_details")


class ResponseWriter(BlockWriter):
    ECHOED = {"model", "text", *_DEFAULTS, *_UNSET}  # noqa: RUF012

    def __init__(
        self, request: Request, request_id: int, settings: Json, more_tools: Iterable[Json] = ()
    ) -> None:
        """`settings` has the body's `ECHOED` fields. `more_tools` come from its input items."""
        super().__init__(request)
        self._id = request_id
        self._numbers = itertools.count()
        self._head = {"id": f"resp_{request_id}", "object": "response", "store": False}
        self._head["created_at"] = int(time.time())
        self._head |= dict.fromkeys(_UNSET) | _DEFAULTS | settings
        self._head["text"] = _text_config(settings.get("text", {}))
        self._head["tools"] = list(map(_tool, self._head["tools"]))
        self._call_items = dict(_call_items([*self._head["tools"], *more_tools]))
        self._input = InputStream()  # of the open call, if that is a custom tool's

    def write(self, data: Json) -> str:
        return super().write(data | {"sequence_number": next(self._numbers)})

    def reply(self) -> Json:
        reply = self._head | dict.fromkeys(_NULLS)
        reply |= {"status": self._status, "output": list(map(self._item, self.blocks))}
        if (last := self.last) is not None:
            reply["usage"] = {
                "input_tokens": last.usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": last.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": last.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": last.usage.reasoning_tokens},
                "total_tokens": last.usage.total_tokens,
            }
            if self._status == "incomplete":  # it has no word for a timeout or an abort
                is_long = last.finish_reason == LENGTH
                reply["incomplete_details"] = {"reason": "max_output_tokens"} if is_long else {}
        return reply

    def begin(self) -> Events:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self.reply()}

    def open(self, block: Block) -> Events:
        self._input = InputStream()
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block))

    def add(self, block: Block, text: str) -> Events:
        if not self._is_custom(block):
            yield self._event(block, f"{_EVENTS[block.kind]}.delta", delta=text)
        elif piece := self._input.add(text):
            yield self._event(block, "custom_tool_call_input.delta", delta=piece)

    def drop(self, block: Block, ending: str) -> Events:
        if not self._is_custom(block):  # whose input is no JSON, for a client to repair
            yield from super().drop(block, ending)

    def close(self, block: Block) -> Events:
        item, done = self._item(block), f"{_EVENTS[block.kind]}.done"
        if self._is_custom(block):
            if rest := item["input"][self._input.num_sent :]:
                yield self._event(block, "custom_tool_call_input.delta", delta=rest)
            yield self._event(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._event(block, done, name=item["name"], arguments=block.text)
        else:
            yield self._event(block, done, text=block.text)
            yield self._event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self) -> Events:
        yield {"type": f"response.{self._status}", "response": self.reply()}

    def fail(self, error: RequestError) -> Events:
        code = "server_error" if http_status(error) >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        yield {"type": "response.failed", "response": self.reply() | failure}

    @property
    def _status(self) -> str:
        if self.last is None:
            return "in_progress"
        return "completed" if self.last.finish_reason in (END_ID, STOP_WORDS) else "incomplete"

    def _item(self, block: Block) -> Json:
        is_cut = self._status == "incomplete" and block is self.blocks[-1] and block.kind != "call"
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        item |= {"type": "function_call", "name": block.call.name, "call_id": block.call.id}
        item |= self._call_items.get(block.call.name, {})
        if self._is_custom(block):
            return item | {"input": input_of(block.text)}
        return item | {"arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        return self._call_items.get(block.call.name, {}).get("type") == "custom_tool_call"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_STARTS[block.kind]}_{self._id}_{block.index}"

    def _event(self, block: Block, name: str, /, **fields: object) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if name.startswith("output_text") else {}
        return {"type": f"response.{name}"} | place | fields


def _call_items(tools: list[Json], namespace: str = "") -> Iterator[tuple[str, Json]]:
    """For each name that the model may call, the fields that its output item has."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from _call_items(tool.get("tools", []), tool["name"])
        elif kind := _CALL_TYPES.get(tool["type"]):
            item = {"type": kind, "name": tool["name"]}
            item |= {"namespace": namespace} if namespace else {}
            yield full_name(namespace, tool["name"]), item


def full_name(namespace: str | None, name: str) -> str:
    """The tool's name as the model sees it."""
    return f"{namespace}.{name}" if namespace else name


def _text_config(given: Json) -> Json:
    form = given.get("format", {"type": "text"})
    return given | {"format": {"name": "response"} | form if "schema" in form else form}


def _tool(given: Json) -> Json:
    """The tool with the fields that a request may omit, and a reply must have."""
    required = {"function": {"parameters": None, "strict": None}, "namespace": {"description": ""}}
    return required.get(given["type"], {}) | given


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
