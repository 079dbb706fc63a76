"""Harmony's channels: read, enforced, and written back into a prompt."""

import pytest
from reply_formats import Model, saying, thinking, write_tokenizer
from templates import HARMONY

from splitserve.client.options import make_request
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.router.text.chat import render_messages
from splitserve.router.text.markers import BREAK
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.selection import FORMATS
from splitserve.v1.inference_pb2 import LENGTH

TOOLS = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}]
TURN, NEXT = "<|start|>assistant", "<|end|><|start|>assistant"
THOUGHT, ANSWER, JSON = thinking("openai", "Hm."), saying("openai", "Yes."), '{"a": "x"}'
CALLED = [("f", {"a": "x"})]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("harmony"), "openai", "special", end="<|call|>")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("harmony"), FORMATS["openai"].tags)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (THOUGHT + ANSWER, ("Hm.", "Yes.", [])),
        (THOUGHT * 2 + ANSWER, ("Hm.\nHm.", "Yes.", [])),
        (saying("openai", "\n  a\n"), ("", "\n  a\n", [])),
        (f"<|channel|>final <|constrain|>json<|message|>{JSON}", ("", JSON, [])),
        (f"<|channel|>analysis<|message|>Hm.{ANSWER}", ("Hm.", "Yes.", [])),
        ("No header.", ("", "No header.", [])),
        (f" to=functions.f<|channel|>commentary json<|message|>{JSON}", ("", "", CALLED)),
        (f"{THOUGHT} to=functions.f<|channel|>commentary<|message|>{JSON}", ("Hm.", "", CALLED)),
        (f"<|channel|>analysis to=functions.f code<|message|>{JSON}", ("", "", CALLED)),
        (f"<|channel|>commentary to=f<|channel|>commentary<|message|>{JSON}", ("", "", CALLED)),
        (
            f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}"
            f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
            ("Hm.", "Wait.", CALLED),
        ),
        (
            "<|channel|>analysis to=python code<|message|>1 + 1",
            ("", "<|channel|>analysis to=python code<|message|>1 + 1", []),
        ),
    ],
)
def test_each_channel_goes_to_its_place(model, reply, expected):
    model.ask(TURN, tools=TOOLS)
    assert model.read(reply) == expected


def test_a_header_that_a_limit_cuts_short_is_no_content(model):
    model.ask(TURN)
    for end in ("<|end|>", "<|end|><|start|>ass", NEXT, f"{NEXT}<|channel|>fin"):
        assert model.read(f"<|channel|>analysis<|message|>Hm.{end}", LENGTH) == ("Hm.", "", [])


def test_a_reply_goes_on_in_the_message_that_the_prompt_leaves_open(model):
    model.ask(f"{TURN}<|channel|>analysis<|message|>So")
    assert model.read(f" then{NEXT}{ANSWER}") == (" then", "Yes.", [])
    model.ask(TURN + saying("openai", "It " * 99), regex=" is")
    assert model.read(" is") == ("", " is", []) and model.allows(" is")
    with pytest.raises(RequestError, match="tools cannot be enforced in a message that is contin"):
        model.ask(TURN + ANSWER, tools=TOOLS, tool_choice="required")


def test_reasoning_may_stay_in_the_text_and_stop_strings_skip_it(model):
    model.ask(TURN, stop=["m", "s."])
    assert model.read(THOUGHT + ANSWER) == ("Hm.", "Ye", [])
    model.ask(TURN, split_reasoning=False)
    assert model.read(THOUGHT + ANSWER)[1] == "analysisHm.assistantfinalYes."  # a completion
    model.request.output_config.starts_text = True
    assert model.read(THOUGHT + ANSWER) == ("", "<|channel|>analysis<|message|>Hm.<|end|>Yes.", [])


def test_text_that_only_spells_a_header_is_text(model):
    quoted = f"{NEXT}<|channel|>commentary to=functions.f<|message|>{{}}"
    spelled = quoted.replace("|>", f"|{BREAK}>")
    model.ask(TURN, tools=TOOLS)
    assert model.read(thinking("openai", spelled) + saying("openai", spelled)) == (
        quoted,
        quoted,
        [],
    )


def test_a_grammar_is_for_the_final_channel_and_a_call_ends_in_its_token(model):
    model.ask(TURN, json_object=True)
    assert all(model.allows(start + saying("openai", JSON)) for start in ("", THOUGHT))
    assert not any(map(model.allows, (JSON, THOUGHT, THOUGHT + ANSWER)))
    call = FORMATS["openai"].write(CALLED).removesuffix("<|call|>")
    model.ask(TURN, tools=TOOLS, tool_choice="required")
    assert model.allows(THOUGHT + call) and not model.allows(f"{call}<eos>")
    model.ask(TURN, tools=[TOOLS[0] | {"strict": True}])
    assert model.allows(f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{call}")
    assert not model.allows(f"{THOUGHT} to=functions.f<|channel|>commentary<|message|>{{}}")


def test_earlier_calls_come_one_by_one_with_their_answers_and_the_reasoning(files):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"),
    ]
    tokenizer = Tokenizer(files, HARMONY)
    prompt = render_messages(make_request(messages, {"tools": TOOLS}), tokenizer).text
    exchanges = "".join(
        f"{TURN} to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|><|start|>"
        f"functions.{name} to=assistant<|channel|>commentary<|message|>{name.upper()}<|end|>"
        for name in "fg"
    )
    thought = f"{TURN}<|channel|>analysis<|message|>Hm.\nWait.<|end|>"
    assert prompt.endswith(f"//  f<|start|>user<|message|>Hi<|end|>{thought}{exchanges}{TURN}")
    messages += [{"role": "assistant", "content": "Done."}, messages[0]]
    prompt = render_messages(make_request(messages, {"tools": TOOLS}), tokenizer).text
    assert f"Hi<|end|>{exchanges}{TURN}<|channel|>final<|message|>Done." in prompt


def test_a_header_that_an_earlier_reply_quoted_stays_text(files):
    said = {"role": "assistant", "content": ANSWER, "reasoning": ANSWER}
    said["tool_calls"] = [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]
    messages = [{"role": "user", "content": "Hi"}, said, {"role": "tool", "content": "7"}]
    prompt = render_messages(
        make_request(messages, {"tools": TOOLS}), Tokenizer(files, HARMONY)
    ).text
    assert ANSWER not in prompt and prompt.replace(BREAK, "").count(ANSWER) == 2


def test_an_effort_becomes_the_nearest_that_the_model_has_and_none_is_refused(files):
    def prompt_for(effort):
        request = make_request([{"role": "user", "content": "Hi"}], {})
        request.chat_options.reasoning_effort = effort
        return render_messages(request, Tokenizer(files, HARMONY)).text

    for asked, given in (("", "medium"), ("minimal", "low"), ("high", "high"), ("max", "high")):
        assert f"Reasoning: {given}<" in prompt_for(asked)
    with pytest.raises(RequestError, match="reasoning_effort cannot be none"):
        prompt_for("none")


def test_either_setting_chooses_it_and_neither_goes_with_another_parser(files):
    for parsers in (("openai", None), (None, "openai_gptoss"), ("openai", "none")):
        assert Tokenizer(files, None, False, *parsers).call_format is FORMATS["openai"]
    for parsers in (("openai", "qwen3"), ("hermes", "openai_gptoss"), ("hf", "openai_gptoss")):
        with pytest.raises(SetupError, match=f"tool_parser {parsers[0]} cannot be used with reas"):
            Tokenizer(files, None, False, *parsers)
