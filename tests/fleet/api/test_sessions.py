"""A turn of a session answers as its whole prompt would."""

import http.client
import json

import pytest
from fleets import HOST, make_request, wait_until
from grpc import StatusCode
from tiny import random_prompt

from splitserve.client import RequestError

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
RANDOM = {"temperature": 1.0, "sampling_seed": 3}
FIRST, SECOND, THIRD = (random_prompt(length, seed=length) for length in (71, 12, 9))


class Session:
    def __init__(self, fleet):
        self.fleet = fleet
        status, self.id = fleet.http("/open_session", {"capacity_of_str_len": 10})
        assert (status, type(self.id)) == (200, str)

    def body(self, prompt, after=None, place=None, sampling=None, **fields):
        return fields | {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": GREEDY | (sampling or {}),
            "session_params": {"id": self.id, "rid": after and after["meta_info"]["id"]}
            | (place or {}),
        }

    def say(self, *arguments, **fields):
        status, reply = self.fleet.http("/generate", self.body(*arguments, **fields))
        assert status == 200, reply
        return reply

    def refusal(self, *arguments, **fields):
        status, reply = self.fleet.http("/generate", self.body(*arguments, **fields))
        return status, reply["error"]["param"]


@pytest.fixture
def session(tiny_fleet):
    session = Session(tiny_fleet)
    yield session
    assert tiny_fleet.http("/close_session", {"session_id": session.id})[0] == 200
    tiny_fleet.wait_until_clean()


@pytest.fixture
def check(oracle):
    def check(reply, prompt):
        """Returns the prompt and its output."""
        expected = oracle.generate(make_request(prompt, 6)).output_token_ids[:]
        assert (reply["meta_info"]["prompt_tokens"], reply["output_ids"]) == (len(prompt), expected)
        return prompt + expected

    return check


def test_turns_form_a_tree_and_reuse_the_cache(session, check):
    root = session.say(FIRST)
    so_far = check(root, FIRST)
    left, right = session.say(SECOND, root), session.say(THIRD, root, stream=True)[-1]
    check(session.say(THIRD, left), check(left, so_far + SECOND) + THIRD)
    check(session.say(FIRST, right), check(right, so_far + THIRD) + FIRST)
    assert left["meta_info"]["cached_tokens"] >= 64
    check(session.say(SECOND), SECOND)


@pytest.mark.parametrize(
    ("place", "num_kept"),
    [
        ({"offset": 0}, 77),
        ({"offset": 40}, 40),
        ({"offset": -1}, 76),
        ({"offset": 500}, 77),
        ({"offset": -500}, 0),
        ({"drop_previous_output": True}, 71),
        ({"drop_previous_output": True, "offset": -2}, 69),
    ],
)
def test_a_turn_keeps_what_it_says_of_the_one_before(session, check, place, num_kept):
    root = session.say(FIRST, place=place)
    turn = session.say(SECOND, root, place)
    so_far = check(turn, check(root, FIRST)[:num_kept] + SECOND)
    check(session.say(THIRD, turn), so_far + THIRD)


def test_text_stop_strings_truncation_and_an_empty_turn(session, check):
    tokenize = session.fleet.client.tokenize
    only_a = {"logit_bias": {str(tokenize("a")[0]): 100}, "stop": "aaa"}
    root = session.say("Hello", sampling=only_a)
    assert root["text"] == ""
    turn = session.say(" again", root)
    so_far = check(turn, tokenize("Helloaaa again"))
    for nothing in ("", []):
        check(session.say(nothing, turn), so_far)
    cut = session.say(THIRD, turn, sampling={"truncate_prompt_tokens": 13})
    check(session.say(SECOND, cut), check(cut, so_far[-4:] + THIRD) + SECOND)


def test_a_turn_may_only_read_its_prompt(session, check):
    prompt = random_prompt(70, seed=9001)
    root = session.say(prompt, sampling={"max_new_tokens": 0})
    assert root["output_ids"] == []
    turn = session.say(SECOND, root, return_logprob=True, logprob_start_len=69)
    check(turn, prompt + SECOND)
    assert turn["meta_info"]["cached_tokens"] >= 64
    scored = [token_id for _, token_id, _ in turn["meta_info"]["input_token_logprobs"]]
    assert scored == prompt[69:] + SECOND


@pytest.mark.parametrize(
    "sampling",
    [
        RANDOM | {"n": 3},
        RANDOM | {"n": 2, "best_of": 4},
        {"n": 2, "beam_width": 3},
        {"n": 2, "beam_width": 4, "max_new_tokens": 1},
    ],
)
def test_each_sequence_can_be_continued(session, check, sampling):
    replies = session.say(SECOND, sampling=sampling, rid="a")
    assert [reply["meta_info"]["id"] for reply in replies[:2]] == ["a", "a_1"]
    for reply in replies:
        check(session.say(THIRD, reply), SECOND + reply["output_ids"] + THIRD)


@pytest.mark.parametrize("rid", [None, "same", ["one", "two"]])
def test_each_prompt_of_a_batch_is_a_turn(session, check, rid):
    roots = session.say([FIRST, SECOND], rid=rid)
    body = session.body([THIRD, THIRD])
    body["session_params"] = [{"id": session.id, "rid": r["meta_info"]["id"]} for r in roots]
    turns = session.fleet.http("/generate", body)[1]
    for prompt, root, turn in zip([FIRST, SECOND], roots, turns, strict=True):
        check(turn, check(root, prompt) + THIRD)


def test_replace_forgets_the_later_turns(session):
    gone = (404, "session_params.rid")
    root, other = session.say(FIRST), session.say(SECOND)
    child = session.say(SECOND, root)
    grandchild = session.say(THIRD, child)
    assert session.refusal(THIRD, root, {"replace": True}, {"top_p": 2}) == (400, "top_p")
    session.say(THIRD, grandchild)  # a refused request replaced nothing
    new = session.say(THIRD, root, {"replace": True})
    assert [session.refusal(THIRD, turn) for turn in (child, grandchild)] == [gone] * 2
    session.say(THIRD, other)
    session.say(THIRD, place={"replace": True})
    assert [session.refusal(THIRD, turn) for turn in (root, other, new)] == [gone] * 3


def test_only_replace_continues_a_running_turn_and_aborts_it(session, oracle):
    client, options = session.fleet.client, {"ignore_eos": True, "max_tokens": 4000}
    running = client.generate(FIRST, session_params={"id": session.id}, **options)
    next(result for result in running if len(result.outputs[0].token_ids) >= 3)
    place = {"id": session.id, "rid": running.rid, "offset": len(FIRST) + 3}
    with pytest.raises(RequestError, match="still runs"):
        client.generate(SECOND, session_params=place).result()
    options |= {"max_tokens": 6, "echo": True}
    turn = client.generate(SECOND, session_params=place | {"replace": True}, **options).result()
    assert running.result().outputs[0].finish_reason == "cancelled"
    prompt = FIRST + running.outputs[0].token_ids[:3] + SECOND
    expected = oracle.generate(make_request(prompt, 6)).output_token_ids[:]
    assert turn.outputs[0].token_ids == prompt + expected


def test_a_turn_that_was_hung_up_on_keeps_its_tokens_so_far(session, check):
    body = session.body(FIRST, sampling={"max_new_tokens": 4000}, stream=True)
    connection = http.client.HTTPConnection(HOST, session.fleet.port)
    connection.request("POST", "/generate", json.dumps(body))
    with connection.getresponse() as response:
        event = json.loads(response.readline().removeprefix(b"data: "))
    connection.close()
    prompt = FIRST + event["output_ids"]
    body = session.body(SECOND, event, {"offset": len(prompt)})

    def answer_once_it_has_ended():
        status, reply = session.fleet.http("/generate", body)
        return status == 200 and reply

    check(wait_until(answer_once_it_has_ended), prompt + SECOND)


def test_a_turn_needs_the_salt_of_the_one_before(session):
    plain, salted = session.say(SECOND, cache_salt=""), session.say(SECOND, cache_salt="a")
    for root, salt in ((plain, "a"), (salted, "b"), (salted, None)):
        assert session.refusal(THIRD, root, cache_salt=salt) == (400, "cache_salt")
    session.say(THIRD, plain)
    session.say(THIRD, salted, extra_key="a")


def test_what_a_session_cannot_do_is_refused_by_name(session):
    fleet, place = session.fleet, {"id": session.id}
    root = session.say(random_prompt(4000, seed=1), sampling={"max_new_tokens": 0})
    assert session.refusal([1] * 100, root) == (400, "input_ids")
    assert session.refusal([1], sampling={"position_ids": [3]}) == (400, "position_ids")
    assert session.refusal([1], place={"ofset": 1}) == (400, "session_params.ofset")
    assert session.refusal([1], place={"id": "other"}) == (404, "session_params.id")
    too_many = {"n": 128, "max_new_tokens": 4090}
    assert session.refusal([1], sampling=too_many) == (400, "session_params.id")
    for route, body, status, param in (
        ("/open_session", {"session_id": session.id}, 400, "session_id"),
        ("/open_session", {"session_id": ""}, 400, "session_id"),
        ("/open_session", {"streaming": True}, 400, "streaming"),
        ("/open_session", {"timeout": 1e6}, 400, "timeout"),
        ("/close_session", {"session_id": "other"}, 404, "session_id"),
        ("/v1/completions", {"prompt": "a", "session_params": place}, 400, "session_params"),
    ):
        got, reply = fleet.http(route, body)
        assert (got, reply["error"]["param"]) == (status, param)
    for name, value in (("request_type", "context_only"), ("resume", [{"output_token_ids": [1]}])):
        with pytest.raises(RequestError, match=f"{name} cannot be used with session_params"):
            fleet.client.generate([1], session_params=place, **{name: value}).result()


def test_the_client_echoes_and_scores_the_whole_prompt(tiny_fleet):
    client = tiny_fleet.client
    assert client.open_session("mine") == "mine"
    client.generate("Hello", max_tokens=0, label="a", session_params={"id": "mine"}).result()
    options = {"max_tokens": 2, "echo": True, "prompt_logprobs": 1}
    place = {"id": "mine", "rid": "a"}
    turn = client.generate(" you", session_params=place, **options).result()
    assert turn.outputs == client.generate("Hello you", **options).result().outputs
    client.close_session("mine")
    with pytest.raises(RequestError, match="no open session") as caught:
        client.generate(" you", session_params=place).result()
    assert caught.value.status == StatusCode.NOT_FOUND
