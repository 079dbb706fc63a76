"""Dividing the batch, the pool and each step among tenants. One tenant alone never comes here."""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import Tenant
from ..kv_cache.manager import KvCacheManager
from ..types.sequence import Sequence

Divide = Callable[[list[int], int], list[int]]
"""One of the policies in chunking.py."""

# A step takes as long as all of its tokens, so a short prompt gains if the rest of it stays empty.
_LEAST_FILL = 0.5


class FairShare:
    """For one step. A tenant's usage is the larger of its parts of the batch and of the pool."""

    def __init__(self, running: list[Sequence], batch_size: int, cache: KvCacheManager) -> None:
        self._batch_size = batch_size
        self._cache = cache
        self._running = _by_tenant(running)
        self._num_blocks = Counter[Tenant]()
        self._newcomers: set[Sequence] = set()
        for sequence in running:
            self._num_blocks[sequence.request.tenant] += cache.num_held(sequence)

    def in_turn(self, waiting: list[Sequence], first: Sequence | None) -> Iterator[Sequence]:
        """After `first`, if it still waits: each time, the next of the tenant that uses least."""
        yield from (sequence for sequence in waiting if sequence is first)
        others = _by_tenant(sequence for sequence in waiting if sequence is not first)
        queues = {tenant: deque(own) for tenant, own in others.items()}
        while queues:
            queue = queues[tenant := min(queues, key=self._usage)]
            while queue and self._usage(tenant) <= min(map(self._usage, queues)):
                yield queue.popleft()
            if not queue:
                del queues[tenant]

    def admit(self, sequence: Sequence) -> None:
        self._newcomers.add(sequence)
        self._add(sequence)

    def victims_for(self, sequence: Sequence, num_blocks: int) -> list[Sequence]:
        """Sequences to preempt for this one, which free a row and so many blocks, or else none.

        A tenant keeps its last sequence. It loses others only to one that would still use less, or
        while it is over its share, to one that has none. So no two take turns to preempt.
        """
        tenant, victims = sequence.request.tenant, list[Sequence]()
        wanted = self._cache.most_blocks(len(sequence.token_ids))
        floor = self._usage(tenant, 1, wanted)
        if not self._running[tenant]:
            others = sum(each.weight for each, own in self._running.items() if own)
            floor = min(floor, 1 / (tenant.weight + others))
        while not victims or num_blocks > 0:
            candidates = [t for t, own in self._running.items() if t != tenant and len(own) > 1]
            heaviest = max(candidates, key=self._usage, default=None)
            if (
                heaviest is None
                or self._usage(heaviest) <= floor
                or not (last := self._last_of(heaviest))
            ):
                for victim in reversed(victims):
                    self._add(victim)
                return []
            num_blocks -= self._cache.num_held(last)
            victims.append(self._drop(last))
        return victims

    def slot_victims_for(self, sequence: Sequence) -> list[Sequence]:
        """All the holders of one LoRA slot, of a tenant that has more of those than its share."""
        holders = defaultdict[int, list[Sequence]](list)
        for each in itertools.chain(*self._running.values()):
            if each.lora_slot is not None:
                holders[each.lora_slot].append(each)
        slots, tenant = Shares(), sequence.request.tenant
        for group in holders.values():
            slots.add(group[0].request.tenant)
        heaviest = slots.heaviest() if slots else tenant
        is_owed = not slots[tenant] or slots.usage(tenant, 1) < slots.usage(heaviest)
        if heaviest == tenant or slots[heaviest] < 2 or not is_owed:
            return []
        groups = [
            group
            for group in holders.values()
            if all(each.request.tenant == heaviest and self._may_preempt(each) for each in group)
        ]
        return [self._drop(each) for each in min(groups, key=len, default=[])]

    def holds_slot(self, tenant: Tenant) -> bool:
        return any(sequence.lora_slot is not None for sequence in self._running[tenant])

    def may_backfill(self, sequence: Sequence) -> bool:
        """Whether it may overtake one that waits for blocks: only if it will not end last."""
        running = itertools.chain(*self._running.values())
        return any(_num_tokens_left(sequence) < _num_tokens_left(each) for each in running)

    def last_in_line(self) -> Sequence:
        """The one to preempt when the pool is full, of the tenant that has most of it."""
        tenants = [tenant for tenant in self._running if self._last_of(tenant)]
        last = self._last_of(max(tenants, key=lambda t: self._num_blocks[t] / t.weight))
        assert last is not None
        return last

    def _usage(self, tenant: Tenant, more_rows: int = 0, more_blocks: int = 0) -> float:
        of_batch = (len(self._running[tenant]) + more_rows) / self._batch_size
        of_pool = (self._num_blocks[tenant] + more_blocks) / self._cache.pools[0].num_blocks
        return max(of_batch, of_pool) / tenant.weight

    def _may_preempt(self, sequence: Sequence) -> bool:
        return not sequence.is_loading and sequence not in self._newcomers

    def _last_of(self, tenant: Tenant) -> Sequence | None:
        return next(filter(self._may_preempt, reversed(self._running[tenant])), None)

    def _add(self, sequence: Sequence) -> None:
        self._running[sequence.request.tenant].append(sequence)
        self._num_blocks[sequence.request.tenant] += self._cache.num_held(sequence)

    def _drop(self, sequence: Sequence) -> Sequence:
        self._running[sequence.request.tenant].remove(sequence)
        self._num_blocks[sequence.request.tenant] -= self._cache.num_held(sequence)
        return sequence


def interleave(sequences: Iterable[Sequence]) -> list[Sequence]:
    """In an order of which any start has each tenant's first ones, in step with their weights."""
    ranked = [
        ((rank + 1) / tenant.weight, sequence)
        for tenant, own in _by_tenant(sequences).items()
        for rank, sequence in enumerate(own)
    ]
    return [sequence for _, sequence in sorted(ranked, key=lambda pair: pair[0])]


def divide_by_weight(needs: dict[Sequence, int], budget: int, divide: Divide) -> list[int]:
    """A step's tokens for prompts: first among their tenants, and then by the chunking policy."""
    groups, parts, spare = _by_tenant(needs), dict[Tenant, int](), budget
    wanted = {tenant: sum(needs[s] for s in own) for tenant, own in groups.items()}
    total_weight = sum(tenant.weight for tenant in groups)
    for tenant in sorted(groups, key=lambda tenant: tenant.weight):
        share = math.ceil(budget * tenant.weight / total_weight)
        parts[tenant] = min(wanted[tenant], share, spare)
        spare -= parts[tenant]
    spare -= int((1 - _LEAST_FILL) * budget)
    shares: dict[Sequence, int] = {}
    for tenant, own in groups.items():
        extra = min(wanted[tenant] - parts[tenant], max(0, spare))
        spare -= extra
        shares.update(zip(own, divide([needs[s] for s in own], parts[tenant] + extra), strict=True))
    return [shares[sequence] for sequence in needs]


def _num_tokens_left(sequence: Sequence) -> int:
    return sequence.max_len - len(sequence.token_ids)


def _by_tenant(sequences: Iterable[Sequence]) -> defaultdict[Tenant, list[Sequence]]:
    groups = defaultdict[Tenant, list[Sequence]](list)
    for sequence in sequences:
        groups[sequence.request.tenant].append(sequence)
    return groups
