"""Building a model, or one rank's shard of it, from a checkpoint."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import torch

from ...core.config.parallel import WHOLE, ParallelConfig, Shard
from ...core.config.settings import Quantization
from ...core.utils.errors import SetupError
from ...kernels.cpu.backend import CpuKernels
from ...kernels.interface import Kernels
from ...kernels.memory import if_gpu_is_full
from ..config.checkpoint import PROCESSOR_FILES, Checkpoint
from ..config.decoder_config import LONGEST_DEFAULT, DecoderConfig
from ..config.families import FAMILIES
from ..config.parsing import NativeConfig, dtype_name_of, parse_config, read_config, why_no_images
from ..config.sharding import check_sharding
from ..config.weight_sizes import decoder_bytes
from ..config.wrappers.images import without_images
from ..layers.decoder import Decoder
from ..layers.model import Model, SumOverRanks
from ..weights.gguf_names import name_as_in_config
from ..weights.parameters import Parameters
from ..weights.reader import Weights, WeightSource
from ..weights.stacked_experts import split_experts
from ..weights.unused_tensors import check_all_read
from .builder import DecoderBuilder
from .config_cache import cached_config
from .parts.context import BuildContext
from .weight_cache import WeightCache

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def uses_cache(kernels: Kernels, cache_size_bytes: int) -> TypeGuard[CpuKernels]:
    return cache_size_bytes > 0 and isinstance(kernels, CpuKernels)


def check_layout(checkpoint: Checkpoint, layout: ParallelConfig, is_cached: bool = False) -> None:
    """Raise a `SetupError` unless the layout divides the model. This reads only the config."""
    if native := _native_config(checkpoint, is_cached):
        check_sharding(native.decoder, layout)
        return
    sizes = {"tensor": layout.tensor_size, "pipeline": layout.pipeline_size}
    for kind, size in (sizes | {"moe_expert": layout.expert_size}).items():
        if size > 1:
            raise SetupError(
                f"{kind}_parallel_size is {size}, but {checkpoint.name} has no native family, and "
                "runs through transformers on one rank. Only 1 would do."
            )


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    dtype_name: str = "auto",
    max_seq_len: int | None = None,
    report_progress: Callable[[float], None] = lambda fraction: None,
    quantization: Quantization | None = None,
    shard: Shard = WHOLE,
    sum_over_ranks: SumOverRanks | None = None,
    cache_size_bytes: int = 0,
    while_waiting: Callable[[Decoder], None] | None = None,
    is_text_only: bool = False,
) -> Model:
    """`auto` is the checkpoint's own dtype, and no `max_seq_len` is the model's own.

    A shard has only some of `parameters.digests`. Those of all ranks make up the whole model's.
    With `cache_size_bytes`, the native CPU kernels use the weight cache. If another worker is
    packing the model, this one calls `while_waiting` with an outline of it, which cannot run.
    A wrapper has no tower if `is_text_only`, or if there is a reason `why_no_images`.
    """
    native = _native_config(checkpoint, uses_cache(kernels, cache_size_bytes))
    own_name = native.dtype_name if native else dtype_name_of(read_config(checkpoint))
    dtype = DTYPES.get(dtype_name, DTYPES.get(own_name, torch.float32))
    if native is None:
        from ..transformers_backend.model import load_transformers  # it takes seconds

        check_layout(checkpoint, shard.layout)
        if quantization == "int4":
            raise SetupError(
                f"quantization: int4 needs a native family, and {checkpoint.name} runs through "
                "transformers. int8 works."
            )
        return load_transformers(
            checkpoint, kernels, dtype, max_seq_len, report_progress, quantization
        )
    family, config = FAMILIES[native.model_type], native.decoder
    if config.cross is None and (is_text_only or why_no_images(checkpoint)):
        config = without_images(config)
    if dtype == torch.float16 and family.overflows_float16:
        if dtype_name == "auto":
            dtype = torch.bfloat16
        elif kernels.device.type == "cuda":  # a CPU's activations are float32
            raise SetupError(
                f"dtype is float16, which {family.name}'s activations overflow. Use bfloat16."
            )
    if not max_seq_len and (max_seq_len := config.default_seq_len) < config.max_positions:
        cost = "all sequences get LongRoPE's long factors"
        if max_seq_len == LONGEST_DEFAULT:
            cost = "its RoPE table grows in proportion"
        logger.info(
            "max_seq_len is %d by default for %s. It may be set as high as %d, and then %s.",
            max_seq_len,
            checkpoint.name,
            config.max_positions,
            cost,
        )
    if max_seq_len > config.max_scaled_positions:
        raise SetupError(
            f"max_seq_len is {max_seq_len}, but {checkpoint.name} has only "
            f"{config.max_scaled_positions} positions."
        )
    if config.cross and max_seq_len <= config.cross.fixed_length:
        raise SetupError(
            f"max_seq_len is {max_seq_len}, but the encoder of {checkpoint.name} takes "
            f"{config.cross.fixed_length} of those positions."
        )
    if config.packing:
        config.packing.check_settings(quantization)

    hint = "Use a smaller model, or free the GPU of other workers and programs."
    if dtype == torch.float32:
        hint = "Set dtype to bfloat16, which takes half as much."
    with if_gpu_is_full(f"loading {checkpoint.name}", hint):
        weights = open_weights(checkpoint, config)
        if lacks_head := _only_embeds(checkpoint, config, weights):
            config = replace(config, ties_embeddings=True)

        def build(report: Callable[[float], None], is_filled: bool) -> Decoder:
            options = report, quantization, shard, sum_over_ranks, is_filled
            model = build_decoder(config, weights, kernels, dtype, max_seq_len, *options)
            if lacks_head:
                model.parameters.refusal = "its checkpoint has no LM head"
            return replace(model, lacks_head=lacks_head)

        if uses_cache(kernels, cache_size_bytes):
            variant = f"{config} {dtype} {quantization} {shard}"
            size_bytes = estimate_bytes(checkpoint, dtype, quantization)
            sizes = cache_size_bytes, size_bytes // shard.layout.num_ranks
            cache = WeightCache(kernels, weights, variant, *sizes)
            model = cache.load(build, report_progress, while_waiting)
        else:
            model = build(report_progress, False)
    check_all_read(weights, config, shard.layers(config.num_layers))
    if not config.encoder_weights:
        return model
    own, digest = model.parameters, digest_encoder(checkpoint, config, weights)
    own.config_digest = hashlib.sha256(own.config_digest + digest).digest()
    return replace(model, encoder_digest=digest)


def load_draft_copy(
    checkpoint: Checkpoint,
    model: Decoder,
    quantization: Quantization,
    report_progress: Callable[[float], None],
    cache_size_bytes: int,
) -> Decoder:
    """The same model in fewer bits. It has no digests, since no answer depends on it."""
    config, kernels, dtype = model.config, model.kernels, model.dtype
    weights = open_weights(checkpoint, config)

    def build(report: Callable[[float], None], is_filled: bool) -> Decoder:
        options = kernels, dtype, model.max_seq_len, report, quantization
        return build_decoder(config, weights, *options, is_filled=is_filled, is_hashed=False)

    if not uses_cache(kernels, cache_size_bytes):
        return build(report_progress, False)
    size_bytes = estimate_bytes(checkpoint, dtype, quantization)
    sizes = cache_size_bytes, size_bytes, model.parameters.size_bytes
    cache = WeightCache(kernels, weights, f"{config} {dtype} {quantization} draft", *sizes)
    return cache.load(build, report_progress)


def estimate_bytes(
    checkpoint: Checkpoint, dtype: torch.dtype, quantization: Quantization | None
) -> int:
    """About what the decoder takes once it is packed."""
    return decoder_bytes(checkpoint, str(dtype).removeprefix("torch."), quantization)


def digest_encoder(checkpoint: Checkpoint, config: DecoderConfig, weights: Weights) -> bytes:
    """A digest of the encoder's weights, and of its config and processor files."""
    files = [name for name in PROCESSOR_FILES if (checkpoint.folder / name).is_file()]
    configs = [checkpoint.read_json(name) for name in ("config.json", *files)]
    digest = hashlib.sha256(json.dumps(configs, sort_keys=True).encode())
    for name in weights.names():
        if name.startswith(config.encoder_weights):
            digest.update(name.encode() + weights.digest(name))
    return digest.digest()


def build_decoder(
    config: DecoderConfig,
    weights: WeightSource,
    kernels: Kernels,
    dtype: torch.dtype,
    max_seq_len: int,
    report_progress: Callable[[float], None] = lambda fraction: None,
    quantization: Quantization | None = None,
    shard: Shard = WHOLE,
    sum_over_ranks: SumOverRanks | None = None,
    is_filled: bool = False,
    is_hashed: bool = True,
) -> Decoder:
    assert sum_over_ranks is not None or shard.layout.tensor_size == 1
    check_sharding(config, shard.layout)
    kernels.check_model(dtype, max(heads.size for heads in config.all_heads))
    tuning = [rope.tuned_length(max_seq_len) for rope in (config.rope, config.local_rope) if rope]
    parameters = Parameters(kernels, dtype, f"{config} {tuning} {dtype} {quantization}")
    parameters.normalize = config.names.normalize
    parameters.refusal = _why_no_access(config, quantization, shard)
    options = quantization, shard, is_filled, is_hashed
    context = BuildContext(config, weights, kernels, parameters, max_seq_len, *options)
    builder = DecoderBuilder(context, sum_over_ranks)
    indices, layers = shard.layers(config.num_layers), []
    is_last = indices.stop == config.num_layers
    embedding = builder.embedding() if indices.start == 0 or config.per_layer_size else None
    head = builder.head() if is_last else None
    for index in indices:
        layers.append(builder.layer(index))
        report_progress(len(layers) / len(indices))
    return Decoder(
        config=config,
        shard=shard,
        dtype=dtype,
        parameters=parameters,
        max_seq_len=max_seq_len,
        kernels=kernels,
        embedding=embedding,
        layers=layers,
        final_norm=context.norm(config.names.final_norm) if is_last else None,
        head=head,
        windows=[config.window_of(index) for index in range(config.num_layers)],
        expert_loads=builder.expert_loads,
        head_site=builder.head_site() if is_last else None,
        lora_sites=[] if config.cross else context.lora_sites,
        angles=context.angles(config.rope, config.head_size) if config.rope_sections else None,
        distance_bias=builder.distance_bias(),
        per_layer=builder.per_layer_embedding(),
    )


def open_weights(checkpoint: Checkpoint, config: DecoderConfig) -> Weights:
    """The weights under the config's names. Tied embeddings may be stored under either name."""
    weights = Weights(checkpoint, config.names.normalize)
    if gguf := checkpoint.read_gguf():
        name_as_in_config(weights, gguf.architecture, config)
    head, embedding = (f"{name}.weight" for name in (config.names.head, config.names.embedding))
    if config.ties_embeddings and head in weights and embedding not in weights:
        weights.rename(head, embedding)
    if config.experts is not None:
        split_experts(weights, config.names, config.experts)
    return weights


def _only_embeds(checkpoint: Checkpoint, config: DecoderConfig, weights: Weights) -> bool:
    """Whether it is a model of sentence-transformers' that has no head, as Qwen3-Embedding-8B."""
    if config.ties_embeddings or not (checkpoint.folder / "modules.json").is_file():
        return False
    return not any(name.startswith(f"{config.names.head}.") for name in weights.names())


def _native_config(checkpoint: Checkpoint, is_cached: bool) -> NativeConfig | None:
    return cached_config(checkpoint) if is_cached else parse_config(checkpoint)


def _why_no_access(config: DecoderConfig, quantization: Quantization | None, shard: Shard) -> str:
    if shard.layout.num_ranks > 1:
        return "it is divided among several ranks"
    if config.encoder_weights:
        return "it has an encoder"
    if config.packing:
        return f"its checkpoint is quantized, with {config.packing.method}"
    if quantization == "int4":
        return "quantization is int4"
    if quantization and config.names.are_transposed:
        return f"its matrices are stored transposed, and quantization is {quantization}"
    return ""
