"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on once it is certain to be no part of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_match: bool) -> None:
        self._stops = list(stops)
        self._keeps_match = keeps_match
        self._held = ""
        self.match: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            end, start, self.match = min(found)  # the first to be completed
            return text[: end if self._keeps_match else start]
        safe = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
