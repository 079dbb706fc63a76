"""The speculator that the settings ask for."""

from ...core.config.settings import WorkerSettings
from ...kernels.paged_kv import PagedKv
from ...models.layers.model import Model
from ..types.runner import Runner
from .costs import StepCosts, time_steps
from .draft_model import ModelDrafter
from .drafter import Drafter
from .lengths import AdaptiveLengths, FixedLengths
from .ngram import NgramDrafter
from .speculator import Speculator

_UNTIMED = StepCosts(float, float)


def build_speculator(
    model: Model, kv: list[PagedKv], settings: WorkerSettings, runners: list[Runner]
) -> Speculator | None:
    """`runners` are the model's, and its draft model's if it has one."""
    config, vocab_size = settings.speculative_config, model.dimensions.vocab_size
    if config.decoding_type is None:
        return None
    has_graphs = model.kernels.device.type == "cuda" and settings.cuda_graph_config is not None
    costs = [
        time_steps(runner, settings, model.max_seq_len, has_graphs)
        if config.adaptive_draft_len
        else _UNTIMED
        for runner in runners
    ]
    drafter: Drafter = NgramDrafter(vocab_size)
    if config.decoding_type == "DraftTarget":
        sizes = {i: each.group.tokens_per_block for i, each in enumerate(kv) if each.group.is_draft}
        drafter = ModelDrafter(runners[1], costs[1], sizes, vocab_size, settings.max_num_tokens)
    lengths = AdaptiveLengths(costs[0]) if config.adaptive_draft_len else FixedLengths()
    return Speculator(drafter, lengths, config.max_draft_len, runners[0].heartbeat)
