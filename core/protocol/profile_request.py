"""What a router and a worker both refuse in a request for a profile."""

from pathlib import PurePath

from splitserve.v1.tuning_pb2 import StartProfileRequest

from ..utils.errors import invalid

_ACTIVITIES = ("CPU", "GPU", "MEM")


def check_profile(request: StartProfileRequest) -> None:
    if request.HasField("num_steps") and not request.num_steps:
        raise invalid("num_steps", "is 0, but must be at least 1")
    for name in request.activities:
        if name not in _ACTIVITIES:
            raise invalid("activities", f"has {name[:100]!r}, but takes {', '.join(_ACTIVITIES)}")
    if ".." in PurePath(request.output_dir).parts:  # the rest only a worker can tell
        raise invalid("output_dir", "has `..`, but must stay under the output_dir setting")
