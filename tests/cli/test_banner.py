"""What `up` prints once it is ready."""

import pytest

from splitserve.cli.serve.banner import announce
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
    announce(load_settings().router, "a/b", "text", [("http://127.0.0.1:8000", "127.0.0.1:8001")])
    printed = capsys.readouterr().out
    assert f'"authorization: Bearer {shown}"' in printed
    assert "5ecret" not in printed
