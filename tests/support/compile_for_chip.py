"""Compiles what real models launch, for chips that are not here: a JSON line for each kernel.

Usage: compile_for_chip.py CAPABILITY:MODEL:DTYPE[:KV_DTYPE][@WINDOW,SINKS] ...

A case that names a KV dtype has int8 weights too. Only plain Llama has graphs: with the shortest
warm-up, the others are the likelier to miss a kernel. Of kernels that are alike, only the first is
compiled, and its figures stand for all.

The engine's own warm-up and steps run on torch's meta device, which has shapes but no data. So
any step that read a value back, or mixed host and device tensors, would fail here too.
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

os.environ |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}

import numpy as np
import torch
import triton
from engines import encoded_already, new_request
from published_shapes import HYBRIDS, PUBLISHED
from real_shapes import model_without_data
from triton.backends.compiler import GPUTarget

from splitserve.core.config.settings import WorkerSettings
from splitserve.core.config.window import Window
from splitserve.engine.build import build_engine, with_defaults_for
from splitserve.engine.sampling import logprobs
from splitserve.engine.sampling.sampler import Sampler
from splitserve.engine.types.sampler_output import OutputOptions
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.kernels.cuda.common.chip import Chip
from splitserve.kernels.interface import PagedBatch, StateBlocks
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kvtransfer.layout import staging
from splitserve.models.layers.common import LayerStep

META = torch.device("meta")
# Kernels that differ only in these differ only in how they work out addresses.
ADDRESSING = {"NUM_HEADS", "NUM_KV_HEADS", "QUERY_SIZE"}
ADDRESSING |= {"HALF_STRIDE", "HEAD_STRIDE", "BLOCK_STRIDE", "TABLE_STRIDE"}

seen, reports, stage = set(), {}, {}
triton.runtime.driver.set_active(
    SimpleNamespace(  # each chip is a device of its own
        get_current_target=lambda: GPUTarget("cuda", stage["capability"], 32),
        get_current_device=lambda: stage["capability"],
        get_current_stream=lambda device: 0,
    )
)
run = triton.JITFunction.run


def compile_only(kernel, *arguments, grid, warmup, **options):
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    assert all(x.is_meta for x in tensors)
    *_, bind = kernel.device_caches[capability := stage["capability"]]
    values, kinds, settings = bind(*arguments, **options)
    kinds = {"name": kernel.__name__, **dict(zip(values, kinds, strict=True)), **settings}
    if (launch := (capability, *kinds.items())) in seen:
        return
    if kernel.__name__ == "_matmul" and stage["has_experts"] and capability != 90:
        return  # the grouped product has the same tiles and the same inner loop
    seen.add(launch)
    likeness = (capability, *(item for item in kinds.items() if item[0] not in ADDRESSING))
    if likeness not in reports:
        reports[likeness] = measure(run(kernel, *arguments, grid=grid, warmup=True, **options))
    own = {"name": kernel.__name__, "rows": options.get("ROWS"), "dtype": str(tensors[0].dtype)}
    print(json.dumps(stage | own | reports[likeness]), flush=True)


def measure(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", cubin.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "triton": triton.__version__,
        "warps": compiled.metadata.num_warps,
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted(
            set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx))
        ),
        "wide_async_copies": len(re.findall(r"cp\.async\.c[ag]\S* .*, (?:0x10|16),", ptx)),
    }


def step_recurrent_layer(model):
    """A hybrid's other layers are like those of the other models, and slow to compile."""
    kv = PagedKv.allocate(model.cache_groups(32)[-1], 2, META)
    for stage["when"], count in (("warm-up", 1), ("serving", 16), ("serving", 17)):
        indices = torch.empty(2 * count, dtype=torch.int32, device=META)[count:]
        batch = PagedBatch(
            kv, *[indices] * 3, indices.new_empty(2), states=StateBlocks(*[indices] * 2)
        )
        x = torch.empty(count, model.config.hidden_size, dtype=model.dtype, device=META)
        model.layers[0].attention(model.kernels, x, LayerStep(None, batch, 0))


triton.JITFunction.run = compile_only
staging.allocate_staging = lambda size, device: torch.empty(size, dtype=torch.uint8, device=META)
logprobs.to_host = lambda tensors: lambda: [torch.zeros(t.shape).int().tolist() for t in tensors]
# The first tokens of n sequences are the one thing that a step reads back at once.
read_as_zeros = mock.patch.object(torch.Tensor, "tolist", lambda t: np.zeros(t.shape, int).tolist())
Sampler._candidates = read_as_zeros(Sampler._candidates)

gc.freeze()  # the compiler makes much garbage, and each collection would go through all of torch
for case in sys.argv[1:]:
    types, _, sizes = case.partition("@")
    capability, name, dtype, *kv_dtype = types.split(":")
    window = Window(*map(int, sizes.split(","))) if sizes else Window()
    has_graphs = name == "Llama-3-8B" and not kv_dtype
    given = (
        WorkerSettings(enable_lora=True) if has_graphs else WorkerSettings(cuda_graph_config=None)
    )
    chip = Chip(int(capability), num_multiprocessors=132)  # an H100's
    backends = [TritonKernels(META, is_deterministic, chip) for is_deterministic in (False, True)]
    num_layers = None if name in PUBLISHED.keys() - HYBRIDS.keys() else 2  # to have every kind
    model = model_without_data(
        name, backends[0], getattr(torch, dtype), "int8" if kv_dtype else None, num_layers
    ).with_windows(lambda layer, window=window: window)
    for kernels in backends:
        stage = {"capability": chip.capability, "case": case.partition(":")[2], "when": "warm-up"}
        stage["is_deterministic"] = kernels.is_batch_invariant
        stage["has_experts"] = bool(model.expert_loads)
        model = replace(model, kernels=kernels)
        if name in HYBRIDS:
            step_recurrent_layer(model)
            break
        settings = with_defaults_for(kernels, given)
        groups = model.cache_groups(32, *kv_dtype)
        for group in groups:
            kernels.check_cache(group)
        pools = [PagedKv.allocate(group, 2000, META) for group in groups]
        engine = build_engine(model, pools, settings)
        staging.Staging(pools, kernels, max_tokens=2048)

        stage["when"] = "serving"
        for index, length in enumerate([1, 16, 17, 5000, 5000, *[40] * 30]):
            sampling = SamplingParams(0.7, 20, 0.9) if index % 2 else SamplingParams()
            max_tokens = 2 + (index if has_graphs else index // 4)
            own = {"token_outputs": OutputOptions(num_top=index) if index in (3, 15) else None}
            if model.config.cross and length > 1:
                own["media"] = encoded_already(length - 1, model.config.hidden_size, index == 2)
            engine.add_request(
                new_request([index] * length, max_tokens, sampling, wants_log_probs=True, **own)
            )
            if index % 3 == 0:
                engine.step()
        while engine.step():
            pass
