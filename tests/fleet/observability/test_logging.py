"""Request lines, dumps and their replay."""

import contextlib
import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
import tiny
from fleets import Router, make_request, wait_until
from typer.testing import CliRunner

from splitserve.cli.main import app
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.inference_pb2 import SamplingConfig
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest

OFF = {"log_requests": False, "log_requests_level": 0, "dump_requests_folder": ""}


@pytest.fixture
def configure(tiny_fleet):
    def call(**body):
        status, reply = tiny_fleet.http("/admin/configure_logging", body)
        assert (status, reply.get("ok")) == (200, True), reply
        return reply

    yield call
    call(log_level="info", **OFF)


def post(fleet, **body):
    """Returns the request's id."""
    try:
        response = urllib.request.urlopen(f"{fleet.url}/v1/completions", json.dumps(body).encode())
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.headers["x-request-id"]


def lines_about(fleet, request_id, count):
    def lines():
        return [line for line in fleet.log.splitlines() if request_id in line]

    wait_until(lambda: len(lines()) >= count)
    return lines()


def read_dump(folder):
    lines = [line for path in Path(folder).iterdir() for line in path.read_text().splitlines()]
    return sorted(map(json.loads, lines), key=lambda line: line["arrival_time"])


def test_every_server_logs_a_request_by_its_id_and_its_prompt_only_if_asked(tiny_fleet, configure):
    def router_s_line(**settings):
        configure(**settings)
        request_id = post(tiny_fleet, prompt="priv4te\n" + "x" * 300 + "3nd", ignore_eos=True)
        lines = lines_about(tiny_fleet, request_id, 3)
        assert all(f" INFO [request {request_id}] Ended. " in line for line in lines)
        assert len(lines) == 3
        return next(line for line in lines if 'server="router"' in line)

    unlogged = post(tiny_fleet, prompt="priv4te")
    line = router_s_line(log_requests=True, log_level="ERROR")
    assert 'outcome="length" prompt_tokens=311' in line and "seed" not in line
    assert "seed" in router_s_line(log_requests_level=1)
    assert "priv4te" not in tiny_fleet.log and f"{unlogged}] Ended" not in tiny_fleet.log
    line = router_s_line(log_requests_level=2)
    assert 'prompt="priv4te\\nxxx' in line and "3nd" not in line
    assert router_s_line(log_requests_level=3).endswith('x3nd"')


@pytest.mark.parametrize(
    ("path", "body", "fields"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "t3xt"}], "temperature": -1},
            'route="/v1/chat/completions" status=400 error="INVALID_ARGUMENT" param="temperature"',
        ),
        ("/v1/messages", "t3xt", 'route="/v1/messages" status=400 error="INVALID_ARGUMENT"'),
        ("/v1/models/t3xt", None, 'route="/v1/models/{name:path}" status=404 error="NOT_FOUND"'),
        ("/tokenize", None, 'route="/tokenize" status=405'),
        ("/t3xt", {}, "status=404"),
        ("/admin/flush_cache", {}, 'route="/admin/flush_cache" status=403 error="PERMISSION_'),
    ],
)
def test_a_refusal_has_a_line_with_none_of_its_text(tiny_fleet, configure, path, body, fields):
    def refused():
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(tiny_fleet.url + path, data, {"forwarded": "t3xt"})
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(request)
        with caught.value as response:
            return response.headers["x-request-id"]

    unlogged = refused()
    configure(log_requests=True, log_requests_level=3)
    (line,) = lines_about(tiny_fleet, refused(), 1)
    assert f'] Refused. server="router" {fields}' in line
    assert "t3xt" not in line and unlogged not in tiny_fleet.log


@pytest.mark.parametrize(
    ("method", "data", "fields"),
    [
        ("Generate", make_request([1], -1).SerializeToString(), ' param="max_tokens"'),
        ("Abort", b"", ' param="request_id"'),
        ("Embed", b"t3xt", ' param="request"'),
        ("t3xt", b"", None),
    ],
)
def test_a_refusal_over_grpc_has_a_line_too(tiny_fleet, configure, method, data, fields):
    configure(log_requests=True)
    route, worker = f"/splitserve.v1.Inference/{method}", tiny_fleet.workers("context")[0]
    end = f'route="{route}" error="INVALID_ARGUMENT"{fields}' if fields else 'error="UNIMPLEMENTED"'
    for server, address in (("router", tiny_fleet.address), (worker["id"], worker["address"])):
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
            list(channel.unary_stream(route)(data))
        request_id = dict(caught.value.trailing_metadata())["x-request-id"]
        (line,) = lines_about(tiny_fleet, request_id, 1)
        assert line.endswith(f'] Refused. server="{server}" {end}')


def test_one_worker_can_be_set_alone(tiny_fleet, configure):
    reply = configure(worker=tiny_fleet.workers("context")[0]["id"], log_requests=True)
    assert (reply["router"], len(reply["workers"])) == (None, 1)
    response = AdminStub(tiny_fleet.channel).ConfigureLogging(ConfigureLoggingRequest())
    states = [response.router, *(outcome.logging for outcome in response.workers)]
    assert [state.log_requests for state in states] == [False, True, False]


@pytest.mark.parametrize(
    "body",
    [
        {"log_level": "loud"},
        {"log_requests_level": 4},
        {"dump_requests_threshold": 0},
        {"dump_requests_folder": "../outside"},
        {"dump_requests_folder": "a\0b"},
        {"crash_dump_folder": "crashes"},
    ],
)
def test_a_bad_call_names_its_field_and_changes_nothing(tiny_fleet, configure, body):
    before = configure()
    status, reply = tiny_fleet.http("/admin/configure_logging", {"log_requests": True} | body)
    assert (status, [reply["error"]["param"]]) == (400, list(body))
    assert configure() == before


def test_a_replay_sends_what_was_dumped(tiny_fleet, configure, tmp_path):
    @contextlib.contextmanager
    def dumped(name):
        folder = Path(configure(dump_requests_folder=name)["router"]["dump_requests_folder"])
        yield folder
        configure(dump_requests_folder="")

    with dumped("first") as first:
        sampling = {"temperature": 0.7, "top_k": 9, "seed": 2**64 - 2, "presence_penalty": 1}
        post(tiny_fleet, prompt="Some text", cache_salt="5ecret", rid="5ecret", **sampling)
        post(tiny_fleet, prompt=[5, 6, 7], logit_bias={tiny.EOS: 100}, min_tokens=3, max_tokens=99)
        post(tiny_fleet, prompt="Digits", response_format={"type": "regex", "regex": "[0-9]{6}"})
        tiny_fleet.generate(make_request([9] * 70, 4, sampling_config=SamplingConfig(top_p=0.5)))
    (file,) = first.iterdir()  # the router's, and no worker's
    assert (file.stat().st_mode & 0o777, "5ecret" in file.read_text()) == (0o600, False)
    originals = read_dump(first)
    assert [line["output_tokens"] for line in originals][1:] == [4, 7, 4]
    shutil.copy(file, tmp_path)
    with (tmp_path / file.name).open("a") as copy:
        copy.write(file.read_text()[:150])

    for name, url in (("http", tiny_fleet.url), ("grpc", f"grpc://{tiny_fleet.address}")):
        with dumped(name) as again:
            flags = ["--url", url, "--trace", tmp_path, "--warm-up", 0, "--json", tmp_path / "out"]
            assert CliRunner().invoke(app, ["bench", *map(str, flags)]).exit_code == 0
        report = json.loads((tmp_path / "out").read_text())
        assert report["notes"] == ["Left out lines that were cut off at the end of a file: 1."]
        times_s = [line["arrival_time"] - originals[0]["arrival_time"] for line in originals]
        scheduled_s = [request["scheduled_s"] for request in report["results"][0]["requests"]]
        assert scheduled_s == pytest.approx(times_s, abs=1e-3)
        replays = {tuple(line["input_token_ids"]): line for line in read_dump(again)}
        replays = [replays[tuple(line["input_token_ids"])] for line in originals]
        for original, replay in zip(originals, replays, strict=True):
            assert replay["output_tokens"] == original["output_tokens"]
            had, has = original["settings"], replay["settings"]
            one = {"num_return_sequences": 1}
            assert (had["sampling_config"] | one).items() <= (has["sampling_config"] | one).items()
            assert all(had.get(k) == has.get(k) for k in ("logit_bias", "guided_decoding_params"))
        scopes = [line["cache_scope"] for line in replays]
        assert scopes[0] != scopes[1] == scopes[2] == scopes[3]


def test_a_worker_dumps_the_requests_that_come_straight_to_it(oracle):
    call = AdminStub(oracle.channel).ConfigureLogging
    (outcome,) = call(ConfigureLoggingRequest(dump_requests_folder="own")).workers
    oracle.generate(make_request([1, 2, 3], 5))
    call(ConfigureLoggingRequest(dump_requests_folder=""))
    (line,) = read_dump(outcome.logging.dump_requests_folder)
    assert (line["input_token_ids"], line["output_tokens"]) == ([1, 2, 3], 5)


def test_with_json_logs_all_that_up_prints_is_json(tmp_path, with_plugins):
    sets = ["log_format=json", "log_requests=true", "dump_requests_folder=d", "backend=pytorch"]
    flags = [f"--set={pair}" for pair in sets]
    with Router("up", tiny.write_model(tmp_path), "--mixed", 1, *flags, env=with_plugins) as fleet:
        body = {"prompt": [1], "logits_post_processor_name": "noisy", "odd\nfield": 1}
        request_id = post(fleet.ready(), **body)
        about = [json.loads(line) for line in lines_about(fleet, request_id, 4)]
        assert fleet.http("/admin/configure_logging", {})[1]["router"]["dump_requests_folder"]
        lines = [json.loads(line) for line in fleet.log.splitlines()]
    said = {(line["role"], line["message"]) for line in about if line["request_id"] == request_id}
    assert said >= {
        ("router", "Ignoring the request field 'odd\\nfield'."),
        ("mixed", "The logits processor noisy failed with ValueError."),
        ("mixed", "Ended."),
        ("router", "Ended."),
    }
    assert lines[0]["message"] == "The setting backend has no effect here."
    assert [line["url"] for line in lines if "is ready, serving" in line["message"]] == [fleet.url]
    strays = {(line["role"], line["message"]) for line in lines if line["logger"] == "stderr"}
    assert strays >= {("mixed", "{from Python"), ("mixed", "{from C")}
