"""A healthy card passes the check with room to spare, however it rounds."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl
import variants
from checked_start import checkpoint, start
from gpu import HAS_FP8, ON_GPU
from published import FORMATS
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from splitserve.core.config.settings import DEFAULT_MODEL, WorkerSettings
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.kernels.cuda.gemm import packing
from splitserve.kernels.interface import Linear
from splitserve.kernels.memory import CPU
from splitserve.kernels.quantization import KV_SCALE_DTYPE, QuantizedMatrix, dequantize, quantize
from splitserve.kernels.reference import ReferenceKernels
from splitserve.worker.kernel_check import gemm
from splitserve.worker.kernel_check.checker import TOLERANCES, Checker

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # from unwritten rows

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
INT8, LORA, DETERMINISTIC = "quantization=int8", "enable_lora=true", "deterministic=true"
SINKS = "kv_cache_config={max_attention_window: [48], sink_token_length: 4, dtype: int8}"
WORKERS = [
    ["gemma3_text", INT8, LORA, SINKS],
    ["deepseek_v3", DETERMINISTIC],
    ["qwen3_next"],
    ["mixtral in gptq, desc_act", DETERMINISTIC],
    ["t5", "max_seq_len=8", "kv_cache_config.tokens_per_block=128"],
    ["gpt2", "max_seq_len=2", "kv_cache_config.tokens_per_block=16"],
    *[["llama in fp8, by block", DETERMINISTIC, "kv_cache_config.dtype=fp8"]] * HAS_FP8,
]
SWEEP = [
    *(
        [name, f"dtype={dtype}"]
        for name in variants.FAMILIES | variants.HYBRIDS
        for dtype in ("bfloat16", "float32")
    ),
    *([f"qwen3_moe in {form}"] for form in FORMATS),
    *([name, INT8, "kv_cache_config.dtype=int8"] for name in ("mixtral", "whisper", "qwen2_vl")),
    ["transformers", INT8],
    ["llama", "kv_cache_config.tokens_per_block=1024"],
]


def with_margin(factor):
    return mock.patch.dict(TOLERANCES, {dtype: x / factor for dtype, x in TOLERANCES.items()})


@pytest.fixture
def with_bfloat16(monkeypatch):
    """The interpreter keeps it as integers. Here it computes and rounds as a chip does."""
    if ON_GPU:
        return

    def wide(x):
        if not isinstance(x, TensorHandle) or x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(x):
        bits = torch.tensor(x.data).to(BF16).view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def in_float32(name, gives_bfloat16):
        plain = getattr(InterpreterBuilder, name)

        def method(builder, *args):
            if not gives_bfloat16(*args):
                return plain(builder, *map(wide, args))
            return rounded(plain(builder, *map(wide, args)) if name == "binary_op" else args[0])

        monkeypatch.setattr(InterpreterBuilder, name, method)

    in_float32("cast_impl", lambda x, dtype: dtype.scalar == tl.bfloat16)
    in_float32("binary_op", lambda a, b, op: a.dtype.scalar == tl.bfloat16)
    in_float32("create_dot", lambda *_: False)
    monkeypatch.setattr(TritonKernels, "check_model", lambda *_: None)


@pytest.mark.parametrize(
    "worker",
    [*WORKERS, *(pytest.param(each, marks=pytest.mark.release) for each in SWEEP)],
    ids=" ".join,
)
def test_right_kernels_pass_with_half_the_tolerance(worker, with_bfloat16, caplog):
    with with_margin(2), caplog.at_level("INFO", "splitserve"):
        start(checkpoint(worker[0]), "dtype=bfloat16", *worker[1:])
    assert "The kernels passed" in caplog.text


@pytest.mark.release
@pytest.mark.parametrize("sets", [[], ["dtype=float16"], [INT8, "kv_cache_config.dtype=int8"]])
def test_a_real_checkpoint_passes_with_a_third_of_the_tolerance(sets, with_bfloat16, caplog):
    with with_margin(3), caplog.at_level("INFO", "splitserve"):
        start(DEFAULT_MODEL, "dtype=bfloat16", *sets)
    assert "The kernels passed" in caplog.text


# What the interpreter does not do, as a chip or cuBLAS may, on the longest sums of real models.


def outlying(rows, columns):
    """Heavy tails, rows and columns of 100 times the rest, and rows that were never trained."""
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(3.0).sample((rows, columns)) / columns**0.5
    weight[1] *= 100
    weight[:, 2] *= 100
    weight[3], weight[4] = 0, weight[4] * 1e-21
    return weight


def in_fp8(weight):
    values, scales = quantize(weight, FP8, torch.float32)
    matrix = QuantizedMatrix(values, scales[:, None], weight.shape[1])
    return packing.pack_quantized(matrix, BF16, None, CPU, has_fp8=True)


def truncated(x, num_bits):
    """With so many bits after the point."""
    return (x.view(torch.int32) & -1 << 23 - num_bits).view(torch.float32)


def split_in_sixteen_bits(x, layer):
    """cuBLAS may add the parts of a split sum in the output's dtype."""
    parts = zip(x.float().chunk(16, 1), layer.weight.float().chunk(16, 1), strict=True)
    return sum((a @ b.T).to(x.dtype) for a, b in parts)


def in_tf32(x, layer):
    return truncated(x, 10) @ truncated(layer.weight, 10).T


def with_short_fp8_sums(x, layer):
    """Ada's and Hopper's FP8 instructions keep 13 bits of a sum. Here it never leaves them."""
    (x, scales), sums = quantize(x, FP8, KV_SCALE_DTYPE), torch.zeros(())
    for a, b in zip(x.float().split(16, 1), layer.weight.float().split(16, 1), strict=True):
        sums = truncated(sums + a @ b.T, 13)
    return (dequantize(sums, scales) * layer.scales).to(BF16)


def trial_of(**ops):
    return Checker(SimpleNamespace(device=CPU, **ops), WorkerSettings(), is_transformers=False)


@pytest.mark.parametrize(
    ("linear", "dtype"),
    [
        (split_in_sixteen_bits, BF16),
        (split_in_sixteen_bits, torch.float16),
        (in_tf32, torch.float32),
        (with_short_fp8_sums, FP8),
    ],
)
def test_products_with_outliers_and_coarse_sums_pass_with_half_the_tolerance(linear, dtype):
    weight, trial = outlying(64, 28672), trial_of(linear=linear)
    layer = in_fp8(weight) if dtype == FP8 else Linear(weight.to(dtype), None, *weight.shape)
    with with_margin(2):
        gemm.linear(trial, weight[:1].to(BF16 if dtype == FP8 else dtype), layer)
    assert trial.num_passed == 1


def test_fp8_experts_with_outliers_pass_with_half_the_tolerance():
    class OnAChip(ReferenceKernels):
        def linear(self, x, layer):
            return with_short_fp8_sums(x.to(BF16), layer).float()

    def mix_experts(x, *rest):
        return OnAChip().mix_experts(x.float(), *rest).to(BF16)

    shapes, trial = ((1024, 1024), (1024, 512)), trial_of(mix_experts=mix_experts)
    stacks = (packing.stack([in_fp8(outlying(*shape))] * 2) for shape in shapes)
    choices = torch.empty(1, 2)
    with with_margin(2):
        gemm.mix_experts(trial, torch.empty(1, 1024, dtype=BF16), choices, choices, *stacks, 0)
    assert trial.num_passed == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 6e4])
def test_a_weight_that_overflows_is_no_kernels_fault_and_hides_none(value):
    weight = outlying(64, 64).half()
    weight[7, 7] = value
    x, layer = weight[:1], Linear(weight, None, 64, 64)
    gemm.linear(trial_of(linear=split_in_sixteen_bits), x, layer)
    with pytest.raises(SetupError, match="is wrong"):
        gemm.linear(trial_of(linear=lambda *given: -split_in_sixteen_bits(*given)), x, layer)
