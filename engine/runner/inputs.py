"""Writing a step's inputs into fixed buffers, so that a graph can be replayed on them."""

import bisect

import torch
from torch import Tensor

from ...core.config.parallel import Shard
from ...core.config.settings import LoraConfig
from ...kernels.interface import PagedBatch
from ...kernels.paged_kv import PagedKv
from ...kernels.streams import InputBuffer
from ...models.layers.decoder import Decoder
from ...models.layers.model import Inputs, Model
from ..types.scheduler_output import LAST_SAMPLED, MAX_STEP_DRAFT_TOKENS, Chunk, rows_of
from .adapter_inputs import LoraInputs, gather_embeddings, slots_of_tokens
from .communicator import Communicator
from .encoder_inputs import CrossInputs, grid_angles, last_keys_of
from .row_state import RowState
from .state_inputs import StateInputs


class InputBuilder:
    def __init__(
        self,
        model: Model,
        kv: list[PagedKv],
        max_batch_size: int,
        max_num_tokens: int,
        shard: Shard,
        lora: LoraConfig | None,
    ) -> None:
        """Under attention DP the limits are for each rank, and a step has the chunks of all."""
        self._model, self._kv, device = model, kv, model.kernels.device
        self._own_rows = rows_of(shard.dp_rank, max_batch_size)
        self._has_all_rows = not shard.layout.has_attention_dp
        self._most_mlp_tokens = max_num_tokens
        num_rows = max_batch_size * shard.layout.num_dp_ranks
        num_tokens = max_num_tokens * shard.layout.num_dp_ranks
        widths = [-(-model.max_seq_len // each.group.tokens_per_block) for each in kv]
        self.rows = RowState(num_rows, widths, device)
        self.last_samples: tuple[Tensor, Tensor] | None = None  # the last step's rows and tokens
        self._token_ids, self._positions, self._position_ids, self._token_rows = (
            InputBuffer(num_tokens, device) for _ in range(4)
        )
        self._query_starts = InputBuffer(num_rows + 1, device)
        has_states = any(each.spec.is_recurrent for each in kv)
        self.states = StateInputs(num_rows, num_tokens, device) if has_states else None
        # A token's line may be wanted both to sample from and for the prompt's outputs.
        num_wanted = num_rows + MAX_STEP_DRAFT_TOKENS * shard.layout.num_dp_ranks + num_tokens
        self._wanted_tokens = InputBuffer(num_wanted, device)
        self.wanted_slots: list[int] = []  # of the last step's lines, if any has a LoRA
        self.loras = self.cross = None
        if lora is not None and model.lora_sites:
            self.loras = LoraInputs(model, lora, num_tokens, num_wanted)
        blanked = model.config.blanked_ids if isinstance(model, Decoder) else ()
        self._blanked_ids = torch.tensor(blanked, device=device) if blanked else None
        if isinstance(model, Decoder) and model.config.cross:
            self.cross = CrossInputs(model, kv[0], self.rows.block_tables[0], num_tokens)

    def build(self, chunks: list[Chunk], has_loras: bool, communicator: Communicator) -> Inputs:
        """The wanted lines are those to sample from, and then the prompts' positions to read."""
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
        rotations = positions
        for chunk, start in zip(chunks, starts, strict=False):
            if chunk.prompt_read:
                wanted += range(*(each + start - chunk.position for each in chunk.prompt_read))
            if chunk.position_ids:
                rotations = positions[:] if rotations is positions else rotations
                rotations[start : start + len(chunk.position_ids)] = chunk.position_ids
        embeddings, deepstack = gather_embeddings(chunks, starts, self._model)
        token_ids, token_rows = self._token_ids.fill(ids), self._token_rows.fill(rows)
        if LAST_SAMPLED in ids:
            self._insert_last_samples(token_ids, token_rows)
        if self._blanked_ids is not None:
            token_ids.masked_fill_((token_ids[:, None] == self._blanked_ids).any(1), 0)
        angles = embeddings and grid_angles(self._model, chunks, starts, rotations)
        if angles is not None:
            rotations = list(range(len(ids)))
        own_ids = position_ids = self._position_ids.fill(rotations)
        own, own_chunks = None, chunks
        if not self._has_all_rows:
            own_chunks, own, starts = self._own_part(chunks, starts)
            positions, token_rows, own_ids = positions[own], token_rows[own], position_ids[own]
        layout = (self._positions.fill(positions), token_rows, self._query_starts.fill(starts))
        num_decodes = sum(start == index for index, start in enumerate(starts)) - 1
        states = self.states and self.states.fill(own_chunks)
        last_keys = embeddings and last_keys_of(self._model, own_chunks, starts, positions)
        batches = [
            PagedBatch(kv, tables, *layout, num_decodes, own_ids, states)
            for kv, tables in zip(self._kv, self.rows.block_tables, strict=True)
        ]
        wanted_tokens, residual = (
            self._wanted_tokens.fill(wanted),
            communicator.share_inputs(token_ids),
        )
        spans = self.cross and self.cross.spans(chunks, layout[0])
        loras, lora_rows, self.wanted_slots = None, None, []
        if self.loras and has_loras:
            slots = slots_of_tokens(chunks)
            self.wanted_slots = [slots[index] for index in wanted]
            loras = self.loras.batches(slots, self.wanted_slots)
            lora_rows = self.loras.rows(slots, token_ids)
        rare = own, residual, loras, embeddings, angles, spans, self._most_mlp_tokens, lora_rows
        return Inputs(token_ids, position_ids, batches, wanted_tokens, *rare, deepstack, last_keys)

    def _own_part(
        self, chunks: list[Chunk], starts: list[int]
    ) -> tuple[list[Chunk], slice, list[int]]:
        """This rank's chunks, its tokens, and where the former start. Chunks come rank by rank."""
        first, end = (
            bisect.bisect_left(chunks, row, key=lambda chunk: chunk.row)
            for row in (self._own_rows.start, self._own_rows.stop)
        )
        own = slice(starts[first], starts[end])
        return chunks[first:end], own, [start - own.start for start in starts[first : end + 1]]

    def _insert_last_samples(self, token_ids: Tensor, token_rows: Tensor) -> None:
        """Only the last step can still be in flight, so every `LAST_SAMPLED` is one of its."""
        by_row = self.rows.last_sampled
        if self.last_samples is not None:
            rows, samples = self.last_samples
            by_row[rows] = samples
        torch.where(token_ids == LAST_SAMPLED, by_row[token_rows], token_ids, out=token_ids)
