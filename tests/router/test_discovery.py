"""Fleets whose workers are behind a name, or in a file."""

import asyncio
import socket

import pytest

from splitserve.core.config.loading import load_settings
from splitserve.router.registry import discovery
from splitserve.router.registry.discovery import read_urls
from splitserve.router.registry.worker_registry import WorkerRegistry
from splitserve.v1.worker_pb2 import WORKER_STATE_READY, ExchangeResponse, Load

TEXT = "# décode … here\r\n10.0.0.1:1\r\n\r\n  [::1]:2  # IPv6\r\nname:3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_editors_write_it(tmp_path, encoding):
    (path := tmp_path / "urls").write_bytes(TEXT.encode(encoding))
    assert read_urls(path) == ["10.0.0.1:1", "[::1]:2", "name:3"]


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbfa:1\n# caf\xe9\nb:2",
        "a:1 # Ѓ… x\nb:2".encode("cp1251"),
        "a:1\rb:2 #".encode("utf-16") + b"x",
    ],
    ids=["marked utf-8", "cp1251", "cut utf-16"],
)
def test_a_comment_may_hold_any_bytes(tmp_path, data):
    (path := tmp_path / "urls").write_bytes(data)
    assert read_urls(path) == ["a:1", "b:2"]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"a:1\nhttp://a:1", "line 2"), (b"\xff", "line 1"), (b" " * (2 << 20), "MiB")],
    ids=["url", "binary", "large"],
)
def test_a_bad_file_is_refused_by_line(tmp_path, data, words):
    (path := tmp_path / "urls").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        read_urls(path)


def test_a_name_that_stops_resolving_keeps_the_workers_that_answer(monkeypatch):
    found = ["10.0.0.1", "10.0.0.2"]

    async def resolve(host):
        if not found:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return found[:]

    monkeypatch.setattr(discovery, "resolve", resolve)
    monkeypatch.setattr(discovery, "_LOOKUP_INTERVAL_S", 0)
    monkeypatch.setattr(discovery, "_MAX_LOOKUPS_PER_S", 1000)
    registry = WorkerRegistry(load_settings(flags={"mixed_servers.urls": ["fleet:1"]}), None)

    async def until(*hosts):
        async with asyncio.timeout(10):
            while [worker.address for worker in registry.workers] != [f"{h}:1" for h in hosts]:  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    async def follow():
        task = asyncio.create_task(registry._discovery.run())
        await until(*found)
        assert registry.workers[0].host_name == "fleet"
        registry.workers[0].apply_update(ExchangeResponse(load=Load(state=WORKER_STATE_READY)))
        found.clear()
        await until("10.0.0.1")
        assert registry.listing_problems() == ["fleet does not resolve: no answer."]
        assert len(registry.ready("mixed")) == 1
        for last in range(3, 20):
            found[:] = [f"10.0.0.{last}"]
            await until(*found)
        task.cancel()

    asyncio.run(follow())
    assert len(registry.cache_index.views) <= 3  # those that left have given their numbers up
    assert not registry.listing_problems()
