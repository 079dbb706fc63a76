"""Which sites and names may reach a server over HTTP."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import trustme

from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.router.frontend.access import RouterAccess, check_closed
from splitserve.router.http.app import with_keys
from splitserve.worker.state.access import read_access

OTHER = "https://other.example"
ROUTES = ("/v1/completions", "/v1/messages", "/v1/models", "/metrics", "/admin/pause", "/")


def status_of(path, *sets, **headers):
    sent = []

    async def app(scope, receive, send):
        await send({"status": 200})

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    headers = {"host": "127.0.0.1:8000"} | headers
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    access = RouterAccess(load_settings(sets=sets).router)
    guarded = with_keys(app, access, SimpleNamespace(count_refusal=lambda error: None))
    asyncio.run(guarded({"type": "http", "path": path, "headers": pairs}, receive, send))
    return sent[0]["status"]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": OTHER},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:3000", "sec_fetch_site": "same-site"},
        {"sec_fetch_site": "cross-site", "sec_fetch_dest": "image"},
        {"host": "other.example:8000"},
        {"host": "other.example:8000", "origin": "http://other.example:8000"},
        {"host": "other.example", "sec_fetch_site": "same-origin"},
        {"host": "localhost.other.example"},
        {"host": "127.0.0.1.other.example"},
        {"host": "other.example", "authorization": "Bearer any"},
        {"host": "[::1"},
    ],
)
def test_with_no_key_another_site_is_refused_everywhere_but_on_the_probes(headers):
    assert {status_of(route, **headers) for route in ROUTES} == {403}
    assert {status_of(route, **headers) for route in ("/health", "/version")} == {200}


@pytest.mark.parametrize(
    ("sets", "headers"),
    [
        ([], {"host": "LocalHost.:9", "origin": "http://localhost.:9"}),
        ([], {"host": "[::1]:8000", "origin": "http://[::1]:8000"}),
        ([], {"host": "192.0.2.1"}),
        ([], {"host": socket.gethostname()}),
        ([], {"origin": "https://proxy.example", "sec_fetch_site": "same-origin"}),
        ([], {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"}),
        ([f"cors_origins={OTHER}"], {"origin": OTHER}),
        (["cors_origins='*'"], {"origin": OTHER}),
        (["hostname=llm.example"], {"host": "llm.example:8000"}),
        (["allowed_hosts=LLM.example"], {"host": "llm.example", "origin": "https://llm.example"}),
        (["allowed_hosts=['*.example']"], {"host": "a.b.example:1"}),
        (["allowed_hosts='*'"], {"host": "other.example"}),
    ],
)
def test_own_and_allowed_hosts_and_origins_are_served(sets, headers):
    assert {status_of(route, *sets, **headers) for route in ROUTES if "admin" not in route} == {200}


def test_an_allowed_host_is_no_allowed_origin_and_neither_is_an_admin():
    assert status_of("/v1/models", "allowed_hosts='*'", origin=OTHER) == 403
    assert status_of("/v1/models", "cors_origins='*'", host="other.example") == 403
    assert status_of("/admin/pause", "allowed_hosts='*'", host="other.example") == 403
    assert status_of("/admin/pause", "cors_origins='*'", origin=OTHER) == 403


def test_a_key_works_by_any_name(monkeypatch):
    service = {"host": "llm-router.default.svc:8000"}
    monkeypatch.setenv("SPLITSERVE_ADMIN_KEY", "admin")
    for route in ("/metrics", "/admin/pause"):
        assert status_of(route, authorization="admin", **service) == 200
    assert status_of("/metrics", **service) == 403
    monkeypatch.setenv("SPLITSERVE_API_KEY", "api")
    assert status_of("/v1/models", x_api_key="api", **service) == 200
    assert status_of("/v1/models", **service) == 401
    assert status_of("/", **service) == 200


def test_a_certificate_works_by_any_name_but_for_no_other_sites_page(tmp_path):
    trustme.CA().issue_cert("a.example").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    sets = [f"tls.{name}_file={pem}" for name in ("cert", "key", "client_ca")]
    assert status_of("/v1/models", *sets, host="a.example") == 200
    assert status_of("/v1/models", *sets, host="a.example", origin=OTHER) == 403


def test_a_worker_answers_to_its_advertised_name_and_to_those_that_are_allowed():
    settings = load_settings(sets=["allowed_hosts=scraped.example", "cors_origins='*'"])
    origins = read_access(settings.workers["mixed"], "127.0.0.1", False, "ctx-1").origins
    for host in (b"ctx-1:9100", b"scraped.example"):
        origins.check({b"host": host})
    with pytest.raises(RequestError, match="allowed_hosts"):
        origins.check({b"host": b"ctx-2"})
    with pytest.raises(RequestError, match=r"may not call this server\.$"):
        origins.check({b"host": b"ctx-1", b"origin": OTHER.encode()})


@pytest.mark.parametrize("host", ["http://a.example", "a.example:8000", "a*", "''"])
def test_an_allowed_host_that_could_never_match_is_refused(host):
    with pytest.raises(SetupError, match="allowed_hosts cannot have"):
        check_closed(load_settings(sets=[f"allowed_hosts={host}"]).router, insecure=False)
