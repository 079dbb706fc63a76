"""The key file, and the rule for shares."""

import pytest

from splitserve.core.security.keys import read_key
from splitserve.core.tenancy.shares import Shares
from splitserve.core.tenancy.tenants import EVERYONE, Tenant, salt_of
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.v1.inference_pb2 import Request

A, B = Tenant("a"), Tenant("b")


@pytest.fixture
def read(monkeypatch, tmp_path):
    def read(text, kind="API"):
        (tmp_path / "keys").write_bytes(text.encode())
        monkeypatch.setenv(f"SPLITSERVE_{kind.upper()}_KEY_FILE", str(tmp_path / "keys"))
        return read_key(kind)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "old tenant=search weight=2.5\nnew tenant=search\n",
        "\ufeff# Keys\r\n\r\nold\ttenant=search\r\n  new  Weight = 2.5  TENANT = search  # May",
        'old,tenant="search",weight=2.5\nnew; tenant: search; weight: 2.50;\n',
    ],
)
def test_two_keys_with_one_name_are_one_tenant_however_the_file_is_spelt(read, text):
    key = read(text)
    assert key.values == ("old", "new")
    assert key.check(b"Bearer old") == key.check(b"new") == Tenant("search", 2.5)
    with pytest.raises(RequestError, match="That is not it"):
        key.check(b"search")


def test_a_bare_key_is_a_tenant_of_its_own_wherever_its_line_is(read):
    key = read("#5ecret,1\n5ecret-2 weight=3")
    first, second = key.check(b"#5ecret,1"), key.check(b"5ecret-2")
    assert first.name != second.name and (first.weight, second.weight) == (1, 3)
    assert "5ecret" not in first.name + second.name + repr(key)
    assert read("5ecret-2").check(b"5ecret-2").name == second.name


def test_only_an_api_key_is_a_tenants(read):
    assert read("5ecret", "admin").check(b"5ecret") == EVERYONE
    with pytest.raises(SetupError, match="only an API key"):
        read("5ecret tenant=a", "cluster")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("5ecret search 2", "only tenant=NAME and weight=NUMBER may follow"),
        ("5ecret tennant=search", "only tenant=NAME"),
        ("tenant=search", "the key must come first"),
        ("5ecret tenant=a tenant=b", "twice"),
        ("5ecret tenant=", "1 to 64 letters"),
        ("5ecret tenant=two words", "1 to 64 letters"),
        ("5ecret tenant=5ecret", "must not be the key"),
        ("5ecret weight=0", "from 0.001 to 1000"),
        ("5ecret weight=nan", "from 0.001 to 1000"),
        ("5ecret weight=1,5", "from 0.001 to 1000"),
        ("5ecret tenant=first weight=3", "another weight"),
        ("other tenant=second", "another tenant's too"),
    ],
)
def test_a_bad_line_is_named_by_its_number_and_not_shown(read, line, words):
    with pytest.raises(SetupError, match=f"Line 2 of SPLITSERVE_API_KEY_FILE.*{words}") as caught:
        read(f"other tenant=first weight=2\n{line}")
    assert "5ecret" not in str(caught.value)


def test_no_salt_passes_for_another_tenants():
    pairs = [("", "s"), ("a", "s"), ("as", ""), ("a", ""), ("", ""), ("", "\0a\0s"), ("b", "s")]
    salts = [salt_of(Request(tenant={"name": name}, cache_salt=salt)) for name, salt in pairs]
    assert len(set(salts)) == len(pairs)
    assert salts[0] == "s"  # so that stored blocks keep their hashes


def fill(shares, tenant, capacity):
    while shares.has_room(tenant, capacity):
        shares.add(tenant)
    return shares[tenant]


def test_one_tenant_may_take_it_all_and_another_still_gets_its_share():
    shares, heavy = Shares(), Tenant("heavy", 3)
    assert fill(shares, B, 100) == 100
    assert fill(shares, heavy, 100) == 75
    assert shares.heaviest() == B
    shares.remove(B, 75)
    assert fill(shares, B, 100) == 25
    shares.remove(heavy, 75)
    assert fill(shares, B, 100) == 100
    assert fill(Shares(), A, 0) == 0
