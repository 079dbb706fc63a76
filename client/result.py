"""A request that is running, or has run."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Self

from splitserve.v1.inference_pb2 import Request, Result, Usage

from ..core.multimodal.transfer import join_entries
from ..core.protocol.results import PROMPT_FIELDS, take_fields
from .media import Encoded
from .outputs import CompletionOutput, Matrix, pair_up, stack
from .stream import Stream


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
        """The server's. It waits until the server has the request."""
        return self._stream.request_id()

    @property
    def rid(self) -> str:
        """What a later request of its session calls it, in `session_params`."""
        return self._request.label or str(self.request_id)

    @property
    def client_id(self) -> int | None:
        return self._request.client_id if self._request.HasField("client_id") else None

    @property
    def prompt_token_ids(self) -> list[int]:
        """Those made of text or a session are here only if they were scored or handed off."""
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
            shared += pair_up(self.prompt_token_ids, log_probs[:], details, self._request)
        if result.is_final:
            self.finished, self.usage, self.cached_tokens = True, result.usage, result.cached_tokens
            for output in self.outputs:
                if result.HasField("context_phase_params"):
                    output.disaggregated_params = result.context_phase_params
                if result.HasField("perf_metrics"):
                    output.perf_metrics = result.perf_metrics
