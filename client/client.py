"""A connection to a router, or to one worker."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

import grpc
import numpy as np

from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.cache_pb2 import WatchCacheRequest
from splitserve.v1.inference_pb2_grpc import InferenceStub
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest

from ..core.protocol.watch_calls import describe_events, describe_steps
from ..core.security.keys import read_key
from ..core.security.tls import File, client_tls_files
from ..core.serving.channels import ChannelFactory
from ..core.utils.messages import fields_of
from .options import Encoded, Prompt, make_request, prompt_fields
from .result import GenerationResult, Matrix
from .stream import CacheEvents, IterationStats, Stream, as_request_error

T = TypeVar("T")


class Client:
    """Safe to share between threads and event loops. A refusal is a `RequestError`."""

    def __init__(
        self,
        address: str = "127.0.0.1:8001",
        *,
        api_key: str | None = None,
        ca_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
    ) -> None:
        """`address` is HOST:PORT, of the gRPC port. `grpcs://` before it, or any file, means TLS.

        The key and the files default to SPLITSERVE_API_KEY and SPLITSERVE_TLS_CA_FILE and so on.
        """
        files = None
        if address.startswith("grpcs://") or ca_file or cert_file:
            ca, cert, key = client_tls_files()
            cert, key = (cert_file, key_file) if cert_file else (cert, key)
            files = (ca_file or ca, cert, key)
        channels = ChannelFactory.for_client(api_key or read_key("API").first, files)
        target = address.removeprefix("grpc://").removeprefix("grpcs://")
        self._channel = channels.open_blocking(target)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> GenerationResult:
        """Start a request, and return at once. Decoding is greedy unless options say otherwise.

        Shortly before `timeout` seconds have passed, it ends as `timeout`, with the tokens so far.
        """
        request = make_request(prompt, options)
        request.return_all_generated_tokens = False  # outputs have all tokens in any case
        if options.get("streaming") is None:
            request.streaming = not request.best_of
        stream = Stream(self._stub.Generate(request, timeout=timeout))
        return GenerationResult(request, stream, lambda id_: self.abort(request_id=id_))

    def embed(
        self,
        inputs: Iterable[str | Iterable[int]],
        pooling: Literal["last", "mean"] | None = None,
        **options: Any,
    ) -> Matrix:
        """`[input, dimension]`. The options are `adapter`, and `EmbedRequest`'s other fields."""
        entries = [
            prompt_fields(each) for each in ([inputs] if isinstance(inputs, str) else inputs)
        ]
        if adapter := options.pop("adapter", None):
            options["lora_config"] = {"name": adapter}
        mode = pooling and f"POOLING_{pooling.upper()}"
        request = pb.EmbedRequest(inputs=entries, pooling=mode, **options)
        response = _call(self._stub.Embed, request)
        return np.array([embedding.values[:] for embedding in response.embeddings], np.float32)

    def encode(
        self, media: Iterable[Any] = (), prompt: Prompt = (), **options: Any
    ) -> list[Encoded]:
        """Run only the model's encoder: on `media`, or if it takes text, on `prompt`."""
        options |= {"media": list(media), "request_type": "encoder_only"}
        return self.generate(prompt, **options).result().encoder_output

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """Tokenizes text or messages, with the options of `generate` that affect a prompt."""
        fields = fields_of(make_request(prompt, options))
        return _call(self._stub.Tokenize, pb.TokenizeRequest(**fields)).token_ids[:]

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return _call(self._stub.Detokenize, pb.DetokenizeRequest(token_ids=token_ids)).text

    def model_info(self) -> pb.ModelInfo:
        return _call(self._stub.GetModelInfo, pb.GetModelInfoRequest())

    def abort(
        self,
        *,
        request_id: int | None = None,
        client_id: int | None = None,
        label: str | None = None,
    ) -> int:
        """End the requests that have one of these. Returns how many were running."""
        request = pb.AbortRequest(request_id=request_id, client_id=client_id, label=label)
        return _call(self._stub.Abort, request).num_aborted

    def open_session(self, session_id: str | None = None, *, timeout_s: float | None = None) -> str:
        """Returns the id for `session_params`. It closes once it has been idle for `timeout_s`."""
        request = pb.OpenSessionRequest(session_id=session_id, timeout_s=timeout_s)
        return _call(self._stub.OpenSession, request).session_id

    def close_session(self, session_id: str) -> None:
        _call(self._stub.CloseSession, pb.CloseSessionRequest(session_id=session_id))

    def cache_events(
        self,
        worker: str | None = None,
        *,
        after: Mapping[str, int] | None = None,
        once: bool = False,
    ) -> CacheEvents:
        """A snapshot of each worker's cache, and then its changes, as `/kv_cache_events` has them.

        `after` has the last `event_id` seen of each worker. With `once`, it ends when caught up.
        """
        request = WatchCacheRequest(worker=worker, after_event_ids=after, once=once)
        return CacheEvents(self._stub.WatchCache(request), describe_events)

    def iteration_stats(
        self,
        worker: str | None = None,
        *,
        num_latest: int | None = None,
        after: Mapping[str, int] | None = None,
        once: bool = False,
        request_stats: bool = False,
    ) -> IterationStats:
        """Each worker's latest steps, and then each new one, as `/iteration_stats` has them.

        `after` has the last `iter` seen of each worker. With `once`, it ends when caught up.
        """
        request = WatchIterationStatsRequest(
            worker=worker,
            after_iters=after,
            num_latest=num_latest,
            once=once,
            request_stats=request_stats,
        )
        return IterationStats(self._stub.WatchIterationStats(request), describe_steps)

    def close(self) -> None:
        """Cancels the requests that still run."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _call(method: Callable[[Any], T], request: object) -> T:
    try:
        return method(request)
    except grpc.RpcError as error:
        raise as_request_error(error) from None
