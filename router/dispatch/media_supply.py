"""Sends a worker the media that it asks for: unchanged, or encoded by the encoder fleet."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from splitserve.v1.inference_pb2 import Result
from splitserve.v1.media_pb2 import Media
from splitserve.v1.worker_pb2 import MediaKey, MediaPiece

from ...core.multimodal.transfer import join_entries, media_needed, split_media
from ...core.protocol.requests import is_encoder_only
from ...core.serving.request_context import RequestContext
from ...core.utils.errors import as_request_error
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import WorkerRegistry
from .derive import encoder_request
from .routed_request import RoutedRequest

_Run = Callable[[RoutedRequest], AsyncGenerator[Result]]


async def supply_media(
    routed: RoutedRequest, key: MediaKey, worker: RemoteWorker, registry: WorkerRegistry, run: _Run
) -> None:
    try:
        if not routed.media:
            raise media_needed()
        media = routed.media[key.index]
        is_encoded = media.HasField("embedding") or is_encoder_only(routed.request)
        # During a rolling update the versions differ, and the worker encodes for itself.
        versions = {encoder.weights_digest for encoder in registry.ready("encoder")}
        if not is_encoded and versions == {worker.weights_digest}:
            media = await _encode(routed, key.index, run)
        pieces = split_media(key, media)
    except Exception as error:
        failure = as_request_error(error, routed.request_context.request_id)
        pieces = [MediaPiece(key=key, is_last=True, error=failure.to_proto())]
    for piece in pieces if worker.has(key.request_id) else ():
        worker.outbox.put(piece)


async def _encode(routed: RoutedRequest, index: int, run: _Run) -> Media:
    media, request_id = routed.media[index], routed.request_context.request_id
    request_context = RequestContext(request_id, is_first=False, origin=routed.origin)
    encoding = RoutedRequest(request_context, encoder_request(routed.request, index), [media])
    encoding.has_begun = True
    async with aclosing(run(encoding)) as results:
        entries = [entry async for result in results for entry in result.encoder_output]
    return join_entries(entries)[0] if entries else media  # none if the encoder aborted it
