"""Passing an `Admin` call on to the workers that it names, all at once."""

import asyncio
import copy
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from splitserve.v1.admin_pb2 import WorkerOutcome
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.fleet_pb2 import SyncRequest
from splitserve.v1.fleet_pb2_grpc import FleetStub
from splitserve.v1.worker_pb2 import FleetState

from ...core.protocol.checks import refuse_unknown_fields
from ...core.security.keys import Key
from ...core.serving.failed_calls import READS_OUTCOME
from ...core.utils.errors import RequestError, unavailable
from ..registry.remote_worker import RemoteWorker, workers_named
from ..registry.worker_registry import WorkerRegistry

T = TypeVar("T")
Outcomes = list[WorkerOutcome]

REPORT_S = 1.0  # for a worker's stream to report what its reply has said already
_POLL_S = 0.5


class FanOut:
    def __init__(self, registry: WorkerRegistry, admin_key: Key) -> None:
        key = registry.channels.key or admin_key.first
        self.channels = replace(registry.channels, key=key, headers=(READS_OUTCOME,))
        self.fleet_state = registry.fleet_state
        self.registry = registry

    def named_in(self, request: Any) -> list[RemoteWorker]:
        refuse_unknown_fields(request, "request")
        return workers_named(self.registry.workers, request)

    async def call(
        self, method: str, request: Any, workers: Iterable[RemoteWorker] | None = None
    ) -> Outcomes:
        """A worker's refusal, or its absence, is the `error` of its outcome."""
        workers = self.named_in(request) if workers is None else workers
        return await asyncio.gather(*(self.call_one(w, method, request) for w in workers))

    async def call_one(self, worker: RemoteWorker, method: str, request: Any) -> WorkerOutcome:
        if not worker.is_connected:
            return failure_of(worker, is_down(worker))
        own = copy.deepcopy(request)
        if "worker" in own.DESCRIPTOR.fields_by_name:
            own.ClearField("worker")
        try:
            async with self.channels.open(worker.address, worker.host_name) as channel:
                call = getattr(AdminStub(channel), method)(own)
                (outcome,) = (await unless_lost(worker, call)).workers
        except RequestError as error:
            return failure_of(worker, error)
        outcome.address = worker.address
        return outcome

    async def sync(self, worker: RemoteWorker, request: SyncRequest) -> None:
        """Raises `RequestError`."""
        async with self.channels.open(worker.address, worker.host_name) as channel:
            await unless_lost(worker, FleetStub(channel).Sync(request))

    async def record(self, changes: FleetState, outcomes: Iterable[WorkerOutcome]) -> None:
        """Add a call's changes to the fleet's state, for other routers and later workers."""
        if not self.fleet_state.merge(changes, is_own=True):
            return
        refusers = {o.id for o in outcomes if o.HasField("error") and not is_absence(o)}

        async def send_changes(worker: RemoteWorker) -> None:
            """The worker applies them again, since it may have joined just after the call."""
            request = SyncRequest(state=changes, only_carries=worker.info.id in refusers)
            try:
                if worker.is_connected:
                    await self.sync(worker, request)
            except RequestError:
                self.registry.check_state(worker)

        await asyncio.gather(*map(send_changes, self.registry.workers))


async def unless_lost(worker: RemoteWorker, call: Awaitable[T]) -> T:
    """Await a call for as long as its worker is up. Raises `RequestError`."""
    task, worker_id, was_there = asyncio.ensure_future(call), worker.info.id, True
    try:
        while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
            if not was_there:  # one that exits after a drain gets a moment to say so
                raise is_down(worker)
            was_there = worker.is_connected and worker.info.id == worker_id
        return task.result()
    except grpc.aio.AioRpcError as error:
        raise RequestError(error.code(), error.details() or "") from None
    finally:
        task.cancel()


def is_absence(outcome: WorkerOutcome) -> bool:
    return RequestError.from_proto(outcome.error).status == StatusCode.UNAVAILABLE


def is_refused(outcomes: Iterable[WorkerOutcome]) -> bool:
    """Whether some workers were there, and the call failed on all of those."""
    failures = [each.HasField("error") for each in outcomes if not is_absence(each)]
    return bool(failures) and all(failures)


def is_down(worker: RemoteWorker) -> RequestError:
    return unavailable(f"It is down: {worker.problem or 'the connection was lost'}.")


def failure_of(worker: RemoteWorker, error: RequestError) -> WorkerOutcome:
    return WorkerOutcome(
        id=worker.info.id,
        address=worker.address,
        state=worker.load.state,
        error=error.to_proto(),
        weights_digest=worker.info.cache_state.weights_digest if worker.is_connected else None,
    )
