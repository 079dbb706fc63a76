"""Incremental detokenization, and finding stop strings in the text as it arrives."""

from collections.abc import Callable, Iterable, Sequence

from ...core.utils.stop_words import first_partial_match

_INCOMPLETE = "\ufffd"
_MAX_PENDING_TOKENS = 32  # a run of invalid UTF-8 would otherwise be decoded again at every token
_MAX_BYTES_PER_CHARACTER = 4


class Detokenizer:
    """Decodes new tokens after a few earlier ones, since spacing can depend on those.

    tokenizers' `DecodeStream` does the same, but can neither flush nor bound what it holds back.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        self._num_sent = 0  # characters of the text of context + pending
        for length in range(1, _MAX_BYTES_PER_CHARACTER + 1):
            if _INCOMPLETE not in decode(tail := list(prompt[-length:])):
                self._follow(tail)
                break

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._text()
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MAX_PENDING_TOKENS:
            new = text.rstrip(_INCOMPLETE)[self._num_sent :]
            self._num_sent += len(new)
            return new
        new = text[self._num_sent :]
        if not text.endswith(_INCOMPLETE):
            self._follow(self._pending)
            return new
        # Held back for too long. Send all but the last character, and keep only its tokens.
        kept = self._pending[-_MAX_BYTES_PER_CHARACTER:]
        self._follow([])
        self._pending = kept
        self._num_sent = len(self._decode(self._pending)) - 1
        return new[:-1]

    def flush(self) -> str:
        """The text that was held back because its last bytes never came."""
        return self._text()[self._num_sent :] if self._pending else ""

    def _text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text
        # With byte fallback, one bad byte spoils the whole run of bytes that it is in.
        return self._context_text + self._decode(self._pending)

    def _follow(self, context: list[int]) -> None:
        self._context, self._pending = context, []
        self._context_text = self._decode(context)
        self._num_sent = len(self._context_text)


class StopStrings:
    """Releases text once it cannot be part of a stop string."""

    def __init__(self, stops: Iterable[str], keeps_match: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._keeps_match = keeps_match
        self._held = ""
        self._hidden: list[tuple[int, int]] = []  # spans of that text
        self.match: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        if not (stops := self._stops):
            return text
        num_held, text, self._held = len(self._held), self._held + text, ""
        for end in range(num_held + 1, len(text) + 1) if may_stop else ():
            if text.endswith(stops, 0, end):  # the first to be completed
                self.match = match = max((s for s in stops if text.endswith(s, 0, end)), key=len)
                return self._release(text, end - len(match)) + match * self._keeps_match
        safe = first_partial_match(stops, text)
        self._held = text[safe:]
        return self._release(text, safe)

    def add_hidden(self, text: str, may_stop: bool = True) -> str:
        """Add a skipped special token's text, which shows only inside a matched stop string."""
        if not any(text in stop for stop in self._stops):
            return ""
        self._hidden.append((len(self._held), len(self._held) + len(text)))
        return self.add(text, may_stop)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._release(held, len(held))

    def _release(self, text: str, length: int) -> str:
        text = text[:length]
        if self._hidden:
            for start, end in reversed(self._hidden):
                text = text[:start] + text[end:]
            self._hidden = [(max(0, a - length), b - length) for a, b in self._hidden if b > length]
        return text


def start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
