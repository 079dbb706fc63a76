"""How the context and generation servers plug into a worker. Any worker can run either phase."""

from collections.abc import Callable
from typing import NamedTuple

import grpc

from splitserve.v1.inference_pb2 import Request, Result
from splitserve.v1.worker_pb2 import Load

from ..core.utils.errors import RequestError
from ..engine.types.kv_connector import KvConnector
from ..engine.types.request import EngineRequest
from ..engine.types.sequence import SequenceOutput


class Phase:
    """One request's part in a hand-off. The base class runs both phases on this worker."""

    def __init__(self, connector: KvConnector | None = None) -> None:
        self.connector = connector or KvConnector()

    def annotate(self, output: SequenceOutput, result: Result) -> None:
        """Complete each sequence's first result and its last."""
        if result.HasField("perf_metrics"):
            result.perf_metrics.generation_server = result.perf_metrics.context_server
            result.perf_metrics.transport = "recompute" if output.state.request.resumed else "local"

    def close(self) -> None:
        """The request has ended, in whatever way."""


class Caller(NamedTuple):
    request_id: int  # by which it aborts the request
    router: object  # the stream that the request came on, if any
    fail: Callable[[RequestError], None]


class PhaseHandler:
    """Serves one type of request. The base class serves those that run both phases here.

    Methods that take no request are called on every handler.
    """

    service_names: tuple[str, ...] = ()  # of the services that `add_services` adds

    def serves(self, request: Request) -> bool:
        raise NotImplementedError

    def begin(self, request: Request, engine_request: EngineRequest, caller: Caller) -> Phase:
        """Start a checked request. Raises `RequestError` if its params do not fit this worker."""
        return Phase()

    def check_room(self, request: Request) -> None:
        """Raise `RequestError` if it can take no more such requests."""

    def has_begun(self, request: Request) -> bool:
        """Whether it continues work that began on this worker, so a drain must accept it."""
        return False

    def discard(self, request: Request) -> None:
        """The request was refused, and will never begin."""

    def abort(self, request_id: int, tenant: str | None = None) -> None:
        """Release what a finished request still holds. With a tenant, only if it is that one's."""

    def disconnect(self, router: object) -> None:
        """That router's stream has ended."""

    @property
    def is_idle(self) -> bool:
        """Whether it holds nothing that a drain must wait for."""
        return True

    def add_load(self, load: Load) -> None:
        """Add its own figures to the worker's."""

    async def finish_hand_offs(self, timeout_s: float) -> None:
        """Before the weights change: wait for the hand-offs that are under way."""

    def interrupt(self) -> None:
        """The engine is pausing."""

    async def release_blocks(self, is_cancelled: Callable[[], bool]) -> None:
        """The engine has paused. Free all blocks, unless the pause is cancelled."""

    async def close_connections(self) -> None:
        """Called before the pool's memory is released."""

    def add_services(self, server: grpc.aio.Server) -> None:
        """Add its gRPC services, which the cluster key guards."""
