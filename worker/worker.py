"""An engine with both roles. Which of them it plays is up to the requests that it is sent."""

from collections.abc import AsyncGenerator, Mapping

from grpc import StatusCode

from splitserve.v1.inference_pb2 import (
    CANCELLED,
    AbortRequest,
    ModelInfo,
    Request,
    Response,
    Result,
)
from splitserve.v1.worker_pb2 import Load, WorkerInfo

from ..context_server.leases import Leases
from ..context_server.server import ContextServer
from ..core import requests
from ..core.errors import RequestError
from ..core.limits import Limits, limits_of
from ..core.mailbox import Mailbox
from ..core.results import read_results
from ..core.settings import ROLES
from ..core.tickets import Ticket, Tickets
from ..core.validation import validate_request
from ..engine.shaping.plugins import Processor
from ..engine.thread import EngineThread
from ..generation_server.server import GenerationServer
from ..kvtransfer.transports import Transports
from .call import BothPhases, Call, Phase, Reply
from .grammars import Grammars
from .jobs import make_job
from .rounds import Rounds


class Worker:
    """A `Backend`."""

    def __init__(
        self,
        info: WorkerInfo,
        engine: EngineThread,
        transports: Transports,
        timeout_ms: int,
        grammars: Grammars,
        processors: Mapping[str, Processor],
    ) -> None:
        self.info = info
        self.engine = engine
        self.leases = Leases(timeout_ms, engine.end_lease)
        self.tickets = Tickets()
        self._context = ContextServer(self.leases, info.comm_state, info.cache_state)
        self._generation = GenerationServer(transports, timeout_ms, engine.wake)
        self._grammars = grammars
        self._processors = processors
        self._limits = {phases: limits_of((info, phases)) for phases in ROLES}

    @property
    def load(self) -> Load:
        load = Load(num_recomputes=self._generation.num_recomputes)
        load.MergeFrom(self.engine.load)
        return load

    def check(self, request: Request) -> None:
        """`prepare`, which on a worker never waits."""
        limits = self._limits[requests.phases_of(request)]
        requests.refuse_router_fields(request)
        requests.drop_padding(request, limits)
        validate_request(request, limits)
        requests.fill_defaults(request, limits)

    def start(
        self, request_id: int, request: Request, reply: Reply, rounds: Rounds | None = None
    ) -> Call:
        """Of a checked request. Raises `RequestError` if its params do not fit this worker."""
        job = make_job(request, self.info.model, self._processors)
        call = Call(request_id, request, job, reply, self.engine, self.info)
        phase = self._begin(request_id, request, call)
        if kind := requests.guide_of(request):
            call.wait_for(lambda: self._grammars.compile(kind, request.guided_decoding_params))
        call.start(phase, rounds)
        return call

    async def prepare(self, request: Request) -> None:
        self.check(request)

    async def run(self, ticket: Ticket, request: Request) -> AsyncGenerator[Result]:
        responses = Mailbox[Response]()
        call = self.start(ticket.request_id, request, responses.put)
        try:
            ticket.on_cancel(lambda: call.cut_short(CANCELLED))
            async for result in read_results(responses):
                yield result
        finally:
            call.close()

    def abort(self, request: AbortRequest) -> int:
        self.leases.end_for_request(request.request_id)
        return self.tickets.cancel(request)

    def limits(self) -> Limits:
        return self._limits["mixed"]

    def model_info(self) -> ModelInfo:
        return self.info.model

    async def tokenize(self, request: Request) -> None:
        raise _needs_router()

    def detokenize(self, token_ids: list[int]) -> str:
        raise _needs_router()

    def _begin(self, request_id: int, request: Request, call: Call) -> Phase:
        if requests.is_context_only(request):
            return self._context.begin(request_id, call.job)
        if requests.is_generation_only(request):
            params = request.context_phase_params
            call.job.inherited_blocks = self._context.take_back(params)
            return self._generation.begin(params, call.job, call.fail)
        return BothPhases()


def _needs_router() -> RequestError:
    return RequestError(StatusCode.UNIMPLEMENTED, "Text is the router's work: ask there.")
