import pytest
import trustme
from grpc import StatusCode

from splitserve.core.config import load_settings
from splitserve.core.errors import RequestError, SetupError
from splitserve.core.keys import read_key
from splitserve.router.access import RouterAccess
from splitserve.worker.access import read_access


def router_access(*sets):
    return RouterAccess(load_settings(sets=sets).router)


def test_beyond_loopback_admin_calls_need_an_admin_key(monkeypatch, caplog):
    router_access().check_admin(b"")
    assert not caplog.text
    with pytest.raises(RequestError, match="SPLITSERVE_ADMIN_KEY") as caught:
        router_access("hostname=0.0.0.0").check_admin(b"Bearer guess")
    assert caught.value.status == StatusCode.PERMISSION_DENIED
    assert "anyone who can reach the router" in caplog.text
    monkeypatch.setenv("SPLITSERVE_ADMIN_KEY", "key")
    router_access("hostname=0.0.0.0").check_admin(b"bearer key")


def test_beyond_loopback_a_worker_needs_a_cluster_key_or_insecure(monkeypatch):
    settings = load_settings().workers["mixed"]
    with pytest.raises(SetupError, match="SPLITSERVE_CLUSTER_KEY"):
        read_access(settings, "0.0.0.0", insecure=False)
    assert not read_access(settings, "0.0.0.0", insecure=True).cluster_key
    monkeypatch.setenv("SPLITSERVE_CLUSTER_KEY", "5ecret")
    access = read_access(settings, "0.0.0.0", insecure=False)
    assert access.dialer.key == "5ecret"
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
