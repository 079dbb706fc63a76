"""The router's end of one worker: a stream that all requests share, and what it reports."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

import grpc

from splitserve.v1.inference_pb2 import Request, Response
from splitserve.v1.worker_pb2 import (
    Cancellation,
    ExchangeRequest,
    ExchangeResponse,
    GetInfoRequest,
    GetTokenizerRequest,
    Load,
    Submission,
    WorkerInfo,
)
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ..core.errors import RequestError, unavailable
from ..core.mailbox import Mailbox
from ..core.requests import num_running
from ..core.rpc import MAX_MESSAGE_BYTES, open_channel
from ..core.settings import Role
from .overload import Overload

logger = logging.getLogger(__name__)

_RETRY_S = 0.5


class WorkerRefused(Exception):
    """The worker answers, but does not belong in this fleet."""


class RemoteWorker:
    def __init__(
        self, role: Role, address: str, overload: Overload, on_change: Callable[[], None]
    ) -> None:
        self.role: Role = role
        self.address = address
        self.is_ready = False
        self.problem = "it has not answered yet"  # while it is not ready
        self.info = WorkerInfo()
        self.load = Load()
        self._overload = overload
        self._round_ms = 0  # as the worker is told
        self._on_change = on_change
        self._stub: WorkerStub  # once it runs: a channel belongs to an event loop
        self._outbox = Mailbox[Submission | Cancellation | int]()  # an int is a request to abort
        self._inboxes: dict[int, Mailbox[Response]] = {}
        # Blocks for each request that is bound here, but that `load` does not include yet.
        self._promises: dict[int, int] = {}
        self._num_promised_blocks = 0
        self._unseen: deque[int] = deque()
        self._num_seen = 0

    @property
    def num_requests(self) -> int:
        return self.load.num_running + self.load.num_waiting + len(self._promises)

    @property
    def num_streams(self) -> int:
        """This router's requests that it decodes."""
        return 0 if self.role == "context" else len(self._inboxes)

    def has_room(self, request: Request) -> bool:
        """By its last report, less what was promised since. An idle worker always has room."""
        return self.num_requests == 0 or (
            self.load.num_spare_sequences > len(self._promises)
            and self.load.num_spare_blocks - self._num_promised_blocks >= self._blocks_for(request)
        )

    def promise(self, request_id: int, request: Request) -> None:
        """Count a request against this worker's room, until the worker does or it is released."""
        if request_id not in self._promises:
            self._promises[request_id] = self._blocks_for(request)
            self._num_promised_blocks += self._promises[request_id]

    def submit(self, request_id: int, request: Request) -> Mailbox[Response]:
        if not self.is_ready:
            raise self._lost()
        self.promise(request_id, request)
        self._unseen.append(request_id)
        self._outbox.put(Submission(request_id=request_id, request=request))
        inbox = self._inboxes[request_id] = Mailbox[Response]()
        return inbox

    def cancel(self, request_id: int, sequence_index: int | None = None) -> None:
        """Have a request end with its tokens so far, or have one of its sequences dropped."""
        if request_id in self._inboxes:
            self._outbox.put(Cancellation(request_id=request_id, sequence_index=sequence_index))

    def end_lease(self, request_id: int) -> None:
        """Of a request that was released without an abort."""
        if self.is_ready and request_id not in self._inboxes:
            self._outbox.put(request_id)

    def release(self, request_id: int, abort: bool) -> None:
        """Forget a request. Aborting it also drops its lease."""
        self._drop_promise(request_id)
        if self._inboxes.pop(request_id, None) and abort:
            self._outbox.put(request_id)
        self._on_change()

    async def tokenizer_files(self) -> dict[str, bytes]:
        chunks: dict[str, list[bytes]] = {}
        async for chunk in self._stub.GetTokenizer(GetTokenizerRequest()):
            chunks.setdefault(chunk.name, []).append(chunk.data)
        return {name: b"".join(parts) for name, parts in chunks.items()}

    async def run(self, vet: Callable[["RemoteWorker"], Awaitable[None]]) -> None:
        """Stay connected until cancelled. `vet` may raise `WorkerRefused` for each incarnation."""
        async with open_channel(self.address) as channel:
            self._stub = WorkerStub(channel)
            while True:
                call = self._stub.Exchange(wait_for_ready=True)
                try:
                    await self._exchange(call, vet)
                except grpc.aio.AioRpcError as error:
                    is_stranger = error.code() == grpc.StatusCode.UNIMPLEMENTED
                    self._report("it is not a worker" if is_stranger else "the connection was lost")
                except WorkerRefused as refusal:
                    self._report(str(refusal))
                finally:
                    call.cancel()
                    self._go_down()
                await asyncio.sleep(_RETRY_S)

    async def _exchange(
        self, call: grpc.aio.StreamStreamCall, vet: Callable[["RemoteWorker"], Awaitable[None]]
    ) -> None:
        news = await call.read()
        self.info = await self._stub.GetInfo(GetInfoRequest())
        await vet(self)
        self.is_ready, self.problem = True, ""
        logger.info("%s at %s is ready.", self.info.id, self.address)
        writer = asyncio.create_task(self._write(call))
        writer.add_done_callback(
            lambda task: task.cancelled() or task.exception()
        )  # reads fail too
        try:
            while isinstance(news, ExchangeResponse):
                self._take_in(news)
                news = await call.read()
            self._report("it closed the connection")
        finally:
            writer.cancel()

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        while True:
            orders = await self._outbox.take()
            message, size_bytes = ExchangeRequest(round_ms=self._round_ms), 0
            for order in orders:
                if size_bytes > MAX_MESSAGE_BYTES // 4:
                    await call.write(message)
                    message, size_bytes = ExchangeRequest(round_ms=self._round_ms), 0
                if isinstance(order, int):
                    message.abort_request_ids.append(order)
                elif isinstance(order, Cancellation):
                    message.cancellations.append(order)
                else:
                    message.submissions.append(order)
                    size_bytes += order.ByteSize()
            await call.write(message)

    def _take_in(self, news: ExchangeResponse) -> None:
        for response in news.responses:
            if inbox := self._inboxes.get(response.request_id):
                inbox.put(response)
        if (round_ms := self._overload.round_ms()) != self._round_ms:
            self._round_ms = round_ms
            self._outbox.ring()
        if news.HasField("load"):
            self._take_in_load(news)

    def _take_in_load(self, news: ExchangeResponse) -> None:
        self.load = news.load
        for _ in range(news.num_submissions_seen - self._num_seen):
            self._drop_promise(self._unseen.popleft())
        self._num_seen = news.num_submissions_seen
        self._on_change()

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            logger.warning("The %s server at %s is down: %s.", self.role, self.address, problem)

    def _go_down(self) -> None:
        self.is_ready = False
        error = self._lost().to_proto()
        for request_id, inbox in self._inboxes.items():
            inbox.put(Response(request_id=request_id, error=error))
        self._inboxes.clear()
        self._outbox = Mailbox()
        self._unseen.clear()
        self._num_seen = self._round_ms = 0
        self.load = Load()
        self._on_change()

    def _lost(self) -> RequestError:
        return unavailable(f"The {self.role} server at {self.address} was lost.")

    def _blocks_for(self, request: Request) -> int:
        num_output_tokens = request.max_tokens if self.info.reserves_output else 1
        size = self.info.cache_state.groups[0].tokens_per_block
        num_shared, num_left = divmod(len(request.input_token_ids), size)
        return num_shared + num_running(request) * -(-(num_left + num_output_tokens) // size)

    def _drop_promise(self, request_id: int) -> None:
        self._num_promised_blocks -= self._promises.pop(request_id, 0)
