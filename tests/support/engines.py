"""Real engines in this process."""

import numpy as np

from splitserve.core.config.loading import load_settings
from splitserve.core.utils.tensors import to_tensor
from splitserve.engine.build import allocate_kv, build_engine
from splitserve.engine.runner.graphs import CPU_SIZES
from splitserve.engine.runner.model_runner import ModelRunner
from splitserve.engine.types.multimodal import MultimodalInput
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.scheduler_output import (
    Chunk,
    ChunkStates,
    NewRow,
    SamplingParams,
    SchedulerOutput,
    TableUpdate,
)
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.cpu.native import usable_instruction_sets
from splitserve.kernels.interface import NO_STATE
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import load_model
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import MediaInfo

NATIVE_KERNELS = [f"cpu-{name}" for name in usable_instruction_sets()]


def load(model, kernels="auto", dtype="auto", num_threads=1, quantization=None, **options):
    """`kernels` is a backend, or the name of one on the CPU."""
    kernels = select_kernels(kernels, num_threads) if isinstance(kernels, str) else kernels
    return load_model(
        find_checkpoint(str(model)), kernels, dtype, quantization=quantization, **options
    )


def worker_settings(*sets):
    return load_settings(sets=sets).workers["mixed"]


def make_engine(model, *sets):
    settings = worker_settings("kv_cache_config.max_tokens=8192", *sets)
    model = model.with_windows(settings.kv_cache_config.window_of)
    return build_engine(model, allocate_kv(model, settings), settings)


def encoded_already(length, hidden_size, has_mask):
    request = Request(input_token_ids=[1] * length + [0])
    request.multimodal_input.multimodal_positions.append(0)
    request.multimodal_input.multimodal_lengths.append(length)
    request.multimodal_input.multimodal_hashes.append(b"%32d" % length)
    if has_mask:
        request.cross_attention_mask.CopyFrom(to_tensor(np.ones((1, length), np.int32)))
    media = MultimodalInput(request, MediaInfo(placeholder_id=1, decoder_start_ids=[0]))
    media.rows[0] = np.zeros((length, hidden_size), np.float32)
    return media


def new_request(*args, **fields):
    """As the engine takes one in. The arguments are those of `EngineRequest`."""
    return RequestState(EngineRequest(*args, **fields))


def run_requests(engine, states):
    """Each request's tokens and log-probs."""
    for state in states:
        engine.add_request(state)
    while engine.step():
        pass
    sequences = [state.sequences[0] for state in states]
    assert all(sequence.has_ended for sequence in sequences)
    for state in states:
        engine.remove_request(state)
    return [(s.token_ids[s.prompt_len :], s.log_probs) for s in sequences]


def logits_after(model, token_ids, num_last, sizes=CPU_SIZES):
    """Logits at the last `num_last` positions: one prefill, and then a token at a time."""
    num_blocks = -(-len(token_ids) // 32)
    groups, blocks = model.cache_groups(32), list(reversed(range(num_blocks)))
    pools = [PagedKv.allocate(group, num_blocks, model.kernels.device) for group in groups]
    runner = ModelRunner(model, pools, max(sizes.sizes), len(token_ids), sizes)
    split = len(token_ids) - num_last + 1

    def chunk(start, end):
        states = ChunkStates(0 if start else NO_STATE, {end: 0})
        return Chunk(0, start, token_ids[start:end], True, states=states)

    prefill = SchedulerOutput(
        chunks=[chunk(0, split)],
        new_rows=[NewRow(0, SamplingParams(), 0)],
        table_updates=[
            TableUpdate(i, 0, 0, blocks) for i, g in enumerate(groups) if not g.spec.is_recurrent
        ],
    )
    steps = [SchedulerOutput([chunk(i, i + 1)]) for i in range(split, len(token_ids))]
    return [runner.forward(step).logits[0].float().cpu() for step in (prefill, *steps)]
