"""One gRPC stream to a worker for all requests, which reconnects if it breaks or goes silent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc
from grpc import StatusCode

from splitserve.v1.worker_pb2 import (
    WORKER_STATE_STALLED,
    Cancellation,
    ExchangeRequest,
    ExchangeResponse,
    GetInfoRequest,
    LeaseRelease,
    WorkerInfo,
)
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.config.limits import MAX_MESSAGE_BYTES
from ...core.security.keys import variable_of
from ...core.serving.channels import HEARTBEAT_MS, ChannelFactory
from .overload import OverloadDetector
from .remote_worker import Cause, RemoteWorker, Submit

_RETRY_S = 0.5
_TICK_S = 0.25
_LATE_S = 0.5  # a worker whose heartbeat is this late counts as unresponsive
_WORKERS_PER_HEARTBEAT, _MAX_HEARTBEAT_MS = 64, 1000
_TLS_WORDS = ("ssl", "tls", "certificate", "peer name", "hostname verification")


class WorkerDown(Exception):
    """Why the worker cannot serve."""


def heartbeat_ms(num_workers: int, timeout_s: float) -> int:
    """A large fleet's heartbeats are further apart, or they alone would keep a router busy."""
    wanted_ms = min(num_workers // _WORKERS_PER_HEARTBEAT * HEARTBEAT_MS, _MAX_HEARTBEAT_MS)
    return max(HEARTBEAT_MS, min(wanted_ms, int(timeout_s) * HEARTBEAT_MS))


@dataclass
class WorkerConnection:
    _worker: RemoteWorker
    _channels: ChannelFactory
    _overload: OverloadDetector
    _timeout_s: float
    _balancer_id: int
    _count_workers: Callable[[], int]
    _admit: Callable[[RemoteWorker, WorkerInfo, WorkerStub], Awaitable[None]]
    """Runs on each new connection, and may raise `WorkerDown`."""
    _on_info: Callable[[RemoteWorker, WorkerInfo], None]
    _round_ms = 0
    _heartbeat_ms = HEARTBEAT_MS
    _is_accepted = _has_heard = False

    async def run(self) -> None:
        """Runs until cancelled."""
        worker = self._worker
        while True:
            try:  # on a new connection: after a partition, TCP would long keep the old one waiting
                async with self._channels.open(worker.address, worker.host_name) as channel:
                    await self._exchange(WorkerStub(channel))
            except grpc.aio.AioRpcError as error:
                worker.mark_down(self._explain(error))
            except WorkerDown as problem:
                worker.mark_down(str(problem))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_S):
                    await worker.has_started.wait()
            worker.has_started.clear()

    async def _exchange(self, stub: WorkerStub) -> None:
        info = await stub.GetInfo(GetInfoRequest(), timeout=self._timeout_s)
        await self._admit(self._worker, info, stub)
        call, self._round_ms, self._is_accepted = stub.Exchange(), 0, False
        self._heartbeat_ms = HEARTBEAT_MS
        jobs = (self._read(call, info.id), self._write(call), self._watch())
        tasks = [asyncio.create_task(job) for job in jobs]
        self._worker.stub = stub
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            self._worker.stub = None
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _read(self, call: grpc.aio.StreamStreamCall, admitted_id: str) -> None:
        worker = self._worker
        while isinstance(update := await call.read(), ExchangeResponse):
            self._has_heard = True
            if update.HasField("load") and update.load.state == WORKER_STATE_STALLED:
                raise WorkerDown("its engine makes no progress")
            if update.HasField("info"):
                if update.info.id != admitted_id:  # the channel has reconnected since
                    raise WorkerDown("it has restarted")
                self._on_info(worker, WorkerInfo.FromString(update.info.SerializeToString()))
            worker.apply_update(update)
            for request_id in update.returned_request_ids:
                worker.interrupt(request_id, Cause.MOVED)
            is_accepted = self._is_accepted or worker.is_accepted
            state = self._overload.round_ms(), self._wanted_heartbeat_ms(), is_accepted
            if state != (self._round_ms, self._heartbeat_ms, self._is_accepted):
                self._round_ms, self._heartbeat_ms, self._is_accepted = state
                worker.outbox.wake()
        raise WorkerDown("it has stopped")

    def _wanted_heartbeat_ms(self) -> int:
        if self._balancer_id:  # it reads each worker's `work` from them
            return HEARTBEAT_MS
        return heartbeat_ms(self._count_workers(), self._timeout_s)

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._write_commands(call)  # if the call has ended, reading tells why

    async def _write_commands(self, call: grpc.aio.StreamStreamCall) -> None:
        is_watched = self._worker.cache.is_watched
        await call.write(ExchangeRequest(watches_cache=is_watched, balancer_id=self._balancer_id))
        while True:
            commands = await self._worker.outbox.take()
            message, size_bytes = ExchangeRequest(round_ms=self._round_ms), 0
            for command in commands:
                if size_bytes > MAX_MESSAGE_BYTES // 4:
                    await call.write(message)
                    message, size_bytes = ExchangeRequest(round_ms=self._round_ms), 0
                if isinstance(command, Submit):
                    size_bytes += _add_submission(message, command)
                elif isinstance(command, int):
                    message.abort_request_ids.append(command)
                elif isinstance(command, Cancellation):
                    message.cancellations.append(command)
                elif isinstance(command, LeaseRelease):
                    message.lease_releases.append(command)
                else:
                    message.media_pieces.append(command)
                    size_bytes += len(command.data)
            message.watches_cache = self._worker.cache.is_watched  # that may have begun since
            message.is_accepted, message.heartbeat_ms = self._is_accepted, self._heartbeat_ms
            await call.write(message)

    async def _watch(self) -> None:
        """Counts ticks and not time, so a router that was itself stalled blames no worker."""
        silent_s = 0.0
        while silent_s < self._timeout_s:
            self._has_heard = False
            await asyncio.sleep(_TICK_S)
            silent_s = 0.0 if self._has_heard else silent_s + _TICK_S
            self._worker.set_unresponsive(silent_s >= self._heartbeat_ms / 1000 + _LATE_S)
        raise WorkerDown(self._silence())

    def _silence(self) -> str:
        return f"it has been silent for freeze_timeout_s ({self._timeout_s:g})"

    def _explain(self, error: grpc.aio.AioRpcError) -> str:
        code, details = error.code(), (error.details() or "").lower()
        if code == StatusCode.UNIMPLEMENTED:
            return "it is not a worker"
        if code == StatusCode.UNAUTHENTICATED:
            return f"it wants another {variable_of('cluster')}"
        if code == StatusCode.DEADLINE_EXCEEDED:
            return self._silence()
        if self._worker.is_connected:
            return "the connection was lost"
        if any(word in details for word in _TLS_WORDS):
            return "the TLS handshake failed. Compare its cluster_tls with the router's"
        if "socket closed" in details and not self._worker.info.id:
            return "it hangs up. Compare its cluster_tls with the router's"
        return self._worker.problem


def _add_submission(message: ExchangeRequest, command: Submit) -> int:
    """Returns its size in bytes."""
    submission = message.submissions.add(
        request_id=command.request_id, is_accepted=command.is_accepted, origin=command.origin
    )
    submission.round_ms = command.round_ms
    submission.request.CopyFrom(command.request)  # several times faster than passing it to `add`
    if command.time_left_ms is not None:
        submission.request.allotted_time_ms = max(1, command.time_left_ms)
    return submission.ByteSize()
