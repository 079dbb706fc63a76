"""A server's memory budget for replies in flight, and each call's share of it."""

import math
from contextvars import ContextVar

from ..config.limits import MAX_BACKLOG_BYTES, MIN_BACKLOG_BYTES, SMALL_REPLY_BYTES
from ..protocol.cost import ReplyCost
from ..tenancy.shares import Shares
from ..tenancy.tenants import Tenant, current_tenant
from ..utils.errors import overloaded

_MAX_BACKLOGS = 8  # for a list


class ReplyBudget:
    def __init__(self, max_bytes: float = math.inf) -> None:
        self.max_bytes = max_bytes
        self.shares = Shares()  # in bytes
        self.large: set[OpenReply] = set()  # those that are not small, and hold much
        self.growing: dict[Tenant, dict[OpenReply, None]] = {}
        """Replies that may grow far past their reservation, oldest first for each tenant."""


class OpenReply:
    """The memory that one call holds for its client. A small reply counts, but is never refused."""

    def __init__(self, budget: ReplyBudget | None = None) -> None:
        self.is_small = True
        self.is_buffered = False
        self.backlog_bytes = 0
        """The size of the results that its reader has not asked for yet."""
        self.peak_bytes = 0
        self._budget = budget or ReplyBudget()
        self._tenant = current_tenant.get()
        self._max_backlog_bytes: float = MAX_BACKLOG_BYTES
        self._reserved_bytes = self._held_bytes = self._charged_bytes = 0
        self._grown_bytes = self._max_grown_bytes = 0
        self._num_users = 1

    @property
    def is_behind(self) -> bool:
        """Whether its stream should stop until the client has caught up.

        Backlogs are cut once half of the budget is used, to leave room for replies being read.
        """
        if self.backlog_bytes <= MIN_BACKLOG_BYTES or self._max_backlog_bytes == math.inf:
            return False
        is_short = not self.is_small and not self._has_room(0, self._budget.max_bytes / 2)
        return is_short or self.backlog_bytes > self._max_backlog_bytes

    @property
    def must_wait(self) -> bool:
        """Whether it has buffered so much that it should pause until the budget has room.

        A tenant's oldest reply never waits, so all finish in turn and none is refused late.
        """
        if self._grown_bytes <= SMALL_REPLY_BYTES or self._has_room(0, self._budget.max_bytes):
            return False
        return next(iter(self._budget.growing.get(self._tenant, ())), self) is not self

    def admit(self, cost: ReplyCost, is_streamed: bool) -> None:
        """Reserve its cost, or raise. A reply that is not streamed has no backlog limit."""
        if not cost.is_small:
            if not self._has_room(cost.reserved_bytes, self._budget.max_bytes):
                limit = f"max_open_reply_bytes ({self._budget.max_bytes})"
                raise overloaded(f"The replies under way would pass {limit}.")
            self.is_small = False
        self._max_grown_bytes += cost.growth_bytes
        # With no users left, its client has just disconnected.
        if self._num_users and self._max_grown_bytes > SMALL_REPLY_BYTES:
            self._budget.growing.setdefault(self._tenant, {})[self] = None
        self.is_buffered = cost.is_buffered
        num_backlogs = min(len(cost.prompt_bytes), _MAX_BACKLOGS) if is_streamed else math.inf
        self._max_backlog_bytes = MAX_BACKLOG_BYTES * num_backlogs
        self.reserve(cost.reserved_bytes)

    def reserve(self, size_bytes: int) -> None:
        """A negative size releases bytes, here and in `hold`."""
        self._reserved_bytes += size_bytes
        self._charge()

    def hold(self, size_bytes: int) -> None:
        """Count bytes that it holds. They come out of its reservation, as far as that goes."""
        self._held_bytes += size_bytes
        self._charge()

    def grow(self, size_bytes: int) -> None:
        """Count bytes that it buffers until its end, on top of its reservation."""
        self._grown_bytes = min(self._grown_bytes + size_bytes, self._max_grown_bytes)
        self._charge()

    def retain(self) -> None:
        """Keep it counted until one more call to `close`."""
        self._num_users += 1

    def close(self) -> None:
        self._num_users -= 1
        if not self._num_users:
            (growing := self._budget.growing.get(self._tenant, {})).pop(self, None)
            if not growing:
                self._budget.growing.pop(self._tenant, None)
            self._charge()

    def _has_room(self, size_bytes: int, max_bytes: float) -> bool:
        is_alone = len(self._budget.large) == (self in self._budget.large)
        return is_alone or self._budget.shares.has_room(self._tenant, max_bytes, size_bytes)

    def _charge(self) -> None:
        size_bytes = max(self._reserved_bytes, self._held_bytes) + self._grown_bytes
        size_bytes = size_bytes if self._num_users else 0
        if size_bytes > SMALL_REPLY_BYTES and not self.is_small:
            self._budget.large.add(self)
        else:
            self._budget.large.discard(self)
        self._budget.shares.add(self._tenant, size_bytes - self._charged_bytes)
        self._charged_bytes, self.peak_bytes = size_bytes, max(size_bytes, self.peak_bytes)


current_reply = ContextVar[OpenReply | None]("current_reply", default=None)
"""The reply of the current call, which `InflightLimiter.enter` sets."""
