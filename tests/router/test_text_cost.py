"""What a router makes of a request's settings is made once, and for one tenant only."""

import asyncio
import contextvars
import json
import threading
import tracemalloc

import pytest

from splitserve.client.options import make_request
from splitserve.core.config.limits import MAX_SEQUENCES, MAX_WORD_TOKENS, MAX_WORDS, Limits
from splitserve.core.tenancy.tenants import Tenant, current_tenant
from splitserve.router.text import tools
from splitserve.router.text.chat import render_messages
from splitserve.router.text.prompts import TextThreads, add_bad_words, tokenize_prompt
from splitserve.router.text.schemas import relaxing
from splitserve.router.text.sequence_text import SequenceText, TextRules
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.v1.inference_pb2 import LENGTH, Result

A, B = map(Tenant, "ab")
LARGE_TOOL = {"name": "f", "parameters": {"properties": {"a": {"description": "x" * 200_000}}}}
CALL = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture
def tokenizer(tiny_model):
    files = {path.name: path.read_bytes() for path in tiny_model.glob("*.j*")}
    return Tokenizer(files, None, tool_parser="qwen3_coder")


def count_calls(monkeypatch, owner, name):
    """Returns a list that gets the thread of each."""
    calls, function = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(threading.current_thread())
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def as_tenant(tenant, work):
    context = contextvars.copy_context()
    context.run(current_tenant.set, tenant)
    return context.run(work)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop_words": [[i] * MAX_WORD_TOKENS for i in range(MAX_WORDS)]}, "aab"),
        ({"stop": [f"{i:a>1024}" for i in range(64)]}, "aab"),
        ({"tools": [LARGE_TOOL]}, CALL),
    ],
    ids=["stop words", "stop strings", "tools"],
)
def test_the_most_sequences_share_the_largest_settings(tokenizer, options, text):
    request, token_ids = make_request([1], options), tokenizer.encode(text, False)
    ending = {"finish_reason": LENGTH, "is_sequence_final": True} if "tools" in options else {}
    results = [Result(output_token_ids=token_ids, **ending) for _ in range(MAX_SEQUENCES)]
    tracemalloc.start()
    try:
        rules, sequences = TextRules(request, tokenizer), []
        for index, result in enumerate(results):
            sequences.append(SequenceText(rules, str(index)))
            sequences[-1].complete(result)
            assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    if "tools" in options:
        assert [json.loads(r.tool_calls[0].arguments) for r in results] == [{"a": 1}] * len(results)
    else:
        assert {result.text[:2] for result in results} == {"aa"}


def test_a_lists_bad_words_are_tokenized_once_for_each_tenant(tokenizer, monkeypatch):
    encoded, threads = count_calls(monkeypatch, tokenizer, "encode"), TextThreads(0)

    def prepare(name):
        request = make_request([1], {"bad_words": [f"{i:020}" for i in range(128)]})
        request.tenant.name, request.tenant.weight = name, 1
        asyncio.run(add_bad_words(request, tokenizer, threads))
        assert tokenizer.decode(request.bad_words[-1].token_ids[:]) == f" {127:020}"
        return len(request.bad_words), len(encoded)

    assert list(map(prepare, "aaab")) == [(256, 256)] * 3 + [(256, 512)]
    assert threading.main_thread() not in encoded


def test_a_compiled_schema_is_cached_for_only_its_own_tenant_and_salt(tokenizer, monkeypatch):
    compiled = count_calls(monkeypatch, relaxing, "LLMatcher")
    tool = {"name": "f", "parameters": {"properties": {"a": {"const": ["a private value"]}}}}

    def num_compiled(tenant, salt=""):
        request = make_request([1], {"tools": [tool], "tool_choice": "required"})
        request.cache_salt, before = salt, len(compiled)
        as_tenant(tenant, lambda: asyncio.run(tools.enforce_choice_async(request, tokenizer)))
        return len(compiled) - before

    assert (first := num_compiled(A)) > 0
    assert [num_compiled(A), num_compiled(B), num_compiled(A, "salt")] == [0, first, first]


def test_a_conversations_cached_shape_is_not_shared_with_another_tenant(tokenizer, monkeypatch):
    rendered = count_calls(monkeypatch, tokenizer, "render_chat")

    def num_rendered(tenant, num_turns):
        turns = [{"role": role, "content": "a"} for role in ("assistant", "user") * num_turns]
        request, before = make_request(turns[1:], {}), len(rendered)
        as_tenant(tenant, lambda: render_messages(request, tokenizer))
        return len(rendered) - before

    for tenant in (A, B):
        num_rendered(tenant, 2)
    assert [num_rendered(tenant, 5) for tenant in (A, A, B)] == [2, 1, 2]


LIMITS = Limits(300, 16, frozenset(), 1 << 16, 1 << 16, 1, frozenset())


def test_a_chats_earlier_turns_are_tokenized_once_for_each_tenant_and_salt(tiny_model, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny_model.glob("*.j*")}
    tokenizer = Tokenizer(files, "{% for m in messages %}<eos>{{ m.content }}{% endfor %}")
    encode, encoded = tokenizer.encode, count_calls(monkeypatch, tokenizer, "encode")

    def num_encoded(num_turns, name="a", salt="", limits=LIMITS):
        turns = [{"role": "user", "content": f"{index:2000}"} for index in range(num_turns)]
        request, before = make_request(turns, {"cache_salt": salt}), len(encoded)
        request.tenant.name, request.tenant.weight = name, 1
        asyncio.run(tokenize_prompt(request, tokenizer, limits, TextThreads(0)))
        assert request.input_token_ids == encode(request.prompt, False)
        return len(encoded) - before

    assert num_encoded(3, limits=None) == 1  # as /tokenize, which has no salt: it keeps nothing
    assert [num_encoded(3), num_encoded(4), num_encoded(4)] == [3, 1, 0]
    assert [num_encoded(4, name="b"), num_encoded(4, salt="salt")] == [4, 4]
    assert num_encoded(4, limits=None) == 1
