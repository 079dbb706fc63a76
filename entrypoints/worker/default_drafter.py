"""Choosing the drafter where the user has not, and loading the copy that a model drafts from."""

import logging
from collections.abc import Callable
from dataclasses import replace

import psutil

from ...core.config.settings import Quantization, WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError
from ...kernels.cpu.backend import CpuKernels
from ...models.config.checkpoint import Checkpoint
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ...models.loader.load import load_model

logger = logging.getLogger(__name__)

_SMALLEST_BYTES = 64 << 20  # below this a step waits for Python, and not for the weights
_INT4_FROM_BYTES = 1 << 30  # smaller models lose too much in four bits
_COPY_SHARES: dict[Quantization, float] = {"int8": 0.5, "int4": 0.35}  # of 16-bit weights
_MOST_OF_MEMORY = 0.6  # for the weights and the copy. The KV pools may take 0.3.


def with_drafter(
    checkpoint: Checkpoint, model: Model, settings: WorkerSettings, report: Callable[[float], None]
) -> tuple[Model, WorkerSettings]:
    """The model with any copy of itself, and the settings with the `decoding_type` that applies."""
    config = settings.speculative_config
    if not config.max_draft_len:
        return model, settings
    kind = config.decoding_type or _choose(model, settings)
    if kind == "SelfDraft":
        if problem := _why_no_copy(model, settings):
            raise SetupError(f"SelfDraft cannot be used {problem}. NGram can.")
        assert isinstance(model, Decoder)
        options = settings.dtype, model.max_seq_len, report, _quantization(model)
        size_bytes = settings.weight_cache_size
        copy = load_model(checkpoint, model.kernels, *options, cache_size_bytes=size_bytes)
        model = replace(model, self_draft=copy.with_windows(settings.kv_cache_config.window_of))
    config = config.model_copy(update={"decoding_type": kind})
    return model, settings.model_copy(update={"speculative_config": config})


def _choose(model: Model, settings: WorkerSettings) -> str | None:
    """A drafter would turn off a GPU's graphs, and the overlap scheduler."""
    is_plain = isinstance(model, Decoder) and not model.config.cross
    is_alone = settings.layout.num_ranks == 1 and settings.disable_overlap_scheduler
    if not (is_plain and is_alone and isinstance(model.kernels, CpuKernels)):
        return None
    if (size_bytes := model.parameters.size_bytes) < _SMALLEST_BYTES:
        return None
    if _why_no_copy(model, settings):
        return "NGram"
    copy_bytes = size_bytes * _COPY_SHARES[_quantization(model)] * 2 / model.dtype.itemsize
    fits = size_bytes + copy_bytes <= _MOST_OF_MEMORY * machine.memory_bytes()
    if fits and size_bytes + copy_bytes <= psutil.virtual_memory().available:
        return "SelfDraft"
    logger.info("Memory is short, so the model gets no copy of itself to draft from.")
    return "NGram"


def _why_no_copy(model: Model, settings: WorkerSettings) -> str | None:
    if not isinstance(model.kernels, CpuKernels):
        return "without the native CPU kernels"
    if not isinstance(model, Decoder):
        return "with a model that runs through transformers"
    if model.config.cross:
        return "with an encoder-decoder"
    if settings.layout.num_ranks > 1:
        return "with several ranks"
    if settings.quantization or model.config.packing:
        return "with weights that are quantized already"
    return None


def _quantization(model: Model) -> Quantization:
    size_bytes = model.parameters.size_bytes * 2 // model.dtype.itemsize
    return "int4" if size_bytes >= _INT4_FROM_BYTES else "int8"
