"""Finding stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Iterable


class StopStrings:
    """Passes text on once it is certain to be no part of a stop string."""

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
        safe = self._start_of_partial_match(text)
        self._held = text[safe:]
        return self._release(text, safe)

    def add_hidden(self, text: str, may_stop: bool = True) -> str:
        """A special token's, which is passed on only within a stop string that has all of it."""
        if not any(text in stop for stop in self._stops):
            return ""
        self._hidden.append((len(self._held), len(self._held) + len(text)))
        return self.add(text, may_stop)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._release(held, len(held))

    def _start_of_partial_match(self, text: str) -> int:
        for start in range(len(text)):
            # If any goes on from the rest, the next in order does.
            after = bisect.bisect_right(self._stops, rest := text[start:])
            if after < len(self._stops) and self._stops[after].startswith(rest):
                return start
        return len(text)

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
