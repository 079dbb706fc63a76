"""LoRAs, tuned prompts and embeddings against peft, in one process."""

import dataclasses
import json
import re
import shutil

import adapters
import peft
import pytest
import tiny
import torch
import towers
import variants
from adapters import read, request_with
from engines import NATIVE_KERNELS, load, make_engine, run_requests, worker_settings
from safetensors.torch import load_file, save_file

from splitserve.core.config.server import LoraConfig
from splitserve.core.utils.errors import SetupError
from splitserve.engine.types.request import PromptOutputOptions
from splitserve.engine.types.sampler_output import OutputOptions
from splitserve.models.config.checkpoint import Checkpoint
from splitserve.models.config.parsing import decoder_config, read_config
from splitserve.models.loader.peft import read_adapter


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def mixture(base, tmp_path_factory):
    """Different ranks, modules and scalings, a tuned prompt, and none."""
    kinds = [
        {"r": 1, "target_modules": ["v_proj"]},
        {"r": 19, "use_rslora": True, "lora_alpha": 2},
        {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {r"1\.self_attn\.q_proj": 1}},
        {"r": 8, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"r": 17, "target_modules": ["embed_tokens", "lm_head"]},
    ]
    new = tmp_path_factory.mktemp
    loras = [adapters.write_lora(base, new("lora"), i, **kind) for i, kind in enumerate(kinds)]
    return [*loras[:2], None, adapters.write_prompt(base, new("prompt")), *loras[2:], loras[1]]


@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS, "reference"])
def test_a_mixed_batch_matches_peft(base, mixture, kernels):
    model = load(base, kernels, num_threads=2)
    prompts = [tiny.random_prompt(35, seed=0)[: 35 - i] for i in range(len(mixture))]
    states = [request_with(base, model, *pair) for pair in zip(mixture, prompts, strict=True)]
    answers = run_requests(
        make_engine(model, "max_num_tokens=50", "lora_config.max_loras=3"), states
    )
    for folder, prompt, answer in zip(mixture, prompts, answers, strict=True):
        adapters.assert_as_peft(base, folder, prompt, *answer)


@pytest.mark.parametrize("kernels", NATIVE_KERNELS)
@pytest.mark.parametrize(("dtype", "quantization"), [("bfloat16", None), ("float16", "int8")])
def test_no_bit_depends_on_the_batch_or_the_slot(base, mixture, kernels, dtype, quantization):
    model = load(base, kernels, dtype, quantization=quantization)

    def states():
        return [request_with(base, model, each, tiny.random_prompt(37, seed=0)) for each in mixture]

    together = run_requests(make_engine(model), states())
    assert len({str(answer) for answer in together}) == len(set(mixture))
    one_by_one = make_engine(model, "lora_config.max_loras=1", "max_num_tokens=3")
    assert run_requests(one_by_one, states()[::-1])[::-1] == together


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("phi3", "all-linear"),
        ("gpt2", "all-linear"),
        ("gemma2", "all-linear"),
        ("qwen3", "all-linear"),
        ("mixtral", ["q_proj", "o_proj"]),
        ("qwen3_5_text", ["q_proj", "v_proj", "o_proj", "down_proj"]),  # the queries have gates
        ("nemotron_h", r".*mixer\.(k_proj|up_proj)"),
        ("olmo2", "all-linear"),
        ("llama4_text", r".*(self_attn\.._proj|feed_forward\.down_proj)"),
        ("gpt2", ["wte", "lm_head"]),
        ("gemma2", ["embed_tokens", "lm_head"]),  # tied, scaled and capped
    ],
)
def test_other_families_match_peft(tmp_path, family, modules):
    variants.write(base := tmp_path / "base", family)
    lora = adapters.write_lora(base, tmp_path / "lora", target_modules=modules)
    folders = [lora, adapters.write_prompt(base, tmp_path / "prompt")]
    model, prompt = load(base, dtype="float32", max_seq_len=64), tiny.random_prompt(20, seed=0)
    answers = run_requests(
        make_engine(model), [request_with(base, model, f, prompt) for f in folders]
    )
    for folder, answer in zip(folders, answers, strict=True):
        adapters.assert_as_peft(base, folder, prompt, *answer)


def test_a_lora_on_layers_of_several_shapes_matches_peft(tmp_path):
    """Gemma 4 has two sizes of heads and of MLPs, and some layers lack keys or values."""
    base, prompt = variants.folder_of("gemma4_text"), tiny.random_prompt(20, seed=0)
    lora = adapters.write_lora(base, tmp_path, target_modules=r".*(_proj|embed_tokens)")
    adapters.assert_as_peft(base, lora, prompt, *answer_of(base, lora, prompt))


def answer_of(base, lora, prompt):
    model = load(base, dtype="float32", max_seq_len=64)
    return run_requests(make_engine(model), [request_with(base, model, lora, prompt)])[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["q_proj"], "save_embedding_layers": True}),
        ("qwen3", {"target_modules": ["q_proj"], "save_embedding_layers": True}),
        ("llama", {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["norm"]}),
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_unchanged_copies_of_the_base_and_tied_loras_match_peft(tmp_path, family, options):
    base, prompt = variants.folder_of(family), tiny.random_prompt(20, seed=0)
    lora = adapters.write_lora(base, tmp_path, **options)
    adapters.assert_as_peft(base, lora, prompt, *answer_of(base, lora, prompt))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_copy_that_a_trainer_rounded_and_widened_is_unchanged(base, plain_lora, tmp_path, dtype):
    """QLoRA's preparation widens to float32 what was loaded in half precision."""
    checkpoint = Checkpoint(str(base), shutil.copytree(base, tmp_path / "base"))
    config = decoder_config(checkpoint, read_config(checkpoint))

    def read(lora):
        return read_adapter(str(lora), [checkpoint], config, LoraConfig()).weights

    head = load_file(base / "model.safetensors")["lm_head.weight"].float() * 1.01  # fits no half
    stored = load_file(base / "model.safetensors") | {"lm_head.weight": head}
    save_file(stored, checkpoint.folder / "model.safetensors")
    lora, copy = shutil.copytree(plain_lora, tmp_path / "lora"), head.to(dtype).float()
    assert not copy.equal(head)
    resave(lora, lambda t: t | {"base_model.model.lm_head.weight": copy})
    assert read(lora) == read(plain_lora)
    copy[-1, -1] += 0.01
    resave(lora, lambda t: t | {"base_model.model.lm_head.weight": copy})
    with pytest.raises(SetupError, match="differs from the base"):
        read(lora)
    served = read_adapter(str(lora), [checkpoint], config, LoraConfig(), is_served=True)
    assert served.weights == read(plain_lora)  # as after a roll to other weights


def test_the_part_of_a_lora_on_gemmas_vision_tower_is_left_out(tmp_path):
    base, prompt = variants.write_gemma3(tmp_path / "base"), tiny.random_prompt(20, seed=0)
    lora = adapters.write_lora(base, tmp_path / "lora", target_modules=["q_proj"])
    assert any("vision_tower" in name for name in load_file(lora / "adapter_model.safetensors"))
    adapters.assert_as_peft(base, lora, prompt, *answer_of(base, lora, prompt))


def test_a_lora_on_a_tower_that_is_served_must_leave_it_unchanged(tmp_path):
    """One that was trained on text alone does, though its target_modules match the tower's too."""
    base, prompt = towers.folder_of("gemma3"), tiny.random_prompt(20, seed=0)
    lora = adapters.write_lora(base, tmp_path, target_modules=["q_proj"])
    with pytest.raises(SetupError, match=r"it has .*vision_tower.* a LoRA may change"):
        answer_of(base, lora, prompt)
    tensors = load_file(file := lora / "adapter_model.safetensors")
    is_zero = re.compile(r"vision_tower.*lora_B").search
    save_file({name: x * (not is_zero(name)) for name, x in tensors.items()}, file)
    adapters.assert_as_peft(base, lora, prompt, *answer_of(base, lora, prompt))


def test_a_lora_on_the_head_also_scores_the_prompt_and_checks_drafts(base, mixture):
    model, lora, prompt = load(base), mixture[-2], tiny.random_prompt(6, seed=0) * 3
    drafts = f"decoding_type: DraftTarget, speculative_model: {base}, adaptive_draft_len: no"
    engine = make_engine(model.with_draft(load(base)), f"speculative_config={{{drafts}}}")
    states = [request_with(base, model, each, prompt, max_tokens=30) for each in (None, lora)]
    _, (token_ids, log_probs) = run_requests(engine, states)
    adapters.assert_as_peft(base, lora, prompt, token_ids, log_probs)
    assert engine.scheduler.totals.num_accepted_tokens

    scoring = PromptOutputOptions(OutputOptions(), first_scored=len(prompt))
    scored = request_with(base, model, lora, prompt + token_ids, 1, prompt_outputs=scoring)
    run_requests(make_engine(model), [request_with(base, model, None, prompt), scored])
    assert scored.prompt_result.prompt_log_probs == pytest.approx(log_probs, abs=1e-5)


@pytest.fixture(scope="module")
def plain_lora(base, tmp_path_factory):
    modules = ["q_proj", "k_proj", "v_proj", "up_proj"]
    return adapters.write_lora(base, tmp_path_factory.mktemp("lora"), target_modules=modules)


# For keys that are not a switch or a number. Any other that PEFT adds fails the walk below.
OTHER_VALUES = {
    "target_modules": [["q_proj"], ".*proj", ".*mlp.*"],
    "exclude_modules": [["v_proj"], ".*k_proj", ["lm_head"]],
    "layers_to_transform": [0, [1], [0, 1]],
    "layers_pattern": ["layers", ["blocks"]],
    "rank_pattern": [{"q_proj": 5}, {"lm_head": 5}],
    "alpha_pattern": [{"q_proj": 1}],
    "bias": ["all", "lora_only"],
    "modules_to_save": [["mlp"]],
    "init_lora_weights": ["gaussian", "eva", "mica", "nora", "orthogonal", "olora", "pissa"],
    "task_type": ["FEATURE_EXTRACTION"],
    "peft_type": ["LOHA"],
    **dict.fromkeys(("base_model_name_or_path", "revision", "peft_version", "megatron_core"), "x"),
    **dict.fromkeys(("trainable_token_indices", "alora_invocation_tokens"), ([1],)),
    "layer_replication": [[[0, 2], [1, 2]]],
    "target_parameters": [["q_proj.weight"]],
    "auto_mapping": [{"base_model_class": "LlamaForCausalLM"}],
    "use_bdlora": [{"nblocks": 2}],
}


@pytest.mark.parametrize("key", [field.name for field in dataclasses.fields(peft.LoraConfig)])
def test_each_key_of_a_loras_config_gives_pefts_logits_or_is_refused(
    base, plain_lora, tmp_path, key
):
    lora, prompt = shutil.copytree(plain_lora, tmp_path / "lora"), tiny.random_prompt(9, seed=0)
    if key == "layers_pattern":  # which means nothing alone
        adapters.edit_adapter(lora, layers_to_transform=[0, 1])
    saved = json.loads((lora / "adapter_config.json").read_text()).get(key)
    if key in OTHER_VALUES or key.endswith("_config"):
        values = OTHER_VALUES.get(key, [{}])
    else:
        values = [not saved if isinstance(saved, bool) else 2 * saved or 0.5]
    for value in values:
        adapters.edit_adapter(lora, **{key: value})
        try:
            answer = answer_of(base, lora, prompt)
        except SetupError as error:
            named = "adapter_config.json call for" if key in ("r", "rank_pattern") else key
            assert named in str(error)
        else:
            adapters.assert_as_peft(base, lora, prompt, *answer)


def resave(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file(change(load_file(file)), file)


Q = "base_model.model.model.layers.0.self_attn.q_proj"
SPOILT = {
    "use_dora": lambda f: adapters.edit_adapter(f, use_dora=True),
    "changes the base model too": lambda f: adapters.edit_adapter(f, init_lora_weights="pissa"),
    "its peft_type is 'IA3'": lambda f: adapters.edit_adapter(f, peft_type="IA3"),
    r"has shape \[4, 100\], but .* \[5, 100\]": lambda f: adapters.edit_adapter(f, r=5),
    "its lora_alpha is 'big'": lambda f: adapters.edit_adapter(f, lora_alpha="big"),
    "unterminated": lambda f: adapters.edit_adapter(f, alpha_pattern={"(": 1}),
    "Only safetensors": lambda f: (f / "adapter_model.safetensors").unlink(),
    "header": lambda f: (f / "adapter_model.safetensors").write_bytes(b"\x08" + bytes(20)),
    "Cannot read adapter_config.json": lambda f: (f / "adapter_config.json").write_text("{"),
    "it has score.weight": lambda f: resave(f, lambda t: t | {"score.weight": torch.ones(1)}),
    "its lm_head.weight differs from the base": lambda f: resave(
        f, lambda t: t | {"lm_head.weight": torch.ones(tiny.VOCAB_SIZE, 64)}
    ),
    "q_proj.lora_embedding_A, which is no matrix": lambda f: resave(
        f, lambda t: t | {f"{Q}.lora_embedding_A": torch.ones(1)}
    ),
    "it has use_next_years_variant": lambda f: adapters.edit_adapter(f, use_next_years_variant=1),
    "in its 2 layers": lambda f: resave(f, lambda t: {k.replace(".1.", ".2."): t[k] for k in t}),
    f"lacks {Q}.lora_B": lambda f: resave(
        f, lambda t: {k: t[k] for k in t if f"{Q}.lora_B" not in k}
    ),
    "stored as int32": lambda f: resave(f, lambda t: {k: t[k].int() for k in t}),
}


@pytest.mark.parametrize("words", SPOILT)
def test_an_adapter_that_cannot_be_used_is_refused_by_name(base, tmp_path, words):
    SPOILT[words](adapters.write_lora(base, tmp_path))
    with pytest.raises(SetupError, match=words):
        read(base, load(base), tmp_path)


def test_an_adapter_for_another_base_is_refused_even_if_its_shapes_fit(base, tmp_path):
    model, other = load(base), tiny.write_model(tmp_path / "other", seed=1)
    lora = adapters.write_lora(other, tmp_path / "lora")
    with pytest.raises(SetupError, match=f"for another base model, {other}, not {base}"):
        read(base, model, lora)
    assert read(base, model, lora, "lora_config.allow_other_base=true").updates

    adapters.edit_adapter(lora, base_model_name_or_path="them/Large")
    config = worker_settings().lora_config
    assert read_adapter(str(lora), [Checkpoint("us/large", base)], model.config, config)
    with pytest.raises(SetupError, match="them/Large, not us/small"):
        read_adapter(str(lora), [Checkpoint("us/small", base)], model.config, config)

    wider = tiny.write_model(tmp_path / "wider", hidden_size=96)
    lora = adapters.edit_adapter(adapters.write_lora(wider, lora), base_model_name_or_path=None)
    with pytest.raises(SetupError, match=r"has shape .* Is it for another base model"):
        read(base, model, lora)


def test_an_adapter_may_be_for_any_of_the_bases_and_its_own_fault_is_named(base, tmp_path):
    updated, third = (tiny.write_model(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    bases = [Checkpoint(str(folder), folder) for folder in (updated, base)]
    config = decoder_config(bases[0], read_config(bases[0]))

    def read(lora):
        return read_adapter(str(lora), bases, config, LoraConfig()).weights

    for folder in (updated, base):
        lora = adapters.write_lora(folder, tmp_path / "lora", save_embedding_layers=True)
        assert read(lora).updates
        unnamed = shutil.copytree(lora, tmp_path / "unnamed", dirs_exist_ok=True)
        adapters.edit_adapter(unnamed, base_model_name_or_path=None)
        assert read(unnamed) == read(lora)  # its copy of the embedding tells the base
        SPOILT["stored as int32"](adapters.write_lora(folder, lora))
        with pytest.raises(SetupError, match="stored as int32"):
            read(lora)
    with pytest.raises(SetupError, match=f"for another base model, {third}, not {base}"):
        read(adapters.write_lora(third, tmp_path / "lora"))


def test_a_config_with_a_byte_order_mark_and_half_precision_weights_load(base, tmp_path):
    lora, model = adapters.write_lora(base, tmp_path), load(base)
    resave(lora, lambda tensors: {name: x.bfloat16() for name, x in tensors.items()})
    prompt = tiny.random_prompt(9, seed=0)
    (answer,) = run_requests(make_engine(model), [request_with(base, model, lora, prompt)])
    adapters.assert_as_peft(base, lora, prompt, *answer)
    config = lora / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text())), "utf-8-sig")
    assert run_requests(make_engine(model), [request_with(base, model, lora, prompt)]) == [answer]
