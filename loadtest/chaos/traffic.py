"""A chaos run's requests, and the comparison of their answers with a fault-free baseline."""

import asyncio
import hashlib
import itertools
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from splitserve.v1.inference_pb2 import Request, Result
from splitserve.v1.inference_pb2_grpc import InferenceStub

from ...core.protocol.results import join_sequences
from ...core.serving.channels import ChannelFactory

_RANDOM = {"temperature": 1.5}
_KINDS: list[dict[str, Any]] = [
    {},
    {"output_config": {"skip_special_tokens": False}, "stop_words": [{"token_ids": [7]}]},
    {"sampling_config": _RANDOM | {"top_p": 0.9, "top_p_decay": 0.99, "top_k": 50}},
    {"sampling_config": {"repetition_penalty": 1.3, "frequency_penalty": 0.5}},
    {"sampling_config": _RANDOM | {"presence_penalty": 1, "no_repeat_ngram_size": 2}},
    {"sampling_config": _RANDOM | {"num_return_sequences": 3}, "ignore_eos": False},
    {"sampling_config": _RANDOM | {"num_return_sequences": 2}, "stop": ["e", "ab"]},
    {"sampling_config": _RANDOM, "guided_decoding_params": {"regex": "([a-z]{3} [0-9]{2},){99}"}},
    {"sampling_config": _RANDOM, "output_config": {"top_log_probs": 3, "prompt_top_log_probs": 1}},
    {"sampling_config": {"beam_width": 2}},
]
_LONGEST_PROMPT, _LONGEST_OUTPUT = 200, 128
_TIMEOUT_S = 300


@dataclass
class Outcome:
    digest: bytes = b""
    failure: str = ""
    num_migrations: int = 0
    transport: str = ""
    longest_wait_s: float = 0.0  # for its next tokens


def make_request(seed: int, index: int) -> Request:
    """Makes a random request. A third of the prompts share prefixes, so that caches are hit."""
    rng, start = random.Random(f"{seed} {index}"), random.Random(f"{seed} start {index % 12}")
    prompt = start.choices(range(256), k=64) if index % 12 < 4 else []
    prompt += rng.choices(range(256), k=rng.randint(1, _LONGEST_PROMPT - 64))
    kind = rng.choice(_KINDS)
    request = Request(**kind)
    request.ignore_eos = kind.get("ignore_eos", "guided_decoding_params" not in kind)
    request.input_token_ids.extend(prompt)
    request.max_tokens, request.streaming = rng.randint(1, _LONGEST_OUTPUT), True
    request.sampling_config.seed = rng.getrandbits(64)
    request.output_config.return_log_probs = request.output_config.return_perf_metrics = True
    return request


async def send_all(
    address: str, key: str | None, requests: Iterable[Request], concurrency: int
) -> list[Outcome]:
    """Sends the requests from a closed loop. Each is taken from `requests` only as it is sent."""
    outcomes, unsent = list[Outcome](), iter(requests)

    async def client(stub: InferenceStub) -> None:
        for request in unsent:
            outcomes.append(Outcome())
            await _send(stub, request, outcomes[-1])

    async with ChannelFactory(key).open(address) as channel:
        await asyncio.gather(*(client(InferenceStub(channel)) for _ in range(concurrency)))
    return outcomes


async def _send(stub: InferenceStub, request: Request, outcome: Outcome) -> None:
    results, num_tokens, last_time = list[Result](), Counter[int](), time.monotonic()
    try:
        async for response in stub.Generate(request, timeout=_TIMEOUT_S):
            now, result = time.monotonic(), response.result
            if not request.sampling_config.beam_width:  # beams come only at the end
                outcome.longest_wait_s = max(outcome.longest_wait_s, now - last_time)
            if result.output_offset != num_tokens[result.sequence_index]:
                outcome.failure = "A token was lost or repeated."
            num_tokens[result.sequence_index] += len(result.output_token_ids)
            results.append(result)
            last_time = now
    except grpc.aio.AioRpcError as error:
        outcome.failure = f"{error.code().name}: {error.details()}"
        return
    if not results or not results[-1].is_final:
        outcome.failure = "The stream ended with no final result."
        return
    metrics = results[-1].perf_metrics
    outcome.num_migrations, outcome.transport = metrics.migrations, metrics.transport
    digest = hashlib.sha256()
    for sequence in join_sequences(results):
        sequence.ClearField("perf_metrics")
        sequence.ClearField("cached_tokens")
        digest.update(sequence.SerializeToString(deterministic=True))
    outcome.digest = digest.digest()


@dataclass
class Findings:
    num_right: int = 0
    num_moved: int = 0
    transports: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    waits_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """For each kind of fault, each round's longest wait of a stream for a token."""
    memory_mb: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Each process's resident memory after each round."""
    greedy_statuses: Counter[str] = field(default_factory=Counter)
    rolled: Counter[str] = field(default_factory=Counter)
    """How many answers during the roll were wholly the old checkpoint's, and the new one's."""

    def add_round(self, kind: str, outcomes: list[Outcome], expected: list[Outcome]) -> None:
        self._add_wait(kind, outcomes)
        for outcome, baseline in zip(outcomes, expected, strict=True):
            self.num_right += self._is_right(kind, outcome, baseline)
            self.num_moved += outcome.num_migrations > 0
            self.transports[outcome.transport or "none"] += 1

    def add_roll(
        self, during: list[Outcome], after: list[Outcome], old: list[Outcome], new: list[Outcome]
    ) -> None:
        """`during` cycles through the requests. The other lists have one outcome for each."""
        self._add_wait("roll", during)
        for outcome, (before, later) in zip(during, itertools.cycle(zip(old, new, strict=True))):
            is_old = outcome.digest == before.digest
            if self._is_right("roll", outcome, before if is_old else later):
                self.rolled["old" if is_old else "new"] += 1
        for outcome, later in zip(after, new, strict=True):
            self._is_right("after the roll", outcome, later)

    def _add_wait(self, kind: str, outcomes: list[Outcome]) -> None:
        self.waits_s[kind].append(max((each.longest_wait_s for each in outcomes), default=0))

    def _is_right(self, kind: str, outcome: Outcome, baseline: Outcome) -> bool:
        """Compares an outcome with its baseline, and records a problem if they differ."""
        problem = outcome.failure or baseline.failure
        if not problem and outcome.digest != baseline.digest:
            problem = "An answer differed."
        if problem:
            self.problems[f"{problem} ({kind})"] += 1
        return not problem
