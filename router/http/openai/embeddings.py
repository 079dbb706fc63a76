"""`/v1/embeddings`."""

import base64
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import EmbedRequest, Request

from ....core.serving.embedding import embed
from ....core.utils.messages import fields_of
from ...frontend.router import Router
from ..common.bodies import Prompts, TruncationSide
from ..common.endpoint import Route
from ..common.extra_fields import check_extra_fields
from ..common.generation import adapter_named, with_prompts
from ..common.parsing import ApiModel, Int32
from ..common.writing import LargeJson, numbers


class EmbeddingBody(ApiModel):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    pooling: Literal["last", "mean"] | None = None
    normalize: bool | None = None
    dimensions: Int32 | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int32 | None = None
    truncation_side: TruncationSide | None = None
    priority: float | None = None
    cache_salt: str | None = None


_SHARED = EmbeddingBody.model_fields.keys() - {"input", "model", "encoding_format", "pooling"}


async def _answer(router: Router, request_id: int, body: EmbeddingBody) -> LargeJson:
    model = router.registry.model
    adapter = adapter_named(body.model, model)
    check_extra_fields(body)
    request = EmbedRequest(
        inputs=[fields_of(prompt) for prompt in with_prompts(Request(), body.input)],
        pooling=f"POOLING_{(body.pooling or 'unspecified').upper()}",
        lora_config=adapter,
        **body.given(*_SHARED),
    )
    response = await embed(router, request_id, request)
    write = _as_base64 if body.encoding_format == "base64" else numbers
    vectors = (write(np.array(embedding.values, "<f4")) for embedding in response.embeddings)
    data = ({"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
    name = body.model or model.name
    return LargeJson({"object": "list", "model": name, "data": data, "usage": usage})


def _as_base64(vector: NDArray[np.float32]) -> str:
    return base64.b64encode(vector.tobytes()).decode()


_NAMES: dict[str, str] = dict.fromkeys(("inputs", "prompt", "input_token_ids"), "input")
ROUTES = {"/v1/embeddings": Route(EmbeddingBody, _answer, lambda body: _NAMES)}
