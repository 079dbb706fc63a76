"""OpenAI's completions, whole or as server-sent events."""

import functools
import itertools
import json
import time
from collections.abc import Iterator

from splitserve.v1.chat_pb2 import ToolCall, ToolCallDelta
from splitserve.v1.inference_pb2 import Request, Result

from ....core.protocol.requests import is_generation_only, num_returned, wants_details
from ....core.protocol.results import (
    SUMMARY_FIELDS,
    Accumulator,
    ResultCollector,
    finish_name,
    stop_reason_of,
)
from ....core.utils.messages import fields_of, to_dict
from ...registry.served_model import ServedModel
from ...text.prompts import prompt_text
from ...text.sequence_text import skipped_ids
from ...text.tokenizer import Tokenizer
from ..common import log_probs
from ..common.bodies import Body, ChatBody
from ..common.errors import fail_if_dropped
from ..common.parsing import Json
from ..common.stacks import Stacks
from ..common.writing import event, event_pieces
from ..handoff.tensorrt_llm import params_to_json

_PLACEHOLDER = "\0"  # where a chunk's text goes


class Replies:
    """The replies to one HTTP request, which may have a list of prompts."""

    def __init__(
        self, request_id: int, requests: list[Request], body: Body, model: ServedModel
    ) -> None:
        self._body = body
        self._is_chat = isinstance(body, ChatBody)
        self._prompts = [Choices(r, i, body, model.tokenizer) for i, r in enumerate(requests)]
        self.stacks = [prompt.stacks for prompt in self._prompts]
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request_id}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or model.name,
        }
        if body.client_id is not None:
            self._head["client_id"] = body.client_id
        self._finals: dict[int, Result] = {}  # of each prompt that has ended
        self._accumulators = [Accumulator() for _ in requests if body.return_all_generated_tokens]
        self._is_plain = not (
            wants_details(requests[0].output_config)
            or body.return_generation_logits
            or body.return_hidden_states
            or body.return_all_generated_tokens
        )
        self._templates: dict[int, tuple[str, str, str]] = {}  # of each choice that has begun

    def whole(self, by_prompt: list[ResultCollector]) -> Json:
        def choice(prompt: Choices, collector: ResultCollector, index: int) -> Json:
            choice = prompt.choice(collector.whole(index)) | prompt.hand_off(collector.summary)
            if self._is_chat:
                choice["message"] = {"role": "assistant", **choice.pop("delta"), "refusal": None}
            if index == collector.indices[-1]:
                prompt.forget_prompt()
            return choice

        self._finals = {position: each.summary for position, each in enumerate(by_prompt)}
        choices = [
            functools.partial(choice, prompt, collector, index)
            for prompt, collector in zip(self._prompts, by_prompt, strict=True)
            for index in collector.indices
        ]
        return self._head | {"choices": choices, "usage": self._usage()} | self._summary()

    def events(self, position: int, result: Result) -> str | Iterator[str]:
        prompt = self._prompts[position]
        index = prompt.first_index + result.sequence_index
        if (template := self._templates.get(index)) is None:
            return self._events(position, result, self._opening(index))
        has_more = result.is_sequence_final or result.tool_call_deltas or result.reasoning
        if has_more or not self._is_plain:
            return self._events(position, result)
        text = result.text
        before_text, before_ids, rest = template
        if self._body.return_token_ids:
            ids = ",".join(map(str, result.output_token_ids[:]))
            return f"{before_text}{json.dumps(text)}{before_ids}{ids}{rest}"
        return text and before_text + json.dumps(text) + rest

    def _opening(self, index: int) -> str:
        """Most chunks differ only in their text and token ids, so the rest is formatted once."""
        content = {"delta": {"content": _PLACEHOLDER}} if self._is_chat else {"text": _PLACEHOLDER}
        choice: Json = {"index": index, **content, "logprobs": None, "finish_reason": None}
        choice |= {"token_ids": []} if self._body.return_token_ids else {}
        before_text, _, rest = event(self._chunk(choice)).rpartition(json.dumps(_PLACEHOLDER))
        cut = rest.find("[]") + 1  # between the brackets of `token_ids`, if it has those
        self._templates[index] = (before_text, rest[:cut], rest[cut:])
        if not self._is_chat:
            return ""
        return event(self._chunk(choice | {"delta": {"role": "assistant", "content": ""}}))

    def _events(self, position: int, result: Result, opening: str = "") -> str | Iterator[str]:
        prompt = self._prompts[position]
        if self._accumulators:
            result = self._accumulators[position](result)
        is_large = prompt.is_large(result)
        chunks = [self._chunk(prompt.choice(result) | prompt.hand_off(result))]
        if result.is_final:
            prompt.forget_prompt()
            self._finals[position] = Result(**fields_of(result, SUMMARY_FIELDS))
            if len(self._finals) == len(self._prompts):
                if self._wants_usage:
                    chunks.append(self._head | {"choices": [], "usage": self._usage()})
                chunks[-1] |= self._summary()
        if is_large:
            return itertools.chain([opening], *map(event_pieces, chunks))
        return opening + "".join(map(event, chunks))

    def _chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]} | ({"usage": None} if self._wants_usage else {})

    def _usage(self) -> Json:
        finals = self._finals.values()
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        usage: Json = {name: sum(getattr(last.usage, name) for last in finals) for name in names}
        cached_tokens = sum(last.cached_tokens for last in finals)
        if num_reasoning_tokens := sum(last.usage.reasoning_tokens for last in finals):
            usage["completion_tokens_details"] = {"reasoning_tokens": num_reasoning_tokens}
        return usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}

    def _summary(self) -> Json:
        """For a list of prompts, each field is a list."""
        columns: dict[str, list] = {}
        if self._body.return_token_ids or self._finals[0].HasField("context_phase_params"):
            columns["prompt_token_ids"] = [iter(p.request.input_token_ids) for p in self._prompts]
        if self._body.return_perf_metrics:
            finals = [self._finals[position] for position in range(len(self._prompts))]
            columns["perf_metrics"] = [to_dict(last.perf_metrics) for last in finals]
        return {name: each if len(each) > 1 else each[0] for name, each in columns.items()}


class Choices:
    def __init__(self, request: Request, position: int, body: Body, tokenizer: Tokenizer) -> None:
        """`position` is the prompt's index in its list. The request need not be prepared yet."""
        self.request = request
        self.first_index = position * num_returned(request)
        self.stacks = Stacks()
        self._body = body
        self._tokenizer = tokenizer
        self._is_chat = isinstance(body, ChatBody)
        self._shows_reasoning = isinstance(body, ChatBody) and body.include_reasoning is not False
        self._name = log_probs.id_name if body.return_tokens_as_token_ids else tokenizer.token_name
        self._has_log_probs = wants_details(request.output_config)
        self._prompt = log_probs.NO_LOGPROBS
        self._forms: dict[int, log_probs.CompletionForm] = {}
        self._with_calls: set[int] = set()  # the sequences that have called a tool

    def is_large(self, result: Result) -> bool:
        """Whether this result's choice may be too large to serialize in one call."""
        if self.stacks or result.prompt_log_probs or (self._prompt and result.is_sequence_final):
            return True
        return len(result.log_prob_details) > log_probs.FEW_TOKENS

    def forget_prompt(self) -> None:
        """Call after the last choice, so a list never holds every prompt's log-probs parsed."""
        self._prompt = log_probs.NO_LOGPROBS

    def choice(self, result: Result) -> Json:
        """One choice, with a `delta` for a chat. It is lazy, so write it before making the next."""
        choice: Json = {"index": self.first_index + result.sequence_index}
        choice |= {"delta": self._delta(result)} if self._is_chat else {"text": result.text}
        choice |= {"logprobs": None, "finish_reason": None}
        if result.prompt_log_probs:
            self._prompt = log_probs.of_prompt(result, self.request)
        if self._has_log_probs:
            choice["logprobs"] = self._log_probs(result)
        if self._body.return_token_ids:
            choice["token_ids"] = list(result.output_token_ids)
        if self.stacks:
            choice |= self.stacks.pop_fields(result.sequence_index)
        if result.is_sequence_final:
            choice |= self._ending(result)
        return choice

    def hand_off(self, result: Result) -> Json:
        """The extra fields of each choice of a context-only request."""
        if not result.HasField("context_phase_params"):
            return {}
        return {
            "prompt_token_ids": list(self.request.input_token_ids),
            "disaggregated_params": params_to_json(result.context_phase_params),
        }

    def _delta(self, result: Result) -> Json:
        names = ("reasoning", "reasoning_content") if result.reasoning else ()
        reasoning = dict.fromkeys(names, result.reasoning) if self._shows_reasoning else {}
        if result.tool_calls:
            self._with_calls.add(result.sequence_index)
        calls = result.tool_calls
        if self._body.stream and not self._body.return_all_generated_tokens:
            fail_if_dropped(result)
            calls = result.tool_call_deltas
        if not calls:
            return {"content": result.text} | reasoning
        shown = [({"index": c.index} if self._body.stream else {}) | _call(c) for c in calls]
        return {"content": result.text or None, "tool_calls": shown} | reasoning

    def _log_probs(self, result: Result) -> Json:
        request, index = self.request, result.sequence_index
        tokens = log_probs.of_output(result, request)
        if self._is_chat:
            return log_probs.chat_form(tokens, self._tokenizer, self._name)
        if (form := self._forms.get(index)) and result.output_offset:
            return form.output(tokens)
        skipped = skipped_ids(request, self._tokenizer)
        form = self._forms[index] = log_probs.CompletionForm(self._tokenizer, skipped, self._name)
        if not request.output_config.include_input_in_output:
            return form.output(tokens)
        text = prompt_text(request, self._tokenizer)
        prompt = form.prompt(request.input_token_ids[:], self._prompt, text)
        output = form.output(tokens)
        return {name: itertools.chain(prompt[name], column) for name, column in output.items()}

    def _ending(self, result: Result) -> Json:
        reason = finish_name(result.finish_reason)
        if reason == "stop" and result.sequence_index in self._with_calls:
            reason = "tool_calls"
        ending: Json = {"finish_reason": reason, "stop_reason": stop_reason_of(result)}
        if result.HasField("beam_score"):
            ending["beam_score"] = log_probs.finite(result.beam_score)
        num_top = self._body.prompt_logprobs
        if num_top is not None and not is_generation_only(self.request):
            scored = log_probs.vllm_form(self._prompt, self._tokenizer, num_top)
            ending["prompt_logprobs"] = itertools.chain([None], scored)
        return ending


def _call(call: ToolCall | ToolCallDelta) -> Json:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
