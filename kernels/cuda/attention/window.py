"""Which keys a query sees, as `Window` describes. A WINDOW of 0 compiles to nothing."""

import triton.language as tl

from ...interface import PagedBatch
from ..common.launch import Value, jit

_BEYOND_ANY_POSITION = 1 << 30  # and small enough to round up in 32 bits


def window_of(batch: PagedBatch) -> dict[str, int]:
    """The constants that attention is compiled for."""
    window = batch.kv.spec.window
    return {"WINDOW": window.size, "NUM_SINKS": min(window.num_sinks, _BEYOND_ANY_POSITION)}


@jit
def hidden_end(position: Value, WINDOW: tl.constexpr, NUM_SINKS: tl.constexpr) -> Value:
    """The query at `position` does not see the keys from NUM_SINKS up to this one."""
    return NUM_SINKS + tl.maximum(position + 1 - WINDOW, 0)


@jit
def hidden_tiles(
    position: Value,
    start: Value,
    end: Value,
    WINDOW: tl.constexpr,
    NUM_SINKS: tl.constexpr,
    KEYS: tl.constexpr,
) -> Value:
    """The whole tiles between `start` and `end` that it does not see: (first key, keys)."""
    first = tl.maximum(start, (NUM_SINKS + KEYS - 1) // KEYS * KEYS)
    last = tl.minimum(end, hidden_end(position, WINDOW, NUM_SINKS) // KEYS * KEYS)
    return first, tl.maximum(last - first, 0)
