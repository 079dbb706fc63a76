"""Joining, splitting and buffering `Result` messages."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.chat_pb2 import ToolCall, ToolCallDelta
from splitserve.v1.inference_pb2 import Result, Usage

from ..utils.messages import fields_of
from .requests import num_returned

MAX_RESULT_BYTES = 2 << 20  # gRPC clients take 4 MiB unless told otherwise

TOKEN_FIELDS = (
    "output_token_ids",
    "log_probs",
    "log_prob_details",
    "generation_logits",
    "generation_hidden_states",
)
"""Each is empty, or has one entry for each new token."""
PROMPT_FIELDS = (
    "prompt_token_ids",
    "prompt_log_probs",
    "prompt_log_prob_details",
    "context_logits",
    "context_hidden_states",
    "pooled_hidden_state",
    "encoder_output",
)
"""The prompt outputs, which come in a request's first result."""
SUMMARY_FIELDS = ("is_final", "usage", "cached_tokens", "perf_metrics", "context_phase_params")
"""The fields about the whole request, which come in its last result."""

_FINISH_NAMES = {
    pb.NOT_FINISHED: "not_finished",
    pb.END_ID: "stop",
    pb.STOP_WORDS: "stop",
    pb.LENGTH: "length",
    pb.TIMED_OUT: "timeout",
    pb.CANCELLED: "cancelled",
}
_MAX_PARSED = 16  # results of one sequence


def end_sequences(so_far: Sequence[pb.SequenceSoFar], reason: pb.FinishReason) -> list[Result]:
    """Final results for the sequences that have not ended, when no engine will send them."""
    lengths = {i: len(each.output_token_ids) for i, each in enumerate(so_far) if not each.has_ended}
    results = [
        Result(sequence_index=i, output_offset=n, is_sequence_final=True, finish_reason=reason)
        for i, n in lengths.items()
    ]
    results[-1].is_final = True
    return results


def never_started(request: pb.Request, reason: pb.FinishReason) -> list[Result]:
    """The final results of a request that never reached an engine."""
    results = end_sequences(request.resume or [pb.SequenceSoFar()] * num_returned(request), reason)
    num_output_tokens = sum(len(sequence.output_token_ids) for sequence in request.resume)
    results[-1].usage.CopyFrom(count_usage(len(request.input_token_ids), num_output_tokens))
    return results


def is_prompt_part(result: Result) -> bool:
    """Whether it has only prompt outputs, and so belongs with the next result."""
    return not (result.output_token_ids or result.is_sequence_final)


def is_unstarted(first: Result) -> bool:
    """Whether a request with this first result ended before its prefill was done."""
    return not first.output_token_ids and first.finish_reason in (pb.TIMED_OUT, pb.CANCELLED)


def count_usage(num_prompt_tokens: int, num_output_tokens: int) -> Usage:
    return Usage(
        prompt_tokens=num_prompt_tokens,
        completion_tokens=num_output_tokens,
        total_tokens=num_prompt_tokens + num_output_tokens,
    )


def finish_name(reason: pb.FinishReason) -> str:
    return _FINISH_NAMES[reason]


def stop_reason_of(result: Result) -> str | int | list[int] | None:
    """The stop string, token or run of tokens that matched."""
    word = result.stop_reason.tokens.token_ids[:]
    return result.stop_reason.text or (word[0] if len(word) == 1 else word or None)


def as_delta(call: ToolCall) -> ToolCallDelta:
    """A complete tool call as a single delta."""
    return ToolCallDelta(**fields_of(call), is_complete=True)


def take_fields(result: Result, names: Sequence[str]) -> Result:
    """Move these fields into a result of their own."""
    taken = Result(**fields_of(result, names))
    for name in names:
        result.ClearField(name)
    return taken


def delete_tokens(result: Result, which: slice) -> None:
    for name in TOKEN_FIELDS:
        del getattr(result, name)[which]


def join_results(results: Sequence[Result]) -> Result:
    """Consecutive results of one sequence, as one."""
    if len(results) == 1:
        return results[0]
    joined = Result()
    for result in results:
        joined.MergeFrom(result)
    joined.output_offset = results[0].output_offset
    joined.text = "".join(result.text for result in results)
    joined.reasoning = "".join(result.reasoning for result in results)
    joined.num_draft_tokens = sum(result.num_draft_tokens for result in results)
    joined.num_accepted_draft_tokens = sum(result.num_accepted_draft_tokens for result in results)
    if joined.is_final:  # merging would keep an earlier count over a final 0
        joined.cached_tokens = results[-1].cached_tokens
    return joined


def join_sequences(results: Sequence[Result]) -> list[Result]:
    """All of a request's results, as one for each sequence, in order."""
    by_index: dict[int, list[Result]] = {}
    for result in results:
        by_index.setdefault(result.sequence_index, []).append(result)
    if len(by_index) == 1:
        return [join_results(results)]
    summary = take_fields(results[-1], SUMMARY_FIELDS)
    sequences = [join_results(by_index[index]) for index in sorted(by_index)]
    sequences[-1].MergeFrom(summary)
    return sequences


def split_result(result: Result) -> Iterator[Result]:
    """Split it into parts of about `MAX_RESULT_BYTES` at most. The last is `result` itself."""
    if result.ByteSize() > MAX_RESULT_BYTES:
        for name in PROMPT_FIELDS:
            yield from _split_off(result, [name], num_kept=0)
        yield from _split_off(result, TOKEN_FIELDS, num_kept=1)
    yield result


def _split_off(result: Result, names: Sequence[str], num_kept: int) -> Iterator[Result]:
    fields = {name: getattr(result, name) for name in names}
    count = len(fields[names[0]]) - num_kept
    if count <= 0:
        return
    entry_bytes = Result(**{name: field[-1:] for name, field in fields.items()}).ByteSize()
    step = 1 if "encoder_output" in names else max(1, MAX_RESULT_BYTES // entry_bytes)
    for start in range(0, count, step):
        part = Result(**{name: f[start : min(count, start + step)] for name, f in fields.items()})
        part.sequence_index, part.output_offset = result.sequence_index, result.output_offset
        result.output_offset += len(part.output_token_ids)
        yield part
    for field in fields.values():
        del field[:count]


class DraftStats:
    """Adds up the speculative-decoding counts in a request's results."""

    def __init__(self) -> None:
        self._num_checked = 0
        self._num_accepted = Counter[int]()  # by sequence

    def add(self, result: Result) -> None:
        self._num_checked += result.num_draft_tokens
        self._num_accepted[result.sequence_index] += result.num_accepted_draft_tokens

    def count_steps(self, last: Result) -> None:
        """Fill in the decoding iterations in a sequence's last result."""
        if num_tokens := last.output_offset + len(last.output_token_ids):
            last.decoding_iter = max(1, num_tokens - self._num_accepted[last.sequence_index])
            last.avg_decoded_tokens_per_iter = num_tokens / last.decoding_iter

    def fill_metrics(self, metrics: pb.PerfMetrics) -> None:
        metrics.total_draft_tokens = self._num_checked
        metrics.total_accepted_draft_tokens = self._num_accepted.total()


class Accumulator:
    """For `return_all_generated_tokens`: puts a sequence's earlier output before each result."""

    def __init__(self) -> None:
        self._so_far: dict[int, Result] = {}

    def __call__(self, result: Result) -> Result:
        earlier = self._so_far.get(result.sequence_index)
        joined = join_results([earlier, result] if earlier else [result])
        names = (*TOKEN_FIELDS, "tool_calls", "text", "reasoning")
        kept = {name: getattr(joined, name) for name in names}
        self._so_far[result.sequence_index] = Result(**kept)
        return joined


class ResultCollector:
    """Buffers a request's results until it ends. Reading a sequence frees it, so read it once.

    They are stored serialized: parsed, each takes 1 KiB and keeps its whole message alive.
    """

    def __init__(self, has_large_results: bool) -> None:
        self.summary = Result()
        """The `SUMMARY_FIELDS`, which are moved here from the last result."""
        self.size_bytes = 0
        self._max_parsed = 1 if has_large_results else _MAX_PARSED
        self._parsed = defaultdict[int, list[Result]](list)
        self._serialized = defaultdict[int, deque[bytes]](deque)

    @property
    def indices(self) -> list[int]:
        return sorted(self._parsed)

    def add(self, result: Result) -> None:
        (parsed := self._parsed[result.sequence_index]).append(result)
        if result.is_final:
            self.summary.MergeFrom(take_fields(result, SUMMARY_FIELDS))
        if len(parsed) >= self._max_parsed or result.is_sequence_final:
            self._serialize(result.sequence_index)

    def whole(self, index: int) -> Result:
        self._serialize(index)
        return join_results(list(map(Result.FromString, self._serialized.pop(index))))

    def parts(self, index: int, is_last: bool) -> Iterator[Result]:
        """Like `whole`, but in parts that fit a message. All but the last have only lists.

        If the sequence `is_last`, it ends with the summary.
        """
        self._serialize(index)
        waiting, run, size_bytes = self._serialized.pop(index), [], 0
        while waiting:
            if size_bytes and size_bytes + len(waiting[0]) > MAX_RESULT_BYTES:
                rest = join_results(run)
                part = take_fields(rest, (*PROMPT_FIELDS, *TOKEN_FIELDS))
                part.sequence_index, part.output_offset = index, rest.output_offset
                rest.output_offset += len(part.output_token_ids)
                run, size_bytes = [rest], 0
                yield part
            size_bytes += len(waiting[0])
            run.append(Result.FromString(waiting.popleft()))
        yield join_results([*run, self.summary] if is_last else run)

    def _serialize(self, index: int) -> None:
        if parsed := self._parsed[index]:
            data = join_results(parsed).SerializeToString()
            self._serialized[index].append(data)
            self.size_bytes += len(data)
            parsed.clear()
