"""Whatever is sent gets an answer or a refusal, soon, and leaves nothing behind.

Each example has a seed of its own. SPLITSERVE_FUZZ=20 tries twenty times as many.
"""

import base64
import contextlib
import copy
import http.client
import itertools
import json
import os
import random
import re
import select
import socket
import time

import grpc
import pytest
from fleets import HOST, answer, context_only, generation_only, make_request
from good_input import (
    BODIES,
    FIELD_NAMES,
    MESSAGES,
    OPENAI_FEATURES,
    SESSIONS,
    SPLITTABLE_REQUESTS,
    TURN,
)
from google.protobuf.message import DecodeError
from mutations import mutate_bytes, mutate_json, mutate_message
from tiny import random_prompt

from splitserve.router.http.app import _POST_ROUTES
from splitserve.router.http.handoff.tensorrt_llm import params_to_json
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.kv_transfer_pb2 import DataTransceiverState

SCALE = float(os.environ.get("SPLITSERVE_FUZZ", "1"))
ALLOTTED_MS = 100
HANG_S = 20
REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED)
MISSING = re.compile(
    r"session_params|lora_config.task_id \d+ is not cached|The adapter .* is not loaded"
)
GENERATING_ROUTES = ("/v1/completions", "/v1/chat/completions", "/generate")
GENERATING_ROUTES += ("/v1/responses", "/v1/messages")


@pytest.fixture(autouse=True)
def ends_clean(tiny_fleet, oracle):
    ids = [worker["id"] for worker in tiny_fleet.workers()]
    yield
    tiny_fleet.wait_until_clean()
    oracle.wait_until_clean()
    assert [worker["id"] for worker in tiny_fleet.workers()] == ids


@pytest.fixture(autouse=True)
def sessions(tiny_fleet):
    for name in SESSIONS:
        tiny_fleet.client.open_session(name)
    place = {"id": SESSIONS[0]}
    tiny_fleet.client.generate("Hi", max_tokens=2, label=TURN, session_params=place).result()
    yield
    for name in SESSIONS:
        tiny_fleet.http("/close_session", {"session_id": name})


@pytest.fixture
def decoy():
    """An address outside the fleet, which nothing may connect to."""
    with socket.create_server((HOST, 0)) as listener:
        yield f"{HOST}:{listener.getsockname()[1]}"
        assert not select.select([listener], [], [], 0.1)[0], (
            "a server connected to an address outside the fleet"
        )


def for_many_seeds(count, check):
    """Goes on after a failure, since a live server's failures do not shrink and may be several."""
    failures = []
    for seed in range(int(count * SCALE)):
        try:
            check(random.Random(seed))
        except AssertionError as error:
            failures.append(f"seed {seed}: {str(error)[:1500]}")
    assert not failures, "\n".join(failures)


def brief(value):
    return re.sub(r"(?s)(.{1,60}?)\1{9,}", r"\1\1<and so on>", str(value)[:100_000])


def post(fleet, route, data):
    """The status and the text. It frees any lease or session that the reply names."""
    try:
        connection = http.client.HTTPConnection(HOST, fleet.port, timeout=HANG_S)
        with contextlib.closing(connection):
            connection.request("POST", route, data)
            response = connection.getresponse()
            status, text = response.status, response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        raise AssertionError(f"{error!r} for {brief(data)}") from None
    for request_id in set(re.findall(r'"ctx_request_id": ?(\d+)', text)):
        end_lease(fleet, int(request_id))
    if (route, status) == ("/open_session", 200):
        fleet.http("/close_session", {"session_id": json.loads(text)})  # it may have timed out
    documents = [text]
    if text.startswith("event: "):
        documents = re.findall("^data: (.*)", text, re.MULTILINE)
        assert re.search(
            r"^event: (response.(in)?complete|message_stop|error|response.failed)",
            text,
            re.MULTILINE,
        ), brief(data)
    elif "text/event-stream" in response.headers["content-type"]:
        *documents, done, _ = (event.removeprefix("data: ") for event in text.split("\n\n"))
        assert done == "[DONE]", brief(data)
    for document in documents:
        reply = json.loads(document, parse_constant=refuse_constant)
        kind = (reply.get("error") or {}).get("type") if isinstance(reply, dict) else None
        is_failure = kind in ("server_error", "api_error") or '"code":"server_error"' in document
        if status not in (200, 400, 404, 413) or is_failure:
            raise AssertionError(f"{status} {document[:300]} for {brief(data)}")
    return status, text


def refuse_constant(name):
    raise AssertionError(f"the reply has {name}, which is not JSON")


def call(server, method, data, shown):
    """The results, or None if it is refused. It frees any lease that they name."""
    stub = server.channel.unary_stream(f"/splitserve.v1.Inference/{method}")
    start = time.monotonic()
    try:
        replies = list(stub(data, timeout=HANG_S + 1))
    except grpc.RpcError as error:
        is_missing = error.code() == grpc.StatusCode.NOT_FOUND and MISSING.match(error.details())
        if error.code() not in REFUSALS and not is_missing:
            raise AssertionError(f"{error.code()} {error.details()} for {brief(shown)}") from None
        return None
    results = [pb.Response.FromString(reply).result for reply in replies if method == "Generate"]
    for request_id in {result.context_phase_params.req_id for result in results} - {0}:
        end_lease(server, request_id)
    assert time.monotonic() - start < HANG_S, f"it hung on {brief(shown)}"
    assert not results or results[-1].is_final, f"no final result for {brief(shown)}"
    return results


def end_lease(server, request_id):
    server.inference.Abort(pb.AbortRequest(request_id=request_id), timeout=HANG_S)


@contextlib.contextmanager
def handed_off(server, request):
    params = server.results(context_only(request))[-1].context_phase_params
    try:
        yield copy.deepcopy(params)
    finally:
        end_lease(server, params.req_id)


def parse(kind, data):
    with contextlib.suppress(DecodeError):
        return kind.FromString(data)


def crossed(rng, messages):
    """One of them, at times with the settings of others."""
    message = copy.deepcopy(rng.choice(messages))
    for other in map(copy.deepcopy, rng.choices(messages, k=rng.choice([0, 0, 1, 2]))):
        for field, _ in other.ListFields():
            is_prompt = field.name in ("input_token_ids", "prompt", "messages")
            if is_prompt or (field.is_repeated and getattr(message, field.name)):
                other.ClearField(field.name)
        message.MergeFrom(other)
    return message


def mutated(rng, message, skipped=()):
    message = copy.deepcopy(message)
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        mutate_message(rng, message, skipped)
    if isinstance(message, pb.Request) and not 0 < message.allotted_time_ms < ALLOTTED_MS:
        message.allotted_time_ms = ALLOTTED_MS
    return message


def test_the_examples_are_valid_and_cover_every_route(tiny_fleet, request):
    assert BODIES.keys() == {
        route for route in _POST_ROUTES if not route.startswith(("/admin", "/v1/audio"))
    }
    for route, bodies in BODIES.items():
        for body in bodies:
            status, text = post(tiny_fleet, route, json.dumps(body).encode())
            assert status == 200, (body, text)
    for (name, method), messages in MESSAGES.items():
        for message in messages if (name, method) != ("oracle", "Tokenize") else ():
            server = request.getfixturevalue(name)
            assert call(server, method, message.SerializeToString(), message) is not None, message


def test_no_two_features_together_are_a_server_error(tiny_fleet):
    for first, second in itertools.permutations(OPENAI_FEATURES, 2):
        body = {"prompt": "Hello", "max_tokens": 4} | first | second
        post(tiny_fleet, "/v1/completions", json.dumps(body).encode())


@pytest.mark.parametrize("route", BODIES)
def test_no_http_body_is_a_server_error(tiny_fleet, route):
    def check(rng):
        body, is_raw = rng.choice(BODIES[route]), rng.random() < 0.15
        if rng.random() < 0.4:  # features that no example has together
            body = rng.choice(BODIES[route]) | rng.choice(BODIES[route]) | body
        body = dict(body) if is_raw else mutate_json(rng, body, FIELD_NAMES)
        if route in GENERATING_ROUTES:
            body["allotted_time_ms"] = rng.choice([1, *[ALLOTTED_MS] * 9])
        data = json.dumps(body).encode()
        if is_raw:
            data = mutate_bytes(rng, data) if rng.random() < 0.9 else rng.randbytes(50)
        post(tiny_fleet, route, data)

    for_many_seeds(300 if route in GENERATING_ROUTES else 80, check)


@pytest.mark.parametrize(("name", "method"), MESSAGES)
def test_no_grpc_message_is_an_internal_error(request, name, method):
    server = request.getfixturevalue(name)

    def check(rng):
        message = crossed(rng, MESSAGES[name, method])
        message = mutated(rng, message, skipped=["opaque_state"])
        data = message.SerializeToString()
        if rng.random() < 0.2:
            data = mutate_bytes(rng, data)
            message = parse(type(message), data)
        if not (isinstance(message, pb.Request) and message.context_phase_params.opaque_state):
            call(server, method, data, message or data)

    for_many_seeds(400 if method == "Generate" else 80, check)


@pytest.mark.parametrize("name", ["tiny_fleet", "oracle"])
def test_no_change_between_the_phases_is_an_internal_error(request, name):
    """To the request or to its first tokens. The state, which has the address, is left alone."""
    server = request.getfixturevalue(name)

    def check(rng):
        first = rng.choice(SPLITTABLE_REQUESTS)
        with handed_off(server, first) as params:
            if rng.random() < 0.6:
                second = generation_only(first, mutated(rng, params, skipped=["opaque_state"]))
            else:
                second = mutated(rng, generation_only(first, params), skipped=["opaque_state"])
            call(server, "Generate", second.SerializeToString(), second)

    for_many_seeds(100, check)


def forge_state(rng, data, addresses, decoy):
    """Whatever a mutation makes of an address, the state names only `addresses` or the decoy."""
    state = DataTransceiverState.FromString(data)
    match rng.randrange(5):
        case 0 | 1:
            data = mutate_bytes(rng, data)
        case 2 | 3:
            data = mutated(rng, state).SerializeToString()
        case 4:
            ranks = state.comm_state.ranks
            rank = ranks.add() if rng.random() < 0.5 else ranks[0]
            rank.agent_state.connection_info = rng.choice([*addresses, decoy, decoy])
            state.comm_state.self_idx = rng.randint(-2, len(ranks) - 1)
            data = state.SerializeToString()
    state = parse(DataTransceiverState, data)
    for rank in state.comm_state.ranks if state else ():
        if rank.agent_state.connection_info not in ("", decoy, *addresses):
            rank.agent_state.connection_info = decoy
            data = state.SerializeToString()
    return data


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_forged_state_is_refused_or_gives_the_right_answer(tiny_fleet, oracle, decoy, protocol):
    addresses, outcomes = [worker["address"] for worker in tiny_fleet.workers()], set()
    sampling = {"temperature": 1.0, "seed": 7}

    def over_grpc(request, params):
        second = generation_only(request, params)
        results = call(tiny_fleet, "Generate", second.SerializeToString(), second)
        return results and answer(results[0])[:2]

    def over_http(request, params):
        body = sampling | {
            "prompt": request.input_token_ids[:],
            "max_tokens": request.max_tokens,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "disaggregated_params": params_to_json(params) | {"request_type": "generation_only"},
        }
        status, text = post(tiny_fleet, "/v1/completions", json.dumps(body).encode())
        if status != 200:
            return None
        (choice,) = json.loads(text)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def check(rng):
        prompt = random_prompt(rng.choice([3, 40, 70]), seed=rng.getrandbits(32))
        request = make_request(prompt, 4, sampling_config=sampling)
        request.output_config.top_log_probs = 0
        with handed_off(tiny_fleet, request) as params:
            params.opaque_state = forge_state(rng, params.opaque_state, addresses, decoy)
            got = (over_http if protocol == "http" else over_grpc)(request, params)
        outcomes.add(got is None)
        shown = base64.b64encode(params.opaque_state[:1000])
        assert got is None or got == answer(oracle.generate(request))[:2], shown

    for_many_seeds(100, check)
    assert outcomes == {False, True}
