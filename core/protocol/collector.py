"""A request's results, kept until all have come."""

from collections import defaultdict, deque
from collections.abc import Iterator

from splitserve.v1.inference_pb2 import Result

from .results import (
    MAX_RESULT_BYTES,
    PROMPT_FIELDS,
    SUMMARY_FIELDS,
    TOKEN_FIELDS,
    join_results,
    take_fields,
)

_MOST_PARSED = 16  # results of one sequence


class ResultCollector:
    """It keeps them serialized: parsed, each takes 1 KiB and the whole message that it came in.

    A sequence can be read once, which frees it.
    """

    def __init__(self, has_large_results: bool) -> None:
        self.summary = Result()
        """The last result's `SUMMARY_FIELDS`, which no sequence has any more."""
        self.size_bytes = 0
        self._most_parsed = 1 if has_large_results else _MOST_PARSED
        self._parsed = defaultdict[int, list[Result]](list)
        self._serialized = defaultdict[int, deque[bytes]](deque)

    @property
    def indices(self) -> list[int]:
        return sorted(self._parsed)

    def add(self, result: Result) -> None:
        (parsed := self._parsed[result.sequence_index]).append(result)
        if result.is_final:
            self.summary.MergeFrom(take_fields(result, SUMMARY_FIELDS))
        if len(parsed) >= self._most_parsed or result.is_sequence_final:
            self._serialize(result.sequence_index)

    def whole(self, index: int) -> Result:
        self._serialize(index)
        return join_results(list(map(Result.FromString, self._serialized.pop(index))))

    def parts(self, index: int, is_last: bool) -> Iterator[Result]:
        """The same in a few parts, of which only the last has more than lists.

        The last sequence ends with the summary.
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
