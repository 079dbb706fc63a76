"""One prompt's `Result`s as OpenAI's choices."""

import itertools

from splitserve.v1.chat_pb2 import ToolCall, ToolCallDelta
from splitserve.v1.inference_pb2 import Request, Result

from ....core.protocol.requests import is_generation_only, num_returned, wants_details
from ....core.protocol.results import finish_name, stop_reason_of
from ...text.prompts import prompt_text
from ...text.sequence_text import skipped_ids
from ...text.tokenizer import Tokenizer
from ..common import log_probs
from ..common.bodies import Body, ChatBody
from ..common.parsing import Json
from ..common.stacks import Stacks
from ..handoff.tensorrt_llm import params_to_json
from .dropped_calls import fail_if_dropped


class Choices:
    def __init__(self, request: Request, position: int, body: Body, tokenizer: Tokenizer) -> None:
        """`position` is the prompt's in its list. The request need not be prepared yet."""
        self.request = request
        self.first_index = position * num_returned(request)
        self.stacks = Stacks()
        self._body = body
        self._tokenizer = tokenizer
        self._is_chat = isinstance(body, ChatBody)
        self._shows_reasoning = isinstance(body, ChatBody) and body.include_reasoning is not False
        self._name = log_probs.id_name if body.return_tokens_as_token_ids else tokenizer.token_name
        self._has_log_probs = wants_details(request.output_config)
        self._prompt = log_probs.NO_SCORES
        self._forms: dict[int, log_probs.CompletionForm] = {}
        self._callers: set[int] = set()  # the sequences that have called a tool

    def is_large(self, result: Result) -> bool:
        """Whether its choice may be too much to write at one go."""
        if self.stacks or result.prompt_log_probs or (self._prompt and result.is_sequence_final):
            return True
        return len(result.log_prob_details) > log_probs.FEW_TOKENS

    def forget_prompt(self) -> None:
        """After the last choice, so that a list never has all of its prompts' scores parsed."""
        self._prompt = log_probs.NO_SCORES

    def choice(self, result: Result) -> Json:
        """A chat's has a `delta`. It is lazy, and must be written before the next is made."""
        choice: Json = {"index": self.first_index + result.sequence_index}
        choice |= {"delta": self._delta(result)} if self._is_chat else {"text": result.text}
        choice |= {"logprobs": None, "finish_reason": None}
        if result.prompt_log_probs:
            self._prompt = log_probs.scored_prompt(result, self.request)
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
        """What each choice of a context-only request has."""
        if not result.HasField("context_phase_params"):
            return {}
        return {
            "prompt_token_ids": list(self.request.input_token_ids),
            "disaggregated_params": params_to_json(result.context_phase_params),
        }

    def _delta(self, result: Result) -> Json:
        names = ("reasoning", "reasoning_content") if result.reasoning else ()
        thoughts = dict.fromkeys(names, result.reasoning) if self._shows_reasoning else {}
        if result.tool_calls:
            self._callers.add(result.sequence_index)
        calls = result.tool_calls
        if self._body.stream and not self._body.return_all_generated_tokens:
            fail_if_dropped(result)
            calls = result.tool_call_deltas
        if not calls:
            return {"content": result.text} | thoughts
        shown = [({"index": c.index} if self._body.stream else {}) | _call(c) for c in calls]
        return {"content": result.text or None, "tool_calls": shown} | thoughts

    def _log_probs(self, result: Result) -> Json:
        request, index = self.request, result.sequence_index
        tokens = log_probs.scored_output(result, request)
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
        if reason == "stop" and result.sequence_index in self._callers:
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
