"""Requests with media on a worker: their embeddings as the engine needs them, or those alone."""

import asyncio
import functools
from collections.abc import Callable

from splitserve.v1.inference_pb2 import Request

from ...engine.types.multimodal import MultimodalInput
from .encoder_handler import EncoderHandler
from .encoding import Encoding, Supply
from .handler import RequestHandler


class WorkerMedia:
    def __init__(
        self, encoding: Encoding, wake: Callable[[], None], is_paused: Callable[[], bool]
    ) -> None:
        self.encoding = encoding
        self.encoder_handlers: set[EncoderHandler] = set()  # that are running
        self._wake = wake
        self._is_paused = is_paused

    def serve(
        self, handler: RequestHandler, media: MultimodalInput, request: Request, supply: Supply
    ) -> None:
        """A pause takes a sequence's blocks, and the encoder goes on meanwhile."""
        loop, begun = asyncio.get_running_loop(), set[int]()

        def begin(indices: list[int]) -> None:
            for index in (index for index in indices if index not in begun):
                begun.add(index)
                handler.run_beside(
                    functools.partial(self.encoding.fill, media, index, request, supply)
                )

        media.ask_for = functools.partial(loop.call_soon_threadsafe, begin)
        media.is_cancelled = lambda: handler.has_ended or self._is_paused()

    def only_encode(
        self, handler: EncoderHandler, media: MultimodalInput, request: Request, supply: Supply
    ) -> None:
        def on_end() -> None:
            self.encoder_handlers.remove(handler)
            self._wake()  # so that the load is reported

        self.encoder_handlers.add(handler)
        handler.start(
            media, lambda index: self.encoding.fill(media, index, request, supply), on_end
        )
