"""GGUF files that llama.cpp wrote, and ones with each type of block."""

import json
import re
import shutil

import adapters
import gguf
import gguf_files
import numpy as np
import pytest
import tiny
import torch
from engines import load, logits_after, make_engine, run_requests
from gguf import GGMLQuantizationType as Type
from gguf_files import STORED, expected_of, random_blocks
from published import K_QUANTS
from shards import Ranks
from transformers import AutoConfig, AutoModelForCausalLM

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.config.generation_config import end_token_ids
from splitserve.models.config.gguf.header import TENSOR_TYPES
from splitserve.models.config.hub import Repo
from splitserve.models.config.packing import Packing
from splitserve.models.weights.quantized import read_quantized
from splitserve.models.weights.reader import Weights
from splitserve.models.weights.slices import Slice
from splitserve.router.text.tokenizer import Tokenizer

FAMILIES = ["llama", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3"]
FAMILIES += ["qwen3_5_text", "qwen3_5_moe_text", "lfm2", "smollm3", "granite", "gpt_oss"]
QUANTIZED = [Type(number) for number, kind in TENSOR_TYPES.items() if kind.block_size > 1]
LLAMA = STORED / "llama.gguf"


def assert_matches(name, compute, atol=3e-5):
    expected = expected_of(name)
    logits = compute(expected["prompt"])
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=atol, rtol=0)


def last_logits(model):
    return lambda prompt: logits_after(model, prompt, 2)[-1]


def changed(folder, metadata=(), tensors=(), source=LLAMA):
    own, own_tensors = gguf_files.read(source)
    return gguf_files.write(folder / "new.gguf", own | dict(metadata), own_tensors | dict(tensors))


def tokenizer_of(checkpoint):
    return Tokenizer({path.name: path.read_bytes() for path in checkpoint.tokenizer_files()}, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_matches_its_original(family):
    assert_matches(family, last_logits(load(STORED / f"{family}.gguf", dtype="float32")))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2"])
def test_so_does_its_tokenizer(family):
    """Byte-level, SentencePiece, and SentencePiece with no space before a text."""
    tokenizer = tokenizer_of(find_checkpoint(str(STORED / f"{family}.gguf")))
    assert tokenizer.has_chat_template
    for text, ids in expected_of(family)["texts"].items():
        assert tokenizer.backend.encode(text).ids == ids
        assert tokenizer.backend.decode(ids) == text


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_each_type_is_read_as_the_gguf_package_reads_it_and_stays_packed(tmp_path, kind):
    data, _ = blocks = random_blocks(kind, 64, 1024)
    path = gguf_files.write(
        tmp_path / "a.gguf", {"general.architecture": "a"}, {"a.weight": blocks}
    )
    weights = Weights(Checkpoint("a", tmp_path, gguf_files=(path,)))
    whole = torch.from_numpy(gguf.dequantize(data, kind))

    def read(**part):
        return read_quantized(weights, Packing("gguf", 256), [Slice.of("a", 64, 1024, **part)])

    assert torch.equal(read().dequantize(), whole)
    for start, stop in [(256, 512), (96, 608), (288, 320), (0, 352)]:  # as ranks take them
        part = read(rows=range(3, 9), columns=range(start, stop))
        assert torch.equal(part.dequantize(), whole[3:9, start:stop])
    for start, stop in [(8, 72), (0, 40)]:
        with pytest.raises(SetupError, match=rf"inputs {start} to {stop} of a, but .* come in 32s"):
            read(columns=range(start, stop))
    for name in ("auto", "reference", "triton"):
        layer = select_kernels(name, 1).pack_quantized(read(), torch.float16)
        tensors = [x for x in vars(layer).values() if isinstance(x, torch.Tensor)]
        assert sum(x.nbytes for x in tensors) <= 1.06 * data.nbytes

    runs = (
        0,
        4,
        1,
        5,
        2,
        6,
        3,
        7,
    )  # as Qwen3.5's value heads lie, each in half of a K-quant's block
    weights.replace(
        "a.weight", {"a.weight": weights.describe("a.weight")._replace(column_runs=runs)}
    )
    reordered = whole.view(64, 8, 128)[:, runs].flatten(1)
    assert torch.equal(read(columns=range(256, 768)).dequantize(), reordered[:, 256:768])


@pytest.mark.parametrize("kernels", ["auto", "reference", "triton"])
def test_k_quants_in_two_parts_match_transformers_and_stay_packed(kernels):
    """Its embedding is quantized and tied, and its values have another type than its keys."""
    assert_matches("llama-Q4_K_M", last_logits(load(K_QUANTS, kernels, "float32")))
    size_bytes = sum(path.stat().st_size for path in STORED.glob("llama-Q4_K_M-*"))
    assert load(K_QUANTS, kernels, "float16").parameters.size_bytes <= 1.15 * size_bytes


def test_a_last_layer_that_only_drafts_is_left_out(tmp_path):
    metadata = {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    path = changed(
        tmp_path, metadata, {"blk.1.nextn.enorm.weight": _VECTOR, "blk.1.attn_norm.weight": _VECTOR}
    )
    assert load(path).digest == load(LLAMA).digest


def test_in_its_own_dtype_it_is_close():
    assert_matches("llama-Q4_K_M", last_logits(model := load(K_QUANTS)), atol=0.1)
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "path", "layout"),
    [
        ("llama-Q4_K_M", K_QUANTS, ParallelConfig(2)),
        ("gemma2", STORED / "gemma2.gguf", ParallelConfig(2, pipeline_size=2)),
        ("qwen3_5_moe_text", STORED / "qwen3_5_moe_text.gguf", ParallelConfig(2)),
        ("qwen3_moe", STORED / "qwen3_moe.gguf", ParallelConfig(2, expert_size=2)),
    ],
)
def test_so_do_its_shards(name, path, layout):
    ranks = Ranks(path, layout)
    assert_matches(name, lambda prompt: ranks.logits([prompt])[0, -1])
    assert ranks.digest == load(path, dtype="float32").digest


@pytest.mark.parametrize(
    ("family", "quantized", "own"),
    [
        ("mixtral", r"_exps|attn_k\.", Type.Q5_1),
        ("qwen3_5_text", "attn_qkv|ssm_out|ssm_beta", Type.Q8_0),
        ("gpt_oss", r"_exps\.weight", Type.MXFP4),
    ],
)
def test_quantized_matrices_beside_plain_ones_match_their_dequantized_weights(
    tmp_path, family, quantized, own
):
    source, packed, plain = STORED / f"{family}.gguf", {}, {}
    for name, (data, kind) in gguf_files.read(source)[1].items():
        if re.search(quantized, name):
            packed[name] = gguf.quantize(gguf.dequantize(data, kind), own), own
            plain[name] = gguf.dequantize(*packed[name]), Type.F32
    ours, theirs = (
        logits_after(load(changed(tmp_path, (), each, source), dtype="float32"), [5, 6, 7], 1)[0]
        for each in (packed, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=0)


def test_a_lora_for_the_original_model_matches_peft(tmp_path):
    (_, first), (_, second) = map(gguf_files.read, sorted(STORED.glob("llama-Q4_K_M-*")))
    base = shutil.copytree(find_checkpoint(str(K_QUANTS)).folder, tmp_path / "base")
    config = AutoConfig.from_pretrained(tiny.edit_config(base, quantization_config=None))
    theirs = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in theirs.named_parameters():
        own = torch.from_numpy(
            gguf.dequantize(*(first | second)[names.get_name(name, [".weight"])])
        )
        if "q_proj" in name or "k_proj" in name:  # the halves of each head take turns
            own = own.view(-1, 32, 2, 256).transpose(1, 2).reshape(own.shape)
        weight.data = own
    theirs.save_pretrained(base)
    lora, prompt = adapters.write_lora(base, tmp_path / "lora"), [5, 6, 7, 8]
    request = adapters.request_with(
        K_QUANTS, model := load(K_QUANTS, dtype="float32"), lora, prompt
    )
    adapters.assert_as_peft(base, lora, prompt, *run_requests(make_engine(model), [request])[0])


def test_a_worker_that_maps_the_weight_cache_gets_the_same_bits():
    models = [load(K_QUANTS, cache_size_bytes=size) for size in (0, 1 << 30, 1 << 30)]
    own, *shared = (logits_after(model, [5, 6, 7], 1)[0] for model in models)
    assert all(torch.equal(own, each) for each in shared)
    assert [model.parameters.shared is not None for model in models] == [False, True, True]
    assert len({model.digest for model in models}) == 1


def test_any_part_names_the_model_and_its_place_changes_no_digest(tmp_path):
    first, second = (shutil.copy(x, tmp_path) for x in sorted(STORED.glob("llama-Q4_K_M-*")))
    assert load(second).digest == load(K_QUANTS).digest
    with pytest.raises(SetupError, match=r"one of 2 parts"):
        load(shutil.move(first, tmp_path / "renamed.gguf"))
    with pytest.raises(SetupError, match=r"Cannot read .*00001-of-00002.gguf: No such file"):
        load(second)


def test_a_file_that_is_not_quantized_takes_quantization_and_the_others_refuse_it():
    assert load(LLAMA, quantization="int8").head.weight.dtype == torch.int8
    with pytest.raises(SetupError, match="quantized already, with gguf"):
        load(K_QUANTS, quantization="int8")


def test_its_templates_end_tokens_and_sampling_defaults_are_followed(tmp_path):
    tokens = gguf_files.read(LLAMA)[0]["tokenizer.ggml.tokens"]
    metadata = {"general.sampling.temp": 0.6, "tokenizer.chat_template.tool_use": "tools"}
    metadata |= {"tokenizer.ggml.eos_token_id": 7, "tokenizer.ggml.eot_token_id": 8}
    checkpoint = find_checkpoint(str(changed(tmp_path, metadata)))
    assert end_token_ids(checkpoint, 340) == [7, 8, tokens.index("<|im_end|>")]
    assert checkpoint.generation_config()["temperature"] == 0.6
    assert tokenizer_of(checkpoint)._hf.chat_template.keys() == {"default", "tool_use"}


@pytest.mark.parametrize(
    ("added", "ends"), [(["<|end|>", "<|user|>"], [330]), (["<|end|>", "<|return|>"], [331])]
)
def test_in_harmony_the_end_of_a_message_does_not_end_a_reply(tmp_path, added, ends):
    metadata = gguf_files.read(LLAMA)[0]
    metadata["tokenizer.ggml.tokens"][330:332] = added
    metadata["tokenizer.ggml.token_type"][330:332] = [3, 3]
    assert end_token_ids(find_checkpoint(str(changed(tmp_path, metadata))), 340) == [0, *ends]


def test_a_tokenizer_that_we_do_not_know_can_come_from_elsewhere(tmp_path, tiny_model):
    path = str(changed(tmp_path, {"tokenizer.ggml.pre": "viking"}))
    with pytest.raises(SetupError, match=r"tokenizer.ggml.pre is viking.* Set tokenizer"):
        find_checkpoint(path)
    checkpoint = find_checkpoint(path, tokenizer=Repo(str(tiny_model)))
    assert checkpoint.read_json("tokenizer.json") == json.loads(
        (tiny_model / "tokenizer.json").read_text()
    )
    assert checkpoint.read_json("config.json")["hidden_size"] == 32


_VECTOR = np.ones(32, np.float32), Type.F32


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture mamba. Supported: gemma2"),
        ({"general.type": "adapter"}, {}, "of type adapter"),
        ({"llama.block_count": None}, {}, "it lacks llama.block_count"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count differs between layers"),
        ({"llama.attention.head_count_kv": [0]}, {}, "0 different numbers of KV heads"),
        ({"llama.rope.dimension_count": 4}, {}, "dimension_count is 4, and not 8"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "has llama.attention.clamp_kqv: 8.0"),
        ({"llama.feed_forward_length": 64}, {}, r"gate_proj.* has shape \(32,"),
        ({"llama.block_count": 1000}, {}, "damaged, since llama.block_count is 1000"),
        ({"llama.expert_count": 1000}, {}, "damaged, since llama.expert_count is 1000"),
        ({"llama.feed_forward_length": -1}, {}, "damaged, since llama.feed_forward_length is -1"),
        ({"llama.embedding_length": 0}, {}, "hidden_size is 0"),
        ({"llama.expert_count": 2}, {}, "num_experts_per_tok is 0, of 2"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "its merges do not fit"),
        ({"tokenizer.ggml.tokens": 5}, {}, "The tokenizer in .* cannot be used"),
        ({}, {"blk.0.attn_sub_norm.weight": _VECTOR}, "stores blk.0.attn_sub_norm.weight"),
        ({}, {"blk.0.attn_q_norm.weight": _VECTOR}, r"stores .*\.q_norm.weight"),
        ({}, {"blk.1.attn_norm.weight": _VECTOR}, "stores blk.1.attn_norm.weight"),
        ({}, {"blk.0.ffn_up.weight": None}, "lack .*up_proj.weight"),
        ({}, {"x.weight": (np.zeros((1, 66), np.uint8), Type.IQ2_XXS)}, "stored as IQ2_XXS"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(tmp_path, metadata, tensors, message):
    with pytest.raises(SetupError, match=message):
        load(changed(tmp_path, metadata, tensors))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:3000], "cut short, since its header has no end"),
        (lambda data: data[:-100], r"cut short, since \S+ ends after its last byte"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "damaged"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, damage, message):
    (path := tmp_path / "bad.gguf").write_bytes(damage(LLAMA.read_bytes()))
    with pytest.raises(SetupError, match=rf"Cannot read \S*bad.gguf: .*{message}"):
        find_checkpoint(str(path))


def test_a_damaged_length_is_not_read_even_if_the_file_is_that_long(tmp_path):
    data, length = LLAMA.read_bytes(), 1 << 27
    with (path := tmp_path / "bad.gguf").open("wb") as file:
        file.write(data[:24] + length.to_bytes(8, "little") + data[32:])  # the first key's
        file.truncate(2 * length)  # which takes no room
    with pytest.raises(SetupError, match=r"damaged .* its header has no end"):
        find_checkpoint(str(path))


@pytest.mark.parametrize("token_id", [-1, -500, 500])
def test_an_id_outside_the_vocabulary_names_no_token(tmp_path, token_id):
    checkpoint = find_checkpoint(str(changed(tmp_path, {"tokenizer.ggml.eos_token_id": token_id})))
    assert "eos_token" not in checkpoint.read_json("tokenizer_config.json")
    assert token_id not in checkpoint.read_json("config.json")["eos_token_id"]


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(SetupError, match=r"no config.json. Name a GGUF file, as in .*gemma2.gguf"):
        find_checkpoint(str(STORED))
    with pytest.raises(SetupError, match=r"There is no file .*none\.gguf"):
        find_checkpoint(str(tmp_path / "none.gguf"))
