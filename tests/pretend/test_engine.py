"""Each of the engine's features that has a CUDA branch, with tiny models."""

import adapters
import media
import numpy as np
import pytest
import tiny
import torch
import towers
import variants
from encoder_engines import Served
from engines import load as load_on_cpu
from engines import make_engine, new_request, run_requests
from pretend_cuda import graphs
from pretend_cuda.card import NAME
from pretend_cuda.engines import load, start
from pretend_cuda.install import pretend_cuda
from pretend_cuda.start_up import quick_start_up
from published import quantize

from splitserve.client.options import make_request
from splitserve.core.utils.errors import SetupError
from splitserve.engine.types.multimodal import MultimodalInput
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.cuda import backend
from splitserve.v1.inference_pb2 import ModelInfo, Request
from splitserve.v1.media_pb2 import MediaInfo
from splitserve.worker.requests.engine_request import make_engine_request

ONE_LORA = "lora_config={max_loras: 1, max_lora_rank: 4}"


def requests_of(*lengths, max_tokens=3):
    return [
        new_request(tiny.random_prompt(n, n), max_tokens, wants_log_probs=True) for n in lengths
    ]


def serve(card, engine, states):
    """Their answers. No request may wait for a capture."""
    card.counts.clear()
    answers = run_requests(engine, states)
    assert card.counts["captures"] == 0
    return answers


def assert_as_transformers(folder, states, answers, tolerance=1e-3):
    for state, (token_ids, log_probs) in zip(states, answers, strict=True):
        logits = variants.their_logits(folder, (*state.request.prompt, *token_ids[:-1]))[
            -len(token_ids) :
        ]
        expected = logits.log_softmax(-1).max(-1)
        assert token_ids == expected.indices.tolist()
        assert log_probs == pytest.approx(expected.values.tolist(), abs=tolerance)


def test_a_warm_up_that_is_interpreted_whole_leads_to_the_tokens_of_transformers(llama):
    """With chunks, padded replays, overlap and a preemption."""
    pool = ["kv_cache_config.tokens_per_block=16", "kv_cache_config.max_tokens=48"]
    states = requests_of(12, 15, max_tokens=7)
    with pretend_cuda() as card:
        engine = start(*load(llama, *pool, "max_num_tokens=8", "cuda_graph_config.batch_sizes=[4]"))
        answers = serve(card, engine, states)
    assert card.counts["replays"]
    assert any(state.stats.num_preemptions for state in states)
    assert_as_transformers(llama, states, answers)


@pytest.mark.parametrize(
    ("family", "sets"),
    [
        ("deepseek_v3", []),
        ("gemma2", ["deterministic=true"]),
        ("gpt2", ["cuda_graph_config=null"]),
        ("mixtral", ["kernels=reference"]),
        ("qwen3_5_text", []),
        ("gemma4_text", []),
        ("olmo", []),  # through transformers
    ],
)
def test_a_family_gives_the_tokens_of_transformers(card, tmp_path, family, sets):
    is_native = family in variants.FAMILIES | variants.HYBRIDS
    folder = variants.folder_of(family) if is_native else tiny.write_model(tmp_path, family)
    model, settings = load(folder, "dtype=float32", "cuda_graph_config.batch_sizes=[3]", *sets)
    states = requests_of(3, max_tokens=2)
    assert_as_transformers(folder, states, serve(card, start(model, settings), states))


@pytest.mark.release
@pytest.mark.parametrize("name", ["qwen3_vl", "mistral3", "gemma3", "gemma4", "kimi_k25"])
def test_an_image_gives_the_tokens_of_transformers(name):
    folder, images = towers.folder_of(name), [media.picture(40, 20)]
    inputs = towers.inputs_for(folder, images, "?")
    expected = media.greedy(folder, inputs, 2, eos_token_id=None)
    with pretend_cuda(), quick_start_up():
        sets = "dtype=float32", "max_num_tokens=72", "cuda_graph_config.batch_sizes=[1]"
        model, settings = load(folder, *sets)
        served = Served(folder, model=model, engine=start(model, settings))
        (answer,) = served.run(served.request(inputs["input_ids"][0].tolist(), 2, media=images))
    media.assert_same(*answer, expected)


def test_replayed_steps_reach_a_recurrent_state_once(card):
    """With chunks, padding, overlap and a hit. The graphs are checked against eager steps first."""
    folder = variants.folder_of("qwen3_5_text")
    sets = (
        "dtype=float32",
        "kv_cache_config.tokens_per_block=16",
        "cuda_graph_config.batch_sizes=[3]",
    )
    engine = start(*load(folder, *sets))
    for states in (requests_of(2, 33), requests_of(33)):
        assert_as_transformers(folder, states, serve(card, engine, states))
        assert card.counts["replays"]
    assert states[0].stats.num_cached_tokens == 16


@pytest.mark.parametrize("form", ["int8", "gptq, desc_act"])
def test_quantized_weights_and_kv_give_what_the_cpu_does(card, llama, tmp_path, form):
    folder, quantization = llama, "int8"
    if form != "int8":
        source = variants.write(tmp_path / "source", "qwen3", intermediate_size=96)
        folder, quantization = quantize(source, tmp_path, form)[0], None
    kv = "kv_cache_config.dtype=int8"
    sets = [kv, "dtype=float32", f"quantization={quantization or 'null'}"]
    (ours,) = serve(card, start(*load(folder, *sets, "max_batch_size=1")), requests_of(3))
    on_cpu = load_on_cpu(folder, "reference", "float32", quantization=quantization)
    (expected,) = run_requests(make_engine(on_cpu, kv), requests_of(3))
    assert ours[0] == expected[0]
    assert ours[1] == pytest.approx(expected[1], abs=5e-3)


def test_request_features_give_what_the_cpu_does(card, llama, monkeypatch):
    monkeypatch.setattr(backend, "_LOGITS_AT_ONCE", 2 * tiny.VOCAB_SIZE)
    drafts = {"tokens": [7, 8], "acceptance_threshold": 1e-9}
    features = [
        {"n": 2, "min_p": 0.2, "top_p_decay": 0.5, "repetition_penalty": 2, "bad_words": [[5]]},
        {"beam_width": 2, "logit_bias": {5: 3}, "logprob_token_ids": [1]},
        {"position_ids": range(0, 50, 10), "prompt_logprobs": 1, "return_hidden_states": True},
        {"external_draft_tokens_config": drafts, "return_generation_logits": True},
    ]

    def run(engine):
        states = []
        for options in features:
            options = options | {"max_tokens": 3, "logprobs": 2, "seed": 0}
            request = make_request(tiny.random_prompt(5, seed=0), options)
            made = make_engine_request(request, 0, ModelInfo(vocab_size=tiny.VOCAB_SIZE), {})
            states.append(RequestState(made))
            engine.add_request(states[-1])
        serve(card, engine, [])
        outputs = sorted(engine.scheduler.take_outputs(), key=lambda o: states.index(o.state))
        tops = [p for o in outputs for d in o.details for p in d.log_probs.top_log_probs]
        scores = [*states[2].prompt_result.prompt_log_probs, *tops]
        return [token_id for output in outputs for token_id in output.token_ids], scores

    token_ids, scores = run(start(*load(llama, "max_batch_size=8")))
    overlap = "disable_overlap_scheduler=no", "max_num_tokens=24"
    expected = run(make_engine(load_on_cpu(llama, "reference"), *overlap))
    assert token_ids == expected[0]
    assert scores == pytest.approx(expected[1], abs=1e-3)


def test_loras_have_their_graphs_before_the_first_request(card, llama, tmp_path):
    folders = [
        adapters.write_lora(llama, tmp_path / "a", **adapters.EVERYWHERE),
        adapters.write_prompt(llama, tmp_path / "b"),
    ]
    model, settings = load(llama, ONE_LORA, "max_batch_size=2")
    prompt = tiny.random_prompt(3, seed=0)
    states = [adapters.request_with(llama, model, folder, prompt, 3) for folder in folders]
    answers = serve(card, start(model, settings), states)
    assert card.counts["replays"] == 2
    for folder, answer in zip(folders, answers, strict=True):
        adapters.assert_as_peft(llama, folder, prompt, *answer)


def test_a_draft_model_shares_its_graphs_memory_with_the_target(card, llama, tmp_path):
    draft = adapters.write_near_copy(llama, tmp_path)
    config = f"decoding_type: DraftTarget, speculative_model: {draft}, max_draft_len: 2"
    sets = f"speculative_config={{{config}, adaptive_draft_len: false}}", "max_batch_size=1"
    engine, states = start(*load(llama, *sets)), requests_of(3, max_tokens=6)
    assert_as_transformers(llama, states, serve(card, engine, states))
    assert engine.scheduler.totals.num_accepted_tokens
    assert card.counts["replays"]


def test_an_encoder_decoder_gives_what_the_cpu_does_through_replays(card, tmp_path):
    def make_requests():
        request = Request(input_token_ids=[1, 1, 1, 0])
        request.multimodal_input.multimodal_positions.append(0)
        request.multimodal_input.multimodal_lengths.append(3)
        request.multimodal_input.multimodal_hashes.append(bytes(32))
        encoded = MultimodalInput(request, MediaInfo(placeholder_id=1, decoder_start_ids=[0]))
        encoded.rows[0] = np.random.default_rng(0).standard_normal((3, 48), np.float32)
        return [new_request(request.input_token_ids[:], 3, wants_log_probs=True, media=encoded)]

    folder = media.write_t5(tmp_path)
    (ours,) = serve(card, start(*load(folder, "max_batch_size=1")), make_requests())
    assert card.counts["replays"] == 3  # the decoder's first token is a decode too
    (expected,) = run_requests(make_engine(load_on_cpu(folder, "reference")), make_requests())
    assert ours[0] == expected[0]
    assert ours[1] == pytest.approx(expected[1], abs=1e-3)


def test_blocks_go_to_the_tiers_and_back_while_steps_run(card, llama, tmp_path):
    pool = "tokens_per_block: 16, max_tokens: 48, host_cache_size: 1MiB"
    engine = start(*load(llama, f"kv_cache_config={{{pool}, disk_cache_dir: {tmp_path}}}"))
    states = [state for length in (17, 33, 17) for state in requests_of(length, max_tokens=2)]
    for state in states:
        engine.add_request(state)
        while not state.sequences[0].has_ended:
            engine.step()
    assert states[2].stats.num_blocks_from_host == 1
    sequences = [state.sequences[0] for state in states]
    assert_as_transformers(llama, states, [(s.token_ids[-2:], s.log_probs) for s in sequences])


def frozen_token_ids(graph):
    """As if the embedding's launch had been given the ids as numbers."""
    work, (args, constants, result) = graph._nodes[0]
    args = [torch.zeros(8, dtype=torch.int32) if x is args[1] else x for x in args]
    graph._nodes[0] = work, (args, constants, result)


def lost_cache_writes(graph):
    graph._nodes[:] = [node for node in graph._nodes if "rotary" not in node[0].name]


def lost_loras(graph):
    graph._nodes[:] = [node for node in graph._nodes if node[0].name != "_expand"]


@pytest.mark.parametrize("spoil", [frozen_token_ids, lost_cache_writes, lost_loras])
def test_a_graph_that_differs_from_the_eager_step_stops_the_start(card, llama, monkeypatch, spoil):
    end_capture = graphs.Graph._end_capture
    monkeypatch.setattr(graphs.Graph, "_end_capture", lambda g: (end_capture(g), spoil(g)))
    sets = ["max_batch_size=1", *[ONE_LORA] * (spoil is lost_loras)]
    words = f"On the {NAME}, the CUDA graph for a batch of 1 .* cuda_graph_config to null"
    with pytest.raises(SetupError, match=words):
        start(*load(llama, *sets))
    if spoil is frozen_token_ids:
        assert start(*load(llama, *sets, "cuda_graph_config=null"))
