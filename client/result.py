"""A request's result and the outputs of its sequences, which grow as they are read."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.chat_pb2 import ToolCall, ToolCallDelta
from splitserve.v1.inference_pb2 import (
    ContextPhaseParams,
    LogProbDetails,
    PerfMetrics,
    Request,
    Result,
    Usage,
)
from splitserve.v1.tensor_pb2 import Tensor

from ..core.multimodal.transfer import join_entries
from ..core.protocol.results import PROMPT_FIELDS, finish_name, stop_reason_of, take_fields
from ..core.utils.tensors import from_tensor
from .options import Encoded
from .stream import Stream

Matrix = NDArray[np.float32]


class TokenLogProbs(NamedTuple):
    token_id: int
    logprob: float
    rank: int | None
    """1 for the likeliest. None if the request had only `return_log_probs`."""
    top: dict[int, float]
    """The likeliest tokens' log-probs by id, the likeliest first."""
    named: dict[int, float]
    """The log-probs of `logprob_token_ids`."""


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
    """Fragments of tool calls, for display. Only those in `tool_calls` are complete."""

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
        logprobs = token_logprobs(token_ids, result.log_probs[:], result.log_prob_details, request)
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


def token_logprobs(
    token_ids: list[int],
    log_probs: list[float],
    details: Iterable[LogProbDetails],
    request: Request,
) -> list[TokenLogProbs]:
    """Pairs the log-probs with the last of the tokens."""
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


class GenerationResult:
    """Iterate it, await it or call `result`, from one thread or task at a time.

    Its fields move only as it is read. A refusal or a failure is raised then, as `RequestError`.
    """

    def __init__(self, request: Request, stream: Stream, abort: Callable[[int], object]) -> None:
        self.outputs = [CompletionOutput(0)]
        """One for each sequence so far, by index. Beams come at the end, the best first."""
        self.finished = False
        self.usage = Usage()
        self.cached_tokens = 0
        self._request = request
        self._stream = stream
        self._abort = abort
        self._prompt = Result()

    @property
    def request_id(self) -> int | None:
        """The id that the server gave it. This waits until the server has the request."""
        return self._stream.request_id()

    @property
    def rid(self) -> str:
        """The name by which a later request of its session refers to it, in `session_params`."""
        return self._request.label or str(self.request_id)

    @property
    def client_id(self) -> int | None:
        return self._request.client_id if self._request.HasField("client_id") else None

    @property
    def prompt_token_ids(self) -> list[int]:
        """A prompt from text or a session has them only if it was scored or handed off."""
        return self._prompt.prompt_token_ids[:] or self._request.input_token_ids[:]

    @property
    def context_logits(self) -> Matrix | None:
        """`[prompt token, vocabulary]`"""
        return stack(self._prompt.context_logits)

    @property
    def context_hidden_states(self) -> Matrix | None:
        """`[prompt token, hidden size]`"""
        return stack(self._prompt.context_hidden_states)

    @property
    def encoder_output(self) -> list[Encoded]:
        """One for each of the request's media. A later one's `multimodal_embedding` takes them."""
        return [Encoded.of(media) for media in join_entries(self._prompt.encoder_output)]

    def result(self, timeout: float | None = None) -> Self:
        """Wait for the end. After `timeout` seconds it raises `TimeoutError`, and runs on."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while results := self._stream.take(deadline and max(0, deadline - time.monotonic())):
            self._step(results)
        return self

    def abort(self) -> None:
        """End it as `cancelled`, with the tokens so far. It drops a context-only one's lease."""
        if (request_id := self.request_id) is not None:
            self._abort(request_id)

    def __iter__(self) -> Iterator[Self]:
        while results := self._stream.take():
            yield self._step(results)

    async def __aiter__(self) -> AsyncIterator[Self]:
        try:
            while results := await self._stream.take_async():
                yield self._step(results)
        except asyncio.CancelledError:  # nobody is left to read it
            self._stream.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Self]:
        async def wait() -> Self:
            async for _ in self:
                pass
            return self

        return wait().__await__()

    def _step(self, results: list[Result]) -> Self:
        for output in self.outputs:
            output._start_step()
        for result in results:
            self._add(result)
        return self

    def _add(self, result: Result) -> None:
        shared = self.outputs[0].prompt_logprobs
        while len(self.outputs) <= result.sequence_index:
            self.outputs.append(CompletionOutput(len(self.outputs), prompt_logprobs=shared))
        self._prompt.MergeFrom(take_fields(result, PROMPT_FIELDS))
        self.outputs[result.sequence_index]._add(result, self._request)
        log_probs, details = self._prompt.prompt_log_probs, self._prompt.prompt_log_prob_details
        if log_probs and not shared and (result.output_token_ids or result.is_sequence_final):
            shared += token_logprobs(self.prompt_token_ids, log_probs[:], details, self._request)
        if result.is_final:
            self.finished, self.usage, self.cached_tokens = True, result.usage, result.cached_tokens
            for output in self.outputs:
                if result.HasField("context_phase_params"):
                    output.disaggregated_params = result.context_phase_params
                if result.HasField("perf_metrics"):
                    output.perf_metrics = result.perf_metrics
