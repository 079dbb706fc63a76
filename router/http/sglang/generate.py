"""SGLang's `/generate`. Each event of a stream has all of its sequence's output so far."""

import asyncio
import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from splitserve.v1.inference_pb2 import CANCELLED, LENGTH, TIMED_OUT, Request, Result

from ....core.config.limits import MAX_BACKLOG_BYTES
from ....core.protocol.cost import check_list_size, size_in_memory
from ....core.protocol.requests import num_returned, reads_prompt
from ....core.protocol.results import (
    PROMPT_FIELDS,
    ResultCollector,
    join_results,
    stop_reason_of,
    take_fields,
)
from ....core.serving.reply_budget import current_reply
from ...frontend.router import Router
from ...frontend.turns import rid_of
from ...text.tokenizer import Tokenizer
from ..common import log_probs
from ..common.endpoint import Answer, Route
from ..common.parsing import Json
from ..common.stacks import Stack, Stacks
from ..common.writing import event, event_pieces, serialized
from ..openai.completions import complete
from .generate_body import GenerateBody, Prompt, generate_names

_SLICE_S = 0.005
_KEPT_AT_ONCE = 64  # tokens
_RAW_BYTES = 100  # that a serialized value takes, besides its text


class _Kept:
    """The JSON of a sequence's first log-probs, by their field."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self.columns = defaultdict[str, list[Any]](list)


class _Replies:
    def __init__(
        self, request_id: int, prompts: list[Prompt], is_batch: bool, tokenizer: Tokenizer
    ) -> None:
        self.stacks = [Stacks() for _ in prompts]
        self._request_id = request_id
        self._prompts = prompts
        self._tokenizer = tokenizer
        counts = [num_returned(prompt.request) for prompt in prompts]
        self._first_indices = [0, *itertools.accumulate(counts)]
        self._is_list = is_batch or counts[0] > 1
        self._prompt_outputs = [Result() for _ in prompts]
        self._prompt_states: dict[int, Stack] = {}
        self._so_far: dict[int, Result] = {}
        self._kept = defaultdict[tuple[int, int], _Kept](_Kept)  # by prompt and sequence
        self._kept_bytes = 0
        self._start = time.monotonic()

    def whole(self, by_prompt: list[ResultCollector]) -> Any:
        def reply(position: int, collector: ResultCollector, index: int) -> Json:
            self._consume(position, result := collector.whole(index))
            self._prompt_outputs[position].cached_tokens = collector.summary.cached_tokens
            reply = self._reply(position, result)
            if index == collector.indices[-1]:
                self._prompt_outputs[position] = Result()
            return reply

        replies = [
            functools.partial(reply, position, collector, index)
            for position, collector in enumerate(by_prompt)
            for index in collector.indices
        ]
        return replies if self._is_list else replies[0]

    def events(self, position: int, result: Result) -> str | Iterator[str]:
        self._consume(position, result)
        index = self._first_indices[position] + result.sequence_index
        with_prompt = index not in self._so_far or result.is_sequence_final
        if index in self._so_far:
            result = join_results([self._so_far[index], result])
        self._so_far[index] = result
        self._keep_log_probs(position, result)
        reply = self._reply(position, result, with_prompt)
        reply |= {"index": index} if self._is_list else {}
        is_large = with_prompt and reads_prompt(self._prompts[position].request.output_config)
        is_large = is_large or len(result.log_prob_details) > log_probs.FEW_TOKENS
        return event_pieces(reply) if is_large else event(reply)

    def _consume(self, position: int, result: Result) -> None:
        """Save the prompt outputs, which every sequence's reply repeats."""
        self._prompt_outputs[position].MergeFrom(
            take_fields(result, (*PROMPT_FIELDS, "cached_tokens"))
        )
        if states := self.stacks[position].pop(result.sequence_index, "context_hidden_states"):
            self._prompt_states[position] = states

    def _reply(self, position: int, result: Result, with_prompt: bool = True) -> Json:
        prompt, about = self._prompts[position], self._prompt_outputs[position]
        name = prompt.request.label or str(self._request_id)
        has_session = prompt.request.HasField("session_params")
        meta: Json = {
            "id": rid_of(name, result.sequence_index) if has_session else name,
            "finish_reason": _finish_reason(result),
            "prompt_tokens": len(prompt.request.input_token_ids),
            "completion_tokens": len(result.output_token_ids),
            "cached_tokens": about.cached_tokens,
        }
        if prompt.forms:
            meta |= self._output_log_probs(position, result)
        if with_prompt:
            meta |= self._input_log_probs(prompt, about)
        if result.is_sequence_final:
            meta["e2e_latency"] = time.monotonic() - self._start
            if position in self._prompt_states:
                meta["hidden_states"] = self._hidden_states(position, result.sequence_index)
        if result.HasField("beam_score"):
            meta["beam_score"] = log_probs.finite(result.beam_score)
        if prompt.request.HasField("client_id"):
            meta["client_id"] = prompt.request.client_id
        return {"text": result.text, "output_ids": result.output_token_ids[:], "meta_info": meta}

    def _hidden_states(self, position: int, index: int) -> list[Any]:
        """The prompt's hidden states as one entry, and then an entry for each step."""
        first = self._prompt_states[position]
        own = self.stacks[position].pop(index, "generation_hidden_states")
        steps = itertools.islice(own.pieces if own else (), 1, None)
        later = (functools.partial(first.numbers, step) for step in steps)
        return [map(first.numbers, first.pieces), *later]

    def _output_log_probs(self, position: int, result: Result) -> Json:
        prompt, kept = self._prompts[position], self._kept[position, result.sequence_index]
        scored = log_probs.of_output(result, prompt.request)
        rest = self._output_columns(prompt, scored.last(len(scored) - kept.num_tokens))
        meta: Json = {name: itertools.chain(kept.columns[name], rest[name]) for name in rest}
        if "vllm" in prompt.forms:
            meta["cumulative_logprob"] = log_probs.finite(result.cum_log_prob)
        return meta

    def _keep_log_probs(self, position: int, result: Result) -> None:
        """Each event repeats the earlier log-probs, so their JSON is kept while it is small."""
        prompt, kept = self._prompts[position], self._kept[position, result.sequence_index]
        if not prompt.forms or self._kept_bytes > MAX_BACKLOG_BYTES:
            return
        scored = log_probs.of_output(result, prompt.request)
        own = scored.part(slice(kept.num_tokens, kept.num_tokens + _KEPT_AT_ONCE))
        kept.num_tokens += len(own)
        for name, column in self._output_columns(prompt, own).items():
            kept.columns[name] += (texts := list(map(serialized, column)))
            self._kept_bytes += (size_bytes := sum(len(text) + _RAW_BYTES for text in texts))
            if reply := current_reply.get():
                reply.hold(size_bytes)

    def _output_columns(self, prompt: Prompt, scored: log_probs.Logprobs) -> Json:
        columns = {f"output_{name}": each for name, each in self._triples(prompt, scored).items()}
        if "vllm" in prompt.forms:
            columns["logprobs"] = log_probs.vllm_form(scored, self._tokenizer, prompt.num_top)
        return columns

    def _input_log_probs(self, prompt: Prompt, about: Result) -> Json:
        """The lists begin with the token at `logprob_start_len`, which has no log-prob."""
        token_ids, tokenizer = prompt.request.input_token_ids, self._tokenizer
        scored = log_probs.of_prompt(about, prompt.request)
        num_after_start = max(0, len(token_ids) - 1 - prompt.start) if prompt.start >= 0 else 0
        after_start = scored.last(num_after_start)
        columns, meta = self._triples(prompt, after_start), {}
        if columns:
            first = token_ids[-1 - num_after_start]
            name = tokenizer.token_name(first) if prompt.with_text else None
            for key, column in columns.items():
                head = (None, first, name) if key == "token_logprobs" else None
                meta[f"input_{key}"] = itertools.chain([head], column)
        if prompt.num_prompt_top is not None:
            each = log_probs.vllm_form(scored, tokenizer, prompt.num_prompt_top)
            meta["prompt_logprobs"] = itertools.chain([None], each)
        elif "vllm" in prompt.forms and prompt.start >= 0:
            each = log_probs.vllm_form(after_start, tokenizer, prompt.num_top)
            meta["prompt_logprobs"] = itertools.chain([None], each)
        return meta

    def _triples(self, prompt: Prompt, scored: log_probs.Logprobs) -> Json:
        """The SGLang log-prob lists that the request asks for."""
        if "sglang" not in prompt.forms:
            return {}
        namer = self._tokenizer if prompt.with_text else None
        columns = log_probs.sglang_form(scored, namer, prompt.num_top)
        if not prompt.num_top:
            del columns["top_logprobs"]
        if not prompt.request.output_config.log_prob_token_ids:
            del columns["token_ids_logprobs"]
        return columns


def _finish_reason(result: Result) -> Json | None:
    if not result.is_sequence_final:
        return None
    if result.finish_reason == LENGTH:
        return {"type": "length", "length": len(result.output_token_ids)}
    if result.finish_reason in (TIMED_OUT, CANCELLED):
        cause = "It timed out." if result.finish_reason == TIMED_OUT else "It was aborted."
        return {"type": "abort", "message": cause}
    matched = stop_reason_of(result)
    return {"type": "stop", "matched": result.output_token_ids[-1] if matched is None else matched}


def _name_turns(request_id: int, requests: list[Request]) -> None:
    """In a session, each prompt of a batch needs its own id, to be continued or aborted."""
    counts = Counter(request.label for request in requests)
    for position, request in enumerate(requests):
        if not request.HasField("session_params"):
            continue
        if not request.label:
            request.label = str(request_id + position)
        elif counts[request.label] > 1:
            request.label += f"_{position}"


async def _prompts_of(router: Router, body: GenerateBody) -> list[Prompt]:
    """Any field may differ by prompt, so a list's size is checked as it is built."""
    model, bodies = router.registry.model, body.split()
    if len(bodies) == 1:
        return [Prompt(bodies[0], model)]
    prompts, size_bytes, start = list[Prompt](), 0, time.monotonic()
    with router.limiter.preparing(len(bodies), router.max_queued):
        for each in bodies:
            prompts.append(prompt := Prompt(each, model))
            size_bytes += size_in_memory(prompt.request)
            check_list_size("prompt", len(bodies), size_bytes)
            if time.monotonic() - start > _SLICE_S:
                await asyncio.sleep(0)  # a long list must not hold up the streams
                start = time.monotonic()
    return prompts


async def _answer(router: Router, request_id: int, body: GenerateBody) -> Answer:
    model, prompts = router.registry.model, await _prompts_of(router, body)
    requests = [prompt.request for prompt in prompts]
    _name_turns(request_id, requests)
    replies = _Replies(request_id, prompts, body.is_batch, model.tokenizer)
    return await complete(router, request_id, requests, replies, replies.stacks, is_buffered=True)


ROUTES = {"/generate": Route(GenerateBody, _answer, generate_names, generates=True)}
