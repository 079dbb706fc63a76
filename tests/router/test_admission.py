"""Whose turn it is in the router's queue, before one made-up worker."""

import asyncio
import itertools

import pytest

from splitserve.core.config.loading import load_settings
from splitserve.core.serving.request_context import RequestContext
from splitserve.core.tenancy.tenants import Tenant, current_tenant
from splitserve.core.utils.errors import RequestError
from splitserve.router.dispatch.dispatcher import Dispatcher
from splitserve.router.dispatch.routed_request import RoutedRequest
from splitserve.router.registry.worker_registry import WorkerRegistry
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.worker_pb2 import ExchangeResponse, Load, WorkerInfo

A, B = Tenant("a"), Tenant("b")


class Rig:
    def __init__(self, batch_size, max_queued=1024):
        flags = {"mixed_servers.urls": ["127.0.0.1:1"], "max_queued_requests": max_queued}
        registry = WorkerRegistry(settings := load_settings(flags=flags), None)
        self.queue, (self.worker,) = Dispatcher(registry, settings).decode_queue, registry.workers
        self.worker.info = WorkerInfo(id="worker", max_decode_len=999, max_prompt_len=999)
        self.worker.info.cache_state.groups.add(tokens_per_block=16)
        load = Load(num_spare_sequences=batch_size, num_spare_blocks=9999, blocks={"total": 9999})
        self.worker.apply_update(ExchangeResponse(load=load))
        self.admitted, self.refused, self._ids, self._tasks = [], [], itertools.count(1), []

    async def send(self, tenant, count=1, is_list=False, priority=0):
        async def reserve(routed):
            try:
                await self.queue.reserve(routed)
                self.admitted.append(routed)
            except RequestError:
                self.refused.append(tenant)

        for index in range(count):
            request = Request(input_token_ids=[1], priority=priority, tenant=tenant._asdict())
            request_context = RequestContext(next(self._ids), is_first=not (is_list and index))
            self._tasks.append(
                asyncio.create_task(reserve(RoutedRequest(request_context, request)))
            )
        await asyncio.sleep(0)
        await asyncio.sleep(0)

    async def finish(self, routed):
        self.admitted.remove(routed)
        self.queue.leave(routed)
        self.worker.release(routed.attempt_id, abort=False)
        await asyncio.sleep(0)

    def count(self, tenant):
        return sum(routed.request.tenant.name == tenant.name for routed in self.admitted)


@pytest.mark.parametrize("is_list", [True, False])
def test_a_tenant_gets_in_at_once_behind_thousands_of_anothers(is_list):
    async def run():
        rig = Rig(batch_size=256)
        await rig.send(B, 2048, is_list, priority=100)
        assert (rig.count(B), rig.queue.num_waiting) == (256, 1792 if is_list else 1024)
        current_tenant.set(B)
        with pytest.raises(RequestError, match="max_queued_requests"):
            rig.queue.check_room()
        current_tenant.set(A)
        rig.queue.check_room()
        await rig.send(A, 10)
        assert (rig.count(A), rig.refused.count(A)) == (10, 0)

    asyncio.run(run())


def test_places_in_the_queue_and_on_the_worker_go_by_weight():
    async def run():
        rig, heavy = Rig(batch_size=8, max_queued=100), Tenant("heavy", 3)
        await rig.send(B, 200)
        await rig.send(heavy, 200)
        assert rig.refused.count(B) == 200 - 8 - 100
        assert rig.refused.count(heavy) == 200 - rig.count(heavy) - 75
        for _ in range(40):
            await rig.finish(rig.admitted[0])
        assert (rig.count(B), rig.count(heavy)) == (2, 6)

    asyncio.run(run())


def test_a_tenant_gets_in_when_another_has_filled_the_worker_through_another_router():
    async def run():
        rig = Rig(batch_size=0)
        rig.worker.apply_update(ExchangeResponse(load=Load(num_running=8, blocks={"total": 9999})))
        await rig.send(A, 3)
        assert (rig.count(A), rig.queue.num_waiting) == (1, 2)

    asyncio.run(run())


def test_priority_orders_a_tenants_own_requests():
    async def run():
        rig = Rig(batch_size=1)
        for priority in (0, 1, 3, 2):
            await rig.send(B, priority=priority)
        await rig.send(A, priority=-5)
        order = []
        while rig.admitted:
            order.append(rig.admitted[0].request.priority)
            await rig.finish(rig.admitted[0])
        assert order == [0, -5, 3, 2, 1]

    asyncio.run(run())
