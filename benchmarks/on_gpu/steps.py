"""Timing an engine's steps, each kind in a steady state."""

import functools
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from splitserve.core.config.settings import WorkerSettings
from splitserve.engine.build import build_engine, with_defaults_for
from splitserve.engine.sampling import logprobs
from splitserve.engine.spec_decode.ngram import NgramDrafter
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.runner import RunnerSequence
from splitserve.engine.types.runner_output import Draft
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.paged_kv import PagedKv
from splitserve.models.layers.decoder import Decoder


class StepTime(NamedTuple):
    whole_s: float
    host_s: float  # the part that the host did not spend waiting for the device


class Steps:
    def __init__(
        self, model: Decoder, kv: PagedKv, max_batch_size: int, num_steps: int, num_drafts: int = 0
    ) -> None:
        """With `num_drafts`, every sequence has that many draft tokens checked in every step."""
        given: dict[str, Any] = {"max_batch_size": max_batch_size}
        given["kv_cache_config"] = {"enable_block_reuse": False}
        if num_drafts:
            fixed = {"max_draft_len": num_drafts, "adaptive_draft_len": False}
            given["speculative_config"] = {"decoding_type": "NGram", **fixed}
        settings = with_defaults_for(model.kernels, WorkerSettings.model_validate(given))
        self._engine = build_engine(model, [kv], settings)
        self._max_seq_len, self._vocabulary = model.max_seq_len, range(model.config.vocab_size)
        self._num_steps, self._num_drafts = num_steps, num_drafts
        self._random = random.Random(0)

    def prefill(self, length: int) -> Callable[[], None]:
        """Each call computes a prompt, and waits for its first token."""
        prompt = self._prompt(length)

        def compute() -> None:
            self._engine.add_request(state := RequestState(EngineRequest(prompt, 1)))
            self._start([state])
            self._stop([state])

        return compute

    def decode(self, num_sequences: int, length: int, chunk_length: int = 0) -> StepTime:
        """With a `chunk_length`, a new prompt of so many tokens joins every step."""
        scheduler, waited_s, to_host = self._engine.scheduler, 0.0, logprobs.to_host
        samplings = (SamplingParams(0.8, 0, 0.95, seed) for seed in range(num_sequences))
        states = [
            RequestState(EngineRequest(self._prompt(length), self._max_seq_len - length, each))
            for each in samplings
        ]
        chunk = self._prompt(chunk_length)

        def step() -> None:  # what a worker's engine thread does
            if chunk:
                self._engine.add_request(RequestState(EngineRequest(chunk, 1)))
            self._engine.step()
            scheduler.take_outputs()
            scheduler.load()

        def timed(fetch: Callable[[], list[list]]) -> list[list]:
            nonlocal waited_s
            start = time.perf_counter()
            values = fetch()
            waited_s += time.perf_counter() - start
            return values

        for state in states:
            self._engine.add_request(state)
        with (
            mock.patch.object(logprobs, "to_host", lambda x: functools.partial(timed, to_host(x))),
            mock.patch.object(NgramDrafter, "propose", _always_guess),
        ):
            try:
                self._start(states)
                step()  # so that the step in flight is one of this kind
                waited_s, first_token, start = 0.0, scheduler.totals.num_tokens, time.perf_counter()
                for _ in range(self._num_steps):
                    step()
                total_s = time.perf_counter() - start
                time_of_one = StepTime(
                    *(s / self._num_steps for s in (total_s, total_s - waited_s))
                )
                num_each = (scheduler.totals.num_tokens - first_token) / self._num_steps
            finally:
                self._stop(states)
        if num_each != (wanted := num_sequences * (1 + self._num_drafts) + chunk_length):
            raise RuntimeError(f"the steps had {num_each:g} tokens each, and not {wanted}")
        return time_of_one

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=length)

    def _start(self, states: list[RequestState]) -> None:
        while not all(state.sequences[0].num_output_tokens for state in states):
            # The engine logs the error of a step, and fails its requests.
            if not self._engine.step() or any(state.failure for state in states):
                raise RuntimeError("a prompt could not be computed")

    def _stop(self, states: list[RequestState]) -> None:
        for state in states:
            self._engine.remove_request(state)
        while self._engine.step():
            pass
        self._engine.scheduler.take_outputs()


def _always_guess(drafter: NgramDrafter, max_lengths: dict[RunnerSequence, int]) -> list[Draft]:
    """Random weights repeat nothing that could be looked up. A wrong draft costs as much."""
    return [Draft([0] * length, [1.0] * length) for length in max_lengths.values()]
