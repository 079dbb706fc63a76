"""Hybrid models against the machine's limits and transformers. Exits with 1 if a target is missed.

Each has three recurrent layers and one with attention, in a published shape, with random bfloat16
weights and a small vocabulary. The arithmetic limit counts only the matrices and attention, so all
of a scan's time counts against it.
"""

import functools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from peers.limits import MachineLimits
from published_shapes import HYBRIDS, decoder_config, hf_config
from random_engine import Stopwatch, start
from report import Targets
from shapes import random_model
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from splitserve.kernels.interface import NO_STATE, Kernels, PagedBatch, StateBlocks
from splitserve.kernels.paged_kv import PagedKv
from splitserve.models.config.hf_config import HfConfig
from splitserve.models.layers.common import LayerStep
from splitserve.models.layers.decoder import Decoder
from splitserve.models.layers.model import Inputs
from splitserve.models.weights.parameters import Matrix

MODELS = ("Qwen3.5-0.8B", "LFM2-1.2B", "Granite-4.0-H-Micro")
PROMPT, LONGEST, BLOCK, DECODE_STEPS = 2048, 32768, 32, 8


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


def measure(name: str, kernels: Kernels, num_rounds: int, targets: Targets) -> None:
    recurrent = "conv" if HYBRIDS[name]["model_type"] == "lfm2" else "linear_attention"
    layers = {"num_hidden_layers": 4, "layer_types": [recurrent] * 3 + ["full_attention"]}
    hf = hf_config(name, vocab_size=1024, max_position_embeddings=2 * PROMPT, **layers)
    model = random_model(decoder_config(hf), kernels, torch.bfloat16)
    read_bytes = model.parameters.size_bytes + model.cache_groups(BLOCK)[-1].block_size_bytes
    limits, cores = MachineLimits(read_bytes), [*os.sched_getaffinity(0)]
    ours, theirs, rounds = Stopwatch(model, 2 * PROMPT), their_steps(hf), []
    for _ in range(num_rounds):
        arithmetic = prefill_flop(model) / ours.prefill_s(PROMPT) / limits.flop_per_s(cores)
        own_s = ours.decode_s()
        their_s = statistics.median(time_s(lambda: next(theirs)) for _ in range(DECODE_STEPS))
        bandwidth = read_bytes / own_s / limits.read_bytes_per_s(cores)
        rounds.append((100 * bandwidth, their_s / own_s, 100 * arithmetic))
    bandwidth, speed_up, arithmetic = map(statistics.median, zip(*rounds, strict=True))
    print(name)
    targets.at_least("  Decode, against the bandwidth limit", bandwidth, 75, "%")
    targets.at_least("  Decode, against transformers", speed_up, 2, "times")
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
