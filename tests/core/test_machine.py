"""A container's limits count, and not only the host's."""

from types import SimpleNamespace

import psutil
import pytest

from splitserve.core.utils import machine


@pytest.mark.parametrize(("limit", "available"), [("1000", 250), ("9000", 5000), ("max", 5000)])
def test_available_memory_is_within_the_containers_limit(tmp_path, monkeypatch, limit, available):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert machine.available_bytes() == 5000
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.current").write_text("900\n")
    (tmp_path / "memory.stat").write_text("file 400\nactive_file 100\ninactive_file 50\n")
    assert machine.available_bytes() == available
