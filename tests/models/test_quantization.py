import math

import perplexity
import pytest
import torch
import variants
from engines import load, logits_after, make_engine
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_prompt, write_model

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.quantization import KV_SCALE_DTYPE, dequantize, quantize


@given(size=st.integers(1, 300), power=st.integers(-20, 20), seed=st.integers(0, 1000))
def test_no_value_moves_by_more_than_half_a_step(size, power, seed):
    torch.manual_seed(seed)
    x = torch.randn(5, size) * 10.0**power
    x[0] = 0
    values, scales = quantize(x, torch.int8, KV_SCALE_DTYPE)
    error = (dequantize(values, scales) - x).abs().amax(dim=1)
    assert (error <= x.abs().amax(dim=1) / 127 * 0.505).all()


@pytest.mark.system
def test_eight_bits_cost_the_real_model_under_two_percent_of_perplexity(real_tokenizer):
    token_ids = real_tokenizer.encode(perplexity.python_reference()[:5000])[:512]
    exact, rounded = load(DEFAULT_MODEL), load(DEFAULT_MODEL, quantization="int8")
    assert rounded.digest != exact.digest
    assert rounded.head.weight.nbytes == exact.head.weight.nbytes // 2
    before = perplexity.log_probs(exact, "auto", token_ids).mean()
    after = perplexity.log_probs(rounded, "int8", token_ids).mean()
    assert 0 < abs(before - after) < math.log(1.02)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2", "deepseek_v3"])
def test_int4_gives_nearly_the_same_logits_on_every_backend_and_takes_no_update(family):
    folder, prompt = variants.folder_of(family), random_prompt(20, seed=0)
    native, reference = (load(folder, name, quantization="int4") for name in ("auto", "reference"))
    exact, ours, theirs = (logits_after(m, prompt, 1)[0] for m in (load(folder), native, reference))
    assert (ours - theirs).norm() < 0.5 * (theirs - exact).norm() < 0.5 * exact.norm()
    assert native.digest == reference.digest != load(folder, quantization="int8").digest
    with pytest.raises(SetupError, match="cannot be updated or read: quantization is int4"):
        native.parameters.check_access()


def test_int4_is_refused_for_a_model_that_runs_through_transformers(tmp_path):
    with pytest.raises(SetupError, match="int4 needs a native family"):
        load(write_model(tmp_path, "cohere2"), quantization="int4")


def test_fp8_kv_is_refused_on_a_cpu(tiny_model):
    with pytest.raises(SetupError, match="fp8 needs a GPU"):
        make_engine(load(tiny_model), "kv_cache_config.dtype=fp8")
