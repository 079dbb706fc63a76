"""What `up --ray` sends to its nodes."""

import pytest

from splitserve.cluster.ray.connection import gather_secrets
from splitserve.core.config.loading import load_settings
from splitserve.core.security.keys import read_key
from splitserve.core.tenancy.tenants import Tenant
from splitserve.core.utils.errors import SetupError

API, ADMIN, CLUSTER = (f"SPLITSERVE_{kind}_KEY" for kind in ("API", "ADMIN", "CLUSTER"))
KEYS = "a-5ecret tenant=ann weight=2\nb-5ecret tenant=bob\n"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    for name in ("HF_TOKEN", "RAY_USE_TLS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "api").write_text(KEYS)
    (tmp_path / "cluster").write_text("c-5ecret")


def gather(*sets, insecure=False):
    return gather_secrets(load_settings(sets=sets), insecure)


@pytest.mark.parametrize("name", [API, ADMIN, CLUSTER, "HF_TOKEN"])
def test_no_secret_crosses_in_the_clear_unless_asked(monkeypatch, name):
    monkeypatch.setenv(name, "5ecret")
    monkeypatch.setenv("RAY_USE_TLS", "0")
    with pytest.raises(SetupError, match=f"^{name} would cross.*RAY_USE_TLS.*--insecure") as caught:
        gather()
    assert "5ecret" not in str(caught.value)
    assert gather(insecure=True)[name] == "5ecret"
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert gather()[name] == "5ecret"


def test_nodes_read_their_own_files(monkeypatch, tmp_path):
    monkeypatch.setenv(f"{API}_FILE", "api")
    monkeypatch.setenv(f"{CLUSTER}_FILE", "cluster")
    assert {name: value for name, value in gather().items() if value} == {
        f"{API}_FILE": str(tmp_path / "api"),
        f"{CLUSTER}_FILE": str(tmp_path / "cluster"),
    }


def test_a_cluster_key_is_generated_in_the_clear_only_for_a_fleet_with_no_guard(monkeypatch):
    assert gather()[CLUSTER] != gather()[CLUSTER]
    with pytest.raises(SetupError, match=f"{CLUSTER}_FILE"):
        gather("cluster_tls={ca_file: a, mutual: false}")
    monkeypatch.setenv(f"{API}_FILE", "api")
    with pytest.raises(SetupError, match=f"{CLUSTER}_FILE"):
        gather()
    assert gather(insecure=True)[CLUSTER]


@pytest.mark.parametrize(("name", "value"), [(API, KEYS), (f"{API}_FILE", "api")])
def test_keys_that_are_sent_keep_their_tenants(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    sent = gather(insecure=True)
    assert sent[f"{API}_FILE"] is None
    monkeypatch.delenv(name)
    monkeypatch.setenv(API, sent[API])
    assert list(read_key("API").tenants.values()) == [Tenant("ann", 2), Tenant("bob")]
