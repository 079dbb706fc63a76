"""How a runner works with a worker's other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from ..types.scheduler_output import SchedulerOutput

LmHead = Callable[[Tensor, list[int]], Tensor]
"""From hidden states, and a LoRA slot for each or none at all, to this rank's logits."""


class Communicator:
    """This one is for a worker with a single rank."""

    def announce(self, step: SchedulerOutput) -> None:
        """Send a step to the earlier pipeline stages."""

    def prepare(self, step: SchedulerOutput) -> None:
        """Have all ranks apply a step's changes, and compute nothing."""

    def in_step(self, step: SchedulerOutput) -> AbstractContextManager[object]:
        """Around a forward pass, which all ranks then take part in."""
        return nullcontext()

    def share_inputs(self, token_ids: Tensor) -> Tensor | None:
        """Returns the memory that the previous stage's residual will be in."""
        return None

    def run_stage(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward()

    def logits(self, lm_head: LmHead, hidden_states: Tensor, lora_slots: list[int]) -> Tensor:
        """Over the whole vocabulary."""
        return lm_head(hidden_states, lora_slots)
