"""The ledger of an 80 GB card, at real shapes. Each model has two layers, as they share memory."""

import contextlib

import media
import numpy as np
import pytest
import torch
from engines import new_request
from pretend_cuda.engines import load, start, start_at_real_shapes
from pretend_cuda.install import pretend_cuda

from splitserve.core.adapters.embeddings import Embeddings
from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.tensors import to_tensor, with_elements
from splitserve.engine.runner import warm_up
from splitserve.engine.types.request import AdapterInput
from splitserve.engine.types.sampler_output import OutputOptions
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.encoders.selection import open_encoder
from splitserve.v1.media_pb2 import Media

GB = 10**9
TIGHT = "kv_cache_config.free_gpu_memory_fraction=0.99"
FEW_GRAPHS = "cuda_graph_config.batch_sizes=[1, 256]"
DRAFT = "speculative_config={decoding_type: DraftTarget, speculative_model: any}"


@contextlib.contextmanager
def card_with(spare_gb):
    """The layers that are left out take the rest."""
    with pretend_cuda(80 * GB, has_data=False) as card:
        other_layers = torch.empty(int((80 - spare_gb) * GB), dtype=torch.uint8, device="cuda")
        yield card
        del other_layers


def heavy_traffic(engine, vocab_size, hidden_size):
    """A full batch with drafts, masks and ranks, beside n = 128 and long prompts of embeddings."""
    masked = {"logits_processors": [warm_up._AllowAll()]}
    ranked = {"token_outputs": OutputOptions(num_top=20)}
    streams = [
        new_request([index], 16, draft_token_ids=[0] * 16, **(ranked if index else masked))
        for index in range(250)
    ]
    embeddings = Embeddings(vocab_size, np.zeros((4000, hidden_size), np.float32))
    virtual, adapter = (
        list(range(vocab_size, vocab_size + 4000)),
        AdapterInput(embeddings=embeddings),
    )
    prompts = [new_request(virtual, 2, adapter=adapter, cache_salt=str(n)) for n in range(5)]
    for states in (streams, [*prompts, new_request([1], 1, num_sequences=128, **masked, **ranked)]):
        for state in states:
            engine.add_request(state)
        for _ in range(4):
            engine.step()
    while engine.step():
        pass
    assert not any(state.failure for state in (*streams, *prompts))
    assert engine.scheduler.totals.num_accepted_tokens > 256


@pytest.mark.parametrize(
    ("name", "sizes", "sets", "draft"),
    [
        ("Llama-3-8B", (128256, 4096), ["lora_config.max_loras=8"], None),
        ("Qwen3-32B", (151936, 5120), [DRAFT], "SmolLM2-135M"),
        ("Gemma-2-9B", (256000, 3584), ["max_num_tokens=1024"], None),
        ("DeepSeek-V2-Lite", (102400, 2048), [], None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_step_needs_more_than_the_warm_up_took(name, sizes, sets, draft):
    with card_with(spare_gb=16) as card:
        engine = start_at_real_shapes(name, TIGHT, FEW_GRAPHS, *sets, draft=draft)
        free_bytes = card.ledger.free_bytes
        assert free_bytes < 0.5 * GB  # the pool has the rest
        heavy_traffic(engine, *sizes)
    assert card.ledger.num_refusals == 0
    assert free_bytes - card.ledger.free_bytes < 0.01 * GB


def test_attention_dp_does_not_give_each_rank_the_buffers_of_all():
    """Before MLPs and ranks were computed in slices, DeepSeek-V3's fullest step took 14.5 GB."""
    sets = "tensor_parallel_size=8", "moe_expert_parallel_size=8", "enable_attention_dp=true"
    with pretend_cuda(80 * GB, has_data=False) as card:
        engine = start_at_real_shapes("DeepSeek-V3 FP8", *sets)
        working_bytes = card.ledger.reserved.total() - card.ledger.allocated.total()
    assert engine.scheduler.caches[7]
    assert 1.9 * GB < working_bytes <= 14.5 * GB / 2


def largest_for(name):
    if name == "t5":
        return Media(token_ids=with_elements("int32", [1] * 2047))
    if name == "whisper":
        return Media(samples=to_tensor(media.tune(1)))
    return Media(data=media.file_of(media.picture(1700, 1200)), longest_edge=1024)


def with_encoder(folder, *sets):
    model, settings = load(folder, "media_config.longest_edge=1024", *sets)
    (encoder := open_encoder(find_checkpoint(str(folder)), model)).load()
    return model, settings, encoder


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "t5", "whisper"])
def test_the_pool_leaves_the_encoder_what_its_largest_input_takes(tmp_path, monkeypatch, name):
    """A tiny encoder's needs would hide in the allowances, so there are none."""
    monkeypatch.setattr("splitserve.engine.build.later_bytes", lambda *_: 0)
    folder = getattr(media, f"write_{name}")(tmp_path)
    whole = "kv_cache_config={free_gpu_memory_fraction: 1, max_tokens: 10000000}"
    with pretend_cuda(GB, has_data=False) as card:
        model, settings, encoder = with_encoder(folder, whole)
        engine = start(model, settings, encoder)
        encoder.encode(largest_for(name))
        assert card.ledger.free_bytes < 0.001 * GB
    assert engine.scheduler.cache.pools[0].num_blocks > 1000


def test_an_encoder_that_cannot_fit_names_what_to_lower(tmp_path):
    folder = media.write_t5(tmp_path)
    refusal = pytest.raises(SetupError, match=r"encoding the largest input\. Lower max_seq_len")
    with pretend_cuda(GB * 6 // 10, has_data=False), refusal:
        start(*with_encoder(folder))
