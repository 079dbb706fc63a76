"""The real OpenAI, Anthropic and LangChain clients, against 1P1D."""

import json
import os
import re
import urllib.error
import urllib.request
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from fleets import Router, in_whole_blocks
from openai.types.responses import Response, ResponseStreamEvent

from splitserve.core.config.settings import DEFAULT_MODEL

os.environ["LANGSMITH_TRACING"] = "false"

KEY, ORIGIN = "s3cret", "https://app.example"
TEMPLATE = (
    "{# <think> #}{{ reasoning_effort }} {{ enable_thinking }}\n{% for m in messages %}"
    "[{{ m.role }}] {{ m.reasoning_content }}{{ m.reasoning }}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city."}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCRIPT = f"<think>\nHm, so.\n</think>\n\nLooking.\n{CALL % 'Paris'}\n{CALL % 'Rome'}"
RECITE = {"extra_body": {"logits_post_processor_name": "recite"}}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def with_clients(fleet, model, key="unused"):
    fleet.openai = fleet.openai.with_options(api_key=key)
    fleet.anthropic = anthropic.Anthropic(base_url=fleet.url, api_key=key, max_retries=0)
    fleet.model = {"model": model}
    return fleet


@pytest.fixture(scope="module")
def real(real_fleet):
    return with_clients(real_fleet, DEFAULT_MODEL)


@pytest.fixture(scope="module")
def thinker(tiny_fleet, tmp_path_factory):
    """A router with a key, CORS and a reasoning template. Its model recites what it is told to."""
    (template := tmp_path_factory.mktemp("thinker") / "template.jinja").write_text(TEMPLATE)
    flags = [f"--{w['listed_role']}={w['address']}" for w in tiny_fleet.workers()]
    flags += [f"--set=chat_template={template}", f"--set=cors_origins={ORIGIN}"]
    with Router(
        "router", *flags, "--served-model-name=tiny", env={"SPLITSERVE_API_KEY": KEY}
    ) as router:
        router.wait_for_log(r"(?s) is ready.* is ready")
        yield with_clients(router, "tiny", KEY)


def reciting(script):
    return [{"role": "user", "content": f"^{script}$"}]


def send(fleet, route, body=None, method=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    data = None if body is None else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(fleet.url + route, data, headers, method=method)
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read().decode()


def raw_events(fleet, route, kind, **body):
    """Each must be valid by the client's own types, which it does not check itself."""
    _, _, text = send(fleet, route, body | {"stream": True}, x_api_key=KEY)
    pairs = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in pairs) == text
    events = [pydantic.TypeAdapter(kind).validate_json(data) for _, data in pairs]
    assert [each.type for each in events] == [name for name, _ in pairs]
    return events


def without_repeats(events):
    names = [each.type.removeprefix("response.") for each in events]
    return [name for name, last in zip(names, [None, *names], strict=False) if name != last]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "seed": 5}])
def test_the_same_conversation_gives_the_same_tokens_in_all_three_apis(real, sampling):
    turns = [
        *QUESTION,
        {"role": "assistant", "content": "Sunny."},
        {"role": "user", "content": "Why?"},
    ]
    options, system = real.model | {"extra_body": sampling}, "Be brief."
    chat = real.openai.chat.completions.create(
        messages=[{"role": "system", "content": system}, *turns], max_tokens=12, **options
    )
    expected = (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
        chat.usage.completion_tokens,
    )

    own = {"input": turns, "instructions": system, "max_output_tokens": 12} | options
    with real.openai.responses.stream(**own) as stream:
        events = list(stream)
    assert "".join(e.delta for e in events if e.type.endswith("text.delta")) == expected[0]
    for reply in (real.openai.responses.create(**own), events[-1].response):
        assert (reply.output_text, reply.usage.input_tokens, reply.usage.output_tokens) == expected

    own = {"messages": turns, "system": [{"type": "text", "text": system}]} | real.model
    assert real.anthropic.messages.count_tokens(**own).input_tokens == expected[1]
    with real.anthropic.messages.stream(**own | options, max_tokens=12) as stream:
        streamed = stream.get_final_message()
    for reply in (real.anthropic.messages.create(**own | options, max_tokens=12), streamed):
        num_read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert (reply.content[0].text, num_read, reply.usage.output_tokens) == expected


class Answer(pydantic.BaseModel):
    is_sunny: bool


def test_both_clients_parse_a_reply_into_a_class(real):
    options = real.model | {"extra_body": {"temperature": 0}}
    ours = real.openai.responses.parse(input=QUESTION, text_format=Answer, **options)
    theirs = real.anthropic.messages.parse(
        messages=QUESTION, output_format=Answer, max_tokens=30, **options
    )
    assert isinstance(ours.output_parsed, Answer)
    assert (ours.status, ours.output_parsed) == ("completed", theirs.parsed_output)


def loop_in_chat(fleet, options):
    create, tools = (
        fleet.openai.chat.completions.create,
        [{"type": "function", "function": WEATHER | {"parameters": CITY}}],
    )
    first = create(
        messages=QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, **options
    )
    (call,) = (message := first.choices[0].message).tool_calls
    turns = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    usage = create(messages=turns, tools=tools, max_tokens=4, **options).usage
    counts = first.usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    return json.loads(call.function.arguments), *counts


def loop_in_responses(fleet, options):
    create, tools = (
        fleet.openai.responses.create,
        [{"type": "function", "parameters": CITY} | WEATHER],
    )
    first = create(
        input=QUESTION, tools=tools, tool_choice={"type": "function", "name": "weather"}, **options
    )
    (call,) = first.output
    turns = [
        *QUESTION,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"},
    ]
    usage = create(input=turns, tools=tools, max_output_tokens=4, **options).usage
    return (
        json.loads(call.arguments),
        first.usage.input_tokens,
        usage.input_tokens_details.cached_tokens,
    )


def loop_in_messages(fleet, options):
    create, tools = fleet.anthropic.messages.create, [WEATHER | {"input_schema": CITY}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = create(messages=QUESTION, tools=tools, tool_choice=choice, max_tokens=99, **options)
    (call,), result = first.content, {"type": "tool_result", "content": "Sunny"}
    assert first.stop_reason == "tool_use"
    turns = [*QUESTION, {"role": "assistant", "content": first.content}]
    turns.append({"role": "user", "content": [result | {"tool_use_id": call.id}]})
    usage = create(messages=turns, tools=tools, max_tokens=4, **options).usage
    num_read = first.usage.input_tokens + first.usage.cache_read_input_tokens
    return call.input, num_read, usage.cache_read_input_tokens


def loop_in_langchain(model):
    from langchain_core.messages import ToolMessage

    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    first = model.bind_tools(tools, tool_choice="weather").invoke(QUESTION)
    (call,) = first.tool_calls
    turns = [*QUESTION, first, ToolMessage("Sunny", tool_call_id=call["id"])]
    first_chunk, *chunks = model.bind_tools(tools).stream(turns)
    usage = sum(chunks, first_chunk).usage_metadata
    return (
        call["args"],
        first.usage_metadata["input_tokens"],
        usage["input_token_details"]["cache_read"],
    )


@pytest.mark.parametrize("loop", [loop_in_chat, loop_in_responses, loop_in_messages])
def test_a_tool_loops_second_turn_finds_the_first_cached(real, loop):
    options = real.model | {"extra_body": {"temperature": 0, "cache_salt": loop.__name__}}
    arguments, num_first_tokens, num_cached = loop(real, options)
    assert arguments["city"] in ("Paris", "Rome")
    assert num_cached >= in_whole_blocks(num_first_tokens) > 100  # the tools are in the prompt


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchains_tool_loop_finds_its_first_turn_cached(real, api):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options = real.model | {"api_key": "unused", "max_tokens": 40, "stream_usage": True}
    own = {"extra_body": {"cache_salt": api, "temperature": 0}}
    if api == "messages":
        model = ChatAnthropic(base_url=real.url, model_kwargs=own, **options)
    else:
        model = ChatOpenAI(
            base_url=f"{real.url}/v1", use_responses_api=api == "responses", **options | own
        )
    arguments, num_first_tokens, num_cached = loop_in_langchain(model)
    assert arguments["city"] in ("Paris", "Rome")
    assert num_cached >= in_whole_blocks(num_first_tokens) > 100


def test_the_documented_calls_work(real, capsys):
    page = (Path(__file__).parents[3] / "docs" / "http-api.md").read_text()
    exec(
        re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace(
            "http://127.0.0.1:8000", real.url
        ),
        {},
    )
    assert len(capsys.readouterr().out.split()) > 16


def test_a_chat_has_its_reasoning_under_both_names_and_takes_either(thinker):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY, "strict": True}}]
    own = {"messages": reciting(SCRIPT), "tools": tools} | thinker.model | RECITE
    reply = thinker.openai.chat.completions.create(**own)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == (
        "Hm, so.",
        "Hm, so.",
        "Looking.",
    )
    assert len(message.tool_calls) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == SCRIPT.index("\n\nLooking")
    deltas = [
        c.choices[0].delta.to_dict()
        for c in thinker.openai.chat.completions.create(**own, stream=True)
    ]
    for name, text in (
        ("reasoning", "Hm, so."),
        ("reasoning_content", "Hm, so."),
        ("content", "Looking."),
    ):
        assert "".join(delta.get(name) or "" for delta in deltas) == text

    def prompt(**body):
        tokens = json.loads(send(thinker, "/tokenize", body, x_api_key=KEY)[2])["tokens"]
        return json.loads(send(thinker, "/detokenize", {"tokens": tokens}, x_api_key=KEY)[2])[
            "prompt"
        ]

    for name, effort, start in (
        ("reasoning", "high", "high True"),
        ("reasoning_content", "none", "none False"),
    ):
        turn = {"role": "assistant", "content": "!", name: "ab"}
        assert prompt(messages=[turn], reasoning_effort=effort).startswith(
            f"{start}\n[assistant] abab!"
        )


def test_a_responses_events_are_typed_numbered_and_in_order(thinker):
    tools = [{"type": "function", "parameters": CITY} | WEATHER, {"type": "web_search"}]
    own = {
        "input": reciting(SCRIPT),
        "tools": tools,
        "reasoning": {"effort": "low"},
    } | thinker.model
    events = raw_events(thinker, "/v1/responses", ResponseStreamEvent, **own | RECITE["extra_body"])
    assert [each.sequence_number for each in events] == list(range(len(events)))

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    body = [*part("reasoning_text"), *part("output_text"), *call, *call]
    assert without_repeats(events) == ["created", "in_progress", *body, "completed"]
    assert [e.item for e in events if e.type.endswith("item.done")] == events[-1].response.output
    assert "Skipping the hosted tool web_search" in thinker.log

    with thinker.openai.responses.stream(**own | RECITE) as stream:
        streamed = stream.get_final_response()
    whole = Response.model_validate(thinker.openai.responses.create(**own | RECITE).to_dict())
    for reply in (whole, streamed):
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text) == ("Hm, so.", "Looking.")
        assert [json.loads(each.arguments)["city"] for each in calls] == ["Paris", "Rome"]
    again = thinker.openai.responses.create(
        **own | {"input": [*own["input"], *whole.output]},
        max_output_tokens=1,
        extra_body={"ignore_eos": True},
    )
    assert again.usage.input_tokens > whole.usage.input_tokens + len(SCRIPT) - 20
    assert (again.status, again.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_namespaces_functions_come_back_in_it(thinker):
    tools = [
        {
            "type": "namespace",
            "name": "sky",
            "description": "",
            "tools": [WEATHER | {"type": "function"}],
        }
    ]
    script = (CALL % "Rome").replace("weather", "sky.weather")
    (call,) = thinker.openai.responses.create(
        input=reciting(script), tools=tools, **thinker.model, **RECITE
    ).output
    assert (call.namespace, call.name) == ("sky", "weather")


def test_a_messages_events_are_typed_and_in_order(thinker):
    own = {
        "messages": reciting(SCRIPT),
        "tools": [WEATHER | {"input_schema": CITY}],
        "max_tokens": 999,
    }
    own |= thinker.model | {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    kind = anthropic.types.RawMessageStreamEvent
    events = raw_events(thinker, "/v1/messages", kind, **own | RECITE["extra_body"])
    block = [f"content_block_{name}" for name in ("start", "delta", "stop")]
    assert without_repeats(events) == ["message_start", *block * 4, "message_delta", "message_stop"]
    with thinker.anthropic.messages.stream(**own | RECITE) as stream:
        streamed = stream.get_final_message()
    whole = anthropic.types.Message.model_validate(
        thinker.anthropic.messages.create(**own | RECITE).to_dict()
    )
    for reply in (whole, streamed):
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == (
            "Hm, so.",
            "Looking.",
            "tool_use",
        )
        assert thought.signature == whole.content[0].signature != ""
        assert [each.input for each in calls] == [{"city": "Paris"}, {"city": "Rome"}]
    own["thinking"]["display"] = "omitted"
    assert thinker.anthropic.messages.create(**own | RECITE).content[0].text == "Looking."


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("one two", "end_turn", None)),
        ({"stop_sequences": ["tw"]}, ("one ", "stop_sequence", "tw")),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
        ({"system": "x" * 4040}, ("one tw", "model_context_window_exceeded", None)),
    ],
)
def test_each_stop_reason(thinker, options, expected):
    own = {"messages": reciting("one two"), "max_tokens": 8000} | options | thinker.model | RECITE
    if "system" in own:
        count = thinker.anthropic.messages.count_tokens(
            **{k: own[k] for k in ("messages", "system", "model")}
        )
        own["system"] += "x" * (4096 - 6 - count.input_tokens)
    reply = thinker.anthropic.messages.create(**own)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == expected


def test_a_billing_line_is_dropped_and_a_last_turn_of_the_assistants_is_continued(thinker):
    def count(*turns, **own):
        return thinker.anthropic.messages.count_tokens(
            messages=[*QUESTION, *turns], **thinker.model, **own
        ).input_tokens

    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1f;"}
    assert count(system=[billing, {"type": "text", "text": "Hi"}]) == count(system="Hi") > count()
    assert count({"role": "assistant", "content": "It is"}) == count() + 5


def test_malformed_calls_are_content_and_a_grammar_waits_for_the_reasoning(thinker):
    script, own = CALL.replace('"%s"', "oops"), thinker.model | RECITE
    tools = [{"type": "function"} | WEATHER]
    assert (
        thinker.openai.responses.create(input=reciting(script), tools=tools, **own).output_text
        == script
    )
    turns = reciting('<think>Not JSON.</think>{"is_sunny": true}')
    reply = thinker.openai.responses.parse(input=turns, text_format=Answer, tools=tools, **own)
    assert (reply.output[0].content[0].text, reply.output_parsed.is_sunny) == ("Not JSON.", True)


def test_a_failure_in_midstream_is_each_apis_own_event(thinker):
    guide = {"type": "json_schema", "schema": {"type": "nonsense"}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format is not valid"):
        thinker.anthropic.messages.create(
            messages=QUESTION,
            max_tokens=9,
            output_config={"format": guide},
            stream=True,
            **thinker.model,
        )
    broken = {"logits_post_processor_name": "broken", "ignore_eos": True}
    events = raw_events(thinker, "/v1/responses", ResponseStreamEvent, input="Hi", **broken)
    assert (events[-1].type, events[-1].response.status) == ("response.failed", "failed")
    stream = thinker.anthropic.messages.create(
        messages=QUESTION, max_tokens=9, stream=True, extra_body=broken, **thinker.model
    )
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(stream)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]},
            "input[0].content[0]",
        ),
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call", "arguments": "{}"}]}, "input[0].name"),
        ({"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]}, "tools[1].name"),
        ({"input": "x" * 5000}, "input"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"n": 2}, "n"),
    ],
)
def test_responses_refuses_by_name(thinker, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        thinker.openai.responses.create(input="Hi", extra_body=fields, **thinker.model)
    assert refusal.value.param == param


def blocks(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("fields", "status", "start"),
    [
        (
            blocks({"type": "document", "source": {"type": "base64"}}),
            400,
            "messages[0].content[0].source.type is 'base64'",
        ),
        (
            blocks({"type": "image", "source": {"type": "file"}}),
            400,
            "messages[0].content[0].source.type",
        ),
        (blocks({"type": "tool_result"}), 400, "messages[0].content[0].tool_use_id is required"),
        (blocks({"type": "text", "text": "x" * 5000}), 400, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "tools[0].type is 'bash_"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers is not supported"),
        (
            {"context_management": {"edits": [{"type": "compact"}]}},
            400,
            "context_management.edits[0]",
        ),
        (blocks(), 400, "messages[0].content is empty"),
        (
            {"tools": [{"name": "f", "input_schema": {"type": "array"}}]},
            400,
            "tools[0].input_schema",
        ),
        ({"tools": [{"name": "f", "allowed_callers": ["code"]}]}, 400, "tools[0].allowed_callers"),
        ({"max_tokens": None}, 400, "max_tokens is required"),
        ({"messages": 1}, 400, "messages is not valid"),
        ({"model": "claude"}, 404, "The model 'claude' is not served"),
    ],
)
def test_messages_refuses_by_name_in_its_own_shape(thinker, fields, status, start):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        thinker.anthropic.messages.create(
            messages=QUESTION, max_tokens=1, extra_body=fields, **thinker.model
        )
    kind = "invalid_request_error" if status == 400 else "not_found_error"
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (
        status,
        "error",
        kind,
    )
    assert body["error"]["message"].startswith(start)
    assert refusal.value.request_id


def test_an_infinity_and_a_negative_token_are_refused(thinker):
    body = {"input": "Hi", "reasoning": {"x": float("inf")}}
    assert send(thinker, "/v1/responses", body, x_api_key=KEY)[0] == 400
    body = {
        "messages": QUESTION,
        "prompt_token_ids": [-1],
        "response_format": {"type": "json_object"},
    }
    assert send(thinker, "/v1/chat/completions", body, x_api_key=KEY)[0] == 400


def test_a_wrong_key_is_refused_and_either_header_will_do(thinker):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        thinker.anthropic.with_options(api_key="wrong").messages.count_tokens(
            messages=QUESTION, **thinker.model
        )
    for bearer, other, status in ((KEY, "no", 200), ("no", KEY, 200), ("no", "no", 401)):
        assert (
            send(thinker, "/v1/models", authorization=f"Bearer {bearer}", x_api_key=other)[0]
            == status
        )


def test_only_a_listed_origin_may_read_replies_and_never_the_admins(thinker, tiny_fleet):
    allowed = "access-control-allow-origin"

    def ask(fleet, route, origin):
        asked = {
            "access_control_request_method": "POST",
            "access_control_request_headers": "x-api-key",
        }
        return send(fleet, route, method="OPTIONS", origin=origin, **asked)[1][allowed]

    assert ask(thinker, "/v1/messages", ORIGIN) == ORIGIN
    assert not ask(thinker, "/v1/messages", "https://other.example")
    assert not ask(thinker, "/admin/pause", ORIGIN)
    assert not ask(tiny_fleet, "/v1/messages", ORIGIN)
    status, headers, _ = send(thinker, "/v1/responses", {}, origin=ORIGIN)
    assert (status, headers[allowed]) == (401, ORIGIN)
