"""Drives the two phases by hand, with nothing but grpcio and what reflection tells it.

Usage: python two_phases.py 127.0.0.1:8100 127.0.0.1:8200
"""

import sys
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)


def generate(channel: grpc.Channel, method: Any, **fields: Any) -> Any:
    """The one result of a request that does not stream."""
    request_type, response_type = map(GetMessageClass, (method.input_type, method.output_type))
    call = channel.unary_stream(
        "/splitserve.v1.Inference/Generate",
        request_serializer=request_type.SerializeToString,
        response_deserializer=response_type.FromString,
    )
    (response,) = call(request_type(**fields))
    return response.result


context, generation = map(grpc.insecure_channel, sys.argv[1:])
pool = DescriptorPool(ProtoReflectionDescriptorDatabase(context))
method = pool.FindServiceByName("splitserve.v1.Inference").methods_by_name["Generate"]
request = {
    "input_token_ids": [1, 2, 3, 4],
    "max_tokens": 8,
    "output_config": {"return_perf_metrics": True},
}

first = generate(context, method, **request, request_type="REQUEST_TYPE_CONTEXT_ONLY")
print(f"first token: {first.output_token_ids}")

whole = generate(
    generation,
    method,
    **request,
    request_type="REQUEST_TYPE_GENERATION_ONLY",
    context_phase_params=first.context_phase_params,
)
print(f"over {whole.perf_metrics.transport}: {whole.output_token_ids}")
