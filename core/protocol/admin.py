"""Checks and errors that the `Admin` services of routers and workers share."""

from collections.abc import AsyncIterator, Sequence
from pathlib import PurePath
from typing import Literal

from grpc import StatusCode

from splitserve.v1 import admin_pb2
from splitserve.v1.admin_pb2 import InitWeightsUpdateGroupRequest, UpdateWeightsFromTensorRequest
from splitserve.v1.tuning_pb2 import StartProfileRequest
from splitserve.v1.worker_pb2 import WorkerState

from ..utils.errors import RequestError, invalid
from ..utils.network import is_host
from .checks import check_range, refuse_unknown_fields

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache")

BUSY = "It is busy with an update, or with its memory. Try again after that."

ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
_ACTIVITIES = ("CPU", "GPU", "MEM")
DEFAULT_GROUP_TIMEOUT_S = 60
PIECE_BYTES = 1 << 20  # of a file, in one message


def state_name(state: WorkerState) -> str:
    return WorkerState.Name(state).removeprefix("WORKER_STATE_").lower()


def check_mode(mode: admin_pb2.PauseMode) -> None:
    if mode not in admin_pb2.PauseMode.values():
        raise invalid("mode", f"is {mode}, unknown to this server")


def waits_for_requests(mode: admin_pb2.PauseMode) -> bool:
    """Whether a weight update waits for running requests, which is the default."""
    return mode in (admin_pb2.PAUSE_MODE_UNSPECIFIED, admin_pb2.PAUSE_MODE_WAIT)


def check_recording(action: admin_pb2.ExpertRecording) -> None:
    if action not in admin_pb2.ExpertRecording.values():
        raise invalid("action", f"is {action}, unknown to this server")


def drain_timed_out(timeout_s: float) -> RequestError:
    message = f"Requests that outlasted drain_timeout_s ({timeout_s:g}) were kept."
    return RequestError(StatusCode.DEADLINE_EXCEEDED, message)


def not_applied(reason: str) -> RequestError:
    return RequestError(StatusCode.ABORTED, f"The update was not applied: {reason}.")


def update_timed_out() -> RequestError:
    """Updating anyway would break `wait`'s guarantee that each answer is from one version."""
    return not_applied("requests were still running after drain_timeout_s")


def tags_of(given: Sequence[str]) -> list[Tag]:
    if unknown := [tag for tag in given if tag not in TAGS]:
        raise invalid("tags", f"has {unknown[0][:50]!r}, which is neither weights nor kv_cache")
    return [tag for tag in TAGS if tag in given or not given]


def check_profile(request: StartProfileRequest) -> None:
    if request.HasField("num_steps") and not request.num_steps:
        raise invalid("num_steps", "is 0, but must be at least 1")
    for name in request.activities:
        if name not in _ACTIVITIES:
            raise invalid("activities", f"has {name[:100]!r}, but takes {', '.join(_ACTIVITIES)}")
    if ".." in PurePath(request.output_dir).parts:  # only a worker can check the rest
        raise invalid("output_dir", "has `..`, but must stay under the output_dir setting")


def complete_group(request: InitWeightsUpdateGroupRequest, num_workers: int) -> None:
    """Validate the request, and fill in its default `rank_offset` and `world_size`."""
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
    """Returns the first message without its data, and an iterator over all of the data."""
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
