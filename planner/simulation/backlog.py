"""Whether a rate lasts, by how the backlog of requests changes from lap to lap.

A short burst can meet the limits at any rate, since it is over before batches and queues fill. So
a workload is sent in laps. They are alike, and a fleet that has settled has the same backlog at
the same place in each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...loadtest.load.records import RequestRecord

LAPS_TO_SEE_GROWTH = 3

# The shares of the requests sent that may join the backlog, and the queue for a first token.
_BATCH_TOLERANCE, _QUEUE_TOLERANCE = 0.03, 0.02
_LEAST_WINDOW = 300  # requests. Over fewer, chance can hide a queue's growth.
_LEAST_SPAN = 5  # in latencies, since the first and last requests have a lighter load than the rest
_STEADY = 0.75  # the least ratio of the growth in two spells


@dataclass(frozen=True)
class Backlog:
    """As the next request is due, after at least one lap."""

    records: Sequence[RequestRecord]
    now_s: float
    lap_size: int
    lap_s: float

    def has_settled(self) -> bool:
        """Whether the fleet has kept up for the last lap, or the last half of many."""
        num_laps = max(1, len(self.records) // self.lap_size // 2)
        window = num_laps * self.lap_size
        before, now = (self._count(_has_ended, laps_ago) for laps_ago in (num_laps, 0))
        # By Little's law, the backlog is the number of requests that come in one latency.
        if len(self.records) < _LEAST_SPAN * now or now - before > _BATCH_TOLERANCE * window:
            return False
        before, now = (self._count(_has_begun, laps_ago) for laps_ago in (num_laps, 0))
        is_level = window >= _LEAST_WINDOW and now - before <= _QUEUE_TOLERANCE * window
        return is_level or now <= _QUEUE_TOLERANCE * len(self.records)

    def unserved_share(self) -> float:
        """The share of the load that joins a steadily growing queue, or 0 if there is none yet.

        Growing batches do not count, since a fleet gets faster with them and may still settle.
        """
        num_laps = len(self.records) // self.lap_size // LAPS_TO_SEE_GROWTH
        if not num_laps:
            return 0.0
        first, middle, last = (self._count(_has_begun, n * num_laps) for n in (2, 1, 0))
        share = (last - middle) / (num_laps * self.lap_size)
        is_steady = _STEADY * (middle - first) < last - middle < (middle - first) / _STEADY
        return share if is_steady and share > _QUEUE_TOLERANCE else 0.0

    def _count(self, is_done: Callable[[RequestRecord, float], bool], laps_ago: int) -> int:
        time_s, end = (
            self.now_s - laps_ago * self.lap_s,
            len(self.records) - laps_ago * self.lap_size,
        )
        return sum(not is_done(record, time_s) for record in self.records[:end])


def _has_begun(record: RequestRecord, time_s: float) -> bool:
    return bool(record.token_times_s) and record.token_times_s[0] <= time_s


def _has_ended(record: RequestRecord, time_s: float) -> bool:
    return record.is_completed and record.ended_s <= time_s
