"""What every rank sets up for itself: its kernels, its shard of the model and its KV pool."""

import gc
import hashlib
import logging
import sys
from collections.abc import Callable

from splitserve.v1.media_pb2 import MediaInfo

from ...cluster.lending import CoreLender
from ...core.config.parallel import WHOLE, Shard
from ...core.config.settings import Role, WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError
from ...core.utils.heap import return_free_heap
from ...core.utils.network import is_loopback
from ...distributed.collectives import Collectives
from ...distributed.hosts import settings_for_rank
from ...engine.build import with_defaults_for
from ...engine.engine import Engine
from ...engine.thread import EngineThread
from ...kernels.cpu.backend import CpuKernels
from ...kernels.interface import Kernels
from ...kernels.memory import CPU
from ...kernels.paged_kv import PagedKv
from ...kernels.selection import select_kernels
from ...kvtransfer.backends.nixl_agent import keep_ucx_on_loopback
from ...kvtransfer.layout.state import LocalPool
from ...kvtransfer.transports import Transports
from ...models.config.checkpoint import Checkpoint
from ...models.config.draft import find_draft
from ...models.config.parsing import why_no_images
from ...models.config.wrappers.rule import is_native
from ...models.encoders.encoder import Encoder
from ...models.encoders.selection import open_encoder
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ...models.loader.load import load_model
from ...worker.state.access import WorkerAccess

logger = logging.getLogger(__name__)

_GIL_TURN_S = 0.001  # a hand-off's calls each wait this long while the engine captures a step


def init_kernels(settings: WorkerSettings, rank: int) -> tuple[Kernels, WorkerSettings]:
    """Select the backend. Also returns this rank's settings, with that backend's defaults."""
    count_threads(settings)  # checks the settings before they are divided among ranks
    settings = settings_for_rank(settings, rank)
    num_threads = count_threads(settings)
    kernels = select_kernels(settings.kernels, num_threads, settings.device, settings.deterministic)
    return kernels, with_defaults_for(kernels, settings)


def count_threads(settings: WorkerSettings) -> int:
    pinned, usable = settings.pinned_cores, machine.usable_cpus()
    if not pinned:
        return settings.num_threads or machine.num_cores()
    if len(set(pinned) & set(usable)) < len(pinned):
        raise SetupError(f"pinned_cores is {list(pinned)}, but must be distinct ones of {usable}.")
    if settings.num_threads not in (None, len(pinned)):
        raise SetupError(
            f"num_threads is {settings.num_threads}, but pinned_cores has {len(pinned)}. "
            "Each thread gets one core."
        )
    return len(pinned)


def pin_threads(kernels: Kernels, settings: WorkerSettings) -> None:
    """Call on the thread that will compute."""
    if isinstance(kernels, CpuKernels):
        kernels.pin_threads(settings.pinned_cores)


def join_cores(
    kernels: Kernels, settings: WorkerSettings, engine: EngineThread
) -> CoreLender | None:
    """Pin the engine's threads, and have it lend and borrow idle cores if `up` offers that."""
    if not isinstance(kernels, CpuKernels):
        return None
    engine.call(lambda: pin_threads(kernels, settings))
    # Both let the event loop run beside the engine.
    engine.on_outputs = kernels.yield_core
    sys.setswitchinterval(_GIL_TURN_S)
    if lender := CoreLender.inherit():
        num_own = count_threads(settings)
        kernels.borrow_cores(num_own, lender.borrowable(), lender.index, lender.others_busy_s)
        engine.lender = lender
    return lender


def load_shard(
    checkpoint: Checkpoint,
    kernels: Kernels,
    settings: WorkerSettings,
    group: Collectives | None,
    report_progress: Callable[[float], None] = lambda fraction: None,
    while_waiting: Callable[[Decoder], None] | None = None,
) -> Model:
    """Load the rank's shard, with any draft model. On a GPU, check the kernels that they use."""
    if settings.deterministic and not is_native(checkpoint.read_json("config.json")["model_type"]):
        raise SetupError(
            f"deterministic: true needs a native family, and {checkpoint.name} runs through "
            "transformers."
        )

    def load(files: Checkpoint, max_seq_len: int | None, report: Callable[[float], None]) -> Model:
        sharding = (group.shard, group.sum) if group else (WHOLE, None)
        options = settings.dtype, max_seq_len, report, settings.quantization
        caching = settings.weight_cache_size, while_waiting if files is checkpoint else None
        is_text_only = bool(why_no_images(files, settings))
        return load_model(files, kernels, *options, *sharding, *caching, is_text_only)

    model = load(checkpoint, settings.max_seq_len, report_progress)
    model = model.with_windows(settings.kv_cache_config.window_of)
    if (files := find_draft(checkpoint, settings)) is not None:
        if all(window.size for window in model.windows):
            raise SetupError(
                "DraftTarget cannot be used when every layer has an attention window, of the "
                "model's own or by kv_cache_config.max_attention_window. NGram can."
            )
        try:
            draft = load(files, model.max_seq_len, lambda fraction: None)
        except SetupError as error:
            raise SetupError(f"speculative_model cannot be used. {error}") from None
        # A sample of its weights identifies it well enough, since no answer depends on its KV.
        own = draft.parameters
        own.config_digest = hashlib.sha256(own.config_digest + files.sample().encode()).digest()
        model = model.with_draft(draft)
    if kernels.name == "triton" and kernels.device.type == "cuda":
        from ...worker.kernel_check.run import check_kernels  # it imports Triton

        check_kernels(model, settings)
    return model


def load_encoder(
    role: Role, checkpoint: Checkpoint, model: Model, settings: WorkerSettings
) -> Encoder | None:
    """A generation server on a CPU reads the weights only if it ever has to recompute."""
    encoder = open_encoder(checkpoint, model)
    if encoder is None:
        if cause := why_no_images(checkpoint, settings):
            logger.info("%s is served for text alone: %s", checkpoint.name, cause)
        if role == "encoder":
            raise SetupError(f"{checkpoint.name} has no encoder, so it needs no encoder server.")
    elif model.draft is not None:
        raise SetupError("DraftTarget cannot be used with an encoder-decoder. NGram can.")
    elif role != "generation" or model.kernels.device != CPU:
        encoder.load()
    return encoder


def check_room_for_images(info: MediaInfo, engine: Engine, settings: WorkerSettings) -> None:
    """An image whose tokens see each other is computed in one step, with blocks for all of it."""
    count = info.max_bidirectional_tokens
    problem = f"The {count} tokens of an image must be computed in one step, but"
    hint = "or set media_config.max_images to 0 to serve only text."
    if count > settings.max_num_tokens:
        raise SetupError(f"{problem} max_num_tokens is {settings.max_num_tokens}. Raise it, {hint}")
    if count > engine.scheduler.caches[0].reach:
        raise SetupError(
            f"{problem} the KV pool has no room for them beside a window. "
            f"Raise kv_cache_config.max_tokens, {hint}"
        )


def open_pool(
    worker_id: str,
    model: Model,
    kv: list[PagedKv],
    settings: WorkerSettings,
    shard: Shard,
    host: str,
    access: WorkerAccess,
) -> Transports:
    if is_loopback(host):
        keep_ucx_on_loopback(model.kernels.device == CPU)
    transfer = settings.cache_transceiver_config
    pool = LocalPool(
        worker_id,
        kv,
        model.kernels,
        model.digest,
        transfer.max_tokens_in_buffer,
        config_digest=model.parameters.config_digest,
        draft_digest=model.draft.parameters.config_digest if model.draft else b"",
        shard=shard,
        num_layers=model.dimensions.num_layers,
    )
    return Transports(pool, transfer.backend, access.channels, host)


def finish_start_up(model: Model) -> None:
    for load in model.expert_loads.values():  # those of the warm-up's dummy tokens
        load.zero_()
    gc.collect()
    return_free_heap()
    gc.freeze()  # a full collection over torch's objects would stall every stream
    gc.collect()  # or it would still count them, and let garbage pile up to a quarter as many
