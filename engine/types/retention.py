"""Which of a request's blocks are worth how much."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Priority(NamedTuple):
    """The lowest is evicted first. It becomes the default once a block is unused for this long."""

    value: int = 35
    duration_s: float = math.inf


DEFAULT_PRIORITY = Priority()


class RetentionRange(NamedTuple):
    start: int
    end: float
    priority: Priority


class Retention:
    """A block is useless without those before it, so priorities never rise along a sequence.

    A span lifts all that comes before it. Tokens in no span sink with a low one before them.
    """

    def __init__(self, spans: Iterable[RetentionRange] = ()) -> None:
        steps, position, unnamed = list[tuple[int, Priority]](), 0, DEFAULT_PRIORITY
        for span in sorted(spans):
            if span.start > position:
                steps.append((int(position), unnamed))
            steps.append((span.start, span.priority))
            position = span.end
            if span.priority.value < unnamed.value:
                unnamed = span.priority
        if position < math.inf:
            steps.append((int(position), unnamed))
        self._steps: list[tuple[int, Priority]] = []  # the last first
        for start, priority in reversed(steps):
            self._steps.append((start, max([priority, *(p for _, p in self._steps[-1:])])))

    def at(self, position: int) -> Priority:
        return next(priority for start, priority in self._steps if start <= position)


NO_RETENTION = Retention()
