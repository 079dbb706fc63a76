"""OLMo 2 and 3. Their norms follow the sublayers, and span all heads of queries or keys."""

from typing import Any

from ..decoder_config import DecoderConfig, Names
from ..hf_config import Family, HfConfig, like_llama, read_biases, read_ropes, read_windows

_OLMO = Names(
    attention_norm=None,
    after_attention_norm="post_attention_layernorm",
    mlp_norm=None,
    after_mlp_norm="post_feedforward_layernorm",
)


def _olmo2(hf: HfConfig, **differences: Any) -> DecoderConfig:
    return like_llama(hf, **read_biases(hf), has_norm_across_heads=True, names=_OLMO, **differences)


def _olmo3(hf: HfConfig) -> DecoderConfig:
    return _olmo2(hf, **read_ropes(hf), windows=read_windows(hf))


FAMILIES = {"olmo2": Family(_olmo2), "olmo3": Family(_olmo3)}
