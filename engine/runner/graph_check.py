"""Comparing each CUDA graph's replay with the eager step, after the warm-up and before requests."""

import logging
import time

import numpy as np
import torch
from torch import Tensor

from splitserve.v1.adapters_pb2 import AdapterWeights

from ...core.utils.errors import SetupError
from ...core.utils.tensors import to_tensor
from ...kernels.interface import PADDING
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ...models.weights.lora import lora_targets
from ..types.runner import Runner
from ..types.scheduler_output import Chunk, ChunkStates, Encoded, LoraLoad, SchedulerOutput
from . import warm_up

logger = logging.getLogger(__name__)

# Both steps launch the same kernels, but a library may add in another order inside a graph. That
# can tip a row's choice of experts, whereas a graph that is wrong spoils most rows.
_TOLERANCE = 0.05  # of a row's length
_LEAST_SHARE_CLOSE = 0.9


def check_graphs(runner: Runner, model: Model) -> None:
    """Raises a `SetupError` for the first that differs."""
    start_s, graphs = time.monotonic(), runner.capture_graphs()
    if not graphs:
        return
    assert isinstance(model, Decoder)  # no other model can be captured
    for slot in {slot for _, slot in graphs if slot is not None}:
        runner.prepare(SchedulerOutput(lora_loads=[LoraLoad(slot, _random_lora(model))]))
    for number, (size, slot) in enumerate(graphs, start=1):
        chunks = _chunks(model, range(number, number + size), slot)
        replayed, eager = (
            warm_up.run_step(runner, SchedulerOutput(chunks, is_eager=is_eager))
            .hidden_states.float()
            .cpu()
            for is_eager in (False, True)
        )
        if not _agree(replayed, eager):
            raise SetupError(
                f"On the {torch.cuda.get_device_name()}, the CUDA graph for a batch of {size}"
                f"{'' if slot is None else ' with LoRAs'} does not give what the same step does "
                "without it. Set cuda_graph_config to null, which serves more slowly."
            )
    duration_s = time.monotonic() - start_s
    logger.info(
        "The graphs passed %d checks against eager steps in %.1f s.", len(graphs), duration_s
    )


def _chunks(model: Decoder, token_ids: range, slot: int | None) -> list[Chunk]:
    """The last has a position, and reads the warm-up's KV and state. The rest are padding."""
    vocab_size = model.dimensions.vocab_size
    chunks = [Chunk(0, PADDING, [each % vocab_size], True, lora_slot=slot) for each in token_ids]
    chunks[-1].position = min(2, model.max_seq_len - 1)
    chunks[-1].states = ChunkStates(source=0, destinations={})
    chunks[-1].encoded = Encoded(1, None) if model.config.cross else None
    return chunks


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    is_close = (replayed - eager).norm(dim=1) <= _TOLERANCE * eager.norm(dim=1)
    is_close |= ~eager.isfinite().all(dim=1)  # made-up tokens may overflow
    return bool(is_close[-1] and is_close.float().mean() >= _LEAST_SHARE_CLOSE)


def _random_lora(model: Decoder) -> bytes:
    """Of rank 1, on the first layer that has each matrix."""
    weights, normal = AdapterWeights(), np.random.default_rng(0).standard_normal
    for target in (each for merged in lora_targets(model.config).values() for each in merged):
        down, up = (to_tensor(normal((1, n))) for n in (target.num_inputs, target.num_outputs))
        place = {"layer": target.layers[0], "module": target.module}
        weights.updates.add(**place, down=down, up=up, scale=target.num_inputs**-0.5)
    return weights.SerializeToString()
