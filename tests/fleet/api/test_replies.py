"""Replies as typed clients need them, and calls as they stream, in all three APIs and over gRPC."""

import functools
import json
import re
import urllib.error
import urllib.request

import anthropic
import openai
import pydantic
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from splitserve.router.http.anthropic.message_events import MessageWriter
from splitserve.router.http.openai.response_events import ResponseWriter
from splitserve.v1.inference_pb2 import END_ID, Request, Result

ARGUMENTS = {"path": "a.txt", "text": " ".join("ab" for _ in range(40))}
CALL = f'<tool_call>\n{{"name": "save", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>'
DAMAGED = CALL.replace('ab"', 'ab "ab"')
CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
EXTENSIONS = {"stop_reason", "rank", "ranks", "store", "status", "max_model_len", "parent", "name"}
# Nullable, and required by the published schemas, which the Python classes cannot say.
REQUIRED_NULLS = {
    "chat_completion.Choice": {"logprobs"},
    "chat_completion_chunk.Choice": {"finish_reason"},
    "chat_completion_message.ChatCompletionMessage": {"content", "refusal"},
    "completion_choice.CompletionChoice": {"logprobs"},
    "response.Response": {"temperature", "top_p"},
    "usage.Usage": set(anthropic.types.Usage.model_fields) - {"speed"},
    "message_delta_usage.MessageDeltaUsage": set(anthropic.types.MessageDeltaUsage.model_fields),
    "raw_message_delta_event.Delta": {"container", "stop_details", "stop_reason", "stop_sequence"},
}
# Optional there, but never null.
NEVER_NULL = {"response.Response": {"usage", "text"}, "response.IncompleteDetails": {"reason"}}

adapter_of = functools.cache(pydantic.TypeAdapter)


def checked(kind, data):
    check_fields(reply := adapter_of(kind).validate_json(json.dumps(data), strict=True))
    return reply


def check_fields(value):
    if isinstance(value, list):
        list(map(check_fields, value))
    if not isinstance(value, pydantic.BaseModel):
        return
    kind = type(value)
    name, fields = f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}", kind.model_fields
    # Both packages list a class's required fields first, nullable or not.
    last = max((i for i, field in enumerate(fields.values()) if field.is_required()), default=0)
    assert {*list(fields)[:last], *REQUIRED_NULLS.get(name, ())} <= value.model_fields_set, name
    assert set(value.model_extra or ()) <= EXTENSIONS, name
    for key in fields.keys() & value.model_fields_set:
        assert getattr(value, key) is not None or key not in NEVER_NULL.get(name, ()), name
        check_fields(getattr(value, key))


def post(fleet, route, **body):
    """The reply, or its events."""
    request = urllib.request.Request(fleet.url + route, json.dumps(body).encode())
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    events = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]
    return events if body.get("stream") else json.loads(text)


def body_for(route, said, limit=999):
    turns, save = [{"role": "user", "content": f"^{said}$"}], {"name": "save"}
    function, flat = {"type": "function", "function": save}, save | {"type": "function"}
    return {"model": "tiny", "logits_post_processor_name": "recite"} | {
        CHAT: {"messages": turns, "max_tokens": limit, "tools": [function]},
        MESSAGES: {"messages": turns, "max_tokens": limit, "tools": [save | {"input_schema": {}}]},
        RESPONSES: {"input": turns, "max_output_tokens": limit, "tools": [flat]},
    }[route]


def ask(fleet, route, said, limit=999, **options):
    """The whole reply, the stream's events, and the error that ended those."""
    body, (whole_type, event_type) = body_for(route, said, limit) | options, TYPES[route]
    *events, last = post(fleet, route, stream=True, **body)
    error = last.get("error") or last.get("response", {}).get("error")
    events += [] if "error" in last else [last]
    whole = checked(whole_type, post(fleet, route, **body))
    return whole, [checked(event_type, event) for event in events], error


def calls_and_text(reply):
    if isinstance(reply, ChatCompletion):
        message = reply.choices[0].message
        return [call.function.arguments for call in message.tool_calls or ()], message.content
    if isinstance(reply, Response):
        return [i.arguments for i in reply.output if i.type == "function_call"], reply.output_text
    calls = [json.dumps(block.input) for block in reply.content if block.type == "tool_use"]
    return calls, "".join(block.text for block in reply.content if block.type == "text")


def pieces_and_text(events):
    pieces, text = [], ""
    for event in events:
        if isinstance(event, ChatCompletionChunk):
            for choice in event.choices:
                pieces += [call.function.arguments for call in choice.delta.tool_calls or ()]
                text += choice.delta.content or ""
        elif event.type == "content_block_delta":
            pieces += [event.delta.partial_json] if event.delta.type == "input_json_delta" else []
            text += getattr(event.delta, "text", "")
        elif event.type.endswith(".delta"):
            pieces += [event.delta] * ("arguments" in event.type)
            text += event.delta * ("output_text" in event.type)
    return pieces, text


def num_closed(events):
    """Blocks. Agents run a call as soon as its own is."""
    kinds = ("content_block_stop", "response.output_item.done")
    return sum(getattr(event, "type", "") in kinds for event in events)


@pytest.mark.parametrize("route", ROUTES)
def test_a_calls_arguments_stream_and_join_to_the_whole_replys(tiny_fleet, route):
    whole, events, error = ask(tiny_fleet, route, f"Saving.\n{CALL}")
    pieces, text = pieces_and_text(events)
    assert (
        calls_and_text(whole) == (["".join(pieces)], text) == ([json.dumps(ARGUMENTS)], "Saving.")
    )
    assert len(pieces) > 10 and error is None


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_that_max_tokens_cuts_stays_unfinished(tiny_fleet, route):
    said = CALL.removesuffix("</tool_call>")
    whole, events, error = ask(tiny_fleet, route, CALL, limit=len(said))
    pieces, text = pieces_and_text(events)
    assert calls_and_text(whole) == ([], text) == ([], said)
    assert (num_closed(events), error) == (route != CHAT, None)  # only the text
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(pieces))
    if route == RESPONSES:
        assert calls_and_text(events[-1].response) == ([], said)
    assert re.search("length|max_(output_)?tokens", repr(events[-2:]))


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_that_turns_out_malformed_fails_its_stream_unless_it_is_short(tiny_fleet, route):
    whole, events, error = ask(tiny_fleet, route, DAMAGED)
    assert calls_and_text(whole) == ([], DAMAGED)
    assert "tool call turned out malformed" in error["message"]
    assert not num_closed(events)
    if route == RESPONSES:
        assert (events[-1].response.status, events[-1].response.output) == ("failed", [])
    short = DAMAGED.replace("ab ab ", "")
    whole, events, error = ask(tiny_fleet, route, short)
    assert calls_and_text(whole) == pieces_and_text(events) == ([], short)
    assert error is None


def test_the_real_clients_put_a_streamed_call_together_and_raise_at_a_malformed_one(tiny_fleet):
    claude = anthropic.Anthropic(base_url=tiny_fleet.url, api_key="unused", max_retries=0)

    def finish(route, create, said, method):
        body = body_for(route, said)
        extra = {"logits_post_processor_name": body.pop("logits_post_processor_name")}
        with create.stream(**body, extra_body=extra) as stream:
            return getattr(stream, method)()

    for route, create, method, failure in (
        (CHAT, tiny_fleet.openai.chat.completions, "get_final_completion", openai.APIError),
        (RESPONSES, tiny_fleet.openai.responses, "get_final_response", RuntimeError),
        (MESSAGES, claude.messages, "get_final_message", anthropic.APIStatusError),
    ):
        assert calls_and_text(finish(route, create, CALL, method))[0] == [json.dumps(ARGUMENTS)]
        with pytest.raises(failure):
            finish(route, create, DAMAGED, method)


def test_over_grpc_pieces_come_beside_whole_calls(tiny_fleet):
    options = {"tools": [{"name": "save"}], "logits_post_processor_name": "recite"}
    result, pieces = tiny_fleet.client.generate(f"^{DAMAGED}{CALL}$", **options), []
    for step in result:
        pieces += step.outputs[0].tool_calls_diff
    (call,), start = result.outputs[0].tool_calls, [p.is_dropped for p in pieces].index(True) + 1
    assert (result.outputs[0].text, json.loads(call.arguments)) == (DAMAGED, ARGUMENTS)
    assert (pieces[start].id, pieces[start].name, pieces[-1].is_complete) == (call.id, "save", True)
    assert "".join(piece.arguments for piece in pieces[start:]) == call.arguments


def test_reasoning_fits_its_types():
    result = Result(reasoning="Hm.", text="Yes.", finish_reason=END_ID, is_final=True)
    for route, writer in (
        (RESPONSES, ResponseWriter(Request(), 1, {"model": "tiny"})),
        (MESSAGES, MessageWriter(Request(), 1, "tiny")),
    ):
        for data in re.findall("data: (.*)", writer.events(0, result)):
            checked(TYPES[route][1], json.loads(data))
        assert "Hm." in repr(checked(TYPES[route][0], writer.reply()))


def test_every_other_kind_of_reply_fits_its_type(tiny_fleet):
    usage = {"stream_options": {"include_usage": True}}
    ask(tiny_fleet, CHAT, "Hi", n=2, logprobs=True, top_logprobs=2, **usage)
    ask(tiny_fleet, MESSAGES, "Hi there", stop_sequences=["th"])
    whole, events, _ = ask(tiny_fleet, RESPONSES, "Hi")
    assert (whole.text.format.type, whole.tools[0].strict) == ("text", None)
    assert "usage" not in events[0].response.model_fields_set
    namespace = {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]}
    form = {"format": {"type": "json_schema", "schema": {"const": 1}}}
    ask(tiny_fleet, RESPONSES, "1", text=form, tools=[namespace], reasoning={"effort": "low"})
    ask(tiny_fleet, RESPONSES, CALL, tools=[{"type": "custom", "name": "save"}])
    late = {"allotted_time_ms": 1, "ignore_eos": True}
    assert checked(Response, post(tiny_fleet, RESPONSES, input="Hi", **late)).status == "incomplete"

    completion = {"prompt": "Hi", "max_tokens": 3, "logprobs": 1, "ignore_eos": True}
    checked(Completion, post(tiny_fleet, "/v1/completions", **completion))
    for chunk in post(tiny_fleet, "/v1/completions", stream=True, **completion, **usage):
        for choice in chunk["choices"]:  # null until the end, as OpenAI's are, despite their type
            choice["finish_reason"] = choice["finish_reason"] or "length"
        checked(Completion, chunk)
    checked(CreateEmbeddingResponse, post(tiny_fleet, "/v1/embeddings", input=["a", "b"]))
    checked(list[Model], tiny_fleet.http("/v1/models")[1]["data"])
    turns = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    counted = post(tiny_fleet, f"{MESSAGES}/count_tokens", **turns)
    checked(anthropic.types.MessageTokensCount, counted)
    checked(anthropic.types.ErrorResponse, post(tiny_fleet, MESSAGES, **turns))
    checked(openai.types.ErrorObject, post(tiny_fleet, CHAT, temperature=-1, **turns)["error"])
