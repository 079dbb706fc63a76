"""The `Inference` service, the same on a router and on a worker."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from grpc.aio import ServicerContext

from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.cache_pb2 import WatchCacheRequest

from ..observability.tracing import set_trace_context
from ..protocol.checks import refuse_unknown_fields
from ..protocol.cost import has_large_results
from ..protocol.requests import limit_time, new_request_id
from ..protocol.results import Accumulator, ResultCollector, split_result
from ..utils.errors import RequestError, invalid
from ..utils.logs import current_request_id
from ..utils.messages import fields_of
from .backend import Backend, start
from .embedding import embed
from .reply_budget import current_reply

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"]

# A request ends a tenth of its time before the call's deadline, so that its last result arrives.
_MIN_MARGIN_S, _MAX_MARGIN_S = 0.03, 0.5


class InferenceService:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def Generate(self, request: pb.Request, context: ServicerContext) -> None:
        backend, request_id, writer = self._backend, new_request_id(), None
        current_request_id.set(request_id)
        if (time_left_s := context.time_remaining()) is not None:
            margin_s = min(max(time_left_s / 10, _MIN_MARGIN_S), _MAX_MARGIN_S)
            limit_time(request, time_left_s - margin_s)
        set_trace_context(context.invocation_metadata() or ())
        try:
            with backend.request_contexts.register(request_id, request) as request_context:
                await context.send_initial_metadata((("x-request-id", str(request_id)),))
                await backend.prepare(request)
                (results,) = start(backend, [request_context], [request])
                writer = _Writer(request_id, request, context)
                await writer.write_all(results, request.streaming)
        except RequestError as error:
            if writer is None or not writer.has_written:
                backend.monitor.count_refusal(error)
            raise

    async def Embed(self, request: pb.EmbedRequest, context: ServicerContext) -> pb.EmbedResponse:
        current_request_id.set(request_id := new_request_id())
        set_trace_context(context.invocation_metadata() or ())
        with self._backend.monitor.counting_refusals():
            response = await embed(self._backend, request_id, request)
        if reply := current_reply.get():  # gRPC sends it only after this call has returned
            reply.retain()
            context.add_done_callback(lambda _: reply.close())  # pyright: ignore[reportArgumentType]
        return response

    async def Abort(self, request: pb.AbortRequest, context: object) -> pb.AbortResponse:
        if request.WhichOneof("key") is None:
            raise invalid("request_id", "is required, or else client_id or label")
        return pb.AbortResponse(num_aborted=self._backend.abort(request))

    async def Tokenize(self, request: pb.TokenizeRequest, context: object) -> pb.TokenizeResponse:
        refuse_unknown_fields(request, "request")
        text = pb.Request(**fields_of(request))
        await self._backend.tokenize(text)
        return pb.TokenizeResponse(token_ids=text.input_token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: object
    ) -> pb.DetokenizeResponse:
        return pb.DetokenizeResponse(text=self._backend.detokenize(request.token_ids[:]))

    async def GetModelInfo(self, request: object, context: object) -> pb.ModelInfo:
        return self._backend.model_info()

    async def OpenSession(
        self, request: pb.OpenSessionRequest, context: object
    ) -> pb.OpenSessionResponse:
        refuse_unknown_fields(request, "request")
        return pb.OpenSessionResponse(session_id=self._backend.open_session(request))

    async def CloseSession(
        self, request: pb.CloseSessionRequest, context: object
    ) -> pb.CloseSessionResponse:
        self._backend.close_session(request.session_id)
        return pb.CloseSessionResponse()

    async def WatchCache(self, request: WatchCacheRequest, context: ServicerContext) -> None:
        refuse_unknown_fields(request, "request")
        async with aclosing(self._backend.watch_cache(request)) as responses:
            async for response in responses:
                await context.write(response)


class _Writer:
    """Uses `context.write`. With `yield`, gRPC would not close the generator on a disconnect."""

    def __init__(self, request_id: int, request: pb.Request, context: ServicerContext) -> None:
        self.has_written = False
        self._request_id = request_id
        self._client_id = request.client_id if request.HasField("client_id") else None
        self._context = context
        self._has_large_results = has_large_results(request)
        repeats = request.return_all_generated_tokens and request.streaming
        self._accumulate = Accumulator() if repeats else None
        has_input = request.output_config.include_input_in_output
        self._input = request.input_token_ids[:] if has_input else []

    async def write_all(self, results: AsyncGenerator[pb.Result], is_streaming: bool) -> None:
        async with aclosing(results):
            if is_streaming:
                async for result in results:
                    await self._write(result)
                return
            collector = ResultCollector(self._has_large_results)
            async for result in results:
                collector.add(result)
        indices = collector.indices
        for index in indices:
            for part in collector.parts(index, is_last=index == indices[-1]):
                await self._write(part)

    async def _write(self, result: pb.Result) -> None:
        self.has_written = True
        if self._accumulate:
            result = self._accumulate(result)
        for part in split_result(result):
            response = pb.Response(
                request_id=self._request_id, client_id=self._client_id, result=part
            )
            if self._input:
                self._add_input(response.result)
            await self._context.write(response)

    def _add_input(self, result: pb.Result) -> None:
        if result.output_offset:
            result.output_offset += len(self._input)
        elif result.output_token_ids or result.is_sequence_final:
            result.output_token_ids[:0] = self._input
