"""Tiny models, end to end through the Triton backend."""

import pytest
import tiny
import torch
from engines import load, make_engine, new_request, run_requests
from gpu import DTYPES, HAS_FP8, ON_GPU, ints, triton_kernels
from transformers import AutoModelForCausalLM

from splitserve.client.options import make_request
from splitserve.core.utils.errors import SetupError
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.interface import PagedBatch
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.layers.model import Inputs
from splitserve.models.loader.load import load_model
from splitserve.v1.inference_pb2 import ModelInfo
from splitserve.worker.requests.engine_request import make_engine_request

NUM_TOKENS = 40 if ON_GPU else 5
OVERLAP = "disable_overlap_scheduler=no"


@pytest.mark.parametrize(
    ("model_type", "config", "is_deterministic"),
    [("llama", {}, False), ("qwen2", {}, True), ("qwen3", {"head_dim": 64}, False)],
)
def test_greedy_tokens_in_float32_equal_transformers(
    tmp_path, model_type, config, is_deterministic
):
    tiny.write_model(tmp_path, model_type, **config)
    states = [
        new_request(tiny.random_prompt(n, seed=n), NUM_TOKENS, wants_log_probs=True)
        for n in (1, 15, 19)
    ]
    model = load(tmp_path, triton_kernels(is_deterministic))
    sets = (OVERLAP, "max_num_tokens=24", "kv_cache_config.tokens_per_block=16")
    answers = run_requests(make_engine(model, *sets), states)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path)
    for state, (token_ids, log_probs) in zip(states, answers, strict=True):
        with torch.inference_mode():
            logits = oracle(torch.tensor([state.request.prompt + token_ids[:-1]])).logits[
                0, -NUM_TOKENS:
            ]
        expected = logits.log_softmax(-1).max(-1)
        assert token_ids == expected.indices.tolist()
        assert log_probs == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.1)])
def test_request_features_give_what_the_reference_kernels_do(tmp_path, dtype, tolerance):
    features = [
        {"n": 2, "min_p": 0.2, "top_p_decay": 0.5, "repetition_penalty": 2, "bad_words": [[5]]},
        {"beam_width": 2, "logit_bias": {5: 3}, "logprob_token_ids": [1]},
        {"position_ids": range(0, 90, 10), "prompt_logprobs": 1, "return_hidden_states": True},
    ]

    def run(kernels):
        engine = make_engine(load(tmp_path, kernels, dtype), OVERLAP)
        for options in features:
            options = options | {"max_tokens": 3, "logprobs": 2, "seed": 0}
            request = make_request(tiny.random_prompt(9, seed=0), options)
            state = RequestState(make_engine_request(request, 0, ModelInfo(vocab_size=300), {}))
            engine.add_request(state)
        run_requests(engine, [])
        outputs = engine.scheduler.take_outputs()
        tops = [p for o in outputs for d in o.details for p in d.log_probs.top_log_probs]
        scores = [*state.prompt_result.prompt_log_probs, *tops]
        return [output.token_ids for output in outputs], scores

    tiny.write_model(tmp_path)
    (token_ids, scores), expected = run(triton_kernels()), run("reference")
    assert token_ids == expected[0]
    assert scores == pytest.approx(expected[1], abs=tolerance)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision_errs_no_more_than_transformers(tmp_path, dtype):
    """At every position of a prompt: a few alone say little, since their errors vary tenfold."""
    text = tiny.random_prompt(128, seed=0)
    tiny.write_model(tmp_path, dtype=dtype)
    with torch.inference_mode():
        oracles = (
            AutoModelForCausalLM.from_pretrained(tmp_path, dtype=d) for d in (torch.float32, dtype)
        )
        exact, theirs = (oracle(torch.tensor([text])).logits[0].float() for oracle in oracles)
    model, positions = load(tmp_path, triton_kernels()), ints(range(128))
    kv = PagedKv.allocate(model.cache_groups(32)[0], 8, model.kernels.device)
    batch = PagedBatch(kv, ints(range(8))[None], positions, ints([0] * 128), ints([0, 128]))
    ours = (
        model.logits(model.forward(Inputs(ints(text), positions, [batch], positions))).float().cpu()
    )
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()


def test_graphs_padding_overlap_chunks_and_preemption_change_no_deterministic_bit(half_model):
    def make_requests():
        return [
            new_request(
                tiny.random_prompt(n, 0),
                NUM_TOKENS,
                SamplingParams(n % 2, 50, 0.9, n),
                wants_log_probs=True,
            )
            for n in (13, 14, 30)
        ]

    model = load(half_model, triton_kernels(is_deterministic=True))
    plain = ("cuda_graph_config=null", "kv_cache_config.enable_block_reuse=no")
    engine = make_engine(model, *plain)
    alone = [run_requests(engine, [state])[0] for state in make_requests()]
    pool = ["kv_cache_config.tokens_per_block=16", "kv_cache_config.max_tokens=80"]
    sets = [OVERLAP, "cuda_graph_config.batch_sizes=[4]", "max_num_tokens=24", *pool]
    states = make_requests()
    assert run_requests(make_engine(model, *sets), states) == alone
    assert any(state.stats.num_preemptions for state in states)


@pytest.mark.parametrize(
    ("weights", "kv_dtype"),
    [("int8", "int8"), ("int4", "auto"), *[("int8", "fp8")] * (ON_GPU and HAS_FP8)],
)
@pytest.mark.parametrize("is_deterministic", [True, *[False] * ON_GPU])
def test_a_quantized_engine_answers_as_the_reference_does(
    tmp_path, weights, kv_dtype, is_deterministic
):
    checkpoint = find_checkpoint(str(tiny.write_model(tmp_path, "qwen2")))  # it has biases

    def run(kernels, *sets):
        model = load_model(checkpoint, kernels, quantization=weights)
        engine = make_engine(model, f"kv_cache_config.dtype={kv_dtype}", *sets)
        states = [new_request(tiny.random_prompt(n, n), 2, wants_log_probs=True) for n in (1, 5)]
        return run_requests(engine, states)

    answers = run(triton_kernels(is_deterministic), OVERLAP, "max_num_tokens=4")
    expected = run(select_kernels("reference", 1))
    for ours, theirs in zip(answers, expected, strict=True):
        assert ours[0] == theirs[0]
        assert ours[1] == pytest.approx(theirs[1], abs=5e-3)
    if is_deterministic:
        assert run(triton_kernels(True), "cuda_graph_config=null") == answers


@pytest.mark.gpu  # only a GPU has CUDA graphs
def test_a_graph_gives_the_bits_of_the_launches_that_it_captured(half_model):
    model = load(half_model, triton_kernels())

    def run(*sets):
        states = [
            new_request(tiny.random_prompt(n, n), 200, wants_log_probs=True) for n in range(5, 9)
        ]
        return run_requests(make_engine(model, *sets), states)

    assert run(OVERLAP) == run("cuda_graph_config=null")


@pytest.mark.platform("interpreter")
def test_with_no_gpu_triton_is_refused_unless_it_can_be_interpreted(tiny_model, monkeypatch):
    with pytest.raises(SetupError, match="interpreter cannot multiply bfloat16"):
        load(tiny_model, triton_kernels())
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(SetupError, match="kernels: triton needs a GPU"):
        select_kernels("triton", 1, "auto")
