"""A call that has begun to stream, and turns out to be none."""

from grpc import StatusCode

from splitserve.v1.inference_pb2 import LENGTH, Result

from ....core.utils.errors import RequestError


def fail_if_dropped(result: Result) -> None:
    """No API can take a call back, and some clients would repair its JSON and run it.

    They do all know that a reply which ran out of tokens may end in part of one.
    """
    if result.finish_reason != LENGTH and any(d.is_dropped for d in result.tool_call_deltas):
        problem = (
            "The model's tool call turned out malformed or unfinished after it began to stream"
        )
        message = f"{problem}. Do not run it. Without streaming, such a call comes as text."
        raise RequestError(StatusCode.INTERNAL, message, reason="malformed_tool_call")
