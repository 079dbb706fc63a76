"""A caller's `acceptance_threshold`, which lets a draft token stand that would not be sampled.

It depends on the tokens alone, and not on which step or worker verifies the draft.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from splitserve.v1.inference_pb2 import ModelInfo, Request

from ....core.utils.tensors import from_tensor
from ...types.logits_processor import LogitsProcessor
from ...types.logits_update import LogitsUpdate, Offer
from ...types.request import EngineRequest


@dataclass
class AcceptanceThreshold(LogitsProcessor):
    prompt_len: int
    token_ids: list[int]
    offers: list[Offer]

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        count = len(token_ids) - self.prompt_len
        if count < len(self.offers) and token_ids[self.prompt_len :] == self.token_ids[:count]:
            update.offers[update.line] = self.offers[count]


def from_request(
    request: Request, parsed: EngineRequest, model: ModelInfo
) -> Iterator[LogitsProcessor]:
    if (draft := request.external_draft_tokens_config).HasField("acceptance_threshold"):
        token_ids, temperature = draft.tokens[:], parsed.sampling.temperature or 1.0
        least = np.full(len(token_ids), math.log(draft.acceptance_threshold))
        if draft.HasField("logits"):
            logits = from_tensor(draft.logits)
            scaled = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64) / temperature
            least += scaled[range(len(token_ids)), token_ids] - np.log(np.exp(scaled).sum(axis=1))
        offers = [Offer(t, x, temperature) for t, x in zip(token_ids, least.tolist(), strict=True)]
        yield AcceptanceThreshold(len(parsed.prompt), token_ids, offers)
