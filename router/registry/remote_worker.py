"""The router's view of one worker: its state, its room, and the requests that it has."""

import asyncio
import enum
import logging
import time
from collections import deque
from typing import Any, Literal, NamedTuple, Protocol

from grpc import StatusCode

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.metrics_pb2 import Origin
from splitserve.v1.worker_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_PAUSED,
    WORKER_STATE_SLEEPING,
    Cancellation,
    ExchangeResponse,
    LeaseRelease,
    Load,
    MediaKey,
    MediaPiece,
    Work,
    WorkerInfo,
)
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.config.roles import effective_role, role_of
from ...core.config.settings import Role
from ...core.protocol.requests import agent_of, is_context_only, is_encoder_only, num_running
from ...core.serving.output_queue import OutputQueue
from ...core.serving.request_context import VersionPin
from ...core.tenancy.tenants import Tenant
from ...core.utils.async_utils import Mailbox
from ...core.utils.errors import RequestError
from ...core.utils.network import split_address
from .cache_index import CacheView

logger = logging.getLogger(__name__)

State = Literal["ready", "draining", "paused", "sleeping", "down"]
_STATES: dict[int, State] = {
    WORKER_STATE_DRAINING: "draining",
    WORKER_STATE_PAUSED: "paused",
    WORKER_STATE_SLEEPING: "sleeping",
}
_ENCODER_DEPTH = 2  # one input to work on, and the next on its way
FETCHING = "it has old weights, and is fetching the new"
RESTORING = "it is taking on the fleet's state"


class Cause(enum.Enum):
    LOST = enum.auto()
    """The worker died or froze while it had the request, which may be to blame."""
    MOVED = enum.auto()
    """The worker is draining or paused, or was gone before the request reached it."""
    SUSPENDED = enum.auto()
    """The client has fallen behind, or the worker has not ended a request that is over."""


class Interruption(Exception):
    """An attempt has ended early. The request continues on another worker, or later."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Submit(NamedTuple):
    """A `Submission` whose request is shared, and is copied only when it is written out."""

    request_id: int
    request: Request
    is_accepted: bool
    origin: Origin
    time_left_ms: int | None = None  # replaces the request's `allotted_time_ms`
    round_ms: int = 0


Command = Submit | Cancellation | LeaseRelease | MediaPiece | int
"""An int is the id of a request to abort."""


class WorkerListener(Protocol):
    def on_change(self) -> None:
        """After any change in a worker's state, load or room."""

    def on_state_change(self) -> None:
        """As soon as its `state` has changed, before `on_change`."""

    def on_fleet_change(self) -> None:
        """After its role or duty has changed."""

    def on_adapter_wanted(self, worker: "RemoteWorker", digest: bytes) -> None: ...
    def on_media_wanted(self, worker: "RemoteWorker", key: MediaKey) -> None: ...


class RemoteWorker:
    def __init__(
        self, role: Role, address: str, cache: CacheView, listener: WorkerListener, url: str = ""
    ) -> None:
        """`url` is how its fleet lists it, which may be a DNS name for many workers."""
        self.listed_role: Role = role
        self.role: Role = role  # which `SetRole` may change
        self.duty: Role = role  # the other phase, while it is lent
        self.address = address
        self.url = url or address
        self.host_name = None if self.url == address else split_address(url)[0]
        self.unlisted_since: float | None = None
        self.admitted_id = ""  # while there is a stream to it
        self.stub: WorkerStub | None = None  # on that stream's connection
        self.was_tried = False  # it has answered, or failed to
        self.has_started = asyncio.Event()  # its supervisor says so, and it is worth a try now
        self.state: State = "down"
        self.problem = "it has not answered yet"  # why it gets no requests
        self.info = WorkerInfo()  # of the last process that was admitted
        self.weights_digest = b""  # from that, which is slow to read for every request
        self.adapter_digests = frozenset[bytes]()  # likewise
        self.load = Load()
        self.work = Work()  # only for a router that balances
        self.balancer_id = 0  # of the router that it takes for the balancer
        self.cache = cache
        self.num_requests = 0  # by its last report, plus reservations since
        self.is_unresponsive = False  # it has missed some heartbeats, but is not down yet
        self.outbox = Mailbox[Command]()
        self._listener = listener
        self._why_outdated = self._why_unrestored = ""
        self._kept_at: dict[bytes, float] = {}  # when an update in `keep` mode replaced each
        self._output_queues: dict[int, OutputQueue] = {}
        self._streams: set[int] = set()  # the requests that go on after their first token
        # Blocks for each request that is placed here, but that `load` does not include yet.
        self._reservations: dict[int, int] = {}
        self._num_reserved_blocks = 0
        self._unseen: deque[int] = deque()
        self._num_seen = 0

    @property
    def is_ready(self) -> bool:
        return self.state == "ready"

    @property
    def is_paused(self) -> bool:
        return self.state in ("paused", "sleeping")

    @property
    def is_lent(self) -> bool:
        return self.duty != self.role

    @property
    def is_outdated(self) -> bool:
        return bool(self._why_outdated)

    @property
    def is_unrestored(self) -> bool:
        """Whether it has joined without all of the fleet's state."""
        return bool(self._why_unrestored)

    @property
    def has_requests(self) -> bool:
        """Whether it has a request or a reservation from this router."""
        return bool(self._output_queues or self._reservations)

    @property
    def is_connected(self) -> bool:
        """Whether it answers, even if it is down for its old weights."""
        return bool(self.load.state)

    @property
    def is_accepted(self) -> bool:
        """Whether nothing keeps it from serving but a pause or a drain."""
        return self.is_connected and not self.problem

    @property
    def is_catching_up(self) -> bool:
        """Whether it is fetching the fleet's weights or state, and no try has failed."""
        return self.problem in (FETCHING, RESTORING)

    @property
    def peer_address(self) -> str:
        """Where other workers reach it."""
        own = self.info.id and agent_of(self.info.comm_state).connection_info
        return own or self.address

    @property
    def num_streams(self) -> int:
        """How many of this router's requests it decodes."""
        return len(self._streams)

    def may_continue(self, pin: VersionPin) -> bool:
        """Whether it has those weights, or had them until a `keep` update while the reply ran."""
        digest = pin.weights_digest
        if digest == self.weights_digest:
            return True
        return digest in self._kept_at and pin.since <= self._kept_at[digest]

    def has_room(self, request: Request) -> bool:
        """By its last report, less the reservations since. An idle worker always has room."""
        if is_encoder_only(request):
            return self.duty != "encoder" or self.num_requests < _ENCODER_DEPTH
        return self.num_requests == 0 or (
            self.load.num_spare_sequences > len(self._reservations)
            and self.load.num_spare_blocks - self._num_reserved_blocks >= self.blocks_for(request)
        )

    def blocks_for(self, request: Request) -> int:
        """The KV blocks that a request needs, in the cache group where it needs most."""
        info, count, num_blocks = self.info, num_running(request), 0
        if info.reserves_output:
            num_output = request.max_tokens
        else:
            num_output = 1 + max((len(s.output_token_ids) for s in request.resume), default=0)
        for size in {group.tokens_per_block for group in info.cache_state.groups}:
            num_shared, num_left = divmod(len(request.input_token_ids), size)
            num_blocks = max(num_blocks, num_shared + count * -(-(num_left + num_output) // size))
        return min(num_blocks, count * info.max_window_blocks or num_blocks)

    def reserve(self, request_id: int, request: Request) -> None:
        """Count a request against this worker's room, until the worker does or it is released."""
        if request_id not in self._reservations:
            self._reservations[request_id] = self.blocks_for(request)
            self._num_reserved_blocks += self._reservations[request_id]
            self.num_requests += 1

    def submit(self, command: Submit, output_queue: OutputQueue) -> None:
        if self.state not in ("ready", "draining"):
            raise Interruption(Cause.MOVED)
        request_id, request = command.request_id, command.request
        self.reserve(request_id, request)
        self._unseen.append(request_id)
        self.outbox.put(command)
        self._output_queues[request_id] = output_queue
        if not is_context_only(request) and not is_encoder_only(request):
            self._streams.add(request_id)

    def watch_cache(self) -> None:
        """Ask for its cache events, from now on."""
        if not self.cache.is_watched:
            self.cache.is_watched = True
            self.cache.set_info(self.info)
            self.outbox.wake()  # so that a message goes out, which asks for them

    def has(self, request_id: int) -> bool:
        return request_id in self._output_queues

    def cancel(self, request_id: int, sequence_index: int | None = None) -> None:
        """Have a request end with its tokens so far, or have one of its sequences dropped."""
        if self.has(request_id):
            self.outbox.put(Cancellation(request_id=request_id, sequence_index=sequence_index))

    def interrupt(self, request_id: int, cause: Cause) -> None:
        """Abort a request here. Its reader gets what has arrived, and then an `Interruption`."""
        if output_queue := self._pop_queue(request_id):
            output_queue.fail(Interruption(cause))
            self.outbox.put(request_id)

    def end_lease(self, request_id: int, tenant: Tenant) -> None:
        """End a finished context phase's lease, if it is this tenant's."""
        if self.is_connected and not self.has(request_id):
            self.outbox.put(LeaseRelease(request_id=request_id, tenant=tenant.name))

    def release(self, request_id: int, abort: bool) -> None:
        """Forget a request or its reservation. An abort also ends its lease."""
        self._drop_reservation(request_id)
        self.cache.stop_expecting(request_id)
        if self._pop_queue(request_id) and abort:
            self.outbox.put(request_id)
        self._listener.on_change()

    def apply_update(self, update: ExchangeResponse) -> None:
        if self.cache.is_watched:
            self.cache.apply_update(update.cache_events)
        for response in update.responses:
            if output_queue := self._output_queues.get(request_id := response.request_id):
                output_queue.put(response)
                if output_queue.is_full or output_queue.must_wait:
                    self.interrupt(request_id, Cause.SUSPENDED)
        for digest in update.wanted_adapters:
            self._listener.on_adapter_wanted(self, digest)
        for key in update.wanted_media:
            self._listener.on_media_wanted(self, key)
        if update.balancer_id:
            self.work, self.balancer_id = update.work, update.balancer_id
        if update.HasField("load"):
            self._apply_load(update)

    def set_info(self, info: WorkerInfo) -> None:
        """Call this after it restarts, or changes its weights, adapters, role or pool."""
        earlier = self.weights_digest
        self.info, self.weights_digest = info, info.cache_state.weights_digest
        kept, now = info.cache_state.kept_digests, time.monotonic()
        self._kept_at = {d: now if d == earlier else self._kept_at.get(d, 0.0) for d in kept}
        if earlier not in (self.weights_digest, *kept):  # these were meant for those weights
            for request_id in self._unseen:
                self.interrupt(request_id, Cause.MOVED)
        self.adapter_digests = frozenset(info.adapter_digests)
        self.cache.set_info(info)
        role = role_of(info.role) or self.listed_role
        if (role, duty := effective_role(role, info.is_lent)) != (self.role, self.duty):
            self.role, self.duty = role, duty
            self._listener.on_fleet_change()

    def set_listed(self, is_listed: bool) -> None:
        """A worker that its fleet no longer lists counts as draining."""
        if is_listed != (self.unlisted_since is None):
            self.unlisted_since = None if is_listed else time.monotonic()
            self._refresh_state()

    def set_outdated(self, why: str) -> None:
        """It is down for as long as this reason, or that of `set_unrestored`, is not empty."""
        if why != self._why_outdated:
            self._why_outdated = why
            self._refresh_state()

    def set_unrestored(self, why: str) -> None:
        if why != self._why_unrestored:
            self._why_unrestored = why
            self._refresh_state()

    def set_unresponsive(self, is_unresponsive: bool) -> None:
        if is_unresponsive != self.is_unresponsive:
            self.is_unresponsive = is_unresponsive
            self._listener.on_change()

    def mark_down(self, problem: str, should_log: bool = True) -> None:
        was_draining = self.state == "draining"
        if should_log and problem != self.problem:
            level = logging.INFO if was_draining else logging.WARNING
            logger.log(level, "The %s server at %s is down: %s.", self.role, self.address, problem)
        for request_id in list(self._output_queues):
            self.interrupt(request_id, Cause.MOVED if was_draining else Cause.LOST)
        self.state, self.problem, self.outbox = "down", problem, Mailbox()
        self.admitted_id, self.balancer_id, self.was_tried = "", 0, True
        self._listener.on_state_change()
        self._set_load(Load())
        self.cache.clear()
        self._unseen.clear()
        self._num_seen, self.is_unresponsive = 0, False
        self._listener.on_change()

    def _apply_load(self, update: ExchangeResponse) -> None:
        self._set_load(update.load)
        self._update_state()
        for _ in range(update.num_submissions_seen - self._num_seen):
            self._drop_reservation(self._unseen.popleft())
        self._num_seen = update.num_submissions_seen
        self._listener.on_change()

    def _refresh_state(self) -> None:
        if self.is_connected:
            self._update_state()
            self._listener.on_change()

    def _update_state(self) -> None:
        state = _STATES.get(self.load.state, "ready")
        problem = self._why_unrestored or self._why_outdated
        if state == "ready" and self.unlisted_since is not None:
            state = "draining"
        if problem and state in ("ready", "draining"):
            state = "down"
        if state != self.state or problem != self.problem:
            self.state, self.problem = state, problem
            self._listener.on_state_change()
            why = problem and f": {problem.removesuffix('.')}"
            level = logging.WARNING if state == "down" else logging.INFO
            logger.log(level, "%s at %s is %s%s.", self.info.id, self.address, state, why)

    def _set_load(self, load: Load) -> None:
        self.load = load
        self.num_requests = load.num_running + load.num_waiting + len(self._reservations)

    def _pop_queue(self, request_id: int) -> OutputQueue | None:
        self._streams.discard(request_id)
        return self._output_queues.pop(request_id, None)

    def _drop_reservation(self, request_id: int) -> None:
        if request_id in self._reservations:
            self._num_reserved_blocks -= self._reservations.pop(request_id)
            self.num_requests -= 1


def responsive(workers: list[RemoteWorker]) -> list[RemoteWorker]:
    """Leave out the workers that may be frozen, unless all may be."""
    return [worker for worker in workers if not worker.is_unresponsive] or workers


def workers_named(workers: list[RemoteWorker], request: Any) -> list[RemoteWorker]:
    """The workers that the request's `worker` names, or all if it is unset."""
    if not request.HasField("worker"):
        return workers
    name = request.worker
    if named := [w for w in workers if name and name in (w.info.id, w.address, w.url)]:
        return named
    message = f"worker is {name[:100]!r}, which is no id or address in /cluster_info"
    raise RequestError(StatusCode.NOT_FOUND, message, "worker")
