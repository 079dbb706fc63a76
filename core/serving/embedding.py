"""Embeddings: requests that pool their prompt's hidden states, and generate nothing."""

from contextlib import aclosing

import numpy as np
from grpc import StatusCode

from splitserve.v1.inference_pb2 import (
    EmbedRequest,
    EmbedResponse,
    ModelInfo,
    OutputConfig,
    Pooling,
    Request,
)

from ..config.limits import MAX_PROMPTS
from ..protocol.checks import check_count, check_range, refuse_unknown_fields
from ..protocol.cost import merge_shared_fields
from ..protocol.results import count_usage
from ..utils.errors import RequestError, invalid
from ..utils.messages import fields_of
from .backend import Backend, run_list


async def embed(backend: Backend, request_id: int, request: EmbedRequest) -> EmbedResponse:
    refuse_unknown_fields(request, "request")
    if not request.inputs:
        raise invalid("inputs", "is empty")
    check_count("inputs", request.inputs, MAX_PROMPTS)
    if request.lora_config.HasField("weights"):  # each input would get a copy
        raise invalid("lora_config.weights", "cannot be sent to be embedded with. Use Generate")
    size = backend.limits().hidden_size
    if request.HasField("dimensions"):
        check_range("dimensions", request.dimensions, 1, size)
        size = request.dimensions
    pooling = request.pooling or _default_pooling(backend.model_info())
    config = OutputConfig(pooling=pooling)
    shared_fields = fields_of(request, Request.DESCRIPTOR.fields_by_name)
    shared = Request(max_tokens=0, output_config=config, **shared_fields)
    requests = [Request(**fields_of(entry)) for entry in request.inputs]
    merge_shared_fields(requests, shared, "inputs")

    normalizes = request.normalize or not request.HasField("normalize")
    response = EmbedResponse(embeddings=[{}] * len(requests))
    async with aclosing(run_list(backend, request_id, requests)) as results:
        async for index, result in results:
            if not result.pooled_hidden_state:
                raise RequestError(StatusCode.CANCELLED, "The request was aborted.")
            vector = np.array(result.pooled_hidden_state[:size])
            if normalizes:
                vector /= np.linalg.norm(vector) or 1
            response.embeddings[index].values.extend(vector.tolist())
    response.usage.CopyFrom(count_usage(sum(len(r.input_token_ids) for r in requests), 0))
    return response


def _default_pooling(model: ModelInfo) -> Pooling:
    if problem := model.why_no_default_pooling:
        cause = f"the checkpoint's own embeddings cannot be made. {problem.rstrip('.')}"
        raise invalid("pooling", f"must be given, to get plain hidden states, since {cause}")
    return model.default_pooling
