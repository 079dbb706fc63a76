"""The Python client, over gRPC. docs/grpc-and-python.md shows each way to use it."""

from ..core.utils.errors import RequestError
from .client import Client
from .options import Encoded
from .result import CompletionOutput, GenerationResult, TokenLogProbs
from .stream import CacheEvents, IterationStats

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
