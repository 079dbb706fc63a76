"""Choosing the drafter where the user has not, and loading the copy that a model drafts from."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ...cluster.local import count_neighbours
from ...core.config.settings import Quantization, WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError
from ...kernels.cpu.backend import CpuKernels
from ...models.config.checkpoint import Checkpoint
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ...models.loader.load import estimate_bytes, load_draft_copy
from ...models.loader.weight_cache import room_bytes

logger = logging.getLogger(__name__)

_SMALLEST_BYTES = 64 << 20  # below this a step waits for Python, and not for the weights
_INT4_FROM_BYTES = 1 << 30  # smaller models lose too much in four bits
_MOST_OF_MEMORY = 0.6  # for the weights and the copy. The KV pools may take 0.3.


def with_drafter(
    checkpoint: Checkpoint, model: Model, settings: WorkerSettings, report: Callable[[float], None]
) -> tuple[Model, WorkerSettings]:
    """The model with any copy of itself, and the settings with the `decoding_type` that applies."""
    config = settings.speculative_config
    if not config.max_draft_len:
        return model, settings
    kind = config.decoding_type or _choose(model, settings)
    if kind == "SelfDraft" and not config.decoding_type and not _fits(checkpoint, model, settings):
        logger.info("Memory is short, so the model gets no copy of itself to draft from.")
        kind = "NGram"
    if kind == "SelfDraft":
        if problem := _why_no_copy(model, settings):
            raise SetupError(f"SelfDraft cannot be used {problem}. NGram can.")
        assert isinstance(model, Decoder)
        options = _quantization(model), report, settings.weight_cache_size
        copy = load_draft_copy(checkpoint, model, *options)
        model = replace(model, self_draft=copy.with_windows(settings.kv_cache_config.window_of))
    config = config.model_copy(update={"decoding_type": kind})
    return model, settings.model_copy(update={"speculative_config": config})


def pack_copy(checkpoint: Checkpoint, settings: WorkerSettings, outline: Decoder) -> None:
    """Put the copy that `with_drafter` will load in the weight cache, if it is likely to."""
    config = settings.speculative_config
    kind = config.decoding_type or _choose(outline, settings)
    if not config.max_draft_len or kind != "SelfDraft" or _why_no_copy(outline, settings):
        return
    size_bytes = outline.parameters.size_bytes + _copy_bytes(checkpoint, outline)
    if size_bytes <= min(room_bytes(settings.weight_cache_size), _most_bytes()):
        options = _quantization(outline), lambda fraction: None, settings.weight_cache_size
        load_draft_copy(checkpoint, outline, *options)


def _choose(model: Model, settings: WorkerSettings) -> str | None:
    """A drafter would turn off a GPU's graphs, and the overlap scheduler."""
    is_plain = isinstance(model, Decoder) and not model.config.cross
    is_alone = settings.layout.num_ranks == 1 and settings.disable_overlap_scheduler
    if not (is_plain and is_alone and isinstance(model.kernels, CpuKernels)):
        return None
    if model.parameters.size_bytes < _SMALLEST_BYTES:
        return None
    return "NGram" if _why_no_copy(model, settings) else "SelfDraft"


def _fits(checkpoint: Checkpoint, model: Model, settings: WorkerSettings) -> bool:
    """What the weight cache does not hold, each of the machine's workers holds for itself."""
    size_bytes, copy_bytes = model.parameters.size_bytes, _copy_bytes(checkpoint, model)
    shared, num_workers = model.parameters.shared, count_neighbours() + 1
    total_bytes = num_workers * (size_bytes + copy_bytes)
    if shared is not None:
        is_copy_shared = size_bytes + copy_bytes <= room_bytes(settings.weight_cache_size)
        total_bytes = size_bytes + copy_bytes * (1 if is_copy_shared else num_workers)
    # A file's pages count as available unless they are locked.
    needed_bytes = copy_bytes + (size_bytes if shared and not shared.is_locked else 0)
    return total_bytes <= _most_bytes() and needed_bytes <= machine.available_bytes()


def _copy_bytes(checkpoint: Checkpoint, model: Model) -> int:
    return estimate_bytes(checkpoint, model.dtype, _quantization(model))


def _most_bytes() -> float:
    return _MOST_OF_MEMORY * machine.memory_bytes()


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
