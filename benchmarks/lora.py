"""Eight LoRAs in one batch, against the base model. Exits with 1 if a target is missed."""

import sys

import numpy as np
from report import Targets, describe_machine
from turns import Contender, make_engine, race

from splitserve.core.adapters.adapter import Adapter
from splitserve.core.utils import machine
from splitserve.core.utils.tensors import to_tensor
from splitserve.engine.engine import Engine
from splitserve.engine.types.request import AdapterInput, EngineRequest
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.decoder_config import DecoderConfig
from splitserve.models.loader.load import load_model
from splitserve.models.weights.lora import lora_targets
from splitserve.v1.adapters_pb2 import AdapterWeights

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NUM_ADAPTERS = 8
CASES = [(8, 8), (16, 8), (16, 32), (64, 8)]  # the rank, and the streams
HIGHEST_WITH_A_TARGET = 16


def random_lora(config: DecoderConfig, rank: int, seed: int) -> Adapter:
    """On all seven matrices of every layer."""
    random, weights = np.random.default_rng(seed), AdapterWeights()
    for target in (target for each in lora_targets(config).values() for target in each):
        for layer in target.layers:
            down, up = (
                to_tensor(0.02 * random.standard_normal((rank, size), np.float32))
                for size in (target.num_inputs, target.num_outputs)
            )
            weights.updates.add(layer=layer, module=target.module, down=down, up=up, scale=1)
    return Adapter(weights.SerializeToString())


def compare(engines: list[Engine], loras: list[Adapter], num_streams: int) -> list[Contender]:
    base, adapted = map(Contender, engines)
    prompts = [list(range(100 + i, 132 + i)) for i in range(num_streams)]
    with_loras = [
        EngineRequest(prompt, 64, adapter=AdapterInput(lora=loras[index % NUM_ADAPTERS]))
        for index, prompt in enumerate(prompts)
    ]
    race({base: [EngineRequest(prompt, 64) for prompt in prompts], adapted: with_loras})
    return [base, adapted]


def main() -> int:
    print(describe_machine())
    model = load_model(find_checkpoint(MODEL), select_kernels("auto", machine.num_cores()))
    engines, targets = [make_engine(model) for _ in range(2)], Targets()
    for rank, num_streams in CASES:
        loras = [random_lora(model.config, rank, seed) for seed in range(NUM_ADAPTERS)]  # pyright: ignore[reportAttributeAccessIssue]
        first_base, first = compare(engines, loras, num_streams)
        base, adapted = compare(engines, loras, num_streams)
        title = f"Rank {rank}, {num_streams} streams"
        share = adapted.tokens_per_s / base.tokens_per_s
        print(
            f"{title}: {share:.0%} of {base.tokens_per_s:.1f} tokens/s, "
            f"{base.total_s / adapted.total_s:.0%} with the prompts, and "
            f"{first_base.total_s / first.total_s:.0%} with the loading of slots too."
        )
        if rank <= HIGHEST_WITH_A_TARGET:
            targets.at_least(title, 100 * share, 85, "%")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
