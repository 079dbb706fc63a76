"""Windows and sinks against transformers, on a tiny random checkpoint."""

import pytest
import tiny
import torch
from engines import NATIVE_KERNELS, load
from transformers import AutoModelForCausalLM

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.engine.runner.graphs import CPU_SIZES
from splitserve.engine.runner.model_runner import ModelRunner
from splitserve.engine.types.request import SamplingParams
from splitserve.engine.types.scheduler_output import Chunk, NewRow, SchedulerOutput, TableUpdate
from splitserve.kernels.paged_kv import PagedKv

PROMPT = tiny.random_prompt(300, seed=0)
CHUNK_ENDS = [5, 130, 290, *range(291, 301)]
TOKENS_PER_BLOCK = 16
MIXED = [Window(40, 3), NO_WINDOW, Window(40, 3), Window(100, 20)]
KERNELS = [*NATIVE_KERNELS, "reference"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    options = {"sliding_window": None, "num_hidden_layers": len(MIXED), "initializer_range": 0.1}
    return tiny.write_model(tmp_path_factory.mktemp("model"), "mistral", **options)


def our_logits(model):
    """At the end of each chunk. Blocks turn to NaN once they are hidden."""
    blocks = list(range(len(PROMPT) // TOKENS_PER_BLOCK + 1))
    pools = [PagedKv.allocate(group, len(blocks)) for group in model.cache_groups(TOKENS_PER_BLOCK)]
    runner = ModelRunner(model, pools, 1, len(PROMPT), CPU_SIZES)
    tables = [TableUpdate(group, 0, 0, blocks) for group in range(len(pools))]
    runner.prepare(
        SchedulerOutput([], new_rows=[NewRow(0, SamplingParams(), 0)], table_updates=tables)
    )
    logits = []
    for start, end in zip([0, *CHUNK_ENDS], CHUNK_ENDS, strict=False):
        for kv in pools:
            kv.blocks[list(kv.group.window.hidden_blocks(start, TOKENS_PER_BLOCK))] = 0xFF
        step = SchedulerOutput([Chunk(0, start, PROMPT[start:end], True)])
        logits.append(runner.forward(step).logits[0].clone())
    return torch.stack(logits)


@torch.inference_mode()
def their_logits(model):
    return model(torch.tensor([PROMPT])).logits[0, [end - 1 for end in CHUNK_ENDS]]


def mask_of(window):
    mask = torch.full((len(PROMPT), len(PROMPT)), -torch.inf).triu(1)
    for position, line in enumerate(mask):
        line[list(window.hidden(position))] = -torch.inf
    return mask[None, None]


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_window_without_sinks_is_mistrals_sliding_window(folder, kernels):
    theirs = their_logits(AutoModelForCausalLM.from_pretrained(folder, sliding_window=50))
    ours = our_logits(load(folder, kernels).with_windows(lambda layer: Window(50)))
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
def test_each_layer_attends_within_its_own_window_and_sinks(folder, kernels):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer, window in zip(model.model.layers, MIXED, strict=True):
        mask = {"attention_mask": mask_of(window)}
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs, mask=mask: (args, kwargs | mask), with_kwargs=True
        )
    ours = our_logits(load(folder, kernels).with_windows(MIXED.__getitem__))
    torch.testing.assert_close(ours, their_logits(model), atol=3e-5, rtol=0)


def test_layers_with_one_window_share_a_cache_group_and_the_widest_comes_first(folder):
    plain = load(folder)
    model = plain.with_windows(MIXED.__getitem__)
    groups = [(group.window, group.num_layers) for group in model.cache_groups(32)]
    assert groups == [(NO_WINDOW, 1), (Window(100, 20), 1), (Window(40, 3), 2)]
    assert model.cache_places == dict(enumerate([(2, 0), (0, 0), (2, 1), (1, 0)]))
    assert model.digest == plain.digest
    assert model.with_windows(lambda layer: NO_WINDOW).cache_groups(32) == plain.cache_groups(32)
