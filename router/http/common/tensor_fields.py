"""The fields of a body that bring tensors: adapters, embeddings, drafts and an encoder's input."""

import numpy as np

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.tensor_pb2 import Tensor

from ....core.utils.errors import invalid
from ....core.utils.tensors import with_elements
from .parsing import ClosedPart, Int32, List, Part, TokenIds, Uint64, decode_base64


class EncodedTensor(ClosedPart):
    dtype: str = "float32"
    shape: List[Int32]
    data: str  # base64


Matrix = EncodedTensor | List[List[float]]


class LoraBody(ClosedPart):
    task_id: Uint64 | None = None
    name: str | None = None
    weights: Matrix | None = None
    config: EncodedTensor | List[List[Int32]] | None = None


class PromptTuningBody(ClosedPart):
    embedding_table: Matrix


class ExternalDraftBody(ClosedPart):
    tokens: TokenIds
    logits: Matrix | None = None
    acceptance_threshold: float | None = None


class GridBody(ClosedPart):
    rows: Int32
    columns: Int32


class EncoderOutputBody(ClosedPart):
    embedding: Matrix
    grid: GridBody | None = None


class TensorFields(Part):
    lora_config: LoraBody | None = None
    prompt_tuning_config: PromptTuningBody | None = None
    external_draft_tokens_config: ExternalDraftBody | None = None
    multimodal_embedding: List[EncoderOutputBody] | None = None
    encoder_input_token_ids: TokenIds | None = None
    encoder_input_features: Matrix | None = None
    encoder_output_length: Int32 | None = None
    cross_attention_mask: Matrix | None = None

    @property
    def has_encoder_input(self) -> bool:
        given = self.encoder_input_token_ids, self.encoder_input_features
        return any((*given, self.multimodal_embedding))


def add_tensors(request: Request, body: TensorFields, input_embeds: Matrix | None) -> None:
    if (lora := body.lora_config) is not None:
        if request.HasField("lora_config"):
            raise invalid("lora_config", "cannot be used when another field names an adapter")
        if lora.task_id is not None and lora.name is not None:
            raise invalid("lora_config", "takes a task_id or a name, but not both")
        fields = lora.given("task_id", "name")
        fields["weights"] = _tensor("lora_config.weights", lora.weights)
        fields["config"] = _tensor("lora_config.config", lora.config, "int32")
        request.MergeFrom(Request(lora_config=fields))
    if (tuning := body.prompt_tuning_config) is not None:
        table = _tensor("prompt_tuning_config.embedding_table", tuning.embedding_table)
        request.MergeFrom(Request(prompt_tuning_config={"embedding_table": table}))
    if (draft := body.external_draft_tokens_config) is not None:
        fields = draft.given("tokens", "acceptance_threshold")
        fields["logits"] = _tensor("external_draft_tokens_config.logits", draft.logits)
        request.MergeFrom(Request(external_draft_tokens_config=fields))
    matrices = body.given("encoder_input_features", "cross_attention_mask")
    fields = {k: _tensor(k, v) for k, v in (matrices | {"input_embeds": input_embeds}).items()}
    lengths = body.given("encoder_input_token_ids", "encoder_output_length")
    request.MergeFrom(Request(**fields, **lengths))
    for index, each in enumerate(body.multimodal_embedding or ()):
        embedding = _tensor(f"multimodal_embedding[{index}].embedding", each.embedding)
        grid = each.grid and each.grid.model_dump()
        request.multimodal_embedding.add(index=index, embedding=embedding, grid=grid)


def _tensor(
    param: str, given: Matrix | list[list[int]] | None, dtype: str = "float32"
) -> Tensor | None:
    if given is None:
        return None
    if isinstance(given, EncodedTensor):
        data = decode_base64(f"{param}.data", given.data)
        return Tensor(dtype=given.dtype, shape=given.shape, data=data)
    if len(set(map(len, given))) > 1:
        raise invalid(param, "has rows of different lengths")
    with np.errstate(over="ignore"):  # what overflows is refused with any other infinity
        return with_elements(dtype, given)
