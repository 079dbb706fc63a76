"""Log-probs over HTTP, in each dialect."""

import json
import urllib.request

import pytest
from tiny import random_prompt

HELLO = [{"role": "user", "content": "Hello"}]


def test_every_token_has_an_entry_the_first_included(real_fleet):
    model = real_fleet.openai.models.list().data[0].id
    options = {"model": model, "max_tokens": 6, "temperature": 0}
    (choice,) = real_fleet.openai.completions.create(
        prompt="The sky is", logprobs=5, **options
    ).choices
    each = choice.logprobs
    assert "".join(each.tokens) == choice.text
    assert [len(top) for top in each.top_logprobs] == [5] * 6
    assert each.token_logprobs == [max(top.values()) for top in each.top_logprobs]
    assert each.text_offset == [len("".join(each.tokens[:i])) for i in range(6)]

    messages = [{"role": "user", "content": "Say 今天"}]
    options |= {"messages": messages, "logprobs": True, "top_logprobs": 5}
    options["response_format"] = {"type": "regex", "regex": "今天 🙃.*"}
    options["max_tokens"] = 12
    (choice,) = real_fleet.openai.chat.completions.create(**options).choices
    content = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode().startswith("今天 🙃")
    assert {len(entry.top_logprobs) for entry in content} == {5}
    chunks = real_fleet.openai.chat.completions.create(**options, stream=True)
    assert [
        e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content
    ] == content


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_covers_the_prompt_with_a_cold_cache_and_a_warm_one(tiny_fleet, max_tokens, stream):
    prompts = [random_prompt(length, seed=max_tokens + 2 * stream) for length in (1, 100)]
    prompts = [[token_id % 90 for token_id in prompt] for prompt in prompts]
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": max_tokens}

    def ask():
        reply = tiny_fleet.complete(**body, stream=stream)
        choices = [c for chunk in (reply if stream else [reply]) for c in chunk["choices"]]
        return sorted(choices, key=lambda choice: choice["index"])

    cold = ask()
    assert ask() == cold
    for prompt, choice in zip(prompts, cold, strict=True):
        each, length = choice["logprobs"], len(prompt)
        assert {len(column) for column in each.values()} == {length + max_tokens}
        assert each["token_logprobs"][0] is each["top_logprobs"][0] is None
        assert each["text_offset"] == list(range(length + max_tokens))
        assert choice["text"].startswith("".join(each["tokens"][:length]))
        assert choice["finish_reason"] == "length"
        for name, log_prob, top in list(zip(*list(each.values())[:3], strict=True))[1:]:
            assert top[name] == log_prob < 0


@pytest.mark.parametrize("options", [{"top_k": 1}, {"temperature": 0.01}])
def test_log_probs_are_strict_json_and_blind_to_sampling(tiny_fleet, options):
    body = {"prompt": "a", "logprobs": 20, "max_tokens": 1}
    data = json.dumps(body | options).encode()
    with urllib.request.urlopen(f"{tiny_fleet.url}/v1/completions", data) as response:
        reply = json.load(response, parse_constant=pytest.fail)
    assert reply["choices"][0]["logprobs"] == tiny_fleet.complete(**body)["choices"][0]["logprobs"]


def generate(fleet, **body):
    params = {"temperature": 0, "max_new_tokens": 3} | body.pop("sampling_params", {})
    status, reply = fleet.http("/generate", body | {"sampling_params": params})
    assert status == 200, reply
    return reply


@pytest.mark.parametrize(("start", "first"), [(-1, 4), (0, 0), (2, 2), (4, 4)])
def test_generate_has_both_dialects(tiny_fleet, start, first):
    prompt = [10, 11, 12, 13, 14]
    choice = tiny_fleet.complete(prompt=prompt, max_tokens=3, echo=True, logprobs=2)["choices"][0]
    ids, expected = prompt + choice["token_ids"], choice["logprobs"]
    triples = list(map(list, zip(expected["token_logprobs"], ids, expected["tokens"], strict=True)))
    reply = generate(
        tiny_fleet,
        input_ids=prompt,
        return_logprob=True,
        logprob_start_len=start,
        top_logprobs_num=2,
        token_ids_logprob=[ids[5]],
        return_text_in_logprobs=True,
        logprob_format="both",
        rid="mine",
    )
    meta = reply["meta_info"]
    assert (reply["output_ids"], meta["id"]) == (ids[5:], "mine")
    assert meta["finish_reason"] == {"type": "length", "length": 3}
    assert meta["input_token_logprobs"] == [[None, *triples[first][1:]], *triples[first + 1 : 5]]
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None] + [2] * (4 - first)
    assert meta["output_token_logprobs"] == triples[5:]
    assert [top[0] for top in meta["output_top_logprobs"]] == triples[5:]
    assert meta["output_token_ids_logprobs"][0] == [triples[5]]
    assert [each[str(i)] for each, i in zip(meta["logprobs"], ids[5:], strict=True)] == [
        {"logprob": p, "rank": 1, "decoded_token": name} for p, _, name in triples[5:]
    ]


def test_generate_gives_the_dialect_that_is_asked_for(tiny_fleet):
    vllm = generate(tiny_fleet, text="ab", sampling_params={"logprobs": 0, "prompt_logprobs": 0})
    sglang = generate(tiny_fleet, text="ab", return_logprob=True)
    keys = [{key for key in reply["meta_info"] if "logprob" in key} for reply in (vllm, sglang)]
    assert keys[0] == {"logprobs", "prompt_logprobs", "cumulative_logprob"}
    assert keys[1] == {"input_token_logprobs", "output_token_logprobs"}


def test_generate_takes_batches_and_streams_all_so_far(tiny_fleet):
    params = [{"temperature": 0, "max_new_tokens": count, "n": 2} for count in (4, 9)]
    body = {"text": ["a", "bc"], "sampling_params": params, "return_hidden_states": [False, True]}
    _, whole = tiny_fleet.http("/generate", body)
    assert [len(reply["output_ids"]) for reply in whole] == [4, 4, 9, 9]
    assert [len(entry) for entry in whole[3]["meta_info"]["hidden_states"]] == [2] + [64] * 8
    _, events = tiny_fleet.http("/generate", body | {"stream": True})
    for index, reply in enumerate(whole):
        own = [event for event in events if event["index"] == index]
        assert all(reply["text"].startswith(event["text"]) for event in own)
        assert (own[-1]["text"], own[-1]["output_ids"]) == (reply["text"], reply["output_ids"])


def test_each_event_of_generate_has_the_log_probs_so_far(tiny_fleet):
    params = {"seed": 1, "max_new_tokens": 9, "n": 2, "ignore_eos": True}
    body = {"text": "a", "sampling_params": params, "return_logprob": True}
    body |= {"logprob_format": "both", "top_logprobs_num": 2}
    _, whole = tiny_fleet.http("/generate", body)
    _, events = tiny_fleet.http("/generate", body | {"stream": True})
    assert len(events) >= 4
    for event in events:
        for name in ("output_token_logprobs", "output_top_logprobs", "logprobs"):
            expected = whole[event["index"]]["meta_info"][name][: len(event["output_ids"])]
            assert event["meta_info"][name] == expected


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "text"),
        ({"text": []}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        ({"text": ["a", "b"], "rid": ["x"]}, "rid"),
        ({"input_embeds": [[0.5]]}, "input_embeds"),
        ({"text": "a", "session_params": {"rid": "r"}}, "session_params.id"),
        ({"text": "a", "custom_logit_processor": "import os"}, "custom_logit_processor"),
        ({"text": "a", "top_logprobs_num": 2}, "top_logprobs_num"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ({"text": "a", "temperature": 0}, "temperature"),
        ({"text": "a", "sampling_params": {"regex": "a", "ebnf": "a"}}, "regex"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"text": "a", "sampling_params": {"top_p": "x"}}, "sampling_params.top_p"),
    ],
)
def test_generate_refuses_by_name(tiny_fleet, body, param):
    status, reply = tiny_fleet.http("/generate", body)
    assert (status, reply["error"]["param"]) == (400, param)
