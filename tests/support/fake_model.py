"""A scheduler with no model: the "KV" of a token is a hash of all tokens up to it.

The runner reads and writes that through the block tables, so a wrong, stale or missing block
changes the output, just as it would in a real model.
"""

from types import SimpleNamespace

from engines import worker_settings

from splitserve.engine.block_pool import BlockPool
from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache import KvCache
from splitserve.engine.kv_source import LoadState
from splitserve.engine.plan import LAST_SAMPLED
from splitserve.engine.pulse import Pulse
from splitserve.engine.sampled import Sampled
from splitserve.engine.scheduler import Scheduler

BLOCK = 4
VOCAB_SIZE = 50


def kv_of(token_ids):
    kv = []
    for token_id in token_ids:
        kv.append(hash((*kv[-1:], token_id)))
    return kv


def next_token(kv, index):
    return hash((*kv, index)) % VOCAB_SIZE


def expected_output(prompt, count, index=0):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        tokens.append(next_token(kv_of(tokens), index))
    return tokens[len(prompt) :]


def first_tokens(prompt, count=1):
    return Sampled([next_token(kv_of(prompt), index) for index in range(count)])


def best_rivals(kv, count):
    """A beam's next tokens, with made-up scores."""
    scores = {token: -(hash((*kv, token)) % 9973) / 1000 for token in range(VOCAB_SIZE)}
    best = sorted(scores, key=scores.get, reverse=True)[:count]
    return Sampled(best, scores=[scores[token] for token in best])


class FakeRunner:
    def __init__(self, num_groups):
        self.memory = [{} for _ in range(num_groups)]  # (block, offset) -> KV
        self.tables = [{} for _ in range(num_groups)]  # (row, index) -> block
        self.pulse = Pulse()
        self.indices, self.last_sampled, self.plans = {}, {}, []

    def check_device(self):
        pass

    def prepare(self, plan):
        self.indices |= {new.row: new.sequence_index for new in plan.new_rows}
        for group, row, first, block_ids in plan.table_updates:
            self.tables[group] |= {(row, first + i): block for i, block in enumerate(block_ids)}
        for group, source, destination in plan.block_copies:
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
                samples.append(Sampled([self.last_sampled[chunk.row]]))
            elif stem.job.search:
                samples.append(best_rivals(kv, stem.job.search.num_rivals(stem)))
            else:
                samples.append(Sampled([next_token(kv, i) for i in range(stem.job.num_sequences)]))
        return SimpleNamespace(wait=lambda: samples)

    def _compute(self, group, chunk):
        def slot(position):
            return self.tables[group][chunk.row, position // BLOCK], position % BLOCK

        kv = [self.memory[group][slot(position)] for position in range(chunk.position)]
        for token_id in chunk.token_ids:
            token_id = self.last_sampled[chunk.row] if token_id == LAST_SAMPLED else token_id
            self.memory[group][slot(len(kv))] = value = hash((*kv[-1:], token_id))
            kv.append(value)
        return kv


class FakeEngine(Engine):
    pool_type, runner_type = BlockPool, FakeRunner

    def __init__(self, *sets, num_blocks=100, num_groups=1, overlaps=False):
        settings = worker_settings(*sets)
        pools = [self.pool_type(num_blocks) for _ in range(num_groups)]
        cache = KvCache(pools, BLOCK, b"root", settings.kv_cache_config.enable_block_reuse)
        self.runner = self.runner_type(num_groups)
        self.outputs = []
        super().__init__(Scheduler(settings, cache), self.runner, overlaps)

    def add(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)

    def run(self, num_steps=10_000):
        for _ in range(num_steps):
            is_busy = self.step()
            self.outputs += self.scheduler.take_outputs()
            if not is_busy:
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
        self.is_ready, self.state, self.first_block = is_ready, LoadState.RUNNING, None

    def match(self):
        return len(self._kv) if self.is_ready else None

    def start(self, block_tables, first_block):
        self.block_tables, self.first_block = block_tables, first_block

    def poll(self):
        return self.state

    def write(self, state=LoadState.DONE):
        """Anything but DONE leaves garbage."""
        for memory, table in zip(self._memory, self.block_tables, strict=True):
            for position in range(self.first_block * BLOCK, len(self._kv)):
                value = self._kv[position] if state is LoadState.DONE else -1
                memory[table[position // BLOCK], position % BLOCK] = value
        self.state = state
