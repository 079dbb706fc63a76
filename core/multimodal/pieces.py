"""Media on their way from a router to the worker that has asked for them."""

import asyncio
from collections.abc import Callable, Iterator

from grpc import StatusCode

from splitserve.v1.media_pb2 import Media
from splitserve.v1.worker_pb2 import MediaKey, MediaPiece

from ..utils.errors import RequestError

_PIECE_BYTES = 1 << 20


def media_needed() -> RequestError:
    message = "multimodal_input names media that are not cached. Send the request again with them."
    return RequestError(StatusCode.FAILED_PRECONDITION, message, "media", "media_needed")


def in_pieces(key: MediaKey, media: Media) -> Iterator[MediaPiece]:
    data = media.SerializeToString()
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield MediaPiece(key=key, data=data[start:end], is_last=end >= len(data))


class AwaitedMedia:
    """The worker's side."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` has `take_wanted` called soon."""
        self._ring = wake
        self._wanted: list[MediaKey] = []
        self._awaited: dict[tuple[int, int], tuple[list[bytes], asyncio.Future[Media]]] = {}

    async def ask(self, request_id: int, index: int) -> Media:
        self._awaited[request_id, index] = [], (arrival := asyncio.Future[Media]())
        self._wanted.append(MediaKey(request_id=request_id, index=index))
        self._ring()
        try:
            return await arrival
        finally:
            self._awaited.pop((request_id, index), None)

    def take_wanted(self) -> list[MediaKey]:
        wanted, self._wanted = self._wanted, []
        return wanted

    def put(self, piece: MediaPiece) -> None:
        """One that nobody waits for is dropped."""
        parts, arrival = self._awaited.get((piece.key.request_id, piece.key.index), ([], None))
        parts.append(piece.data)
        if arrival is None or arrival.done() or not piece.is_last:
            return
        if piece.HasField("error"):
            arrival.set_exception(RequestError.from_proto(piece.error))
        else:
            arrival.set_result(Media.FromString(b"".join(parts)))
