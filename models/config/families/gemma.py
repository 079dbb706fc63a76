"""Gemma 2 and Gemma 3."""

from typing import Any

from ..decoder_config import DecoderConfig, Names
from ..hf_config import (
    Family,
    HfConfig,
    expect,
    like_llama,
    read_activation,
    read_biases,
    read_ropes,
    read_windows,
)

_GEMMA = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    prefixes=(("language_model.", ""), ("model.language_model.", "model.")),
)


def _gemma(hf: HfConfig, **differences: Any) -> DecoderConfig:
    expect(hf, "use_bidirectional_attention", False)
    return like_llama(
        hf,
        **read_biases(hf),
        windows=read_windows(hf),
        activation=read_activation(hf, "hidden_activation"),
        norm_offset=1.0,
        embedding_scale=hf.hidden_size**0.5,
        attention_scale=hf.query_pre_attn_scalar**-0.5,
        logit_soft_cap=hf.final_logit_softcapping or 0.0,
        names=_GEMMA,
        **differences,
    )


def _gemma2(hf: HfConfig) -> DecoderConfig:
    return _gemma(hf, attention_soft_cap=hf.attn_logit_softcapping or 0.0)


def _gemma3_text(hf: HfConfig) -> DecoderConfig:
    return _gemma(hf, **read_ropes(hf), has_head_norm=True)


FAMILIES = {
    "gemma2": Family(_gemma2, "Gemma", overflows_float16=True),
    "gemma3_text": Family(
        _gemma3_text, "Gemma", overflows_float16=True, unused_keys=("attn_logit_softcapping",)
    ),
}
