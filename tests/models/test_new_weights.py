"""Weights that change, leave and come back under an engine, on every kernel path."""

import pytest
import tiny
import torch
import variants
from engines import NATIVE_KERNELS, load, logits_after
from safetensors.torch import load_file

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.quantization import dequantize
from splitserve.kernels.release import ReleasedMemory, TensorBackup
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.new_weights import NewWeights, find_name

PROMPT = tiny.random_prompt(20, 0)
# Odd sizes, so that a weight starts and ends inside a packed panel.
KINDS = {
    "qwen2": {"intermediate_size": 101, "hidden_size": 72, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
}
UP, HEAD = "model.layers.1.mlp.up_proj.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def write(kind, seed):
        folder = tmp_path_factory.mktemp(kind)
        return tiny.write_model(folder, kind, seed, torch.bfloat16, **KINDS[kind])

    return {kind: (write(kind, 0), write(kind, 1)) for kind in KINDS}


def is_same(a, b):
    pairs = zip(logits_after(a, PROMPT, 2), logits_after(b, PROMPT, 2), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS, "reference"])
@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantization": "int8"}], ids=str)
def test_an_updated_model_is_the_freshly_loaded_one(folders, kind, kernels, options):
    model, fresh = (load(folder, kernels, **options) for folder in folders[kind])
    copy = load(folders[kind][0], kernels, **options)
    assert not is_same(model, fresh)

    update = NewWeights(model)
    update.add_checkpoint(find_checkpoint(str(folders[kind][1])))
    assert (update.is_whole, update.digest()) == (True, fresh.digest)
    assert model.digest == copy.digest
    model.parameters.write(update.values)
    assert model.digest == fresh.digest
    assert is_same(model, fresh)

    fetched = NewWeights(copy)
    for name in reversed(model.parameters.places):
        fetched.add_served(name, model.parameters.read(name))
    copy.parameters.write(fetched.values)
    assert copy.digest == fresh.digest
    assert is_same(copy, fresh)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("gemma3_text", None), ("phi3", None), ("gpt2", None), ("deepseek_v3", "int8")],
)
def test_any_family_is_updated_released_and_read_by_its_own_names(tmp_path, family, quantization):
    folder = variants.write(tmp_path, family, seed=1, dtype=torch.float32)
    old = variants.folder_of(family)
    model, fresh = (load(each, "auto", "bfloat16", 1, quantization) for each in (old, folder))
    update, stored = NewWeights(model), load_file(folder / "model.safetensors")
    for name, tensor in stored.items():
        update.add(name, tensor)
    assert update.is_whole
    model.parameters.write(update.values)
    tensors = model.parameters.tensors()
    backup, released = TensorBackup(tensors, lambda: tmp_path), ReleasedMemory(tensors)
    released.reacquire()
    backup.restore()
    assert model.digest == fresh.digest
    assert is_same(model, fresh)
    for name, tensor in stored.items():
        elements, scales, _ = model.parameters.read(find_name(model.parameters, name), range(1, 9))
        tolerance = tensor.abs().max().item() / 127
        torch.testing.assert_close(
            dequantize(elements, scales), tensor[1:9], atol=tolerance, rtol=0
        )


def test_transposed_int8_matrices_take_no_update():
    with pytest.raises(SetupError, match="stored transposed, and quantization is int8"):
        find_name(load(variants.folder_of("gpt2"), quantization="int8").parameters, "wte.weight")


@pytest.mark.parametrize("kernels", [NATIVE_KERNELS[0], "reference"])
def test_writing_one_weight_leaves_its_neighbours(folders, kernels):
    old, new = (load_file(folder / "model.safetensors") for folder in folders["qwen2"])
    model = load(folders["qwen2"][0], kernels)
    changed = [UP, "model.layers.0.self_attn.k_proj.bias", "model.layers.0.self_attn.k_proj.weight"]
    update = NewWeights(model)
    for name in changed:
        update.add(name, new[name])
    assert not update.is_whole
    model.parameters.write(update.values)
    for name in old:
        expected = (new if name in changed else old)[name].float()
        assert torch.equal(model.parameters.read(name).elements.float(), expected), name
    assert torch.equal(model.parameters.read(UP, range(7, 40)).elements, new[UP][7:40])


def test_tied_embeddings_change_under_either_name_but_not_apart(folders):
    model, table = load(folders["qwen2"][0]), torch.randn(tiny.VOCAB_SIZE, 72)
    update = NewWeights(model)
    update.add(HEAD, table)
    update.add("model.embed_tokens.weight", table.clone())
    assert list(update.values) == ["model.embed_tokens.weight"]
    with pytest.raises(SetupError, match="tied to it, and they differ"):
        update.add(HEAD, table + 1)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layer.1.mlp.up_proj.weight", torch.ones(1), f"Did you mean {UP}"),
        (UP, torch.ones(64, 100), r"shape \(64, 100\), but the model's has \(100, 64\)"),
        (UP, torch.ones(100, 64, dtype=torch.int8), "is int8"),
        (UP, torch.ones(100, 64).index_fill(0, torch.tensor(50), torch.nan), "NaN"),
        (UP, torch.full((100, 64), 1e6), "infinite elements, as float16"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folders, name, tensor, message):
    with pytest.raises(SetupError, match=message):
        NewWeights(load(folders["qwen3"][0], dtype="float16")).add(name, tensor)


@pytest.mark.parametrize("kernels", [NATIVE_KERNELS[0], "reference"])
def test_released_weights_come_back_from_their_backup(folders, kernels, tmp_path):
    """The reference kernels' memory is torch's own, and goes the way that a GPU's does."""
    model, untouched = (load(folders["qwen2"][0], kernels, quantization="int8") for _ in range(2))
    tensors = model.parameters.tensors()
    backup, released = TensorBackup(tensors, lambda: tmp_path), ReleasedMemory(tensors)
    if kernels == "reference":
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    else:
        assert not model.head.weight.any()
    assert not list(tmp_path.iterdir())
    released.reacquire()
    backup.restore()
    assert is_same(model, untouched)
