"""Each format of tool calls, and reasoning: written, found, parsed and enforced."""

import contextlib
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reply_formats import FORMATS, Model, as_content, parser_for, saying, thinking
from templates import TEMPLATES

from splitserve.client.options import make_request
from splitserve.core.utils.errors import RequestError
from splitserve.router.text import tools
from splitserve.router.text.chat import render_messages
from splitserve.router.text.reasoning import TAGS, Reasoning
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.parser import CallParser
from splitserve.router.text.tool_parsers.selection import format_of
from splitserve.v1.inference_pb2 import LENGTH

TYPES = {"s": "string", "n": "integer", "b": "boolean", "o": "object"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}, "required": ["s"]}
SCHEMAS = {"f": json.dumps(SCHEMA), "g.h": ""}
ARGUMENTS = {"s": "12", "n": 3, "b": True}
JSON = json.dumps(ARGUMENTS)
BEGIN, END = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)
# One call, as each family's published chat template writes it.
PUBLISHED = {
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>',
    "llama3_json": f'{{"name": "f", "parameters": {JSON}}}',
    "mistral": f'[TOOL_CALLS][{{"name": "f", "arguments": {JSON}, "id": "a1b2c3d4e"}}]',
    "mistral_args": f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n3\n"
    "</parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
    "glm45": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>12</arg_value>\n<arg_key>n</arg_key>\n"
    "<arg_value>3</arg_value>\n<arg_key>b</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
    "glm47": "<tool_call>f<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>n</arg_key>"
    "<arg_value>3</arg_value><arg_key>b</arg_key><arg_value>true</arg_value></tool_call>",
    "deepseek_v3": f"{BEGIN}function<｜tool▁sep｜>f\n```json\n{JSON}\n```{END}",
    "deepseek_v31": f"{BEGIN}f<｜tool▁sep｜>{JSON}{END}",
    "llama4_json": f'<|python_start|><|python_end|>{{"name": "f", "parameters": {JSON}}}',
    "granite": f'<|tool_call|>[{{"name": "f", "arguments": {JSON}}}]',
    "nemotron_json": f'<TOOLCALL>[{{"name": "f", "arguments": {JSON}}}]</TOOLCALL>',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">12</parameter>\n'
    '<parameter name="n">3</parameter>\n<parameter name="b">true</parameter>\n</invoke>\n'
    "</minimax:tool_call>",
    "llama4_pythonic": '[f(s="12", n=3, b=True)]',
    "lfm2": "<|tool_call_start|>[f(s='12', n=3, b=True)]<|tool_call_end|>",
    "olmo3": '<function_calls>f(s="12", n=3, b=true)</function_calls>',
    "gemma4": '<|tool_call>call:f{b:true,n:3,s:<|"|>12<|"|>}<tool_call|>',
    "openai": f"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>"
    f"{JSON}<|call|>",
}
OTHER_SIGNS = {
    "llama3_json": "<|start_header_id|>ipython",
    "llama4_json": "<|header_start|>",
    "llama4_pythonic": "<|header_start|>",
    "granite": "<|start_of_role|>",
    "olmo3": "<functions>",
}
WRITTEN = {name: form.write([("f", ARGUMENTS)]) for name, form in FORMATS.items()} | PUBLISHED
each_format = pytest.mark.parametrize("name", FORMATS)
cuts = st.lists(st.integers(1, 25), min_size=1, max_size=8)


def in_pieces(text, sizes):
    start = 0
    while start < len(text):
        for size in sizes:
            yield text[start : start + size]
            start += size


def parse(name, text, sizes=None):
    parser = parser_for(name, SCHEMAS)
    passed = "".join(map(parser.add, in_pieces(text, sizes or [len(text) + 1])))
    return passed + parser.flush(), [(call, json.loads(own)) for call, own in parser.calls]


def fragments(name):
    """Text that is thick with the format's own parts."""
    form = FORMATS[name]
    parts = [*form.tags, form.head, form.tail, WRITTEN[name], '"', "\\", "{", "}", "[", "]"]
    parts += ["<parameter=s>", "</parameter>", " ", "\n", "a", "é", WRITTEN[name][:9]]
    return st.lists(st.sampled_from(parts), max_size=12).map("".join)


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith("hf")])
def test_a_published_call_is_read_and_its_template_names_the_format(name):
    assert parse(name, PUBLISHED[name]) == ("", [("f", ARGUMENTS)])
    assert format_of(OTHER_SIGNS.get(name, "") + PUBLISHED[name]) is FORMATS[name]


@each_format
@given(data=st.data(), sizes=cuts)
def test_written_calls_come_back_however_the_text_is_cut(name, data, sizes):
    form, strings = FORMATS[name], fragments(name)
    if hasattr(form, "value_end"):  # it has no way to escape its own tags
        strings = strings.map(
            lambda text: re.sub("<(?=/?(parameter|function|arg|invoke))", "< ", text)
        )
        strings = strings.map(lambda text: as_content(name, text))
    inner = st.fixed_dictionaries({"k": strings})
    arguments = st.fixed_dictionaries({"s": strings}, optional={"n": st.integers(), "o": inner})
    one = st.tuples(st.just("f"), arguments) | st.just(("g.h", {}))
    calls = data.draw(st.lists(one, min_size=1, max_size=3 if form.allows_many else 1))
    before = data.draw(st.text(" a<\n" if form.opening else " \n"))
    assert parse(name, f"{before}{form.write(calls)}\n", sizes) == (
        as_content(name, before.rstrip()),
        calls,
    )


@each_format
@given(data=st.data(), sizes=cuts)
def test_any_text_gives_the_same_streamed_as_whole_and_what_is_no_call_stays(name, data, sizes):
    text, at = data.draw(fragments(name)), data.draw(st.integers(0, 150))
    for each in (text, WRITTEN[name][:at] + text + WRITTEN[name][at + 1 :]):
        passed, calls = whole = parse(name, each)
        assert parse(name, each, sizes) == parse(name, each, [1]) == whole
        if not (name == "openai" and re.search(r"<\|(start|channel|end|return)\|>|^$", each)):
            assert calls or "think>" in each or passed == as_content(name, each)


@each_format
def test_malformed_output_is_content(name):
    good = WRITTEN[name]
    unknown = re.sub(r"\bf\b", "x", good)
    deep = FORMATS[name].write([("f", {"o": "DEEP"})])
    deep = re.sub('(<[|"q]+>|")?DEEP(<[|"q]+>|")?', '{"a": ' + "[" * 9999 + "]" * 9999 + "}", deep)
    wrong = ("[1]", '{"s": }', '{"n": NaN}', '{"n": 1e999}')
    bad = [good.replace(JSON, arguments) for arguments in wrong if JSON in good]
    for text in (good[: good.index("12") + 2], unknown, deep, *bad):
        assert parse(name, text) == (as_content(name, text), [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string", "pattern": "a"}, '"a"', '"a"'),
        ({"anyOf": [{"enum": ["1", "2"]}, {"type": "null"}]}, "1", "1"),
        ({"$ref": "#/$defs/word"}, "12345", "12345"),
        ({"$ref": "#/$defs/loop"}, "12345", 12345),
        ({"type": "string", "pattern": "1"}, "1", "1"),
        ({"enum": ["1", "null"]}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "5", "5"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "integer"}, "five", "five"),
        ({"$ref": "#/$defs/a"}, '{"a": [1]}', {"a": [1]}),
        ({"type": "string"}, "\n a</parameter>b\n", "\n a</parameter>b\n"),
    ],
)
def test_qwen3_coders_values_are_typed_by_the_schema(schema, text, value):
    shared = {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    whole = json.dumps({"properties": {"a": schema}, "$defs": shared})
    parser = CallParser(FORMATS["qwen3_coder"], {"f": whole})
    parser.add(FORMATS["qwen3_coder"].write([("f", {"a": text})]))
    parser.flush()
    assert json.loads(parser.calls[0][1]) == {"a": value}


def think(text, is_open, sizes):
    reasoning = Reasoning(TAGS["qwen3"], is_open)
    content = "".join(map(reasoning.add, in_pieces(text, sizes))) + reasoning.flush()
    return reasoning.take(), content


@pytest.mark.parametrize(
    ("text", "is_open", "expected"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", False, ("Hm.\n\nSo.", "Yes.\n")),
        ("Hm.\n</think>\n\n  Yes", True, ("Hm.", "  Yes")),
        ("\n<think>Hm.</think>Yes</think>", True, ("Hm.", "Yes</think>")),
        ("Hm, </thi", True, ("Hm, </thi", "")),
        ("\nSay <think>this</think>", False, ("", "\nSay <think>this</think>")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_is_split_from_content(text, is_open, expected):
    assert think(text, is_open, [1]) == think(text, is_open, [99]) == expected


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "\n", " ", "a"])),
    st.booleans(),
    cuts,
)
def test_reasoning_is_the_same_however_the_text_is_cut(parts, is_open, sizes):
    text = "".join(parts)
    assert think(text, is_open, sizes) == think(text, is_open, [len(text) + 1])


@each_format
@pytest.mark.parametrize("tags_are", ["added", "special", "spelled out"])
def test_a_grammar_holds_calls_to_their_schemas_after_any_reasoning(tmp_path, name, tags_are):
    model, form = Model(tmp_path, name, tags_are), FORMATS[name]
    offered = [{"name": "f", "parameters": SCHEMA, "strict": True}, {"name": "g.h"}]
    calls = [("f", ARGUMENTS), ("g.h", {})][: 1 + form.allows_many]
    thought, good = thinking(name, 'Hm {"a"'), form.write(calls)
    hello = saying(name, "Hello.")
    for choice in ("auto", "required"):
        model.ask(tools=offered, tool_choice=choice)
        assert model.allows(good) and model.allows(thought + good)
        assert model.read(thought + good) == ('Hm {"a"', "", calls)
        assert model.allows(hello) == model.allows(thought + hello) == (choice == "auto")
        for wrong in ({"n": 1}, {"s": "", "n": "x"}, {"s": "", "z": 1}):
            assert not model.allows(form.write([("f", wrong)]))
        assert not model.allows(form.write([("x", {})]))
    for choice in ("auto", "required"):
        model.ask(tools=offered, tool_choice=choice, parallel_tool_calls=False)
        assert model.read(good)[2] == calls[:1]
    assert model.allows(good) == (len(calls) == 1)
    if form.opening:
        model.ask(tools=offered, json_schema={"type": "array"})
        assert model.allows(good) and model.allows(saying(name, "[1]")) and not model.allows(hello)
    else:
        with pytest.raises(RequestError, match="json_schema cannot be used with tools with this"):
            model.ask(tools=offered, json_schema={"type": "array"})


@pytest.mark.parametrize("tags_are", ["added", "special", "spelled out"])
@pytest.mark.parametrize(
    ("guide", "fits"),
    [
        ({"json_object": True}, '{"a": 1}'),
        ({"regex": "[a-c]+"}, "abc"),
        ({"ebnf": 'start: "x" | "y"'}, "x"),
    ],
)
def test_any_grammar_starts_where_the_reasoning_ends(tmp_path, tags_are, guide, fits):
    model = Model(tmp_path, "hermes", tags_are)
    model.ask("Hi<think>\n", **guide)
    assert model.allows(f"Well...</think>\n\n{fits}")
    assert not any(map(model.allows, (fits, "Well</think>Hello", "Well</think>")))
    assert model.read(f"Well...</think>\n\n{fits}") == ("Well...", fits, [])
    assert model.read("Well", LENGTH) == ("Well", "", [])
    model.ask(**guide)
    assert model.allows(fits) and model.allows(f"<think>Well</think>{fits}")
    model.ask("Hi<think>\n\n</think>\n\n", **guide)
    assert model.allows(fits) and not model.allows(f"<think>Well</think>{fits}")


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "mistral"])
def test_a_call_in_reasoning_counts_only_if_it_ends_the_reply(tmp_path, name):
    model, call = Model(tmp_path, name, "special"), PUBLISHED[name]
    model.ask(tools=[{"name": "f", "parameters": SCHEMA}])
    thought = f"I will save it.\n{call}"
    assert model.read(f"<think>\n{thought}") == ("I will save it.", "", [("f", ARGUMENTS)])
    assert model.read(f"<think>\n{thought}", LENGTH) == (thought, "", [])
    assert model.read(f"<think>\n{thought}\nOr not.") == (f"{thought}\nOr not.", "", [])
    assert model.read(f"<think>\n{thought}\n</think>No.") == (thought, "No.", [])
    assert model.read(f"<think>\n{thought}\n</think>{call}") == (thought, "", [("f", ARGUMENTS)])


def test_a_call_in_reasoning_does_not_count_where_the_reasoning_stays_in_the_text(tmp_path):
    model, call = Model(tmp_path, "hermes", "special"), PUBLISHED["hermes"]
    for prompt, start in (("Hi", "<think>\n"), ("Hi<think>\n", "")):
        offered = [{"name": "f", "parameters": SCHEMA}]
        model.ask(prompt, tools=offered, stop=["Q:"], split_reasoning=False)
        model.request.output_config.starts_text = True
        thought = f"{start}Q: why not\n{call}\n</think>\n\n"
        assert model.read(f"{thought}No.Q: and") == ("", f"{thought}No.", [])
        assert model.read(thought + call) == ("", thought.rstrip(), [("f", ARGUMENTS)])
        assert model.read(f"{start}So\n</", LENGTH) == ("", f"{start}So\n</", [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45"])
def test_only_the_model_can_end_a_call_that_lacks_its_closing_tag(tmp_path, name):
    model, call = Model(tmp_path, name, "added"), PUBLISHED[name]
    offered, unclosed = [{"name": "f", "parameters": SCHEMA}], call.removesuffix("</tool_call>")
    model.ask(tools=offered)
    assert model.read(unclosed) == ("", "", [("f", ARGUMENTS)])
    assert model.read(unclosed, LENGTH) == ("", unclosed, [])
    model.ask(tools=offered, stop=["</tool_call>"])
    assert model.read(call) == ("", "", [("f", ARGUMENTS)])
    model.ask(tools=offered, stop=["STOP"])
    assert model.read(f"{unclosed}STOP") == ("", unclosed, [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_a_reply_that_may_have_one_call_ends_with_it(tmp_path, name):
    model = Model(tmp_path, name, "added")
    model.ask(tools=[{"name": "f", "parameters": SCHEMA}], parallel_tool_calls=False)
    for rest in ("\nDone.", f"\n{PUBLISHED[name]}"):
        assert model.read(f"So:\n{PUBLISHED[name]}{rest}") == ("", "So:", [("f", ARGUMENTS)])


def test_stop_strings_apply_after_the_reasoning(tmp_path):
    model = Model(tmp_path, "hermes", "special")
    model.ask(stop=["Q:"])
    assert model.read("<think>Q: why?</think>Yes") == ("Q: why?", "Yes", [])
    assert model.read("<think>Q: why?</think>Yes. Q: and?") == ("Q: why?", "Yes. ", [])
    assert model.last.stop_reason.text == "Q:"


@pytest.mark.parametrize(
    ("options", "text", "stop"),
    [
        ({"stop": ["<tool_call>"]}, "One\n", "<tool_call>"),
        ({"stop": ["\n<tool_call>T"]}, "One", "\n<tool_call>T"),
        ({"stop": ["<tool_call>Three"]}, "One\nTwo", ""),
        ({"stop": ["tool"]}, "One\nTwo", ""),
        ({"stop": ["<tool_call>"], "min_tokens": 9}, "One\nTwo", ""),
        (
            {"stop": ["<tool_call>"], "include_stop_str_in_output": True},
            "One\n<tool_call>",
            "<tool_call>",
        ),
    ],
)
def test_a_stop_string_may_have_a_special_token_that_the_text_skips(tmp_path, options, text, stop):
    model = Model(tmp_path, "hermes", "special")
    model.ask(**options)
    assert (model.read("One\n<tool_call>Two")[1], model.last.stop_reason.text) == (text, stop)


def test_under_a_grammar_qwen3_coder_quotes_a_constrained_string(tmp_path):
    model = Model(tmp_path, "qwen3_coder", "added")
    schema = {"properties": {"a": {"type": "string", "pattern": "^1+$"}}}
    model.ask(tools=[{"name": "f", "parameters": schema, "strict": True}])
    good, bad = (FORMATS["qwen3_coder"].write([("f", {"a": a})]) for a in ('"11"', '"12"'))
    assert model.allows(good) and not model.allows(bad)
    assert model.read(good)[2] == [("f", {"a": "11"})]


@pytest.mark.parametrize(
    ("call", "is_refused"),
    [
        ("", False),
        ("<tool_call>{{ c.function | tojson }}</tool_call>", False),
        ("<tool_call>{{ c.function.name }}<arg_key>a</arg_key><arg_value>1</arg_value>", False),
        ("<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}", True),
        ("<tool_call>{{ c.function.name }}({{ c.function.arguments }})</tool_call>", True),
    ],
)
def test_hermes_is_only_for_a_template_that_shows_its_calls_or_none(tiny_model, call, is_refused):
    files = {"tokenizer.json": (tiny_model / "tokenizer.json").read_bytes()}
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    template += f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}"
    request = make_request("Hi", {"tools": [{"name": "f"}]})
    tools.enforce_choice(request, Tokenizer(files, template, tool_parser="hermes"))
    refusal = pytest.raises(RequestError, match=r"tools cannot be used: .* Set tool_parser")
    with refusal if is_refused else contextlib.nullcontext():
        tools.enforce_choice(request, Tokenizer(files, template))


def test_earlier_calls_take_the_form_that_a_template_needs(tiny_model):
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    call = {"id": "call_1", "function": {"name": "f", "arguments": JSON}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "call_1", "content": "7"})
    request = make_request(messages, {"tools": [{"name": "f"}]})

    ids = "{{ tools[0].function.name }}[TOOL_CALLS]{% for m in messages %}"
    ids += "{% for c in m.tool_calls %} {{ c.id }}{% endfor %} {{ m.tool_call_id }}{% endfor %}"
    _, asked, answered = render_messages(request, Tokenizer(files, ids)).text.split()
    assert (asked, len(asked), asked.isalnum()) == (answered, 9, True)

    lists_none = f"{{# {BEGIN} #}}"
    lists_none += "{% for m in messages %}({{ m.role == 'tool' }} {{ m.content }}){% endfor %}"
    prompt = render_messages(request, Tokenizer(files, lists_none)).text
    assert f"in this form:\n{BEGIN}function_name<｜tool▁sep｜>" in prompt
    assert prompt.endswith(f"(False {PUBLISHED['deepseek_v31']})(True 7)")

    drops_calls = "{{ tools[0].function.name }}{% for m in messages %}({{ m.content }}){% endfor %}"
    assert (
        render_messages(request, Tokenizer(files, drops_calls)).text
        == f"f({PUBLISHED['hermes']})(7)"
    )

    request.messages.add(role="user", content="Go on.")
    prompt = render_messages(request, Tokenizer(files, TEMPLATES["turns"])).text
    assert prompt.endswith("[user]<tool_response>\n7\n</tool_response>\n\nGo on.")
