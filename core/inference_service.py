"""The `Inference` service, the same on a router and on a worker."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc.aio import ServicerContext

from splitserve.v1 import inference_pb2 as pb

from .backend import Backend
from .embedding import embed
from .errors import RequestError, invalid
from .messages import fields_of
from .requests import new_request_id
from .results import Accumulator, join_sequences, split_result
from .rpc import RpcServer
from .validation.checks import refuse_unknown_fields

# A request ends a tenth of its time before the call's deadline, so that its last result arrives.
_LEAST_MARGIN_S, _MOST_MARGIN_S = 0.03, 0.5
_LONGEST_MS = 2**32 - 1


class InferenceService:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def add_to(self, server: RpcServer) -> None:
        handlers = {}
        for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
            kind, call = getattr(pb, method.input_type.name), getattr(self, method.name)
            make = grpc.unary_unary_rpc_method_handler
            if method.server_streaming:
                make = grpc.unary_stream_rpc_method_handler
            handlers[method.name] = make(
                functools.partial(_handle, kind, call),
                response_serializer=getattr(pb, method.output_type.name).SerializeToString,
            )
        service = grpc.method_handlers_generic_handler("splitserve.v1.Inference", handlers)
        server.grpc.add_generic_rpc_handlers([service])

    async def Generate(self, request: pb.Request, context: ServicerContext) -> None:
        backend, request_id = self._backend, new_request_id()
        _meet_deadline(request, context.time_remaining())
        with backend.tickets.issue(request_id, request) as ticket:
            await context.send_initial_metadata((("x-request-id", str(request_id)),))
            await backend.prepare(request)
            writer = _Writer(request_id, request, context)
            async with aclosing(backend.run(ticket, request)) as results:
                if request.streaming:
                    async for result in results:
                        await writer.write(result)
                else:
                    for result in join_sequences([result async for result in results]):
                        await writer.write(result)

    async def Embed(self, request: pb.EmbedRequest, context: object) -> pb.EmbedResponse:
        return await embed(self._backend, new_request_id(), request)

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


class _Writer:
    """Writes to the call. With `yield`, gRPC would drop a generator unclosed on a hang-up."""

    def __init__(self, request_id: int, request: pb.Request, context: ServicerContext) -> None:
        self._request_id = request_id
        self._client_id = request.client_id if request.HasField("client_id") else None
        self._context = context
        self._accumulate = Accumulator() if request.return_all_generated_tokens else None
        has_input = request.output_config.include_input_in_output
        self._input = request.input_token_ids[:] if has_input else []

    async def write(self, result: pb.Result) -> None:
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


async def _handle(
    kind: type[Message],
    call: Callable[[Any, ServicerContext], Awaitable[Message | None]],
    data: bytes,
    context: ServicerContext,
) -> Message | None:
    """Requests arrive as bytes: gRPC's own parsing answers a malformed one with UNKNOWN."""
    try:
        request = kind.FromString(data)
    except DecodeError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"request is malformed: {error}")
    try:
        return await call(request, context)
    except RequestError as error:
        await context.abort(error.status, error.message)


def _meet_deadline(request: pb.Request, time_left_s: float | None) -> None:
    if time_left_s is None:
        return
    margin_s = min(max(time_left_s / 10, _LEAST_MARGIN_S), _MOST_MARGIN_S)
    time_ms = min(max(1, int(1000 * (time_left_s - margin_s))), _LONGEST_MS)
    if not request.HasField("allotted_time_ms") or time_ms < request.allotted_time_ms:
        request.allotted_time_ms = time_ms
