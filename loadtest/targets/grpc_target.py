"""splitserve's own `Inference` service, on a router or a worker."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
import uvloop
from grpc import StatusCode

from splitserve.v1.inference_pb2 import GetModelInfoRequest, OutputConfig, Request, Response, Result
from splitserve.v1.inference_pb2_grpc import InferenceStub

from ...core.security.tls import client_tls_files
from ...core.serving.channels import ChannelFactory
from ...core.utils.errors import SetupError
from ...core.utils.messages import fields_of
from ...core.utils.network import split_address
from ..load.prompts import Prompt
from ..load.records import RequestFailed, RequestRecord
from .target import Clock, Send, cut_short

SCHEMES = ("grpc://", "grpcs://")

_GENERATE = "/splitserve.v1.Inference/Generate"
_HANDSHAKE_TIMEOUT_S = 30
_REFUSALS = (StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE)


class GrpcTarget:
    """The constructor checks that the server answers, and asks for its context length."""

    def __init__(self, address: str, *, text: bool = False, api_key: str | None = None) -> None:
        self._address = address.rpartition("://")[2].rstrip("/")
        tls_files = client_tls_files() if address.startswith("grpcs://") else None
        self._channels = ChannelFactory.for_client(api_key, tls_files)
        try:
            split_address(self._address)
        except ValueError:
            raise SetupError(f"{address} is not grpc://HOST:PORT.") from None
        self.model: str | None = None
        self.needs_text = text
        self.notes: list[str] = []
        self.context_length = uvloop.run(self._ask_context_length())

    def try_settings(self, settings: Iterable[Request]) -> None:
        """Does nothing, since splitserve accepts every setting that it dumps."""

    def encode(self, prompt: Prompt, max_tokens: int, settings: Request | None) -> bytes:
        fields: dict[str, Any] = {
            "prompt" if isinstance(prompt, str) else "input_token_ids": prompt
        }
        fields |= {"ignore_eos": True} if settings is None else fields_of(settings)
        config = OutputConfig(return_perf_metrics=True)
        return Request(
            max_tokens=max_tokens, streaming=True, output_config=config, **fields
        ).SerializeToString()

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        async with self._channels.open(self._address) as channel:
            generate = channel.unary_stream(_GENERATE, response_deserializer=Response.FromString)
            yield functools.partial(_send, generate)

    async def _ask_context_length(self) -> int | None:
        async with self._channels.open(self._address) as channel:
            ask = InferenceStub(channel).GetModelInfo
            try:
                return (await ask(GetModelInfoRequest(), timeout=_HANDSHAKE_TIMEOUT_S)).max_seq_len
            except grpc.aio.AioRpcError as error:
                if error.code() == StatusCode.UNAUTHENTICATED:
                    raise SetupError(f"{error.details()} Give it with --api-key.") from None
                raise SetupError(
                    f"Nothing serves gRPC at {self._address} ({error.details()}). "
                    "`splitserve up` prints its gRPC address."
                ) from None


async def _send(generate: Any, body: bytes, record: RequestRecord, clock: Clock) -> None:
    call, result = generate(body), Result()
    try:
        async for response in call:
            result = response.result
            record.token_times_s += [clock()] * len(result.output_token_ids)
    except grpc.aio.AioRpcError as error:
        is_refusal = error.code() in _REFUSALS and not record.token_times_s
        message = f"{error.code().name}: {error.details()}"
        raise RequestFailed("refused" if is_refusal else "failed", message) from None
    finally:
        call.cancel()
    if not (result.is_final and record.token_times_s):
        raise cut_short(record)
    record.num_output_tokens = len(record.token_times_s)
    record.num_prompt_tokens = result.usage.prompt_tokens
    record.cached_tokens = result.cached_tokens
    record.perf_metrics = fields_of(result.perf_metrics)
