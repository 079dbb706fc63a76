"""A scheduler with no model: the "KV" of a token is a hash of it and of the KV before it.

The runner reads and writes that through the block tables, so a wrong, stale or missing block
changes the output, just as it would in a real model. A recurrent "state" is the last such hash.
"""

import functools
from concurrent.futures import Future

import numpy as np
from engines import new_request, worker_settings

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache.blocks.pool import BlockPool
from splitserve.engine.kv_cache.group_managers import (
    GroupManager,
    RecurrentManager,
    SlidingWindowManager,
)
from splitserve.engine.kv_cache.manager import KvCacheManager
from splitserve.engine.kv_cache.offload.tier import Tier
from splitserve.engine.kv_cache.offload.tiers import Tiers
from splitserve.engine.runner.requests import RunnerRequests
from splitserve.engine.scheduler.scheduler import Scheduler
from splitserve.engine.types.heartbeat import Heartbeat
from splitserve.engine.types.kv_connector import NO_BLOCK, KvConnector, LoadState
from splitserve.engine.types.runner import Runner
from splitserve.engine.types.runner_output import RunnerOutput
from splitserve.engine.types.sampler_output import SamplerOutput
from splitserve.engine.types.scheduler_output import LAST_SAMPLED

BLOCK = 4
VOCAB_SIZE = 50
GARBAGE = -1
RECURRENT = Window()
"""Stands for the group of recurrent states, last in a list of windows. Compare it with `is`."""
HISTORY = {}
"""All KV up to a token's, by that token's. So a window changes what is read, and no output."""


def kv_of(token_ids):
    kv = []
    for token_id in token_ids:
        kv.append(hash((*kv[-1:], token_id)))
        if kv[-1] not in HISTORY:
            HISTORY[kv[-1]] = kv[:]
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


def best_candidates(kv, count):
    """A beam's next tokens, with made-up scores."""
    scores = {token: -(hash((*kv, token)) % 9973) / 1000 for token in range(VOCAB_SIZE)}
    best = sorted(scores, key=scores.get, reverse=True)[:count]
    return SamplerOutput(best, scores=[scores[token] for token in best])


class FakeRunner(Runner):
    """It keeps requests in the real runner's `RunnerRequests`, and checks them against the KV."""

    def __init__(self, windows, block_sizes=()):
        self.windows, num_groups = windows, len(windows)
        self.block_sizes = block_sizes or [BLOCK] * num_groups
        self.state_group = num_groups - 1 if windows[-1] is RECURRENT else None
        self.memory = [{} for _ in range(num_groups)]  # (block, offset) -> KV
        self.tables = [{} for _ in range(num_groups)]  # (row, index) -> block
        self.heartbeat, self.requests = Heartbeat(), RunnerRequests(kernels=None)
        self.indices, self.last_sampled, self.steps = {}, {}, []

    def add_request(self, request_id, request):
        self.requests.add(request_id, request)

    def remove_request(self, request_id):
        self.requests.remove(request_id)

    def check_device(self):
        pass

    def announce(self, step):
        pass

    def start_rows(self, step):
        self.requests.start_rows(step.new_rows)
        self.indices |= {new.row: new.sequence_index for new in step.new_rows}

    def prepare(self, step):
        self.start_rows(step)
        for group, row, first, block_ids in step.table_updates:
            self.tables[group] |= {(row, first + i): block for i, block in enumerate(block_ids)}
        for group, source, destination, _ in step.block_copies:
            memory, offsets = self.memory[group], range(self.block_sizes[group])
            memory |= {(destination, i): memory.get((source, i)) for i in offsets}

    def forward(self, step):
        self.steps.append(step)
        self.prepare(step)
        contexts = [
            [self._compute(g, chunk) for g in range(len(self.memory))] for chunk in step.chunks
        ]
        assert all(kv == context[0] for context in contexts for kv in context)
        return [c[0] for c, chunk in zip(contexts, step.chunks, strict=True) if chunk.samples]

    def sample(self, step, contexts):
        chunks, samples = [chunk for chunk in step.chunks if chunk.samples], []
        for chunk, kv in zip(chunks, contexts, strict=True):
            self.last_sampled[chunk.row] = next_token(kv, self.indices[chunk.row])
            sequence = self.requests.by_row.get(chunk.row)
            if sequence and not sequence.has_ended:
                assert kv_of(sequence.token_ids) == kv, "the runner's tokens differ from the step's"
            if sequence is None or not sequence.is_parent:
                samples.append(SamplerOutput([self.last_sampled[chunk.row]]))
            elif beams := (request := sequence.request).beams:
                count = beams.width_at(sequence.num_output_tokens) + len(request.end_ids)
                samples.append(best_candidates(kv, count))
            else:
                indices = range(request.num_sequences)
                samples.append(SamplerOutput([next_token(kv, index) for index in indices]))

        def wait():
            self.requests.finish_step(step, output := RunnerOutput(samples))
            return output

        return wait

    def slot(self, group, row, position):
        index, offset = divmod(position, self.block_sizes[group])
        return self.tables[group][row, index], offset

    def write(self, group, table, kv):
        """As a pull does."""
        kv = kv[-1:] if group == self.state_group else kv
        for position, value in enumerate(kv):
            index, offset = divmod(position, self.block_sizes[group])
            if table[index] != NO_BLOCK:
                self.memory[group][table[index], offset] = value

    def read(self, group, table, num_tokens):
        size, num_tokens = self.block_sizes[group], 1 if group == self.state_group else num_tokens
        return [self.memory[group].get((table[i // size], i % size)) for i in range(num_tokens)]

    def _scan(self, memory, chunk):
        source, destinations, _ = chunk.states
        kv = HISTORY[memory[source, 0]] if chunk.position else []
        assert len(kv) == chunk.position, "the state is not that before the chunk"
        for token_id in chunk.token_ids:
            token_id = self.last_sampled[chunk.row] if token_id == LAST_SAMPLED else token_id
            kv = [*kv, hash((*kv[-1:], token_id))]
            if len(kv) in destinations:
                memory[destinations[len(kv)], 0] = kv[-1]
        return kv

    def _compute(self, group, chunk):
        if group == self.state_group:
            return self._scan(self.memory[group], chunk)
        slot = functools.partial(self.slot, group, chunk.row)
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
        self._memory, self._sizes = runner.memory, runner.block_sizes

    def read(self, group, block):
        return np.array([self._memory[group].get((block, i)) for i in range(self._sizes[group])])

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


def manager_for(pool, window=NO_WINDOW, block_size=BLOCK):
    if window is RECURRENT:
        return RecurrentManager(pool, block_size)
    if window.size:
        return SlidingWindowManager(pool, block_size, window)
    return GroupManager(pool, block_size)


class FakeEngine(Engine):
    pool_type, runner_type = BlockPool, FakeRunner

    def __init__(
        self,
        *sets,
        num_blocks=100,
        num_groups=1,
        overlaps=False,
        windows=(),
        block_sizes=(),
        host=0,
    ):
        """`num_blocks` may be a list, by group. `host` is how many blocks its host tier takes."""
        settings, windows = worker_settings(*sets), windows or [NO_WINDOW] * num_groups
        counts = [num_blocks] * len(windows) if isinstance(num_blocks, int) else num_blocks
        pools = list(map(self.pool_type, counts))
        self.runner = self.runner_type(windows, block_sizes)
        self.copier, self.outputs = FakeThread(), []
        groups = list(map(manager_for, pools, windows, self.runner.block_sizes))
        behind = (
            [Tier(host * len(pools), [1] * len(pools), self.runner.state_group)] if host else []
        )
        least = settings.kv_cache_config.secondary_offload_min_priority
        tiers = Tiers(behind, FakeMemory(self.runner), least)
        tiers.saver = tiers.fetcher = self.copier
        self.cache = KvCacheManager(groups, tiers, b"root", settings)
        super().__init__(Scheduler(settings, self.cache), self.runner, overlaps)

    def add(self, *states):
        for state in states:
            self.add_request(state)

    def run(self, num_steps=10_000):
        for _ in range(num_steps):
            is_busy = self.step()
            self.outputs += self.scheduler.take_outputs()
            if not is_busy and not self.copier.run():
                return
        assert num_steps < 10_000, "the engine never went idle"

    def output_of(self, state, index=0):
        tokens = []
        for output in self.outputs:
            if output.state is state and output.sequence_index == index:
                assert output.offset == len(tokens)
                tokens += output.token_ids
        return tokens

    def chunk_sizes(self):
        return [[len(chunk.token_ids) for chunk in step.chunks] for step in self.runner.steps]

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
        self._runner, self._kv = engine.runner, kv_of(prompt)
        self.is_ready, self.state, self.block_tables = is_ready, LoadState.RUNNING, None

    def match(self):
        return len(self._kv) if self.is_ready else None

    def start(self, block_tables, dp_rank):
        self.block_tables = block_tables

    def has_gaps(self, group, index):
        return False

    def poll(self):
        return self.state

    def write(self, state=LoadState.DONE):
        """Anything but DONE leaves garbage."""
        kv = self._kv if state is LoadState.DONE else [GARBAGE] * len(self._kv)
        for group, table in enumerate(self.block_tables):
            self._runner.write(group, table, kv)
        self.state = state


def pulled_request(engine, prompt, max_tokens, count=1, is_ready=True, **fields):
    """As it reaches a generation server. Returns its state and its source."""
    source = FakeSource(engine, prompt, is_ready)
    connector = KvConnector(source=source, first_tokens=first_tokens(prompt, count))
    state = new_request(prompt, max_tokens, num_sequences=count, connector=connector, **fields)
    return state, source
