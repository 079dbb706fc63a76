import math

import perplexity
import pytest
import torch
from engines import load, make_engine
from hypothesis import given
from hypothesis import strategies as st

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


def test_fp8_kv_is_refused_on_a_cpu(tiny_model):
    with pytest.raises(SetupError, match="fp8 needs a GPU"):
        make_engine(load(tiny_model), "kv_cache_config.dtype=fp8")
