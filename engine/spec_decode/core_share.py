"""How much of a machine its other workers leave to this one."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class CoreShare:
    now: Callable[[], float] = lambda: 1.0
    others_busy_s: Callable[[], float] = float  # so far, weighted by their shares of the cores
    memory_s: float = 1.0
    lately: float = 1.0
    """A moving average over `memory_s`, in which the time between its own steps counts too."""
    _last: tuple[float, float] = field(default_factory=lambda: (time.monotonic(), 0.0))

    def observe(self) -> None:
        (since, busy_before_s), self._last = self._last, (time.monotonic(), self.others_busy_s())
        if (elapsed_s := self._last[0] - since) > 0:
            share = 1 - (self._last[1] - busy_before_s) / elapsed_s
            self.lately += (share - self.lately) * -math.expm1(-elapsed_s / self.memory_s)
            self.lately = max(0.0, self.lately)  # a long step is counted all at once, at its end
