"""Turning one sequence's tokens into text, reasoning and tool calls, and applying stops."""

from collections.abc import Sequence

from splitserve.v1.inference_pb2 import (
    END_ID,
    NOT_FINISHED,
    STOP_WORDS,
    FinishReason,
    Request,
    Result,
    SequenceSoFar,
)

from ...core.protocol.requests import has_media
from ...core.protocol.results import as_delta, delete_tokens
from ...core.utils.stop_words import StopWords
from . import tools
from .detokenizer import Detokenizer, StopStrings
from .markers import MarkerBreaker, without_breaks
from .reasoning import is_asked_for, stays_in_text
from .reply_start import has_regions, region_start
from .tokenizer import Tokenizer
from .tool_parsers.call_buffer import Schemas
from .tool_parsers.parser import CallParser
from .tool_parsers.regions.parser import RegionParser


def skipped_ids(request: Request, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that have no text in this request's output."""
    config = request.output_config
    if config.HasField("skip_special_tokens") and not config.skip_special_tokens:
        return frozenset()
    ids, tags = tokenizer.special_ids, _tags_to_read(request, tokenizer)
    return ids.difference(map(tokenizer.added_token_id, tags)) if tags else ids


def _tags_to_read(request: Request, tokenizer: Tokenizer) -> tuple[str, ...]:
    has_calls = tools.may_call(request) or has_regions(request, tokenizer)
    tags = tokenizer.call_format.tags if has_calls else ()
    if tokenizer.reasoning_tags and (is_asked_for(request) or stays_in_text(request)):
        tags += tokenizer.reasoning_tags.markers
    return tags


def _text_before(request: Request, tokenizer: Tokenizer) -> Sequence[int]:
    """The tokens that the output's text continues. A chat reply starts anew, with no space."""
    is_reply = request.messages and not request.chat_options.continue_final_message
    if is_reply or request.output_config.starts_text:
        return ()
    if not has_media(request) or request.multimodal_input.grids:
        return request.input_token_ids
    own = request.input_token_ids[request.multimodal_input.multimodal_lengths[0] :]
    return [token_id for token_id in own if token_id not in tokenizer.special_ids]


class CallRules:
    """A request's tool settings, computed once for all of its sequences."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.form = tokenizer.call_format
        self.schemas = Schemas({tool.name: tool.parameters for tool in request.tools})
        self.max_calls = None if tools.may_call_many(request, tokenizer) else 1
        self.ends_at_call = self.max_calls == 1 and not tools.must_call(request)
        self.enforced = tools.strict_names(request)
        self.is_streamed = request.streaming


class TextRules:
    """A request's text settings, computed once for all of its sequences."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request, self.tokenizer = request, tokenizer
        self.skipped_ids = skipped_ids(request, tokenizer)
        self.text_before = _text_before(request, tokenizer)
        self.stops = request.stop[:]
        self.start = region_start(request, tokenizer) if has_regions(request, tokenizer) else None
        markers = tokenizer.reply_markers
        self.marker_ids = {tokenizer.added_token_id(text) for text in markers.texts}
        self.markers = markers if markers.texts and _tags_to_read(request, tokenizer) else None
        """If set, only their tokens count as tags, and not the same text in other tokens."""
        if self.markers and self.start is None:
            self.stops = list({each for stop in self.stops for each in markers.spellings(stop)})
        long_words = [word.token_ids for word in request.stop_words if len(word.token_ids) > 1]
        is_cut = long_words and not request.output_config.include_stop_str_in_output
        self.long_words = StopWords(long_words) if is_cut else None
        self.calls = CallRules(request, tokenizer) if tools.may_call(request) else None

    @property
    def splits_regions(self) -> bool:
        return is_asked_for(self.request) and self.tokenizer.separates_reasoning

    def region_parser(self) -> RegionParser | None:
        if self.start is None:
            return None
        calls = self.calls
        options = (calls.schemas, calls.enforced, calls.ends_at_call) if calls else ({}, (), False)
        return RegionParser(
            self.tokenizer.call_format, *options, self.start, not self.splits_regions
        )


class SequenceText:
    """Works token by token, so the outcome does not depend on how results were batched."""

    def __init__(self, rules: TextRules, name: str) -> None:
        request, tokenizer = rules.request, rules.tokenizer
        self.has_ended = False
        self.num_reasoning_tokens = 0
        self._decode = tokenizer.decode
        self._skipped_ids = rules.skipped_ids
        self._keeps_stop = request.output_config.include_stop_str_in_output
        self._min_tokens = request.sampling_config.min_tokens
        self._detokenizer = Detokenizer(tokenizer.decode, rules.text_before)
        self._stops = StopStrings(rules.stops, self._keeps_stop)
        self._long_words = rules.long_words
        self._held_ids: list[int] = []  # they may be the start of a stop word
        verbatim = tokenizer.verbatim_reasoning_for(request)
        self._regions = regions = rules.region_parser()
        self._reasoning = regions or verbatim or tokenizer.reasoning_for(request)
        self._keeps_reasoning_in_text = not rules.splits_regions if regions else bool(verbatim)
        self._calls = rules.calls and SequenceCalls(rules.calls, name, regions)
        self._breaker = rules.markers and MarkerBreaker(rules.markers)
        self._marker_ids = rules.marker_ids
        self._num_tokens = 0
        self._cum_log_prob = 0.0

    def resume(self, earlier: SequenceSoFar) -> None:
        """Replay the tokens that the client already has. Text held back then is held back again."""
        self.complete(Result(output_token_ids=earlier.output_token_ids))
        self._cum_log_prob = earlier.cum_log_prob

    def complete(self, result: Result) -> None:
        """Fill in the result's text. If a stop ends the sequence early, cut its tokens there."""
        token_ids, reason = result.output_token_ids[:], result.finish_reason
        num_cut = 0
        if not self._keeps_stop and reason in (END_ID, STOP_WORDS):
            num_cut = len(result.stop_reason.tokens.token_ids) or 1
        text = ""
        if self.has_ended:  # among the tokens that it was resumed from
            delete_tokens(result, slice(None))
            token_ids = []
        for count, token_id in enumerate(token_ids, start=1):
            self._num_tokens += 1
            if num_cut and count == len(token_ids):
                self._held_ids = [*self._held_ids, token_id][:-num_cut]
                continue
            text += self._add_token(token_id)
            if self._is_stopped():
                delete_tokens(result, slice(count, None))
                break
        if not self.has_ended and (reason != NOT_FINISHED or self._is_stopped()):
            text += self._flush(reason)
        if self._reasoning is not None:
            result.reasoning = self._reasoning.take()
        if self._calls is not None:
            self._calls.add_to(result)
        if self._breaker is not None:
            text = without_breaks(text)
            if reasoning := result.reasoning:
                result.reasoning = without_breaks(reasoning)
        if self._keeps_reasoning_in_text:
            text, result.reasoning = result.reasoning + text, ""
        if self._is_stopped():
            result.is_sequence_final, result.finish_reason = True, STOP_WORDS
            result.ClearField("stop_reason")
            if self._stops.match is not None:
                result.stop_reason.text = without_breaks(self._stops.match)
        self.has_ended = result.is_sequence_final
        result.text = text
        if result.HasField("cum_log_prob"):
            for log_prob in result.log_probs:
                self._cum_log_prob += log_prob
            result.cum_log_prob = self._cum_log_prob

    def _is_stopped(self) -> bool:
        return self._stops.match is not None or (self._calls is not None and self._calls.is_full)

    def _add_token(self, token_id: int) -> str:
        if self._long_words is None:
            return self._detokenize(token_id)
        held = [*self._held_ids, token_id]
        num_settled = self._long_words.num_settled(held)
        self._held_ids = held[num_settled:]
        return "".join(map(self._detokenize, held[:num_settled]))

    def _detokenize(self, token_id: int) -> str:
        if self._stops.match is not None:
            return ""
        if token_id not in self._skipped_ids:
            text = self._detokenizer.add(token_id)
            if self._breaker is not None:
                text = self._breaker.add(text, token_id in self._marker_ids)
            return self._split_reasoning(text)
        if self._reasoning is not None and self._reasoning.is_open:
            return ""
        may_stop = self._num_tokens > self._min_tokens
        return self._find_calls(self._stops.add_hidden(self._decode([token_id]), may_stop))

    def _split_reasoning(self, text: str) -> str:
        """Returns the text that is neither reasoning nor a call. Stops skip the reasoning."""
        if (reasoning := self._reasoning) is not None:
            was_open, text = reasoning.is_open, reasoning.add(text)
            if was_open or reasoning.is_open:
                self.num_reasoning_tokens = self._num_tokens
                if self._calls is not None and not reasoning.is_open:
                    self._calls.close_reasoning()
        return self._find_stops_and_calls(text)

    def _find_stops_and_calls(self, text: str) -> str:
        if self._stops.match is not None:
            return ""
        return self._find_calls(self._stops.add(text, self._num_tokens > self._min_tokens))

    def _find_calls(self, text: str) -> str:
        return text if self._calls is None or self._regions else self._calls.add(text)

    def _flush(self, reason: FinishReason) -> str:
        text, has_finished = "", reason in (END_ID, STOP_WORDS)
        if not self._is_stopped():
            text = "".join(map(self._detokenize, self._held_ids))
            text += self._split_reasoning(self._detokenizer.flush())
            if self._regions is not None:
                text += self._find_stops_and_calls(self._regions.flush(not has_finished))
            elif self._reasoning is not None:
                text += self._find_stops_and_calls(self._reasoning.flush())
            text += self._find_calls(self._stops.flush())
        if self._regions is not None:  # it reads before the stops, which may hold earlier content
            self._regions.flush(is_cut=True)
            text += self._stops.flush()
        elif self._calls is not None:
            text += self._calls.flush(has_finished, self._stops.match)
        return text


class SequenceCalls:
    """One sequence's tool calls. Those at the end of reasoning that is never closed count too."""

    def __init__(self, rules: CallRules, name: str, regions: RegionParser | None) -> None:
        """A parser of `regions` finds the calls by itself, and none in the reasoning."""
        self._rules = rules
        form, schemas = rules.form, rules.schemas
        self._parser = regions or CallParser(
            form, schemas, rules.enforced, ends_at_call=rules.ends_at_call
        )
        self._reasoning_parser = None if regions else CallParser(form, schemas, in_reasoning=True)
        self._name = name
        self._num_sent = 0
        self._is_reasoning_closed = False
        self._is_cut: bool | None = None  # until the end

    @property
    def is_full(self) -> bool:
        """Whether the reply ends here, because it may have only one call."""
        return self._rules.ends_at_call and bool(self._parser.calls)

    def add(self, text: str) -> str:
        """Returns the text that is now known not to be a call."""
        return self._parser.add(text)

    def close_reasoning(self) -> None:
        self._is_reasoning_closed = True

    def flush(self, has_finished: bool, stop: str | None) -> str:
        """`has_finished` if the model ended the reply with a token, and no limit cut it off."""
        closing = self._rules.form.closing
        self._is_cut = not (has_finished if stop is None else closing and closing in stop)
        return self._parser.flush(self._is_cut)

    def add_to(self, result: Result) -> None:
        """Add the new calls to a result, and hold back reasoning that may yet be a call."""
        parser, in_reasoning = self._parser, self._reasoning_parser
        max_calls, is_streamed = self._rules.max_calls, self._rules.is_streamed
        if in_reasoning is not None:
            result.reasoning = in_reasoning.add(result.reasoning)
        if in_reasoning is not None and (self._is_reasoning_closed or self._is_cut is not None):
            is_cut = self._is_reasoning_closed or bool(self._is_cut)
            result.reasoning += in_reasoning.flush(is_cut)
            parser = in_reasoning if in_reasoning.calls else parser
        for name, arguments in parser.calls[self._num_sent : max_calls]:
            index, self._num_sent = self._num_sent, self._num_sent + 1
            call = result.tool_calls.add(name=name, arguments=arguments, index=index)
            call.id = self._id_of(index)
            if is_streamed and parser is in_reasoning:
                result.tool_call_deltas.append(as_delta(call))
        for delta in self._parser.take_deltas() if is_streamed else ():
            if max_calls is None or delta.index < max_calls:
                delta.id = delta.name and self._id_of(delta.index)
                result.tool_call_deltas.append(delta)

    def _id_of(self, index: int) -> str:
        return f"call_{self._name}_{index}"
