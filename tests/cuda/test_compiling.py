"""Every launch that real models make compiles in bfloat16 for each generation of chip."""

import ast
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from packaging.version import Version
from shapes import SHAPES
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.kernels.cuda.common.chip import Chip
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
OLDEST_TRITON = ROOT / ".venv" / "oldest-triton"  # GPU machines have the one that torch brought
# Compute capability: the most shared memory that one block can have, and its tensor-core opcode.
CHIPS = {
    80: (163 << 10, "mma.sync"),
    90: (227 << 10, "wgmma.mma_async"),
    100: (227 << 10, "tcgen05.mma"),
}
DESKTOP = 89  # with 99 KiB
INT8 = "Llama-3-8B:bfloat16:int8"
WINDOWED = f"{INT8}@4096,4"
HYBRIDS = ["LFM2-1.2B", "Qwen3-Next-80B-A3B", "Nemotron-3-Nano-30B-A3B", "Kimi-Linear-48B-A3B"]
PLAIN = [f"{model}:bfloat16" for model in (*SHAPES, "T5", *HYBRIDS)]
MIXTURES = ["DeepSeek-V3 FP8:bfloat16", "Qwen3-30B-A3B GPTQ:bfloat16"]
GGUF, MXFP4 = "Llama-3-8B Q5_K:bfloat16", "Qwen3-30B-A3B MXFP4:bfloat16"
OTHERS = [
    "Gemma-2-9B:bfloat16@4096,0",  # with its window in every layer
    "Phi-3.5-mini AWQ:bfloat16",
    "Phi-4-mini FP8:bfloat16",
    "GPT-2:bfloat16",
    "Whisper:bfloat16:int8",
    "Mixtral-8x7B:bfloat16:int8",
    "DeepSeek-V2-Lite:bfloat16",
]
NEWER = [f"{model}:bfloat16" for model in ("gpt-oss-20b", "Llama-4-Scout", "Gemma-4-26B-A4B")]
HEADS_OF_512 = ["Gemma-4-E2B:bfloat16", "Gemma-4-E2B:float32"]
# Compiling is slow, so each chip takes one type of KV, and only one takes every family.
CASES = {
    80: [*PLAIN, INT8, *MIXTURES, GGUF, MXFP4, *NEWER],
    90: [*PLAIN, INT8, WINDOWED, *MIXTURES, GGUF, *OTHERS],
    100: [*PLAIN, "Llama-3-8B:bfloat16:fp8", *MIXTURES, GGUF, MXFP4, *NEWER],
    DESKTOP: [PLAIN[0], INT8, *MIXTURES, GGUF, "heads of 256:bfloat16", "heads of 256:float32"],
}
CASES[DESKTOP] += HEADS_OF_512
each_chip = pytest.mark.parametrize(
    ("capability", "version"),
    [
        pytest.param(80, "locked", marks=pytest.mark.release),
        (90, "locked"),
        (90, "oldest"),
        pytest.param(100, "locked", marks=pytest.mark.release),
    ],
)
pytestmark = pytest.mark.platform("interpreter")  # it needs no GPU, and `make test-system` runs it
NEWER_KERNEL = """
import compile_for_chip
import torch
import triton.language as tl

from splitserve.kernels.cuda.common.launch import jit, launch


@jit
def _newer(out):
    at = tl.unsqueeze(tl.arange(0, 16), 0)  # since Triton 3.7
    tl.store(out + at, at)


compile_for_chip.stage["capability"] = 90
launch(_newer, (1,), torch.empty(16, dtype=torch.int32, device="meta"))
"""


def run_compiler(version, *arguments):
    folders = [ROOT / "benchmarks", SUPPORT]
    if version == "oldest":
        assert (OLDEST_TRITON / "triton").is_dir(), "Run `make .venv/oldest-triton/installed`."
        folders.append(OLDEST_TRITON)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@functools.cache
def compile_cases(capability, version):
    cases = [f"{capability}:{case}" for case in CASES[capability]]
    return run_compiler(version, SUPPORT / "compile_for_chip.py", *cases)


def compiled(capability, version="locked"):
    """A report on each kernel. A chip's cases are compiled when a test first asks for them."""
    process = compile_cases(capability, version)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def launched_in_the_source():
    for path in (ROOT / "kernels" / "cuda").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "launch":
                yield node.args[0].id


@each_chip
def test_every_kernel_fits_in_shared_memory_and_all_but_fits_in_registers(capability, version):
    kernels = compiled(capability, version)
    unused = set(launched_in_the_source()) - {kernel["name"] for kernel in kernels}
    assert unused == ({"_narrow_to_fp8"} if capability == 80 else set())
    for kernel in kernels:
        assert kernel["shared_bytes"] <= CHIPS[capability][0], kernel
        assert kernel["spilled_bytes"] <= 64, kernel


@each_chip
def test_attention_and_products_use_tensor_cores_and_wide_asynchronous_loads(capability, version):
    newest = CHIPS[capability][1]
    # The newer instructions take 64 rows and four warps.
    kernels = [
        k for k in compiled(capability, version) if k["rows"] and k["dtype"] != "torch.float32"
    ]
    assert len({kernel["name"] for kernel in kernels}) == 6
    for kernel in kernels:
        opcodes = [newest] if kernel["rows"] >= 64 else ["mma.sync"]
        if "matmul" in kernel["name"] and kernel["rows"] < 64 and kernel["warps"] == 4:
            opcodes = [newest]  # a product's tile is transposed, and has 64 columns
        assert kernel["tensor_cores"] == opcodes, kernel
        assert kernel["wide_async_copies"], kernel


@each_chip
def test_no_step_after_the_warm_up_waits_for_the_compiler(capability, version):
    assert [kernel for kernel in compiled(capability, version) if kernel["when"] != "warm-up"] == []


@each_chip
def test_the_warm_up_compiles_each_int8_tile(capability, version):
    kernels = [
        k for k in compiled(capability, version) if k["case"].startswith("Llama-3-8B:bfloat16:")
    ]
    assert [kernel["rows"] for kernel in kernels if kernel["name"] == "_matmul"] == [16, 64, 128]


def test_the_two_compilers_are_the_installed_triton_and_the_oldest_that_is_allowed():
    floor = re.search(r'"triton>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    (oldest,) = {kernel["triton"] for kernel in compiled(90, "oldest")}
    assert Version(oldest) == Version(floor)
    assert {kernel["triton"] for kernel in compiled(90)} == {triton.__version__}


def test_a_kernel_that_needs_a_newer_triton_fails_only_with_the_oldest(tmp_path):
    (script := tmp_path / "newer.py").write_text(NEWER_KERNEL)
    assert '"name": "_newer"' in run_compiler("locked", script).stdout
    refusal = run_compiler("oldest", script)
    assert refusal.returncode != 0
    assert "no attribute 'unsqueeze'" in refusal.stderr


def test_an_encoders_output_is_multiplied_in_the_models_dtype():
    products = [k for k in compiled(90) if k["name"] == "_matmul" and "Whisper" in k["case"]]
    assert {kernel["dtype"] for kernel in products} == {"torch.bfloat16"}


def test_a_window_recompiles_only_attention():
    names = {kernel["name"] for kernel in compiled(90) if kernel["case"] == WINDOWED}
    assert names == {"_ragged_attention", "_attend_to_split", "_merge_splits"}


def test_fp8_is_refused_on_the_chips_for_which_triton_lacks_it():
    group = CacheGroup(CacheSpec(1, 64, 16, torch.float8_e4m3fn))
    for capability in (80, 86, 89, 90):
        kernels = TritonKernels(torch.device("meta"), False, Chip(capability, 132))
        target = GPUTarget("cuda", capability, 32)
        has_fp8 = "fp8e4nv" in make_backend(target).parse_options({}).supported_fp8_dtypes
        assert has_fp8 == (capability >= 89)
        refusal = pytest.raises(SetupError, match=rf"fp8 needs .* has {capability / 10}. Use int8")
        with contextlib.nullcontext() if has_fp8 else refusal:
            kernels.check_cache(group)
        kernels.check_cache(group.with_spec(dtype=torch.int8))


@pytest.mark.release
def test_the_largest_tiles_fit_on_a_desktop_card():
    assert max(kernel["shared_bytes"] for kernel in compiled(DESKTOP)) <= 99 << 10
