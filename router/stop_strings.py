"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on once it is certain to be no part of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_match: bool) -> None:
        self._stops = list(stops)
        self._keeps_match = keeps_match
        self._held = ""
        self._starts = [0] * len(stops)  # in that text. No match can begin any earlier.
        self.match: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        stops = list(zip(self._stops, self._starts, strict=True))
        found = [(at + len(s), at, s) for s, start in stops if (at := text.find(s, start)) >= 0]
        if found and may_stop:
            end, start, self.match = min(found)  # the first to be completed
            return text[: end if self._keeps_match else start]
        starts = [start_of_partial_match(text, stop, start) for stop, start in stops]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def start_of_partial_match(text: str, stop: str, earliest: int = 0) -> int:
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
