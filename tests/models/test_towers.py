"""Tiny models with vision towers in one engine, against transformers and its processors."""

import asyncio
import itertools
import random

import media
import numpy as np
import pytest
import tiny
import torch
import towers
import transformers
from encoder_engines import IMAGES, Served
from engines import NATIVE_KERNELS, new_request, worker_settings

from splitserve.client import Encoded
from splitserve.client.options import make_request
from splitserve.core.adapters.embeddings import Embeddings
from splitserve.core.config.limits import limits_of
from splitserve.core.config.server import MediaConfig
from splitserve.core.multimodal.grids import count_rows, grid_for
from splitserve.core.multimodal.processor import MediaProcessor
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.core.utils.tensors import from_tensor
from splitserve.engine.types.request import AdapterInput
from splitserve.entrypoints.worker.rank_setup import check_room_for_images
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.router.text.image_parts import take_images
from splitserve.router.text.prompts import TextThreads, tokenize_prompt
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.v1.media_pb2 import Media
from splitserve.v1.worker_pb2 import WorkerInfo

SMALL = media.picture(14, 12, seed=3)  # which some give one token
CASES = [*IMAGES, SMALL], IMAGES[1:], []
SETS = "max_num_tokens=72", "kv_cache_config.tokens_per_block=16"
SLOW_TRITON = pytest.param("triton", marks=pytest.mark.release)


def cases_for(folder):
    """Each as transformers' inputs, and as our prompt and images."""
    for images in CASES:
        inputs = towers.inputs_for(folder, images, 4 * towers.TEXT)
        yield inputs, inputs["input_ids"][0].tolist(), images


def assert_as_transformers(folder, *sets, count=None, **options):
    served, cases = Served(folder, *SETS, *sets, **options), list(cases_for(folder))[:count]
    outputs = served.run(*(served.request(prompt, 4, media=own) for _, prompt, own in cases))
    for output, (inputs, *_) in zip(outputs, cases, strict=True):
        token_ids, log_probs = media.greedy(folder, inputs, 4, eos_token_id=None)
        assert output == (token_ids, pytest.approx(log_probs, abs=1e-4))


@pytest.mark.parametrize("name", towers.CONFIGS)
def test_a_batch_gives_the_output_of_transformers(name):
    assert_as_transformers(towers.folder_of(name))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("kimi_k25", {}),
        ("qwen3_vl_moe", {}),
        ("mistral3", {"vision_feature_layer": -2, "text_config": towers.text_of("ministral3")}),
        ("gemma4", {"text_config": towers.text_of("gemma4_text")}),  # whose images are causal
    ],
)
def test_other_options_and_the_names_that_transformers_holds_work_too(tmp_path, name, changes):
    assert_as_transformers(towers.write(tmp_path, name, False, **changes), count=1)


@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS[1:], "reference", SLOW_TRITON])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_deepstack_and_attention_within_an_image_work_on_every_backend(name, kernels):
    folder = towers.folder_of(name)
    assert_as_transformers(folder, "cuda_graph_config=null", count=1, kernels=kernels)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_the_bits_depend_on_no_chunk_hit_batch_draft_or_preemption(name):
    folder = towers.folder_of(name)
    cases = [case[1:] for case in cases_for(folder)]
    cases += [(prompt[:-30], images) for prompt, images in cases]  # they hit the others' blocks
    alone = Served(folder, "kv_cache_config.enable_block_reuse=false", dtype="bfloat16")
    expected = [alone.run(alone.request(prompt, 20, media=own))[0] for prompt, own in cases]
    budget = alone.info.media.max_bidirectional_tokens or 13
    longest = max(len(prompt) for prompt, _ in cases)
    sets = SETS[1], f"max_num_tokens={budget}", f"kv_cache_config.max_tokens={longest + 64}"
    for more in (
        "speculative_config.decoding_type=NGram",
        "scheduler_config.context_chunking_policy=EQUAL_PROGRESS",
        "disable_overlap_scheduler=false",
    ):
        tight = Served(folder, *sets, more, dtype="bfloat16", num_threads=3)
        states = [tight.request(prompt, 20, media=own) for prompt, own in cases]
        assert tight.run(*states) == expected
        assert not tight.engine.scheduler.cache.counts().in_use


def test_a_hit_may_end_within_an_image_whose_tokens_see_each_other():
    served = Served(towers.folder_of("gemma3"), SETS[1])
    prompt = [5, towers.START, towers.IMAGE, towers.END]
    cold, warm = (served.request(prompt, media=IMAGES[:1]) for _ in range(2))
    assert served.run(cold) == served.run(warm)
    assert warm.stats.num_cached_tokens in warm.request.media.image_at(2)[1:]


def test_a_snapshot_of_a_state_is_reused_only_after_the_same_image():
    served, prompt = Served(towers.folder_of("qwen3_5"), SETS[1]), [5, towers.IMAGE, *[6] * 60]
    other = media.picture(*IMAGES[0].size, seed=2)
    states = [served.request(prompt, media=[image]) for image in (IMAGES[0], IMAGES[0], other)]
    cold, warm, fresh = map(served.run, states)
    assert cold == warm != fresh
    assert [state.stats.num_cached_tokens for state in states] == [0, 64, 0]
    assert served.num_encoded == 2


@pytest.mark.parametrize("room", ["max_num_tokens=25", "kv_cache_config.max_attention_window=16"])
def test_an_image_gets_a_step_among_streams_that_would_leave_it_no_room(room):
    folder, prompt = towers.folder_of("gemma3"), [5, towers.IMAGE, 6, towers.IMAGE, 7]
    alone, served = Served(folder, room), Served(folder, "max_num_tokens=25", room)
    streams = [served.request(tiny.random_prompt(3, seed), 200) for seed in range(3)]
    for state in (*streams, last := served.request(prompt, 2, media=IMAGES)):
        served.engine.add_request(state)
    for _ in range(12):
        served.engine.step()
    (sequence,), (expected,) = last.sequences, alone.run(alone.request(prompt, 2, media=IMAGES))
    assert sequence.log_probs == expected[1]
    assert not any(state.sequences[0].has_ended for state in streams)


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        (["max_num_tokens=24"], "The 25 tokens of an image .* max_num_tokens is 24"),
        (
            ["kv_cache_config={max_attention_window: 16, max_tokens: 48, tokens_per_block: 16}"],
            "no room for them beside a window",
        ),
    ],
)
def test_settings_that_leave_no_room_for_an_image_are_refused(sets, words):
    served = Served(towers.folder_of("gemma3"), *sets)
    with pytest.raises(SetupError, match=words):
        check_room_for_images(served.info.media, served.engine, worker_settings(*sets))


def test_an_encoders_output_has_its_deepstack_features_and_can_be_brought_back():
    served, prompt = Served(towers.folder_of("qwen3_vl")), [5, towers.IMAGE, 6]
    expected = served.run(state := served.request(prompt, media=IMAGES[:1]))
    rows, grid = state.request.media.rows[0], state.request.media.spans[0].grid
    assert rows.shape[1] == 3 * served.info.hidden_size
    encoded = Encoded(rows, (grid.rows, grid.columns))
    served.encoder.encode = lambda given: from_tensor(given.embedding)
    assert served.run(served.request(prompt, multimodal_embedding=[encoded])) == expected
    with pytest.raises(RequestError, match=r"must be \[\d+, 192\]"):
        served.request(prompt, multimodal_embedding=[encoded._replace(embedding=rows[:, :64])])


def test_a_tuned_prompt_shares_a_step_with_deepstack_features():
    served = Served(towers.folder_of("qwen3_vl"), "kv_cache_config.enable_block_reuse=false")
    table = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
    tuned = AdapterInput(embeddings=Embeddings(tiny.VOCAB_SIZE, table))

    def states():
        prompt = [tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 1, 5]
        yield new_request(prompt, 3, wants_log_probs=True, adapter=tuned)
        yield served.request([5, towers.IMAGE], media=IMAGES[:1])

    pair = list(states())
    pair[1].request.media.ask_for([0])  # so that it does not wait a step
    assert served.run(*pair) == [served.run(state)[0] for state in states()]


def test_a_brought_embedding_cannot_be_larger_than_a_step_is_sure_to_hold():
    served = Served(towers.folder_of("gemma3"))
    encoded = Encoded(np.zeros((30, 64), np.float32), (5, 6))
    with pytest.raises(RequestError, match="does not match the placeholders"):
        served.request([5, towers.IMAGE], multimodal_embedding=[encoded])


@pytest.mark.parametrize("name", ["mistral3", "gemma3", "gemma4", "kimi_k25"])
def test_the_router_makes_the_processors_tokens_from_a_chat(name):
    served, rng = Served(folder := towers.folder_of(name)), random.Random(0)
    files = {x.name: x.read_bytes() for x in find_checkpoint(str(folder)).tokenizer_files()}
    tokenizer, info = Tokenizer(files, None, True), served.info
    limits = limits_of((WorkerInfo(model=info, max_prompt_len=4096, max_decode_len=4096), "mixed"))
    sizes = [(rng.randint(4, 300), rng.randint(4, 300)) for _ in range(10)]

    async def tokens_for(images):
        request = make_request(media.chat(towers.TEXT, *images), {})
        take_images(request, info)
        await tokenize_prompt(request, tokenizer, limits, TextThreads(1), info.media)
        await MediaProcessor(MediaConfig()).prepare(request, limits, tokenizer.encode)
        return request.input_token_ids

    for own in ([(9, 9)], [(190, 2), (2, 190)], sizes):
        images = list(itertools.starmap(media.picture, own))
        expected = towers.inputs_for(folder, images)["input_ids"][0].tolist()
        assert asyncio.run(tokens_for(images)) == expected


def test_a_template_that_takes_plain_text_gets_parts_only_for_a_message_with_images():
    """Mistral's would print a tool's answer as a Python list."""
    checkpoint = find_checkpoint(str(towers.folder_of("mistral3")))
    files = {path.name: path.read_bytes() for path in checkpoint.tokenizer_files()}
    template = "{% for m in messages %}{{ m.content | string }};{% endfor %}"
    messages = [{"role": "system", "content": "Hi"}, *media.chat("", SMALL)]
    request = make_request(messages, {})
    asyncio.run(tokenize_prompt(request, Tokenizer(files, template, True), None, TextThreads(1)))
    assert request.prompt == "Hi;[{'type': 'image'}];"


@pytest.mark.parametrize("name", ["qwen3_vl", "mistral3", "gemma3", "gemma4", "kimi_k25"])
def test_the_tower_makes_the_rows_that_the_router_counts_at_any_detail(name):
    encoder = Served(towers.folder_of(name)).encoder
    encoder.warm_up(MediaConfig())
    for size, edge in itertools.product([(200, 90), (33, 170)], (0, 50)):
        given = Media(data=media.file_of(media.picture(*size)), longest_edge=edge)
        grid = grid_for(*size, given, encoder.info, "media")
        assert len(encoder.encode(given)) == count_rows(grid, encoder.info)


_WIDE = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_QWEN_TOWER = {"hidden_size": 1152, "depth": 27, "out_hidden_size": 2048}
# The text's hidden size, the tower's keys that are not transformers' defaults, and its weights.
PUBLISHED_TOWERS = {
    "qwen3_vl_moe": (2048, _QWEN_TOWER, 539e6),
    "qwen3_5_moe": (2048, _QWEN_TOWER, 447e6),
    "mistral3": (5120, None, 439e6),
    "gemma3": (
        2560,
        _WIDE
        | {"num_hidden_layers": 27, "image_size": 896, "patch_size": 14, "vision_use_head": False},
        420e6,
    ),
    "gemma4": (
        2816,
        _WIDE
        | {"num_hidden_layers": 27, "num_key_value_heads": 16, "head_dim": 72, "standardize": True},
        573e6,
    ),
    "kimi_k25": (7168, None, 471e6),
}


@pytest.mark.parametrize("name", PUBLISHED_TOWERS)
def test_a_tower_is_built_at_its_published_shape(name):
    hidden_size, vision, count = PUBLISHED_TOWERS[name]
    encoder = Served(towers.folder_of(name)).encoder
    encoder._hf = transformers.AutoConfig.for_model(name, vision_config=vision)
    encoder._hf.text_config.hidden_size = hidden_size
    with torch.device("meta"):
        module = encoder._build()
    assert sum(each.numel() for each in module.parameters()) == pytest.approx(count, abs=1e6)
