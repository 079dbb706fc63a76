"""The speculator that the settings ask for."""

from ...core.config.settings import WorkerSettings
from ...kernels.paged_kv import PagedKv
from ...models.layers.model import Model
from ..types.scheduler_output import StepRunner
from .costs import StepCosts, time_steps
from .draft_model import ModelDrafter
from .drafter import Drafter
from .lengths import AdaptiveLengths, FixedLengths
from .ngram import NgramDrafter
from .speculator import DraftingSpeculator, Speculator

_UNTIMED = StepCosts(float, float)


def build_speculator(
    model: Model, kv: list[PagedKv], settings: WorkerSettings, runners: list[StepRunner]
) -> Speculator:
    """`runners` are the model's, and its draft model's if it has one."""
    config, vocab_size = settings.speculative_config, model.dimensions.vocab_size
    if config.decoding_type is None:
        return Speculator()
    has_graphs = model.kernels.device.type == "cuda" and settings.cuda_graph_config is not None
    costs = [
        time_steps(runner, settings, model.max_seq_len, has_graphs)
        if config.adaptive_draft_len
        else _UNTIMED
        for runner in runners
    ]
    drafter: Drafter = NgramDrafter(vocab_size)
    if config.decoding_type == "DraftTarget":
        first_group = sum(not each.group.is_draft for each in kv)
        drafter = ModelDrafter(
            runners[1], costs[1], first_group, vocab_size, settings.max_num_tokens
        )
    lengths = AdaptiveLengths(costs[0]) if config.adaptive_draft_len else FixedLengths()
    return DraftingSpeculator(drafter, lengths, config.max_draft_len, runners[0].pulse)
