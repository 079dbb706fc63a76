"""Families against the machine's limits and transformers. Exits with 1 if a target is missed.

Each model has a few layers of a published shape, random bfloat16 weights and a small vocabulary.
A hybrid has three recurrent layers and one with attention. The arithmetic limit counts only the
matrices and attention, so all of a scan's time counts against it. gpt-oss's experts are in MXFP4,
which transformers widens to bfloat16 on a CPU.
"""

import functools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peers.limits import MachineLimits
from published_shapes import decoder_config, hf_config
from random_engine import Stopwatch, start
from report import Targets
from shapes import RandomWeights
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from splitserve.kernels.interface import NO_STATE, Kernels, PagedBatch, StateBlocks
from splitserve.kernels.paged_kv import PagedKv
from splitserve.models.config.hf_config import HfConfig
from splitserve.models.config.packing import Packing
from splitserve.models.layers.common import LayerStep
from splitserve.models.layers.decoder import Decoder
from splitserve.models.layers.model import Inputs
from splitserve.models.loader.load import build_decoder
from splitserve.models.weights.parameters import Matrix
from splitserve.models.weights.reader import Stored

PROMPT, LONGEST, BLOCK, DECODE_STEPS, VOCAB_SIZE = 2048, 32768, 32, 8, 1024
_LINEAR, _LOCAL, _FULL = "linear_attention", "sliding_attention", "full_attention"
MODELS: dict[str, dict[str, Any]] = {  # with the keys that differ from the published ones
    "Qwen3.5-0.8B": {"layer_types": [_LINEAR] * 3 + [_FULL]},
    "LFM2-1.2B": {"layer_types": ["conv"] * 3 + [_FULL]},
    "Granite-4.0-H-Micro": {"layer_types": [_LINEAR] * 3 + [_FULL]},
    "gpt-oss-20b": {"layer_types": [_LOCAL, _FULL]},
    "Gemma-4-E2B": {"layer_types": [_LOCAL, _FULL, _LOCAL, _LOCAL, _FULL]}
    | {"num_kv_shared_layers": 3, "vocab_size_per_layer_input": VOCAB_SIZE},
    # A token reads as many experts of these 32 as of the published 128.
    "Gemma-4-26B-A4B": {"layer_types": [_LOCAL, _FULL], "num_experts": 32},
}


class RandomMxfp4(RandomWeights):
    """Only the experts' matrices are packed."""

    def __contains__(self, name: str) -> bool:
        return ".experts." in name if name.endswith("_packed") else super().__contains__(name)

    def describe(self, name: str) -> Stored:
        return Stored(torch.bfloat16, (), Path(), range(0))

    def read(self, name: str, *shape: int, **selection: Any) -> Tensor:
        if name.endswith("_packed"):
            return torch.empty(shape, dtype=torch.uint8).copy_(torch.randint(256, shape[1:]))
        if name.endswith("_scale"):
            return torch.full(shape, 120, dtype=torch.uint8)  # 2 ** -7
        return super().read(name, *shape, **selection)


def time_s(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def growth(model: Decoder) -> float:
    """A recurrent layer's time for a chunk of the longest prompt, against that for a first chunk.

    Attention would add its own square. The two take turns, so that noise slows them alike.
    """
    ints = functools.partial(torch.tensor, dtype=torch.int32)
    kv, unread = PagedKv.allocate(model.cache_groups(BLOCK)[-1], 2), ints([0])
    x, layer = torch.randn(PROMPT, model.config.hidden_size), model.layers[0].attention

    def chunk_s(source: int, destination: int) -> float:
        states = StateBlocks(ints([source]), ints([NO_STATE] * (PROMPT - 1) + [destination]))
        batch = PagedBatch(kv, unread, unread, unread, ints([0, PROMPT]), states=states)
        step = LayerStep(Inputs(unread, unread, [batch], unread), batch, 0)
        return time_s(lambda: layer and layer(model.kernels, x, step))

    def ratio() -> float:
        return statistics.mean(chunk_s(0, 0) for _ in range(4)) / chunk_s(NO_STATE, 1)

    return statistics.median(ratio() for _ in range(0, LONGEST, 4 * PROMPT))


def prefill_flop(model: Decoder) -> float:
    """The last layer's MLP and the head take only the last token."""
    c = model.config
    skipped = (
        c.names.embedding,
        c.names.head,
        f"{c.names.layers}.{c.num_layers - 1}.{c.names.mlp}",
    )
    places = (x for name, x in model.parameters.places.items() if not name.startswith(skipped))
    weights = sum(math.prod(place.shape) for place in places if isinstance(place, Matrix))
    scores = len(c.attention_layers) * c.num_heads * c.head_size * (PROMPT + 1)
    return 2 * PROMPT * (weights + scores)


@torch.inference_mode()
def their_steps(hf: HfConfig) -> Iterator[None]:
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(hf, dtype=torch.bfloat16).eval()
    for weight in model.parameters():
        weight.copy_(torch.empty(weight.shape[-1]).uniform_(-0.03, 0.03))  # each row alike
    inputs = {"input_ids": torch.ones(1, 1, dtype=torch.long), "use_cache": True}
    output = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    cache = {name: x for name, x in output.items() if name != "sequences"}
    while True:
        model(**inputs, **cache)
        yield


def decode_bytes(model: Decoder) -> int:
    """What one token reads: the weights but for tables and other experts, and any state."""
    c, groups = model.config, model.cache_groups(BLOCK)
    states = sum(group.block_size_bytes for group in groups if group.spec.is_recurrent)
    tables = c.num_layers * c.per_layer_size + (0 if c.ties_embeddings else c.hidden_size)
    unread = 2 * c.vocab_size * tables
    if e := c.experts:
        others = len(e.layers) * (e.num_experts - e.top_k) * 3 * c.hidden_size * e.intermediate_size
        unread += others * 17 // 32 if c.packing else 2 * others
    return model.parameters.size_bytes - unread + states


def measure(name: str, kernels: Kernels, num_rounds: int, targets: Targets) -> None:
    keys = MODELS[name] | {"num_hidden_layers": len(MODELS[name]["layer_types"])}
    hf = hf_config(name, vocab_size=VOCAB_SIZE, max_position_embeddings=2 * PROMPT, **keys)
    config, weights = decoder_config(hf), RandomWeights(kernels.device, torch.bfloat16)
    if hf.model_type == "gpt_oss":
        config = replace(config, packing=Packing("mxfp4", 32))
        weights = RandomMxfp4(kernels.device, torch.bfloat16)
    model = build_decoder(config, weights, kernels, torch.bfloat16, config.max_positions)
    read_bytes = decode_bytes(model)
    limits, cores = MachineLimits(read_bytes), [*os.sched_getaffinity(0)]
    ours, theirs = Stopwatch(model, 2 * PROMPT), their_steps(hf)

    def decode() -> tuple[float, float]:
        own_s = ours.decode_s()
        their_s = statistics.median(time_s(lambda: next(theirs)) for _ in range(DECODE_STEPS))
        return 100 * read_bytes / own_s / limits.read_bytes_per_s(cores), their_s / own_s

    def prefill() -> float:
        return 100 * prefill_flop(model) / ours.prefill_s(PROMPT) / limits.flop_per_s(cores)

    rounds = [decode() for _ in range(num_rounds)]
    bandwidth, speed_up = map(statistics.median, zip(*rounds, strict=True))
    print(name)
    targets.at_least("  Decode, against the bandwidth limit", bandwidth, 75, "%")
    targets.at_least("  Decode, against transformers", speed_up, 2, "times")
    if config.recurrent:
        arithmetic = statistics.median(prefill() for _ in range(num_rounds))
        targets.at_least("  Prefill of 2,048, against the arithmetic limit", arithmetic, 70, "%")
        targets.at_most("  A recurrent token in 32,768, against 2,048", growth(model), 1.1, "times")


def main() -> int:
    kernels, num_rounds = start(__doc__)
    torch.set_num_threads(1)
    targets = Targets()
    for name in MODELS:
        measure(name, kernels, num_rounds, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
