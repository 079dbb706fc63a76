"""Calls as models damage them: the plain ones come whole, and none with other arguments."""

import json
import random
import re

import pytest
from reply_formats import FORMATS, as_content, parser_for

from splitserve.router.text.tool_parsers.call_buffer import HELD_CHARACTERS
from splitserve.router.text.tool_parsers.parser import CallParser

TYPES = {"path": "string", "text": "string", "tags": "array"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
SCHEMAS = {"save": json.dumps(SCHEMA), "now": ""}
SCHEMAS["find"] = json.dumps({"properties": {"id": {"type": "integer"}, "type": {}}})
ARGUMENTS = {"path": "a.txt", "text": "hi"}
LONG = " ".join(f"word{number}" for number in range(20))
GOOD = FORMATS["qwen3_coder"].write([("save", ARGUMENTS)])
HERMES = FORMATS["hermes"].write([("save", ARGUMENTS)])
TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|```(?:json)?")
QUOTES = ('<|"|>', "<q>")
each_format = pytest.mark.parametrize("name", FORMATS)


def run(name, pieces, is_cut=False, **options):
    """The text, the calls, and the calls that a stream's pieces add up to."""
    parser, text, deltas = parser_for(name, SCHEMAS, **options), "", []
    for piece in pieces:
        text += parser.add(piece)
        deltas += parser.take_deltas()
    text += parser.flush(is_cut)
    streamed, so_far = [], None
    deltas += parser.take_deltas()
    for delta in () if options.get("in_reasoning") else deltas:
        assert (bool(delta.name), delta.index) == (so_far is None, len(streamed))
        so_far = [delta.name, delta.arguments] if delta.name else so_far
        so_far[1] += "" if delta.name else delta.arguments
        if delta.is_complete:
            streamed.append(tuple(so_far))
        elif delta.is_dropped or len(so_far[1]) < 200:
            with pytest.raises(json.JSONDecodeError):
                json.loads(so_far[1])
        so_far = None if delta.is_complete or delta.is_dropped else so_far
    assert (so_far, streamed) == (None, parser.calls) or options.get("in_reasoning")
    return text, [(call, json.loads(own)) for call, own in parser.calls]


def read(name, text, is_cut=False, **options):
    """It must be the same in one piece and in many."""
    draw = random.Random(text)
    cuts = sorted(draw.sample(range(len(text)), len(text) // draw.choice((1, 3, 9))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = run(name, [text], is_cut, **options)
    assert run(name, pieces, is_cut, **options) == whole, text
    assert (
        whole[1] or whole[0] == as_content(name, text) or lacks_only_headers(name, text, whole[0])
    )
    return whole


def lacks_only_headers(name, text, content):
    """Harmony's headers are no content, even if they are cut short."""
    return name == "openai" and text.endswith(content) and "{" not in text.removesuffix(content)


def saved(*each):
    return [("save", arguments) for arguments in each]


def function(path):
    return f"<function=save>\n<parameter=path>\n{path}\n</parameter>\n</function>\n"


QUOTING = "I write <tool_call> first."
IN_A_STRING = '{"name": "save", "arguments": "{\\"path\\": \\"a\\"}"}'
GLM = "<tool_call>save<arg_key>path</arg_key><arg_value>a.txt</arg_value></tool_call>"


@pytest.mark.parametrize(
    ("name", "said", "text", "calls"),
    [
        ("qwen3_coder", GOOD.replace("</parameter>\n", "", 1), "", [ARGUMENTS]),
        (
            "qwen3_coder",
            f"<tool_call>\n{function('a')}{function('b')}</tool_call>",
            "",
            [{"path": "a"}, {"path": "b"}],
        ),
        ("qwen3_coder", GOOD.replace("<tool_call>\n", "Saving.\n\n"), "Saving.", [ARGUMENTS]),
        ("qwen3_coder", GOOD.replace("</function>\n", ""), "", [ARGUMENTS]),
        ("qwen3_coder", GOOD.removesuffix("</tool_call>"), "", [ARGUMENTS]),
        ("hermes", HERMES.removesuffix("</tool_call>"), "", [ARGUMENTS]),
        (
            "qwen3_coder",
            GOOD.replace("text>\nhi", "tags>\n['a', 'b']"),
            "",
            [{"path": "a.txt", "tags": ["a", "b"]}],
        ),
        ("qwen3_coder", f"{QUOTING}\n{GOOD}", QUOTING, [ARGUMENTS]),
        ("hermes", f"{QUOTING}\n{HERMES}", QUOTING, [ARGUMENTS]),
        ("hermes", f"<tool_call>\n{IN_A_STRING}\n</tool_call>", "", [{"path": "a"}]),
        ("mistral", f"[TOOL_CALLS][{IN_A_STRING}]", "", [{"path": "a"}]),
        ("glm45", GLM, "", [{"path": "a.txt"}]),
        ("qwen3_coder", f"{GOOD}\nDone.", "\nDone.", [ARGUMENTS]),
        ("qwen3_coder", GOOD.replace("\n", ""), "", [ARGUMENTS]),
        ("qwen3_coder", GOOD.replace("=path", '="path"'), "", [ARGUMENTS]),
        ("qwen3_coder", GOOD.replace("hi", "\r\n  "), "", [ARGUMENTS | {"text": "\r\n  "}]),
        ("glm47", GLM.replace("path", " path "), "", [{"path": "a.txt"}]),
        (
            "qwen3_coder",
            GOOD.replace("hi\n</parameter>", "<p>\n</p>"),
            "",
            [ARGUMENTS | {"text": "<p>\n</p>"}],
        ),
        ("hermes", HERMES.replace('"', "'").replace("'}", "',}"), "", [ARGUMENTS]),
        ("hermes", HERMES.replace("}}", "}"), "", [ARGUMENTS]),
        ("hermes", HERMES.replace("}}", "}}}"), "", [ARGUMENTS]),
        ("hermes", '<tool_call>{"arguments": {"path": "a"}, "name": "save"}', "", [{"path": "a"}]),
        ("hermes", HERMES.replace("hi", r"\ud83e\udd9c"), "", [ARGUMENTS | {"text": "🦜"}]),
    ],
)
def test_a_call_whose_meaning_is_plain_is_delivered(name, said, text, calls):
    assert read(name, said) == (text, saved(*calls))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("hermes", HERMES.replace('", "text', '"}, "text').replace("}}", "}")),
        ("hermes", '<tool_call>{"name": "save", "args": {"path": "a"}}</tool_call>'),
        ("hermes", HERMES.replace("text", "path")),
        ("hermes", HERMES.replace("hi", 'say "hi"')),
        ("hermes", '{"name": "save", "arguments": {}}'),
        ("mistral_args", '[TOOL_CALLS]save[ARGS]{"text": "a"}", "path": "b"}'),
        ("mistral_args", '[TOOL_CALLS]save[ARGS]{"text": "a"},\n "path": "b"}'),
        ("hermes", '<tool_call>{"name": "find", "id": 5}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {}, "type": "file"}</tool_call>'),
        ("qwen3_coder", GOOD.replace("=text", "=path")),
        ("qwen3_coder", GOOD.replace("\n", "\r\n")),
        ("qwen3_coder", GOOD.replace("\n</parameter>", "\n  </parameter>")),
        ("qwen3_coder", GOOD.replace("</parameter>\n<parameter", "  <parameter")),
        ("qwen3_coder", GOOD.replace("<parameter=text>\n", "")),
        ("qwen3_coder", GOOD.replace("text>\nhi", "tags>\n[a, b]")),
        ("qwen3_coder", GOOD.replace("save", "other").replace("hi", GOOD)),
        ("qwen3_coder", GOOD.replace("<function=save>\n", "").replace("hi", GOOD)),
        ("qwen3_coder", f"Like this:\n```xml\n{function('a')}```"),
        ("qwen3_coder", f"Write {function('a')}"),
    ],
)
def test_a_call_that_could_mean_something_else_stays_text(name, said):
    assert read(name, said) == (said, [])


@pytest.mark.parametrize(
    "fields", [{"type": "function"}, {"id": "call_1"}, {"id": "a1b2c3d4e"}, {"type": "tool_use"}]
)
def test_a_calls_own_id_and_type_are_no_arguments(fields):
    arguments = {"type": "file"} if "tool_use" in fields.values() else {}
    said = json.dumps({"name": "find", "arguments": arguments} | fields)
    assert read("hermes", f"<tool_call>{said}</tool_call>") == ("", [("find", arguments)])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47", "minimax_m2"])
def test_what_is_left_of_an_end_tag_is_never_delivered_in_a_value(name):
    good = FORMATS[name].write(saved(ARGUMENTS))
    for key, end in zip(ARGUMENTS, re.finditer("</(parameter|arg_value)>", good), strict=True):
        tag, stem = end[0], end[0][:-1]
        misspelt = (stem, f"{stem}={key}>", f"</{key}>", "</param>", "</arg_key>")
        for spoilt in (*misspelt, f"{tag},", f"{tag}\nAnd now:"):
            said = good[: end.start()] + spoilt + good[end.end() :]
            assert read(name, said)[1] in ([], saved(ARGUMENTS)), said


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("glm45", "<tool_call>find\n<arg_key>type</arg_key>\n<arg_value>a</arg_value>\n%s"),
        ("glm47", "<tool_call>find<arg_key>type</arg_key><arg_value>a</arg_value>%s"),
        ("qwen3_coder", "<tool_call>\n<function=find>\n<parameter=type>a</parameter>\n%s"),
    ],
)
def test_an_argument_whose_key_was_lost_is_never_delivered(name, said):
    rests = ["<arg_value>5</arg_value></tool_call>", "id<arg_value>5</arg_value></tool_call>"]
    if name == "qwen3_coder":
        rests = [f"{key}5</parameter></function>" for key in ("", "<id>", '<parameter name="id">')]
    for rest in rests:
        assert read(name, said % rest) == (said % rest, [])


def test_a_call_of_a_group_that_lost_its_head_does_not_join_the_one_before():
    good = FORMATS["minimax_m2"].write(saved({"text": "a"}, {"text": "b", "path": "c"}))
    said = "".join(good.rsplit('<invoke name="save">\n', 1))
    assert read("minimax_m2", said)[1] == saved({"text": "a"})


def test_a_strict_tool_is_not_called_past_its_grammar():
    assert read("qwen3_coder", function("a"), enforced={"save"})[1] == []


def some_calls(name, text="hi"):
    first = {"path": "a.txt", "text": text, "tags": ["x"]}
    return saved(first, {"path": "b", "text": LONG})[: 1 + FORMATS[name].allows_many]


def damaged(good):
    for tag in TAG.finditer(good):
        before, after = good[: tag.start()], good[tag.end() :]
        yield "dropped", tag[0], before + after.removeprefix("\n")
        yield "repeated", tag[0], before + tag[0] + "\n" * after.startswith("\n") + tag[0] + after


def may_stay_text(name, how, tag):
    """Whether that leaves a call with no name, a value with no key, or two readings."""
    if tag in QUOTES:
        return True
    if name == "hf elements":  # its patterns are all that is known of it
        return (how, tag) not in (("dropped", "</tool>"), ("dropped", "</call>"))
    if how == "repeated":
        is_inline = name == "minimax_m2" and "parameter" in tag
        return "arg_value" in tag or is_inline or (name, tag) == ("hf bare keys", "<call>")
    if name == "openai":
        return tag in ("<|channel|>", "<|message|>")
    is_start = tag == FORMATS[name].opening and not FORMATS[name].bare_start
    parts_names = (name, tag) in (("deepseek_v3", "<｜tool▁sep｜>"), ("glm47", "<arg_key>"))
    return is_start or parts_names or tag.startswith(("<function=", "<parameter", "<invoke"))


@each_format
def test_a_dropped_or_repeated_tag_changes_no_argument(name):
    calls = some_calls(name)
    for how, tag, said in damaged(FORMATS[name].write(calls)):
        text, found = read(name, said)
        assert found in (calls, calls[:1], calls[1:], []), said
        assert (text, found) == ("", calls) or may_stay_text(name, how, tag), said


@each_format
def test_a_quoted_tag_stays_where_it_is(name):
    form = FORMATS[name]
    good = form.write(calls := some_calls(name))
    for tag in dict.fromkeys(TAG.findall(good)):
        if form.opening:
            sentence = f"The tag `{tag}` is one, and {tag} is the same."
            assert read(name, f"{sentence}\n{good}") == (sentence, calls)
        for text in (f"a {tag} b", f"a\n{tag}\nb", f"{tag} b", f"a {tag}"):
            meant = some_calls(name, text)
            _, found = read(name, form.write(meant))
            # Nothing tells these from a repeated tag, or from a value whose key was dropped.
            is_first = text.startswith(("<arg_value> ", "<parameter name"))
            is_element = name == "hf elements" and "arg" in tag
            assert (
                found == meant or (is_first and found == meant[1:]) or (is_element and not found)
            ), text


@each_format
def test_any_part_of_a_call_that_a_value_quotes_stays_in_the_value(name):
    form = FORMATS[name]
    inner = form.write(saved({"path": "inner", "tags": ["y"]}))
    ending = inner[re.search(r'y(<q>|<\|"\|>|")]', inner).end() :]
    for quoted in (inner, inner * 2, ending, form.write([("now", {})])):
        meant = some_calls(name, f"So:\n{quoted}\nAnd no more.")
        is_ambiguous = name == "hf elements" and "</arg>" in quoted
        said = form.write(meant)
        assert read(name, said) == ((said, []) if is_ambiguous else ("", meant)), quoted


@each_format
def test_a_call_that_is_cut_anywhere_is_whole_or_text(name):
    good = FORMATS[name].write(calls := some_calls(name, LONG))
    for length in range(1, len(good), 5):
        assert read(name, good[:length], is_cut=True)[1] in ([], calls[:1], calls)
    one = FORMATS[name].write(calls[:1])
    assert read(name, one, is_cut=True) == ("", calls[:1])
    if not name.startswith(("deepseek", "kimi")):  # whose calls each have an end of their own
        assert read(name, one[:-1], is_cut=True) == (one[:-1], [])


def sweep(name, num_trials):
    """One damaged tag, among values that have awkward characters and mention a tag."""
    draw, form = random.Random(name), FORMATS[name]
    tags = [
        tag
        for tag in TAG.findall(form.write(some_calls(name)))
        if '"' not in tag and tag not in QUOTES
    ] or ["{"]
    for _ in range(num_trials):
        parts = ["a", "é", " ", "\n", '"', "\\", "{", "}", "]", "<", LONG]
        calls = []
        for _ in range(draw.randint(1, 3 if form.allows_many else 1)):
            own = {key: "x" + "".join(draw.choices(parts, k=4)) + "y" for key in ("path", "text")}
            own |= {"tags": [own["path"], 1.5, {"k": None}]}
            calls += saved(dict(draw.sample(sorted(own.items()), draw.randint(1, 3))))
        good = form.write(calls)
        if form.between is not None and draw.random() < 0.3:
            good = "\nAnd then:\n".join(form.write([call]) for call in calls)
        said = draw.choice([good, *(each for _, _, each in damaged(good))])
        if draw.random() < 0.5:
            mention = f"x `{draw.choice(tags)}` "
            said = said.replace("xa", mention)
            calls = json.loads(json.dumps(calls, ensure_ascii=False).replace("xa", mention))
        meant = iter(map(tuple, calls))
        assert all(call in meant for call in read(name, said)[1]), said


@each_format
def test_no_damage_delivers_arguments_that_were_not_meant(name):
    sweep(name, 30)


@pytest.mark.release
@each_format
def test_no_damage_delivers_wrong_arguments_in_a_long_sweep(name):
    sweep(name, 1500)


@each_format
@pytest.mark.parametrize("value", [{"text": LONG * 9}, {"tags": [{"a": LONG}] * 9}])
def test_arguments_stream_as_they_are_written(name, value):
    parser, num_sent = parser_for(name, SCHEMAS), 0
    for num_said, character in enumerate(FORMATS[name].write(saved(value))):
        parser.add(character)
        num_sent += sum(len(delta.arguments) for delta in parser.take_deltas())
        assert num_said - num_sent < HELD_CHARACTERS + (
            100 if name == "kimi_k2" else 80
        )  # for the tags


@pytest.mark.parametrize("ending", ['"a', '"a\\"', '"a"', '["a", [', '[{"b": ', "1"])
def test_not_even_langchain_can_repair_a_call_that_was_cut(ending):
    from langchain_core.utils.json import parse_partial_json

    parser = CallParser(FORMATS["hermes"], SCHEMAS)
    parser.add(HERMES[: HERMES.index('"hi"')].replace("a.txt", LONG) + ending)
    (first,) = parser.take_deltas()
    parser.flush(is_cut=True)
    (last,) = parser.take_deltas()
    assert parse_partial_json(first.arguments)["path"] == LONG
    assert last.is_dropped and parse_partial_json(first.arguments + last.arguments) is None


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47"])
def test_a_call_in_reasoning_is_one_only_if_nothing_follows_it(name):
    call = FORMATS[name].write(saved(ARGUMENTS))
    said = f"Maybe\n{call}\nNo, wait.\n"
    assert read(name, said, in_reasoning=True) == (said, [])
    assert read(name, said + call, in_reasoning=True) == (said.rstrip(), saved(ARGUMENTS))
    assert read(name, said + call, is_cut=True, in_reasoning=True) == (said + call, [])
