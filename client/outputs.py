"""One sequence's output, as it grows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.chat_pb2 import ToolCall, ToolCallDelta
from splitserve.v1.inference_pb2 import (
    ContextPhaseParams,
    LogProbDetails,
    PerfMetrics,
    Request,
    Result,
)
from splitserve.v1.tensor_pb2 import Tensor

from ..core.protocol.results import finish_name, stop_reason_of
from ..core.utils.tensors import from_tensor

Matrix = NDArray[np.float32]


class TokenLogProbs(NamedTuple):
    token_id: int
    logprob: float
    rank: int | None
    """1 for the likeliest. None if the request had only `return_log_probs`."""
    top: dict[int, float]
    """The likeliest tokens' log-probs by id, the likeliest first."""
    named: dict[int, float]
    """Those of `logprob_token_ids`."""


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogProbs] = field(default_factory=list)
    cumulative_logprob: float | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "not_finished"
    """Or `stop`, `length`, `timeout` or `cancelled`."""
    stop_reason: str | int | list[int] | None = None
    beam_score: float | None = None
    reasoning: str = ""

    # What the latest step of an iteration added.
    text_diff: str = ""
    reasoning_diff: str = ""
    token_ids_diff: list[int] = field(default_factory=list)
    logprobs_diff: list[TokenLogProbs] = field(default_factory=list)
    tool_calls_diff: list[ToolCallDelta] = field(default_factory=list)
    """Pieces of calls, to show. Only those in `tool_calls` are whole."""

    # The same in every output of a request.
    prompt_logprobs: list[TokenLogProbs] = field(default_factory=list)
    """From the second token on, or from `prompt_log_probs_start`."""
    disaggregated_params: ContextPhaseParams | None = None
    perf_metrics: PerfMetrics | None = None

    _logits: list[Tensor] = field(default_factory=list, repr=False)
    _hidden_states: list[Tensor] = field(default_factory=list, repr=False)

    @property
    def generation_logits(self) -> Matrix | None:
        """`[token, vocabulary]`"""
        return stack(self._logits)

    @property
    def generation_hidden_states(self) -> Matrix | None:
        """`[token, hidden size]`"""
        return stack(self._hidden_states)

    def _start_step(self) -> None:
        self.text_diff, self.token_ids_diff, self.logprobs_diff = "", [], []
        self.reasoning_diff, self.tool_calls_diff = "", []

    def _add(self, result: Result, request: Request) -> None:
        token_ids = result.output_token_ids[:]
        logprobs = pair_up(token_ids, result.log_probs[:], result.log_prob_details, request)
        self.text += result.text
        self.text_diff += result.text
        self.reasoning += result.reasoning
        self.reasoning_diff += result.reasoning
        self.token_ids += token_ids
        self.token_ids_diff += token_ids
        self.logprobs += logprobs
        self.logprobs_diff += logprobs
        self.tool_calls += result.tool_calls
        self.tool_calls_diff += result.tool_call_deltas
        self._logits += result.generation_logits
        self._hidden_states += result.generation_hidden_states
        if result.HasField("cum_log_prob"):
            self.cumulative_logprob = result.cum_log_prob
        if result.is_sequence_final:
            self.finish_reason = finish_name(result.finish_reason)
            self.stop_reason = stop_reason_of(result)
            self.beam_score = result.beam_score if result.HasField("beam_score") else None


def pair_up(
    token_ids: list[int],
    log_probs: list[float],
    details: Iterable[LogProbDetails],
    request: Request,
) -> list[TokenLogProbs]:
    """The log-probs are those of the last tokens."""
    named_ids = request.output_config.log_prob_token_ids
    last_ids = token_ids[len(token_ids) - len(log_probs) :]
    details = list(details) or [LogProbDetails()] * len(log_probs)
    entries = []
    for token_id, log_prob, each in zip(last_ids, log_probs, details, strict=True):
        top = dict(zip(each.top_token_ids, each.top_log_probs, strict=True))
        named = dict(zip(named_ids, each.named_log_probs, strict=True))
        entries.append(TokenLogProbs(token_id, log_prob, each.rank or None, top, named))
    return entries


def stack(tensors: Iterable[Tensor]) -> Matrix | None:
    rows = [from_tensor(tensor) for tensor in tensors]
    return np.stack(rows) if rows else None
