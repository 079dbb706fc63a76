"""Putting a simulated deployment together: the real router's code before simulated workers."""

import math
from collections.abc import Sequence

from ...core.config.loading import load_settings
from ...core.config.settings import ROLES, Settings
from ...engine.kv_cache.blocks.pool import BlockPool
from ...engine.kv_cache.group_managers import GroupManager
from ...engine.kv_cache.manager import KvCacheManager
from ...engine.kv_cache.offload.tiers import Tiers
from ...engine.scheduler.scheduler import Scheduler
from ...loadtest.load.workload import Workload
from ...router.dispatch.dispatcher import Dispatcher
from ...router.registry.worker_registry import WorkerRegistry
from ..fleet import Fleet
from .clock import VirtualLoop
from .coasting import CoastingScheduler, can_coast
from .link import Flight, Link
from .traffic import enlarge_blocks, shares_prefixes
from .worker import SimulatedWorker

_ROUTER_KEYS = {"conditional_disagg_config", "auto_balance_config", "schedule_style"}


class Deployment:
    """With `is_exact` it takes no shortcut, and is several times slower."""

    def __init__(
        self, fleets: Sequence[Fleet], workload: Workload, settings: Settings, is_exact: bool
    ) -> None:
        self.loop = VirtualLoop()
        self.flights: dict[int, Flight] = {}
        self.needs_content = is_exact or shares_prefixes(workload)
        """If no two prompts start alike, nothing is hashed, and nothing is kept for reuse."""
        settings = _router_settings(fleets, settings)
        self.registry = WorkerRegistry(settings, None)
        self.dispatcher = Dispatcher(self.registry, settings)
        self.links: list[Link] = []
        for fleet in fleets:
            size, growth = fleet.settings.kv_cache_config.tokens_per_block, 1.0
            if not is_exact:
                size, growth = enlarge_blocks(workload, size, fleet.kv_tokens)
            limited = fleet.settings.model_copy(update={"max_batch_size": fleet.batch_size})
            for remote in (w for w in self.registry.workers if w.role == fleet.role):
                cache = self._make_cache(fleet, size, math.ceil(fleet.kv_tokens * growth / size))
                if is_exact or not can_coast(fleet.settings):
                    scheduler = Scheduler(limited, cache)
                else:
                    scheduler = CoastingScheduler(limited, cache, fleet.costs.keys)
                worker = SimulatedWorker(fleet, scheduler, self.loop)
                self.links.append(Link(remote, worker, self.flights))

    def _make_cache(self, fleet: Fleet, block_size: int, num_blocks: int) -> KvCacheManager:
        settings = fleet.settings
        if not self.needs_content:
            config = settings.kv_cache_config.model_copy(update={"enable_block_reuse": False})
            settings = settings.model_copy(update={"kv_cache_config": config})
        return KvCacheManager(
            [GroupManager(BlockPool(num_blocks), block_size)], Tiers(), b"simulated", settings
        )


def _router_settings(fleets: Sequence[Fleet], given: Settings) -> Settings:
    """Only what decides a request's path. Nothing is ever dialled."""
    flags = given.router.model_dump(include=_ROUTER_KEYS) | {"max_queued_requests": 1 << 30}
    for role in ROLES:
        flags[f"{role}_servers.router.type"] = given.fleets[role].router.type
    for host, fleet in enumerate(fleets, start=1):
        urls = [f"127.0.0.{host}:{index + 1}" for index in range(fleet.num_workers)]
        flags[f"{fleet.role}_servers.urls"] = urls
    return load_settings(flags=flags)
