"""A layer each of Qwen3-30B-A3B and DeepSeek-V3 in FP8, against torch's products and attention."""

from dataclasses import dataclass

from report import Targets

from splitserve.kernels.paged_kv import CacheGroup, CacheSpec

from . import latents
from .attention import BLOCK, Attention, random_pool
from .card import Card, Limits
from .products import Experts, ExpertShape, measure_fp8_product

_QWEN, _DEEPSEEK = "Qwen3-30B-A3B", "DeepSeek-V3"
_WORKING_BYTES = 8e9  # of a prefill


@dataclass(frozen=True)
class Sizes:
    prompt_length: int
    decode_batches: tuple[int, ...]
    qwen_heads: tuple[int, int, int]  # query heads, KV heads, and their size
    qwen_experts: ExpertShape
    deepseek_heads: latents.LatentShape
    deepseek_output: tuple[int, int]  # the matrix that follows attention
    deepseek_experts: ExpertShape


SIZES = Sizes(
    prompt_length=8192,
    decode_batches=(1, 64),
    qwen_heads=(32, 4, 128),
    qwen_experts=ExpertShape(128, 8, 2048, 768, is_fp8=False),
    deepseek_heads=latents.LatentShape(128, 512, 128, 64),
    deepseek_output=(7168, 16384),
    deepseek_experts=ExpertShape(256, 8, 7168, 2048, is_fp8=True),
)
TOY_SIZES = Sizes(
    prompt_length=32,
    decode_batches=(1,),
    qwen_heads=(2, 1, 16),
    qwen_experts=ExpertShape(3, 2, 32, 16, is_fp8=False),
    deepseek_heads=latents.LatentShape(2, 32, 16, 16),
    deepseek_output=(32, 256),
    deepseek_experts=ExpertShape(3, 2, 32, 32, is_fp8=True),
)


def measure(card: Card, targets: Targets) -> None:
    sizes, limits = TOY_SIZES if card.is_toy else SIZES, card.measure_limits(targets)
    length, (num_heads, *kv_heads) = sizes.prompt_length, sizes.qwen_heads
    with targets.attempt(name := f"{_QWEN}: experts"):
        _measure_experts(card, targets, name, sizes.qwen_experts, sizes, limits)
    with targets.attempt(name := f"{_DEEPSEEK}: MLA prefill"):
        latents.measure_prompt(card, targets, name, sizes.deepseek_heads, length)
    with targets.attempt(name := f"{_DEEPSEEK}: FP8 product"):
        measure_fp8_product(card, targets, name, length, *sizes.deepseek_output)
    with targets.attempt(name := f"{_DEEPSEEK}: experts"):
        _measure_experts(card, targets, name, sizes.deepseek_experts, sizes, limits)
    with targets.attempt(name := f"{_QWEN}: prompt attention"):
        group = CacheGroup(CacheSpec(*kv_heads, BLOCK, card.dtype, card.kernels.kv_layout))
        attention = Attention(card, random_pool(card, group, length), num_heads)
        attention.measure_prompts(targets, name, 1, length)


def _measure_experts(
    card: Card, targets: Targets, name: str, shape: ExpertShape, sizes: Sizes, limits: Limits
) -> None:
    # Four bytes a weight: torch's copy, and either ours in 16 bits or two in FP8 while they stack.
    expert_bytes = 4 * 3 * shape.hidden_size * shape.intermediate_size
    num_that_fit = max(shape.top_k, (card.free_bytes() - _WORKING_BYTES) / expert_bytes)
    shape = shape._replace(num_experts=int(min(shape.num_experts, num_that_fit)))
    targets.note(name, shape.num_experts)
    experts = Experts(card, shape)
    for size in sizes.decode_batches:
        experts.measure_decode(targets, f"{name} in decode, batch {size}", size, limits)
    experts.measure_prefill(targets, f"{name} in prefill", sizes.prompt_length)
