"""The check launches the very kernels that serving does, as Triton tells them apart.

No kernel runs here: each launch is only noted.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import variants
from checked_start import around_launches, checkpoint, start
from engines import encoded_already, new_request, run_requests, worker_settings
from gpu import DEVICE, HAS_FP8, ints
from published import FORMATS
from triton import JITFunction
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from splitserve.client.options import make_request
from splitserve.core.adapters.adapter import Adapter
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.communicators import RankCommunicator
from splitserve.engine.build import allocate_pool, build_engine, build_runners
from splitserve.engine.types.request import AdapterInput
from splitserve.engine.types.scheduler_output import (
    Chunk,
    NewRow,
    SamplingParams,
    SchedulerOutput,
    rows_of,
)
from splitserve.engine.types.sequence import RequestState
from splitserve.entrypoints.worker import rank_setup
from splitserve.kernels.cuda.gemm.tile_shapes import TileChooser, tiles_for
from splitserve.kernels.memory import allocate_staging
from splitserve.kernels.paged_kv import LAYOUTS
from splitserve.models.transformers_backend.parity import ParityCheck
from splitserve.v1.inference_pb2 import ModelInfo
from splitserve.worker.kernel_check import checker
from splitserve.worker.requests.engine_request import make_engine_request

INT8, LORA, DETERMINISTIC = "quantization=int8", "enable_lora=true", "deterministic=true"
SINKS = "kv_cache_config={max_attention_window: [48, 64], sink_token_length: 4, dtype: int8}"
SMALL = ("max_batch_size=4", "max_num_tokens=512", "cuda_graph_config=null")
LENGTHS = (1, 20, 70, 400)


def _dtype_for(family):
    return ["dtype=float32"] * family.startswith(
        ("gemma", "gpt_oss")
    )  # a GPU refuses it in float16


WORKERS = [
    *([family, *_dtype_for(family)] for family in [*variants.DISTINCT, *variants.HYBRIDS]),
    ["wide llama", INT8, LORA, SINKS],
    ["gpt2", DETERMINISTIC, LORA, "dtype=float32", "kv_cache_config.tokens_per_block=128"],
    ["mixtral", "quantization=int4"],
    ["deepseek_v3 in fp8, by block"],
    ["mixtral in gptq, desc_act", DETERMINISTIC],
    ["k-quants"],
    ["nvfp4", DETERMINISTIC],
    ["t5", "dtype=float32"],
    ["whisper", INT8, "kv_cache_config.dtype=int8"],
    ["qwen2_vl"],
    ["gemma4", "dtype=float32"],
    ["transformers", INT8],
]
SWEEP = [
    [name, *_dtype_for(name), *sets]
    for name in (
        *variants.FAMILIES,
        *variants.HYBRIDS,
        *(f"qwen3_moe in {form}" for form in FORMATS),
    )
    for sets in (
        *[[]] * (name in variants.RECOMBINED),
        [LORA],
        [DETERMINISTIC],
        *[[INT8]] * (" in " not in name),
    )
]
SWEEP += [["llama", "kv_cache_config.dtype=fp8"]] * HAS_FP8


@functools.cache
def binder_of(kernel):
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


@contextlib.contextmanager
def noting_launches():
    variants = set()

    def note(kernel, arguments, launch):
        values, kinds, options = binder_of(kernel)(**arguments)
        variants.add((kernel.__name__, *zip(values, kinds, strict=True), *options.items()))
        for name in {"out", "token_ids"} & arguments.keys():  # torch goes on with these
            arguments[name].view(torch.uint8).zero_()

    with around_launches(note):
        yield variants


def checked_at_start(*arguments, **options):
    """The transformers backend also launches kernels while it loads. Those do not count."""
    load = rank_setup.load_model

    def load_and_forget(*given):
        model = load(*given)
        checked.clear()
        return model

    with (
        noting_launches() as checked,
        mock.patch.object(rank_setup, "load_model", load_and_forget),
        mock.patch.object(ParityCheck, "check"),
        mock.patch.object(TileChooser, "not_yet_compiled", return_value=()),  # none is compared
        mock.patch.object(checker, "error_of", return_value=0),
        mock.patch.object(torch, "equal"),
    ):
        return *start(*arguments, **options), checked


def move_blocks(kernels, pools):
    for kv in pools:
        staging = allocate_staging(kv.group.block_size_bytes, torch.device(DEVICE))[None]
        kernels.gather_blocks(kv, ints([0]), staging)
        for layout in LAYOUTS:
            kernels.scatter_blocks(kv, ints([0]), staging, layout)


def every_tile(chooser, x, layer):
    """As on a GPU, where a matrix's first product compiles them."""
    return tiles_for(layer, chooser._is_batch_invariant)


@mock.patch.object(TileChooser, "not_yet_compiled", every_tile)
def serve(model, settings):
    pools = allocate_pool(model, settings, 64, num_states=16)
    with mock.patch("splitserve.engine.build.check_graphs"):
        engine = build_engine(model, pools, settings)
    for index, length in enumerate(min(n, model.max_seq_len - 4) for n in LENGTHS):
        own = {"adapter": AdapterInput(lora=Adapter(b"") if settings.enable_lora else None)}
        if hasattr(model, "config") and model.config.cross and index:
            own["media"] = encoded_already(length - 1, model.config.hidden_size, index == 1)
        sampling = SamplingParams(0.7, 20, 0.9)
        state = new_request([index] * length, 2, sampling, wants_log_probs=True, **own)
        run_requests(engine, [state])
    engine.add_request(new_request([8] * 3, 1))  # so that the first beam's line is unaligned
    for length, options in (
        (3, {"beam_width": 2, "repetition_penalty": 2}),
        (3, {"n": 2, "temperature": 1, "repetition_penalty": 2}),
        (3, {"external_draft_tokens_config": {"tokens": [9], "acceptance_threshold": 0.5}}),
        (20, {"prompt_logprobs": 1}),
    ):
        request = make_request([9] * length, {"max_tokens": 3, "seed": 0} | options)
        engine.add_request(
            RequestState(make_engine_request(request, 0, ModelInfo(vocab_size=300), {}))
        )
        run_requests(engine, [])
    move_blocks(model.kernels, pools)


@pytest.mark.parametrize(
    "worker",
    [*WORKERS, *(pytest.param(each, marks=pytest.mark.release) for each in SWEEP)],
    ids=" ".join,
)
def test_it_launches_what_an_engine_does_and_nothing_else(worker):
    model, settings, checked = checked_at_start(checkpoint(worker[0]), *SMALL, *worker[1:])
    with noting_launches() as served:
        serve(model, settings)
    assert served == checked


def test_it_launches_what_a_draft_model_does():
    draft = f"decoding_type: DraftTarget, speculative_model: {checkpoint('gemma2')}"
    sets = (
        *SMALL,
        LORA,
        "dtype=float32",
        f"speculative_config={{{draft}, adaptive_draft_len: false}}",
    )
    model, settings, checked = checked_at_start(checkpoint("llama"), *sets)
    with noting_launches() as served:
        serve(model, settings)
    assert served <= checked
    assert any(name == "_rescale" for name, *_ in served)  # which only the draft has


@pytest.mark.parametrize(
    ("name", "sets"),
    [
        ("qwen2", ["tensor_parallel_size=2", "pipeline_parallel_size=2", LORA]),
        ("qwen3_next", ["tensor_parallel_size=4"]),
        ("qwen3_moe", ["tensor_parallel_size=2", "enable_attention_dp=true", LORA]),
    ],
)
def test_each_rank_launches_what_it_will_serve_with_and_waits_for_no_other(name, sets):
    sets = [*SMALL, *sets, "max_num_tokens=401"]  # so that a slice of the tokens is unaligned
    for shard in worker_settings(*sets).layout.shards():
        group = mock.Mock(Collectives, shard=shard, **{"sum.side_effect": lambda x: x})
        model, settings, checked = checked_at_start(checkpoint(name), *sets, group=group)
        assert not group.mock_calls
        pools = allocate_pool(model, settings, 1)
        communicator = RankCommunicator(model, settings, group)
        (runner,) = build_runners(model, pools, settings, shard, [communicator])
        rows = [rows_of(rank, 4).start for rank in range(shard.layout.num_dp_ranks)]
        with noting_launches() as served:
            for length in LENGTHS:
                chunks = [Chunk(row, 0, [0] * length, True, lora_slot=0) for row in rows]
                runner.compute(
                    SchedulerOutput(chunks, [NewRow(row, SamplingParams(), 0) for row in rows])
                )
            if model.head is not None:
                shape = (1, model.dimensions.hidden_size)
                hidden_states = torch.empty(shape, dtype=torch.float16, device=DEVICE)
                communicator.gather_logits(runner.lm_head, hidden_states, [0])
            move_blocks(model.kernels, pools)
        samplers = {each for each in checked if each[0] in ("_sample", "_log_probs")}
        assert served == checked - samplers
        assert bool(samplers) == (shard.rank == 0)
