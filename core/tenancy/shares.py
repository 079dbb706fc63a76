"""Dividing something scarce among tenants, by their weights."""

import math
from collections.abc import Iterator

from .tenants import Tenant


class Shares:
    """How much each tenant holds. One that holds nothing has no share, so none is wasted."""

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[Tenant, int] = {}

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, tenant: Tenant) -> int:
        return self._held.get(tenant, 0)

    def add(self, tenant: Tenant, amount: int = 1) -> None:
        self.total += amount
        if held := self._held.get(tenant, 0) + amount:
            self._held[tenant] = held
        else:
            self._held.pop(tenant, None)

    def remove(self, tenant: Tenant, amount: int = 1) -> None:
        self.add(tenant, -amount)

    def usage(self, tenant: Tenant, more: int = 0) -> float:
        """What it holds per unit of its weight. The lowest is served first."""
        return (self[tenant] + more) / tenant.weight

    def heaviest(self) -> Tenant:
        """The tenant that is furthest over its share, and so the first to lose something."""
        return max(self._held, key=self.usage)

    def share_of(self, tenant: Tenant, capacity: float) -> float:
        others = sum(each.weight for each in self._held if each != tenant)
        return capacity * tenant.weight / (tenant.weight + others)

    def has_room(self, tenant: Tenant, capacity: float, amount: int = 1) -> bool:
        """One tenant may fill the capacity. The others then still get their shares, on top.

        Nothing is taken back. Whoever is over their share is refused until the total is down.
        """
        if self.total + amount <= capacity:
            return True
        return self[tenant] + amount <= math.ceil(self.share_of(tenant, capacity))
