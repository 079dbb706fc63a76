"""Engines in one process that take turns, so that a machine's drift slows them alike."""

import time
from dataclasses import dataclass

from splitserve.core.config.loading import load_settings
from splitserve.engine.build import allocate_kv, build_engine
from splitserve.engine.engine import Engine
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.sequence import RequestState
from splitserve.models.layers.model import Model


def make_engine(model: Model, *sets: str) -> Engine:
    own = ["kv_cache_config.max_tokens=6144", "kv_cache_config.enable_block_reuse=false"]
    settings = load_settings(sets=[*own, *sets]).workers["mixed"]
    return build_engine(model, allocate_kv(model, settings), settings)


@dataclass(eq=False)
class Contender:
    engine: Engine
    total_s: float = 0.0
    decode_s: float = 0.0  # in steps with no prompt, drafting included
    num_tokens: int = 0  # of those steps
    num_drafted: int = 0
    num_accepted: int = 0

    @property
    def tokens_per_s(self) -> float:
        return self.num_tokens / self.decode_s

    def step(self) -> int | None:
        """Returns how many tokens it gave, or None if there was nothing to do."""
        start = time.perf_counter()
        if not self.engine.step():
            return None
        time_s, stats = time.perf_counter() - start, self.engine.finished.pop().stats
        num_tokens = sum(len(output.token_ids) for output in self.engine.scheduler.take_outputs())
        self.total_s += time_s
        if not stats.num_context_chunks:
            self.decode_s += time_s
            self.num_tokens += num_tokens
        self.num_drafted += stats.num_draft_tokens
        self.num_accepted += stats.num_accepted_tokens
        return num_tokens


def race(requests: dict[Contender, list[EngineRequest]]) -> dict[Contender, list[RequestState]]:
    """Whoever has made the fewest tokens goes next."""
    states = {contender: list(map(RequestState, own)) for contender, own in requests.items()}
    for contender, own in states.items():
        for state in own:
            contender.engine.add_request(state)
    progress = dict.fromkeys(states, 0)
    while progress:
        contender = min(progress, key=progress.__getitem__)
        if (num_tokens := contender.step()) is None:
            del progress[contender]
            for state in states[contender]:
                contender.engine.remove_request(state)
        else:
            progress[contender] += num_tokens
    return states
