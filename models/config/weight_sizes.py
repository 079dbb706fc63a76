"""How much memory a worker's weights will take, from the files' headers.

It goes by the tensors' names, which is close enough to tell whether a model fits a card or
the weight cache.
"""

import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.config.parallel import ParallelConfig
from ...core.config.settings import Quantization, WorkerSettings
from ...core.utils.errors import SetupError, first_line
from .checkpoint import Checkpoint
from .draft import find_draft
from .parsing import why_no_images
from .wrappers.table import WRAPPERS, is_text_weight

_FLOAT32_BYTES = 4
_LONGEST_HEADER_BYTES = 100_000_000  # as safetensors allows
_DTYPE_KEYS = ("dtype", "torch_dtype")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks?)\.(\d+)\.")
_LAYER_COUNTS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer")
_NOT_LOADED = re.compile(
    r"\.attn\.(masked_)?bias$|inv_freq$"
    r"|^(en|de)coder\.embed_tokens\.|(?<!weight)_scale(_ub)?$|\.qzeros$|^mtp\."
)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings|wte|shared)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|proj_out)\.")
_POSITIONS = re.compile(r"(^|\.)(wpe|embed_positions)\.")
_ROUTER = re.compile(r"\.(gate|router(\.layer|\.proj)?|shared_expert_gate)\.weight$")
_CONV = re.compile(r"conv(1d)?\.weight$")
_ATTENTION = re.compile(
    r"\.((self_|linear_)?attn|mamba|conv|mixer\.(([qkvo]|in|out)_proj|conv1d))\."
)
_BY_STATE_HEAD = re.compile(r"\.(in_proj\w*|conv1d)\.")
_STATE_HEAD_COUNTS = ("linear_num_key_heads", "mamba_n_groups", "n_groups")
_ON_EVERY_RANK = re.compile(r"\.([qfg]_a_proj|kv_a_proj_with_mqa|fc\d_latent_proj|per_layer_\w+)\.")
_BY_LAYER = re.compile(r"\.(embed_tokens_per_layer|per_layer_model_projection)\.")
_WITHOUT_LORA = re.compile(r"experts?\.|\.(linear_attn|mamba|conv|mixer\.(in|out)_proj)\.")
_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4_text")
_FLOATS = ("F32", "F16", "BF16", "F8_E4M3")
_PER_WORD = {"I32": 8, "U8": 2}  # of four bits
_GGUF_NAMES = (  # as far as the patterns above need them
    (r"^blk\.", "layers."),
    (r"^token_embd\.", "embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"\.attn_(\w+)\.", r".attn.\1_proj."),
    (r"\.(ssm_|shortconv\.)", ".linear_attn."),
    (r"\.ffn_gate_inp\.", ".gate."),
)


class _Stored(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


def weight_bytes_by_rank(checkpoint: Checkpoint, settings: WorkerSettings) -> list[int]:
    """The sizes include any encoder, draft model and LoRA slots."""
    options = settings.dtype, settings.quantization, settings.layout
    has_encoder = not why_no_images(checkpoint, settings)
    sizes = _Model(checkpoint, *options).bytes_by_rank(_lora_rank_in_all(settings), has_encoder)
    if (draft := find_draft(checkpoint, settings)) is not None:
        drafts = _Model(draft, *options).bytes_by_rank(0, has_encoder=False)
        sizes = [own + theirs for own, theirs in zip(sizes, drafts, strict=True)]
    return [math.ceil(size) for size in sizes]


def decoder_bytes(checkpoint: Checkpoint, dtype: str, quantization: Quantization | None) -> int:
    """Of the whole decoder, with no encoder."""
    model = _Model(checkpoint, dtype, quantization, ParallelConfig())
    return math.ceil(model.bytes_by_rank(0, has_encoder=False)[0])


def _lora_rank_in_all(settings: WorkerSettings) -> int:
    """The sum of the LoRA slots' ranks. A GPU has slots only if a setting mentions LoRAs."""
    is_told = not settings.model_fields_set.isdisjoint(("enable_lora", "lora_config"))
    config = settings.lora_config
    return config.max_loras * config.max_lora_rank if is_told and settings.enable_lora else 0


class _Model:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        quantization: Quantization | None,
        layout: ParallelConfig,
    ) -> None:
        config = checkpoint.read_json("config.json")
        self._config: dict[str, Any] = config | (config.get("text_config") or {})
        stored = [t for t in _read_headers(checkpoint) if not _NOT_LOADED.search(t.name)]
        wrapper = WRAPPERS.get(str(config.get("model_type")))
        encoder = ("encoder.", "model.encoder.") if wrapper is None else wrapper.stored_tower
        self._encoder = [t for t in stored if t.name.startswith(encoder)]
        others = (t for t in stored if not t.name.startswith(encoder))
        self._tensors = [t for t in others if wrapper is None or is_text_weight(t.name)]
        self._packing, self._quantization, self._layout = checkpoint.packing(), quantization, layout
        named = (each.get(key) for each in (config, self._config) for key in _DTYPE_KEYS)
        chosen = next(filter(None, named), None) if dtype == "auto" else dtype
        self._element_bytes = 2 if chosen in ("bfloat16", "float16") else _FLOAT32_BYTES

    def bytes_by_rank(self, lora_rank: int, has_encoder: bool) -> list[float]:
        layout, num_layers = self._layout, self._count_layers()
        stage_of = [stage for stage, own in enumerate(layout.stages(num_layers)) for _ in own]
        stages, last = [0.0] * layout.pipeline_size, layout.pipeline_size - 1
        is_tied, embedding_stages = self._is_tied(), {0}
        if self._config.get("hidden_size_per_layer_input"):
            embedding_stages = set(stage_of)
        for tensor in self._tensors:
            num_parts = self._count_parts(tensor)
            size = self._bytes_of(tensor) / num_parts
            if layer := _LAYER.search(tensor.name):
                if int(layer[1]) < num_layers:  # DeepSeek's file has one more, for drafting
                    size += lora_rank * self._element_bytes * _lora_width(tensor, num_parts)
                    stages[stage_of[int(layer[1])]] += size
            elif _EMBEDDING.search(tensor.name):
                (vocab_size, width), unit_bytes = tensor.shape, lora_rank * self._element_bytes
                stages[0] += unit_bytes * (vocab_size + width)
                stages[last] += unit_bytes * (vocab_size / num_parts + width)  # the head's
                for stage in embedding_stages | {last} if is_tied else embedding_stages:
                    stages[stage] += size
            elif _BY_LAYER.search(tensor.name):
                for stage in stage_of:
                    stages[stage] += size / num_layers
            elif not (is_tied and _HEAD.search(tensor.name)):
                stages[0 if _POSITIONS.search(tensor.name) else last] += size
        copies = [t for t in self._tensors if t.name == "shared.weight"]  # T5's encoder has one
        num_elements = sum(math.prod(tensor.shape) for tensor in self._encoder + copies)
        encoder = num_elements * self._element_bytes * has_encoder
        return [stages[shard.stage] + encoder * (shard.rank == 0) for shard in layout.shards()]

    def _count_layers(self) -> int:
        if stated := next(filter(None, map(self._config.get, _LAYER_COUNTS)), None):
            return int(stated)
        layers = (_LAYER.search(t.name) for t in self._tensors)
        return max((int(layer[1]) for layer in layers if layer), default=0) + 1

    def _is_tied(self) -> bool:
        """Whether one table is both the embedding and the head."""
        has_embedding = any(_EMBEDDING.search(tensor.name) for tensor in self._tensors)
        has_head = any(_HEAD.search(tensor.name) for tensor in self._tensors)
        return has_embedding and (not has_head or bool(self._config.get("tie_word_embeddings")))

    def _count_parts(self, tensor: _Stored) -> int:
        """Into how many parts tensor parallelism splits it."""
        name, size = tensor.name, self._layout.tensor_size
        if len(tensor.shape) < 2 or any(
            x.search(name) for x in (_ON_EVERY_RANK, _ROUTER, _POSITIONS)
        ):
            return 1
        if self._layout.has_attention_dp and _ATTENTION.search(name):
            return 1
        if ".k_proj." in name or ".v_proj." in name:
            return min(size, self._count_kv_heads(name) or size)
        if _BY_STATE_HEAD.search(name):
            return min(size, next(filter(None, map(self._config.get, _STATE_HEAD_COUNTS)), size))
        return size

    def _count_kv_heads(self, name: str) -> int | None:
        """Gemma 4's global layers may have their own count, which is stated in one of two ways."""
        c, key, layer = self._config, "num_key_value_heads", _LAYER.search(name)
        index, own = int(layer[1]) if layer else 0, {}
        if c.get("attention_k_eq_v") and c.get("layer_types", [])[index:][:1] == ["full_attention"]:
            own = {key: c.get("num_global_key_value_heads")}
        by_layer = {int(i): each for i, each in (c.get("per_layer_config") or {}).items()}
        return by_layer.get(index, own).get(key) or c.get(key)

    def _bytes_of(self, tensor: _Stored) -> float:
        """Its size in the forms that kernels/cuda/gemm/packing.py lists."""
        (name, dtype, shape, size_bytes), packing = tensor, self._packing
        count = math.prod(shape)
        if packing and name.endswith("g_idx"):
            return 4 * count * packing.is_reordered
        if ".kv_b_proj." in name:  # it is never kept quantized
            per_element = _PER_WORD.get(dtype, 1) * name.endswith(("weight", "weight_packed"))
            return per_element * count * self._element_bytes
        if packing and name.endswith(("weight_scale", "weight_scale_inv")):
            if packing.method == "int4" and packing.group_size != 32:  # as AWQ's are kept
                return (_FLOAT32_BYTES + 1) * count
            return 0 if packing.method == "fp8" else size_bytes
        if packing and dtype not in _FLOATS:  # it stays as it is stored
            return size_bytes
        if packing and name.endswith(".scales"):
            return (_FLOAT32_BYTES + 1) * count  # with the zeros
        if packing and dtype == "F8_E4M3" and len(shape) == 2:
            num_groups = -(-shape[1] // (packing.group_size or shape[1]))
            return count + _FLOAT32_BYTES * shape[0] * num_groups
        if _ROUTER.search(name) or _CONV.search(name):
            return _FLOAT32_BYTES * count
        if name.endswith("_proj_bias"):  # of all experts of a layer
            return count * (
                _FLOAT32_BYTES if self._quantization or packing else self._element_bytes
            )
        if len(shape) == 3 and self._config.get("model_type") in _TRANSPOSED_EXPERTS:
            shape = (shape[0], shape[2], shape[1])
        if len(shape) == 3:  # all experts of a layer
            shape = (shape[0] * shape[1], shape[2])
        if self._quantization and len(shape) == 2 and not _POSITIONS.search(name):
            if self._quantization == "int4" and _LAYER.search(name):
                num_groups = shape[0] * -(-shape[1] // 32)  # each with a scale and a zero
                return num_groups * (32 / 2 + _FLOAT32_BYTES + 1)
            return count + _FLOAT32_BYTES * shape[0]
        return count * self._element_bytes


def _lora_width(tensor: _Stored, num_parts: int) -> float:
    """The elements of a LoRA on this matrix, for each unit of its rank."""
    name, dtype, shape, _ = tensor
    is_matrix = len(shape) == 2 and name.endswith(("weight", "weight_packed"))
    if not is_matrix or _WITHOUT_LORA.search(name) or _ROUTER.search(name):
        return 0
    rows, columns = shape
    if name.endswith(".qweight"):  # eight to a word, which makes that side the shorter
        rows, columns = 8 * min(shape), max(shape)
    elif dtype in _PER_WORD:
        columns *= _PER_WORD[dtype]
    return min(rows, columns) + max(rows, columns) / num_parts


def _read_headers(checkpoint: Checkpoint) -> Iterator[_Stored]:
    if gguf := checkpoint.read_gguf():
        for name, tensor in gguf.tensors.items():
            own = functools.reduce(lambda text, pair: re.sub(*pair, text), _GGUF_NAMES, name)
            yield _Stored(own, tensor.type.name, tensor.shape, len(tensor.span))
        return
    for path in checkpoint.weight_files():
        try:
            with path.open("rb") as file:
                size_bytes = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER_BYTES)
                header = json.loads(file.read(size_bytes))
            for name, entry in header.items():
                if name != "__metadata__":
                    shape, span = tuple(map(int, entry["shape"])), range(*entry["data_offsets"])
                    yield _Stored(name, entry["dtype"], shape, len(span))
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise SetupError(f"Cannot read {path}: {first_line(error)}") from None
