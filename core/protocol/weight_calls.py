"""Checks of the calls about weights, which a router and a worker both make."""

from collections.abc import AsyncIterator

from grpc import StatusCode

from splitserve.v1.admin_pb2 import InitWeightsUpdateGroupRequest, UpdateWeightsFromTensorRequest

from ..utils.errors import RequestError, invalid
from ..utils.network import is_host
from .checks import check_range, refuse_unknown_fields

DEFAULT_GROUP_TIMEOUT_S = 60
PIECE_BYTES = 1 << 20  # of a file, in one message


def complete_group(request: InitWeightsUpdateGroupRequest, num_workers: int) -> None:
    """Check it, and fill in the first rank and the world size."""
    if not is_host(request.master_address):
        raise invalid("master_address", "must be a host's name or IP address, with no port")
    check_range("master_port", request.master_port, 1, 65535)
    if request.backend not in ("", "gloo", "nccl"):
        raise invalid("backend", f"must be gloo or nccl, not {request.backend[:50]!r}")
    if request.HasField("timeout_s"):
        check_range("timeout_s", request.timeout_s, 0.1, 86_400)
    if not request.HasField("rank_offset"):
        request.rank_offset = 1
    check_range("rank_offset", request.rank_offset, 1, 1 << 16)
    if not request.HasField("world_size"):
        request.world_size = request.rank_offset + num_workers
    check_range("world_size", request.world_size, request.rank_offset + num_workers, 1 << 17)


async def read_upload(
    messages: AsyncIterator[UpdateWeightsFromTensorRequest],
) -> tuple[UpdateWeightsFromTensorRequest, AsyncIterator[bytes]]:
    """The first message less its bytes, and the file's pieces."""
    first = await anext(messages, UpdateWeightsFromTensorRequest())
    data, first.data = first.data, b""

    async def pieces() -> AsyncIterator[bytes]:
        yield data
        async for message in messages:
            refuse_unknown_fields(message, "request")
            if message.HasField("worker") or message.mode:
                raise invalid("worker", "and mode go in the first message alone")
            yield message.data

    return first, pieces()


def check_upload_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        limit = f"max_weights_upload_bytes ({max_bytes})"
        message = f"The weights are over {limit}. Pause, and send them in several updates."
        raise RequestError(StatusCode.OUT_OF_RANGE, message)
