"""Building a model, or one rank's shard of it, from a checkpoint."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import AutoConfig

from ...core.config.parallel import WHOLE, ParallelConfig, Shard
from ...core.config.settings import Quantization
from ...core.utils.errors import SetupError, first_line
from ...kernels.cpu.backend import CpuKernels
from ...kernels.interface import Kernels
from ...kernels.memory import if_gpu_is_full
from ..config.checkpoint import PROCESSOR_FILES, Checkpoint
from ..config.config_keys import TrackedConfig
from ..config.decoder_config import DecoderConfig
from ..config.families import FAMILIES
from ..config.hf_config import HfConfig
from ..config.packing import read_packing
from ..config.sharding import check_sharding
from ..layers.decoder import Decoder
from ..layers.model import Model, SumOverRanks
from ..weights.parameters import Parameters
from ..weights.reader import Weights, WeightSource
from ..weights.unused_tensors import check_all_read
from .builder import DecoderBuilder
from .weight_cache import WeightCache

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def check_layout(checkpoint: Checkpoint, layout: ParallelConfig) -> None:
    """Raise a `SetupError` unless the layout divides the model. This reads only the config."""
    if (hf := read_config(checkpoint)).model_type in FAMILIES:
        check_sharding(decoder_config(checkpoint, hf), layout)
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
) -> Model:
    """`auto` is the checkpoint's own dtype, and no `max_seq_len` is the model's own.

    A shard has only some of `parameters.digests`. Those of all ranks make up the whole model's.
    With `cache_size_bytes`, the native CPU kernels use the weight cache.
    """
    hf = read_config(checkpoint)
    dtype = DTYPES.get(dtype_name, hf.dtype if hf.dtype in DTYPES.values() else torch.float32)
    if (family := FAMILIES.get(hf.model_type)) is None:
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
    if dtype == torch.float16 and family.overflows_float16:
        if dtype_name == "auto":
            dtype = torch.bfloat16
        elif kernels.device.type == "cuda":  # a CPU's activations are float32
            raise SetupError(
                f"dtype is float16, which {family.name}'s activations overflow. Use bfloat16."
            )
    config = decoder_config(checkpoint, hf)
    if not max_seq_len and (max_seq_len := config.default_seq_len) < config.max_positions:
        logger.info(
            "max_seq_len is %d, the length that %s was trained at. It may be set as high as %d, "
            "and then all sequences get LongRoPE's long factors.",
            max_seq_len,
            checkpoint.name,
            config.max_positions,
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

        def build(report: Callable[[float], None], is_filled: bool) -> Decoder:
            options = report, quantization, shard, sum_over_ranks, is_filled
            return build_decoder(config, weights, kernels, dtype, max_seq_len, *options)

        if cache_size_bytes and isinstance(kernels, CpuKernels):
            variant = f"{config} {dtype} {quantization} {shard}"
            cache = WeightCache(kernels, weights, variant, cache_size_bytes)
            model = cache.load(build, report_progress)
        else:
            model = build(report_progress, False)
    check_all_read(weights, config, shard.layers(config.num_layers))
    if not config.encoder_weights:
        return model
    own, digest = model.parameters, digest_encoder(checkpoint, config, weights)
    own.config_digest = hashlib.sha256(own.config_digest + digest).digest()
    return replace(model, encoder_digest=digest)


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
) -> Decoder:
    assert sum_over_ranks is not None or shard.layout.tensor_size == 1
    check_sharding(config, shard.layout)
    kernels.check_model(dtype, config.head_size)
    tuning = [rope.tuned_length(max_seq_len) for rope in (config.rope, config.local_rope) if rope]
    parameters = Parameters(kernels, dtype, f"{config} {tuning} {dtype} {quantization}")
    parameters.normalize = config.names.normalize
    parameters.refusal = _why_no_access(config, quantization, shard)
    options = quantization, shard, sum_over_ranks, is_filled
    builder = DecoderBuilder(config, weights, kernels, parameters, max_seq_len, *options)
    indices, layers = shard.layers(config.num_layers), []
    is_last = indices.stop == config.num_layers
    embedding = builder.embedding() if indices.start == 0 else None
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
        final_norm=builder.norm(config.names.final_norm) if is_last else None,
        head=head,
        windows=[config.window_of(index) for index in range(config.num_layers)],
        expert_loads=builder.expert_loads,
        head_site=builder.head_site() if is_last else None,
        lora_sites=[] if config.cross else builder.lora_sites,
        angles=builder.angles(config.rope, config.head_size) if config.rope_sections else None,
        distance_bias=builder.distance_bias(),
    )


def read_config(checkpoint: Checkpoint) -> HfConfig:
    try:
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # transformers has no one type for a bad config
        problem = " ".join(str(error).split()) or first_line(error)
        raise SetupError(f"config.json of {checkpoint.name} is not valid: {problem}") from None


def decoder_config(checkpoint: Checkpoint, hf: HfConfig) -> DecoderConfig:
    if hf.model_type not in FAMILIES:
        raise SetupError(f"{checkpoint.name} is of no native family: it is {hf.model_type}.")
    packing = read_packing(checkpoint.name, checkpoint.read_json("config.json"))
    try:
        keys = TrackedConfig(hf)
        config = replace(FAMILIES[hf.model_type].read_config(keys), packing=packing)
        config.check()
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"config.json of {checkpoint.name} is not valid: {error}") from None
    if unsupported := keys.unsupported():
        key = min(unsupported)
        raise SetupError(
            f"config.json of {checkpoint.name} has {key}: {unsupported[key]!r:.80}, which is not "
            f"supported for {hf.model_type}."
        )
    return config


def open_weights(checkpoint: Checkpoint, config: DecoderConfig) -> Weights:
    """The weights under the config's names. Tied embeddings may be stored under either name."""
    weights = Weights(checkpoint, config.names.normalize)
    head, embedding = (f"{name}.weight" for name in (config.names.head, config.names.embedding))
    if config.ties_embeddings and head in weights and embedding not in weights:
        weights.rename(head, embedding)
    return weights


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
