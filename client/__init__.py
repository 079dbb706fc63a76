"""The Python client, over gRPC. docs/grpc-and-python.md shows each way to use it."""

from ..core.utils.errors import RequestError
from .client import Client
from .media import Encoded
from .outputs import CompletionOutput, TokenLogProbs
from .result import GenerationResult
from .watches import CacheEvents, IterationStats

__all__ = [
    "CacheEvents",
    "Client",
    "CompletionOutput",
    "Encoded",
    "GenerationResult",
    "IterationStats",
    "RequestError",
    "TokenLogProbs",
]
