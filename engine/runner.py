"""Running a step's plan through the model. Nothing here waits for the device but `wait`."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.interface import PADDING, PagedBatch
from ..kernels.paged_kv import PagedKv
from ..kernels.streams import InputBuffer, to_host
from ..models.decoder import Decoder
from .plan import LAST_SAMPLED, Chunk, Sampled, StepPlan
from .recorded_sizes import RecordedSizes
from .row_state import RowState

_PADDING_CHUNK = Chunk(row=0, position=PADDING, token_ids=[0], samples=True)


class PendingSamples:
    """A step's tokens, and perhaps their log-probs, on their way from the device."""

    def __init__(self, *tensors: Tensor) -> None:
        self.fetch = to_host(tensors)

    def wait(self) -> list[Sampled]:
        return [Sampled([token_id], rest) for token_id, *rest in zip(*self.fetch(), strict=True)]


class Runner:
    def __init__(
        self,
        model: Decoder,
        kv: list[PagedKv],
        max_batch_size: int,
        max_num_tokens: int,
        recorded_sizes: RecordedSizes,
    ) -> None:
        self._model = model
        self._kv = kv
        self._recorded_sizes = recorded_sizes
        self._recordings: dict[int, Callable[[], Tensor]] = {}
        device = model.kernels.device
        widths = [-(-model.max_seq_len // group.group.tokens_per_block) for group in kv]
        self._rows = RowState(max_batch_size, widths, device)
        self._token_ids = InputBuffer(max_num_tokens, device)
        self._positions = InputBuffer(max_num_tokens, device)
        self._token_rows = InputBuffer(max_num_tokens, device)
        self._query_starts = InputBuffer(max_batch_size + 1, device)
        self._sampled_tokens = InputBuffer(max_batch_size, device)
        self._sampled_rows = InputBuffer(max_batch_size, device)
        self._sampled_positions = InputBuffer(max_batch_size, device)

    def forward(self, plan: StepPlan) -> Tensor:
        """Compute the plan's tokens. Returns logits for each chunk that samples."""
        self._rows.start_rows(plan.new_rows)
        self._rows.update_tables(plan.table_updates)
        for group, source, destination in plan.block_copies:
            self._kv[group].blocks[destination] = self._kv[group].blocks[source]

        chunks = plan.chunks
        is_decode = all(len(chunk.token_ids) == 1 and chunk.samples for chunk in chunks)
        size = self._recorded_sizes.size_for(len(chunks)) if is_decode else None
        if size is None:
            return self._model.logits(self._load_inputs(chunks)())
        compute = self._load_inputs(chunks + [_PADDING_CHUNK] * (size - len(chunks)))
        if size not in self._recordings:  # without the logits, or each would hold on to its own
            self._recordings[size] = self._model.kernels.record(compute)
        return self._model.logits(self._recordings[size]()[: len(chunks)])

    def sample(self, plan: StepPlan, logits: Tensor) -> PendingSamples:
        kernels = self._model.kernels
        chunks = [chunk for chunk in plan.chunks if chunk.samples]
        rows = self._sampled_rows.fill([chunk.row for chunk in chunks])
        positions = self._sampled_positions.fill([c.position + len(c.token_ids) for c in chunks])
        token_ids = kernels.sample(logits, self._rows.sampling, rows, positions)
        self._rows.last_sampled[rows] = token_ids
        if plan.wants_log_probs:
            return PendingSamples(token_ids, kernels.log_probs(logits, token_ids))
        return PendingSamples(token_ids)

    def _load_inputs(self, chunks: list[Chunk]) -> Callable[[], Tensor]:
        """Fill the fixed buffers. Returns the forward pass over them."""
        ids, positions, rows, starts = [], [], [], [0]
        for chunk in chunks:
            ids += chunk.token_ids
            positions += range(chunk.position, chunk.position + len(chunk.token_ids))
            rows += itertools.repeat(chunk.row, len(chunk.token_ids))
            starts.append(len(ids))
        wanted = [end - 1 for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.samples]
        num_decodes = sum(start == index for index, start in enumerate(starts)) - 1

        token_ids, token_rows = self._token_ids.fill(ids), self._token_rows.fill(rows)
        if LAST_SAMPLED in ids:
            last_sampled = self._rows.last_sampled[token_rows]
            torch.where(token_ids == LAST_SAMPLED, last_sampled, token_ids, out=token_ids)
        layout = (self._positions.fill(positions), token_rows, self._query_starts.fill(starts))
        batches = [
            PagedBatch(kv, tables, *layout, num_decodes)
            for kv, tables in zip(self._kv, self._rows.block_tables, strict=True)
        ]
        model, sampled_tokens = self._model, self._sampled_tokens.fill(wanted)
        return lambda: model.forward(token_ids, batches, sampled_tokens)
