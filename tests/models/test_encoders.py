"""Tiny models with encoders in one engine, against transformers."""

import media
import numpy as np
import pytest
import tiny
import torch
import transformers
from encoder_engines import IMAGES, Served, cases_for
from engines import NATIVE_KERNELS, load

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.encoders.selection import open_encoder
from splitserve.models.loader.load import check_layout

WRITERS = {
    "idefics3": media.write_idefics3,
    "qwen2_vl": media.write_qwen2_vl,
    "t5": media.write_t5,
    "flan": lambda folder: media.write_t5(folder, feed_forward_proj="gated-gelu"),
    "whisper": media.write_whisper,
}
KERNELS = [*NATIVE_KERNELS, "reference", "triton"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in WRITERS.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_batch_gives_the_output_of_transformers_on_every_backend(folders, name):
    folder = folders[name]
    cases = list(cases_for(name, folder))
    expected = [media.greedy(folder, inputs, 6, eos_token_id=None) for *_, inputs in cases]
    for kernels in KERNELS:
        served = Served(folder, "max_num_tokens=40", "cuda_graph_config=null", kernels=kernels)
        count = 1 if kernels == "triton" else len(cases)  # its interpreter is slow
        outputs = served.run(*(served.request(p, 6, **options) for p, options, _ in cases[:count]))
        for output, theirs in zip(outputs, expected, strict=False):
            media.assert_same(*output, theirs)


@pytest.mark.parametrize("name", ["qwen2_vl", "flan", "whisper"])
@pytest.mark.parametrize("dtypes", [("bfloat16", "auto"), ("float32", "int8")])
def test_the_bits_depend_on_no_chunk_block_batch_thread_draft_or_preemption(folders, name, dtypes):
    folder, (dtype, kv_dtype) = folders[name], dtypes
    cases = [case[:2] for case in cases_for(name, folder)] * 2
    sets = f"kv_cache_config.dtype={kv_dtype}", "kv_cache_config.enable_block_reuse=false"
    alone = Served(folder, *sets, dtype=dtype)
    expected = [alone.run(alone.request(prompt, 40, **options))[0] for prompt, options in cases]
    sets += ("max_num_tokens=13", "kv_cache_config.tokens_per_block=16")
    sets += (f"kv_cache_config.max_tokens={400 if name == 'flan' else 200}",)
    for more in ("speculative_config.decoding_type=NGram", "disable_overlap_scheduler=false"):
        tight = Served(folder, *sets, more, dtype=dtype, num_threads=3)
        assert tight.run(*(tight.request(p, 40, **options) for p, options in cases)) == expected
        assert not tight.engine.scheduler.cache.counts().in_use
    assert tight.engine.scheduler.totals.num_preemptions  # drafts go by the clock, and may spare it


def test_only_the_images_whose_kv_is_not_cached_are_encoded(folders):
    served = Served(folders["idefics3"])
    prompt = [5, media.IMAGE_ID, *[6] * 40, media.IMAGE_ID, *[7] * 40]
    other = media.picture(*IMAGES[1].size, seed=2)
    counts = []
    for images in (IMAGES, IMAGES, (IMAGES[0], other), (other, IMAGES[1])):
        before = served.num_encoded
        served.run(state := served.request(prompt, media=images))
        counts.append((served.num_encoded - before, state.stats.num_cached_tokens))
    second_start = served.request(prompt, media=IMAGES).request.media.spans[1].start
    assert [count for count, _ in counts] == [2, 0, 1, 2]
    assert (counts[2][1], counts[3][1]) == (second_start // 32 * 32, 0)


@pytest.mark.parametrize("kernels", [NATIVE_KERNELS[-1], "reference", "triton"])
def test_a_cross_attention_mask_hides_what_it_hides_in_transformers(folders, kernels):
    folder, source, start = folders["flan"], tiny.random_prompt(300, 3), [0, 5, 6]
    mask = np.random.default_rng(0).integers(2, size=(4, 300))
    mask[1, :280] = 0  # a whole segment of keys
    served = Served(folder, "cuda_graph_config=null", kernels=kernels)
    plain, (token_ids, log_probs) = served.run(
        *(
            served.request(start, 4, encoder_input_token_ids=source, cross_attention_mask=each)
            for each in (None, mask)
        )
    )
    model, rows = media.oracle(folder), torch.tensor(mask[[0, 1, 2, 3, 3, 3]])
    with torch.no_grad():
        logits = model(
            encoder_outputs=model.encoder(torch.tensor([source])),
            attention_mask=(rows[None, None] - 1) * 1e9,
            decoder_input_ids=torch.tensor([start + token_ids[:-1]]),
        ).logits[0, 2:]
    best = logits.log_softmax(-1).max(-1)
    media.assert_same(token_ids, log_probs, (best.indices.tolist(), best.values.tolist()))
    assert plain[1] != log_probs


def test_beams_share_the_blocks_of_cross_attention(folders):
    served = Served(folders["flan"])
    served.engine.add_request(served.request(tiny.random_prompt(320, 4), 8, beam_width=4))
    served.engine.step()
    most = 0
    while served.engine.step():
        most = max(most, served.engine.scheduler.cache.counts().in_use)
    assert 10 < most <= 10 + 2 * 4


def test_the_digest_covers_the_encoder_and_late_loading_checks_it(folders, tmp_path):
    before = load(media.write_t5(tmp_path))
    encoder = open_encoder(find_checkpoint(str(tmp_path)), before)
    model = transformers.T5ForConditionalGeneration.from_pretrained(folders["t5"])
    model.encoder.final_layer_norm.weight.data += 1
    model.save_pretrained(tmp_path)
    assert load(folders["t5"]).digest == before.digest != load(tmp_path).digest
    with pytest.raises(SetupError, match="have changed since"):
        encoder.load()


def test_what_an_encoder_decoder_cannot_do_is_refused_by_name(folders):
    with pytest.raises(SetupError, match="tensor_parallel_size is 2, but an encoder-decoder"):
        check_layout(find_checkpoint(str(folders["t5"])), ParallelConfig(tensor_size=2))
    with pytest.raises(SetupError, match=r"max_attention_window .* cross-attention"):
        Served(folders["t5"], "kv_cache_config.max_attention_window=8")
    with pytest.raises(SetupError, match=r"max_seq_len is 50, but the encoder .* takes 50"):
        load(folders["whisper"], max_seq_len=50)
    with pytest.raises(SetupError, match="it has an encoder"):
        load(folders["qwen2_vl"]).parameters.check_access()
