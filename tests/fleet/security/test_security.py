"""Keys and TLS, on a 1P1D fleet that has them all."""

import json
import signal
import ssl
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import openai
import psutil
import pytest
import trustme
from fleets import HOST, Router, answer, make_request, run_command, wait_until
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitserve.client import Client, RequestError
from splitserve.core.serving.channels import ChannelFactory
from splitserve.v1 import admin_pb2, kv_transfer_pb2, worker_pb2
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.inference_pb2_grpc import InferenceStub
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub
from splitserve.v1.worker_pb2_grpc import WorkerStub

API, NEXT_API, ADMIN, CLUSTER = "api-5ecret", "next-5ecret", "admin-5ecret", "cluster-5ecret"
Status = grpc.StatusCode


def issue(folder, name, host):
    """An authority of its own and a certificate from it, as the files that a client takes."""
    authority = trustme.CA()
    certificate = authority.issue_cert(host)
    files = [str(folder / f"{name}-{part}.pem") for part in ("ca", "cert", "key")]
    blobs = (authority.cert_pem, certificate.cert_chain_pems[0], certificate.private_key_pem)
    for blob, path in zip(blobs, files, strict=True):
        blob.write_to_path(path)
    return tuple(files)


@pytest.fixture(scope="module")
def fleet(tiny_model, with_plugins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    front, cluster = issue(folder, "front", HOST), issue(folder, "cluster", "workers.example")
    (folder / "keys").write_bytes(f"\ufeff{API}\r\n\r\n{NEXT_API}\r\n".encode())
    config = {
        "tls": dict(zip(("client_ca_file", "cert_file", "key_file"), front, strict=True)),
        "cluster_tls": dict(zip(("ca_file", "cert_file", "key_file"), cluster, strict=True)),
    }
    config["cluster_tls"]["server_name"] = "workers.example"
    (folder / "fleet.yaml").write_text(json.dumps(config))
    env = {"SPLITSERVE_API_KEY_FILE": str(folder / "keys"), "SPLITSERVE_ADMIN_KEY": ADMIN}
    env |= {"SPLITSERVE_CLUSTER_KEY": CLUSTER} | with_plugins
    with Router("up", tiny_model, "-c", folder / "fleet.yaml", env=env, forks=False) as router:
        router.wait_for_log("splitserve is ready")
        fleet = SimpleNamespace(router=router, front=front, cluster=cluster, folder=folder)
        fleet.url = router.url.replace("http", "https")
        info = call(fleet, "/cluster_info", API)[1]["current_workers"]
        fleet.metrics_url = info["context_servers"][0]["metrics_url"]
        fleet.worker = info["context_servers"][0]["address"]
        yield fleet
        assert "5ecret" not in router.log
        for process in psutil.Process(router.process.pid).children():
            assert "5ecret" not in " ".join(process.cmdline())


def context_for(ca, cert=None, key=None):
    context = ssl.create_default_context(cafile=ca)
    if cert:
        context.load_cert_chain(cert, key)
    return context


def call(fleet, route, key=None, body=None, files=None, headers=()):
    headers = dict(headers) | ({"authorization": f"Bearer {key}"} if key else {})
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(fleet.url + route, data, headers)
    context = context_for(*files or fleet.front) if fleet.url.startswith("https") else None
    try:
        response = urllib.request.urlopen(request, timeout=60, context=context)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def status_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return Status.OK


def test_a_request_crosses_the_fleet_under_tls(fleet, oracle):
    request = make_request([1, 2, 3], 10)
    with ChannelFactory.for_client(API, fleet.front).open_blocking(fleet.router.address) as channel:
        (response,) = InferenceStub(channel).Generate(request)
    assert answer(response.result) == answer(oracle.generate(request))
    assert response.result.perf_metrics.transport == "grpc"


def test_status_and_doctor_say_why_kv_takes_grpc_under_tls(fleet):
    names = (f"SPLITSERVE_TLS_{name}_FILE" for name in ("CA", "CERT", "KEY"))
    env = dict(zip(names, fleet.front, strict=True)) | {"SPLITSERVE_ADMIN_KEY": ADMIN}
    doctor, status = (run_command(c, "--url", fleet.url, env=env) for c in ("doctor", "status"))
    assert "set cluster_tls.trusted_fabric to true" in doctor.stdout
    assert "over grpc, because cluster_tls is set without trusted_fabric" in status.stdout


@pytest.mark.parametrize(
    ("route", "body", "keys"),
    [
        ("/health", None, {None, "wrong", API, NEXT_API, ADMIN, CLUSTER}),
        ("/v1/models", None, {API, NEXT_API}),
        ("/v1/completions", {"prompt": "a"}, {API, NEXT_API}),
        ("/abort_request", {"rid": "a"}, {API, NEXT_API}),
        ("/cluster_info", None, {API, NEXT_API, ADMIN}),
        ("/perf_metrics", None, {API, NEXT_API, ADMIN}),
        ("/health_generate", None, {API, NEXT_API, ADMIN}),
        ("/kv_cache_events", {}, {API, NEXT_API, ADMIN}),
        ("/open_session", {}, {API, NEXT_API}),
        ("/admin/resume", {}, {ADMIN}),
        ("/admin/check_pulls", {}, {ADMIN}),
    ],
)
def test_each_route_takes_its_own_key(fleet, route, body, keys):
    for key in (None, "wrong", API[:-1], "é", API, NEXT_API, ADMIN, CLUSTER):
        status, reply = call(fleet, route, key, body)
        is_good = key in keys or route == "/health"
        assert status == (200 if is_good else 401)
        assert is_good or reply["error"]["code"] == "invalid_api_key"


def test_metrics_take_a_key_and_a_certificate(fleet):
    def status_of_scrape(url, files, key):
        context = context_for(*files)
        context.check_hostname = False  # the workers' certificate is for `server_name`
        request = urllib.request.Request(url, headers={"authorization": f"Bearer {key}"})
        try:
            response = urllib.request.urlopen(request, timeout=60, context=context)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            assert (b"_steps_total{" in response.read()) == (response.status == 200)
            return response.status

    keys, router = ("", "wrong", CLUSTER, API, ADMIN), f"{fleet.url}/metrics"
    assert [status_of_scrape(router, fleet.front, key) for key in keys] == [401] * 3 + [200] * 2
    on_worker = [status_of_scrape(fleet.metrics_url, fleet.cluster, key) for key in keys]
    assert on_worker == [401] * 2 + [200] * 3
    with pytest.raises(OSError):
        status_of_scrape(fleet.metrics_url, fleet.cluster[:1], API)


def test_each_service_takes_its_own_key(fleet):
    def statuses(address, files, name, make_call):
        def status_with(key):
            channels = ChannelFactory(key, ChannelFactory.for_client(None, files).credentials, name)
            with channels.open_blocking(address) as channel:
                return status_of(lambda: make_call(channel))

        keys = (None, API, ADMIN, CLUSTER)
        return {key for key in keys if status_with(key) != Status.UNAUTHENTICATED}

    calls = {
        "health": lambda c: health_pb2_grpc.HealthStub(c).Check(health_pb2.HealthCheckRequest()),
        "generate": lambda c: list(InferenceStub(c).Generate(make_request([1], 1))),
        "admin": lambda c: AdminStub(c).Resume(admin_pb2.ResumeRequest()),
        "exchange": lambda c: list(WorkerStub(c).Exchange(iter([worker_pb2.ExchangeRequest()]))),
        "connect": lambda c: list(KvTransferStub(c).Connect(iter([]))),
        "read": lambda c: list(KvTransferStub(c).Read(kv_transfer_pb2.ReadRequest())),
    }
    anyone = {None, API, ADMIN, CLUSTER}
    for name, keys in {"health": anyone, "generate": {API}, "admin": {ADMIN}}.items():
        assert statuses(fleet.router.address, fleet.front, None, calls[name]) == keys
    for name, make_call in calls.items():
        keys = {"health": anyone, "admin": {ADMIN, CLUSTER}}.get(name, {CLUSTER})
        assert statuses(fleet.worker, fleet.cluster, "workers.example", make_call) == keys


def test_a_client_needs_a_certificate_from_the_right_authority(fleet):
    front_ca, cluster_ca = fleet.front[0], fleet.cluster[0]
    for files in ((front_ca, None, None), (front_ca, *fleet.cluster[1:])):
        with pytest.raises(OSError):
            call(fleet, "/health", files=files)
    for address, key, name, files in [
        (fleet.router.address, API, None, None),
        (fleet.router.address, API, None, (front_ca, None, None)),
        (fleet.router.address, API, None, (front_ca, *fleet.cluster[1:])),
        (fleet.worker, CLUSTER, "workers.example", None),
        (fleet.worker, CLUSTER, "workers.example", (cluster_ca, None, None)),
        (fleet.worker, CLUSTER, "workers.example", (cluster_ca, *fleet.front[1:])),
    ]:
        channels = ChannelFactory(key, ChannelFactory.for_client(None, files).credentials, name)
        with channels.open_blocking(address) as channel:
            stream = InferenceStub(channel).Generate(make_request([1], 1))
            assert status_of(stream.__next__) == Status.UNAVAILABLE


def test_every_client_can_bring_a_key_and_certificates(fleet):
    http_client = openai.DefaultHttpxClient(verify=context_for(*fleet.front))
    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=API, http_client=http_client)
    assert client.completions.create(model="", prompt="a").choices
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()

    files = dict(zip(("ca_file", "cert_file", "key_file"), fleet.front, strict=True))
    with Client(fleet.router.address, api_key=API, **files) as ours:
        assert ours.generate("a", max_tokens=2).result().outputs[0].token_ids
    with (
        Client(fleet.router.address, **files) as ours,
        pytest.raises(RequestError, match="API key"),
    ):
        ours.generate("a").result()

    env = {f"SPLITSERVE_TLS_{name.upper()}": path for name, path in files.items()}
    assert "Set SPLITSERVE_API_KEY" in run_command("status", "--url", fleet.url, env=env).stderr
    env["SPLITSERVE_API_KEY"] = API
    bench = ["bench", "--requests", 2, "--url"]
    for command in (
        ["chat", "--url", fleet.url, "--max-tokens", 2],
        [*bench, fleet.url],
        [*bench, f"grpcs://{fleet.router.address}"],
    ):
        run = run_command(*command, stdin="Hello\n", env=env)
        assert (run.returncode, "Error" in run.stderr) == (0, False), run.stderr


def test_a_router_says_why_a_worker_refuses_it(fleet):
    config = ("-c", fleet.folder / "fleet.yaml", "--set=tls=null", "--mixed", fleet.worker)
    wrong_authority = f"--set=cluster_tls.ca_file={fleet.front[0]}"
    env = {"SPLITSERVE_CLUSTER_KEY": CLUSTER}
    with (
        Router("router", *config) as keyless,
        Router("router", *config, wrong_authority, env=env) as distrustful,
        Router("router", "--mixed", fleet.worker, env=env) as plain,
    ):
        keyless.wait_for_log("is down: .*SPLITSERVE_CLUSTER_KEY")
        distrustful.wait_for_log("is down: the TLS handshake failed")
        plain.wait_for_log("is down: .*cluster_tls")


def test_prompts_stay_out_of_the_log(fleet):
    prompt = "my 5ecret plan"
    for body in (
        {"prompt": prompt, "logits_post_processor_name": "quote"},
        {"prompt": prompt, "response_format": {"type": "regex", "regex": f"({prompt}"}},
        {"prompt": prompt, "stop": [prompt] * 100},
    ):
        assert call(fleet, "/v1/completions", API, body)[0] in (400, 500)
    fleet.router.wait_for_log("quote failed")
    assert "5ecret" not in fleet.router.log


def test_with_no_admin_key_only_a_local_caller_on_loopback_is_an_admin(tiny_fleet):
    assert call(tiny_fleet, "/admin/resume", body={})[0] == 200
    for header in (
        ("origin", "https://elsewhere.example"),
        ("host", "rebound.example"),
        ("x-forwarded-for", "192.0.2.1"),
    ):
        assert call(tiny_fleet, "/admin/resume", body={}, headers=[header])[0] == 403
    for body, status in (({"worker": "nobody"}, 404), ({"worker": ""}, 404), ({"id": "a"}, 400)):
        assert call(tiny_fleet, "/admin/drain", body=body)[0] == status
    assert {worker["state"] for worker in tiny_fleet.workers()} == {"ready"}


def test_with_no_key_no_other_site_can_use_a_router(tiny_fleet):
    body = {"prompt": "a", "max_tokens": 1}
    for header, setting in (
        (("origin", "https://other.example"), "cors_origins"),
        (("host", "other.example:8000"), "allowed_hosts"),
    ):
        headers = [header, ("content-type", "text/plain")]
        status, reply = call(tiny_fleet, "/v1/completions", body=body, headers=headers)
        assert (status, setting in reply["error"]["message"]) == (403, True)
    own_page = [("origin", tiny_fleet.url)]
    assert call(tiny_fleet, "/v1/completions", body=body, headers=own_page)[0] == 200


def test_with_no_key_no_other_site_can_read_a_workers_metrics(tiny_fleet):
    worker = SimpleNamespace(url=tiny_fleet.workers()[0]["metrics_url"].removesuffix("/metrics"))
    for route in ("/metrics", "/perf_metrics"):
        for header in (("origin", "https://other.example"), ("host", "other.example:9100")):
            status, reply = call(worker, route, headers=[header])
            assert (status, "other.example" in reply["error"]["message"]) == (403, True)
    assert call(worker, "/perf_metrics", headers=[("host", "localhost:9100")])[0] == 200


def test_up_with_an_api_key_leaves_no_worker_or_admin_call_open(tiny_model):
    env = {"SPLITSERVE_API_KEY": API}
    with Router("up", tiny_model, "--mixed", 1, env=env, forks=False) as router:
        router.wait_for_log("splitserve is ready")
        (worker,) = call(router, "/cluster_info", API)[1]["current_workers"]["mixed_servers"]
        with Client(worker["address"]) as client, pytest.raises(RequestError, match="cluster key"):
            client.model_info()
        assert {call(router, "/admin/pause", key, {})[0] for key in (None, API)} == {403}
        psutil.Process(router.process.pid).children()[0].terminate()
        router.num_killed_workers += 1
        router.wait_for_log("was drained. Restarting it.")
        router.process.send_signal(signal.SIGINT)
        wait_until(lambda: router.process.poll() is not None)
