"""SGLang's `/generate`. Each event of a stream has all of its sequence's output so far."""

import itertools
import time

from splitserve.v1.inference_pb2 import CANCELLED, LENGTH, TIMED_OUT, Result

from ...core.requests import num_returned
from ...core.results import PROMPT_FIELDS, join_results, join_sequences, stop_reason_of, take_fields
from ...core.tensors import from_tensor
from ..pipeline import Router
from ..tokenizer import Tokenizer
from . import log_probs
from .completions import complete
from .endpoint import Answer, Route, event
from .generate_body import GenerateBody, Prompt, generate_names
from .parsing import Json


class _Replies:
    def __init__(
        self, request_id: int, prompts: list[Prompt], is_batch: bool, tokenizer: Tokenizer
    ) -> None:
        self._request_id = request_id
        self._prompts = prompts
        self._tokenizer = tokenizer
        counts = [num_returned(prompt.request) for prompt in prompts]
        self._first_indices = [0, *itertools.accumulate(counts)]
        self._is_list = is_batch or counts[0] > 1
        self._about_prompts = [Result() for _ in prompts]
        self._so_far: dict[int, Result] = {}
        self._start = time.monotonic()

    def whole(self, results: list[tuple[int, Result]]) -> Json | list[Json]:
        by_prompt: list[list[Result]] = [[] for _ in self._prompts]
        for position, result in results:
            self._take_in(position, result)
            by_prompt[position].append(result)
        replies = [
            self._reply(position, sequence)
            for position, own in enumerate(by_prompt)
            for sequence in join_sequences(own)
        ]
        return replies if self._is_list else replies[0]

    def events(self, position: int, result: Result) -> str:
        self._take_in(position, result)
        index = self._first_indices[position] + result.sequence_index
        if index in self._so_far:
            result = join_results([self._so_far[index], result])
        self._so_far[index] = result
        return event(self._reply(position, result) | ({"index": index} if self._is_list else {}))

    def _take_in(self, position: int, result: Result) -> None:
        """Every sequence's reply tells of the prompt."""
        self._about_prompts[position].MergeFrom(
            take_fields(result, (*PROMPT_FIELDS, "cached_tokens"))
        )

    def _reply(self, position: int, result: Result) -> Json:
        prompt, about = self._prompts[position], self._about_prompts[position]
        meta: Json = {
            "id": prompt.label or str(self._request_id),
            "finish_reason": _finish_reason(result),
            "prompt_tokens": len(prompt.request.input_token_ids),
            "completion_tokens": len(result.output_token_ids),
            "cached_tokens": about.cached_tokens,
        }
        if prompt.forms or prompt.num_prompt_top is not None:
            meta |= self._log_probs(prompt, about, result)
        if result.is_sequence_final:
            meta["e2e_latency"] = time.monotonic() - self._start
            if about.context_hidden_states:  # the prompt's as one entry, and then each step's
                steps = [from_tensor(t).tolist() for t in result.generation_hidden_states[1:]]
                first = [from_tensor(t).tolist() for t in about.context_hidden_states]
                meta["hidden_states"] = [first, *steps]
        if result.HasField("beam_score"):
            meta["beam_score"] = log_probs.finite(result.beam_score)
        if prompt.request.HasField("client_id"):
            meta["client_id"] = prompt.request.client_id
        return {"text": result.text, "output_ids": result.output_token_ids[:], "meta_info": meta}

    def _log_probs(self, prompt: Prompt, about: Result, result: Result) -> Json:
        request, tokenizer, meta = prompt.request, self._tokenizer, {}
        scored = log_probs.scored_prompt(about, request)
        output = log_probs.scored_output(result, request)
        start = prompt.start % len(request.input_token_ids)
        from_start = scored[start - len(request.input_token_ids) + 1 + len(scored) :]
        if "vllm" in prompt.forms:
            meta["logprobs"] = log_probs.vllm_form(output, tokenizer, prompt.num_top)
            meta["cumulative_logprob"] = log_probs.finite(result.cum_log_prob)
        if prompt.num_prompt_top is not None:
            each = log_probs.vllm_form(scored, tokenizer, prompt.num_prompt_top)
            meta["prompt_logprobs"] = [None, *each]
        elif "vllm" in prompt.forms and prompt.start >= 0:
            each = log_probs.vllm_form(from_start, tokenizer, prompt.num_top)
            meta["prompt_logprobs"] = [None, *each]
        if "sglang" in prompt.forms:
            namer, first = tokenizer if prompt.with_text else None, request.input_token_ids[start]
            inputs = log_probs.sglang_form(from_start, namer, prompt.num_top)
            outputs = log_probs.sglang_form(output, namer, prompt.num_top)
            for name, is_wanted, opening in (
                ("token_logprobs", True, (None, first, namer and namer.token_name(first))),
                ("top_logprobs", prompt.num_top, None),
                ("token_ids_logprobs", request.output_config.log_prob_token_ids, None),
            ):
                if is_wanted:
                    meta[f"input_{name}"] = [opening, *inputs[name]]
                    meta[f"output_{name}"] = outputs[name]
        return meta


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


async def _answer(router: Router, request_id: int, body: GenerateBody) -> Answer:
    model = router.members.model
    prompts = [Prompt(each, model) for each in body.split()]
    requests = [prompt.request for prompt in prompts]
    replies = _Replies(request_id, prompts, body.is_batch, model.tokenizer)
    return await complete(router, request_id, requests, replies)


GENERATE = Route(GenerateBody, _answer, generate_names)
