import pytest
import trustme
from grpc import StatusCode

from splitserve.cluster.local import check_transports, count_workers
from splitserve.core.config.loading import load_settings
from splitserve.core.security.keys import read_key
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.router.frontend.access import RouterAccess, check_closed
from splitserve.worker.state.access import read_access


def router_access(*sets):
    return RouterAccess(load_settings(sets=sets).router)


def test_beyond_loopback_admin_calls_need_an_admin_key(monkeypatch):
    router_access().check_admin(b"")
    with pytest.raises(RequestError, match="SPLITSERVE_ADMIN_KEY") as caught:
        router_access("hostname=0.0.0.0").check_admin(b"Bearer guess")
    assert caught.value.status == StatusCode.PERMISSION_DENIED
    monkeypatch.setenv("SPLITSERVE_ADMIN_KEY", "key")
    router_access("hostname=0.0.0.0").check_admin(b"bearer key")


def test_an_api_key_makes_no_admin_even_on_loopback(monkeypatch):
    monkeypatch.setenv("SPLITSERVE_API_KEY", "api")
    for authorization in (b"", b"Bearer api"):
        with pytest.raises(RequestError, match="SPLITSERVE_ADMIN_KEY"):
            router_access().check_admin(authorization)


@pytest.mark.parametrize("host", ["0.0.0.0", "'::'", "192.0.2.1", "llm.example", "''"])
def test_beyond_loopback_a_router_needs_a_key_a_clients_certificate_or_insecure(monkeypatch, host):
    def check(*sets, insecure=False):
        check_closed(load_settings(sets=[f"hostname={host}", *sets]).router, insecure)

    monkeypatch.setenv("SPLITSERVE_ADMIN_KEY", "admin")
    with pytest.raises(SetupError, match=r"SPLITSERVE_API_KEY.*client_ca_file.*--insecure"):
        check("tls={cert_file: a, key_file: b}")
    check("tls={cert_file: a, key_file: b, client_ca_file: c}")
    check(insecure=True)
    monkeypatch.setenv("SPLITSERVE_API_KEY", "api")
    check()


def test_a_worker_is_not_left_open_beside_an_api_key(monkeypatch):
    monkeypatch.setenv("SPLITSERVE_API_KEY", "api")
    settings = load_settings().workers["mixed"]
    with pytest.raises(SetupError, match=r"SPLITSERVE_CLUSTER_KEY.*--insecure"):
        read_access(settings, "127.0.0.1", insecure=False)
    assert not read_access(settings, "127.0.0.1", insecure=True).cluster_key


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        *(([f"cache_transceiver_config.backend={b}"], f"is {b},") for b in ("UCX", "UCXX", "NIXL")),
        (["tensor_parallel_size=2", "ranks_per_host=1"], "ranks_per_host"),
    ],
)
def test_what_cluster_tls_cannot_encrypt_needs_a_trusted_fabric(tmp_path, sets, words):
    pem = tmp_path / "pem"
    trustme.CA().issue_cert("a.example").private_key_and_cert_chain_pem.write_to_path(pem)
    sets = [*sets, *(f"cluster_tls.{name}_file={pem}" for name in ("ca", "cert", "key"))]
    settings = load_settings(sets=sets)
    with pytest.raises(SetupError, match=f"{words}.*cluster_tls.trusted_fabric"):
        read_access(settings.workers["mixed"], "127.0.0.1", insecure=True)
    with pytest.raises(SetupError, match=words):
        check_transports(settings, count_workers(settings))
    trusting = load_settings(sets=[*sets, "cluster_tls.trusted_fabric=true"]).workers["mixed"]
    assert not read_access(trusting, "127.0.0.1", insecure=False).channels.must_encrypt


def test_beyond_loopback_a_worker_needs_a_cluster_key_or_insecure(monkeypatch):
    settings = load_settings().workers["mixed"]
    with pytest.raises(SetupError, match="SPLITSERVE_CLUSTER_KEY"):
        read_access(settings, "0.0.0.0", insecure=False)
    assert not read_access(settings, "0.0.0.0", insecure=True).cluster_key
    monkeypatch.setenv("SPLITSERVE_CLUSTER_KEY", "5ecret")
    access = read_access(settings, "0.0.0.0", insecure=False)
    assert access.channels.key == "5ecret"
    assert "5ecret" not in repr(access)


@pytest.mark.parametrize(
    ("value", "content", "words"),
    [
        ("5ecret", b"5ecret", "both set"),
        ("two 5ecret words", None, "no spaces"),
        (" ", None, "holds no key"),
        (None, b"\n", "holds no key"),
        (None, "5ecret".encode("utf-16"), "ASCII"),
    ],
)
def test_a_bad_key_is_refused_and_not_shown(monkeypatch, tmp_path, value, content, words):
    if value is not None:
        monkeypatch.setenv("SPLITSERVE_API_KEY", value)
    if content is not None:
        (tmp_path / "key").write_bytes(content)
        monkeypatch.setenv("SPLITSERVE_API_KEY_FILE", str(tmp_path / "key"))
    with pytest.raises(SetupError, match=words) as caught:
        read_key("API")
    assert "5ecret" not in str(caught.value)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"cert_file": "cert"}, "go together"),
        ({"client_ca_file": "cert"}, "needs cert_file"),
        ({"cert_file": "absent", "key_file": "key"}, "Cannot read .*absent"),
        ({"cert_file": "cert", "key_file": "other"}, "not a PEM certificate and its key"),
        ({"cert_file": "cert", "key_file": "key", "client_ca_file": "key"}, "no PEM certificate"),
    ],
)
def test_bad_certificates_are_refused_at_the_start(tmp_path, files, words):
    ours, other = (trustme.CA().issue_cert("a.example") for _ in range(2))
    ours.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    ours.private_key_pem.write_to_path(tmp_path / "key")
    other.private_key_pem.write_to_path(tmp_path / "other")
    with pytest.raises(SetupError, match=words):
        router_access(*(f"tls.{key}={tmp_path / name}" for key, name in files.items()))
