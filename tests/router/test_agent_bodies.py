"""What the fields, blocks and items of the Messages and Responses APIs become."""

import json
import random

import pytest
import tiny
from templates import TEMPLATES, model_with

from splitserve.core.utils.errors import RequestError
from splitserve.router.http.anthropic.message_events import MessageWriter
from splitserve.router.http.anthropic.messages import MessagesBody, messages_request
from splitserve.router.http.common.parsing import parse_body
from splitserve.router.http.common.writing import to_json
from splitserve.router.http.openai.custom_tools import InputStream, input_of
from splitserve.router.http.openai.responses import ResponsesBody, responses_request
from splitserve.router.text.chat import render_messages
from splitserve.v1.inference_pb2 import END_ID, Request, Result

HI = {"role": "user", "content": "Hi"}
SAVE = {"name": "save", "input_schema": {"type": "object"}}
USE = {"type": "tool_use", "id": "1", "name": "save", "input": {"a": 1}}
TEA = {"type": "text", "media_type": "text/plain", "data": "Tea is at four."}
PATCH = {"type": "custom", "name": "apply_patch"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(tiny.write_tokenizer(tmp_path_factory.mktemp("bodies")), TEMPLATES["any"])


@pytest.fixture(scope="module")
def read(model):
    def read(**body):
        kind, translate = (
            (MessagesBody, messages_request)
            if "messages" in body
            else (ResponsesBody, responses_request)
        )
        return translate(parse_body(kind, json.dumps(body).encode()), model)

    return read


@pytest.fixture(scope="module")
def prompt_of(model, read):
    return lambda **body: render_messages(read(**body), model.tokenizer).text


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks)} | fields


def text(words):
    return {"type": "text", "text": words}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)} | fields


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"type": "document", "source": TEA}, "[user]Tea is at four."),
        (
            {"type": "document", "source": TEA, "title": "Plan", "context": "Old"},
            "[user]Plan\nOld\nTea is at four.",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}},
            "[user]A\nB",
        ),
        (
            {"type": "search_result", "source": "wiki", "title": "Tea", "content": [text("At 4")]},
            "[user]Tea\nwiki\nAt 4",
        ),
        (result({"type": "document", "source": TEA}), "[tool]Tea is at four."),
        (
            result({"type": "tool_reference", "tool_name": "save"}),
            "[tool]The tool save is available.",
        ),
        (result(text("Full"), text("disk"), is_error=True), "[tool]Error: Full\ndisk"),
        (result(status="failed"), "[tool]Error: "),
    ],
)
def test_a_users_blocks_become_text(prompt_of, block, expected):
    assert prompt_of(messages=[turn("user", block)]) == expected


def test_a_conversation_that_began_at_anthropic_goes_on_here(prompt_of):
    found = {"type": "web_search_result", "title": "Tea", "encrypted_content": "zzz"}
    earlier = turn(
        "assistant",
        {"type": "compaction", "content": "So far"},
        {"type": "redacted_thinking", "data": "zzz"},
        USE | {"type": "server_tool_use"},
        result(found) | {"type": "web_search_tool_result"},
        text("At four."),
    )
    assert prompt_of(messages=[HI, earlier, HI]) == (
        '[user]Hi[assistant]So far({"a": 1})[tool][{"type": "web_search_result", "title": "Tea"}]'
        "[assistant]At four.[user]Hi"
    )


def test_a_system_message_may_expire_set_the_effort_or_change_the_tools(read, prompt_of):
    note = {"role": "system", "content": "Once", "clear_at": "next_user_message"}
    assert prompt_of(messages=[HI, note]) == "[user]Hi[system]Once"
    assert "Once" not in prompt_of(messages=[HI, note, turn("assistant", text("A")), HI])

    harder = {"role": "system", "output_config": {"effort": "high"}}
    request = read(messages=[HI, harder], output_config={"effort": "low"})
    assert (request.chat_options.reasoning_effort, len(request.messages)) == ("high", 1)

    def offered(*changes):
        blocks = [{"type": f"tool_{verb}", "tool": tool} for verb, tool in changes]
        return [t.name for t in read(messages=[HI, turn("system", *blocks)], tools=[SAVE]).tools]

    save = {"type": "tool_reference", "name": "save"}
    load = {"type": "tool_definition", "definition": SAVE | {"name": "load"}}
    assert offered(("addition", load), ("addition", load)) == ["save", "load"]
    assert offered(("removal", save), ("addition", load)) == ["load"]
    assert offered(("removal", save), ("addition", save)) == ["save"]


def test_a_tool_that_comes_late_is_described_once_where_it_is_first_named(prompt_of):
    load = SAVE | {"name": "load", "description": "Loads."}
    found = turn("user", result({"type": "tool_reference", "tool_name": "load"}))
    added = turn(
        "system", {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": load}}
    )
    tools, before = [load | {"defer_loading": True}, SAVE], prompt_of(messages=[HI], tools=[SAVE])
    assert prompt_of(messages=[HI], tools=tools) == f"<load Loads.>{before}"
    for body in (
        {"messages": [HI, found, found], "tools": tools},
        {"messages": [HI, added], "tools": [SAVE]},
    ):
        prompt = prompt_of(**body)
        assert prompt.startswith(before) and prompt.count('"description": "Loads."') == 1


def test_all_that_describes_a_tool_reaches_the_model(read):
    (tool,) = read(messages=[HI], tools=[SAVE | {"input_examples": [{"a": "é"}]}]).tools
    assert tool.description == 'Example input: {"a": "é"}'
    patch = PATCH | {"description": "Edits.", "format": {"type": "grammar", "definition": "a: B"}}
    space = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [patch]}
    (tool,) = read(input="Hi", tools=[space]).tools
    assert (tool.name, tool.description) == ("files.apply_patch", "On disk.\n\nEdits.")
    assert json.loads(tool.parameters)["properties"]["input"]["description"].endswith("a: B")


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (
            [
                {
                    "type": "function_call",
                    "call_id": "1",
                    "name": "save",
                    "arguments": '{"path": "a',
                },
                {"type": "function_call_output", "call_id": "1", "output": "Invalid"},
            ],
            r'[assistant]({"unparsed_arguments": "{\"path\": \"a"})[tool]Invalid',
        ),
        (
            [
                {"type": "custom_tool_call", "call_id": "1", "name": "apply_patch", "input": "+a"},
                {"type": "custom_tool_call_output", "call_id": "1", "output": [text("Done")]},
            ],
            '[assistant]({"input": "+a"})[tool]Done',
        ),
        (
            [
                {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt"}]},
            ],
            '[assistant]({"action": {"commands": ["ls"]}})[tool]{"output": [{"stdout": "a.txt"}]}',
        ),
        ([{"type": "current_time_reminder", "current_time": "4"}], "[developer]The time is 4."),
    ],
)
def test_items_become_messages(prompt_of, items, expected):
    assert prompt_of(input=[HI, *items]) == f"[user]Hi{expected}"


def test_items_may_bring_tools_and_settings(read):
    more = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    update["text"] = {"format": {"type": "json_object"}}
    request = read(input=[more, HI, more, update], reasoning={"effort": "low"}, tool_choice=PATCH)
    assert [tool.name for tool in request.tools] == [request.tool_choice.name] == ["apply_patch"]
    assert request.chat_options.reasoning_effort == "high"
    assert request.guided_decoding_params.json_object


def test_the_options_of_a_response_take_effect(read):
    request = read(input="Hi", text={"verbosity": "low"}, prompt_cache_options={"prewarm": True})
    assert json.loads(request.chat_options.chat_template_kwargs) == {"verbosity": "low"}
    assert request.HasField("max_tokens") and request.max_tokens == 0

    def thoughts(context):
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
        request = read(input=[HI, thought, HI, thought], reasoning={"context": context})
        return [message.reasoning for message in request.messages[1::2]]

    assert (thoughts("all_turns"), thoughts("current_turn")) == (["Hm", "Hm"], ["", "Hm"])


def with_block(block):
    return {"messages": [turn("user", block)]}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [HI], "thread": {"type": "create"}}, "thread"),
        ({"messages": [HI], "compaction": {"type": "summarize"}}, "compaction"),
        ({"messages": [HI], "resumption": {"type": "enabled"}}, "resumption.type"),
        ({"messages": [HI], "thinking": {"type": "between_tools"}}, "thinking.type"),
        (
            {"messages": [HI], "output_config": {"task_budget": {"total": 9}}},
            "output_config.task_budget",
        ),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            with_block({"type": "document", "source": {"type": "base64", "data": "AA=="}}),
            "messages[0].content[0].source.type",
        ),
        (
            with_block({"type": "document", "source": TEA, "citations": {"enabled": True}}),
            "messages[0].content[0].citations",
        ),
        (
            with_block({"type": "image", "transformations": {"oversized_image": "error"}}),
            "messages[0].content[0].transformations.oversized_image",
        ),
        ({"input": "Hi", "reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"input": "Hi", "reasoning": {"experimental": {"a": 1}}}, "reasoning.experimental"),
        ({"input": "Hi", "image": {"context_compression": "enabled"}}, "image.context_compression"),
        (
            {"input": "Hi", "tools": [PATCH | {"allowed_callers": ["programmatic"]}]},
            "tools[0].allowed_callers",
        ),
        ({"input": [{"type": "configuration_update", "tools": {"add": []}}]}, "input[0].tools"),
        ({"input": [{"type": "compaction", "encrypted_content": "zzz"}]}, "input[0].type"),
    ],
)
def test_what_would_change_the_answer_and_is_not_done_is_refused_by_name(read, body, param):
    with pytest.raises(RequestError) as refusal:
        read(**body)
    assert refusal.value.param == param


def test_neutral_values_change_nothing(read):
    neutral = {"resumption": {"type": "disabled"}, "thread": None, "service_tier": "auto"}
    assert read(messages=[HI], **neutral) == read(messages=[HI])
    neutral = {"reasoning": {"mode": "standard"}, "image": {"context_compression": "auto"}}
    neutral |= {"prompt_cache_options": {"prewarm": False}, "max_tool_calls": 1}
    assert read(input="Hi", **neutral) == read(input="Hi")


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_custom_tools_input_streams_whole_characters_at_any_split(ensure_ascii):
    rng = random.Random(0)
    for _ in range(200):
        value = "".join(rng.choices('a"\\\nu}é😀', k=rng.randint(0, 30)))
        arguments, stream = json.dumps({"input": value}, ensure_ascii=ensure_ascii), InputStream()
        cuts = sorted(rng.choices(range(len(arguments)), k=20))
        pieces = (arguments[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        assert "".join(map(stream.add, pieces)) == input_of(arguments) == value


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"patch": "+a"}', "+a"), ('{"a": "1", "input": "+a"}', None), ('{"input": 1}', None)],
)
def test_other_arguments_give_their_one_string_or_else_go_whole(arguments, expected):
    assert (InputStream().add(arguments), input_of(arguments)) == ("", expected or arguments)


def test_half_a_character_stays_an_escape_and_cuts_nothing_off():
    arguments = r'{"input": "a\udc00b\ud800 and the rest"}'
    assert input_of(arguments) == r"a\udc00b\ud800 and the rest"
    assert input_of(arguments).startswith(InputStream().add(arguments))


def test_half_a_character_in_a_calls_input_reaches_the_client():
    writer, call = MessageWriter(Request(), 1, "m"), {"name": "f", "arguments": r'{"a": "\ud800"}'}
    writer.events(0, Result(tool_calls=[call], finish_reason=END_ID, is_final=True))
    assert json.loads(to_json(writer.reply()))["content"][0]["input"] == {"a": "\ud800"}
