"""Translating the fields that every generating route shares into a `Request`."""

import numpy as np
from grpc import StatusCode

from splitserve.v1.adapters_pb2 import LoraConfig
from splitserve.v1.cache_pb2 import KvCacheRetentionConfig
from splitserve.v1.inference_pb2 import OutputConfig, Request, SamplingConfig
from splitserve.v1.tensor_pb2 import Tensor

from ....core.protocol.cost import merge_shared_fields
from ....core.protocol.requests import beam_widths
from ....core.utils.errors import RequestError, invalid
from ....core.utils.tensors import to_tensor, with_elements
from ...registry.served_model import ServedModel
from .bodies import EncodedTensor, Generation, Matrix, RetentionConfig, TensorFields
from .parsing import decode_base64

_SAMPLING_FIELDS = tuple(field.name for field in SamplingConfig.DESCRIPTOR.fields)
_RANDOM_FIELDS = ("temperature", "top_k", "top_p", "min_p")
_REQUEST_FIELDS = (
    "end_id",
    "pad_id",
    "ignore_eos",
    "logits_post_processor_name",
    "position_ids",
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "priority",
    "allotted_time_ms",
)
_LARGEST_FLOAT32 = 3e38


def adapter_named(name: str | None, model: ServedModel, param: str = "model") -> LoraConfig | None:
    """The adapter that `name` selects, or None for the base model. Raises if it is not served."""
    if not name or name == model.name:
        return None
    if model.adapters.find(name) is None:
        if name in model.aliases:
            return None
        served = ", ".join([model.name, *model.adapters.names()])[:2000]
        message = f"The model {name[:200]!r} is not served here. Served models: {served}"
        raise RequestError(StatusCode.NOT_FOUND, message, param, "model_not_found")
    return LoraConfig(name=name)


def base_request(body: Generation, model: ServedModel) -> Request:
    """A request with the body's settings, and no prompt yet."""
    bad_words = [*(body.bad_words or ()), *([i] for i in body.bad_token_ids or ())]
    stop_words = [*(body.stop_words or ()), *([i] for i in body.stop_token_ids or ())]
    request = Request(
        sampling_config=_sampling(body, model),
        output_config=OutputConfig(
            prompt_top_log_probs=body.prompt_logprobs,
            log_prob_token_ids=body.logprob_token_ids,
            **body.given("skip_special_tokens", "include_stop_str_in_output"),
        ),
        stop=[body.stop] if body.stop and isinstance(body.stop, str) else body.stop or [],
        stop_words=[{"token_ids": word} for word in stop_words],
        bad_words=[{"token_ids": word} for word in bad_words if not isinstance(word, str)],
        bad=[word for word in bad_words if isinstance(word, str)],
        logit_bias={_token_id(key): bias for key, bias in (body.logit_bias or {}).items()},
        **body.given(*_REQUEST_FIELDS),
    )
    if body.best_of is not None and not beam_widths(request.sampling_config):
        request.best_of = body.best_of
    if body.embedding_bias:
        maximum = _LARGEST_FLOAT32
        biases = [min(max(bias, -maximum), maximum) for bias in body.embedding_bias]
        request.embedding_bias.CopyFrom(to_tensor(biases))
    return request


def retention_config(body: RetentionConfig | None) -> KvCacheRetentionConfig | None:
    return None if body is None else KvCacheRetentionConfig(**body.model_dump(exclude_none=True))


def with_prompts(
    request: Request, prompts: str | list[int] | list[str | list[int]] | None
) -> list[Request]:
    """A copy of the request for each prompt. With `input_embeds`, `prompts` is None."""
    if prompts is None:
        return [request]
    is_list = prompts and not isinstance(prompts, str) and not isinstance(prompts[0], int)
    requests = [
        Request(prompt=prompt) if isinstance(prompt, str) else Request(input_token_ids=prompt)  # pyright: ignore[reportArgumentType]
        for prompt in (prompts if is_list else [prompts])
    ]
    merge_shared_fields(requests, request, "prompt")
    return requests


def generation_names(body: Generation) -> dict[str, str]:
    """What this body calls the `Request` fields that errors name."""
    names = {
        "bad": "bad_words",
        "prompt_top_log_probs": "prompt_logprobs",
        "log_prob_token_ids": "logprob_token_ids",
        "additional_model_outputs": "return_hidden_states",
    }
    if not body.stop_words:
        names["stop_words"] = "stop_token_ids"
    if body.bad_token_ids and not body.bad_words:
        names["bad_words"] = "bad_token_ids"
    if body.num_return_sequences is None:
        names["num_return_sequences"] = "n"
    if body.beam_width is None:
        names["beam_width"] = "n" if body.best_of is None else "best_of"
    return names


def _sampling(body: Generation, model: ServedModel) -> SamplingConfig:
    """The request's own settings, over the model's defaults, over OpenAI's."""
    own = body.given(*_SAMPLING_FIELDS)
    if body.n is not None and own.setdefault("num_return_sequences", body.n) != body.n:
        raise invalid("n", "differs from num_return_sequences, which means the same")
    own.setdefault("num_return_sequences", 1)
    if body.top_k == -1:  # vLLM's way to turn it off
        own["top_k"] = 0
    if body.seed is not None:
        own["seed"] = body.seed % 2**64
    if isinstance(body.top_p_reset_ids, int):
        own["top_p_reset_ids"] = [body.top_p_reset_ids]
    if body.early_stopping is not None:
        own["early_stopping"] = 2 if body.early_stopping == "never" else int(body.early_stopping)
    if body.use_beam_search and not body.beam_width_array:
        own.setdefault("beam_width", body.best_of or own["num_return_sequences"])

    config = SamplingConfig(temperature=1.0)
    config.MergeFrom(model.first_worker.model.default_sampling_config)
    widths = beam_widths(SamplingConfig(**own))
    if widths and body.best_of not in (None, max(widths)):
        raise invalid("best_of", f"must be the beam width, {max(widths)}, or be left out")
    if widths or body.use_beam_search:
        for name in _RANDOM_FIELDS:
            config.ClearField(name)  # pyright: ignore[reportArgumentType]
    config.MergeFrom(SamplingConfig(**own))
    if body.use_beam_search and not widths:  # one beam is greedy
        config.temperature = 0
    return config


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdecimal() and len(key) <= 9):
        raise invalid("logit_bias", f"takes token ids as its keys, not {key[:64]!r}")
    return int(key)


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
