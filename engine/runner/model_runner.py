"""Running a step's plan through the model. A plain step never waits for the device."""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...core.config.parallel import WHOLE, Shard
from ...core.config.server import LoraConfig
from ...kernels.interface import PADDING, PagedBatch
from ...kernels.paged_kv import PagedKv
from ...kernels.streams import InputBuffer
from ...models.layers.decoder import Decoder
from ...models.layers.model import Inputs, Model
from ..sampling.prompt_reader import read_prompt
from ..sampling.sampler import PendingSamples, Sampler
from ..spec_decode.verify import verify
from ..types.heartbeat import Heartbeat
from ..types.scheduler_output import (
    LAST_SAMPLED,
    MOST_DRAFT_TOKENS,
    Chunk,
    Forward,
    SchedulerOutput,
    rows_of,
)
from .adapter_inputs import LoraInputs, gather_embeddings, slots_of_tokens
from .encoder_inputs import CrossInputs, grid_angles, has_masks
from .graphs import GraphSizes
from .row_state import RowState

_PADDING_CHUNK = Chunk(row=0, position=PADDING, token_ids=[0], samples=True)


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kv: list[PagedKv],
        max_batch_size: int,
        max_num_tokens: int,
        recorded_sizes: GraphSizes,
        shard: Shard = WHOLE,
        lora: LoraConfig | None = None,
    ) -> None:
        """Under attention DP the limits are for each rank, and a step has the chunks of all."""
        self._dp_rank = shard.dp_rank
        self._own_rows = rows_of(shard.dp_rank, max_batch_size)
        self._has_all_rows = not shard.layout.has_attention_dp
        self._most_mlp_tokens = max_num_tokens
        max_batch_size *= shard.layout.num_dp_ranks
        max_num_tokens *= shard.layout.num_dp_ranks
        self._model = model
        self._kv = kv
        self._recorded_sizes = recorded_sizes
        self._recordings: dict[tuple[int, int, bool], Callable[[], Tensor]] = {}
        device = model.kernels.device
        widths = [-(-model.max_seq_len // group.group.tokens_per_block) for group in kv]
        self._rows = RowState(max_batch_size, widths, device)
        self.pulse = Heartbeat(model_runs_on_cpu=device.type == "cpu")
        self._sampler = Sampler(model.kernels, self._rows.sampling, self.pulse)
        self._token_ids = InputBuffer(max_num_tokens, device)
        self._positions = InputBuffer(max_num_tokens, device)
        self._position_ids = InputBuffer(max_num_tokens, device)
        self._token_rows = InputBuffer(max_num_tokens, device)
        self._query_starts = InputBuffer(max_batch_size + 1, device)
        # A token's line may be wanted to sample from, by its job, and by a drafter.
        num_wanted = (
            max_batch_size + MOST_DRAFT_TOKENS * shard.layout.num_dp_ranks + 2 * max_num_tokens
        )
        self._wanted_tokens = InputBuffer(num_wanted, device)
        self._loras = None
        if lora is not None and model.lora_sites:
            self._loras = LoraInputs(model, lora, max_num_tokens, num_wanted)
        self._wanted_slots: list[int] = []  # of the last step's lines, if any has a LoRA
        self._cross = None
        if isinstance(model, Decoder) and model.config.cross:
            self._cross = CrossInputs(model, kv[0], self._rows.block_tables[0], max_num_tokens)
        self._sampled_rows = InputBuffer(max_batch_size, device)
        self._sampled_positions = InputBuffer(max_batch_size, device)
        self._last_samples: tuple[Tensor, Tensor] | None = None  # the last step's rows and tokens

    def announce(self, plan: SchedulerOutput) -> None:
        """It has no stages."""

    def prepare(self, plan: SchedulerOutput) -> None:
        self._apply(plan)

    def forward(self, plan: SchedulerOutput) -> Forward:
        """Compute the plan's tokens. The result is good until the next call."""
        hidden_states = self._compute(plan)
        if plan.prompt_reads:  # their lines come last
            sizes = [len(read.positions) for read in plan.prompt_reads]
            hidden_states, *parts = hidden_states.split([len(hidden_states) - sum(sizes), *sizes])
            for read, part in zip(plan.prompt_reads, parts, strict=True):
                if read.take is not None:
                    read.take(part)
                else:
                    head = functools.partial(self._head_of, plan.chunks[read.chunk_index])
                    read_prompt(self._model.kernels, head, read.job, read.positions, part)
        slots = self._wanted_slots and self._wanted_slots[: len(hidden_states)]
        return Forward(self._logits(hidden_states, slots), hidden_states)

    def sample(self, plan: SchedulerOutput, forward: Forward) -> PendingSamples:
        if any(chunk.num_drafted for chunk in plan.chunks):
            rows, pending = verify(self._sampler, plan, forward)
            self._last_samples = (rows, pending.token_ids)
            return pending
        chunks = [chunk for chunk in plan.chunks if chunk.samples]
        rows = self._sampled_rows.fill([chunk.row for chunk in chunks])
        positions = self._sampled_positions.fill([c.position + len(c.token_ids) for c in chunks])
        special = {}
        if plan.special:
            indices = [index for index, chunk in enumerate(plan.chunks) if chunk.samples]
            sequences = enumerate(map(plan.special.get, indices))
            special = {line: s for line, s in sequences if s is not None and not s.has_ended}
        pending = self._sampler.sample(forward, rows, positions, plan.wants_log_probs, special)
        self._last_samples = (rows, pending.token_ids)
        return pending

    def capture_graphs(self) -> list[tuple[int, int | None]]:
        if self._model.kernels.device.type == "cpu":
            return []
        # The largest comes first, so that the others fit in the memory that it leaves.
        slots = list[int | None]((0, None) if self._loras else (None,))
        graphs = list(itertools.product(reversed(self._recorded_sizes.sizes), slots))
        for size, slot in graphs:
            if (size, 0, slot is not None) not in self._recordings:
                self.forward(SchedulerOutput([replace(_PADDING_CHUNK, lora_slot=slot)] * size))
        return graphs

    def forget_graphs(self) -> None:
        self._recordings.clear()

    def check_device(self) -> None:
        """After an illegal access, CUDA fails every call."""
        self._rows.last_sampled.sum().item()

    # A rank among others overrides these three.

    def _take_inputs(self, token_ids: Tensor) -> Tensor | None:
        """Returns the memory that the previous stage's residual will be in."""
        return None

    def _run(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    def _logits(self, hidden_states: Tensor, lora_slots: list[int]) -> Tensor:
        """There is a slot for each line, or none at all."""
        if self._loras is None or not lora_slots:
            return self._model.logits(hidden_states)
        return self._model.logits(hidden_states, self._loras.for_head(lora_slots))

    def _head_of(self, chunk: Chunk, hidden_states: Tensor) -> Tensor:
        slots = [] if chunk.lora_slot is None else [chunk.lora_slot] * len(hidden_states)
        return self._logits(hidden_states, slots)

    def _apply(self, plan: SchedulerOutput) -> None:
        self._rows.start_rows(plan.new_rows)
        self._rows.update_tables(plan.table_updates)
        if plan.lora_loads and self._loras is not None:
            self._loras.load(plan.lora_loads)
        for group, source, destination, dp_rank in plan.block_copies:
            if dp_rank == self._dp_rank:
                self._kv[group].blocks[destination] = self._kv[group].blocks[source]

    def _compute(self, plan: SchedulerOutput) -> Tensor:
        """The hidden states of the lines to sample from, and then of the positions read."""
        self._apply(plan)
        chunks, sizes = plan.chunks, self._recorded_sizes
        if self._cross is not None:
            chunks = self._cross.store(chunks)
        has_loras = any(chunk.lora_slot is not None for chunk in chunks)
        is_decode = all(
            len(chunk.token_ids) == 1 + chunk.num_drafted and chunk.samples and not chunk.virtual
            for chunk in chunks
        )
        num_drafted = sum(chunk.num_drafted for chunk in chunks)
        size = sizes.size_for(len(chunks), num_drafted)
        if (
            size is None
            or not is_decode
            or plan.is_eager
            or plan.prompt_reads
            or (self._cross and has_masks(chunks))
        ):
            compute = self._load_inputs(plan, chunks, has_loras)
            return self._run(
                self._model.kernels.capture(compute) if sizes.captures_others else compute
            )
        padding = [_PADDING_CHUNK] * (size - len(chunks))
        compute = self._load_inputs(plan, chunks + padding, has_loras)
        # Without the logits, or each would hold on to its own.
        if (shape := (size, num_drafted, has_loras)) not in self._recordings:
            self._recordings[shape] = self._model.kernels.capture(compute)
        hidden_states = self._run(self._recordings[shape])
        return hidden_states[: len(chunks)] if padding else hidden_states

    def _load_inputs(
        self, plan: SchedulerOutput, chunks: list[Chunk], has_loras: bool
    ) -> Callable[[], Tensor]:
        """Fill the fixed buffers. Returns the forward pass over them."""
        ids, positions, rows, starts, wanted = [], [], [], [0], []
        for chunk in chunks:
            ids += chunk.token_ids
            if (length := len(chunk.token_ids)) == 1:
                positions.append(chunk.position)
                rows.append(chunk.row)
            else:
                positions += range(chunk.position, chunk.position + length)
                rows += [chunk.row] * length
            if chunk.num_drafted:
                wanted += range(len(ids) - length, len(ids))
            elif chunk.samples:
                wanted.append(len(ids) - 1)
            starts.append(len(ids))
        for index, _, read, _ in plan.prompt_reads:
            shift = starts[index] - chunks[index].position
            wanted += range(read.start + shift, read.stop + shift)

        embeddings = gather_embeddings(chunks, starts, self._model.kernels.device)
        token_ids, token_rows = self._token_ids.fill(ids), self._token_rows.fill(rows)
        if LAST_SAMPLED in ids:
            self._insert_last_samples(token_ids, token_rows)
        rotations = positions[:] if plan.position_ids else positions
        for index, position_ids in plan.position_ids.items():
            rotations[starts[index] : starts[index + 1]] = position_ids
        angles = embeddings and grid_angles(self._model, chunks, starts, rotations)
        if angles is not None:
            rotations = list(range(len(ids)))
        own_ids = position_ids = self._position_ids.fill(rotations)
        own = None
        if not self._has_all_rows:
            own, starts = self._own_part(chunks, starts)
            positions, token_rows, own_ids = positions[own], token_rows[own], position_ids[own]
        layout = (self._positions.fill(positions), token_rows, self._query_starts.fill(starts))
        num_decodes = sum(start == index for index, start in enumerate(starts)) - 1
        batches = [
            PagedBatch(kv, tables, *layout, num_decodes, own_ids)
            for kv, tables in zip(self._kv, self._rows.block_tables, strict=True)
        ]
        wanted_tokens, residual = self._wanted_tokens.fill(wanted), self._take_inputs(token_ids)
        spans = self._cross and self._cross.spans(chunks, layout[0])
        loras, lora_rows, self._wanted_slots = None, None, []
        if self._loras and has_loras:
            slots = slots_of_tokens(chunks)
            self._wanted_slots = [slots[index] for index in wanted]
            loras = self._loras.batches(slots, self._wanted_slots)
            lora_rows = self._loras.rows(slots, token_ids)
        rare = own, residual, loras, embeddings, angles, spans, self._most_mlp_tokens, lora_rows
        inputs = Inputs(token_ids, position_ids, batches, wanted_tokens, *rare)
        return functools.partial(self._model.forward, inputs)

    def _own_part(self, chunks: list[Chunk], starts: list[int]) -> tuple[slice, list[int]]:
        """This rank's tokens, and where its chunks start among them. Chunks come rank by rank."""
        first, end = (
            bisect.bisect_left(chunks, row, key=lambda chunk: chunk.row)
            for row in (self._own_rows.start, self._own_rows.stop)
        )
        own = slice(starts[first], starts[end])
        return own, [start - own.start for start in starts[first : end + 1]]

    def _insert_last_samples(self, token_ids: Tensor, token_rows: Tensor) -> None:
        """Only the last step can still be in flight, so every `LAST_SAMPLED` is one of its."""
        by_row = self._rows.last_sampled
        if self._last_samples is not None:
            rows, samples = self._last_samples
            by_row[rows] = samples
        torch.where(token_ids == LAST_SAMPLED, by_row[token_rows], token_ids, out=token_ids)
