"""Grammars and tool calls."""

import json
import re
from typing import Literal

import pydantic
import pytest
from fleets import TRANSPORT

from splitserve.client import RequestError
from splitserve.core.config.settings import DEFAULT_MODEL


class Weather(pydantic.BaseModel, extra="forbid"):
    class Place(pydantic.BaseModel, extra="forbid"):
        city: Literal["Paris", "Oslo"]

    place: Place
    days: int = pydantic.Field(ge=1, le=7)


TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    {
        "type": "function",
        "function": {"name": "weather", "parameters": Weather.model_json_schema()},
    },
]
ASK = [{"role": "user", "content": "What is the weather in Oslo for 3 days?"}]


@pytest.mark.parametrize(
    ("options", "check"),
    [
        ({"regex": r"\d{3}-é[a-c]+x"}, lambda text: re.fullmatch(r"\d{3}-é[a-c]+x", text)),
        (
            {"ebnf": '\ufeffroot ::= "yes" | no\r\nno ::= "no"\r\n'},
            lambda text: text in ("yes", "no"),
        ),
        ({"ebnf": 'start: "(" /[0-9]/ ")"'}, lambda text: re.fullmatch(r"\(\d\)", text)),
        ({"ebnf": "\n" * 200_000 + 'root ::= "a"'}, lambda text: text == "a"),
        ({"json_schema": Weather}, Weather.model_validate_json),
        ({"json_object": True, "logit_bias": {1: 20, 92: 20}}, lambda t: json.loads(t) is not None),
        ({"regex": "a{3}", "bad_words": [[64]], "min_tokens": 9}, lambda text: text == "aaa"),
    ],
)
def test_even_a_random_model_follows_its_grammar(tiny_fleet, options, check):
    options |= {"n": 8, "temperature": 1, "seed": 0, "return_perf_metrics": True}
    for output in tiny_fleet.client.generate("a", max_tokens=1000, **options).result().outputs:
        assert (output.finish_reason, output.perf_metrics.transport) == ("stop", TRANSPORT)
        assert check(output.text), output.text


def test_streams_run_on_while_a_grammar_compiles(tiny_fleet, oracle):
    """The stream starts later and ends first, on the same worker."""
    rules = [f'r{i} ::= "{i}" r{i + 1} | "x"' for i in range(1500)]
    grammar = "\n".join(["root ::= r0", *rules, 'r1500 ::= "y"'])
    guided = oracle.client.generate([1], ebnf=grammar, max_tokens=1, return_perf_metrics=True)
    assert guided.request_id
    plain = oracle.client.generate([1], max_tokens=20, return_perf_metrics=True).result()
    metrics = guided.result().outputs[0].perf_metrics
    assert plain.outputs[0].perf_metrics.last_token_time < metrics.first_scheduled_time


@pytest.mark.parametrize("kind", ["references", "rules", "terminals"])
def test_the_deepest_grammar_that_fits_the_limit_kills_no_worker(oracle, kind):
    if kind == "references":
        chain = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5800)}
        options = {"json_schema": {"$ref": "#/$defs/0", "$defs": chain | {"5800": {}}}}
    else:
        r = "r" if kind == "rules" else "R"
        chain = "".join(f'{r}{i}:"a" {r}{i + 1}\n' for i in range(15000))
        options = {"ebnf": f'start: {r}0\n{chain}{r}15000: "b"'}
    try:
        assert oracle.client.generate([1], max_tokens=20, **options).result().finished
    except RequestError as error:  # llguidance has limits of its own
        assert "is not valid" in error.message
    assert oracle.client.generate([1], max_tokens=1).result().finished


def test_a_grammar_that_would_hold_up_every_step_fails(oracle):
    options = {"ebnf": "start: a\na: a a | a a a | /[a-z]/", "logit_bias": {256: -100}}
    with pytest.raises(RequestError, match=r"ebnf (is too ambiguous|cannot be followed)"):
        oracle.client.generate([1], max_tokens=3000, **options).result()
    oracle.wait_until_clean()


def test_half_a_character_in_an_earlier_call_stays_an_escape(tiny_fleet):
    call = {"id": "1", "function": {"name": "now", "arguments": '{"a": "\\ud83d"}'}}
    reply = tiny_fleet.complete(
        messages=[{"role": "assistant", "tool_calls": [call]}], max_tokens=1
    )
    assert call["function"]["arguments"] in tiny_fleet.client.detokenize(reply["prompt_token_ids"])


def test_openai_parses_a_structured_reply(real_fleet):
    parse = real_fleet.openai.chat.completions.parse
    reply = parse(model=DEFAULT_MODEL, messages=ASK, response_format=Weather, max_tokens=80, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_a_named_tool_call_streams_its_id_type_and_name_once(real_fleet):
    options = {"model": DEFAULT_MODEL, "messages": ASK, "tools": TOOLS, "temperature": 0}
    options["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    chunks = [
        c.choices[0] for c in real_fleet.openai.chat.completions.create(**options, stream=True)
    ]
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert {delta.index for delta in deltas} == {0}
    assert [(d.type, d.function.name) for d in deltas if d.id] == [("function", "weather")]
    arguments = "".join(delta.function.arguments for delta in deltas)
    Weather.model_validate_json(arguments)
    assert chunks[-1].finish_reason == "tool_calls"
    assert not any(chunk.delta.content for chunk in chunks)

    message = real_fleet.openai.chat.completions.create(**options).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, arguments)
    answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    options |= {"messages": [*ASK, message, answer], "tool_choice": "auto", "max_tokens": 1}
    reply = real_fleet.openai.chat.completions.create(
        **options, extra_body={"return_token_ids": True}
    )
    prompt = real_fleet.client.detokenize(reply.prompt_token_ids)
    assert '"name": "now"' in prompt
    assert f'"arguments": {arguments}}}\n</tool_call>' in prompt
    assert "<tool_response>\nSnow\n</tool_response>" in prompt


def test_required_makes_even_a_random_model_call_a_tool(tiny_fleet):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"n": 12, "temperature": 3, "seed": 0}
    outputs = tiny_fleet.client.generate(ASK, **options).result().outputs
    choices = tiny_fleet.complete(messages=ASK, **options)["choices"]
    for output, choice in zip(outputs, choices, strict=True):
        (call,) = output.tool_calls
        assert (
            call.arguments == "{}"
            if call.name == "now"
            else Weather.model_validate_json(call.arguments)
        )
        function = {"name": call.name, "arguments": call.arguments}
        assert [each["function"] for each in choice["message"]["tool_calls"]] == [function]
    assert {output.tool_calls[0].name for output in outputs} == {"now", "weather"}


def test_a_forced_tool_is_relaxed_and_a_strict_one_refused_by_name(tiny_fleet):
    class Order(pydantic.BaseModel):
        sizes: set[Literal["S", "M"]] = pydantic.Field(max_length=2)
        code: str = pydantic.Field(pattern=re.compile("^(?!-)[a-c]{2}$"))

    tool = {"name": "order", "parameters": Order.model_json_schema()}
    options = {"messages": ASK, "tool_choice": "required", "parallel_tool_calls": False}
    reply = tiny_fleet.complete(tools=[{"type": "function", "function": tool}], **options)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    Order.model_validate_json(call["function"]["arguments"])
    with pytest.raises(RequestError, match=r"strict tool order, .* keyword uniqueItems"):
        tiny_fleet.client.generate(ASK, tools=[tool | {"strict": True}]).result()


def test_the_deepest_schema_of_a_tool_kills_no_router(tiny_fleet):
    chain = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5500)}
    tool = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain}}
    options = {"tools": [tool], "tool_choice": "required", "max_tokens": 1}
    assert tiny_fleet.client.generate("a", **options).result().finished


CALL = '<tool_call>\n{"name": "now", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
UNKNOWN_CALL = '<tool_call>{"name": "other"}</tool_call>'


@pytest.mark.parametrize(
    ("said", "options", "content", "num_calls"),
    [
        ("a <tool b ", {}, "a <tool b ", 0),
        (f"Look:\n{CALL}\n{CALL}\n", {}, "Look:", 2),
        (f"{CALL}\n{CALL}", {"parallel_tool_calls": False}, "", 1),
        (CALL, {"tool_choice": "none"}, CALL, 0),
        (UNKNOWN_CALL + CALL, {}, UNKNOWN_CALL, 1),
        (CALL[:30], {}, CALL[:30], 0),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_auto_takes_calls_out_of_the_text(tiny_fleet, said, options, content, num_calls, stream):
    reply = tiny_fleet.complete(
        messages=[{"role": "user", "content": f"^{said}$"}],
        tools=TOOLS[:1],
        logits_post_processor_name="recite",
        stream=stream,
        **options,
    )
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    assert "".join(part["content"] or "" for part in parts) == content
    calls = [call for part in parts for call in part.get("tool_calls", ())]
    assert [call["function"]["arguments"] for call in calls] == [
        '{"a": "</tool_call>"}'
    ] * num_calls
    assert len({call["id"] for call in calls}) == num_calls
    assert choices[-1]["finish_reason"] == ("tool_calls" if num_calls else "stop")
