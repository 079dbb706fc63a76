"""Narrowing to eight bits, as kernels/quantization.py does, and widening again.

Rounding is spelled out, so that each cast is exact: those of Triton's interpreter round otherwise
than a chip's.
"""

import triton.language as tl

from ...quantization import SMALLEST_SCALE
from .launch import DType, Value, jit

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


@jit
def scale_for(largest: Value, DTYPE: DType) -> Value:
    """The scale of a vector with this largest magnitude, as a float32 that bfloat16 holds."""
    scale = tl.maximum(tl.div_rn(largest, _limit(DTYPE)), _SMALLEST_SCALE)
    bits = scale.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)


@jit
def narrow(x: Value, scale: Value, DTYPE: DType) -> Value:
    x = tl.clamp(tl.div_rn(x, scale), -_limit(DTYPE), _limit(DTYPE))
    step = 1.0
    if DTYPE.is_fp8():  # e4m3 has eight steps to each power of two, from 2^-6 on
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        step = tl.maximum(power, 2.0**-6) * 0.125
    large = step * (
        1.5 * 2**23
    )  # its last bit is worth a step, so adding it rounds to nearest even
    return (x + large - large).to(DTYPE)


@jit
def _limit(DTYPE: DType) -> Value:
    return tl.full([], 448 if DTYPE.is_fp8() else 127, tl.float32)


@jit
def widen(x: Value, DTYPE: DType) -> Value:
    """Exact, since every float type holds every eight-bit value."""
    # Two of the direct conversions take a slow unit, which would barely keep up with memory.
    if x.dtype.is_int8() and DTYPE.is_fp16():
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480  # those of 1152 + x
        x = bits.to(tl.float16, bitcast=True) - 1152
    elif x.dtype.is_fp8() and DTYPE.is_bf16():
        x = x.to(tl.float16).to(tl.float32)
    return x.to(DTYPE)


@jit
def widen_e4m3_bytes(x: Value, DTYPE: DType) -> Value:
    """For a chip that has no such type. Moved into a float16, its bits are worth 256 times less."""
    bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000  # the sign came twice
    return (bits.to(tl.float16, bitcast=True) * 256).to(DTYPE)
