"""`external_draft_tokens_config`."""

import numpy as np

from splitserve.v1.inference_pb2 import Request

from ..config.engine import MAX_DRAFT_TOKENS
from ..config.limits import Limits
from ..protocol.checks import check_count, check_size, check_tensor, check_token_ids
from ..protocol.requests import beam_widths
from ..utils.errors import invalid
from ..utils.tensors import from_tensor

_CONFIG = "external_draft_tokens_config"


def check_drafts(request: Request, limits: Limits) -> None:
    if not request.HasField(_CONFIG):
        return
    config = request.external_draft_tokens_config
    if beam_widths(request.sampling_config):
        raise invalid(_CONFIG, "cannot be used with beam search")
    if not config.tokens:
        raise invalid(f"{_CONFIG}.tokens", "is empty")
    check_count(f"{_CONFIG}.tokens", config.tokens, MAX_DRAFT_TOKENS)
    check_token_ids(f"{_CONFIG}.tokens", config.tokens, limits)
    if config.HasField("acceptance_threshold") and not 0 < config.acceptance_threshold <= 1:
        problem = f"must be above 0 and at most 1, not {config.acceptance_threshold:g}"
        raise invalid(f"{_CONFIG}.acceptance_threshold", problem)
    if config.HasField("logits"):
        check_size(f"{_CONFIG}.logits", config.logits)
        check_tensor(f"{_CONFIG}.logits", config.logits, len(config.tokens), limits.vocab_size)
        logits = from_tensor(config.logits)
        own = logits[range(len(logits)), config.tokens[:]]
        if not ((logits < np.inf).all() and np.isfinite(own).all()):
            raise invalid(
                f"{_CONFIG}.logits", "cannot have NaN or +inf, or rule out their own token"
            )
