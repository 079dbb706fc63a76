"""Whole tiny models of the other families, against the reference kernels."""

import pytest
import torch
import variants
from engines import load, logits_after
from gpu import ON_GPU, triton_kernels
from gpu_matrices import kernels_for
from published import FORMATS, quantize
from tiny import random_prompt

# The interpreter is slow, so there a few stand for all. Between them they have every part.
FAMILIES = ["gemma2", "phi3", "gpt2", "deepseek_v3", "lfm2", "qwen3_next", "nemotron_h"]
FAMILIES += ["olmo2", "gpt_oss", "llama4_text", "gemma4_text"]
if ON_GPU:
    FAMILIES = list(variants.FAMILIES | variants.HYBRIDS)
PUBLISHED = [("deepseek_v3", "fp8, by block"), ("mixtral", "gptq, desc_act")]
if ON_GPU:
    PUBLISHED += [("qwen3_moe", form) for form in FORMATS]
PROMPT = random_prompt(2 * variants.WINDOW if ON_GPU else 4, seed=0)


def logits_of(folder, kernels, dtype="float32"):
    """Of a prefill and a decode."""
    return torch.stack(logits_after(load(folder, kernels, dtype), PROMPT, 2))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_the_reference_kernels(family):
    folder = variants.folder_of(family)
    expected = logits_of(folder, "reference")
    torch.testing.assert_close(logits_of(folder, triton_kernels()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "form"), PUBLISHED)
def test_a_quantized_checkpoint_gives_the_logits_of_its_dequantized_weights(tmp_path, family, form):
    """On a chip without FP8, where activations keep their bits."""
    folder = variants.write(tmp_path / "source", family, intermediate_size=96, num_hidden_layers=2)
    packed, plain = quantize(folder, tmp_path, form)
    logits = logits_of(packed, kernels_for("fp8 as bytes"))
    torch.testing.assert_close(logits, logits_of(plain, "reference"), atol=1e-4, rtol=0)
