"""A scheduler with no model: the "KV" of a token is a hash of it and of the KV before it.

The runner reads and writes that through the block tables, so a wrong, stale or missing block
changes the output, just as it would in a real model.
"""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
from engines import worker_settings

from splitserve.core.config.window import NO_WINDOW
from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache.blocks.pool import BlockPool
from splitserve.engine.kv_cache.manager import KvCacheManager
from splitserve.engine.kv_cache.offload.tier import Tier
from splitserve.engine.kv_cache.offload.tiers import Tiers
from splitserve.engine.scheduler.scheduler import Scheduler
from splitserve.engine.types.heartbeat import Heartbeat
from splitserve.engine.types.kv_connector import NO_BLOCK, LoadState
from splitserve.engine.types.sampler_output import SamplerOutput
from splitserve.engine.types.scheduler_output import LAST_SAMPLED

BLOCK = 4
VOCAB_SIZE = 50
HISTORY = {}
"""All KV up to a token's, by that token's. So a window changes what is read, and no output."""


def kv_of(token_ids):
    kv = []
    for token_id in token_ids:
        kv.append(hash((*kv[-1:], token_id)))
        HISTORY.setdefault(kv[-1], kv[:])
    return kv


def next_token(kv, index):
    return hash((*kv, index)) % VOCAB_SIZE


def expected_output(prompt, count, index=0):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        tokens.append(next_token(kv_of(tokens), index))
    return tokens[len(prompt) :]


def first_tokens(prompt, count=1):
    return SamplerOutput([next_token(kv_of(prompt), index) for index in range(count)])


def best_rivals(kv, count):
    """A beam's next tokens, with made-up scores."""
    scores = {token: -(hash((*kv, token)) % 9973) / 1000 for token in range(VOCAB_SIZE)}
    best = sorted(scores, key=scores.get, reverse=True)[:count]
    return SamplerOutput(best, scores=[scores[token] for token in best])


class FakeRunner:
    def __init__(self, windows):
        self.windows, num_groups = windows, len(windows)
        self.memory = [{} for _ in range(num_groups)]  # (block, offset) -> KV
        self.tables = [{} for _ in range(num_groups)]  # (row, index) -> block
        self.pulse = Heartbeat()
        self.indices, self.last_sampled, self.plans = {}, {}, []

    def check_device(self):
        pass

    def announce(self, plan):
        pass

    def prepare(self, plan):
        self.indices |= {new.row: new.sequence_index for new in plan.new_rows}
        for group, row, first, block_ids in plan.table_updates:
            self.tables[group] |= {(row, first + i): block for i, block in enumerate(block_ids)}
        for group, source, destination, _ in plan.block_copies:
            memory = self.memory[group]
            memory |= {(destination, i): memory.get((source, i)) for i in range(BLOCK)}

    def forward(self, plan):
        self.plans.append(plan)
        self.prepare(plan)
        contexts = [
            [self._compute(g, chunk) for g in range(len(self.memory))] for chunk in plan.chunks
        ]
        assert all(context[0] == context[-1] for context in contexts)
        return [c[0] for c, chunk in zip(contexts, plan.chunks, strict=True) if chunk.samples]

    def sample(self, plan, contexts):
        chunks = [(index, chunk) for index, chunk in enumerate(plan.chunks) if chunk.samples]
        samples = []
        for (index, chunk), kv in zip(chunks, contexts, strict=True):
            self.last_sampled[chunk.row] = next_token(kv, self.indices[chunk.row])
            stem = plan.special.get(index)
            if stem is None or not stem.is_stem:
                samples.append(SamplerOutput([self.last_sampled[chunk.row]]))
            elif stem.job.search:
                samples.append(best_rivals(kv, stem.job.search.num_rivals(stem)))
            else:
                samples.append(
                    SamplerOutput([next_token(kv, i) for i in range(stem.job.num_sequences)])
                )
        return SimpleNamespace(wait=lambda: samples)

    def _compute(self, group, chunk):
        def slot(position):
            return self.tables[group][chunk.row, position // BLOCK], position % BLOCK

        memory, hidden = self.memory[group], self.windows[group].hidden(chunk.position)
        seen = {p: memory[slot(p)] for p in range(chunk.position) if p not in hidden}
        kv = HISTORY[seen[chunk.position - 1]] if seen else []
        assert all(kv[position] == value for position, value in seen.items()), "wrong KV was read"
        for token_id in chunk.token_ids:
            token_id = self.last_sampled[chunk.row] if token_id == LAST_SAMPLED else token_id
            memory[slot(len(kv))] = value = hash((*kv[-1:], token_id))
            kv = HISTORY[value] = [*kv, value]
        return kv


class FakeMemory:
    def __init__(self, runner):
        self._memory = runner.memory

    def read(self, group, block):
        return np.array([self._memory[group].get((block, i)) for i in range(BLOCK)])

    def write(self, group, block, data):
        self._memory[group] |= {(block, i): value for i, value in enumerate(data.tolist())}


class FakeThread:
    """Work waits until the test lets it run."""

    def __init__(self):
        self.queue = []

    def submit(self, work):
        self.queue.append((work, Future()))
        return self.queue[-1][1]

    def run(self):
        for work, future in self.queue:
            future.set_result(work())
        had_work, self.queue = bool(self.queue), []
        return had_work


class FakeEngine(Engine):
    pool_type, runner_type = BlockPool, FakeRunner

    def __init__(self, *sets, num_blocks=100, num_groups=1, overlaps=False, windows=(), host=0):
        """`host` is how many blocks its host tier takes."""
        settings, windows = worker_settings(*sets), windows or [NO_WINDOW] * num_groups
        pools = [self.pool_type(num_blocks, window) for window in windows]
        self.runner, self.copier, self.outputs = self.runner_type(windows), FakeThread(), []
        behind = [Tier(host * len(pools), [1] * len(pools))] if host else []
        least = settings.kv_cache_config.secondary_offload_min_priority
        tiers = Tiers(behind, FakeMemory(self.runner), least)
        tiers.saver = tiers.fetcher = self.copier
        self.cache = KvCacheManager(pools, tiers, BLOCK, b"root", settings)
        super().__init__(Scheduler(settings, self.cache), self.runner, overlaps)

    def add(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)

    def run(self, num_steps=10_000):
        for _ in range(num_steps):
            is_busy = self.step()
            self.outputs += self.scheduler.take_outputs()
            if not is_busy and not self.copier.run():
                return
        assert num_steps < 10_000, "the engine never went idle"

    def output_of(self, job, index=0):
        tokens = []
        for output in self.outputs:
            if output.job is job and output.sequence_index == index:
                assert output.offset == len(tokens)
                tokens += output.token_ids
        return tokens

    def chunk_sizes(self):
        return [[len(chunk.token_ids) for chunk in plan.chunks] for plan in self.runner.plans]

    @property
    def blocks(self):
        return self.scheduler.load().blocks

    def assert_clean(self):
        load = self.scheduler.load()
        assert (load.num_running, load.num_waiting) == (0, 0)
        for counts in (pool.counts() for pool in self.scheduler.cache.pools):
            assert counts.free + counts.cached == counts.total


class FakeSource:
    """The test says when its KV is on offer, and when it arrives."""

    def __init__(self, engine, prompt, is_ready=True):
        self._memory, self._kv = engine.runner.memory, kv_of(prompt)
        self.is_ready, self.state, self.block_tables = is_ready, LoadState.RUNNING, None

    def match(self):
        return len(self._kv) if self.is_ready else None

    def start(self, block_tables):
        self.block_tables = block_tables

    def has_gaps(self, group, index):
        return False

    def poll(self):
        return self.state

    def write(self, state=LoadState.DONE):
        """Anything but DONE leaves garbage."""
        for memory, table in zip(self._memory, self.block_tables, strict=True):
            for position, value in enumerate(self._kv):
                if (block := table[position // BLOCK]) != NO_BLOCK:
                    memory[block, position % BLOCK] = value if state is LoadState.DONE else -1
        self.state = state
