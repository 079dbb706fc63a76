"""Fields that a body has and we do not: refused if they could change the answer, else ignored."""

import logging
from collections.abc import Container
from typing import Any

from ...core.errors import RequestError, invalid
from .bodies import Generation
from .parsing import Part

logger = logging.getLogger(__name__)

_MAX_LOGGED_NAMES = 256

# Each with the values, besides null and an empty list or object, that ask for nothing.
# A field that only some routes take is listed too, so that the others refuse it.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        additional_model_outputs allowed_token_ids audio bad cache_salt
        chat_template cross_attention_mask custom_logit_processor custom_params disagg_id
        disagg_info_endpoint documents draft_tokens eagle_config ebnf encoder_input_features
        encoder_input_token_ids encoder_output_length external_draft_tokens_config extra_key
        first_gen_log_probs functions grammar guided_choice guided_decoding guided_decoding_params
        guided_grammar guided_json guided_regex image_data input_embeds input_ids input_token_ids
        json_schema kv_cache_retention_config language_adapter_uid logits_processors
        lookahead_config lora_config lora_path lora_request max_new_tokens max_tokens media
        mrope_config multimodal_embedding multimodal_input prompt_embeds prompt_token_ids
        prompt_tuning_config reasoning_effort regex resume sampling_config sampling_params
        session_params stop_regex structural_tag structured_outputs tool_calls tools verbosity
        web_search_options
        """.split(),  # noqa: SIM905
        (),
    ),
    **dict.fromkeys([*Generation.model_fields, "sampling_seed", "token_ids_logprob"], ()),
    **dict.fromkeys(
        ("ctx_dp_rank", "min_new_tokens", "top_logprobs", "top_logprobs_num"), (0, 0.0)
    ),
    **dict.fromkeys(
        """
        abort_all echo include_input_in_output logprobs no_stop_trim return_context_logits
        return_encoder_output
        return_generation_logits return_hidden_states return_log_probs return_logprob
        """.split(),  # noqa: SIM905
        (False,),
    ),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "typical_p": (1, 1.0),
}

_logged_names: set[str] = set()


def unsupported(path: str, what: object = None) -> RequestError:
    problem = "is" if what is None else f"is {str(what)[:64]!r}, which is"
    return invalid(path, f"{problem} not supported here", reason="unsupported_parameter")


def refuse_unsupported(part: Part, path: str = "", only: Container[str] = _UNSUPPORTED) -> None:
    for name, value in (part.model_extra or {}).items():
        if name in only and not _asks_for_nothing(value, _UNSUPPORTED[name]):
            raise unsupported(path + name)


def refuse_if_set(part: Part, *names: str) -> None:
    """For fields that only one API has."""
    for name, value in part.given(*names).items():
        if value:
            raise unsupported(name)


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
