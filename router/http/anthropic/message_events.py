"""A reply in Anthropic's Messages API, whole or as its events."""

import hashlib
import json

import msgspec

from splitserve.v1.inference_pb2 import END_ID, LENGTH, STOP_WORDS, Request, Result

from ....core.utils.errors import RequestError
from ..common.errors import anthropic_error
from ..common.parsing import Json
from ..openai.blocks import Block, BlockWriter, Events

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# A model may write a lone surrogate, which `to_json` refuses.
_ascii_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

# Fields that a reply must have, and that do not apply here.
_NO_USAGE = dict.fromkeys(("output_tokens_details", "server_tool_use"))
_NO_BILLING = dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))


class MessageWriter(BlockWriter):
    def __init__(self, request: Request, request_id: int, model: str) -> None:
        """Call this before the request is prepared, which may lower its `max_tokens`."""
        super().__init__(request)
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant"}
        self._head |= {"model": model, "diagnostics": None}
        self._num_asked = request.max_tokens

    def reply(self) -> Json:
        content, usage = list(map(_content, self.blocks)), self._usage() | _NO_BILLING
        return self._head | {"content": content, "usage": usage} | self._ending()

    def begin(self) -> Events:
        yield {"type": "message_start", "message": self.reply()}

    def open(self, block: Block) -> Events:
        yield _event(block, "start", content_block=_content(block))

    def add(self, block: Block, text: str) -> Events:
        kind, key = _DELTAS[block.kind]
        yield _event(block, "delta", delta={"type": kind, key: text})

    def close(self, block: Block) -> Events:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _content(block)["signature"]}
            yield _event(block, "delta", delta=delta)
        yield _event(block, "stop")

    def drop(self, block: Block, ending: str) -> Events:
        """Sends nothing, like Anthropic. Its clients drop an open string, which `ending` closes."""
        yield from ()

    def end(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: RequestError) -> Events:
        yield anthropic_error(error)

    def _usage(self) -> Json:
        """In this API, input tokens exclude cached ones, whose count is known only at the end."""
        last = self.last or Result()
        return {
            "input_tokens": len(self.request.input_token_ids) - last.cached_tokens,
            "cache_read_input_tokens": last.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": last.usage.completion_tokens,
        } | _NO_USAGE

    def _ending(self) -> Json:
        last = self.last
        reason, matched = last and self._stop_reason(last), last and last.stop_reason.text
        return {
            "stop_reason": reason,
            "stop_sequence": matched if reason == "stop_sequence" else None,
            "stop_details": None,
            "container": None,
        }

    def _stop_reason(self, last: Result) -> str:
        if last.finish_reason == LENGTH:
            was_lowered = self.request.max_tokens < self._num_asked
            return "model_context_window_exceeded" if was_lowered else "max_tokens"
        if last.finish_reason not in (END_ID, STOP_WORDS):
            return "pause_turn"  # a timeout or an abort, which the client can go on from
        if any(block.kind == "call" for block in self.blocks):
            return "tool_use"
        return "stop_sequence" if last.stop_reason.text else "end_turn"


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text, "citations": None}
    if block.kind == "reasoning":  # some clients drop one that is unsigned. None is ever checked.
        signature = block.text and hashlib.sha256(block.text.encode()).hexdigest()
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    call = block.call
    return {
        "type": "tool_use",
        "id": call.id,
        "name": call.name,
        "caller": {"type": "direct"},
        "input": msgspec.Raw(_ascii_json(json.loads(block.text or "{}"))),
    }


def _event(block: Block, name: str, **fields: object) -> Json:
    return {"type": f"content_block_{name}", "index": block.index} | fields
