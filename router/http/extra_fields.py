"""Fields that a body has and we do not: refused if they could change the answer, else ignored."""

import logging
from typing import Any

from ...core.errors import invalid
from .bodies import Part

logger = logging.getLogger(__name__)

_MAX_LOGGED_NAMES = 256

# Each with the values, besides null and an empty list or object, that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        additional_model_outputs allotted_time_ms allowed_token_ids audio bad_token_ids bad_words
        beam_width_array cache_salt chat_template cross_attention_mask custom_logit_processor
        disagg_id disagg_info_endpoint documents draft_tokens eagle_config ebnf embedding_bias
        encoder_input_features encoder_input_token_ids encoder_output_length
        external_draft_tokens_config first_gen_log_probs functions grammar guided_choice
        guided_decoding guided_decoding_params guided_grammar guided_json guided_regex input_embeds
        input_ids input_token_ids json_schema kv_cache_retention_config language_adapter_uid
        logit_bias logits_post_processor_name logits_processors lookahead_config lora_config
        lora_path lora_request max_new_tokens media mrope_config multimodal_embedding
        multimodal_input position_ids prompt_embeds prompt_logprobs prompt_token_ids
        prompt_tuning_config reasoning_effort regex resume sampling_config sampling_params
        session_params stop_words structural_tag structured_outputs tool_calls tools top_p_reset_ids
        verbosity web_search_options
        """.split(),  # noqa: SIM905
        (),
    ),
    **dict.fromkeys(
        """
        beam_search_diversity_rate ctx_dp_rank frequency_penalty min_p min_tokens
        no_repeat_ngram_size presence_penalty priority prompt_ignore_length top_logprobs top_p_min
        """.split(),  # noqa: SIM905
        (0, 0.0),
    ),
    **dict.fromkeys(
        """
        beam_width best_of length_penalty n num_return_sequences repetition_penalty top_p_decay
        typical_p
        """.split(),  # noqa: SIM905
        (1, 1.0),
    ),
    **dict.fromkeys(
        """
        early_stopping echo logprobs return_context_logits return_generation_logits
        return_hidden_states return_log_probs return_logprob use_beam_search
        """.split(),  # noqa: SIM905
        (False,),
    ),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
}

_logged_names: set[str] = set()


def refuse_unsupported(part: Part, path: str = "") -> None:
    for name, value in (part.model_extra or {}).items():
        if name in _UNSUPPORTED and not _asks_for_nothing(value, _UNSUPPORTED[name]):
            raise invalid(path + name, "is not supported yet", reason="unsupported_parameter")


def log_ignored(part: Part) -> None:
    """Once for each name."""
    for name in (name[:64] for name in part.model_extra or {} if name not in _UNSUPPORTED):
        if name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
            _logged_names.add(name)
            logger.info("Ignoring the request field %r.", name)


def _asks_for_nothing(value: Any, neutral: tuple[Any, ...]) -> bool:
    if isinstance(value, dict) and value.get("type"):
        value = {key: item for key, item in value.items() if item is not None}
    # Types count, because `logprobs: 0` asks for something and `logprobs: false` does not.
    return any(type(value) is type(n) and value == n for n in (None, [], {}, *neutral))
