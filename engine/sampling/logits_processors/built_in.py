"""The logits processors that a request's own fields ask for."""

import importlib

from splitserve.v1.inference_pb2 import ModelInfo, Request

from ...types.logits_processor import LogitsProcessor
from ...types.request import EngineRequest

# Each has a `from_request` with the arguments below, which yields those that the request needs.
_NAMES = ("penalties", "bans", "acceptance_threshold")
_MODULES = [importlib.import_module(f".{name}", __package__) for name in _NAMES]


def built_in_processors(
    request: Request, parsed: EngineRequest, model: ModelInfo
) -> list[LogitsProcessor]:
    return [each for module in _MODULES for each in module.from_request(request, parsed, model)]
