"""Running a step's plan through the model."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import PagedBatch, SamplingTable
from ..kernels.paged_kv import PagedKv
from ..models.decoder import Decoder
from .plan import LAST_SAMPLED, Sampled, StepPlan

_MAX_RECORDED_TOKENS = 8  # beyond this a recording saves little, and its logits take up memory


class InputBuffer:
    """Integers at an address that never changes, as a replayed graph needs."""

    def __init__(self, size: int) -> None:
        self._tensor = torch.zeros(size, dtype=torch.int32)
        self._array = self._tensor.numpy()

    def fill(self, values: list[int]) -> Tensor:
        self._array[: len(values)] = values
        return self._tensor[: len(values)]


@dataclass(frozen=True)
class PendingSamples:
    """A step's tokens, still on the device."""

    token_ids: Tensor
    log_probs: Tensor | None

    def wait(self) -> list[Sampled]:
        token_ids = self.token_ids.tolist()
        if self.log_probs is None:
            return [Sampled([token_id], []) for token_id in token_ids]
        return [Sampled([t], [p]) for t, p in zip(token_ids, self.log_probs.tolist(), strict=True)]


class Runner:
    """Owns the tensors in which each running sequence has a row."""

    def __init__(
        self, model: Decoder, kv: list[PagedKv], max_batch_size: int, max_num_tokens: int
    ) -> None:
        self._model = model
        self._kv = kv
        self._block_tables = [
            torch.zeros(max_batch_size, _max_blocks_per_row(model, group), dtype=torch.int32)
            for group in kv
        ]
        self._sampling = SamplingTable(
            temperature=torch.zeros(max_batch_size),
            top_k=torch.zeros(max_batch_size, dtype=torch.int32),
            top_p=torch.ones(max_batch_size),
            noise_key=torch.zeros(max_batch_size, dtype=torch.int64),
        )
        self._last_sampled = torch.zeros(max_batch_size, dtype=torch.int32)
        self._token_ids = InputBuffer(max_num_tokens)
        self._positions = InputBuffer(max_num_tokens)
        self._token_rows = InputBuffer(max_num_tokens)
        self._query_starts = InputBuffer(max_batch_size + 1)
        self._sampled_tokens = InputBuffer(max_batch_size)
        self._sampled_rows = InputBuffer(max_batch_size)
        self._sampled_positions = InputBuffer(max_batch_size)
        self._recordings: dict[int, Callable[[], Tensor]] = {}  # of decode steps, by their size

    def forward(self, plan: StepPlan) -> Tensor:
        """Logits for each chunk that samples. The next call may overwrite them."""
        self._apply_changes(plan)
        ids, positions, rows, starts = [], [], [], [0]
        for chunk in plan.chunks:
            ids += chunk.token_ids
            positions += range(chunk.position, chunk.position + len(chunk.token_ids))
            rows += itertools.repeat(chunk.row, len(chunk.token_ids))
            starts.append(len(ids))
        wanted = [
            end - 1 for chunk, end in zip(plan.chunks, starts[1:], strict=True) if chunk.samples
        ]

        token_rows = self._token_rows.fill(rows)
        token_ids = self._token_ids.fill(ids)
        if LAST_SAMPLED in ids:
            last_sampled = self._last_sampled[token_rows]
            torch.where(token_ids == LAST_SAMPLED, last_sampled, token_ids, out=token_ids)
        layout = (self._positions.fill(positions), token_rows, self._query_starts.fill(starts))
        batches = [
            PagedBatch(kv, tables, *layout)
            for kv, tables in zip(self._kv, self._block_tables, strict=True)
        ]
        model, sampled_tokens = self._model, self._sampled_tokens.fill(wanted)

        def compute() -> Tensor:
            return model.logits(model.forward(token_ids, batches, sampled_tokens))

        if len(wanted) < len(ids) or len(ids) > _MAX_RECORDED_TOKENS:
            return compute()
        if len(ids) not in self._recordings:
            self._recordings[len(ids)] = model.kernels.record(compute)
        return self._recordings[len(ids)]()

    def sample(self, plan: StepPlan, logits: Tensor) -> PendingSamples:
        kernels = self._model.kernels
        chunks = [chunk for chunk in plan.chunks if chunk.samples]
        rows = self._sampled_rows.fill([chunk.row for chunk in chunks])
        positions = self._sampled_positions.fill([c.position + len(c.token_ids) for c in chunks])
        token_ids = kernels.sample(logits, self._sampling, rows, positions)
        self._last_sampled[rows] = token_ids
        log_probs = kernels.log_probs(logits, token_ids) if plan.wants_log_probs else None
        return PendingSamples(token_ids, log_probs)

    def _apply_changes(self, plan: StepPlan) -> None:
        for row, sampling, sequence_index in plan.new_rows:
            self._sampling.temperature[row] = sampling.temperature
            self._sampling.top_k[row] = sampling.top_k
            self._sampling.top_p[row] = sampling.top_p
            self._sampling.noise_key[row] = noise_key(sampling.seed, sequence_index)
        for group, row, first, block_ids in plan.table_updates:
            self._block_tables[group][row, first : first + len(block_ids)] = torch.tensor(block_ids)
        for group, source, destination in plan.block_copies:
            self._kv[group].blocks[destination] = self._kv[group].blocks[source]


def noise_key(seed: int, sequence_index: int) -> int:
    """64 well-mixed bits, so that neighbouring seeds share nothing."""
    digest = hashlib.sha256(f"{seed} {sequence_index}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _max_blocks_per_row(model: Decoder, kv: PagedKv) -> int:
    return min(len(kv.blocks), -(-model.max_seq_len // kv.group.tokens_per_block))
