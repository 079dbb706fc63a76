"""One request on a worker, from its start to its last result."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Protocol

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
from ...engine.types.request import Job
from ...engine.types.sequence import Output
from .coalescer import OutputCoalescer
from .output_processor import OutputProcessor

Reply = Callable[[Response], None]


class Phase(Protocol):
    """What a request's type adds to the running of a job."""

    def annotate(self, output: Output, result: Result) -> None:
        """Complete each sequence's first result and its last."""
        ...

    def close(self) -> None: ...


class BothPhases:
    def annotate(self, output: Output, result: Result) -> None:
        if result.HasField("perf_metrics"):
            result.perf_metrics.generation_server = result.perf_metrics.context_server
            result.perf_metrics.transport = "recompute" if output.job.resumed else "local"

    def close(self) -> None:
        pass


class RequestHandler:
    """Replies until the request ends or is closed, and never after."""

    def __init__(
        self,
        request_id: int,
        request: Request,
        job: Job,
        reply: Reply,
        engine: EngineThread,
        info: WorkerInfo,
        watch: RequestTracker,
    ) -> None:
        self.job = job
        self.has_ended = False
        self._request_id = request_id
        self._request = request
        self._watch = watch
        self._outcome = "cancelled"  # unless it ends by itself
        self._error: RequestError | None = None
        self._reply = reply
        self._engine = engine
        self._reporter = OutputProcessor(job, info, request, watch.clock)
        self._phase: Phase | None = None  # while it runs
        self._rounds: OutputCoalescer | None = None
        self._waits: list[asyncio.Task[None] | asyncio.TimerHandle] = []
        self._num_unready = 0
        self._is_bulky = has_large_results(request)
        self._prompt_parts: deque[Result] | None = None  # that the engine's thread has handed over
        self._allotted_s = request.allotted_time_ms / 1000  # 0 is no limit

    def wait_for(self, prepare: Callable[[], Coroutine[None, None, None]]) -> None:
        """Keep the job out of the batch until each such has returned. Call it before `start`."""

        async def wait() -> None:
            await prepare()
            self._num_unready -= 1
            self.job.is_ready = not self._num_unready

        self._num_unready += 1
        self.job.is_ready = False
        self.run_beside(wait)

    def run_beside(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Then wake the engine. It ends with the request, and its failure is the request's."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self.fail(as_request_error(error, self.job.request_id))
            else:
                self._engine.wake()

        if not self.has_ended:
            self._waits.append(asyncio.create_task(run()))

    def start(self, phase: Phase, rounds: OutputCoalescer | None) -> None:
        self._phase, self._rounds = phase, rounds
        if self._allotted_s:
            loop = asyncio.get_running_loop()
            self._waits.append(loop.call_later(self._allotted_s, self.cut_short, TIMED_OUT))
        if self.job.prompt_outputs is not None:
            loop, parts = asyncio.get_running_loop(), deque[Result]()

            def hand_over(part: Result) -> None:
                parts.append(part)
                loop.call_soon_threadsafe(self._send_prompt_parts)

            self._prompt_parts, self.job.prompt_outputs.on_part = parts, hand_over
        receive = functools.partial(rounds.pass_on, self._receive) if rounds else self._receive
        self._engine.submit(self.job, receive)

    def cut_short(self, reason: FinishReason) -> None:
        """End it now with the tokens so far, however long the engine's step still takes."""
        if self._rounds is not None:
            self._rounds.end_round()
        if self._phase is None:
            return
        try:
            for output in cut_short(self.job, reason, self._reporter.num_sent):
                self._receive(output)
        except Exception as error:
            self.fail(as_request_error(error, self.job.request_id))

    def drop_sequence(self, index: int) -> None:
        if self._reporter.num_sent.pop(index, None) is not None:
            self._engine.drop_sequence(self.job, index)

    def hold_back(self, is_held_back: bool) -> None:
        """Keep it out of the steps, while its results leave more slowly than they come."""
        if is_held_back != self.job.is_held_back:
            self.job.is_held_back = is_held_back
            self._engine.wake()

    def close(self) -> None:
        self.has_ended = True
        for wait in self._waits:
            wait.cancel()
        if self._phase is not None:
            self._engine.forget(self.job)
            phase, self._phase = self._phase, None
            phase.close()
            if self._watch.observers:
                self._watch.end(self._record(phase))

    def fail(self, error: RequestError) -> None:
        if self._phase is not None:
            self._outcome, self._error = "error", error
            self.close()
            self._reply(Response(request_id=self._request_id, error=error.to_proto()))

    def _record(self, phase: Phase) -> RequestRecord:
        summary, origin = Result(), self._watch.origin
        self._reporter.summarize(summary, with_metrics=True)
        phase.annotate(Output(self.job, 0, 0, [], [], NOT_FINISHED, is_last=False), summary)
        return RequestRecord(
            origin.request_id,
            self._request,
            summary.perf_metrics,
            self._reporter.num_tokens,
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

    def _receive(self, output: Output) -> None:
        if self._prompt_parts:
            self._send_prompt_parts()
        if self._phase is None:  # closed while this output waited for its round
            return
        if output.is_last and self.job.failure is not None:
            self._give_up(output, self.job.failure)
            return
        try:
            responses = self._write(output, self._phase)
        except Exception as error:
            self._give_up(output, as_request_error(error, self.job.request_id))
            return
        if output.is_final:
            self._outcome = outcome_of(self._reporter.finish_reasons)
            self._give_back(output)
            self.close()
        for response in responses:
            self._reply(response)

    def _give_up(self, output: Output, error: RequestError) -> None:
        self._give_back(output)
        self.fail(error)

    def _give_back(self, output: Output) -> None:
        """Blocks that no lease has taken over."""
        if output.leased_blocks is not None:
            self._engine.end_lease(output.leased_blocks, self.job.dp_rank)

    def _write(self, output: Output, phase: Phase) -> list[Response]:
        response = Response(request_id=self._request_id)
        if self._reporter.write(output, response.result):
            phase.annotate(output, response.result)
        if self._is_bulky and response.ByteSize() > MAX_RESULT_BYTES:
            parts = split_result(response.result)
            return [Response(request_id=self._request_id, result=part) for part in parts]
        return [response]
