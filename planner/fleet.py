"""The workers that a simulation runs, and that a search chooses."""

from dataclasses import dataclass
from typing import Self

from ..core.config.settings import Role, WorkerSettings
from .costs.model import WorkerCosts

_LETTERS: dict[Role, str] = {"context": "P", "generation": "D", "mixed": "M"}


@dataclass(frozen=True)
class Fleet:
    """Workers that are all alike. A deployment has at most one fleet of each role."""

    role: Role
    num_workers: int
    costs: WorkerCosts
    settings: WorkerSettings
    """Its layout is that of `costs`, and so is its pool, unless `max_tokens` makes it smaller."""

    @classmethod
    def of(
        cls, role: Role, num_workers: int, costs: WorkerCosts, given: WorkerSettings, chunk: int
    ) -> Self:
        """Makes a fleet with the user's settings, except for the layout and `max_num_tokens`."""
        settings = given.model_copy(update=costs.settings | {"max_num_tokens": chunk})
        return cls(role, num_workers, costs, settings)

    @property
    def num_devices(self) -> int:
        return self.num_workers * self.costs.num_devices

    @property
    def kv_tokens(self) -> int:
        """The size of each worker's KV pool."""
        most = self.settings.kv_cache_config.max_tokens
        return min(most or self.costs.kv_tokens, self.costs.kv_tokens)

    @property
    def batch_size(self) -> int:
        return self.costs.batch_size(self.settings)

    @property
    def may_draft(self) -> bool:
        """Whether its workers draft by default, as single ranks on a CPU do."""
        is_alone_on_cpu = bool(self.costs.num_threads) and self.costs.layout.num_ranks == 1
        is_on = self.settings.speculative_config.max_draft_len > 0
        return is_alone_on_cpu and is_on and self.role != "context"

    @property
    def name(self) -> str:
        """As `bench --fleets` spells it: `2P`, `3D:tp4`."""
        layout = f":{self.costs.name}" if self.costs.num_devices > 1 else ""
        return f"{self.num_workers}{_LETTERS[self.role]}{layout}"
