"""One request on a worker, from its start to its last result."""

import asyncio
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from splitserve.v1.inference_pb2 import (
    NOT_FINISHED,
    TIMED_OUT,
    FinishReason,
    Request,
    Response,
    Result,
)
from splitserve.v1.worker_pb2 import WorkerInfo

from ...core.observability.monitor import RequestTracker
from ...core.observability.records import RequestRecord, outcome_of
from ...core.protocol.cost import has_large_results
from ...core.protocol.results import MAX_RESULT_BYTES, split_result
from ...core.utils.errors import RequestError, as_request_error
from ...engine.scheduler.forking import cut_short
from ...engine.thread import EngineThread
from ...engine.types.request import EngineRequest
from ...engine.types.sequence import RequestState, SequenceOutput
from ..phase import Phase
from .coalescer import OutputCoalescer
from .output_processor import OutputProcessor

Reply = Callable[[Response], None]


Preparation = Callable[[EngineRequest], Awaitable[EngineRequest]]
"""Adds what takes time to get, such as a compiled grammar. The request is queued meanwhile."""


class RequestHandler:
    """Replies until the request ends or is closed, and never after."""

    _state: RequestState  # these two from `start` on
    _output_processor: OutputProcessor

    def __init__(
        self,
        request_id: int,
        request: Request,
        reply: Reply,
        engine: EngineThread,
        info: WorkerInfo,
        tracker: RequestTracker,
    ) -> None:
        self.has_ended = False
        self._request_id = request_id
        self._request = request
        self._reply = reply
        self._engine = engine
        self._info = info
        self._tracker = tracker
        self._loop = asyncio.get_running_loop()
        self._outcome = "cancelled"  # unless it ends by itself
        self._error: RequestError | None = None
        self._phase: Phase | None = None  # while it runs
        self._coalescer: OutputCoalescer | None = None
        self._waits: list[asyncio.Task[None] | asyncio.TimerHandle] = []
        self._has_large_results = has_large_results(request)
        self._is_held_back = False
        self._prompt_parts = deque[Result]()  # that the engine's thread has handed over

    def start(
        self,
        request: EngineRequest,
        phase: Phase,
        preparations: Sequence[Preparation],
        coalescer: OutputCoalescer | None,
    ) -> None:
        ended = {index for index, each in enumerate(self._request.resume) if each.has_ended}
        self._state = state = RequestState(request, not preparations, ended)
        self._phase, self._coalescer = phase, coalescer
        self._output_processor = OutputProcessor(
            state, self._info, self._request, self._tracker.clock
        )

        async def prepare() -> None:
            completed = request
            for preparation in preparations:
                completed = await preparation(completed)
            self._engine.complete(state, completed)

        if preparations:
            self.run_beside(prepare)
        if allotted_ms := self._request.allotted_time_ms:
            self._waits.append(self._loop.call_later(allotted_ms / 1000, self.cut_short, TIMED_OUT))
        receive = functools.partial(coalescer.add, self._receive) if coalescer else self._receive
        self._engine.submit(state, receive)

    def run_beside(self, work: Callable[[], Awaitable[None]]) -> None:
        """Then wake the engine. It ends with the request, and its failure is the request's."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._give_up(error)
            else:
                self._engine.wake()

        if not self.has_ended:
            self._waits.append(asyncio.create_task(run()))

    def take_prompt_part(self, part: Result) -> None:
        """On the engine's thread."""
        self._prompt_parts.append(part)
        self._loop.call_soon_threadsafe(self._send_prompt_parts)

    def cut_short(self, reason: FinishReason) -> None:
        """End it now with the tokens so far, however long the engine's step still takes."""
        if self._coalescer is not None:
            self._coalescer.flush()
        if self._phase is None:
            return
        try:
            for output in cut_short(self._state, reason, self._output_processor.num_sent):
                self._receive(output)
        except Exception as error:
            self._give_up(error)

    def drop_sequence(self, index: int) -> None:
        if self._output_processor.num_sent.pop(index, None) is not None:
            self._engine.drop_sequence(self._state, index)

    def hold_back(self, is_held_back: bool) -> None:
        """Keep it out of the steps, while its results leave more slowly than they come."""
        if is_held_back != self._is_held_back:
            self._is_held_back = is_held_back
            self._engine.hold_back(self._state, is_held_back)

    def close(self) -> None:
        self.has_ended = True
        for wait in self._waits:
            wait.cancel()
        if self._phase is not None:
            self._engine.remove(self._state)
            phase, self._phase = self._phase, None
            phase.close()
            if self._tracker.observers:
                self._tracker.end(self._record(phase))

    def fail(self, error: RequestError) -> None:
        if self._phase is not None:
            self._outcome, self._error = "error", error
            self.close()
            self._reply(Response(request_id=self._request_id, error=error.to_proto()))

    def _record(self, phase: Phase) -> RequestRecord:
        summary, origin = Result(), self._tracker.origin
        self._output_processor.summarize(summary, with_metrics=True)
        phase.annotate(SequenceOutput(self._state, 0, 0, [], [], NOT_FINISHED, False), summary)
        return RequestRecord(
            origin.request_id,
            self._request,
            summary.perf_metrics,
            self._output_processor.num_tokens,
            summary.cached_tokens,
            self._outcome,
            origin.prompt_index,
            self._error,
        )

    def _send_prompt_parts(self) -> None:
        while self._prompt_parts:
            part = self._prompt_parts.popleft()
            if self._phase is not None:
                self._reply(Response(request_id=self._request_id, result=part))

    def _receive(self, output: SequenceOutput) -> None:
        if self._prompt_parts:
            self._send_prompt_parts()
        if self._phase is None:  # closed while the coalescer held this output
            return
        try:
            if output.is_last and self._state.failure is not None:
                raise self._state.failure
            responses = self._write(output, self._phase)
        except Exception as error:
            self._release_unleased(output)
            self._give_up(error)
            return
        if output.is_final:
            self._outcome = outcome_of(self._output_processor.finish_reasons)
            self._release_unleased(output)
            self.close()
        for response in responses:
            self._reply(response)

    def _give_up(self, error: Exception) -> None:
        self.fail(as_request_error(error, self._tracker.origin.request_id))

    def _release_unleased(self, output: SequenceOutput) -> None:
        """Blocks that no lease has taken over."""
        if output.leased_blocks is not None:
            self._engine.end_lease(output.leased_blocks, self._state.dp_rank)

    def _write(self, output: SequenceOutput, phase: Phase) -> list[Response]:
        response = Response(request_id=self._request_id)
        if self._output_processor.write(output, response.result):
            phase.annotate(output, response.result)
        if self._has_large_results and response.ByteSize() > MAX_RESULT_BYTES:
            parts = split_result(response.result)
            return [Response(request_id=self._request_id, result=part) for part in parts]
        return [response]
