"""What a search finds, as plain data. Every figure in it is simulated."""

from dataclasses import dataclass
from typing import NamedTuple

from ..core.config.settings import Role
from .fleet import Fleet


class Usage(NamedTuple):
    """Of one fleet in one run, on average over its workers and over time. Shares are 0 to 1."""

    prefill_share: float
    """Of the time, in steps that had part of a prompt."""
    batch_share: float
    kv_share: float
    num_preemptions: int


@dataclass(frozen=True)
class Point:
    """One run. Its rate is in requests a second, for the whole deployment."""

    rate: float
    share_met: float
    is_good: bool
    num_late_starts: int
    num_long_gaps: int
    p90_ttft_ms: float
    p90_itl_ms: float
    """Over the requests, of each one's own 99th percentile of gaps."""
    cached_share: float
    """Of the prompts' tokens, those that no worker had to compute."""
    span_s: float
    """From the first arrival to the last."""
    usage: dict[Role, Usage]


@dataclass(frozen=True)
class Candidate:
    fleets: tuple[Fleet, ...]
    """Context and generation, or mixed."""
    goodput: float
    """0 if no rate met the limits."""
    breaking_point: Point | None
    """At the lowest rate that was not served well. None if there was none."""
    is_scaled: bool
    """Whether it was worked out from a few workers of each fleet."""

    @property
    def name(self) -> str:
        """As `bench --fleets` spells it: `1P1D`, `2P+3D:tp4`."""
        names = [fleet.name for fleet in self.fleets]
        return ("+" if any(":" in name for name in names) else "").join(names)

    @property
    def is_split(self) -> bool:
        return self.fleets[0].role != "mixed"

    @property
    def num_devices(self) -> int:
        return sum(fleet.num_devices for fleet in self.fleets)


@dataclass(frozen=True)
class SearchResult:
    candidates: tuple[Candidate, ...]
    """The best first. Of equals, a mixed fleet is, since it is the simpler to run."""
    splits: tuple[Candidate, ...]
    """The best split's layouts in other proportions, by rising number of context servers."""
    load_changes: dict[float, Point]
    """The winner, under these multiples of its goodput. Empty if nothing meets the limits."""

    @property
    def winner(self) -> Candidate:
        return self.candidates[0]

    def best(self, is_split: bool) -> Candidate | None:
        return next((each for each in self.candidates if each.is_split == is_split), None)
