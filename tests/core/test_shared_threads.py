"""No tenant holds every thread, and none learns of another's work from a cache."""

import asyncio
import functools
import threading
import types
from pathlib import Path

import numpy as np
import pytest

from splitserve.core.config.server import MediaConfig
from splitserve.core.multimodal.processor import MediaProcessor
from splitserve.core.tenancy import shared_threads
from splitserve.core.tenancy.shared_threads import SharedThreads, on_cancel, stop_if_cancelled
from splitserve.core.tenancy.tenant_cache import TenantCache
from splitserve.core.tenancy.tenants import Tenant, current_tenant
from splitserve.core.utils.errors import RequestError
from splitserve.router.text.prompts import TextThreads
from splitserve.v1.inference_pb2 import Request
from splitserve.worker.requests.encoding import Encoding

A, B, C = map(Tenant, "abc")


class Work:
    """It holds its thread until it is released."""

    def __init__(self):
        self.has_begun, self.may_end = threading.Event(), threading.Event()

    def __call__(self):
        self.has_begun.set()
        assert self.may_end.wait(60)

    async def begun(self):
        assert await asyncio.to_thread(self.has_begun.wait, 60)


async def start(run, tenant, count):
    works = [Work() for _ in range(count)]
    tasks = [asyncio.create_task(run(tenant, work)) for work in works]
    await asyncio.sleep(0)
    return works, tasks


async def finish(works, tasks):
    for work in works:
        work.may_end.set()
    await asyncio.gather(*tasks)


def as_tenant(run):
    async def run_as(tenant, work):
        current_tenant.set(tenant)
        return await run(work)

    return run_as


def text_lane(num_characters):
    threads = TextThreads(0)
    return as_tenant(lambda work: threads.run(num_characters, work))


@pytest.mark.parametrize(
    ("make", "num_threads"),
    [
        (lambda: SharedThreads(2, "test", 1 << 20).run, 2),
        (lambda: as_tenant(MediaProcessor(MediaConfig()).run_in_thread), 2),
        (lambda: text_lane(2000), 2),
        (lambda: text_lane(1 << 20), 1),
    ],
    ids=["deep", "media", "text", "huge text"],
)
def test_a_tenant_has_all_its_threads_and_another_still_runs_at_once(make, num_threads):
    async def main():
        run = make()
        works, tasks = await start(run, B, 5)
        for work in works[:num_threads]:
            await work.begun()
        assert await asyncio.wait_for(run(A, lambda: "done"), 30) == "done"
        assert sum(work.has_begun.is_set() for work in works) == num_threads
        await finish(works, tasks)

    asyncio.run(main())


def test_threads_go_by_weight():
    async def main():
        run = SharedThreads(8, "test").run
        first = await start(run, C, 8)
        light, heavy = await start(run, A, 8), await start(run, Tenant("heavy", 3), 8)
        await finish(*first)
        for work in (*light[0][:2], *heavy[0][:6]):
            await work.begun()
        assert not any(work.has_begun.is_set() for work in (*light[0][2:], *heavy[0][6:]))
        await asyncio.gather(finish(*light), finish(*heavy))

    asyncio.run(main())


def test_one_thread_gives_each_tenant_time_by_weight(monkeypatch):
    order, heavy = [], Tenant("heavy", 3)
    clock = types.SimpleNamespace(monotonic=lambda: 3.0 * len(order))
    monkeypatch.setattr(shared_threads, "time", clock)

    async def main():
        run = SharedThreads(1, "test", has_spare=False).run
        first = await start(run, C, 1)
        tenants = [B] * 12 + [heavy] * 12
        tasks = [asyncio.create_task(run(t, functools.partial(order.append, t))) for t in tenants]
        await asyncio.sleep(0)
        await finish(*first)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert order[:12].count(heavy) == 9


def test_a_tenant_waits_for_one_of_anothers_inputs_to_be_encoded_and_keeps_its_embedding():
    first, order = Work(), []

    def encode(media):
        first()
        order.append(media.data)
        return np.zeros((1, 4), np.float32)

    encoding = Encoding(types.SimpleNamespace(encode=encode), 4 * 16, Path())

    async def fill(name):
        request = Request(media=[{"data": name}], tenant={"name": name[:1], "weight": 1})
        request.multimodal_input.multimodal_hashes.append(name)
        media = types.SimpleNamespace(places=[[0]], rows={})
        await encoding.fill(media, 0, request)

    async def main():
        names = [b"b%d" % number for number in range(8)]
        tasks = [asyncio.create_task(fill(name)) for name in (*names, b"a")]
        await first.begun()
        await finish([first], tasks)
        await fill(b"a")
        assert order == [names[0], b"a", *names[1:]]

    asyncio.run(main())


def test_cancelled_work_is_dropped_if_it_waits_and_told_if_it_runs():
    running, waiting, steps = Work(), Work(), []

    def work():
        on_cancel(running.may_end.set)
        running()
        steps.append("woken")
        stop_if_cancelled()
        steps.append("went on")

    async def main():
        run = SharedThreads(1, "test").run
        tasks = [asyncio.create_task(run(B, each)) for each in (work, waiting)]
        await running.begun()
        for task in reversed(tasks):
            task.cancel()
            await asyncio.wait([task])
        with pytest.raises(ZeroDivisionError):
            await run(B, lambda: 1 / 0)

    asyncio.run(main())
    assert (steps, waiting.has_begun.is_set()) == (["woken"], False)


def test_a_tenant_that_fills_the_queue_of_texts_is_the_one_that_is_refused():
    async def main():
        run = text_lane(2000)
        queued = await start(run, B, 64)
        with pytest.raises(RequestError, match="64 prompts are waiting"):
            await run(B, lambda: None)
        assert await run(A, lambda: "done") == "done"
        await finish(*queued)

    asyncio.run(main())


def test_a_cache_shows_a_tenant_its_own_entries_and_keeps_its_share():
    cache = TenantCache[int](4)
    cache.put(A, "secret", 1)
    assert cache.get(B, "secret") is None
    for number in range(10):
        cache.put(B, number, number)
        cache.get(B, 0)
    assert cache.get(A, "secret") == 1
    assert [number for number in range(10) if cache.get(B, number) is not None] == [0, 8, 9]
