"""The text of models that wrap a text model, against transformers."""

import copy
import json
import re
import shutil
import sys
from unittest import mock

import media
import published
import pytest
import tiny
import torch
import towers
import transformers
import variants
from engines import load, logits_after, worker_settings
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.parsing import why_no_images
from splitserve.models.config.wrappers.table import WRAPPERS, is_text_weight
from splitserve.models.encoders.selection import open_encoder

PLACEHOLDERS = {"image": 257, "video": 258, "audio": 259}
PROMPT = [*tiny.random_prompt(variants.WINDOW + 4, seed=0), *PLACEHOLDERS.values(), 5]
CLASSES = {
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
SECTIONS = {"rope_parameters": variants.rope("default", mrope_section=[2, 3, 3])}
ONLY_TEXT = {
    **dict.fromkeys(("granite_speech", "granite_speech_plus", "idefics2"), "granite"),
    **dict.fromkeys(("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"), "qwen3_5_text"),
    "gemma4_unified": "gemma4_unified_text",
    "llama4": "llama4_text",
    "nemotron_h_omni": "nemotron_h",
}
# What must agree with the text model's sizes, and towers in place of those that need timm.
OTHER_KEYS = {
    "fast_vlm": {"vision_config": {"model_type": "clip_vision_model"}},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 64, "intermediate_size": 16}},
    "llava_onevision1_5": {"vision_config": {"out_hidden_size": 64}},
    "ovis2": {"hidden_size": 64, "vocab_size": tiny.VOCAB_SIZE},
    "perception_lm": {"vision_config": {"model_type": "vit", "model_args": {"embed_dim": 8}}},
}


def text_for(name):
    """Where it can be chosen, a text model with a change to its logits that a head may lack."""
    if name in towers.CONFIGS and name != "mistral3":
        return [towers.CONFIGS[name]["text_config"]]
    if name in ("qwen2_vl", "qwen2_5_vl"):
        return [SECTIONS]
    return [*map(towers.text_of, [ONLY_TEXT[name]] if name in ONLY_TEXT else ["gemma2", "granite"])]


def build(name, text, is_tied):
    """Its towers stay on the meta device, since text never reaches them."""
    text = tiny.SIZES | {"initializer_range": 0.1, "pad_token_id": 0} | copy.deepcopy(text)
    keys = {"text_config": text | {"tie_word_embeddings": is_tied}, "tie_word_embeddings": is_tied}
    keys |= copy.deepcopy(OTHER_KEYS.get(name, {}))
    config = transformers.AutoConfig.for_model(name, architectures=[CLASSES[name]], **keys)
    for kind, token_id in PLACEHOLDERS.items():
        if hasattr(config, f"{kind}_token_id"):
            setattr(config, f"{kind}_token_id", token_id)
    with torch.device("meta"):
        model = getattr(transformers, CLASSES[name])(config).eval()
    torch.manual_seed(0)
    for path, module in model.named_modules():
        if is_text_weight(f"{path}."):
            module.to_empty(device="cpu", recurse=False)
    decoder = next(
        m
        for path, m in model.named_modules()
        if is_text_weight(f"{path}.") and hasattr(m, "config")
    )
    decoder.load_state_dict(tiny.vary(fresh := type(decoder)(decoder.config)).state_dict())
    for ours, theirs in zip(decoder.buffers(), fresh.buffers(), strict=True):
        ours.copy_(theirs)
    if hasattr(model, "lm_head"):
        model.lm_head.weight.data.normal_(std=0.1)
    model.tie_weights()
    return model


@torch.no_grad()
def check(folder, name, text, is_tied):
    model = build(name, text, is_tied)
    with mock.patch.object(transformers.PreTrainedModel, "device", torch.device("cpu")):
        expected = model(input_ids=torch.tensor([PROMPT])).logits[0, -2:]
    model.config.save_pretrained(folder)
    own = {key: x.clone() for key, x in model.state_dict().items() if not x.is_meta}
    (head,) = (module for path, module in model.named_modules() if path.endswith("lm_head"))
    if head.weight is model.get_input_embeddings().weight:
        own = {key: x for key, x in own.items() if "lm_head" not in key}
    for tensors in (own, revert_weight_conversion(model, own)):
        assert all(map(is_text_weight, tensors))
        save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
        ours = load(folder, dtype="float32", max_seq_len=len(PROMPT))
        actual = torch.stack(logits_after(ours, PROMPT, 2))
        torch.testing.assert_close(actual, expected, atol=3e-5, rtol=0)
        assert open_encoder(find_checkpoint(str(folder)), ours) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llava", "gemma2"),
        ("llava_next", "granite"),
        ("internvl", "nemotron_h"),
        ("kimi_k25", "deepseek_v3"),
    ],
)
def test_a_wrapper_serves_the_text_of_any_family_under_either_prefix(tmp_path, name, text):
    check(tmp_path, name, towers.text_of(text), is_tied=text == "gemma2")


@pytest.mark.release
@pytest.mark.parametrize("name", WRAPPERS)
def test_every_wrapper_gives_transformers_logits(tmp_path, name):
    for text in text_for(name):
        for is_tied in (True, False):
            check(tmp_path, name, text, is_tied)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("paligemma", "gemma2", "wraps a gemma2 in paligemma, .* both directions"),
        ("instructblip", "llama", "every prompt starts with an image"),
        ("later_vl", "qwen3", "later_vl, .* not known to leave that model's arithmetic unchanged"),
        ("llava", "persimmon", "text_config of this llava is a persimmon, of no native family"),
    ],
)
def test_a_wrapper_that_may_differ_is_refused_by_its_config_alone(tmp_path, name, text, words):
    config = {"model_type": name, "text_config": {"model_type": text}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=words):
        find_checkpoint(str(tmp_path))


def test_each_reason_to_leave_a_tower_out_is_named_and_changes_no_logit(tmp_path, monkeypatch):
    folder = shutil.copytree(towers.folder_of("qwen3_5"), tmp_path / "model")
    checkpoint, tensors = find_checkpoint(str(folder)), load_file(folder / "model.safetensors")
    expected = logits_after(whole := load(folder), PROMPT, 1)[0].clone()
    assert open_encoder(checkpoint, whole) and not why_no_images(checkpoint, worker_settings())

    def check_without(words, *sets):
        assert re.search(words, why_no_images(checkpoint, worker_settings(*sets)))
        model = load(folder, is_text_only=bool(sets))
        assert open_encoder(checkpoint, model) is None
        model.parameters.check_access()
        assert torch.equal(logits_after(model, PROMPT, 1)[0], expected), words

    check_without("max_images is 0", "media_config.max_images=0")
    drafts = f"speculative_config={{decoding_type: DraftTarget, speculative_model: {folder}}}"
    check_without("speculative_model is set", drafts)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PIL", None)
        check_without(r"lack Pillow.*splitserve\[media\]")
    text = {name: x.clone() for name, x in tensors.items() if is_text_weight(name)}
    save_file(text, folder / "model.safetensors")
    check_without("has no weights for one")
    (folder / "preprocessor_config.json").unlink()
    check_without("has no preprocessor_config.json")


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_quantized_wrapper_serves_text(tmp_path, is_nested):
    """Kimi K2.5 has its quantization_config in its text_config."""
    source = towers.write(tmp_path / "source", "mistral3")
    packed, plain = published.quantize(source, tmp_path, "fp8, by block")
    if is_nested:
        config = json.loads((packed / "config.json").read_text())
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
        (packed / "config.json").write_text(json.dumps(config))
    assert why_no_images(find_checkpoint(str(packed))) == "the tower's weights are quantized"
    with torch.no_grad():
        expected = media.oracle(plain)(torch.tensor([PROMPT])).logits[0, -1]
    (actual,) = logits_after(load(packed, dtype="float32"), PROMPT, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
