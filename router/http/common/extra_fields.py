"""Unknown fields in a body: refused if they could change the answer, and otherwise ignored.

tests/router/test_fields.py holds these tables to the request classes of OpenAI, vLLM, SGLang and
TensorRT-LLM, and lists the fields of theirs that change nothing.
"""

import logging
from collections.abc import Container
from typing import Any

from ....core.config.limits import MAX_PROMPTS
from ....core.utils.errors import RequestError, invalid
from .bodies import Generation, TensorFields
from .parsing import ApiModel

logger = logging.getLogger(__name__)

_MAX_LOGGED_NAMES = 256

Neutral = dict[str, tuple[Any, ...]]
"""Each field, with the values besides null that have no effect."""


def _each(names: str, *neutral: Any) -> Neutral:
    return dict.fromkeys(names.split(), (*neutral, [], {}))


PROMPT_FIELDS: Neutral = {
    **_each(
        """
        audio_data chat_template doc_split_options documents functions image_data
        image_max_dynamic_patch images_config max_dynamic_patch media_io_kwargs min_dynamic_patch
        mm_processor_kwargs prompt_token_ids_b64 video_config video_data video_max_dynamic_patch
        """
    ),
    **_each("use_audio_in_video", False),
}
"""The fields that would change the prompt's tokens."""

# A field that only some routes take is listed too, so that the others refuse it.
UNSUPPORTED: Neutral = {
    **PROMPT_FIELDS,
    **_each(" ".join([*Generation.model_fields, *TensorFields.model_fields])),
    **_each(  # the model, and what it is given
        """
        cache_salt decision_layout disagg_id disagg_info_endpoint disaggregated_params draft_tokens
        eagle_config ec_transfer_params embed_override_token_id embed_overrides extra_key
        first_gen_log_probs input_embeds input_ids input_token_ids kv_cache_retention_config
        kv_transfer_params language_adapter_uid lookahead_config lora_id lora_path lora_request
        media mrope_config multi_item_delimiter_indices multimodal_input positional_embed_overrides
        prompt_embeds prompt_token_ids reasoning reasoning_effort resume session_params tool_calls
        tools
        """
    ),
    **_each(  # which tokens come, and where they end
        """
        allowed_token_ids bad custom_logit_processor custom_params ebnf grammar guided_choice
        guided_decoding guided_decoding_params guided_grammar guided_json guided_regex
        guided_whitespace_pattern json_schema logits_processors max_completion_tokens max_new_tokens
        max_thinking_tokens max_tokens moderation regex sampling_config sampling_params
        sampling_seed stop_regex structural_tag structured_outputs vllm_xargs
        """
    ),
    **_each(  # what the reply has
        """
        additional_model_outputs audio sampling_logprobs_mode token_ids_logprob
        token_ids_logprob_rows token_indices_to_pool
        """
    ),
    **_each("ctx_dp_rank min_new_tokens top_logprobs top_logprobs_num", 0),
    **_each(
        """
        abort_all continue_final_message ebnf_full_assistant echo include_input_in_output logprobs
        no_stop_trim require_reasoning return_bytes return_cached_tokens_details
        return_context_logits return_encoder_output return_entropy
        return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
        return_flat_raw_top_logprobs return_generation_logits return_hidden_states
        return_indexer_topk return_input_ids_in_sglext return_log_probs return_logprob
        return_meta_info return_output_ids_in_sglext return_prompt_text return_prompt_token_ids
        return_routed_experts return_sampling_mask return_spec_tokens_details
        return_tokens_as_token_ids return_weight_versions watermarking
        """,
        False,
    ),
    **_each(
        """
        add_generation_prompt detokenize include_reasoning separate_reasoning
        spaces_between_special_tokens stream_reasoning use_activation
        """,
        True,
    ),
    **_each("embed_dtype", "float32"),
    **_each("endianness", "native", "little"),
    **_each("function_call tool_choice", "none", "auto"),
    **_each("modalities", ["text"]),
    **_each(
        "repetition_detection",
        {"max_pattern_size": 0},
        {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0},
    ),
    **_each("padding", "do_not_pad"),
    **_each("response_format", {"type": "text"}),
    **_each("suffix", ""),
    **_each("bidir_prefix_len thinking_token_budget", -1),
    **_each("truncation_side", "left"),
    **_each("typical_p", 1),
    **_each("watermark", {"enabled": False}),
    "web_search_options": (),  # even an empty object asks for a search
}

_logged_names: set[str] = set()


def unsupported(path: str, what: object = None) -> RequestError:
    problem = "is" if what is None else f"is {str(what)[:64]!r}, which is"
    return invalid(path, f"{problem} not supported here", reason="unsupported_parameter")


def refuse_unsupported(part: ApiModel, path: str = "", only: Container[str] = UNSUPPORTED) -> None:
    for name, value in (part.model_extra or {}).items():
        if name in only and not _asks_for_nothing(value, UNSUPPORTED[name]):
            raise unsupported(path + name)


def refuse_if_set(part: ApiModel, *names: str, path: str = "") -> None:
    """Refuse fields that only one API has."""
    given = vars(part) | (part.model_extra or {})  # `getattr` is slow to find that one is missing
    for name in filter(given.get, names):
        raise unsupported(path + name)


def log_ignored(part: ApiModel) -> None:
    """Log each ignored field, once for each name."""
    for name in (name[:64] for name in part.model_extra or {} if name not in UNSUPPORTED):
        if name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
            _logged_names.add(name)
            logger.info("Ignoring the request field %r.", name)


def check_extra_fields(part: ApiModel, path: str = "") -> None:
    """Refuse the unknown fields that could change the answer, and log the others."""
    refuse_unsupported(part, path)
    log_ignored(part)


def _asks_for_nothing(value: Any, neutral: tuple[Any, ...]) -> bool:
    """A list may have a value for each prompt of a batch."""
    is_batch = isinstance(value, list) and 0 < len(value) <= MAX_PROMPTS
    return _is_among(value, neutral) or (is_batch and all(_is_among(v, neutral) for v in value))


def _is_among(value: Any, neutral: tuple[Any, ...]) -> bool:
    if isinstance(value, dict) and value.get("type"):
        value = {key: item for key, item in value.items() if item is not None}
    # `logprobs: 0` asks for something, and `logprobs: false` does not.
    is_flag = isinstance(value, bool)
    return any(value == each and is_flag == isinstance(each, bool) for each in (None, *neutral))
