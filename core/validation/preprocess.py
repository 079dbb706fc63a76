"""The steps that a router and a worker both take before a request may run."""

from splitserve.v1.inference_pb2 import Request

from ..adapters.embeddings import place_virtual_tokens
from ..config.limits import Limits
from ..protocol import requests
from . import validate_request


def preprocess_request(request: Request, limits: Limits) -> None:
    """Complete and validate a request in place, or raise a `RequestError`.

    Its prompt must be tokens by now, with padding dropped and media placed. A second call changes
    nothing, so a worker can repeat it on what a router sends.
    """
    place_virtual_tokens(request, limits)
    if request.fit_max_tokens and request.max_tokens > 1:
        room = requests.room_for_output(request, limits)
        request.max_tokens = max(1, min(request.max_tokens, room))
    validate_request(request, limits)
    requests.fill_defaults(request, limits)
