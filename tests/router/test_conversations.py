"""Any order of messages reaches the model with all of its text, whatever the template."""

import functools
import json
import random
import time

import pytest
import tiny
from templates import RESTLESS, TEMPLATES, model_with

from splitserve.client.options import make_request
from splitserve.core.utils.errors import RequestError
from splitserve.router.http.common.bodies import ChatBody
from splitserve.router.http.common.parsing import parse_body
from splitserve.router.http.openai.translation import chat_request
from splitserve.router.text.chat import render_messages

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
TOOLS = [{"type": "function", "function": {"name": "save"}}]


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    folder, known = tiny.write_tokenizer(tmp_path_factory.mktemp("chat")), TEMPLATES | RESTLESS
    return functools.cache(lambda kind: model_with(folder, known.get(kind, kind)))


@pytest.fixture(scope="module")
def prompt_of(model_for):
    def prompt_of(kind, messages, **fields):
        body = parse_body(ChatBody, json.dumps({"messages": messages} | fields).encode())
        return render_messages(chat_request(body, model_for(kind)), model_for(kind).tokenizer).text

    return prompt_of


def said(text):
    """`u:Hi a:Hello`, as messages."""
    return [{"role": ROLES[each[0]], "content": each[2:]} for each in text.split()]


def call(arguments, call_id="1"):
    return {"id": call_id, "type": "function", "function": {"name": "save", "arguments": arguments}}


@pytest.mark.parametrize(
    ("kind", "conversation", "prompt"),
    [
        ("first", "u:Hi a:A s:Brief u:Go", "[user]Hi[assistant]A[user]Brief\n\nGo"),
        ("first", "u:Hi d:Brief u:Go", "[user]Hi[user]Brief\n\nGo"),
        ("drops", "s:A d:B u:Hi", "[system]A\n\nB[user]Hi"),
        ("drops", "u:Hi a:A s:B u:Go", "[user]Hi[assistant]A[user]B\n\nGo"),
        ("none", "s:A u:Hi", "[user]A\n\nHi"),
        ("turns", "u:Hi a:A a:B u:Go", "[user]Hi[assistant]A\n\nB[user]Go"),
        ("turns", "a:A u:Hi", "[user][assistant]A[user]Hi"),
        ("comment", "d:A u:Hi", "[system]A[user]Hi"),
        ("hoists", "s:A u:Hi a:B s:C", "[system]A[user]Hi[assistant]B[user]C"),
        ("parts", "s:A u:Hi", "[system]A[user]Hi"),
        ("last only", "u:Hi", "Hi"),
        ("last only", "s:A u:Hi", "A\n\nHi"),
        ("last only", "u:Hi a:A u:Go", "User: Hi\n\nAssistant: A\n\nUser: Go"),
    ],
)
def test_messages_are_moved_joined_or_recast_as_a_template_needs(
    prompt_of, kind, conversation, prompt
):
    assert prompt_of(kind, said(conversation)) == prompt


def test_a_role_that_only_a_comment_names_is_not_one_that_the_template_knows(prompt_of):
    template = (
        "{# no 'developer' #}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    assert prompt_of(template, said("d:A u:Hi")) == "[system]A[user]Hi"


def test_text_parts_get_a_line_each_and_one_part_equals_a_string(prompt_of):
    def user(*texts):
        return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]

    assert prompt_of("any", user("Item 1", "2 left")) == "[user]Item 1\n2 left"
    assert prompt_of("any", user("Hi")) == prompt_of("any", said("u:Hi"))


@pytest.mark.parametrize("arguments", ['{"path": "a', "[1]", "null"])
@pytest.mark.parametrize("kind", ["any", "turns"])
def test_an_earlier_call_may_have_arguments_that_are_no_object(prompt_of, kind, arguments):
    asked = {"role": "assistant", "tool_calls": [call(arguments)]}
    prompt = prompt_of(kind, [*said("u:Hi"), asked, *said("t:Invalid")], tools=TOOLS)
    assert json.dumps(arguments) in prompt and "Invalid" in prompt


@pytest.mark.parametrize(
    "fields",
    [{"content": [{"type": "refusal", "refusal": "No."}]}, {"content": None, "refusal": "No."}],
)
def test_a_refusal_is_the_turns_text(prompt_of, fields):
    messages = [*said("u:Hi"), {"role": "assistant"} | fields, *said("u:Why?")]
    assert prompt_of("any", messages) == "[user]Hi[assistant]No.[user]Why?"


def test_older_and_custom_forms_of_a_call_read_as_the_usual_one(prompt_of):
    usual = call('{"input": "a"}')
    expected = prompt_of("any", [{"role": "assistant", "tool_calls": [usual]}, *said("t:Done")])
    custom = {"id": "1", "type": "custom", "custom": {"name": "save", "input": "a"}}
    answer = {"role": "function", "name": "save", "content": "Done"}
    for fields in ({"function_call": usual["function"]}, {"tool_calls": [custom]}):
        assert prompt_of("any", [{"role": "assistant"} | fields, answer]) == expected


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_last_message_is_still_continued(prompt_of, kind):
    prompt = prompt_of(kind, said("s:A a:B d:C u:D a:E a:It"), continue_final_message=True)
    assert prompt.endswith("It") and all(text in prompt for text in "ABCDE")
    assert prompt_of(kind, said("u:Hi a:"), continue_final_message=True) == "[user]Hi[assistant]"


def test_tools_that_break_a_template_are_described_in_words(prompt_of):
    template = TEMPLATES["any"].replace("t.function.description", "t.function.description + '.'")
    assert prompt_of(template, said("u:Hi"), tools=TOOLS).startswith("[system]You can call")


def test_a_refusal_that_no_order_of_messages_avoids_reaches_the_client(prompt_of):
    template = "{{ raise_exception('bad mood') if mood }}" + TEMPLATES["any"]
    with pytest.raises(RequestError, match="do not fit the chat template: bad mood"):
        prompt_of(template, said("u:Hi a:A u:Go"), chat_template_kwargs={"mood": 1})


def drawn(rng):
    """A conversation in any order, and its texts."""
    messages, texts, unanswered = [], [], []

    def text():
        texts.append(f"#{len(texts)};")
        return texts[-1]

    for _ in range(rng.randint(1, 12)):
        letter = "t" if unanswered and rng.random() < 0.9 else rng.choice("sduuuaaat")
        message = {"role": ROLES[letter], "content": text() if rng.random() < 0.8 else ""}
        if letter == "t":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "0"
        elif letter == "a" and rng.random() < 0.5:
            unanswered = [f"{len(messages)}.{index}" for index in range(rng.choice([1, 1, 2, 3]))]
            message["tool_calls"] = [call(json.dumps({"a": text()}), each) for each in unanswered]
        messages.append(message)
    return messages, texts


def check_conversations(tokenizer, seeds, keeps_prefix):
    for seed in seeds:
        messages, texts = drawn(rng := random.Random(seed))
        options = {"tools": TOOLS if rng.random() < 0.7 else None, "add_generation_prompt": False}
        prompt = render_messages(make_request(messages, options), tokenizer).text
        assert [prompt.count(text) for text in texts] == [1] * len(texts), seed
        for end in range(1, len(messages) * keeps_prefix):
            if messages[end]["role"] == "assistant" != messages[end - 1]["role"]:
                earlier = render_messages(make_request(messages[:end], options), tokenizer).text
                assert prompt.startswith(earlier), (seed, end)


@pytest.mark.parametrize(
    "seeds",
    [range(40), pytest.param(range(40, 2000), marks=pytest.mark.release)],
    ids=["quick", "wide"],
)
@pytest.mark.parametrize("kind", TEMPLATES | RESTLESS)
def test_all_text_is_there_once_and_a_prompt_begins_with_the_last_turns(model_for, kind, seeds):
    check_conversations(model_for(kind).tokenizer, seeds, keeps_prefix=kind in TEMPLATES)


def test_a_template_that_takes_anything_gets_the_messages_as_they_are(prompt_of):
    for seed in range(40):
        messages, _ = drawn(random.Random(seed))
        expected = "".join(
            f"[{m['role']}]{m['content']}"
            + "".join(f"({c['function']['arguments']})" for c in m.get("tool_calls", ()))
            for m in messages
        )
        assert prompt_of("any", messages) == expected


@pytest.mark.parametrize("pattern", ["s", "a", "sua"])
def test_time_is_linear_in_the_conversation(model_for, pattern):
    def seconds(num_messages):
        roles = (pattern * num_messages)[:num_messages]
        request = make_request([{"role": ROLES[r], "content": "x" * 400} for r in roles], {})
        start = time.thread_time()
        render_messages(request, model_for("turns").tokenizer)
        return time.thread_time() - start

    seconds(10)
    assert min(seconds(6000), seconds(6001)) < 8 * 3 * seconds(750)
