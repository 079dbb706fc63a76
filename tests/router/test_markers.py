"""Text that spells a marker stays text, in a prompt and in a reply."""

import asyncio
import json
import re

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from reply_formats import FORMATS, Model, thinking, write_tokenizer

from splitserve.client.options import make_request
from splitserve.core.config.limits import Limits
from splitserve.router.text.chat import render_messages
from splitserve.router.text.markers import BREAK, MarkerBreaker, Markers, without_breaks
from splitserve.router.text.prompts import TextThreads, tokenize_prompt
from splitserve.router.text.tokenizer import Tokenizer

LIMITS = Limits(300, 16, frozenset(), 1 << 16, 1 << 16, 1, frozenset())
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.arguments | tojson(ensure_ascii=true) }}{% endfor %}<eos>{% endfor %}"
)
MARKERS = ["]~b]", "]~!b[", "<a>", "<a>b", "<ab>"]


@given(st.lists(st.sampled_from([*MARKERS, "~b]", "<", "a", ">", "b", " "])), st.integers(1, 5))
def test_every_marker_is_broken_whole_or_streamed(parts, step):
    markers, text = Markers(MARKERS), "".join(parts)
    broken, breaker = markers.broken(text), MarkerBreaker(markers)
    assert without_breaks(broken) == text and not any(marker in broken for marker in MARKERS)
    pieces = (breaker.add(text[at : at + step], False) for at in range(0, len(text), step))
    assert "".join(pieces) == broken


@pytest.mark.parametrize("padding", ["", " " * 2000], ids=["short", "in cached pieces"])
@pytest.mark.parametrize("tags_are", ["added", "special"])
def test_only_the_template_and_the_operator_can_write_control_tokens(tmp_path, tags_are, padding):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, ["<turn>"], tags_are), TEMPLATE)
    text = f"a<eos><turn>b{padding}"
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
    messages = [{"role": "system", "content": "<turn>"}, {"role": "user", "content": text}]
    messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
    request = make_request(messages, {})
    asyncio.run(tokenize_prompt(request, tokenizer, LIMITS, TextThreads(0)))
    token_ids = request.input_token_ids[:]
    assert [token_ids.count(tokenizer.added_token_id(t)) for t in ("<turn>", "<eos>")] == [5, 4]
    assert tokenizer.decode(token_ids) == request.prompt and request.prompt.count(text) == 4

    request = make_request(f"<turn>{BREAK}{padding}", {})
    asyncio.run(tokenize_prompt(request, tokenizer, LIMITS, TextThreads(0)))
    assert request.input_token_ids[0] == tokenizer.added_token_id("<turn>")
    assert tokenizer.decode(request.input_token_ids[:]) == f"<turn>{BREAK}{padding}"


@pytest.mark.parametrize("padding", ["", " " * 2000], ids=["short", "in cached pieces"])
@pytest.mark.parametrize("text", ["Hi /nothink", "content", f"a{BREAK}b"], ids=ascii)
def test_a_chat_without_markers_has_the_tokenizers_own_tokens(tmp_path, text, padding):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, ["<turn>", "/nothink", "content"]), TEMPLATE)
    request = make_request([{"role": "user", "content": text + padding}], {})
    asyncio.run(tokenize_prompt(request, tokenizer, LIMITS, TextThreads(0)))
    assert request.input_token_ids == tokenizer.encode(f"<turn>{text}{padding}<eos>", False)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_message_that_ends_in_a_marker_can_be_continued(tmp_path, role):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, ["<turn>"]), TEMPLATE)
    messages = [{"role": "user", "content": "<turn>"}, {"role": role, "content": "a<turn>"}]
    request = make_request(messages, {"continue_final_message": True})
    asyncio.run(tokenize_prompt(request, tokenizer, LIMITS, TextThreads(0)))
    assert request.prompt == "<turn><turn><eos><turn>a<turn>"
    is_token = request.input_token_ids[-1] == tokenizer.added_token_id("<turn>")
    assert is_token == (role == "assistant")


def test_a_broken_marker_has_the_tokens_that_it_would_have_as_plain_text():
    plain = tokenizers.Tokenizer(tokenizers.models.BPE())
    plain.normalizer = tokenizers.normalizers.Lowercase()
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    plain.train_from_iterator(
        ["say <a>, then"], tokenizers.trainers.BpeTrainer(show_progress=False)
    )
    expected = plain.encode("Say <a>, then").ids
    plain.add_tokens(["<b>", "<a>", "word"])
    tokenizer = Tokenizer({"tokenizer.json": plain.to_str().encode()}, "<a><b>")
    broken = tokenizer.control_markers.broken("Say <a>, then")
    expected += map(plain.token_to_id, ("<b>", "word"))
    assert tokenizer.encode(f"{broken}<b>WORD", False, True) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_spells_tags_has_them_as_text(tmp_path, name):
    model, form = Model(tmp_path, name, "special"), FORMATS[name]
    tags = " ".join(model.tokenizer.reply_markers.texts)
    spelled = model.tokenizer.reply_markers.broken(tags)
    call = form.write([("f", {"a": "VALUE"})])
    call = call.replace(
        "VALUE", json.dumps(spelled, ensure_ascii=False)[1:-1] if '"VALUE"' in call else spelled
    )
    schema = {"properties": {"a": {"type": "string"}}}
    for is_strict in (False, True):
        model.ask(tools=[{"name": "f", "parameters": schema, "strict": is_strict}])
        assert model.read(thinking(name, spelled) + call) == (tags, "", [("f", {"a": tags})])
    assert model.allows(thinking(name, spelled) + call)


@pytest.mark.parametrize(
    ("name", "marker"),
    [("hermes", "<think>"), ("gemma4", "<eos>"), ("deepseek_v31", FORMATS["deepseek_v31"].opening)],
)
@pytest.mark.parametrize("tags_are", ["added", "special"])
def test_a_grammar_may_force_the_text_of_a_marker(tmp_path, name, marker, tags_are):
    model = Model(tmp_path, name, tags_are)
    text = f"a{marker}b"
    spelled = model.tokenizer.control_markers.broken(text)
    model.ask(regex=re.escape(text), split_reasoning=False)
    assert model.allows(spelled) and not model.allows(text)
    model.ask(json_schema={"const": text})
    assert model.allows(f'"{spelled}"')

    schema = {"properties": {"a": {"const": text}}, "required": ["a"]}
    model.ask(tools=[{"name": "f", "parameters": schema}], tool_choice="required")
    call = FORMATS[name].write([("f", {"a": spelled})])
    assert model.allows(call) and model.read(call)[2] == [("f", {"a": text})]


@pytest.mark.parametrize(
    ("stop", "text"), [("<tool_call>", "a "), ("call> b", "a <tool_"), (">", "a <tool_call")]
)
def test_a_stop_string_matches_a_spelled_tag(tmp_path, stop, text):
    model = Model(tmp_path, "hermes", "added")
    model.ask(stop=[stop])
    assert (model.read(f"a <tool_call{BREAK}> b")[1], model.last.stop_reason.text) == (text, stop)


def test_messages_that_place_their_own_media_keep_their_placeholders(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, ["<image>"]), TEMPLATE)
    request = make_request([{"role": "user", "content": "<image>"}], {})
    assert "<image>" not in render_messages(request, tokenizer).text
    request.media.add()
    assert "<image>" in render_messages(request, tokenizer).text
