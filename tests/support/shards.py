"""All ranks of a layout in this process, as threads that take turns."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from engines import load

from splitserve.kernels.interface import NO_STATE, PagedBatch, StateBlocks
from splitserve.kernels.paged_kv import PagedKv
from splitserve.models.layers.model import Inputs

BLOCK = 32


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


class Ranks:
    max_mlp_tokens = None

    def __init__(self, folder, layout, kernels="auto", dtype="float32", **options):
        self.layout = layout
        self._turn = threading.Lock()  # a process has one pool of native threads
        self._barrier = threading.Barrier(layout.tensor_size, timeout=30)
        self._terms = [None] * layout.tensor_size
        self.models = [
            load(folder, kernels, dtype, shard=s, sum_over_ranks=partial(self._sum, s), **options)
            for s in layout.shards()
        ]

    @property
    def digest(self):
        parameters = [model.parameters for model in self.models]
        assert len({each.config_digest for each in parameters}) == 1
        for each in parameters:
            parameters[0].digests |= each.digests
        return parameters[0].digest()

    def logits(self, prompts, cuts=(-1,)):
        """After each chunk of each prompt. By default they are a prefill, and then a decode."""
        num_blocks = len(prompts) * (max(map(len, prompts)) // BLOCK + 1)
        self.pools = {
            shard: [PagedKv.allocate(g, num_blocks) for g in model.cache_groups(BLOCK)]
            for shard, model in zip(self.layout.shards(), self.models, strict=True)
        }
        self._tables = ints(range(num_blocks)).view(len(prompts), -1)
        chunks = itertools.pairwise([0, *cuts, None])
        steps = ([range(len(prompt))[start:end] for prompt in prompts] for start, end in chunks)
        return torch.stack([self._step(prompts, runs) for runs in steps], dim=1)

    def _step(self, prompts, runs):
        outputs = [None] * self.layout.tensor_size
        for stage in range(self.layout.pipeline_size):
            shards = [shard for shard in self.pools if shard.stage == stage]
            with ThreadPoolExecutor(len(shards)) as threads:
                outputs = list(threads.map(partial(self._forward, prompts, runs), shards, outputs))
            assert all(torch.equal(output, outputs[0]) for output in outputs)
        return torch.cat([self.models[shard.rank].logits(outputs[0]) for shard in shards], dim=1)

    def _forward(self, prompts, runs, shard, residual):
        """Under attention DP, rank i has sequence i, and the last may have none."""
        starts, own, rows = ints([0, *map(len, runs)]).cumsum(0).int(), None, range(len(runs))
        if self.layout.has_attention_dp:
            rows = rows[shard.dp_rank :][:1]
            own = slice(int(starts[rows.start]), int(starts[rows.stop]))
        described = (
            ints(position for row in rows for position in runs[row]),
            ints(row for row in rows for _ in runs[row]),
            starts[rows.start : rows.stop + 1] - starts[rows.start],
        )
        states = StateBlocks(  # a sequence keeps its state in the block with its row's number
            ints(row if runs[row].start else NO_STATE for row in rows),
            ints(row if i == runs[row][-1] else NO_STATE for row in rows for i in runs[row]),
        )
        batches = [
            PagedBatch(
                kv, self._tables, *described, states=states if kv.spec.is_recurrent else None
            )
            for kv in self.pools[shard]
        ]
        inputs = Inputs(
            ints(prompt[i] for prompt, run in zip(prompts, runs, strict=True) for i in run),
            ints(position for run in runs for position in run),
            batches,
            starts[1:] - 1,
            own,
            residual,
            max_mlp_tokens=self.max_mlp_tokens,
        )
        model = self.models[shard.rank]
        with self._turn:
            if self.layout.tensor_size > 1 or not model.can_be_captured:
                return model.forward(inputs)
            play = model.kernels.capture(lambda: model.forward(inputs))
            return play().clone()

    def _sum(self, shard, term):
        self._terms[shard.tensor.part] = term
        self._turn.release()
        try:
            self._barrier.wait()
            total = sum(self._terms)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return total
