"""What a search is given, which settings it supports, and the simulated results it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from ..core.config.settings import Role, Settings
from ..core.utils.errors import SetupError
from ..loadtest.load.limits import Slo
from ..loadtest.load.workload import Workload
from .costs.model import Costs
from .fleet import Fleet

_NOT_SIMULATED = "is in the config, but its effect is not simulated."


@dataclass(frozen=True)
class Problem:
    workload: Workload
    """It must fit the model's context. Its pattern of arrivals is stretched to each rate."""
    limits: Slo
    num_devices: int
    costs: Costs
    settings: Settings
    rate: float | None = None
    """If set, the search is for the fewest devices that serve it, whatever `num_devices` is."""


class Usage(NamedTuple):
    """One fleet's utilization in one run, averaged over workers and time. Shares are 0 to 1."""

    prefill_share: float
    """The share of the time spent in steps that had part of a prompt."""
    batch_share: float
    kv_share: float
    num_preemptions: int
    batch_setting: str
    """The setting that limits its batches."""


class Miss(NamedTuple):
    """How one run's requests fared against a limit that some of them missed."""

    limit_ms: float
    share_missed: float
    p90_ms: float
    max_ms: float
    hand_off_share: float
    """Of those that missed it, the share that would have met it but for the hand-off gap."""


@dataclass(frozen=True)
class Point:
    """One run. Its rate is in requests a second, for the whole deployment."""

    rate: float
    share_met: float
    is_good: bool
    misses: dict[str, Miss]
    """By the limit's name in `Slo`."""
    unserved_share: float
    """The share of the load that is added to a backlog for good, and makes first tokens late."""
    p90_ttft_ms: float
    p90_itl_ms: float
    """The 90th percentile, over requests, of each one's own 99th percentile of gaps."""
    p90_tpot_ms: float
    cached_share: float
    """The share of the prompts' tokens that no worker had to compute."""
    span_s: float
    """The time from the first arrival to the last."""
    has_settled: bool
    """Whether it was long enough to show that the rate lasts."""
    num_requests: int
    """More than the workload has, if that took more."""
    usage: dict[Role, Usage]


@dataclass(frozen=True)
class Candidate:
    fleets: tuple[Fleet, ...]
    """Context and generation, or mixed."""
    goodput: float
    """0 if no rate met the limits."""
    breaking_point: Point | None
    """The run at the lowest rate that missed the limits, if any did."""
    is_scaled: bool
    """Whether its goodput was scaled up from a few workers of each fleet."""
    shortfall: Point | None = None
    """For a loser, a run that shows why: at the load to beat, or a low one if it serves none."""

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
    """The best comes first. A mixed fleet wins a tie, since it is simpler to run."""
    splits: tuple[Candidate, ...]
    """The best split's layouts in other proportions, by rising number of context servers."""
    load_changes: dict[float, Point]
    """The winner, under these multiples of its goodput or the given rate, if it serves that."""

    @property
    def winner(self) -> Candidate:
        return self.candidates[0]

    @property
    def is_solved(self) -> bool:
        """Whether the winner meets the limits, and at the given rate if there is one."""
        return bool(self.load_changes)

    def best(self, is_split: bool) -> Candidate | None:
        return next((each for each in self.candidates if each.is_split == is_split), None)


def check_scope(settings: Settings) -> list[str]:
    """Refuses settings that would make a plan wrong. Returns a note on each that is ignored."""
    workers, router = settings.workers.values(), settings.router
    refused = {
        "auto_balance_config": router.auto_balance_config.enable,
        "enable_attention_dp": any(worker.enable_attention_dp for worker in workers),
        "enable_chunked_prefill: false": not all(w.enable_chunked_prefill for w in workers),
        "encoder_servers": settings.fleets["encoder"].num_instances,
        "max_attention_window": any(w.kv_cache_config.max_attention_window for w in workers),
        "moe_expert_parallel_size": any(w.moe_expert_parallel_size for w in workers),
        "pinned_cores": any(worker.pinned_cores for worker in workers),
        "pp_partition": any(worker.pp_partition for worker in workers),
        "speculative_config": any(w.speculative_config.decoding_type for w in workers),
    }
    if name := next((name for name, is_set in refused.items() if is_set), None):
        raise SetupError(f"`plan` cannot be used with {name}. Add it to the config afterwards.")
    if len({(w.model, w.dtype, w.quantization, w.kv_cache_config.dtype) for w in workers}) > 1:
        raise SetupError("Give the model, its dtypes and its quantization for all fleets at once.")
    unseen = {
        "host_cache_size": any(worker.kv_cache_config.host_cache_size for worker in workers),
        "lora_dir": any(worker.lora_config.lora_dir for worker in workers),
        "disk_cache_dir": any(worker.kv_cache_config.disk_cache_dir for worker in workers),
    }
    return [f"{name} {_NOT_SIMULATED}" for name, is_set in unseen.items() if is_set]
