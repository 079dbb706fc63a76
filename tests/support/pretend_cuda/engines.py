"""Engines on the pretend device, put together as a worker does."""

from unittest import mock

import torch
from engines import worker_settings
from real_shapes import model_without_data

from splitserve.core.config.parallel import Shard
from splitserve.distributed.collectives import Collectives
from splitserve.distributed.communicators import LeaderCommunicator
from splitserve.engine.build import allocate_kv, build_engine, with_defaults_for
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import load_model

SMALL = ("max_batch_size=4", "max_num_tokens=24", "kv_cache_config.max_tokens=512")


def load(folder, *sets):
    """The model, and the settings as they hold on a GPU."""
    settings = worker_settings(*SMALL, *sets)
    kernels = select_kernels(settings.kernels, 1, settings.device, settings.deterministic)
    assert kernels.device.type == "cuda"

    def read(name):
        files = find_checkpoint(str(name))
        return load_model(files, kernels, settings.dtype, quantization=settings.quantization)

    model = read(folder).with_windows(settings.kv_cache_config.window_of)
    if draft := settings.speculative_config.speculative_model:
        model = model.with_draft(read(draft))
    return model, with_defaults_for(kernels, settings)


def start(model, settings, encoder=None):
    return build_engine(model, allocate_kv(model, settings, encoder=encoder), settings)


def start_at_real_shapes(name, *sets, draft=None, num_layers=2):
    """On a card that has only shapes. Of several ranks it is the first, and the rest are mocks."""
    kernels = select_kernels("triton", 1, "cuda")
    settings = with_defaults_for(kernels, worker_settings(*sets))
    rank, followers = {}, None
    if settings.layout.num_ranks > 1:
        place = Shard(settings.layout), torch.distributed.HashStore(), "", "127.0.0.1"
        with mock.patch("torch.distributed.init_process_group"), mock.patch.dict("os.environ"):
            group = Collectives(*place, kernels.device, is_deterministic=False)
        rank = {"shard": group.shard, "sum_over_ranks": group.sum}
        followers = mock.Mock(
            measure_pools=list,
            lead=lambda kv: [LeaderCommunicator(model, settings, group, mock.MagicMock(), 0)],
        )
    model = model_without_data(name, kernels, torch.bfloat16, num_layers=num_layers, **rank)
    if draft:
        model = model.with_draft(model_without_data(draft, kernels, torch.bfloat16))
    kv = allocate_kv(model, settings, followers)
    return build_engine(model, kv, settings, followers=followers)
