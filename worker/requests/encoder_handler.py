"""An encoder-only request on a worker. The engine never hears of it."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from splitserve.v1.inference_pb2 import (
    NOT_FINISHED,
    TIMED_OUT,
    FinishReason,
    PerfMetrics,
    Request,
    Response,
)

from ...core.observability.monitor import RequestTracker
from ...core.observability.records import RequestRecord, outcome_of
from ...core.protocol.results import never_started, split_result
from ...core.utils.errors import RequestError, as_request_error
from ...engine.types.multimodal import MultimodalInput
from .handler import Reply
from .output_processor import add_encoder_output


class EncoderHandler:
    """It has the methods of a `RequestHandler` that others use."""

    def __init__(
        self, request_id: int, request: Request, reply: Reply, watch: RequestTracker, worker_id: str
    ) -> None:
        self._request_id = request_id
        self._request = request
        self._reply = reply
        self._watch = watch
        self._metrics = PerfMetrics(context_server=worker_id, arrival_time=time.time())
        self._waits: list[asyncio.Task[None] | asyncio.TimerHandle] = []
        self._on_end: Callable[[], object] | None = None  # while it runs

    def start(
        self,
        media: MultimodalInput,
        fill: Callable[[int], Awaitable[None]],
        on_end: Callable[[], object],
    ) -> None:
        async def encode_all() -> None:
            try:
                for index in range(len(media.spans)):
                    await fill(index)
            except Exception as error:
                self._end("error", failure := as_request_error(error, self._request_id))
                self._reply(Response(request_id=self._request_id, error=failure.to_proto()))
            else:
                self._finish(NOT_FINISHED, media)

        self._on_end = on_end
        self._waits.append(asyncio.create_task(encode_all()))
        if allotted_s := self._request.allotted_time_ms / 1000:
            loop = asyncio.get_running_loop()
            self._waits.append(loop.call_later(allotted_s, self.cut_short, TIMED_OUT))

    def cut_short(self, reason: FinishReason) -> None:
        if self._on_end is not None:
            self._finish(reason, None)

    def drop_sequence(self, index: int) -> None:
        """It has none."""

    def hold_back(self, is_held_back: bool) -> None:
        """It has only one result."""

    def close(self) -> None:
        self._end("cancelled")

    def _finish(self, reason: FinishReason, media: MultimodalInput | None) -> None:
        self._end(outcome_of([reason]))
        result = never_started(self._request, reason)[-1]
        result.sequence_index = 0
        if media is not None:
            add_encoder_output(media, result)
        if self._request.output_config.return_perf_metrics:
            result.perf_metrics.CopyFrom(self._metrics)
        for part in split_result(result):
            self._reply(Response(request_id=self._request_id, result=part))

    def _end(self, outcome: str, error: RequestError | None = None) -> None:
        if (on_end := self._on_end) is None:
            return
        self._on_end, origin = None, self._watch.origin
        on_end()
        for wait in self._waits:
            wait.cancel()
        self._metrics.last_token_time = time.time()
        own = self._request, self._metrics, 0, 0, outcome
        self._watch.end(RequestRecord(origin.request_id, *own, origin.prompt_index, error))
