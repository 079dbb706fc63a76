"""Assembling a worker from an engine and its two phases."""

import functools
import secrets
from collections.abc import Callable

from ...context_server.server import ContextServer
from ...core.config.parallel import Shard
from ...core.config.settings import Role, WorkerSettings
from ...core.utils.network import ListenAddress
from ...distributed.rendezvous import Rendezvous
from ...engine.build import allocate_kv, build_engine
from ...engine.kv_cache.prefault import Prefaulter
from ...engine.sampling.logits_processors.plugins import load_processors
from ...engine.thread import EngineThread
from ...generation_server.server import GenerationServer
from ...kernels.interface import takes_pool_at_once
from ...models.config.checkpoint import Checkpoint
from ...models.config.parsing import why_no_images
from ...models.loader.load import check_layout, uses_cache
from ...worker.admin.weights.manager import WeightManager
from ...worker.requests.adapters import WorkerAdapters, describe_limits
from ...worker.requests.encoding import Encoding
from ...worker.requests.grammars import Grammars
from ...worker.rpc.server import WorkerServer
from ...worker.state.access import WorkerAccess
from ...worker.state.cache_events import CacheEvents
from ...worker.state.info import describe_cache, describe_model, describe_worker
from ...worker.worker import Worker
from . import rank_setup
from .default_drafter import pack_copy, with_drafter
from .leader import Leader


def load_worker(
    role: Role,
    checkpoint: Checkpoint,
    settings: WorkerSettings,
    endpoint: ListenAddress,
    access: WorkerAccess,
    report_progress: Callable[[float], None],
    rendezvous: Rendezvous | None = None,
) -> WorkerServer:
    """Blocks until the model and the pool are in memory, on all of its ranks."""
    processors = load_processors()
    kernels, settings = rank_setup.init_kernels(settings, rank=0)
    check_layout(checkpoint, settings.layout, uses_cache(kernels, settings.weight_cache_size))
    leader = rendezvous and Leader(rendezvous, checkpoint, settings, kernels, access)
    collectives, rank_group = (leader.collectives, leader.rank_group) if leader else (None, None)
    meanwhile = None if role == "encoder" else functools.partial(pack_copy, checkpoint, settings)
    model = rank_setup.load_shard(
        checkpoint, kernels, settings, collectives, report_progress, meanwhile
    )
    if leader is not None:
        leader.complete(model)
    encoder = rank_setup.load_encoder(role, checkpoint, model, settings)
    if role == "encoder":  # it decodes nothing
        cache = settings.kv_cache_config.with_defaults(max_tokens=1)
        settings = settings.model_copy(update={"kv_cache_config": cache})
    else:
        model, settings = with_drafter(checkpoint, model, settings, report_progress)
    kv = allocate_kv(model, settings, leader, encoder)
    engine = build_engine(model, kv, settings, role, leader)

    worker_id, shard = f"{role}-{secrets.token_hex(4)}", Shard(settings.layout)
    transports = rank_setup.open_pool(worker_id, model, kv, settings, shard, endpoint.host, access)
    model_info = describe_model(checkpoint, model)
    info = describe_worker(role, model_info, engine, transports.pool, settings)
    if encoder is not None:
        info.model.media.CopyFrom(encoder.info)
        if role != "encoder":
            rank_setup.check_room_for_images(encoder.info, engine, settings)
    else:
        info.model.why_no_images = why_no_images(checkpoint, settings)
    info.model.max_beam_width = settings.max_beam_width
    info.model.logits_post_processor_names.extend(sorted(processors))
    info.model.adapter_limits.CopyFrom(describe_limits(model, settings))
    info.kernels = kernels.name
    followers = leader.open_pools(info, endpoint.address) if leader else []
    addresses = [endpoint.address, *(follower.address for follower in followers)]
    info.comm_state.CopyFrom(transports.pool.comm_state(*addresses))

    thread = EngineThread(engine)
    if not takes_pool_at_once(kernels):
        pools = engine.scheduler.caches[0].pools
        thread.spare_work = Prefaulter(pools, [each.blocks for each in kv]).take_piece
    lender = rank_setup.join_cores(kernels, settings, thread)
    grammars = Grammars(tokenizer_file := checkpoint.path_of("tokenizer.json"), info.model)
    events = CacheEvents(describe_cache(engine), settings.kv_cache_config.event_buffer_max_size)
    thread.on_cache_changes = events.add_changes
    adapters = WorkerAdapters(info, checkpoint, model, settings)
    encoding = encoder and Encoding(encoder, settings.media_config.cache_size, tokenizer_file)
    if encoding and lender:
        encoding.busy = lender.busy
    context = ContextServer(info, thread, transports, settings)
    phases = context, GenerationServer(info, thread, transports, settings, context, followers)
    parts = grammars, processors, adapters, encoding
    worker = Worker(info, thread, phases, events, transports, settings, *parts)
    weight_manager = WeightManager(worker, engine, model, kv, settings)
    rank_setup.finish_start_up(model)
    return WorkerServer(worker, weight_manager, checkpoint, endpoint, settings, access, rank_group)
