"""What the files' headers foretell is what a worker's weights take, in a GPU's forms."""

import json
from pathlib import Path

import media
import pytest
import tiny
import variants
from engines import load, worker_settings
from published import K_QUANTS, STORED, quantize

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.low_rank import padded_row
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.weight_sizes import weight_bytes_by_rank
from splitserve.models.encoders.selection import open_encoder

pytestmark = pytest.mark.platform("linux")  # as Triton is

HALF = "dtype=float16"  # the interpreter refuses bfloat16


def foretold(folder, *sets):
    return weight_bytes_by_rank(find_checkpoint(str(folder)), worker_settings(*sets))


def size_of(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def loaded(folder, *sets):
    settings, sizes = worker_settings(*sets), []
    for shard in settings.layout.shards():
        options = {"shard": shard, "sum_over_ranks": lambda tensor: tensor}
        model = load(folder, "triton", settings.dtype, 1, settings.quantization, **options)
        tensors = model.parameters.tensors()
        if encoder := open_encoder(find_checkpoint(str(folder)), model):
            tensors += encoder.load().parameters()
        sizes.append(size_of(tensors))
    return sizes


@pytest.mark.parametrize(
    ("family", "sets"),
    [
        ("llama", ["dtype=float32"]),
        ("llama", [HALF, "quantization=int8"]),
        ("mistral", [HALF, "quantization=int4"]),
        ("mistral", [HALF, "tensor_parallel_size=4"]),  # more ranks than KV heads
        ("qwen3", [HALF, "pipeline_parallel_size=2"]),  # both stages hold the tied table
        ("gpt2", [HALF, "quantization=int8"]),
        ("deepseek_v3", [HALF, "quantization=int8"]),
        ("deepseek_v3", [HALF, "tensor_parallel_size=2"]),
        ("deepseek_v3", [HALF, "tensor_parallel_size=2", "enable_attention_dp=true"]),
        ("deepseek_v3", [HALF, "pipeline_parallel_size=2", "pp_partition=[1, 2]"]),
        ("lfm2_moe", [HALF, "tensor_parallel_size=2", "enable_attention_dp=true"]),
        ("qwen3_next", [HALF, "tensor_parallel_size=4"]),  # more ranks than heads of state
        ("granitemoehybrid", [HALF, "tensor_parallel_size=2"]),
        ("granitemoehybrid", [HALF, "quantization=int8"]),
        ("nemotron_h", [HALF, "tensor_parallel_size=2", "enable_attention_dp=true"]),
        ("nemotron_h", [HALF, "pipeline_parallel_size=2"]),
        ("kimi_linear", [HALF, "tensor_parallel_size=2"]),
        ("gpt_oss", [HALF, "quantization=int8"]),
        ("llama4_text", [HALF, "tensor_parallel_size=2"]),
        ("gemma4_text", [HALF, "tensor_parallel_size=2", "pipeline_parallel_size=2"]),
    ],
)
def test_by_dtype_quantization_and_layout(family, sets):
    folder = variants.folder_of(family)
    assert foretold(folder, *sets) == pytest.approx(loaded(folder, *sets), rel=0.02)


@pytest.mark.parametrize("form", ["fp8, by block", "awq", "gptq, desc_act"])
def test_of_a_quantized_checkpoint(tmp_path, form):
    source = tiny.write_model(tmp_path / "source", hidden_size=128, intermediate_size=256)
    folder, _ = quantize(source, tmp_path, form)
    assert foretold(folder, HALF) == pytest.approx(loaded(folder, HALF), rel=0.02)


def test_a_vision_tower_that_is_not_served_does_not_count(tmp_path):
    folder = variants.write_qwen3_5(tmp_path, "qwen3_5_moe_text")
    assert foretold(folder, HALF) == pytest.approx(loaded(folder, HALF), rel=0.02)


@pytest.mark.parametrize("tensor_size", [1, 2])
@pytest.mark.parametrize(
    "name",
    ["W4A16_ASYM", "W8A8", "MXFP4A16", "modelopt-NVFP4", K_QUANTS, "gguf/mixtral.gguf"],
    ids=lambda x: Path(x).name,
)
def test_of_one_that_stays_as_its_library_packed_it(name, tensor_size):
    path, sets = STORED / name, (HALF, f"tensor_parallel_size={tensor_size}")
    assert foretold(path, *sets) == pytest.approx(loaded(path, *sets), rel=0.07)


def test_an_encoder_counts_and_is_never_quantized(tmp_path):
    folder, sets = media.write_whisper(tmp_path), (HALF, "quantization=int8")
    config = json.loads((folder / "config.json").read_text())
    spare_positions = 2 * config["d_model"] * (config["max_source_positions"] + 1)  # in no file
    (size,) = loaded(folder, *sets)
    assert foretold(folder, *sets) == pytest.approx([size - spare_positions], rel=0.02)


def test_a_draft_model_and_the_slots_of_loras_count():
    folder, draft = variants.folder_of("llama"), variants.folder_of("qwen3")
    (alone,) = foretold(folder)
    drafting = f"speculative_config={{decoding_type: DraftTarget, speculative_model: {draft}}}"
    assert foretold(folder, drafting) == [alone + foretold(draft)[0]]

    width = sum(site.width for site in load(folder, "reference").lora_sites)
    padding = 2 * 3 * (padded_row(100) - 100)  # of each layer's MLP
    padding += 2 * (padded_row(300) - 300)  # and of the vocabulary, at both ends
    slots = 3 * 16 * (width - padding) * 2
    assert foretold(folder, "lora_config={max_loras: 3, max_lora_rank: 16}") == [alone + slots]


def test_a_broken_file_gives_one_message(tmp_path):
    (tiny.write_model(tmp_path) / "model.safetensors").write_bytes(b"\xff" * 20)
    with pytest.raises(SetupError, match=r"Cannot read .*model\.safetensors"):
        foretold(tmp_path)
