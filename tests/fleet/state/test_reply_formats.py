"""A format that lays out whole replies, through every API of a split fleet.

The model is random. A grammar, a bias and a tool with one possible call decide what it writes.
"""

import json
from types import SimpleNamespace

import pytest
import tiny
from inner_fleet import InnerFleet
from reply_formats import FORMATS, write_tokenizer
from templates import HARMONY

from splitserve.client.options import make_request

HI = [{"role": "user", "content": "Hi<|end|>"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": "b"}}, "required": ["a"]}
ARGUMENTS = {"a": "b"}


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("harmony"))
    write_tokenizer(folder, FORMATS["openai"].tags)
    (folder / "chat_template.jinja").write_text(HARMONY)
    with InnerFleet(tmp_path_factory.mktemp("output")) as fleet:
        roles, weights = ("context", "generation"), SimpleNamespace(folder=folder)
        yield fleet.router([fleet.worker(role, weights) for role in roles]).wait_for(
            "ready", "ready"
        )


@pytest.fixture(scope="module")
def steering(router):
    """It takes the analysis channel, and writes `x` there until a penalty tires it of that."""
    tokenizer = router.router.registry.model.tokenizer
    biases = {"a": 30, "x": 100, "<|end|>": 60}
    by_id = {str(tokenizer.encode(text, False)[0]): bias for text, bias in biases.items()}
    return {"logit_bias": by_id, "frequency_penalty": 2, "temperature": 0}


def post(router, route, body):
    status, reply = router.http(route, body)
    assert status == 200, reply
    return reply


def is_thought(text):
    return set(text) == {"x"}


def test_chat_completions_and_grpc(router, steering):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    body = {"messages": HI, "max_tokens": 200, "tools": tools, "tool_choice": "required"} | steering
    reply = post(router, "/v1/chat/completions", body)
    (choice,) = reply["choices"]
    message, thought = choice["message"], choice["message"]["reasoning"]
    assert (choice["finish_reason"], message["content"]) == ("tool_calls", None)
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == ARGUMENTS
    num_tokens = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert is_thought(thought) and num_tokens == len(f"<analysis>{thought}.")

    events = post(router, "/v1/chat/completions", body | {"stream": True})
    deltas = [event["choices"][0]["delta"] for event in events if isinstance(event, dict)]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == thought
    assert not any(delta.get("content") for delta in deltas)

    biases = {int(key): bias for key, bias in steering["logit_bias"].items()}
    options = steering | {"logit_bias": biases, "max_tokens": 200, "regex": "yes"}
    result = router.generate(make_request(HI, options))
    assert is_thought(result.reasoning) and result.text == "yes"


def test_a_reply_ends_at_the_formats_tokens_though_the_config_lacks_them(router):
    model = router.router.registry.model
    ends = map(model.tokenizer.added_token_id, ("<eos>", "<|return|>", "<|call|>"))
    assert model.first_worker.model.eos_token_ids == list(ends)


def test_responses(router, steering):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    body = {"input": HI, "tools": tools, "tool_choice": "required", "max_output_tokens": 200}
    thought, call = post(router, "/v1/responses", body | steering)["output"]
    assert is_thought(thought["content"][0]["text"]) and json.loads(call["arguments"]) == ARGUMENTS


def test_messages(router, steering):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    body = {"messages": HI, "tools": tools, "tool_choice": {"type": "any"}, "max_tokens": 200}
    reply = post(router, "/v1/messages", body | steering)
    thought, call = reply["content"]
    assert is_thought(thought["thinking"])
    assert (reply["stop_reason"], call["input"]) == ("tool_use", ARGUMENTS)
