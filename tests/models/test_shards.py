"""A layout's shards against the whole model."""

import functools
from types import SimpleNamespace

import pytest
import tiny
import torch
import variants
from engines import load
from shards import Ranks

from splitserve.core.config.parallel import ParallelConfig, Shard, Split
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.low_rank import LowRankBatch
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.sharding import intermediate_range
from splitserve.models.layers.common import LayerStep
from splitserve.models.layers.model import Inputs
from splitserve.models.layers.parallel import ChunkedMlp
from splitserve.models.loader.load import check_layout
from splitserve.models.loader.new_weights import NewWeights
from splitserve.models.weights.reader import Weights

PROMPTS = [tiny.random_prompt(length, length) for length in (70, 9)]
SPLITS = [
    *((family, ParallelConfig(2, 2)) for family in variants.FAMILIES),
    *((family, ParallelConfig(4)) for family in ("llama", "phi3", "deepseek_v2")),
    *((family, ParallelConfig(3, has_attention_dp=True)) for family in ("llama", "gemma2", "gpt2")),
    ("llama", ParallelConfig(7, has_attention_dp=True)),  # which divides nothing
    ("mixtral", ParallelConfig(4, expert_size=4)),
    ("qwen3_moe", ParallelConfig(4, expert_size=2)),
    ("deepseek_v3", ParallelConfig(2, 2, expert_size=2, has_attention_dp=True)),
]


@functools.cache
def whole(family, quantization=None):
    ranks = Ranks(variants.folder_of(family), ParallelConfig(), quantization=quantization)
    return ranks, ranks.logits(PROMPTS)


@pytest.mark.parametrize(("family", "layout"), SPLITS, ids=str)
def test_shards_add_up_to_the_whole_model(family, layout):
    ranks, (one, expected) = Ranks(variants.folder_of(family), layout), whole(family)
    torch.testing.assert_close(ranks.logits(PROMPTS), expected, atol=3e-5, rtol=0)
    assert ranks.digest == one.digest
    loads = {i: x.tolist() for model in ranks.models for i, x in model.expert_loads.items()}
    assert loads == {index: x.tolist() for index, x in one.models[0].expert_loads.items()}


@pytest.mark.parametrize(
    ("family", "stages"), [("gpt2", (1, 1)), ("gemma3_text", (1, 2, 1)), ("deepseek_v3", (1, 2))]
)
def test_stages_change_no_bit(family, stages):
    layout = ParallelConfig(pipeline_size=len(stages), layers_per_stage=stages)
    assert torch.equal(Ranks(variants.folder_of(family), layout).logits(PROMPTS), whole(family)[1])


def test_mlps_in_slices_change_no_bit_and_no_experts_load():
    layout = ParallelConfig(2, expert_size=2, has_attention_dp=True)
    at_once, in_slices = (Ranks(variants.folder_of("deepseek_v3"), layout) for _ in range(2))
    in_slices.max_mlp_tokens = 30
    assert torch.equal(in_slices.logits(PROMPTS), at_once.logits(PROMPTS))
    assert torch.equal(*(ranks.models[0].expert_loads[1] for ranks in (in_slices, at_once)))


def test_each_slice_of_an_mlp_gets_its_own_tokens_positions_and_loras():
    def part(kernels, x, step):
        assert len(x) <= 2
        return x + step.inputs.position_ids + step.loras.token_slots

    x = torch.arange(5)
    step = LayerStep(
        Inputs(x, 10 * x, [], x, max_mlp_tokens=2), None, 0, LowRankBatch(None, 100 * x)
    )
    assert torch.equal(ChunkedMlp(part)(None, x, step), 111 * x)


def test_a_rank_caches_its_own_heads_of_its_own_layers():
    ranks, (one, _) = (
        Ranks(variants.folder_of("gemma3_text"), ParallelConfig(4, 2)),
        whole("gemma3_text"),
    )
    ranks.logits(PROMPTS)
    (everything,), blocks = one.pools.values(), torch.arange(2)
    for shard, (wide, windowed) in ranks.pools.items():
        # Of the four layers, only the third has no window.
        assert (wide.group.num_layers, windowed.group.num_layers) == (1, 2 - shard.stage)
        head = shard.tensor.part // 2
        expected = everything[1].read(2 * shard.stage, blocks)[0][head : head + 1]
        torch.testing.assert_close(windowed.read(0, blocks)[0], expected, atol=3e-5, rtol=0)


def test_int8_weights_are_the_same_under_every_layout():
    ranks = Ranks(
        variants.folder_of("mixtral"), ParallelConfig(2), "reference", quantization="int8"
    )
    one = Ranks(variants.folder_of("mixtral"), ParallelConfig(), "reference", quantization="int8")
    torch.testing.assert_close(ranks.logits(PROMPTS), one.logits(PROMPTS), atol=3e-5, rtol=0)
    assert ranks.digest == one.digest != whole("mixtral")[0].digest


def test_ranks_share_the_memory_and_the_hashing():
    folder = variants.folder_of("mixtral")
    ranks = Ranks(folder, ParallelConfig(2, 2, expert_size=2), "reference")
    weights, everything = Weights(find_checkpoint(str(folder))), whole("mixtral")[0].models[0]

    def size_of(names):
        return sum(len(weights.describe(name).span) for name in names)

    total = size_of(everything.parameters.digests)
    assert sum(size_of(model.parameters.digests) for model in ranks.models) == total
    for parameters in (model.parameters for model in ranks.models):
        assert size_of(parameters.digests) < 0.3 * total
        assert sum(tensor.nbytes for tensor in parameters.tensors()) / 2 < 0.3 * total  # float32


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        (
            "llama",
            ParallelConfig(3),
            "size is 3, .* 4 attention heads. 1, 2 or 4 would do.*attention_dp",
        ),
        ("llama", ParallelConfig(pipeline_size=3), "pipeline_parallel_size is 3, .* from 1 to 2"),
        ("llama", ParallelConfig(2, expert_size=2), "moe_expert_parallel_size is 2, .* no experts"),
        (
            "mixtral",
            ParallelConfig(6, expert_size=3),
            "moe_expert_parallel_size is 3, .* 1 or 2 would do",
        ),
        ("qwen3_moe", ParallelConfig(25, has_attention_dp=True), "24 inner elements of an expert"),
    ],
)
def test_a_layout_that_does_not_divide_the_model_is_refused(family, layout, message):
    with pytest.raises(SetupError, match=message):
        check_layout(find_checkpoint(str(variants.folder_of(family))), layout)


def test_ranks_must_divide_the_kv_heads_or_share_them_evenly(tmp_path):
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 48}
    with pytest.raises(SetupError, match=r"3 KV heads.* 1, 3, 6 or 12 would do"):
        check_layout(find_checkpoint(str(tiny.write_model(tmp_path, **sizes))), ParallelConfig(2))


def test_a_model_of_no_native_family_has_one_rank(tmp_path):
    with pytest.raises(SetupError, match=r"pipeline_parallel_size is 2, .* no native family"):
        check_layout(find_checkpoint(str(tiny.write_model(tmp_path, "olmo"))), ParallelConfig(1, 2))


def test_a_shard_takes_no_new_weights():
    model = load(variants.folder_of("llama"), shard=Shard(ParallelConfig(pipeline_size=2)))
    with pytest.raises(SetupError, match="divided among several ranks"):
        NewWeights(model).add("model.norm.weight", torch.ones(64))


@pytest.mark.parametrize(
    ("size", "num_parts", "widths"), [(2048, 8, {256}), (768, 4, {192}), (1408, 8, {128, 192})]
)
def test_quantized_mlps_are_cut_nearly_evenly(size, num_parts, widths):
    config = SimpleNamespace(packing=SimpleNamespace(group_size=128))
    runs = [intermediate_range(config, size, Split(part, num_parts)) for part in range(num_parts)]
    assert [index for run in runs for index in run] == list(range(size))
    assert set(map(len, runs)) == widths
