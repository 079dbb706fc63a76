"""What it costs the router to stream one call with long arguments, in each format and API."""

import json
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from report import Targets, describe_machine

from splitserve.client.options import make_request
from splitserve.core.config.settings import DEFAULT_MODEL, ToolParser
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.router.http.anthropic.message_events import MessageWriter
from splitserve.router.http.common.bodies import ChatBody
from splitserve.router.http.openai.replies import Replies
from splitserve.router.http.openai.response_events import ResponseWriter
from splitserve.router.text.sequence_text import SequenceText, TextRules
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.selection import FORMATS
from splitserve.v1.inference_pb2 import END_ID, Request, Result

NUM_CHARACTERS = 100_000
CODE = 'def area(shape):\n    return {"a": shape[0] * 2} if len(shape) < 3 else "<b>\\n</b>"\n'
CALLS = {"open_pattern": r"\s*<call>", "close": "</call>", "content": "json"}
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant",
    "fields": {"content": {}, "tool_calls": CALLS | {"transform": {"function": "{content}"}}},
}
TOOL = {"name": "save", "parameters": {"properties": {"text": {"type": "string"}}}}


def writer_for(api: str, request: Request, tokenizer: Tokenizer) -> Callable[[Result], object]:
    if api == "gRPC":
        return Result.SerializeToString
    model: Any = SimpleNamespace(name="model", tokenizer=tokenizer)
    body = ChatBody.model_construct(stream=True)
    writer = {
        "chat": lambda: Replies(1, [request], body, model),
        "responses": lambda: ResponseWriter(request, 1, {}),
        "messages": lambda: MessageWriter(request, 1, "model"),
    }[api]()
    return lambda result: writer.events(0, result)


def stream_s(tokenizer: Tokenizer, api: str, num_characters: int) -> tuple[float, int]:
    """From token ids to events, a token at a time, and the count of tokens."""
    text = (CODE * num_characters)[:num_characters]
    token_ids = tokenizer.encode(tokenizer.call_format.write([("save", {"text": text})]), False)
    results = [Result(output_token_ids=[token_id]) for token_id in token_ids]
    results.append(Result(finish_reason=END_ID, is_sequence_final=True, is_final=True))
    request = make_request([1], {"tools": [TOOL], "streaming": True})
    sequence, write = (
        SequenceText(TextRules(request, tokenizer), "0"),
        writer_for(api, request, tokenizer),
    )
    start = time.process_time()
    for result in results:
        sequence.complete(result)
        write(result)
    time_s = time.process_time() - start
    assert sum(len(result.tool_calls) for result in results) == 1
    return time_s, len(token_ids)


def main() -> None:
    print(describe_machine())
    folder, targets = find_checkpoint(DEFAULT_MODEL).folder, Targets()
    files = {"tokenizer.json": (folder / "tokenizer.json").read_bytes()}
    files["tokenizer_config.json"] = json.dumps({"response_template": RESPONSE_TEMPLATE}).encode()
    names = {id(form): name for name, form in reversed(FORMATS.items())}  # one for each format
    cases: list[tuple[ToolParser, str]] = [(name, "chat") for name in (*names.values(), "hf")]
    cases += [("hermes", api) for api in ("responses", "messages", "gRPC")]
    for name, api in cases:
        tokenizer = Tokenizer(files, None, tool_parser=name)
        short_s, _ = min(stream_s(tokenizer, api, NUM_CHARACTERS // 10) for _ in range(3))
        long_s, num_tokens = stream_s(tokenizer, api, NUM_CHARACTERS)
        targets.note(f"{name}, {api}: {NUM_CHARACTERS:,} characters", long_s, "s")
        targets.note("  for each token", 1e6 * long_s / num_tokens, "µs")
        targets.at_most("  against a tenth of them", long_s / short_s, 15, "times")


if __name__ == "__main__":
    main()
