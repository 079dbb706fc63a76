"""Checks of `OutputConfig`, which says what results carry."""

from splitserve.v1.inference_pb2 import Pooling, Request

from ..config.limits import MAX_NAMED_TOKENS, MAX_TOP_LOG_PROBS, Limits
from ..protocol.checks import check_count, check_range, check_token_ids, refuse_beside
from ..protocol.cost import estimate_cost
from ..protocol.requests import HIDDEN_STATES
from ..utils.errors import invalid


def check_outputs(request: Request, limits: Limits) -> None:
    config = request.output_config
    maximum = min(MAX_TOP_LOG_PROBS, limits.vocab_size)
    check_range("top_log_probs", config.top_log_probs, 0, maximum)
    check_range("prompt_top_log_probs", config.prompt_top_log_probs, 0, maximum)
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
    estimate_cost([request], limits)
