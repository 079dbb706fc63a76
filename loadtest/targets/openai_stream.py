"""Reading a completion's server-sent events into its record. This is the client's hot path."""

from typing import Any

from pydantic_core import from_json

from ..load.records import RequestFailed, RequestRecord
from .target import cut_short

_BAD_ENDINGS = ("abort", "error", "cancelled", "timeout")
_MAX_MESSAGE_LENGTH = 300


class StreamReader:
    """A chunk counts as its `token_ids`, or else as one token if it has text."""

    def __init__(self, record: RequestRecord) -> None:
        self._record = record
        self._unfinished = b""
        self._finish_reason: str | None = None
        self._finished_s = 0.0
        self._usage: dict[str, Any] = {}

    def feed(self, data: bytes, now_s: float) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                try:
                    self._read_chunk(from_json(line[5:]), now_s)
                except (ValueError, TypeError, AttributeError, LookupError):
                    if line[5:].strip() not in (b"[DONE]", b""):
                        text = line[:_MAX_MESSAGE_LENGTH].decode(errors="replace")
                        raise RequestFailed("failed", f"Not a completion's chunk: {text}") from None

    def finish(self, now_s: float) -> None:
        self.feed(b"\n", now_s)
        record, times_s = self._record, self._record.token_times_s
        if self._finish_reason is None:
            raise cut_short(record)
        if self._finish_reason in _BAD_ENDINGS:
            raise RequestFailed("cut_short", f"The finish reason is {self._finish_reason!r}.")
        # Only the end-of-sequence token may have come, which some servers neither show nor count.
        record.num_output_tokens = _count(self._usage, "completion_tokens") or len(times_s) or 1
        times_s += [self._finished_s] * (record.num_output_tokens - len(times_s))
        record.num_prompt_tokens = _count(self._usage, "prompt_tokens") or record.num_prompt_tokens
        record.cached_tokens = _count(self._usage.get("prompt_tokens_details"), "cached_tokens")

    def _read_chunk(self, chunk: dict[str, Any], now_s: float) -> None:
        if choices := chunk.get("choices"):
            choice = choices[0]
            if token_ids := choice.get("token_ids"):
                self._record.token_times_s += [now_s] * len(token_ids)
            elif choice.get("text") or _has_text(choice.get("delta")):
                self._record.token_times_s.append(now_s)
            if reason := choice.get("finish_reason"):
                self._finish_reason, self._finished_s = reason, now_s
        elif chunk.get("error") or chunk.get("object") == "error":
            raise RequestFailed("failed", _describe(chunk))
        if usage := chunk.get("usage"):
            self._usage = dict(usage)
        if metrics := chunk.get("perf_metrics"):
            self._record.perf_metrics = dict(metrics)


def error_message(body: bytes) -> str:
    """Extracts a one-line message from an error's body, in OpenAI's shape or any other."""
    try:
        return _describe(from_json(body))
    except ValueError:
        return _describe(body.decode(errors="replace"))


def _describe(error: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(error, dict) and error.get(key):
            error = error[key]
    return " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]


def _has_text(delta: dict[str, Any] | None) -> bool:
    keys = ("content", "reasoning_content", "reasoning", "tool_calls")
    return delta is not None and any(map(delta.get, keys))


def _count(usage: Any, key: str) -> int | None:
    count = usage.get(key) if isinstance(usage, dict) else None
    return count if isinstance(count, int) else None
