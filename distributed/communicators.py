"""A step on several ranks. Rank 0 sends it to the others, and is the only one to sample."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from ..core.config.settings import WorkerSettings
from ..engine.runner.communicator import Communicator, LmHead
from ..engine.types.scheduler_output import SchedulerOutput
from ..models.layers.model import Model
from .collectives import Collectives
from .connection import encode
from .rank_group import RankGroup


class RankCommunicator(Communicator):
    def __init__(self, model: Model, settings: WorkerSettings, collectives: Collectives) -> None:
        shard, layout = collectives.shard, settings.layout
        self._model = model
        self._collectives = collectives
        self._is_last_stage = shard.stage == layout.pipeline_size - 1
        # With overlap, a step's tokens may be on rank 0's device and nowhere else.
        self._shares_tokens = layout.pipeline_size == 1 and not settings.disable_overlap_scheduler
        self._residuals: Tensor | None = None  # at a fixed address, for graphs
        self._residual: Tensor | None = None
        if shard.stage > 0:
            shape = (settings.max_num_tokens * layout.num_dp_ranks, model.dimensions.hidden_size)
            self._residuals = torch.zeros(shape, device=model.kernels.device)

    def share_inputs(self, token_ids: Tensor) -> Tensor | None:
        if self._shares_tokens:
            self._collectives.share(token_ids)
        if self._residuals is not None:
            self._residual = self._residuals[: len(token_ids)]
        return self._residual

    def run_stage(self, forward: Callable[[], Tensor]) -> Tensor:
        if self._residual is not None:
            self._collectives.receive(self._residual)
        output = forward()
        if not self._is_last_stage:
            self._collectives.send(output)
        return output

    def gather_logits(self, lm_head: LmHead, hidden: Tensor, slots: list[int]) -> Tensor | None:
        """Rank 0 shares its hidden states, and alone gets the logits."""
        self._collectives.share(hidden)
        own = lm_head(hidden, slots)
        return self._collectives.join_columns(own, self._model.dimensions.vocab_size)


class LeaderCommunicator(RankCommunicator):
    """Ranks that a failure has left out of step cannot go on, so any failure ends the worker."""

    def __init__(
        self,
        model: Model,
        settings: WorkerSettings,
        collectives: Collectives,
        rank_group: RankGroup,
        runner_index: int,
    ) -> None:
        """`runner_index` is 1 for a draft model's runner."""
        super().__init__(model, settings, collectives)
        self._rank_group = rank_group
        self._runner_index = runner_index
        self._own_stage = range(1, settings.layout.tensor_size)
        self._earlier_stages = range(settings.layout.tensor_size, settings.layout.num_ranks)
        self._num_announced = 0

    def announce(self, step: SchedulerOutput) -> None:
        self._num_announced += 1
        self._send(step, self._earlier_stages)

    def prepare(self, step: SchedulerOutput) -> None:
        self._send(replace(step, chunks=[]), [*self._own_stage, *self._earlier_stages])

    def in_step(self, step: SchedulerOutput) -> AbstractContextManager[object]:
        """Its own stage gets a step only now, and so is free to help with any logits."""
        if not self._num_announced:
            self.announce(step)
        self._num_announced -= 1
        self._send(step, self._own_stage)
        return self._rank_group.in_step()

    def logits(self, lm_head: LmHead, hidden_states: Tensor, lora_slots: list[int]) -> Tensor:
        if not self._own_stage:
            return lm_head(hidden_states, lora_slots)
        if not len(hidden_states):
            return hidden_states.new_empty(0, self._model.dimensions.vocab_size)
        dtype_name = str(hidden_states.dtype).removeprefix("torch.")
        arguments = self._runner_index, tuple(hidden_states.shape), dtype_name, lora_slots
        self._rank_group.send(encode(logits=arguments), self._own_stage)
        with self._rank_group.in_step():
            logits = self.gather_logits(lm_head, hidden_states, lora_slots)
        assert logits is not None
        return logits

    def _send(self, step: SchedulerOutput, ranks: Iterable[int]) -> None:
        """New rows are left out, since they are only for sampling."""
        if ranks:
            command = encode(step=(self._runner_index, replace(step, new_rows=[])))
            self._rank_group.send(command, ranks)
