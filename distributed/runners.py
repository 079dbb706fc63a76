"""A step on several ranks. Rank 0 tells the others of it, and is the only one to sample."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..core.config.settings import WorkerSettings
from ..engine.build import lora_config_for, recorded_sizes
from ..engine.runner.model_runner import ModelRunner
from ..engine.types.scheduler_output import Forward, SchedulerOutput
from ..kernels.paged_kv import PagedKv
from ..models.layers.model import Model
from .collectives import Collectives
from .commands import write_plan
from .connection import encode
from .rank_group import RankGroup


class RankRunner(ModelRunner):
    def __init__(
        self, model: Model, kv: list[PagedKv], settings: WorkerSettings, group: Collectives
    ) -> None:
        shard, layout = group.shard, group.shard.layout
        limits = (settings.max_batch_size, settings.max_num_tokens)
        lora = lora_config_for(kv, settings)
        super().__init__(model, kv, *limits, recorded_sizes(model, settings), shard, lora)
        self._group = group
        self._is_last_stage = shard.stage == layout.pipeline_size - 1
        # With overlap, a step's tokens may be on rank 0's device and nowhere else.
        self._shares_tokens = layout.pipeline_size == 1 and not settings.disable_overlap_scheduler
        self._residuals: Tensor | None = None  # at a fixed address, for recorded steps
        self._residual: Tensor | None = None
        if shard.stage > 0:
            shape = (settings.max_num_tokens * layout.num_dp_ranks, model.dimensions.hidden_size)
            self._residuals = torch.zeros(shape, device=model.kernels.device)

    def follow(self, plan: SchedulerOutput) -> None:
        if plan.chunks:
            self._compute(plan)
        else:
            self._apply(plan)

    def help_with_logits(self, num_lines: int, dtype_name: str, lora_slots: list[int]) -> None:
        shape, device = (num_lines, self._model.dimensions.hidden_size), self._model.kernels.device
        hidden_states = torch.empty(shape, dtype=getattr(torch, dtype_name), device=device)
        self._join_logits(hidden_states, lora_slots)

    def _join_logits(self, hidden_states: Tensor, lora_slots: list[int]) -> Tensor | None:
        self._group.share(hidden_states)
        own = super()._logits(hidden_states, lora_slots)
        return self._group.join_columns(own, self._model.dimensions.vocab_size)

    def _take_inputs(self, token_ids: Tensor) -> Tensor | None:
        if self._shares_tokens:
            self._group.share(token_ids)
        if self._residuals is not None:
            self._residual = self._residuals[: len(token_ids)]
        return self._residual

    def _run(self, compute: Callable[[], Tensor]) -> Tensor:
        if self._residual is not None:
            self._group.receive(self._residual)
        output = compute()
        if not self._is_last_stage:
            self._group.send(output)
        return output


class LeadRunner(RankRunner):
    """Ranks that a failure has left out of step cannot go on, so any ends the worker."""

    def __init__(
        self,
        model: Model,
        kv: list[PagedKv],
        settings: WorkerSettings,
        group: Collectives,
        team: RankGroup,
    ) -> None:
        super().__init__(model, kv, settings, group)
        self._team = team
        layout = settings.layout
        self._own_stage = range(1, layout.tensor_size)
        self._earlier_stages = range(layout.tensor_size, layout.num_ranks)
        self._num_announced = 0
        self._is_draft = kv[0].group.is_draft
        self._step_order = "draft_step" if self._is_draft else "step"

    def announce(self, plan: SchedulerOutput) -> None:
        self._num_announced += 1
        if self._earlier_stages:
            self._team.tell(write_plan(plan, self._step_order), self._earlier_stages)

    def prepare(self, plan: SchedulerOutput) -> None:
        self._team.tell(write_plan(replace(plan, chunks=[]), self._step_order))
        super().prepare(plan)

    def forward(self, plan: SchedulerOutput) -> Forward:
        """Its own stage hears of a plan only now, and so is free to help with any logits."""
        if not self._num_announced:
            self.announce(plan)
        self._num_announced -= 1
        if self._own_stage:
            self._team.tell(write_plan(plan, self._step_order), self._own_stage)
        with self._team.in_step():
            return super().forward(plan)

    def _logits(self, hidden_states: Tensor, lora_slots: list[int]) -> Tensor:
        if not self._own_stage:
            return super()._logits(hidden_states, lora_slots)
        if not len(hidden_states):
            return hidden_states.new_empty(0, self._model.dimensions.vocab_size)
        dtype_name = str(hidden_states.dtype).removeprefix("torch.")
        order = encode(logits=(len(hidden_states), dtype_name, lora_slots, self._is_draft))
        self._team.tell(order, self._own_stage)
        with self._team.in_step():
            logits = self._join_logits(hidden_states, lora_slots)
        assert logits is not None
        return logits
