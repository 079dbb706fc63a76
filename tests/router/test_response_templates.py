"""Replies that a tokenizer's `response_template` describes. transformers' parser is the oracle."""

import json
import random

import pytest
from reply_formats import (
    ELEMENTS,
    MARKERS,
    RESPONSE_TEMPLATES,
    THINK,
    TURN,
    Model,
    function,
    parser_for,
    template,
    write_tokenizer,
)
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from splitserve.client.options import make_request
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.router.text import tools
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.regions import scanning
from splitserve.router.text.tool_parsers.regions.parser import RegionParser
from splitserve.router.text.tool_parsers.regions.response_template import format_from
from splitserve.router.text.tool_parsers.selection import FORMATS

TYPES = {"s": "string", "n": "integer", "b": "boolean", "l": "array"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOL = {"name": "f", "parameters": SCHEMA}
OBJECT = RESPONSE_TEMPLATES["hf object"]["fields"]["tool_calls"]
SAY = {"open": ["<say>", "<tell>"], "close_pattern": r"\n?</say>|$"}


def elements(**options):
    return template(ELEMENTS | {"content_args": ELEMENTS["content_args"] | options})


def served(model_type):
    """The template that `transformers serve` has for a family."""
    return next(own for types, own in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)


TEMPLATES = RESPONSE_TEMPLATES | {
    "delimited content": template(OBJECT, content=SAY),
    "opens by itself": template(
        OBJECT,
        content=SAY,
        reasoning_content={"open_pattern": r"<think>\s*|^", "close": "</think>"},
    ),
    "unstripped": template(OBJECT, reasoning_content=THINK | {"content_args": {"strip": False}}),
    "name in a header": template(
        {"open_pattern": r"<call> ?to=(?P<name>\w+).*?<q>", "close": "</call>", "repeats": True}
        | {"content": "json", "transform": function("name", "content")}
    ),
    "other keys": template(OBJECT | {"transform": function("content.tool", "content.with")}),
    "json or text": elements(value_parser={"name": "json", "args": {"allow_non_json": True}}),
    "only json": elements(value_parser={"name": "json"}),
    **{name: served(name) for name in ("qwen3", "qwen3_5", "gemma4")},
}


def draw_reply(rng, form):
    def words():
        return "".join(rng.choices(["a", " ", "\n", "é", "<", '"', "\\", "{", "]", "12"], k=6))

    def region(kind):
        opening, closing = next(r for r in form.layout.regions if r.kind == kind).examples
        return opening + f"{words()}." + closing * bool(opening)

    def arguments():
        values = {
            "s": rng.choice([f"x{words()}", "12", "x" * 99]),
            "n": 3,
            "b": True,
            "l": [1, "a"],
        }
        return dict(rng.sample(sorted(values.items()), rng.randrange(5)))

    calls = [("f", arguments()) for _ in range(rng.randrange(3))]
    parts = region("reasoning"), region("content"), form.write(calls) if calls else ""
    return "".join(part for part in parts if rng.random() < 0.8)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_read_as_transformers_reads_it_however_it_is_cut(name):
    rng, form, num_calls = random.Random(name), format_from(TEMPLATES[name], ()), 0
    (thinks,) = form.layout.of_kind("reasoning")
    for _ in range(40):
        reply, opening = draw_reply(rng, form), thinks.examples[0]
        turn = opening if reply.startswith(opening) and rng.random() < 0.5 else ""
        reply, step = reply.removeprefix(turn), rng.choice([1, 3, 999])
        prefix = form.layout.anchor.example + turn
        theirs = parse_response(reply, TEMPLATES[name], prefix=prefix, tools=[TOOL])
        parser = RegionParser(
            form, {"f": json.dumps(SCHEMA)}, start=RegionParser.start_after(form, turn)
        )
        content = "".join(parser.add(reply[at : at + step]) for at in range(0, len(reply), step))
        assert content + parser.flush() == theirs.get("content", ""), reply
        assert parser.take() == theirs.get("reasoning_content", ""), reply
        calls = [{"name": own, "arguments": json.loads(text)} for own, text in parser.calls]
        assert calls == [call["function"] for call in theirs.get("tool_calls", ())], reply
        num_calls += len(calls)
    assert num_calls > 9


def tokenizer_with(folder, described, chat_template="{{ messages }}", *parsers):
    files = write_tokenizer(folder, MARKERS, response_template=described)
    return Tokenizer(files | {"chat_template.jinja": chat_template.encode()}, None, False, *parsers)


def test_a_grammar_starts_inside_the_contents_delimiters(tmp_path):
    model = Model(tmp_path, "hf object", "special")
    model.use(tmp_path, tokenizer_with(tmp_path, TEMPLATES["delimited content"]))
    model.ask(f"{TURN}<think>", regex="a+")
    assert model.allows("Hm</think><say>aa") and not model.allows("Hm</think>aa")
    assert model.read("Hm</think><say>aa") == ("Hm", "aa", [])
    model.ask(f"{TURN}<think></think>", tools=[TOOL | {"strict": True}])
    call = model.tokenizer.call_format.write([("f", {"n": 1})])
    assert model.allows(f"<say>So</say>{call}") and model.allows("<say>So</say>")
    assert not model.allows(call.replace("1", "true"))


def test_it_is_used_unless_a_built_in_format_reads_the_same(tmp_path):
    def chosen(described, chat_template):
        return tokenizer_with(tmp_path, described, chat_template).call_format

    assert chosen(served("qwen3"), "<think><tool_call>") is FORMATS["hermes"]
    assert chosen(served("qwen3_5"), "<think><tool_call><parameter=") is FORMATS["qwen3_coder"]
    assert chosen(served("gemma4"), "<|channel>thought<|tool_call>") is FORMATS["gemma4"]
    assert chosen(served("qwen3_5"), "<think><tool_call>").layout
    assert chosen(served("qwen3"), "<tool_call>").layout  # which alone knows of the reasoning
    assert chosen(TEMPLATES["hf object"], "{{ messages }}").layout


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        (template(OBJECT) | {"version": 2}, "its version is 2"),
        (template(OBJECT) | {"start_anchor": None}, "it has no start_anchor"),
        (template(OBJECT) | {"fields": 1}, "it is malformed"),
        (template(OBJECT, citations=THINK), "it has the field citations"),
        (template(OBJECT, content={"content": "int"}), "the content of content is int"),
        (template(OBJECT, content={"transform": "{content}"}), "content has transform"),
        (template(OBJECT, reasoning_content={}), "two of its fields have no opening"),
        (template(OBJECT | {"content": "kv-lines"}), "the content of tool_calls is kv-lines"),
        (template(OBJECT | {"open_pattern": "("}), "open_pattern of tool_calls cannot be compiled"),
        (template(OBJECT | {"open_pattern": "(?<=a)b"}), r"open_pattern of tool_calls has \(\?<="),
        (template(OBJECT, reasoning_content={"open_pattern": r"(?=[\s\S]*?a)"}), r"has \(\?="),
        (template(OBJECT | {"open_pattern": "a{3}"}), "no call can be written"),
        (template(OBJECT | {"transform": None}), "the transform of tool_calls gives no function"),
        (template(OBJECT | {"transform": function("content.a.b", "content")}), "takes content.a.b"),
        (elements(merge_duplicates=True), "tool_calls has merge_duplicates"),
        (elements(value_parser_by={"group": "a"}), "tool_calls has value_parser_by"),
        (elements(value_parser={"name": "int"}), "its value_parser is int"),
        (elements(tag_pattern=r"(?P<key>\w+)=(?P<value>\d+)"), "its tag_pattern is not"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, described, cause):
    with pytest.raises(SetupError, match=f"The parser hf cannot be used: .*{cause}"):
        tokenizer_with(tmp_path, described, "{{ messages }}", "hf")
    with pytest.raises(RequestError, match=f"tools cannot be used: .*{cause}"):
        tools.enforce_choice(
            make_request("Hi", {"tools": [TOOL]}), tokenizer_with(tmp_path, described)
        )


def test_tools_that_it_has_no_place_for_are_refused(tmp_path):
    with pytest.raises(SetupError, match=r"tokenizer_config\.json has no response_template"):
        tokenizer_with(tmp_path, None, "{{ messages }}", "hf")
    only_text = {"start_anchor": TURN, "fields": {"thinking": THINK, "content": {}}}
    for described, cause in (
        (only_text, "has no tool_calls"),
        (
            TEMPLATES["hf bare keys"],
            r"tools\[0\].name does not match the model's response_template",
        ),
    ):
        request = make_request("Hi", {"tools": [{"name": "a-b"}]})
        with pytest.raises(RequestError, match=cause):
            tools.enforce_choice(request, tokenizer_with(tmp_path, described))


def test_patterns_that_match_nothing_end_no_reply():
    empty = {"open_pattern": "(?=a)", "close_pattern": "(?=a)"}
    parser = RegionParser(format_from(template(OBJECT, reasoning_content=empty), ()), {})
    content = parser.add("bab") + parser.flush()
    assert sorted(content.replace("\n", "") + parser.take()) == ["a", "b", "b"]


@pytest.mark.parametrize("name", ["hf object", "hf elements", "openai"])
@pytest.mark.parametrize("piece", [" ", "<call>", "<|channel|>", "a <"])
def test_the_text_that_is_searched_for_each_token_is_bounded(monkeypatch, name, piece):
    lengths, search = [], scanning._search
    monkeypatch.setattr(
        scanning, "_search", lambda text, *rest: lengths.append(len(text)) or search(text, *rest)
    )
    parser = parser_for(name, {})
    for _ in range(600):
        parser.add(piece)
    parser.flush()
    assert max(lengths) <= 2 * scanning.MAX_DELIMITER_LENGTH + 1 and len(lengths) < 600 * 9
