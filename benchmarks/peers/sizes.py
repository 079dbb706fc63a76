"""How much work each row gets. A slow model gets less, so that a run takes about as long."""

from dataclasses import dataclass, replace
from typing import Self

LONG_PROMPT = 1500
NUM_CLIENTS = 16
PERPLEXITY_WINDOW = 512


@dataclass(frozen=True)
class Sizes:
    stream_rounds: int
    stream_tokens: int
    prefill_rounds: int
    load_rounds: int  # of many clients, and of streams beside long prompts
    requests_each: int  # for each client in a round, and long prompts in a round
    client_lengths: tuple[int, int]  # in and out
    goodput_requests: int
    goodput_prompts: tuple[int, int]  # the shortest and the longest
    goodput_tokens: int
    goodput_probes: int
    num_chunk_sizes: int  # the most that a server tries
    num_windows: int  # for perplexity

    def with_rounds(self, count: int) -> Self:
        return replace(self, stream_rounds=count, prefill_rounds=count, load_rounds=count)


FAST_MODEL = Sizes(5, 160, 3, 2, 2, (230, 115), 20, (128, 1024), 48, 5, 3, 24)
SLOW_MODEL = Sizes(3, 64, 2, 1, 1, (116, 58), 12, (64, 256), 16, 4, 2, 6)
QUICK = Sizes(1, 16, 1, 1, 1, (48, 8), 4, (48, 96), 8, 2, 2, 2)


def sizes_for(prefill_limit_tokens_per_s: float) -> Sizes:
    return FAST_MODEL if prefill_limit_tokens_per_s >= 1000 else SLOW_MODEL
