"""Fields and values that other servers' clients send, through whole fleets."""

import json
import urllib.request

import pytest
from fleets import Router, answer, make_request
from peer_fields import PEERS, as_body
from tiny import random_prompt

from splitserve.v1 import inference_pb2 as pb

B = 32
TEMPLATE = (
    "{# <think> #}{{ reasoning_effort }} {{ enable_thinking }}:{{ messages[-1].content }}"
    "{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}"
)
THOUGHTFUL = "<think>one two three</think>Yes"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def mixed(tiny_model, with_plugins):
    """One mixed worker, and a template that reasons."""
    sets = [f"--set=chat_template={json.dumps(TEMPLATE)}", "--served-model-name=tiny"]
    with Router("up", tiny_model, "--mixed", 1, *sets, env=with_plugins) as fleet:
        yield fleet.ready()


def post(fleet, route, body):
    """The reply, or all events, in any API."""
    with urllib.request.urlopen(fleet.url + route, json.dumps(body).encode()) as response:
        text = response.read().decode()
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    return [json.loads(each) for each in lines or [text]]


def said(fleet, script, stream, **fields):
    """Its reasoning and its content."""
    messages = [{"role": "user", "content": f"^{script}$"}]
    reply = fleet.complete(
        messages=messages, logits_post_processor_name="recite", stream=stream, **fields
    )
    choices = [each["choices"][0] for each in (reply if stream else [reply])]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    assert all(part.get("reasoning") == part.get("reasoning_content") for part in parts)
    return tuple("".join(p.get(name) or "" for p in parts) for name in ("reasoning", "content"))


def generated(fleet, **params):
    status, reply = fleet.http("/generate", {"text": "Hello", "sampling_params": params})
    assert status == 200, reply
    return reply


@pytest.mark.parametrize(("peer", "kind"), PEERS)
def test_a_body_with_all_of_a_peers_defaults_is_served(tiny_fleet, peer, kind):
    status, reply = tiny_fleet.http(*as_body(kind, PEERS[peer, kind]))
    assert status == 200, reply


def test_a_prompt_is_truncated_on_either_side(tiny_fleet):
    def kept(prompt, count, side, **fields):
        fields |= {"truncate_prompt_tokens": count, "truncation_side": side}
        return tiny_fleet.complete(prompt=prompt, **{"max_tokens": 1} | fields)["prompt_token_ids"]

    assert kept([10, 11, 12, 13], 2, "right") == [10, 11]
    assert kept([10, 11, 12, 13], 2, "right", position_ids=[0, 2, 4, 6]) == [10, 11]
    assert kept([10, 11, 12, 13], 2, "left") == kept([10, 11, 12, 13], 2, None) == [12, 13]
    hello = tiny_fleet.client.tokenize("Hello")
    assert kept("Hello" + "x" * 1_000_000, 5, "right") == hello

    start = {"truncate_prompt_tokens": 5, "truncation_side": "right"}
    assert tiny_fleet.http("/tokenize", {"prompt": "Hello you"} | start)[1]["tokens"] == hello
    chat = tiny_fleet.complete(messages=HELLO, max_tokens=1, **start)
    assert chat["prompt_token_ids"] == tiny_fleet.client.tokenize(HELLO)[:5]
    greedy = {"temperature": 0, "max_new_tokens": 4}
    _, cut = tiny_fleet.http("/generate", {"text": "Hello you", "sampling_params": greedy | start})
    assert cut["output_ids"] == generated(tiny_fleet, **greedy)["output_ids"]
    _, embedded = tiny_fleet.http("/v1/embeddings", {"input": "Hello you"} | start)
    assert embedded["data"][0]["embedding"] == tiny_fleet.client.embed(["Hello"])[0].tolist()


def test_truncating_to_minus_one_keeps_what_leaves_room_for_the_output(tiny_fleet):
    body = {"truncate_prompt_tokens": -1, "max_tokens": 4000, "end_id": 5, "logit_bias": {5: 100}}
    prompt = random_prompt(5000, seed=0)
    assert tiny_fleet.complete(prompt=prompt, **body)["prompt_token_ids"] == prompt[-96:]
    assert tiny_fleet.complete(prompt=prompt[:9], **body)["prompt_token_ids"] == prompt[:9]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_can_be_left_out_or_left_in_the_content(mixed, stream):
    neutral = {"include_reasoning": True, "separate_reasoning": True, "stream_reasoning": True}
    assert said(mixed, THOUGHTFUL, stream, **neutral) == ("one two three", "Yes")
    assert said(mixed, THOUGHTFUL, stream, include_reasoning=False) == ("", "Yes")
    assert said(mixed, THOUGHTFUL, stream, reasoning={"exclude": True}) == ("", "Yes")
    assert said(mixed, THOUGHTFUL, stream, separate_reasoning=False) == ("", THOUGHTFUL)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"reasoning_effort": "none"}, "none False"),
        ({"reasoning": {"effort": "none"}}, "none False"),
        ({"reasoning": {"reasoning_effort": "low", "summary": "auto"}}, "low True"),
        ({"reasoning": {"enabled": True}}, " True"),
        ({"reasoning": {"enabled": True, "effort": "none"}}, "none False"),
        ({"thinking": {"type": "disabled"}}, " False"),
        ({"thinking": {"effort": "max"}, "reasoning_effort": "low"}, "max True"),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": 0}}, " 0"),
        ({"reasoning": {}, "verbosity": "low"}, " "),
    ],
)
def test_each_way_to_steer_reasoning_reaches_the_template(mixed, fields, start):
    token_ids = mixed.complete(messages=HELLO, max_tokens=1, **fields)["prompt_token_ids"]
    assert mixed.client.detokenize(token_ids) == f"{start}:Hello"
    assert mixed.http("/tokenize", {"messages": HELLO} | fields)[1]["tokens"] == token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_log_probs_can_name_tokens_by_their_ids(tiny_fleet, stream):
    def choices(**body):
        reply = tiny_fleet.complete(**body, return_tokens_as_token_ids=True, stream=stream)
        return [each["choices"][0] for each in (reply if stream else [reply])]

    parts = choices(prompt=[10, 11], logprobs=0, echo=True, max_tokens=3, ignore_eos=True)
    names = [f"token_id:{i}" for i in (10, 11, *(i for c in parts for i in c["token_ids"]))]
    assert [name for c in parts for name in c["logprobs"]["tokens"]] == names
    tops = [list(top) for c in parts for top in c["logprobs"]["top_logprobs"] if top]
    assert tops == [[name] for name in names[1:]]

    *_, last = choices(messages=HELLO, logprobs=True, top_logprobs=1, max_tokens=1)
    (entry,) = last["logprobs"]["content"]
    name = f"token_id:{last['token_ids'][0]}"
    assert entry["token"] == entry["top_logprobs"][0]["token"] == name


def test_tokens_in_and_out_as_other_servers_ask_for_them(tiny_fleet):
    body = {"prompt": "Hello", "temperature": 0, "detokenize": False}
    assert tiny_fleet.http("/v1/completions", body)[1]["choices"][0]["token_ids"]
    tokens = [*tiny_fleet.client.tokenize("Hi"), 256]
    for skips, text in ((None, "Hi<eos>"), (True, "Hi")):
        body = {"tokens": tokens, "skip_special_tokens": skips}
        assert tiny_fleet.http("/detokenize", body) == (200, {"prompt": text})


def test_a_top_p_of_0_takes_the_likeliest_token(tiny_fleet, oracle):
    expected = oracle.generate(make_request([1, 2, 3], 12))
    for extra in ({}, {"top_p_decay": 0.5, "top_p_min": 0}):
        config = pb.SamplingConfig(temperature=5, top_p=0, **extra)
        request = make_request([1, 2, 3], 12, sampling_config=config)
        assert answer(tiny_fleet.generate(request)) == answer(expected)
    reply = tiny_fleet.complete(
        prompt=[1, 2, 3], temperature=5, top_p=0, n=2, max_tokens=12, ignore_eos=True
    )
    assert [c["token_ids"] for c in reply["choices"]] == [expected.output_token_ids[:]] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("layout", ["tiny_fleet", "mixed"])
@pytest.mark.parametrize(
    "route",
    ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/generate"],
)
def test_no_tokens_at_all_only_warms_the_cache(request, route, layout, stream):
    fleet, text = request.getfixturevalue(layout), f"{stream} {route} " + "tea " * 30
    chat = {"messages": [{"role": "user", "content": text}]}
    body, later = {
        "/v1/completions": ({"prompt": text, "max_tokens": 0, "n": 2}, {"prompt": text}),
        "/v1/chat/completions": (chat | {"max_tokens": 0}, chat),
        "/v1/messages": (chat | {"max_tokens": 0}, chat),
        "/v1/responses": ({"input": text, "max_output_tokens": 0}, chat),
        "/generate": ({"text": text, "sampling_params": {"max_new_tokens": 0}}, {"prompt": text}),
    }[route]
    *_, last = events = post(fleet, route, body | {"stream": stream})
    if route == "/generate":
        assert (last["text"], last["meta_info"]["finish_reason"]["type"]) == ("", "length")
    elif route == "/v1/messages":
        end = events[-2] | events[-2]["delta"] if stream else last
        assert (end["stop_reason"], end["usage"]["output_tokens"]) == ("max_tokens", 0)
    elif route == "/v1/responses":
        end = last["response"] if stream else last
        assert (end["status"], end["usage"]["output_tokens"]) == ("incomplete", 0)
    else:
        choices = [choice for event in events for choice in event["choices"]]
        assert [c["finish_reason"] for c in choices if c["finish_reason"]] == ["length"] * body.get(
            "n", 1
        )
        parts = [c.get("delta") or c.get("message") or {"content": c["text"]} for c in choices]
        assert not any(part["content"] for part in parts)
    usage = fleet.complete(max_tokens=2, **later)["usage"]
    num_cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert num_cached >= (usage["prompt_tokens"] - 1) // B * B > 0
    fleet.wait_until_clean()


@pytest.mark.parametrize("server", ["tiny_fleet", "oracle"])
def test_over_grpc_too_no_tokens_is_not_unset(request, server):
    result = request.getfixturevalue(server).generate(make_request([1, 2, 3], 0))
    assert (result.finish_reason, result.usage.total_tokens) == (pb.LENGTH, 3)


def test_only_a_missing_max_new_tokens_means_128(tiny_fleet):
    script = "0123456789" * 20
    body = {"text": f"^{script}$", "custom_logit_processor": "recite"}
    for params, text in (({}, script[:128]), ({"max_new_tokens": None}, script)):
        assert tiny_fleet.http("/generate", body | {"sampling_params": params})[1]["text"] == text


def test_129_tools_are_served_in_every_api(mixed):
    names = [f"t{index}" for index in range(129)]
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    reply = mixed.complete(messages=HELLO, tools=tools, max_tokens=1)
    assert mixed.client.detokenize(reply["prompt_token_ids"]).split()[1:] == names
    for route, body in {
        "/v1/messages": {
            "messages": HELLO,
            "max_tokens": 1,
            "tools": [{"name": name, "input_schema": {"type": "object"}} for name in names],
        },
        "/v1/responses": {
            "input": "Hello",
            "max_output_tokens": 1,
            "tools": [{"type": "function", "name": name} for name in names],
        },
    }.items():
        assert post(mixed, route, body)[0]["usage"]["output_tokens"] == 1


def test_tokenizing_a_chat_follows_its_tool_choice(tiny_fleet):
    tools = [{"type": "function", "function": {"name": f"t{index}"}} for index in range(129)]
    body = {"messages": HELLO, "tools": tools}
    assert '"t128"' in tiny_fleet.client.detokenize(tiny_fleet.http("/tokenize", body)[1]["tokens"])
    without = tiny_fleet.http("/tokenize", body | {"tool_choice": "none"})[1]["tokens"]
    assert without == tiny_fleet.client.tokenize(HELLO)


@pytest.mark.parametrize("name", ["regex", "ebnf", "json_schema"])
@pytest.mark.parametrize("route", ["/v1/completions", "/generate"])
def test_a_refused_field_keeps_the_name_that_the_caller_gave_it(tiny_fleet, route, name):
    prompt = {"text" if route == "/generate" else "prompt": "Hello"}
    status, reply = tiny_fleet.http(route, prompt | {name: "a"})
    assert (status, reply["error"]["message"]) == (400, f"{name} is not supported here")
