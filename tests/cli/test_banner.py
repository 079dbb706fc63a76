"""What `up` prints once it is ready."""

from types import SimpleNamespace

import pytest

from splitserve.cli.common.banner import announce
from splitserve.core.config.loading import load_settings


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ("5ecret", "$SPLITSERVE_API_KEY"),
        ("5ecret tenant=ann", "YOUR_KEY"),
        ("5ecret\nnext-5ecret", "YOUR_KEY"),
    ],
)
def test_the_example_uses_the_variable_only_if_it_is_one_bare_key(monkeypatch, capsys, keys, shown):
    monkeypatch.setenv("SPLITSERVE_API_KEY", keys)
    front = SimpleNamespace(url="http://127.0.0.1:8000", grpc_address="127.0.0.1:8001")
    announce(load_settings().router, "a/b", "text", [front])
    printed = capsys.readouterr().out
    assert f'"authorization: Bearer {shown}"' in printed
    assert "5ecret" not in printed
