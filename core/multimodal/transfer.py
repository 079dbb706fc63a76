"""Media and encoder outputs on the wire, where they travel in pieces that each fit a message."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from splitserve.v1.media_pb2 import EncoderOutput, Grid, Media
from splitserve.v1.tensor_pb2 import Tensor
from splitserve.v1.worker_pb2 import MediaKey, MediaPiece

from ..protocol.checks import check_tensor
from ..utils.errors import RequestError, invalid
from ..utils.tensors import to_tensor

_PIECE_BYTES = 1 << 20


def split_into_entries(
    index: int, rows: NDArray[np.float32], grid: Grid
) -> Iterator[EncoderOutput]:
    step = max(1, _PIECE_BYTES // rows[0].nbytes)
    for start in range(0, len(rows), step):
        part = to_tensor(rows[start : start + step])
        yield EncoderOutput(index=index, embedding=part, grid=grid if grid.rows else None)


def join_entries(entries: Iterable[EncoderOutput], param: str = "encoder_output") -> list[Media]:
    """Join the entries of each input, which are consecutive and share an index."""
    joined = []
    for _, run in itertools.groupby(entries, lambda entry: entry.index):
        first, *_ = parts = list(run)
        check_tensor(param, first.embedding, None, None)
        dtype, width = first.embedding.dtype, first.embedding.shape[1]
        for part in parts:
            check_tensor(param, part.embedding, None, width, dtypes=[dtype])
            if part.grid != first.grid:
                raise invalid(param, f"has two grids for index {first.index}")
        shape = sum(part.embedding.shape[0] for part in parts), width
        whole = Tensor(dtype=dtype, shape=shape, data=b"".join(p.embedding.data for p in parts))
        joined.append(Media(embedding=whole, grid=first.grid if first.grid.rows else None))
    return joined


def media_needed() -> RequestError:
    message = "multimodal_input names media that are not cached. Send the request again with them."
    return RequestError(StatusCode.FAILED_PRECONDITION, message, "media", "media_needed")


def split_media(key: MediaKey, media: Media) -> Iterator[MediaPiece]:
    data = media.SerializeToString()
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield MediaPiece(key=key, data=data[start:end], is_last=end >= len(data))


class AwaitedMedia:
    """The media that a worker has asked its router for, and is waiting on."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` must cause a call to `take_wanted` soon."""
        self._wake = wake
        self._wanted: list[MediaKey] = []
        self._awaited: dict[tuple[int, int], tuple[list[bytes], asyncio.Future[Media]]] = {}

    async def ask(self, request_id: int, index: int) -> Media:
        self._awaited[request_id, index] = [], (arrival := asyncio.Future[Media]())
        self._wanted.append(MediaKey(request_id=request_id, index=index))
        self._wake()
        try:
            return await arrival
        finally:
            self._awaited.pop((request_id, index), None)

    def take_wanted(self) -> list[MediaKey]:
        wanted, self._wanted = self._wanted, []
        return wanted

    def put(self, piece: MediaPiece) -> None:
        """A piece that no request is waiting for is dropped."""
        parts, arrival = self._awaited.get((piece.key.request_id, piece.key.index), ([], None))
        parts.append(piece.data)
        if arrival is None or arrival.done() or not piece.is_last:
            return
        if piece.HasField("error"):
            arrival.set_exception(RequestError.from_proto(piece.error))
        else:
            arrival.set_result(Media.FromString(b"".join(parts)))
