"""Giving a worker the media that it asks for: as they came, or through the encoder fleet."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from splitserve.v1.inference_pb2 import REQUEST_TYPE_ENCODER_ONLY, Request, Result
from splitserve.v1.media_pb2 import Media, MultimodalInput
from splitserve.v1.worker_pb2 import MediaKey, MediaPiece

from ...core.multimodal.outputs import join_entries
from ...core.multimodal.pieces import in_pieces, media_needed
from ...core.protocol.requests import is_encoder_only, new_request_id
from ...core.serving.request_context import RequestContext
from ...core.utils.errors import as_request_error
from ...core.utils.messages import fields_of
from ..registry.remote_worker import RemoteWorker
from ..registry.roster import Roster
from .routed_request import RoutedRequest


class MediaSupply:
    def __init__(
        self, registry: Roster, run: Callable[[RoutedRequest], AsyncGenerator[Result]]
    ) -> None:
        self._registry = registry
        self._run = run

    def answer(self, worker: RemoteWorker, key: MediaKey, routed: RoutedRequest) -> None:
        routed.errands.append(asyncio.create_task(self._answer(worker, key, routed)))

    async def _answer(self, worker: RemoteWorker, key: MediaKey, routed: RoutedRequest) -> None:
        try:
            pieces = in_pieces(key, await self._find(routed, key.index, worker))
        except Exception as error:
            failure = as_request_error(error, routed.request_context.request_id)
            pieces = [MediaPiece(key=key, is_last=True, error=failure.to_proto())]
        for piece in pieces if worker.has(key.request_id) else ():
            worker.outbox.put(piece)

    async def _find(self, routed: RoutedRequest, index: int, worker: RemoteWorker) -> Media:
        if not routed.media:
            raise media_needed()
        media = routed.media[index]
        is_last_stop = media.HasField("embedding") or is_encoder_only(routed.request)
        versions = {encoder.weights_digest for encoder in self._registry.ready("encoder")}
        if is_last_stop or versions != {worker.weights_digest}:  # in a roll it encodes for itself
            return media
        request_context = RequestContext(
            routed.request_context.request_id, is_first=False, origin=routed.origin
        )
        errand = RoutedRequest(request_context, _encoder_request(routed.request, index), [media])
        errand.attempt_id = new_request_id()  # so that it passes as one that has begun
        async with aclosing(self._run(errand)) as results:
            entries = [entry async for result in results for entry in result.encoder_output]
        return join_entries(entries)[0] if entries else media  # its worker's requests were aborted


def _encoder_request(request: Request, index: int) -> Request:
    """It has one span, and the token after that, which an encoder-decoder's prompt needs."""
    whole, own = request.multimodal_input, slice(index, index + 1)
    start, length = whole.multimodal_positions[index], whole.multimodal_lengths[index]
    return Request(
        request_type=REQUEST_TYPE_ENCODER_ONLY,
        input_token_ids=request.input_token_ids[start : start + length + 1],
        max_tokens=1,
        priority=request.priority,
        **fields_of(request, ("cache_salt", "tenant")),
        multimodal_input=MultimodalInput(
            multimodal_hashes=whole.multimodal_hashes[own],
            multimodal_positions=[0],
            multimodal_lengths=[length],
            grids=whole.grids[own],
        ),
    )
