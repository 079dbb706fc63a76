"""Tokens into text, one at a time, never cutting a character in two."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_MAX_PENDING_TOKENS = 32  # a run of invalid UTF-8 would otherwise be decoded again at every token
_MAX_BYTES_PER_CHARACTER = 4


class Detokenizer:
    """Decodes new tokens behind a few that came before, since spacing can depend on those.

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
        """What was held back for want of its last bytes."""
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
