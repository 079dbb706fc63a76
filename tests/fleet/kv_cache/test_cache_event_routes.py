"""Cache events reach a client through the router, the same over HTTP and gRPC."""

import asyncio

import pytest
from grpc import StatusCode
from tiny import random_prompt

from splitserve.client import RequestError


def hashes_in(events):
    stored = (event["data"] for event in events if event["data"]["type"] == "stored")
    return {each for data in stored for each in data["block_hashes"]}


def test_a_first_call_has_a_snapshot_of_every_worker(tiny_fleet):
    tiny_fleet.complete(prompt=random_prompt(70, seed=7301), max_tokens=2)
    tiny_fleet.wait_until_clean()
    status, events = tiny_fleet.http("/kv_cache_events", b"")
    assert status == 200
    for worker in tiny_fleet.workers():
        own = [event for event in events if event["worker"] == worker["id"]]
        assert own[0]["data"]["type"] == "created"
        assert own[0]["data"]["num_blocks_per_cache_level"][0] == worker["blocks"]["total"]
        assert all(event["is_snapshot"] for event in own)
        assert len(hashes_in(own)) >= 2
        again = tiny_fleet.client.cache_events(worker["address"], once=True)
        assert hashes_in(again) == hashes_in(own)


def test_a_watch_goes_on_to_the_changes_until_it_is_closed(tiny_fleet):
    (worker,) = tiny_fleet.workers("context")

    async def first_change(events):
        async for event in events:
            if not event["is_snapshot"] and event["data"]["type"] == "stored":
                return event
        return None

    async def main():
        with tiny_fleet.client.cache_events(worker["id"]) as events:
            assert (await anext(events))["data"]["type"] == "created"
            await tiny_fleet.client.generate(random_prompt(40, seed=7302), max_tokens=1)
            change = await asyncio.wait_for(first_change(events), 20)
            assert (change["worker"], len(change["data"]["block_hashes"])) == (worker["id"], 1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(first_change(events), 0.05)
            assert list(events) == []

    asyncio.run(main())


def test_an_unknown_worker_or_field_is_refused(tiny_fleet):
    for body, expected in (
        ({"worker": "nobody"}, (404, "worker")),
        ({"workers": "a"}, (400, "workers")),
        ({"after": {"a": -1}}, (400, "after.a")),
    ):
        status, reply = tiny_fleet.http("/kv_cache_events", body)
        assert (status, reply["error"]["param"]) == expected
    with pytest.raises(RequestError, match="nobody") as caught:
        next(tiny_fleet.client.cache_events("nobody"))
    assert caught.value.status == StatusCode.NOT_FOUND
