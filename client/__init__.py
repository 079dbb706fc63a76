"""The Python client, over gRPC. docs/python-client.md shows each way to use it."""

from ..core.errors import RequestError
from .client import Client
from .outputs import CompletionOutput, TokenLogProbs
from .result import GenerationResult

__all__ = ["Client", "CompletionOutput", "GenerationResult", "RequestError", "TokenLogProbs"]
