"""What only some families' formats have: their own spellings, reasoning tags and histories."""

import json

import pytest
from reply_formats import FORMATS, Model, parser_for, write_tokenizer

from splitserve.client.options import make_request
from splitserve.router.text.chat import render_messages
from splitserve.router.text.reasoning import TAGS
from splitserve.router.text.tokenizer import Tokenizer

TEXT = {"type": "string"}
PLACE = {"type": "object", "properties": {"y": TEXT, "x": {"enum": ["a"]}}, "required": ["x"]}
PROPERTIES = {
    "when": {"type": "string", "format": "date"},
    "places": {"type": "array", "items": PLACE | {"additionalProperties": False}},
    "note": {"anyOf": [TEXT, {"type": "null"}]},
    "all day": {"type": "boolean"},
}
TOOL = {"name": "f", "parameters": {"properties": PROPERTIES}, "strict": True}


def gemma(text):
    return f"<|tool_call>call:f{{{text}}}<tool_call|>".replace("'", '<|"|>')


@pytest.mark.parametrize(
    ("name", "said", "arguments"),
    [
        (
            "gemma4",
            gemma("note:'a\\n\"',places:[{x:'a',y:''}]"),
            {"note": 'a\\n"', "places": [{"x": "a", "y": ""}]},
        ),
        (
            "gemma4",
            gemma("places:[{y:'',x:'a'}],note:None"),
            {"note": None, "places": [{"x": "a", "y": ""}]},
        ),
        ("gemma4", gemma('when:"2024-02-29"'), {"when": "2024-02-29"}),
        ("gemma4", gemma("when:'soon'"), None),
        ("gemma4", gemma("places:[{x:'b'}]"), None),
        ("gemma4", gemma("places:[{y:''}]"), None),
        ("gemma4", gemma("places:[{x:'a',z:1}]"), None),
        ("llama4_pythonic", '[f(note=None, "all day"=True)]', {"note": None, "all day": True}),
        ("llama4_pythonic", "[f(note=None, note=None)]", None),
        ("llama4_pythonic", "[f(, note=None)]", None),
    ],
)
def test_a_grammar_allows_the_models_own_spelling_of_what_fits(tmp_path, name, said, arguments):
    model = Model(tmp_path, name, "special")
    model.ask(tools=[TOOL])
    assert model.allows(said) == (arguments is not None)
    assert arguments is None or model.read(said)[2] == [("f", arguments)]


@pytest.mark.parametrize(
    ("name", "said", "calls"),
    [
        ("llama4_pythonic", r"<|python_start|>[f(a='\d\x41\n')]<|python_end|>", [{"a": "\\dA\n"}]),
        ("llama4_pythonic", "[f(\n  a = [1, {'b': None}],\n), f()]", [{"a": [1, {"b": None}]}, {}]),
        ("llama4_pythonic", "[1] is a note", []),
        ("llama4_pythonic", "[f(1)]", []),
        ("llama4_pythonic", "[f(a=1 + 1)]", []),
        ("llama4_pythonic", "[f(a='it's')]", []),
        ("llama4_pythonic", "Like [f(a=1)]", []),
        ("llama4_json", '{"name": "f", "parameters": {}}' * 2, [{}, {}]),
        ("olmo3", "<function_calls>\nf(a=1)\nf(a=2)\n</function_calls>", [{"a": 1}, {"a": 2}]),
        ("gemma4", gemma("$a b:{'k':-1.5e3}"), [{"$a b": {"k": -1500.0}}]),
        ("gemma4", gemma("a:word"), []),
        ("gemma4", gemma(f"a:'{gemma('')}'").replace("call:f", "call:x", 1), []),
        ("lfm2", f"<|tool_call_start|>[x(a='{FORMATS['lfm2'].write([('f', {})])}')]", []),
        (
            "kimi_k2",
            "<|tool_call_begin|> f:0 <|tool_call_argument_begin|>{}<|tool_call_end|>",
            [{}],
        ),
        (
            "minimax_m2",
            "<invoke name=f><parameter name='a'>\nx\n</parameter></invoke>",
            [{"a": "\nx\n"}],
        ),
    ],
)
def test_a_call_is_read_as_its_language_means_it_or_stays_text(name, said, calls):
    parser = parser_for(name, {"f": ""})
    text = "".join(map(parser.add, said)) + parser.flush()
    assert (text, [json.loads(own) for _, own in parser.calls]) == ("" if calls else said, calls)


@pytest.mark.parametrize(
    ("template", "token", "name", "tags"),
    [
        ("<|channel>thought<channel|><|tool_call>", "<a>", "gemma4", "gemma4"),
        ("</think>", "<|tool_call_start|>", "lfm2", "qwen3"),
        ("<|im_middle|>", "<|tool_calls_section_begin|>", "kimi_k2", "none"),
        ("<think><tool_call><parameter=", "<|tool_call_start|>", "qwen3_coder", "nemotron_v3"),
    ],
)
def test_the_template_names_the_formats_or_else_a_token_does(tmp_path, template, token, name, tags):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, [token]), template)
    assert (tokenizer.call_format, tokenizer.reasoning_tags) == (FORMATS[name], TAGS[tags])


def test_gemmas_prompt_may_open_or_close_its_thought(tmp_path):
    model = Model(tmp_path, "gemma4", "special")
    model.ask("<|channel>thought\n", regex="a")
    assert model.allows("Hm<channel|>a") and model.read("Hm\n<channel|>a") == ("Hm", "a", [])
    model.ask("<|channel>thought\n<channel|>", regex="a")
    assert model.allows("a") and not model.allows("<|channel>thought\n<channel|>a")


@pytest.mark.parametrize("tags_are", ["added", "spelled out"])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "thought", "true"),
    [
        ("glm45", "\n<think>Hm</think>\n", "true"),
        ("minimax_m2", "<think>\nHm\n</think>\n\n\n", "true"),
        ("qwen3_coder", "<think>\nHm\n</think>\n\n", "True"),
    ],
)
def test_a_grammar_allows_a_turn_as_the_familys_template_writes_it(
    tmp_path, name, thought, true, choice, tags_are
):
    model, calls = Model(tmp_path, name, tags_are), [("f", {"all day": True})]
    model.ask(tools=[TOOL], tool_choice=choice)
    said = thought + FORMATS[name].write(calls).replace("true", true)
    assert model.allows(said) and model.read(said) == ("Hm", "", calls)


def exchange(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    answers = [{"role": "tool", "tool_call_id": name, "content": "."} for name in reversed(names)]
    return [{"role": "assistant", "tool_calls": calls, "reasoning": "Hm"}, *answers]


@pytest.mark.parametrize(
    ("each_message", "expected"),
    [
        (
            "{# <|tool_calls_section_begin|> #}{% for c in m.tool_calls %}({{ c.id }}"
            "{{ c.function.arguments }}){% endfor %}{{ m.tool_call_id }}{{ m.content }}",
            "(functions.f:0{})functions.f:0."
            "(functions.f:1{})(functions.g:2{})functions.g:2.functions.f:1.",
        ),
        (
            "{# [THINK] #}{{ m.content }}"
            "{% for c in m.tool_calls %}({{ c.function.arguments }}){% endfor %}",
            "[THINK]Hm[/THINK]({}).[THINK]Hm[/THINK]({})({})..",
        ),
        (
            "{# <|tool_list_start|> #}{{ m.thinking }}{{ m.content }}",
            "Hm<|tool_call_start|>[f()]<|tool_call_end|>."
            "Hm<|tool_call_start|>[f(), g()]<|tool_call_end|>..",
        ),
    ],
    ids=["kimi", "mistral", "lfm2"],
)
def test_earlier_calls_and_reasoning_take_the_familys_form(tmp_path, each_message, expected):
    template = (
        f"{{{{ tools[0].function.name }}}}{{% for m in messages %}}{each_message}{{% endfor %}}"
    )
    tokenizer = Tokenizer(
        write_tokenizer(tmp_path, ["<|tool_call_start|>"] * ("list" in template)), template
    )
    messages = [{"role": "user", "content": "Hi"}, *exchange("f"), *exchange("f", "g")]
    assert (
        render_messages(make_request(messages, {"tools": [TOOL]}), tokenizer).text
        == f"fHi{expected}"
    )
