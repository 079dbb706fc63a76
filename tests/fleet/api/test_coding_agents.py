"""Ten turns in the form that Claude Code 2.1.358 and Codex 0.177.4 send, with words of our own."""

import functools
import json
import urllib.request

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
from templates import TEMPLATES, model_with

from splitserve.router.http.anthropic.messages import MessagesBody, messages_request
from splitserve.router.http.common.parsing import parse_body
from splitserve.router.http.openai.responses import ResponsesBody, responses_request
from splitserve.router.text.chat import render_messages

NUM_TURNS = 10
RULES = "Work in small steps, and check each one. " * 30
PATCH = '-tea at 4\n+"thé" at 5'
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
CACHED = {"cache_control": {"type": "ephemeral"}}


def script(name, **arguments):
    """For `recite`, which says it in every turn."""
    call = json.dumps({"name": name, "arguments": arguments})
    return f"^So.\n<tool_call>\n{call}\n</tool_call>$"


def events_of(fleet, route, body):
    data = json.dumps(body | {"logits_post_processor_name": "recite"}).encode()
    with urllib.request.urlopen(fleet.url + route, data) as response:
        lines = response.read().decode().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def claude_code(ask):
    """Its environment is a system message after the user's, and it finds some tools late."""

    def text(words):
        return {"type": "text", "text": words}

    note = text("<system-reminder>Sign no commits.</system-reminder>")
    messages = [{"role": "user", "content": [note, text(script("Read", path="a"))]}]
    messages.append({"role": "system", "content": "The folder is /src."})
    late = {"input_schema": {"type": "object"}, "defer_loading": True}
    body = {
        "model": "tiny",
        "stream": True,
        "max_tokens": 32000,
        "tools": [
            {"name": "Read", "description": "Shows a file.", "input_schema": PATH},
            {"name": "Placeholder"} | late,
        ],
        "metadata": {"user_id": '{"device_id": "1"}'},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    for turn in range(NUM_TURNS):
        system = [text(f"x-anthropic-billing-header: cc_version={turn};"), text(RULES) | CACHED]
        call_id = ask(body | {"system": system, "messages": messages})
        use = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"path": "a"}}
        said = [text("So.") | {"citations": None}, use | {"caller": {"type": "direct"}}]
        content = "1\ttea"
        if turn == 5:
            content = [{"type": "tool_reference", "tool_name": "Later"}]
            body["tools"].insert(0, {"name": "Later"} | late)
        result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        answer = [result | {"is_error": turn == 4} | CACHED] + [text("Go on.")] * (turn == 6)
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": answer}]
        messages += [{"role": "system", "content": "A file changed."}] * (turn == 7)


def codex(ask):
    """It opens with two messages of the developer's and two of the user's."""

    def message(role, *texts):
        content = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": content}

    items = [message("developer", RULES), message("developer", "No skills.", "Write only here.")]
    items += [message("user", "<cwd>/src</cwd>"), message("user", script("patch", input=PATCH))]
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: LINE+"}
    run = {"type": "function", "name": "run", "parameters": PATH, "strict": False}
    body = {
        "model": "tiny",
        "stream": True,
        "store": False,
        "tools": [
            {"type": "custom", "name": "patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "jobs", "description": "Jobs.", "tools": [run]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"thread_id": "1"},
    }
    for turn in range(NUM_TURNS):
        items += (output := ask(body | {"input": items}))
        answer = {"type": "custom_tool_call_output", "output": "Done."}
        items.append(answer | {"call_id": output[-1]["call_id"]})
        items += [message("developer", "Read only."), message("user", "Go on.")] * (turn == 7)


def test_claude_code_continues_with_its_prompts_cached(tiny_fleet):
    shares = []

    def ask(body):
        *events, ending, _ = events_of(tiny_fleet, "/v1/messages?beta=true", body)
        assert ending["delta"]["stop_reason"] == "tool_use"
        num_cached = ending["usage"]["cache_read_input_tokens"]
        shares.append(num_cached / (num_cached + ending["usage"]["input_tokens"]))
        _, use = (each["content_block"] for each in events if "content_block" in each)
        return use["id"]

    claude_code(ask)
    assert len(shares) == NUM_TURNS and min(shares[1:]) > 0.9


def test_codex_continues_with_its_prompts_cached_and_gets_its_custom_calls(tiny_fleet):
    shares = []

    def ask(body):
        response = events_of(tiny_fleet, "/v1/responses", body)[-1]["response"]
        usage, call = response["usage"], response["output"][-1]
        shares.append(usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"])
        assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", PATCH)
        return response["output"]

    codex(ask)
    assert len(shares) == NUM_TURNS and min(shares[1:]) > 0.9


@pytest.mark.parametrize("key", ["input", "misnamed"])
def test_a_custom_calls_input_streams_as_text_in_typed_events(tiny_fleet, key):
    space = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [space]}]
    items.append({"role": "user", "content": script("files.patch", **{key: PATCH * 8})})
    events = events_of(tiny_fleet, "/v1/responses", {"input": items, "stream": True})
    validate = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    added, *deltas, done, last = (validate(e) for e in events if e.get("output_index") == 1)
    assert (added.item.type, added.item.input) == ("custom_tool_call", "")
    assert "".join(each.delta for each in deltas) == done.input == last.item.input == PATCH * 8
    assert (len(deltas) > 1) == (key == "input")
    body = {"input": items, "logits_post_processor_name": "recite"}
    whole = tiny_fleet.http("/v1/responses", body)[1]["output"][-1]
    assert (whole["namespace"], whole["name"], whole["input"]) == ("files", "patch", PATCH * 8)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_each_prompt_extends_the_previous_one_whatever_the_template(tiny_model, kind):
    model = model_with(tiny_model, TEMPLATES[kind])
    output = [{"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": PATCH}]

    def ask(prompts, body_type, translate, reply, body):
        request = translate(parse_body(body_type, json.dumps(body).encode()), model)
        prompts.append(render_messages(request, model.tokenizer).text)
        return reply

    for agent, *api in (
        (claude_code, MessagesBody, messages_request, "1"),
        (codex, ResponsesBody, responses_request, output),
    ):
        prompts = []
        agent(functools.partial(ask, prompts, *api))
        assert all(map(str.startswith, prompts[1:], prompts))
        assert RULES in prompts[-1] and "Go on." in prompts[-1]
