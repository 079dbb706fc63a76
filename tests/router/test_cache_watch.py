"""Merging cache events, from made-up workers."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest
from fleets import HOST
from grpc import StatusCode

from splitserve.core.config.limits import MAX_CACHE_WATCHES
from splitserve.core.config.loading import load_settings
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.inference_service import INFERENCE, InferenceService
from splitserve.core.serving.inflight_limiter import InflightLimiter
from splitserve.core.serving.rpc import RpcServer
from splitserve.core.utils.errors import RequestError, unavailable
from splitserve.router.admin import watches as watches_module
from splitserve.router.admin.watches import CacheWatches, StepWatches
from splitserve.router.registry.worker_registry import WorkerRegistry
from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.inference_pb2_grpc import InferenceStub
from splitserve.v1.worker_pb2 import WorkerInfo
from splitserve.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

FREEZE = "freeze"


class ScriptedWorker(WorkerServicer):
    """Each call follows the next script, of event ids and then perhaps a status or a freeze."""

    role, state, host_name, url = "mixed", "ready", None, ""

    def __init__(self, name, *scripts, num_hashes=1):
        self.info = WorkerInfo(id=name)
        self.positions, self.num_written = [], 0
        self._scripts, self._hashes = iter(scripts), range(num_hashes)

    async def WatchCache(self, request, context):
        self.positions.append(dict(request.after_event_ids))
        for step in next(self._scripts, [FREEZE]):
            if step == FREEZE:
                await asyncio.Future()
            elif isinstance(step, StatusCode):
                await context.abort(step, "no events here")
            event = {"event_id": step, "removed": {"block_hashes": self._hashes}}
            await context.write(WatchCacheResponse(worker_id=self.info.id, events=[event]))
            self.num_written += 1


@pytest.fixture(autouse=True)
def looks_often(monkeypatch):
    monkeypatch.setattr(watches_module, "_POLL_S", 0.01)


def with_watches(workers, test):
    async def main():
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(30):
            for worker in workers:
                server = grpc.aio.server()
                add_WorkerServicer_to_server(worker, server)
                worker.address = f"{HOST}:{server.add_insecure_port(f'{HOST}:0')}"
                await server.start()
                stack.push_async_callback(server.stop, None)
            registry = WorkerRegistry(load_settings(), None)
            registry.workers = workers
            await test(CacheWatches(registry))

    asyncio.run(main())


def brief(response):
    return response.worker_id, response.events[-1].event_id


async def once(watches, **fields):
    return [brief(each) async for each in watches.watch(WatchCacheRequest(once=True, **fields))]


def test_once_leaves_out_a_lost_worker_unless_that_would_mislead():
    lost = [StatusCode.UNAVAILABLE]
    good, down = ScriptedWorker("good", [4, 5], [6]), ScriptedWorker("down")
    dying = ScriptedWorker("dying", lost, [0, *lost], [StatusCode.FAILED_PRECONDITION])
    down.state = "down"

    async def test(watches):
        assert await once(watches, after_event_ids={"good": 3}) == [("good", 4), ("good", 5)]
        assert (good.positions, dying.positions) == ([{"good": 3}], [{}])
        for fields, status in (
            ({}, StatusCode.UNAVAILABLE),
            ({"worker": "dying"}, StatusCode.FAILED_PRECONDITION),
            ({"worker": down.address}, StatusCode.UNAVAILABLE),
            ({"worker": "other"}, StatusCode.NOT_FOUND),
        ):
            with pytest.raises(RequestError) as caught:
                await once(watches, **fields)
            assert caught.value.status == status

    with_watches([good, down, dying], test)


def test_a_watch_goes_on_through_breaks_and_restarts_until_the_router_stops():
    lost = StatusCode.UNAVAILABLE
    worker = ScriptedWorker("old", [0, lost], [0, 7, lost], [8, FREEZE], [1, FREEZE])

    async def test(watches):
        stream = watches.watch(WatchCacheRequest(worker="old", after_event_ids={"old": 2}))
        assert [brief(await anext(stream))[1] for _ in range(4)] == [0, 0, 7, 8]
        assert worker.positions == [{"old": 2}, {}, {"old": 7}]  # half a snapshot is no position
        worker.state = "down"
        await asyncio.sleep(0.1)
        worker.state, worker.info = "ready", WorkerInfo(id="new")
        assert brief(await anext(stream)) == ("new", 1)
        watches.end_all(unavailable("Stopped."))
        with pytest.raises(RequestError, match="Stopped"):
            await anext(stream)

    with_watches([worker], test)


def test_a_slow_reader_holds_up_the_worker_and_loses_nothing():
    worker = ScriptedWorker("w", range(1, 1001), num_hashes=1 << 14)  # 128 MiB

    async def test(watches):
        async with contextlib.aclosing(watches.watch(WatchCacheRequest())) as stream:
            await anext(stream)
            num_written = 0
            while worker.num_written > num_written:
                num_written = worker.num_written
                await asyncio.sleep(0.2)
            assert num_written < 500
            ids = list(range(2, num_written + 5))
            assert [brief(await anext(stream))[1] for _ in ids] == ids

    with_watches([worker], test)


def test_watches_are_limited_and_a_closed_one_makes_room():
    worker = ScriptedWorker("w")
    worker.state = "down"

    async def test(watches):
        streams = [watches.watch(WatchCacheRequest()) for _ in range(MAX_CACHE_WATCHES)]
        readers = [asyncio.ensure_future(anext(stream)) for stream in streams]
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="reading cache events"):
            await once(watches)
        readers[0].cancel()
        await asyncio.wait(readers[:1])
        assert await once(watches) == []

    with_watches([worker], test)


def test_no_drain_waits_for_a_watch():
    async def test(watches):
        limiter, server = InflightLimiter(), RpcServer(HOST, 0, {})
        service = InferenceService(SimpleNamespace(watch_cache=watches.watch))
        server.add(INFERENCE, limiter, service, StepWatches(None))
        await server.start()
        async with ChannelFactory().open(f"{HOST}:{server.port}") as channel:
            call = InferenceStub(channel).WatchCache(WatchCacheRequest())
            assert brief(await call.read()) == ("w", 1)
            await limiter.wait_until_empty()
        await server.stop()

    with_watches([ScriptedWorker("w", [1, FREEZE])], test)
