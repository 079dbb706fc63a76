"""`OutputConfig`: what results carry."""

from collections import Counter
from collections.abc import Iterable

from splitserve.v1.inference_pb2 import Pooling, Request

from ..errors import invalid
from ..limits import MAX_NAMED_TOKENS, MAX_REPLY_BYTES, MAX_TOP_LOG_PROBS, Limits
from ..requests import (
    HIDDEN_STATES,
    max_tokens_of,
    num_returned,
    num_running,
    wants_context_hidden_states,
)
from .checks import check_count, check_range, check_token_ids, refuse_beside

_LOG_PROB_BYTES = 64  # about what one takes in JSON


def check_outputs(request: Request, limits: Limits) -> None:
    config = request.output_config
    most = min(MAX_TOP_LOG_PROBS, limits.vocab_size)
    check_range("top_log_probs", config.top_log_probs, 0, most)
    check_range("prompt_top_log_probs", config.prompt_top_log_probs, 0, most)
    if config.HasField("prompt_log_probs_start"):
        if not config.HasField("prompt_top_log_probs"):
            raise invalid("prompt_log_probs_start", "needs prompt_top_log_probs, which may be 0")
        length = len(request.input_token_ids)
        check_range("prompt_log_probs_start", config.prompt_log_probs_start, 1, length)
    check_count("log_prob_token_ids", config.log_prob_token_ids, MAX_NAMED_TOKENS)
    check_token_ids("log_prob_token_ids", config.log_prob_token_ids, limits)
    if config.pooling not in Pooling.values():
        raise invalid("pooling", f"must be one of {', '.join(Pooling.keys())}")
    for output in config.additional_model_outputs:
        if output.name != HIDDEN_STATES:
            problem = f"has {output.name[:100]!r}, but the only one is {HIDDEN_STATES!r}"
            raise invalid("additional_model_outputs", problem)
    if request.return_all_generated_tokens and request.streaming:
        refuse_beside(
            "return_all_generated_tokens, which would send them again at every token",
            return_generation_logits=config.return_generation_logits,
            additional_model_outputs=config.additional_model_outputs,
        )
    check_reply_size([request], limits)


def check_reply_size(requests: Iterable[Request], limits: Limits) -> None:
    sizes = Counter[str]()
    for request in requests:
        sizes.update(_reply_bytes(request, limits))
    if sizes.total() > MAX_REPLY_BYTES:
        raise invalid(
            sizes.most_common()[0][0],
            f"would return up to {sizes.total() / 2**20:.0f} MiB, and the limit is "
            f"{MAX_REPLY_BYTES >> 20}. Ask for fewer tokens or sequences",
        )


def _reply_bytes(request: Request, limits: Limits) -> dict[str, int]:
    """Over HTTP, each sequence may repeat the prompt's log-probs and hidden states."""
    config, length = request.output_config, len(request.input_token_ids)
    max_tokens = max_tokens_of(request, limits)
    num_outputs, num_inputs = max_tokens * num_running(request), length * num_returned(request)
    num_states = num_outputs * bool(config.additional_model_outputs)
    num_states += num_inputs * wants_context_hidden_states(config)
    num_scored = num_inputs * config.HasField("prompt_top_log_probs")
    num_entries = num_scored * (1 + config.prompt_top_log_probs + len(config.log_prob_token_ids))
    line_bytes = 4 * limits.vocab_size
    return {
        "return_context_logits": config.return_context_logits * length * line_bytes,
        "return_generation_logits": config.return_generation_logits * num_outputs * line_bytes,
        "additional_model_outputs": num_states * 4 * limits.hidden_size,
        "prompt_top_log_probs": num_entries * _LOG_PROB_BYTES,
    }
