"""Finding and loading the C++ kernels, which are built once for each instruction set.

They are plain shared libraries with no Python or torch headers. ctypes releases the GIL around
each call.
"""

import ctypes
import functools
import importlib.util
from ctypes import c_double, c_int64, c_void_p
from typing import get_args

import torch
from torch import Tensor

from ...core.utils.errors import SetupError
from ..interface import Activation, PagedBatch

INTERFACE_VERSION = 15  # as in csrc/cpu_features.cpp
INSTRUCTION_SETS = ("portable", "avx2", "avx512bf16")  # in the order of `cpu_level`
INT4_WORDS = torch.int32  # the type of an int4 matrix: see packing.py
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, INT4_WORDS: 4}
ACTIVATION_CODES = {name: code for code, name in enumerate(get_args(Activation))}

_ARGUMENT_TYPES = {"p": c_void_p, "i": c_int64, "f": c_double}
SIGNATURES = {
    "set_num_threads": "i",
    "pin_thread": "ii",
    "borrow_core": "ipi",
    "yield_core": "",
    "play": "pi",
    "embed": "ppppiii",
    "embed_codes": "ppppii",
    "take_rows": "pppii",
    "put_rows": "pppii",
    "add_low_rank": "ppppppiiii",
    "linear": "ppiipppppiiii",
    "linear_by_head": "pppiii",
    "add_norm": "pppppiiff",
    "add_rows": "ppii",
    "rescale": "piiff",
    "mean_squares": "ppiiiii",
    "norm_across_heads": "ppiiiippff",
    "rotary_cache_write": "ppippffipiiipi",
    "paged_attention": "pppiiffp",
    "span_attention": "pppppppiiif",
    "latent_cache_write": "pppiipfpiii",
    "latent_attention": "ppppiiiif",
    "activate": "ppiiii",
    "gate_heads": "piipiiiipiiii",
    "gated_norm": "ppiipiiipiifii",
    "causal_conv": "piiipppiiipipp",
    "normalize_rows": "ppiiff",
    "scan_factors": "piipiippppiiii",
    "scan": "pppppppiiiipipp",
    "route": "ppppppiiiiiiiifp",
    "mix_experts": "ppppppiiiiiiiiffi",
    "sample": "ppiipppppppp",
    "log_probs": "pppiii",
    "rank_tokens": "ppppiii",
    "mask_logits": "pppii",
}


class PagedBatchStruct(ctypes.Structure):
    """`PagedBatch` in csrc/paged_kv.h."""

    _fields_ = (
        ("pool", c_void_p),
        ("dtype", c_int64),
        ("num_layers", c_int64),
        ("num_kv_heads", c_int64),
        ("head_size", c_int64),
        ("tokens_per_block", c_int64),
        ("kv_factor", c_int64),
        ("block_tables", c_void_p),
        ("table_stride", c_int64),
        ("positions", c_void_p),
        ("rotations", c_void_p),
        ("last_keys", c_void_p),
        ("token_rows", c_void_p),
        ("query_starts", c_void_p),
        ("num_tokens", c_int64),
        ("num_sequences", c_int64),
        ("window_size", c_int64),
        ("num_sinks", c_int64),
        ("first_key", c_int64),
        ("is_chunked", c_int64),
    )


def describe_batch(batch: PagedBatch) -> PagedBatchStruct:
    spec = batch.kv.spec
    return PagedBatchStruct(
        pool=batch.kv.blocks.data_ptr(),
        dtype=DTYPE_CODES[spec.dtype],
        num_layers=batch.kv.group.num_layers,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        tokens_per_block=spec.tokens_per_block,
        kv_factor=spec.kv_factor,
        block_tables=batch.block_tables.data_ptr(),
        table_stride=batch.block_tables.stride(0),
        positions=batch.positions.data_ptr(),
        rotations=batch.rotations.data_ptr(),
        last_keys=address(batch.last_keys),
        token_rows=batch.token_rows.data_ptr(),
        query_starts=batch.query_starts.data_ptr(),
        num_tokens=len(batch.positions),
        num_sequences=len(batch.query_starts) - 1,
        window_size=spec.window.size,
        num_sinks=spec.window.num_sinks,
        is_chunked=spec.window.is_chunked,
    )


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe_heads(view: Tensor | None) -> tuple[int, ...]:
    """`Heads` in csrc/heads.h."""
    return (0, 0, 0) if view is None else (view.data_ptr(), *view.stride()[:2])


def usable_instruction_sets() -> list[str]:
    """The builds that exist and that this processor runs, the fastest last."""
    if _library_path("portable") is None:
        return []
    level = load_library("portable").cpu_level()
    return [name for name in INSTRUCTION_SETS[: level + 1] if _library_path(name)]


@functools.cache
def load_library(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(_library_path(instruction_set))
    if getattr(library, "interface_version", int)() != INTERFACE_VERSION:
        raise SetupError(
            "The native kernels were built from other sources than these. "
            "Install splitserve again (`make run` in a checkout)."
        )
    for name, signature in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [_ARGUMENT_TYPES[letter] for letter in signature]
        function.restype = None
    return library


def _library_path(instruction_set: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._cpu_{instruction_set}")
    return spec and spec.origin
