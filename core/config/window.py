"""Sliding-window attention with sink tokens, and chunked attention."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    """A query sees `size` keys at most: the first `num_sinks`, and the latest up to its own."""

    size: int = 0  # 0 is no limit
    num_sinks: int = 0
    is_chunked: bool = False
    """It sees those from the last multiple of `size` on, and there are no sinks."""

    def hidden(self, position: int) -> range:
        """The keys that neither the query at `position` nor any later one sees."""
        if self.is_chunked:
            return range(max(position, 0) // self.size * self.size)
        end = position + 1 - (self.size - self.num_sinks) if self.size else 0
        return range(self.num_sinks, max(self.num_sinks, end))

    def hidden_blocks(self, position: int, tokens_per_block: int) -> range:
        """The blocks that hold only such keys."""
        hidden = self.hidden(position)
        first = -(-hidden.start // tokens_per_block)
        return range(first, max(first, hidden.stop // tokens_per_block))


NO_WINDOW = Window()
