import asyncio
from types import SimpleNamespace

import pytest

from splitserve.core.utils.errors import RequestError
from splitserve.engine.stats.step_log import StepLog
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest
from splitserve.v1.worker_pb2 import Load, WatchLoadRequest, WorkerInfo
from splitserve.worker.rpc import watches as watches_module
from splitserve.worker.rpc.watches import WorkerWatches


def test_watches_are_limited_and_end_at_once_with_the_worker(monkeypatch):
    monkeypatch.setattr(watches_module, "_MAX_WATCHES", 2)
    log = StepLog(4, False)
    worker = SimpleNamespace(load=Load(), info=WorkerInfo(), engine=SimpleNamespace(steps=log))

    async def main():
        watches, messages = WorkerWatches(worker), asyncio.Queue()
        context = SimpleNamespace(write=messages.put)
        calls = (
            watches.WatchLoad(WatchLoadRequest(interval_ms=10**9), context),
            watches.WatchIterationStats(WatchIterationStatsRequest(request_stats=True), context),
        )
        ends = asyncio.gather(*calls, return_exceptions=True)
        for _ in calls:
            await messages.get()
        assert log.lists_requests
        with pytest.raises(RequestError, match="2 callers are watching"):
            await watches.WatchLoad(WatchLoadRequest(), context)
        watches.end()
        assert [end.message for end in await ends] == ["The worker has stopped."] * 2
        assert not log.lists_requests

    asyncio.run(asyncio.wait_for(main(), 30))
