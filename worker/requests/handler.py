"""One request on a worker, from its start to its last result."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from splitserve.v1.inference_pb2 import (
    NOT_FINISHED,
    TIMED_OUT,
    FinishReason,
    PerfMetrics,
    Request,
    Response,
    Result,
)
from splitserve.v1.worker_pb2 import WorkerInfo

from ...core.observability.monitor import RequestTracker
from ...core.observability.records import RequestRecord, outcome_of
from ...core.protocol.cost import has_large_results
from ...core.protocol.results import MAX_RESULT_BYTES, never_started, split_result
from ...core.utils.errors import as_request_error
from ...engine.scheduler.forking import cut_short
from ...engine.thread import EngineThread
from ...engine.types.multimodal import MultimodalInput
from ...engine.types.request import EngineRequest
from ...engine.types.sequence import RequestState, SequenceOutput
from ..phase import Phase
from .coalescer import OutputCoalescer
from .output_processor import OutputProcessor, add_encoder_output

Reply = Callable[[Response], None]
Encode = Callable[[int], Awaitable[None]]
"""Adds the embedding of one of a request's media, by its index."""
Preparation = Callable[[EngineRequest], Awaitable[EngineRequest]]
"""Adds what takes time to get, such as a compiled grammar. The request is queued meanwhile."""


class RequestHandler:
    """A request's life cycle. It replies until the request ends or is closed, and never after."""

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
        self._tasks: list[asyncio.Task[None] | asyncio.TimerHandle] = []
        self._record = RequestRecord(
            tracker.origin.request_id, request, PerfMetrics(), 0, 0, outcome="cancelled"
        )
        self._record.prompt_index = tracker.origin.prompt_index

    def cut_short(self, reason: FinishReason) -> None:
        """End it now with its output so far, however long the engine's step still takes."""
        raise NotImplementedError

    def drop_sequence(self, index: int) -> None:
        """Stop one of its sequences, if it has any."""

    def hold_back(self, is_held_back: bool) -> None:
        """Keep it out of the steps, while its results leave more slowly than they come."""

    def fail(self, error: Exception) -> None:
        failure = as_request_error(error, self._record.request_id)
        if not self.has_ended:
            self._record.outcome, self._record.error = "error", failure
            self.close()
            self._reply(Response(request_id=self._request_id, error=failure.to_proto()))

    def close(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            while self._tasks:
                self._tasks.pop().cancel()
            self._clean_up()
            self._tracker.end(self._record)

    def _clean_up(self) -> None:
        """Release what the request holds, and complete its record."""
        raise NotImplementedError

    def _start_timeout(self) -> None:
        if allotted_ms := self._request.allotted_time_ms:
            self._tasks.append(self._loop.call_later(allotted_ms / 1000, self.cut_short, TIMED_OUT))

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run it, and then wake the engine. It ends with the request, and can fail the request."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self.fail(error)
            else:
                self._engine.wake()

        if not self.has_ended:
            self._tasks.append(asyncio.create_task(run()))

    def _send(self, result: Result) -> None:
        self._reply(Response(request_id=self._request_id, result=result))


class EncoderHandler(RequestHandler):
    """An encoder-only request, which never enters the engine."""

    def start(self, media: MultimodalInput, encode: Encode, running: set["EncoderHandler"]) -> None:
        async def encode_all() -> None:
            for index in range(len(media.spans)):
                await encode(index)
            self._finish(NOT_FINISHED, media)

        self._record.metrics = PerfMetrics(context_server=self._info.id, arrival_time=time.time())
        self._running = running
        running.add(self)
        self._spawn(encode_all)
        self._start_timeout()

    def cut_short(self, reason: FinishReason) -> None:
        if not self.has_ended:
            self._finish(reason, None)

    def _finish(self, reason: FinishReason, media: MultimodalInput | None) -> None:
        self._record.outcome = outcome_of([reason])
        self.close()
        result = never_started(self._request, reason)[-1]
        result.sequence_index = 0
        if media is not None:
            add_encoder_output(media, result)
        if self._request.output_config.return_perf_metrics:
            result.perf_metrics.CopyFrom(self._record.metrics)
        for part in split_result(result):
            self._send(part)

    def _clean_up(self) -> None:
        self._running.remove(self)
        self._engine.wake()  # so that the load is reported
        self._record.metrics.last_token_time = time.time()


class EngineHandler(RequestHandler):
    """A request that runs on the engine."""

    def encode_on_demand(
        self, media: MultimodalInput, encode: Encode, is_paused: Callable[[], bool]
    ) -> None:
        """Encode the media that the engine asks for. A pause ends its wait, not the encoding."""
        started = set[int]()

        def start(indices: list[int]) -> None:
            for index in (index for index in indices if index not in started):
                started.add(index)
                self._spawn(functools.partial(encode, index))

        media.ask_for = functools.partial(self._loop.call_soon_threadsafe, start)
        media.is_cancelled = lambda: self.has_ended or is_paused()

    def start(
        self,
        request: EngineRequest,
        phase: Phase,
        preparations: Sequence[Preparation],
        coalescer: OutputCoalescer | None,
        round_ms: int,
    ) -> None:
        outputs = request.prompt_outputs
        outputs = outputs and outputs._replace(on_part=self._queue_prompt_part)
        request = replace(request, connector=phase.connector, prompt_outputs=outputs)
        ended = {index for index, each in enumerate(self._request.resume) if each.has_ended}
        self._state = state = RequestState(request, not preparations, ended)
        self._phase, self._coalescer = phase, coalescer
        self._processor = OutputProcessor(state, self._info, self._request, self._tracker.clock)
        self._has_large_results = has_large_results(self._request)
        self._is_held_back = False
        self._prompt_parts = deque[Result]()

        async def prepare() -> None:
            completed = request
            for preparation in preparations:
                completed = await preparation(completed)
            if not self.has_ended:  # `wait_for` can swallow a cancellation
                self._engine.complete(state, completed)

        if preparations:
            self._spawn(prepare)
        self._start_timeout()
        receive = self._receive
        if coalescer:
            receive = functools.partial(coalescer.add, receive, own_interval_ms=round_ms)
        self._engine.submit(state, receive)

    def cut_short(self, reason: FinishReason) -> None:
        if self._coalescer is not None:
            self._coalescer.flush()
        if self.has_ended:
            return
        try:
            for output in cut_short(self._state, reason, self._processor.num_sent):
                self._receive(output)
        except Exception as error:
            self.fail(error)

    def drop_sequence(self, index: int) -> None:
        if self._processor.num_sent.pop(index, None) is not None:
            self._engine.drop_sequence(self._state, index)

    def hold_back(self, is_held_back: bool) -> None:
        if is_held_back != self._is_held_back:
            self._is_held_back = is_held_back
            self._engine.hold_back(self._state, is_held_back)

    def _clean_up(self) -> None:
        self._engine.remove(self._state)
        self._phase.close()
        if self._tracker.observers:
            summary, record = Result(), self._record
            self._processor.summarize(summary, with_metrics=True)
            empty = SequenceOutput(self._state, 0, 0, [], [], NOT_FINISHED, is_last=False)
            self._phase.annotate(empty, summary)
            record.metrics, record.cached_tokens = summary.perf_metrics, summary.cached_tokens
            record.num_output_tokens = self._processor.num_tokens

    def _queue_prompt_part(self, part: Result) -> None:
        """Called on the engine's thread."""
        self._prompt_parts.append(part)
        self._loop.call_soon_threadsafe(self._send_prompt_parts)

    def _send_prompt_parts(self) -> None:
        while self._prompt_parts:
            part = self._prompt_parts.popleft()
            if not self.has_ended:
                self._send(part)

    def _receive(self, output: SequenceOutput) -> None:
        if self._prompt_parts:
            self._send_prompt_parts()
        if self.has_ended:  # it was closed while the coalescer held this output
            return
        if output.is_last and self._state.failure is not None:
            self._fail_at(output, self._state.failure)
            return
        try:
            responses = self._write(output)
        except Exception as error:
            self._fail_at(output, error)
            return
        if output.is_final:
            self._record.outcome = outcome_of(self._processor.finish_reasons)
            self._free_unleased_blocks(output)
            self.close()
        for response in responses:
            self._reply(response)

    def _fail_at(self, output: SequenceOutput, error: Exception) -> None:
        self._free_unleased_blocks(output)
        self.fail(error)

    def _free_unleased_blocks(self, output: SequenceOutput) -> None:
        if output.leased_blocks is not None:  # no lease has taken them over
            self._engine.end_lease(output.leased_blocks, self._state.dp_rank)

    def _write(self, output: SequenceOutput) -> list[Response]:
        response = Response(request_id=self._request_id)
        if self._processor.write(output, response.result):
            self._phase.annotate(output, response.result)
        if self._has_large_results and response.ByteSize() > MAX_RESULT_BYTES:
            parts = split_result(response.result)
            return [Response(request_id=self._request_id, result=part) for part in parts]
        return [response]
