"""Models of no native family: each matches transformers, or is refused with the reason."""

import json

import grpc
import pytest
import tiny
import torch
from engines import load, make_engine, new_request, run_requests
from fleets import TRANSPORT, Worker, context_only, generation_only, make_request
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.olmo import modeling_olmo

from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.families import FAMILIES
from splitserve.models.transformers_backend.model import TransformersModel
from splitserve.v1 import admin_pb2
from splitserve.v1.admin_pb2_grpc import AdminStub

WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
LLAMA4 = EXPERTS | {"head_dim": 16, "intermediate_size_mlp": 100}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "original_max_position_embeddings": 128,
    "factor": 32.0,
}
FITTING = {
    "cohere2": WINDOWS,  # scaled logits, and layers with no rotation
    "gpt_neox": {},  # one matrix for Q, K and V, with a bias
    "olmoe": EXPERTS,
    "opt": {"ffn_dim": 100, "word_embed_proj_dim": 32},  # learned positions, and a narrow head
    "vaultgemma": WINDOWS | CAPS | {"head_dim": 32},  # scaled embeddings, tied to the head
}
PROMPTS = [tiny.random_prompt(length, seed=length) for length in (1, 33, 100)]


def write(folder, model_type, **config):
    return tiny.write_model(folder, model_type, **{"initializer_range": 0.1} | config)


@torch.inference_mode()
def their_log_probs(folder, prompt, output):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    logits = model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(dim=-1)


def assert_matches(folder, prompt, output, log_probs, tolerance=1e-4):
    theirs = their_log_probs(folder, prompt, output)
    assert log_probs == pytest.approx(theirs[range(len(output)), output].tolist(), abs=tolerance)
    assert log_probs == pytest.approx(theirs.amax(dim=-1).tolist(), abs=tolerance)  # greedy


def generate(model, *sets):
    """In chunks, and all in one batch."""
    states = [new_request(list(prompt), 6, wants_log_probs=True) for prompt in PROMPTS]
    return run_requests(make_engine(model, "max_num_tokens=48", *sets), states)


@pytest.fixture(scope="module")
def cohere2(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cohere2"), "cohere2", logit_scale=0.7, **WINDOWS)


@pytest.mark.parametrize("model_type", FITTING)
def test_a_model_that_fits_matches_transformers(model_type, tmp_path):
    model = load(write(tmp_path, model_type, **FITTING[model_type]))
    sizes = [group.window.size for group in model.cache_groups(32)]
    assert sizes == ([0, 40] if "sliding_window" in FITTING[model_type] else [0])
    for prompt, answer in zip(PROMPTS, generate(model), strict=True):
        assert_matches(tmp_path, prompt, *answer)


def test_fewer_bits_take_less_memory_and_stay_close(cohere2):
    models = [load(cohere2), load(cohere2, dtype="bfloat16"), load(cohere2, quantization="int8")]
    sizes = [sum(x.nbytes for x in model.parameters.tensors()) for model in models]
    assert [size / sizes[0] for size in sizes] == pytest.approx([1, 0.5, 0.27], abs=0.02)
    assert len({model.digest for model in models}) == 3
    for model in models[1:]:
        for prompt, answer in zip(PROMPTS, generate(model), strict=True):
            assert_matches(cohere2, prompt, *answer, tolerance=0.1)


def test_a_window_from_the_settings_narrows_its_own(cohere2, tmp_path):
    narrow = WINDOWS | {"sliding_window": 16}
    write(tmp_path, "cohere2", logit_scale=0.7, **narrow)
    answers = generate(load(cohere2), "kv_cache_config.max_attention_window=[16, 4096]")
    assert_matches(tmp_path, PROMPTS[-1], *answers[-1])


def test_a_weight_that_its_code_reads_for_itself_stays_as_it_is(tmp_path, monkeypatch):
    def forward(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * (x @ mlp.up_proj.weight.T))

    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", forward)
    assert_matches(tmp_path, PROMPTS[-1], *generate(load(write(tmp_path, "olmo")))[-1])


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("bloom", {}, "none of its layers calls transformers' attention interface"),
        ("falcon", {"alibi": True}, "changes the mask of its attention"),
        ("gpt_oss", EXPERTS | {"head_dim": 16}, "learned sinks"),
        ("llama4_text", LLAMA4 | {"attention_chunk_size": 1000}, "in chunks"),
        ("llama4_text", LLAMA4 | {"no_rope_layers": [1, 0]}, "from its cache's length"),
        ("bert", {}, "has no causal mask"),
        ("roberta", {"is_decoder": True}, "position ids that count from 0"),
        ("olmo", {"rope_parameters": LONG_ROPE}, "change with the length of the sequence"),
        (
            "minicpm3",
            {"num_key_value_heads": 4, "v_head_dim": 8},
            "96 elements a head, and values 8",
        ),
        ("jamba", {"attn_layer_offset": 1, "num_experts": 2}, "also mix outside attention"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_reason(
    model_type, config, reason, tmp_path, monkeypatch
):
    """Even if the trial without weights could not tell."""
    monkeypatch.setattr("splitserve.models.transformers_backend.model.check_outline", print)
    monkeypatch.delitem(FAMILIES, model_type, raising=False)  # the plainest examples are native
    with pytest.raises(SetupError, match=reason):
        load(write(tmp_path, model_type, **config), dtype="bfloat16")


def test_a_model_fits_within_the_length_at_which_its_keys_start_to_change(tmp_path):
    model = load(write(tmp_path, "olmo", rope_parameters=LONG_ROPE), max_seq_len=128)
    assert_matches(tmp_path, PROMPTS[-1], *generate(model)[-1])
    with pytest.raises(SetupError, match=r"max_seq_len is 4097, but .* has only 4096 positions"):
        load(tmp_path, max_seq_len=4097)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_attention_that_only_looks_standard_is_caught_by_its_logits(tmp_path, monkeypatch, dtype):
    standard = modeling_olmo.eager_attention_forward

    def sharper(module, query, *arguments, **options):
        return standard(module, 1.01 * query, *arguments, **options)

    monkeypatch.setattr(modeling_olmo, "eager_attention_forward", sharper)
    with pytest.raises(SetupError, match="off transformers' own"):
        load(write(tmp_path, "olmo"), dtype=dtype)


def test_in_half_precision_it_may_err_only_as_far_as_rounding_explains(tmp_path, monkeypatch):
    exact = TransformersModel.logits

    def logits(model, hidden_states):
        return exact(model, hidden_states) * (1.14 if model.dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(TransformersModel, "logits", logits)
    with pytest.raises(SetupError, match=r"1[34].\d% off transformers' own"):
        load(write(tmp_path, "olmo"), dtype="bfloat16")


@pytest.mark.parametrize(
    ("weight", "reason"),
    [(None, "weights lack model.norm.weight"), (torch.ones(3), r"has shape \(3,\), but config")],
)
def test_a_missing_or_misshapen_weight_is_never_made_up(weight, reason, tmp_path):
    file = write(tmp_path, "ernie4_5") / "model.safetensors"
    weights = load_file(file) | {"model.norm.weight": weight}
    save_file({name: x.clone() for name, x in weights.items() if x is not None}, file)
    with pytest.raises(SetupError, match=reason):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"architectures": ["OlmoForSequenceClassification"]}, "unsupported architecture"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "an encoder-decoder"),
        ({"layer_types": ["full_attention", "conv"]}, "its conv layers keep state"),
        ({"quantization_config": {"quant_method": "awq"}}, "it is quantized"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "own code .* is never run"),
    ],
)
def test_what_the_config_rules_out_is_refused_before_any_weights(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "olmo"} | config))
    with pytest.raises(SetupError, match=reason):
        find_checkpoint(str(tmp_path))


def test_workers_hand_off_and_release_its_memory_but_take_no_new_weights(cohere2):
    with Worker("context", cohere2) as context, Worker("generation", cohere2) as generation:
        admin = AdminStub(generation.ready().channel)
        admin.ReleaseMemory(admin_pb2.ReleaseMemoryRequest())
        admin.ResumeMemory(admin_pb2.ResumeMemoryRequest())
        update = admin_pb2.UpdateWeightsFromDiskRequest(model_path=str(cohere2))
        with pytest.raises(grpc.RpcError, match="it runs through transformers"):
            admin.UpdateWeightsFromDisk(update)
        with pytest.raises(grpc.RpcError, match="it runs through transformers"):
            admin.GetWeightsByName(admin_pb2.GetWeightsByNameRequest(name="lm_head.weight"))

        request = make_request(PROMPTS[-1], 10)
        params = context.ready().generate(context_only(request)).context_phase_params
        result = generation.generate(generation_only(request, params))
    assert result.perf_metrics.transport == TRANSPORT
    assert_matches(cohere2, PROMPTS[-1], list(result.output_token_ids), list(result.log_probs))


def test_a_worker_refuses_to_promise_the_same_bits(cohere2):
    with Worker("mixed", cohere2, "deterministic=true") as worker:
        assert worker.process.wait(120) == 1
        assert "deterministic: true needs a native family" in worker.log
